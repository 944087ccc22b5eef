"""Loading a frozen model with ``transformers``."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from data_cards.base.errors import PrefkitError, brief

_Loaded = TypeVar("_Loaded")


def load_pretrained(load: Callable[[Any, bool], _Loaded], what: str, flag: str) -> _Loaded:
    """What ``load(transformers, local_files_only)`` gives. ``what`` ends in the model's name.

    The caller's random numbers are left as they were.
    """
    import transformers

    from data_cards.base.hub_client import hub_cause, say_cached_model

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = what.rpartition(" ")[2]
    failure: Exception | None = None
    # The cache is tried first, so that a machine without a network does not wait for one.
    for cached in (True, False):
        try:
            with torch.random.fork_rng(devices=[]):
                loaded = load(transformers, cached)
        except Exception as error:  # The Hub client and transformers raise many unrelated types.
            failure = error
        else:
            if cached:
                say_cached_model(name)
            return loaded
    raise PrefkitError(
        f"Cannot load the {what}: {hub_cause(failure, name) or brief(failure)}\n"
        f"Check its name and the network, or download it elsewhere and give its folder to {flag}."
    )

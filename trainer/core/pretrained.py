"""Loading a frozen model with ``transformers``."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from data_cards.base.errors import PrefkitError, brief

_Loaded = TypeVar("_Loaded")


def load_pretrained(load: Callable[[Any, bool], _Loaded], what: str, flag: str) -> _Loaded:
    """What ``load(transformers, local_files_only)`` gives. The caller's random numbers are left as they were."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failure: Exception | None = None
    # The cache is tried first, so that a machine without a network does not wait for one.
    for cached in (True, False):
        try:
            with torch.random.fork_rng(devices=[]):
                return load(transformers, cached)
        except Exception as error:  # The Hub client and transformers raise many unrelated types.
            failure = error
    raise PrefkitError(
        f"Cannot load the {what}: {brief(failure)}\n"
        f"Check its name and the network, or download it elsewhere and give its folder to {flag}."
    )

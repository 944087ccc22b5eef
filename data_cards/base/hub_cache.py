"""Saying when a copy in the Hub's cache stands in for the Hub, which the client does in silence."""

import functools
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_errors import explained

_PATIENCE_SECONDS = 10


def warn_unless_newest(repo_id: str, kind: str, revision: str | None, commit: str) -> None:
    """Warn unless the Hub confirms that ``revision`` is still ``commit``. Naming the commit itself asks nothing."""
    if revision == commit:
        return
    using = f"warning: using the cached {repo_id}@{commit}"
    try:
        with explained("ask for a newer one", repo_id, "Try again later."):
            newest = HfApi().repo_info(repo_id, repo_type=kind, revision=revision, timeout=_PATIENCE_SECONDS).sha
    except PrefkitError as error:
        notice(f"{using}, which may be out of date. {error}")
        return
    if newest != commit:
        notice(f"{using}, which is out of date: the Hub has {newest}. Fetch it again.")


@functools.cache
def warn_of_old_run(hub_id: str) -> None:
    """Once for each ``user/name@commit``. One that the cache does not take for the newest was chosen on purpose."""
    repo_id, _, commit = hub_id.partition("@")
    if _cached_commit(repo_id) == commit:
        warn_unless_newest(repo_id, "model", None, commit)


def say_cached_model(name: str) -> None:
    """Name the commit of a pretrained model that came from the cache. A folder has none."""
    with suppress(HFValidationError):
        if not Path(name).exists() and (commit := _cached_commit(name)):
            notice(f"Using the cached {name} ({commit[:7]}). To get any newer commit: hf download {name}")


def _cached_commit(repo_id: str) -> str | None:
    config = try_to_load_from_cache(repo_id, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None

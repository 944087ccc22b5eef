"""Hub ids, the client's failures, and saying when the Hub's cache stands in for it, which the client does not."""

import errno
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub  # Its parts, which are slow to load, are loaded on first use.

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError

LOG_IN = "Set HF_TOKEN, or unset it and run `hf auth login --force`."
_REPO_ID = r"[A-Za-z0-9][\w-]*/\w[\w.-]*"
_OWN_FOLDERS = ("data", "runs")
"""Where prefkit writes by default. A missing ``data/NAME`` must not fetch a stranger's repository."""


def parse_hub_id(text: str) -> tuple[str, str | None] | None:
    """The repository and revision of ``user/name[@revision]``, or ``None`` where ``text`` is better read as a path."""
    match = re.fullmatch(rf"({_REPO_ID})(?:@(\S+))?", text, re.ASCII)
    if match is None or Path(text).exists():
        return None
    owner = text.partition("/")[0]
    if match[2] is None and (owner in _OWN_FOLDERS or Path(owner).exists()):
        return None
    return match[1], match[2]


def cached_hub_id(root: Path, kind: str = "dataset") -> str | None:
    """``user/name@commit``, where ``root`` is a repository of that ``kind`` in the Hub's download cache."""
    root = root.resolve()
    kinds, _, name = root.parent.parent.name.partition("--")
    cached = (root.parent.name, kinds) == ("snapshots", f"{kind}s")
    return f"{name.replace('--', '/')}@{root.name}" if cached else None


def find_token() -> str | None:
    """The user's token. One that cannot be sent is refused here, since the client's own error would quote it."""
    token = hub.get_token()
    if token and not re.fullmatch("[!-~]+", token):
        raise PrefkitError(f"The Hub token holds a space or another character that no token has. {LOG_IN}")
    return token or None


@contextmanager
def explained(action: str, retry: str) -> Iterator[None]:
    """Turn a failure of the client into "Cannot ``action``: ...". ``retry`` is the advice for one that may pass."""
    find_token()
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        raise PrefkitError(f"Cannot {action}: {hub_cause(error, retry)}") from None


def hub_cause(error: BaseException, retry: str = "") -> str:
    """What the Hub or its client said, from behind any library that wraps it. It holds no token and no signed URL."""
    while error.__cause__ is not None and not hasattr(error, "response"):
        error = error.__cause__
    said = re.sub(r"(://\S+)\?\S+", r"\1", " ".join(str(error).split())).rstrip(".") or type(error).__name__
    if token := hub.get_token():
        said = said.replace(token, "[token]")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == 401:
        return f"{said}. Check the name, and that the Hub token is valid. {LOG_IN}"
    if status in (400, 403, 404, 413, 422):  # Asking again would change nothing.
        return f"{said}."
    if any(os.strerror(code) in said for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)):
        return f"{said}. Free some space, or set HF_HOME to another disk."
    if type(error) is ConnectionError:  # Xet raises this for every failure of a transfer.
        return f"{said}. {retry} If that goes on, as behind some firewalls, set HF_HUB_DISABLE_XET=1."
    return f"{said}. {retry}".rstrip()


def warn_unless_newest(repo_id: str, kind: str, revision: str | None, commit: str) -> None:
    """Warn unless the Hub confirms that ``revision`` is still ``commit``. Naming the commit itself asks nothing."""
    if revision == commit:
        return
    using = f"warning: using the cached {repo_id}@{commit}"
    try:
        with explained("ask for a newer one", "Try again later."):
            newest = hub.HfApi().repo_info(repo_id, repo_type=kind, revision=revision, timeout=10).sha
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
    with suppress(ValueError):  # The name is no Hub id.
        if not Path(name).exists() and (commit := _cached_commit(name)):
            notice(f"Using the cached {name} ({commit[:7]}). To get any newer commit: hf download {name}")


def _cached_commit(repo_id: str) -> str | None:
    config = hub.try_to_load_from_cache(repo_id, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None

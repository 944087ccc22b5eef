"""Hub ids, the Hub's cache and the client's failures. The client, which is slow to load, is loaded on first use."""

import errno
import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError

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


LOG_IN = "Run `hf auth login`, or set HF_TOKEN"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_XET_STATUS = re.compile(r"HTTP status \w+ error \(((\d{3})[^)]*)\)")
_XET_ERRNO = re.compile(r"\(os error (\d+)\)")
"""Xet's errors carry their status and their errno as text alone."""


def find_token() -> str | None:
    """The user's token. One that cannot be sent is refused here, since the client's own error would quote it."""
    token = hub.get_token()
    if token and not all("!" <= character <= "~" for character in token):
        raise PrefkitError(f"The Hub token holds a space or another character that no token has. {_replace_token()}")
    return token or None


@contextmanager
def explained(action: str, repo_id: str, retry: str) -> Iterator[None]:
    """Turn a failure into "Cannot ``action``: ...". ``retry`` is the advice for one that may pass."""
    find_token()
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        raise PrefkitError(_without_token(f"Cannot {action}: {_cause(error, repo_id, retry)}")) from None


def hub_cause(error: BaseException | None, repo_id: str) -> str | None:
    """Why the Hub refused, if that is behind another library's ``error``."""
    from huggingface_hub import errors

    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return None if error is None else _without_token(_refusal(error, repo_id, "Try again later."))


def _without_token(message: str) -> str:
    return message.replace(token, "[token]") if (token := hub.get_token()) else message


def _replace_token() -> str:
    if os.environ.get("HF_TOKEN"):  # It takes precedence, so logging in would change nothing.
        return "Set HF_TOKEN to a valid one, or unset it and run `hf auth login`."
    return "Replace it with `hf auth login --force`."


def _cause(error: BaseException, repo_id: str, retry: str) -> str:
    import httpx2
    from huggingface_hub import errors

    root = error
    while root.__cause__ is not None and not isinstance(root, errors.HfHubHTTPError | httpx2.TransportError):
        root = root.__cause__
    if isinstance(root, errors.HfHubHTTPError):
        return _refusal(root, repo_id, retry)
    code = int(found[1]) if (found := _XET_ERRNO.search(str(root))) else getattr(root, "errno", None)
    if code in _NO_ROOM:
        reason = os.strerror(code)
        return f"the Hub's cache cannot be written ({reason}). Free some space, or set HF_HOME to another disk."
    if isinstance(root, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it."
    if isinstance(root, httpx2.TransportError):
        return f"the connection to the Hub failed ({type(root).__name__}). {retry}"
    if isinstance(root, ConnectionError):  # Xet raises this for every failure of a transfer.
        status = _XET_STATUS.search(str(root))
        if status and status[2] == "429":
            return _rate_limited({}, retry)
        what = f"the Hub's Xet storage answered {status[1]}" if status else "the connection to the Hub failed (Xet)"
        return f"{what}. {retry} If that goes on, as behind some firewalls, set HF_HUB_DISABLE_XET=1."
    return f"{' '.join(str(root).split()).rstrip('.')}. {retry}"


def _refusal(error: Any, repo_id: str, retry: str) -> str:
    from huggingface_hub import errors

    response = error.response
    status, said = response.status_code, error.server_message or response.reason_phrase
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision. After '@', name a branch, a tag or a commit."
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated. Ask for access on its page."
    if status == 401 and "authorization" in response.request.headers:  # The client calls most of these "not found".
        return f"the Hub refused the token ({said}). {_replace_token()}"
    if status == 401 or isinstance(error, errors.RepositoryNotFoundError):
        return f"the Hub has no {repo_id} that you may see. Check the name. If it is private: {LOG_IN}."
    if "storage limit" in said.lower():
        return f"the account's storage is full ({said}). Free some on the Hub, or raise its limit."
    if status == 403:
        return (
            f"the Hub denied permission ({said}). "
            f"Use a token with access to {repo_id}, which for a push is write access, or a name that you own."
        )
    if status == 412:
        return f"{repo_id} changed on the Hub in the meantime. {retry}"
    if status == 429:
        return _rate_limited(response.headers, retry)
    if status in (400, 413, 422):
        return f"the Hub refuses the request itself ({said}), and will until that is put right."
    return f"the Hub answered {status} ({said}). {retry}"


def _rate_limited(headers: Mapping[str, str], retry: str) -> str:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    limit = parse_ratelimit_headers(headers)
    wait = f"{limit.reset_in_seconds} seconds" if limit and not limit.remaining else "some minutes"
    return f"the Hub's rate limit was reached (429), and lasts {wait}. Wait for that. {retry}"


_PATIENCE_SECONDS = 10


def warn_unless_newest(repo_id: str, kind: str, revision: str | None, commit: str) -> None:
    """Warn unless the Hub confirms that ``revision`` is still ``commit``. Naming the commit itself asks nothing."""
    if revision == commit:
        return
    using = f"warning: using the cached {repo_id}@{commit}"
    try:
        with explained("ask for a newer one", repo_id, "Try again later."):
            newest = hub.HfApi().repo_info(repo_id, repo_type=kind, revision=revision, timeout=_PATIENCE_SECONDS).sha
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
    from huggingface_hub import errors

    with suppress(errors.HFValidationError):
        if not Path(name).exists() and (commit := _cached_commit(name)):
            notice(f"Using the cached {name} ({commit[:7]}). To get any newer commit: hf download {name}")


def _cached_commit(repo_id: str) -> str | None:
    config = hub.try_to_load_from_cache(repo_id, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None

"""The Hub client's failures, as short messages that never hold a token."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors, get_token

from data_cards.base.errors import PrefkitError

LOG_IN = "Run `hf auth login`, or set HF_TOKEN"


def find_token() -> str | None:
    """The user's token. One that cannot be sent is refused here, since the client's own error would quote it."""
    token = get_token()
    if token and not all("!" <= character <= "~" for character in token):
        raise PrefkitError(f"The Hub token holds a space or another character that no token has. {LOG_IN} again.")
    return token or None


@contextmanager
def explained(action: str, repo_id: str, retry: str) -> Iterator[None]:
    """Turn a failure into "Cannot ``action``: ...". ``retry`` is the advice for one that may pass."""
    token = find_token()
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        message = f"Cannot {action}: {_cause(error, repo_id, retry)}"
        raise PrefkitError(message.replace(token, "[token]") if token else message) from None


def _cause(error: BaseException, repo_id: str, retry: str) -> str:
    root = error
    while root.__cause__ is not None and not isinstance(root, errors.HfHubHTTPError | httpx2.TransportError):
        root = root.__cause__
    if isinstance(root, errors.RevisionNotFoundError):
        return "the Hub has no such revision. After '@', name a branch, a tag or a commit."
    if isinstance(root, errors.GatedRepoError):
        return f"{repo_id} is gated. Ask for access on its page."
    if isinstance(root, errors.RepositoryNotFoundError):
        return f"the Hub has no {repo_id} that you may see. Check the name. If it is private: {LOG_IN}."
    if isinstance(root, errors.HfHubHTTPError):
        status = root.response.status_code
        if status == 401:
            return f"the Hub refused the token. {LOG_IN} to a valid one."
        if status == 403:
            return (
                f"the Hub denied permission ({root.server_message or 403}). "
                f"Use a token with access to {repo_id}, which for a push is write access, or a name that you own."
            )
        if status == 412:
            return f"{repo_id} changed on the Hub in the meantime. {retry}"
        return f"the Hub answered {status} ({root.server_message or root.response.reason_phrase}). {retry}"
    if isinstance(root, OSError) and root.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return f"the Hub's cache cannot be written ({root.strerror}). Free some space, or set HF_HOME to another disk."
    if isinstance(root, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it."
    if isinstance(root, httpx2.TransportError | ConnectionError):
        return f"the connection to the Hub failed ({type(root).__name__}). {retry}"
    return f"{' '.join(str(root).split()).rstrip('.')}. {retry}"

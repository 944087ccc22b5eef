"""The one exception that prefkit raises for a user's mistake."""

import difflib
from collections.abc import Iterable


class PrefkitError(Exception):
    """Bad input or a broken environment. The message names the cause and the fix."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> PrefkitError:
    """An error for a name that is not among ``valid``, which suggests the nearest one."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if not (nearest and len(choices) > 12):
        hint += f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return PrefkitError(f"Unknown {kind} {name!r}.{hint}")


def brief(error: BaseException | None) -> str:
    """The start of another library's error, to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]

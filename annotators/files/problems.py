"""What is wrong in a file, line by line."""

from collections.abc import Sequence
from pathlib import Path

from data_cards.base.errors import PrefkitError

_SHOWN, _COUNTED = 10, 1000


class Problems:
    """Gathers a file's problems into one error. A file that is all wrong is not read to its end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: list[tuple[int, str]] = []

    def add(self, line: int, problem: str) -> None:
        self._found.append((line, problem))
        if len(self._found) >= _SHOWN + _COUNTED:
            self.check()

    def check(self) -> None:
        if not self._found:
            return
        shown = [f"{self._path}, line {line}: {problem}" for line, problem in sorted(self._found)[:_SHOWN]]
        if more := len(self._found) - len(shown):
            shown.append(f"And {more} more." if more < _COUNTED else f"And at least {more} more.")
        raise PrefkitError("\n".join([*shown, "Nothing was written."]))


def refuse(path: Path, line: int, problem: str) -> PrefkitError:
    """The error for a problem that stops the reading."""
    return PrefkitError(f"{path}, line {line}: {problem}\nNothing was written.")


def some_lines(lines: Sequence[int]) -> str:
    return f"line {lines[0]}" + (f" and {len(lines) - 1} more" if lines[1:] else "")

"""Telling a file from the pointer that Git leaves in its place when it clones without LFS."""

import shlex
from pathlib import Path

from data_cards.base.errors import PrefkitError

_POINTER = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if ``path`` is a pointer. A file that cannot be read is left for its reader to explain."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_POINTER))
    except OSError:
        return
    if start == _POINTER:
        git = f"git -C {shlex.quote(str(path.parent))} lfs"
        raise PrefkitError(
            f"{path} is a Git LFS pointer: the clone did not fetch its content. "
            f"Install Git LFS, and run: {git} install --local && {git} pull"
        )

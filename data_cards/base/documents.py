"""Reading JSON and YAML of any origin, within the limits on size and nesting.

A ``ValueError`` from here is a clause that names the fault or the limit.
"""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, brief

TOO_DEEP = f"it is nested past the limit of {limits.NESTING} levels"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_json(path: Path, fix: str) -> dict[str, Any]:
    """The JSON object in ``path``. Anything else is a :class:`PrefkitError` that ends in the sentence ``fix``."""
    refuse_lfs_pointer(path)
    try:
        if not isinstance(value := parse_json(read_document(path)), dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except ValueError as error:
        raise PrefkitError(f"{path} is damaged: {error}. {fix}") from None
    return value


def read_document(path: Path) -> str:
    """The text of a file in one of the encodings that JSON and YAML allow."""
    _check_size(path.stat().st_size)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError("it is not saved as UTF-8") from None


def parse_json(text: str | bytes) -> Any:
    """As ``json.loads``, which by itself would spend a gigabyte on a file of empty lists."""
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    _check_size(len(content))
    containers = content.count(b"[") + content.count(b"{")
    if containers + content.count(b",") > limits.JSON_VALUES:
        raise ValueError(f"it holds more than the limit of {limits.JSON_VALUES:,} values")
    try:
        value = json.loads(text)
        too_deep = containers > limits.NESTING and _depth(value) > limits.NESTING
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise ValueError(f"it is not JSON ({brief(error)})") from None
    if too_deep:
        raise ValueError(TOO_DEEP)
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_size(size: int) -> None:
    if size > limits.DOCUMENT_MB * 1e6:
        raise ValueError(f"it has {size / 1e6:,.0f} MB, past the limit of {limits.DOCUMENT_MB} MB")


def check_yaml(text: str) -> None:
    """Refuse ``text`` unless it is YAML within the limits. Nothing is built, so aliases cost nothing."""
    import yaml

    sizes: dict[str | None, int] = {}  # The values that each anchor stands for.
    opened: list[tuple[str | None, int]] = []
    values = 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor] = limits.YAML_VALUES  # An alias inside its own anchor never ends.
                opened.append((event.anchor, values))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = values - before
            if len(opened) > limits.NESTING:
                raise ValueError(TOO_DEEP)
            if values > limits.YAML_VALUES:
                raise ValueError(f"it holds more than the limit of {limits.YAML_VALUES:,} values")
    except yaml.YAMLError as error:
        if "flow level" in str(error):  # libyaml looks ahead, and may meet its own limit first.
            raise ValueError(TOO_DEEP) from None
        said = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise ValueError(f"it is not YAML ({said})") from None


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if ``path`` is what Git leaves when it clones without LFS. Its reader explains any other fault."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            git = f"git -C {shlex.quote(str(path.parent))} lfs"
            raise PrefkitError(
                f"{path} is a Git LFS pointer: the clone did not fetch its content. "
                f"Install Git LFS, and run: {git} install --local && {git} pull"
            )

"""Reading JSON and YAML of any origin, within the limits on size and nesting."""

import json
import shlex
from pathlib import Path
from typing import Any

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, brief

TOO_DEEP = f"it is nested past the limit of {limits.NESTING} levels"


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


def read_document(path: Path) -> bytes:
    """A file's content, or ``ValueError`` where it is too large."""
    _check_size(path.stat().st_size)
    return path.read_bytes()


def read_text(path: Path) -> str:
    """The text of a JSON or YAML file, which is in UTF-8, or in UTF-16 as PowerShell writes it."""
    refuse_lfs_pointer(path)
    try:
        content = read_document(path)
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise PrefkitError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    except ValueError as error:
        raise PrefkitError(f"Cannot read {path}: {error}. Check the path.") from None


def parse_json(text: str | bytes) -> Any:
    """As ``json.loads``. The message of its ``ValueError`` is a clause that names the fault or the limit."""
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    _check_size(len(content))
    containers = content.count(b"[") + content.count(b"{")
    if containers + content.count(b",") > limits.JSON_VALUES:
        raise ValueError(f"it holds more than the limit of {limits.JSON_VALUES:,} values")
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is not JSON ({brief(error)})") from None
    if containers > limits.NESTING:
        _check_depth(value)
    return value


def check_yaml(text: str) -> None:
    """Raise ``ValueError`` unless ``text`` is YAML within the limits. Nothing is built, so aliases cost nothing."""
    import yaml

    sizes: dict[str | None, tuple[int, int]] = {}  # The values and the levels that each anchor stands for.
    opened: list[tuple[str | None, int]] = []
    deepest, values = [0], 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor] = (1, limits.NESTING + 1)  # An alias inside its own anchor never ends.
                opened.append((event.anchor, values))
                deepest.append(0)
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                (anchor, before), levels = opened.pop(), deepest.pop() + 1
                sizes[anchor], deepest[-1] = (values - before, levels), max(deepest[-1], levels)
            elif isinstance(event, yaml.NodeEvent):
                count, levels = sizes.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
                values, deepest[-1] = values + count, max(deepest[-1], levels)
            if len(opened) + deepest[-1] > limits.NESTING:
                raise ValueError(TOO_DEEP)
            if values > limits.YAML_VALUES:
                raise ValueError(f"it holds more than the limit of {limits.YAML_VALUES:,} values")
    except yaml.YAMLError as error:
        if "flow level" in str(error):  # libyaml looks ahead, and may meet its own limit first.
            raise ValueError(TOO_DEEP) from None
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.context_mark or error.problem_mark):
            place = max(mark.line, error.problem_mark.line if error.problem_mark else 0)
            lines = f"line {place + 1}" if mark.line == place else f"lines {mark.line + 1} to {place + 1}"
            raise ValueError(f"it is not YAML ({error.problem}, in {lines})") from None
        raise ValueError(f"it is not YAML ({brief(error)})") from None


def _check_size(size: int) -> None:
    if size > limits.DOCUMENT_MB * 1e6:
        raise ValueError(f"it has {size / 1e6:,.0f} MB, past the limit of {limits.DOCUMENT_MB} MB")


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(limits.NESTING + 1):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(TOO_DEEP)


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

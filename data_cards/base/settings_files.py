"""What ``--config`` names: a YAML file, or the settings that a run or a dataset stored.

Every value in YAML is read as text, and its field's type decides what it means. So ``1e-3`` is a number only where one
is wanted, ``no`` is false only for a switch, and ``1.10`` can be a name.
"""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo

from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import check_yaml, parse_json, read_document, refuse_lfs_pointer

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("null", "Null", "NULL", "~")
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_IN_DOUBLE_QUOTES = re.compile(r'([-:,\[][ \t]*")([^"\n]*)(?="[ \t]*(?:[,\]}#]|\r?$))', re.MULTILINE)
_ESCAPED_BY_A_PROGRAM = re.compile(r"(?![A-Za-z]:\\[^\\])(?:[^\\]|\\[\\/]|\\x[\dA-F]{2}|\\[uU][\da-fA-F]{4})*")
_ONLY_FLAGS = ("out", "name", "workers", "overwrite", "resume", "executor", "address", "json", "config")


def field_type(field: FieldInfo) -> Any:
    """What a flag or a file gives for ``field``."""
    kind: Any = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def settings_file(source: Path) -> Path:
    """``source``, or the file that holds the settings of that folder."""
    for path in (source / "config.json", source / "manifest.json", source):
        if path.exists() and not path.is_dir():
            return path
    raise PrefkitError(f"Cannot read {source}: it is neither a run nor a finished dataset, nor a YAML file.")


def read_settings(path: Path, command: str, fields: Mapping[str, FieldInfo]) -> tuple[dict[str, Any], dict[str, int]]:
    """The values that ``path`` gives to the ``fields`` of ``command``, and the line of each that was typed."""
    refuse_lfs_pointer(path)
    try:
        text = read_document(path)
        with suppress(ValueError):
            if isinstance(document := parse_json(text), dict) and "format_version" in document:
                return _stored_settings(path, document, command), {}
        text = _IN_DOUBLE_QUOTES.sub(_keep_backslashes, text.replace(":\N{NO-BREAK SPACE}", ": "))
        check_yaml(text)
        # Nodes, since `yaml.load` forgets lines and quotes, and takes the last of two equal keys without a word.
        documents = [node for node in yaml.compose_all(text, _LOADER) if node.value]
        if len(documents) > 1:
            raise ValueError(f"a second document begins on line {documents[1].start_mark.line + 1}")
        if not documents or not isinstance(documents[0], yaml.MappingNode):
            raise ValueError("it holds no settings. Write one on each line, as in `seed: 1`")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise PrefkitError(f"Cannot read {path}: {error}.") from None
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in documents[0].value:
        line = key.start_mark.line + 1
        try:
            name = re.sub("[- ]", "_", _text(key, "A name").strip().lstrip("-").lower())
            if name not in fields and name in _ONLY_FLAGS:
                raise PrefkitError(f"{name} is no setting. Take it out, and give --{name} on the command line.")
            if name not in fields:
                raise unknown_name("setting", name, fields)
            if name in lines:
                raise PrefkitError(f"{name} is already set on line {lines[name]}. Keep one of them.")
            values[name], lines[name] = _value(name, node, fields[name]), line
        except (PrefkitError, RecursionError) as error:
            raise PrefkitError(f"{path}, line {line}: {error}") from None
    return values, lines


def _keep_backslashes(quoted: re.Match[str]) -> str:
    """In double quotes, YAML would read a line break and a tab into ``C:\\new\\table``."""
    return quoted[0] if _ESCAPED_BY_A_PROGRAM.fullmatch(quoted[2]) else quoted[1] + quoted[2].replace("\\", "\\\\")


def _value(name: str, node: yaml.Node, field: FieldInfo) -> Any:
    kind = field_type(field)
    if isinstance(node, yaml.ScalarNode) and not node.style:
        if not node.value:
            raise PrefkitError(f"{name} has no value. Give one, in quotes if it starts with #, or write null.")
        if node.value in _NULLS or (node.value == "None" and field.default is None):
            return None
    if get_origin(kind) in (tuple, list):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        comma = "," if get_origin(kind) is tuple else r",\s"  # One value of a repeatable flag may hold a bare comma.
        return [part.strip() for item in items for part in re.split(comma, _text(item, name)) if part.strip()]
    if name.endswith("kwargs") and isinstance(node, yaml.MappingNode):
        return json.dumps(_argument(node))
    text = _text(node, name)
    if get_origin(kind) is Literal and text.lower() in get_args(kind):
        return text.lower()
    if kind is int and _NUMBER.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return Path(text).expanduser() if kind is Path else text


def _text(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise PrefkitError(f"{name} cannot hold a list or an object here. Give one value, in quotes if it is text.")
    return node.value.strip() if node.style in ("|", ">") else node.value


def _argument(node: yaml.Node) -> Any:
    """An argument of someone else's function has no field, so its spelling decides. What is quoted stays text."""
    if isinstance(node, yaml.SequenceNode):
        return [_argument(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        arguments: dict[str, Any] = {}
        for key, value in node.value:
            if (name := _text(key, "A name")) in arguments:
                raise PrefkitError(f"{name} is given again on line {key.start_mark.line + 1}. Keep one of them.")
            arguments[name] = _argument(value)
        return arguments
    if getattr(node, "style", None):
        return node.value
    if _NUMBER.fullmatch(node.value):
        return int(node.value) if node.value.strip("+-").replace("_", "").isdigit() else float(node.value)
    return None if node.value in (*_NULLS, "None", "") else _SWITCHES.get(node.value.lower(), node.value)


def _stored_settings(path: Path, document: Mapping[str, Any], command: str) -> dict[str, Any]:
    """Those of a run's config or a dataset's manifest, provided that they are settings of ``command``."""
    is_run = "method" in document
    try:
        made = document if is_run else document["generator"]
        maker, values = str(made["method" if is_run else "name"]), dict(made["settings"])
        imports = [dict(record) for record in values.get("imports", ())]
        versions = dict(document.get("versions", {}))
    except (KeyError, TypeError, ValueError):
        raise PrefkitError(f"{path} is damaged: it holds no settings. Restore it, or write a YAML file.") from None
    if not is_run and values.get("online"):
        raise PrefkitError(f"An online run gathered {path.parent}. Give that run's folder to pref-train ppl --config.")
    if not is_run and "content" in values:
        raise PrefkitError(f"{path.parent} was made from recordings, and keeps no settings. Write them in a YAML file.")
    if len(imports) > 1:
        raise PrefkitError(f"{path.parent} was made by {len(imports)} imports. pref-gen inspect shows their commands.")
    if maker != command:
        words = ["pref-train" if is_run else "pref-gen", maker, *(str(record.get("file")) for record in imports)]
        fix = shlex.join([*words, "--config", str(path)])
        raise PrefkitError(f"{path} holds the settings of {maker}, not of {command}. Use: {fix}")
    others = []
    for package, then in versions.items():
        with suppress(metadata.PackageNotFoundError, ValueError):  # Not every entry is a package.
            if (now := metadata.version(package)) != then:
                others.append(f"{package} {then} (here {now})")
    if others:
        notice(printable(f"warning: {path} was made with {', '.join(others)}, so the result may differ."))
    if maker == "metaworld":
        values.setdefault("value_retries", 0)  # Data that does not name them had none.
    if imports:
        return {name: value for name, value in imports[0].items() if name not in ("file", "sha256")}
    return values

"""A card's YAML as its entries were typed. Loading and dumping would drop comments, and make ``1.10`` into ``1.1``."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from data_cards.base.documents import check_yaml

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_GENERATED_CONFIGS = re.compile(
    r"configs:\n(- config_name: (\S+)\n  description: content \w{16}\n  data_files:\n"
    r"(  - split: \w+\n    path:\n(    - \2/\S+\n)+)+(  default: true\n)?)+"
)


@dataclass(frozen=True)
class Entry:
    """One top-level key. The comments that end the YAML are an entry with no ``text``."""

    key: Any
    comments: str
    """The comment lines above it."""
    text: str
    generated: bool = False
    """Whether ``text`` is as prefkit wrote it."""

    @property
    def mark(self) -> str:
        return hashlib.sha256(" ".join(self.text.split()).encode(errors="replace")).hexdigest()[:6]

    def survives_in(self, entries: Sequence["Entry"]) -> bool:
        """Whether ``entries`` hold all that the user typed here."""
        kept = self.generated or not self.text or any(self.text == other.text for other in entries)
        return kept and self.comments.strip() in "".join(other.comments for other in entries)


def parse(header: str, marks: Collection[str] | None) -> tuple[dict[str, Any], list[Entry]]:
    """The values and the entries of ``header``, or ``ValueError``.

    ``marks`` are those of the entries that prefkit wrote. A card that is too old to list them is judged by its layout.
    """
    values = _load(header)
    node, lines = yaml.compose(header, _LOADER), header.splitlines(keepends=True)
    pairs = node.value if node and values else []
    if any(key.start_mark.column or key.tag != "tag:yaml.org,2002:str" for key, _ in pairs):
        return values, [Entry(None, "", header)]
    entries, comments = [], ""
    starts = [0, *(key.start_mark.line for key, _ in pairs), len(lines)]
    for key, start, stop in zip([None, *(key.value for key, _ in pairs)], starts, starts[1:], strict=False):
        end = stop
        while end > start and (lines[end - 1].startswith("#") or not lines[end - 1].strip()):
            end -= 1
        if text := "".join(lines[start:end]):
            generated = _looks_generated(key, values, text) if marks is None else Entry(key, "", text).mark in marks
            entries.append(Entry(key, comments, text, generated))
        comments = "".join(lines[end:stop])
    tags = [value for key, value in pairs if key.value == "tags"]
    if len(tags) > 1 or isinstance(values.get("tags"), str):
        items = [item for tag in tags for item in (tag.value if isinstance(tag, yaml.SequenceNode) else [tag])]
        values["tags"] = list(dict.fromkeys(item.value for item in items if isinstance(item, yaml.ScalarNode)))
    return values, [*entries, Entry(None, comments, "")] if comments.strip() else entries


def arrange(wanted: Mapping[str, Any], values: Mapping[str, Any], entries: Sequence[Entry]) -> list[Entry]:
    """Entries that say ``wanted``: as typed wherever the value stays, and under the same comments."""
    counts, typed = Counter(entry.key for entry in entries), {entry.key: entry for entry in entries}
    arranged = []
    for key, value in wanted.items():
        old = typed.get(key)
        same = counts[key] == 1 and [values.get(key)] == [value]
        arranged.append(old if old and same else Entry(key, old.comments if old else "", _dump(key, value), True))
    arranged += [Entry(None, e.comments, "") for e in entries if e.key not in wanted and e.comments.strip()]
    with suppress(ValueError):  # An alias may have lost its anchor, or have changed with it.
        if _load(as_text(arranged)) == wanted:
            return arranged
    return [Entry(key, "", _dump(key, value), True) for key, value in wanted.items()]


def as_text(entries: Sequence[Entry]) -> str:
    return "".join(entry.comments + entry.text for entry in entries)


def _load(header: str) -> dict[str, Any]:
    check_yaml(header)
    try:
        values = yaml.load(header, _LOADER)
    except (yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
        raise ValueError("it holds a value that YAML cannot load") from error
    if not isinstance(values, dict | None):
        raise ValueError("it is not a mapping of keys to values")
    return values or {}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # Entries are dumped apart, so their anchors would share names.


def _dump(key: Any, value: Any) -> str:
    return yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _looks_generated(key: Any, values: Mapping[str, Any], text: str) -> bool:
    return bool(_GENERATED_CONFIGS.fullmatch(text)) if key == "configs" else text == _dump(key, values.get(key))

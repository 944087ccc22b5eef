"""A card's YAML as its entries were typed. Loading and dumping would drop comments, and make ``1.10`` into ``1.1``."""

import hashlib
import itertools
import re
import shutil
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from data_cards.base.console import notice
from data_cards.base.documents import check_yaml, read_document
from data_cards.base.errors import PrefkitError
from data_cards.base.files import partial_name, writing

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


START = "<!-- your text starts here: prefkit keeps what is between these two lines -->"
END = "<!-- your text ends here -->"
_SECTION = re.compile(rf"{START}(.*?){END}", re.DOTALL)
_SEAL = re.compile(r"<!-- generated by prefkit: (\w+) -->")
_MARKS = re.compile(r"<!-- generated YAML: ([\w ]*) -->")
_HEADER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*(?:\n|$)", re.DOTALL)
_GENERATED_KEYS = ("configs", "size_categories")


@dataclass(frozen=True)
class Kept:
    section: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The card's YAML."""
    edited: str = ""
    """Why writing the card again would lose something, whatever the new one says; or nothing."""
    entries: list[Entry] = field(default_factory=list)
    """The YAML as it was typed."""

    @property
    def user_metadata(self) -> dict[str, Any]:
        return {key: value for key, value in self.metadata.items() if key not in _GENERATED_KEYS}

    def or_else(self, other: "Kept") -> "Kept":
        """These parts, and those of ``other`` wherever this card says nothing."""
        added = other.user_metadata.keys() - self.metadata.keys()
        entries = self.entries + [entry for entry in other.entries if entry.key in added]
        return Kept(self.section or other.section, other.user_metadata | self.metadata, self.edited, entries)

    def lost_in(self, other: "Kept") -> str:
        """Why ``other`` lacks something that the user typed in this card; or nothing."""
        lost = dict.fromkeys(entry.key for entry in self.entries if not entry.survives_in(other.entries))
        keys = ", ".join(repr(key) for key in lost if key is not None)
        return self.edited or (f"has edits to its YAML{f' ({keys})' if keys else ''} that cannot stay" if lost else "")


def read_kept(path: Path) -> Kept:
    try:
        return _parse(read_document(path)) if path.is_file() else Kept()
    except ValueError as error:
        return Kept(edited=f"cannot be read, as {error}")
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. Fix its permissions, or move it.") from None


def compose(metadata: dict[str, Any], body: str, kept: Kept) -> bytes:
    """A whole card. ``body`` holds ``START`` and ``END``, and the user's section goes between them."""
    entries = arrange(metadata, kept.metadata, kept.entries)
    filled = _SECTION.sub(lambda _: "\n\n".join(filter(None, [START, kept.section, END])), body, count=1)
    marks = " ".join(entry.mark for entry in entries if entry.generated)
    seal = f"<!-- generated YAML: {marks} -->\n<!-- generated by prefkit: {_fingerprint(body)} -->"
    return f"---\n{as_text(entries)}---\n\n{filled.strip()}\n\n{seal}\n".encode(errors="replace")


def lost_edits(kept: Kept, card: bytes) -> str:
    """Why ``card`` lacks something that the user typed in the one that gave ``kept``; or nothing."""
    return kept.lost_in(_parse(card))


def set_aside(path: Path, card: bytes) -> None:
    """Copy the card at ``path``, if putting ``card`` in its place would lose something that the user typed."""
    if reason := lost_edits(read_kept(path), card):
        names = (path.with_name(f"README.edited-{number}.md") for number in itertools.count(1))
        partial = partial_name(copy := next(name for name in names if not name.exists()))
        with writing(copy):
            try:
                shutil.copyfile(path, partial).replace(copy)
            finally:
                partial.unlink(missing_ok=True)
        notice(f"{path} {reason}. The old card is now {copy}.")


def _parse(content: bytes) -> Kept:
    try:
        card, edited = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"), ""
    except UnicodeDecodeError:
        card, edited = content.decode(errors="replace"), "is not UTF-8"
    card = card.replace("\r\n", "\n")
    metadata: dict[str, Any] = {}
    entries: list[Entry] = []
    seal, marks = _SEAL.findall(card), _MARKS.findall(card)
    if header := _HEADER.match(card):
        card = card[header.end() :]
        try:
            metadata, entries = parse(header[1], marks[-1].split() if marks else None if seal else ())
        except ValueError as error:
            edited = f"has YAML that cannot be read, as {error}"
    if not edited and card.strip() and seal[-1:] != [_fingerprint(card)]:
        edited = "has edits outside its marked section"
    section = _SECTION.search(card)
    return Kept(section[1].strip("\n") if section and section[1].strip() else "", metadata, edited, entries)


def _fingerprint(body: str) -> str:
    """A hash of the generated words, whatever an editor did to the spaces between them."""
    words = _MARKS.sub("", _SEAL.sub("", _SECTION.sub("", body, count=1))).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:12]

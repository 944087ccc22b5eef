"""A file's text, within the limits on its size."""

import codecs
import re
from pathlib import Path

from annotators.files.problems import refuse
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: Path, encoding: str | None, max_gb: float | None) -> str:
    """The text, with ``\\n`` ending each line. ``max_gb`` is ``None`` where no flag moves the limit."""
    allowed = limits.SHEET_GB if max_gb is None else max_gb
    content = bytearray()
    try:
        with path.expanduser().open("rb") as file:
            size = path.expanduser().stat().st_size
            # A pipe does not know its size.
            while max(size, len(content)) <= allowed * 1e9 and (block := file.read(2**16)):
                content += block
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if (size := max(size, len(content))) > allowed * 1e9:
        more = f"If it is the right file, add {limits.raised_limit(size)}"
        fix = "Give --order only the rows to ask about" if max_gb is None else more
        raise PrefkitError(f"{path} has {size / 1e9:.3g} GB, and the limit is {allowed:g} GB. {fix}.")
    text = _decode(path, content, encoding)
    del content
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if (lines := text.count("\n")) > limits.SHEET_LINES:
        raise PrefkitError(
            f"{path} has {lines:,} lines, and the limit is {limits.SHEET_LINES:,}. Keep one row for each pair."
        )
    return text


def _decode(path: Path, content: bytearray, encoding: str | None) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise PrefkitError(f"{path} is a workbook or another binary file. Save it as CSV (UTF-8).")
    encoding = encoding or next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    if encoding is None and content.count(0) > len(content) / 4:
        encoding = "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    try:
        return content.decode(encoding or "utf-8")
    except LookupError:
        raise PrefkitError(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1251 or shift-jis.") from None
    except UnicodeDecodeError as error:
        start = error.start
    line = content.count(b"\n", 0, start) + 1
    fix = "Save it as UTF-8, or name its encoding with --encoding."
    # Windows-1252 decodes nearly anything, so it is assumed only where the result reads as Western text:
    # not where UTF-8 is mixed in, nor where whole words are accented letters, as Cyrillic or Japanese would be.
    foreign = re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]", content)
    if encoding is not None or foreign:
        raise refuse(path, line, f"This is not {encoding or 'UTF-8'} text. {fix}")
    text = content.decode("cp1252")
    sample = text[text.rfind("\n", 0, start) + 1 : text.find("\n", start) + 1 or None].strip()[-80:]
    notice(f"{path} is not UTF-8, and was read as Windows-1252: line {line} ends {sample!r}. Is that wrong? {fix}")
    return text

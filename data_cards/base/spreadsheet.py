"""Keeping text as text in a CSV file that a spreadsheet opens."""

_MARKED = ("=", "+", "-", "@", "\t", "\r", "'")
"""What a spreadsheet takes for the start of a formula, and the mark itself, so that escaping can be undone."""


def escape_cell(text: str) -> str:
    """Put one apostrophe before text that a spreadsheet would evaluate, or that starts with an apostrophe."""
    return f"'{text}" if text.startswith(_MARKED) else text


def unescape_cell(cell: str) -> str:
    """Undo :func:`escape_cell`. An apostrophe that it would not have written, as in ``'tis``, stays."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_MARKED) else cell

"""Rendering a card's Markdown, with users' text escaped."""

import functools
import re
from typing import Any

import jinja2

from data_cards.audit.report import Table
from data_cards.base.console import printable
from data_cards.card.user_text import END, START

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_SPECIAL = re.compile(r"[\\`*\[\]|#!~$<>&]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
_CODE_SPAN = re.compile(r"(`[\w.-]+`)")


def text(value: object) -> str:
    """``value`` on one line, with nothing in it that Markdown or HTML would act on."""
    return _escaped(printable(value).strip())


def sentence(value: str) -> str:
    """As :func:`text`, but a single word in backticks is shown as code."""
    parts = _CODE_SPAN.split(printable(value).strip())
    return "".join(part if number % 2 else _escaped(part) for number, part in enumerate(parts))


def _escaped(line: str) -> str:
    line = _SPECIAL.sub(lambda found: _ENTITIES.get(found[0], "\\" + found[0]), line)
    return _LIST_NUMBER.sub(r"\g<0>\\", line)


def code_block(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def table(given: Table) -> str:
    lines = [map(text, given.header), ["---"] * len(given.header)]
    lines += [["-" if cell in (None, "-", "") else sentence(str(cell)) for cell in row] for row in given.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(template: str, **values: Any) -> str:
    """Fill a card's template. The functions above are its filters, and ``your_text`` is the user's section."""
    return re.sub(r"\n{3,}", "\n\n", _compiled(template).render(your_text=f"{START}\n{END}", **values))


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": text, "sentence": sentence, "code_block": code_block, "table": table}
    return environment.from_string(template)

"""Telling episodes that start rightly from those of the reset that an earlier prefkit had."""

from collections.abc import Iterable, Mapping

from data_cards.format.format1 import RESET_VERSION, stale_tasks


def reset_version(tasks: Iterable[str]) -> dict[str, str]:
    """For a manifest's ``versions``."""
    return {RESET_VERSION: "2"} if stale_tasks(tasks, {}) else {}


def reset_fault(tasks: Iterable[str], versions: Mapping[str, str]) -> str | None:
    stale = stale_tasks(tasks, versions)
    return f"whose first observations of {', '.join(stale)} are wrong" if stale else None

"""Telling sound episodes from those that an earlier prefkit started or judged wrongly."""

from collections.abc import Collection, Mapping

from data_cards.store.faults import GRASP_TASK, GRASP_VERSION, RESET_VERSION, lacks_successes, stale_tasks


def reset_version(tasks: Collection[str]) -> dict[str, str]:
    """For a manifest's ``versions``."""
    needed = {RESET_VERSION: bool(stale_tasks(tasks, {})), GRASP_VERSION: lacks_successes(tasks, {})}
    return {name: "2" for name, is_needed in needed.items() if is_needed}


def reset_fault(tasks: Collection[str], versions: Mapping[str, str]) -> str | None:
    if stale := stale_tasks(tasks, versions):
        return f"whose first observations of {', '.join(stale)} are wrong"
    return f"which saw no success in {GRASP_TASK}" if lacks_successes(tasks, versions) else None

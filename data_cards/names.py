"""How tasks, splits and label sets are named."""

import re
from collections.abc import Collection, Iterable

from data_cards.errors import PrefkitError, unknown_name

SPLITS = ("train", "validation", "test_swapped", "test_heldout")
DEFAULT_LABELS = "pairs"


def task_name(text: str) -> str:
    """The usual spelling of a task: ``" Pick_Place-v3"`` gives ``"pick-place"``."""
    return text.strip().lower().replace("_", "-").removesuffix("-v3")


def task_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Distinct tasks, in order, from a comma-separated string or a list."""
    parts = names.split(",") if isinstance(names, str) else names
    return tuple(dict.fromkeys(task_name(part) for part in parts if part.strip()))


def known_tasks(names: str | Iterable[str], valid: Collection[str]) -> tuple[str, ...]:
    """The members of ``valid`` that ``names`` spell. Any other name is an error."""
    spelled = {task_name(name): name for name in valid}
    tasks = task_names(names)
    if not tasks:
        raise PrefkitError("The list of tasks is empty. Name at least one task.")
    for task in tasks:
        if task not in spelled:
            raise unknown_name("task", task, valid)
    return tuple(spelled[task] for task in tasks)


def label_config(labels: str) -> str:
    """The folder, and ``load_dataset`` config, that holds a label set."""
    return DEFAULT_LABELS if labels == DEFAULT_LABELS else f"pairs_{labels}"


def check_label_name(labels: str) -> None:
    """Refuse a name that would not be a safe folder name on every file system."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", labels) or labels.startswith("pairs_"):
        raise PrefkitError(
            f"{labels!r} cannot name a label set. Use up to 64 lower-case letters, digits, '-' and '_', "
            "starting with a letter or digit, and leave off the 'pairs_' prefix."
        )

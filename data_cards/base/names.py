"""How tasks are spelled."""

from collections.abc import Collection, Iterable

from data_cards.base.errors import PrefkitError, unknown_name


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

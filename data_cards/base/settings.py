"""Settings that check themselves. Each field is also a command-line flag of the same name."""

import os
import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings_files import read_settings, settings_file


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


def _parse_tasks(names: Any) -> tuple[str, ...]:
    if not (tasks := task_names(names)):
        raise ValueError("should name at least one task")
    return tasks


TaskNames = Annotated[tuple[str, ...], BeforeValidator(_parse_tasks)]
"""A comma-separated flag. A ``list[str]`` field is a repeatable flag instead."""
Seed = Annotated[int, Field(ge=0, le=limits.SEED)]


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def check_range(name: str, value: int, least: int, limit: int) -> None:
    """For a flag that is no field of any settings."""
    if not least <= value <= limit:
        rule = f"should be at least {least}" if value < least else f"has a limit of {limit:,}"
        raise PrefkitError(f"{name} {rule}, not {value}.")


def _is_named(name: str, value: Any, message: str) -> bool:
    """Whether ``message`` speaks of a setting: by its flag, or as an unknown name."""
    items = (str(item).lower() for item in (value if isinstance(value, list) else [value]))
    unknown = re.findall(r"^Unknown \w+ '(.*?)'\.", message.lower().capitalize())
    return flag(name) in re.findall(r"--[\w-]+", message) or any(item in unknown for item in (name, *items))


class Settings(BaseModel):
    """Frozen settings whose mistakes raise :class:`PrefkitError`, naming the flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    without_flags: ClassVar[tuple[str, ...]] = ()
    """Inherited fields that a command does not offer."""
    implied: ClassVar[dict[str, Any]] = {}
    """What was done before a field existed, and so by a stored run that does not name it."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if not first["loc"]:
                raise PrefkitError(message) from None
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                raise unknown_name("setting", name, type(self).model_fields) from None
            if first["type"] == "missing":
                shown = name.upper() if name in self.without_flags else flag(name)
                raise PrefkitError(f"{shown} is required.") from None
            if first["type"] == "less_than_equal" and first["ctx"]["le"] > 1:
                message = f"has a limit of {first['ctx']['le']:,}"
            raise PrefkitError(f"{flag(name)} {message}, not {first['input']!r}.") from None

    @classmethod
    def from_file(cls, source: str | os.PathLike[str], /, **overrides: Any) -> Self:
        """The settings in a YAML file, or those stored in a run's or a dataset's folder, changed by ``overrides``."""
        path = settings_file(Path(source).expanduser())
        command = getattr(cls, "method", cls.__name__.removesuffix("Settings").lower())
        values, lines = read_settings(path, command, cls.model_fields)
        values = values if lines else cls.implied | values
        values = {name: value for name, value in values.items() if value is not None and name not in overrides}
        try:
            return cls(**values | overrides)
        except PrefkitError as error:
            blamed = [name for name, value in values.items() if _is_named(name, value, str(error))]
            places = (f"{name} on line {lines[name]}" if lines else name for name in blamed)
            raise PrefkitError(f"{error} {path} sets {' and '.join(places)}." if blamed else str(error)) from None

    def _other_defaults(self) -> Collection[str]:
        """The fields whose default may be another one here, so that giving the usual one makes a difference."""
        return ()

    def changed(self, names: Collection[str]) -> list[str]:
        """Those of ``names`` that are fields, and not at their defaults."""
        fields = type(self).model_fields
        return [name for name in names if name in fields and getattr(self, name) != fields[name].default]

    def command(self, program: str) -> str:
        """The shell command that gives these settings to ``program``. Defaults are left out."""
        words: list[str] = []
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            given = value is not None and name in self.model_fields_set and name in self._other_defaults()
            if value == field.get_default(call_default_factory=True) and not given:
                continue
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            elif isinstance(value, list):
                words += [word for item in value for word in (flag(name), str(item))]
            else:
                words += [flag(name), ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
        return " ".join([program, *map(shlex.quote, words)])

"""What ``pref-gen`` and ``pref-train`` share: flags made from settings, and errors without tracebacks."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import Settings, flag
from data_cards.base.settings_files import field_type

Command = Callable[..., None]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. [default: one for each core]")]
ExecutorFlag = Annotated[Literal["local", "ray"], typer.Option(help="Work on this machine, or on a Ray cluster.")]
Address = Annotated[str | None, typer.Option(help="The Ray cluster's head, as HOST:PORT. [default: $RAY_ADDRESS]")]
_CONFIG_HELP = "Settings from a YAML file, or those of an earlier run's or dataset's folder. A flag overrides them."
_CONFIG = Annotated[Path | None, typer.Option(help=_CONFIG_HELP)]


def with_settings(model: type[Settings]) -> Callable[[Command], Command]:
    """Replace a command's ``settings`` parameter with ``--config``, and one flag for each field of ``model``.

    A field that has no flag is taken from the command's own argument of that name, if there is one. A command that has
    a parameter ``config`` is told that path too.
    """

    flags = [name for name in model.model_fields if name not in model.without_flags]

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def parse(**values: Any) -> None:
            given = {name: values.pop(name) for name in flags}
            given |= {name: values[name] for name in model.without_flags if name in values}
            given = {name: value for name, value in given.items() if value is not None}
            config = values["config"] if "config" in own else values.pop("config")
            command(settings=model(**given) if config is None else model.from_file(config, **given), **values)

        parameters: list[inspect.Parameter] = []
        for parameter in own.values():
            if parameter.name == "settings":
                parameters.append(inspect.Parameter("config", parameter.KEYWORD_ONLY, default=None, annotation=_CONFIG))
                parameters += [_parameter(model, name) for name in flags]
            elif parameter.name != "config":
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        parse.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parse

    return decorate


def _parameter(model: type[Settings], name: str) -> inspect.Parameter:
    """A flag that is ``None`` unless typed, so that the settings know which fields were given."""
    field = model.model_fields[name]
    kind: Any = field_type(field)
    if get_origin(kind) is tuple:
        kind = str
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    names = f"{flag(name)}/{flag('no_' + name)}" if kind is bool else flag(name)
    shown = ",".join(map(str, default)) if isinstance(default, tuple | list) else default
    shown = f"{shown:.6g}" if isinstance(shown, float) else shown
    shown = ("on" if shown else None) if isinstance(shown, bool) else shown
    text = field.description or ""
    suffix = "" if shown is None or shown == "" or "[default:" in text else f" [default: {shown}]"
    suffix = " [required]" if field.is_required() else suffix
    option = typer.Option(names, help=text.removesuffix(suffix.strip()).rstrip() + suffix, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def run(program: str, about: str, commands: Mapping[str, Command]) -> None:
    """Run the command line. A user's mistake ends it with one message and status 1."""
    app = typer.Typer(
        help=about,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in commands.items():
        # Left to itself, the list of commands cuts a summary short.
        app.command(name, short_help=re.split(r"(?<=\.)\s", inspect.getdoc(command) or "")[0])(command)
    try:
        app(prog_name=program)
    except (PrefkitError, OSError) as error:
        notice(f"error: {error}")
        sys.exit(1)

"""What ``pref-gen`` and ``pref-train`` share: flags made from settings, and errors without tracebacks."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import Settings, flag

Command = Callable[..., None]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. [default: one for each core]")]
ExecutorFlag = Annotated[Literal["local", "ray"], typer.Option(help="Work on this machine, or on a Ray cluster.")]
Address = Annotated[str | None, typer.Option(help="The Ray cluster's head, as HOST:PORT. [default: $RAY_ADDRESS]")]


def with_settings(model: type[Settings]) -> Callable[[Command], Command]:
    """Replace a command's ``settings`` parameter with one flag for each field of ``model``.

    A field that has no flag is taken from the command's own argument of that name, if there is one.
    """

    flags = [name for name in model.model_fields if name not in model.without_flags]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def parse(**values: Any) -> None:
            given = {name: values.pop(name) for name in flags}
            given |= {name: values[name] for name in model.without_flags if name in values}
            command(settings=model(**{k: v for k, v in given.items() if v is not None}), **values)

        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name == "settings":
                parameters += [_parameter(model, name) for name in flags]
            else:
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        parse.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parse

    return decorate


def _parameter(model: type[Settings], name: str) -> inspect.Parameter:
    """A flag that is ``None`` unless typed, so that the settings know which fields were given."""
    field = model.model_fields[name]
    kind: Any = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        kind = str
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    names = f"{flag(name)}/{flag('no_' + name)}" if default is True else flag(name)
    shown = ",".join(map(str, default)) if isinstance(default, tuple | list) else default
    shown = f"{shown:.6g}" if isinstance(shown, float) else shown
    suffix = "" if shown is None or shown == "" or isinstance(shown, bool) else f" [default: {shown}]"
    suffix = " [required]" if field.is_required() else suffix
    text = field.description or ""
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

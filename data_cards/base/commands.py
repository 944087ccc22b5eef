"""What ``pref-gen`` and ``pref-train`` share: flags made from settings, grouped help, and short errors."""

import atexit
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import Settings, flag
from data_cards.base.settings_files import field_type

Command = Callable[..., object]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Workers = Annotated[int | None, typer.Option(help="Worker processes. [default: one for each core]")]
ExecutorFlag = Annotated[Literal["local", "ray"], typer.Option(help="Work on this machine, or on a Ray cluster.")]
Address = Annotated[str | None, typer.Option(help="The Ray cluster's head, as HOST:PORT. [default: $RAY_ADDRESS]")]
MEMORY_HELP = "Gigabytes of data to keep in memory. The rest is read from scratch files. [default: 0.6]"
MemoryGb = Annotated[float | None, typer.Option(help=MEMORY_HELP)]
_CONFIG_HELP = "Read settings from a YAML file, or from the folder of a run or dataset. Flags override them."
_CONFIG = Annotated[Path | None, typer.Option(help=_CONFIG_HELP)]


def common(names: str) -> Callable[[Command], Command]:
    """Name, separated by spaces, the parameters that most users need. ``--help`` lists the others as advanced."""

    def decorate(command: Command) -> Command:
        vars(command)["common"] = names.split()
        return command

    return decorate


def with_settings(model: type[Settings], shared: Command = lambda: None) -> Callable[[Command], Command]:
    """Replace a command's ``settings`` parameter with ``--config``, and one flag for each field of ``model``.

    A field that has no flag is taken from the command's own argument of that name, if there is one. A command that has
    a parameter ``config`` is told that path too. Its ``**`` parameter stands for the parameters of ``shared``.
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
                parameters.append(parameter.replace(name="config", default=None, annotation=_CONFIG))
                parameters += [_flag(model, name) for name in flags]
            elif parameter.kind == parameter.VAR_KEYWORD:
                parameters += inspect.signature(shared).parameters.values()
            elif parameter.name != "config":
                parameters.append(parameter)
        vars(parse)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        parse.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parse

    return decorate


def _flag(model: type[Settings], name: str) -> inspect.Parameter:
    """A flag that is ``None`` unless typed, so that the settings know which fields were given."""
    field = model.model_fields[name]
    kind: Any = field_type(field)
    if get_origin(kind) is tuple:
        kind = str
    text = (field.description or "").removesuffix(" [required]")
    if field.is_required():
        text += " [required]"
    elif "[default:" not in text and (shown := _shown(field.get_default(call_default_factory=True))):
        text += f" [default: {shown}]"
    names = f"{flag(name)}/{flag('no_' + name)}" if kind is bool else flag(name)
    option = typer.Option(None, names, help=text, show_default=False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)


def _shown(default: Any) -> str:
    if default is None or isinstance(default, bool):
        return "on" if default else ""
    if isinstance(default, tuple | list):
        return ",".join(map(str, default))
    return f"{default:.6g}" if isinstance(default, float) else str(default)


class _Program(TyperGroup):
    """Lists its commands by job. Typer's own panels need rich, which is slow to load."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, commands in groupby(self.commands.items(), lambda item: vars(item[1])["rich_help_panel"]):
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), command.short_help) for name, command in commands])


class _Command(TyperCommand):
    """Lists its common flags before the advanced ones."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        unlisted = {each.name: each for each in self.get_params(ctx)}
        sections = {
            "Arguments": [name for name, each in unlisted.items() if each.param_type_name == "argument"],
            "Options": getattr(self.callback, "common", list(unlisted)),
            "Advanced options": list(unlisted),
        }
        for title, names in sections.items():
            if rows := [unlisted.pop(name).get_help_record(ctx) for name in names if name in unlisted]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def run(program: str, about: str, jobs: Mapping[str, Mapping[str, Command]]) -> None:
    """Run the command line, given each job's commands by name. A user's mistake ends it with a message and status 1."""
    app = typer.Typer(
        cls=_Program,
        help=about,
        epilog=f"Run {program} COMMAND --help for a command's flags.",
        context_settings={"max_content_width": 120},
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(lambda: None)  # Without one, Typer would take a single command for the whole program.
    listed = [(job, name, command) for job, commands in jobs.items() for name, command in commands.items()]
    named = [(job, name, command) for job, name, command in listed if sys.argv[1:2] == [name]]
    for job, name, command in named or listed:  # Building every command's flags takes 40 ms.
        first_sentence = re.split(r"(?<=\.)\s", inspect.getdoc(command) or "")[0]
        app.command(name, cls=_Command, short_help=first_sentence, rich_help_panel=job)(command)
    # Loading torch leaves half a million objects. Searching them for garbage as they come, and at exit, takes a second.
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)
    try:
        app(prog_name=program)
    except (PrefkitError, OSError) as error:
        notice(f"error: {error}")
        sys.exit(1)

"""One subcommand for each training method, made from its settings."""

from pathlib import Path
from typing import Annotated

import typer

import trainer
from data_cards.base.commands import Command, JsonFlag, with_settings
from data_cards.base.console import notice
from trainer.cli.results import print_metrics
from trainer.core.settings import RunSettings
from trainer.methods import METHODS
from trainer.runs.measures import with_labels


def _say_if_repeated(config: Path, run: "trainer.Run") -> None:
    from trainer.comparing.repeats import repeat_verdict
    from trainer.runs.folder import CONFIG, METRICS

    folder = (config.parent if config.name == CONFIG else config).expanduser()
    if (folder / METRICS).is_file() and (verdict := repeat_verdict(trainer.open_run(folder), run)):
        notice(verdict)


def _command(model: type[RunSettings]) -> Command:
    def command(
        settings: RunSettings,
        config: Path | None = None,
        out: Annotated[Path | None, typer.Option(help="The run's folder. [default: a new one in runs/]")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, or the latest.")] = False,
        json: JsonFlag = False,
    ) -> None:
        run = trainer.train(settings, out, resume=resume)
        print_metrics(run.path, with_labels(run), json=json)
        if config is not None:
            _say_if_repeated(config, run)

    command.__doc__ = model.__doc__
    return with_settings(model)(command)


COMMANDS = {name: _command(method.settings) for name, method in METHODS.items()}

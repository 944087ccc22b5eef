"""One subcommand for each training method, made from its settings."""

from pathlib import Path
from typing import Annotated

import typer

import trainer
from data_cards.base.commands import Command, JsonFlag, with_settings
from trainer.cli.results import print_metrics
from trainer.core.settings import RunSettings
from trainer.methods import METHODS


def _command(model: type[RunSettings]) -> Command:
    def command(
        settings: RunSettings,
        out: Annotated[Path | None, typer.Option(help="The run's folder. [default: a new one in runs/]")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, or the latest.")] = False,
        json: JsonFlag = False,
    ) -> None:
        run = trainer.train(settings, out, resume=resume)
        print_metrics(run.path, run.metrics, json=json)

    command.__doc__ = model.__doc__
    return with_settings(model)(command)


COMMANDS = {name: _command(method.settings) for name, method in METHODS.items()}

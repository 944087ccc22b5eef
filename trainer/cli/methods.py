"""The commands that train: one for each method, made from its settings, and ``reproduce``."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import trainer
from data_cards.base import limits
from data_cards.base.commands import Address, Command, ExecutorFlag, JsonFlag, Workers, common, with_settings
from data_cards.base.console import notice, print_json, printable
from data_cards.base.settings import check_range
from trainer.cli.rewards import print_reward_run
from trainer.cli.runs import print_metrics
from trainer.core.settings import RunSettings
from trainer.methods import METHODS
from trainer.methods.ppl import OnlinePPLSettings
from trainer.runs.measures import with_labels

_TABLES = (
    "recouple-1, recouple-2, recouple-3, confound, teachers, queries, heldout-policy, twins, swapped-policies, "
    "steered-policies, reasons-worth, few-labels, cameras, loop, ppl, centred, ppl-online, policy-labels or "
    "policy-gaps."
)


def commands(*families: str) -> dict[str, Command]:
    return {name: _command(method) for name, method in METHODS.items() if method.family in families}


def online_commands() -> dict[str, Command]:
    """What ``--online`` turns a command into, with flags of its own."""
    return {"ppl": _command(OnlinePPLSettings)}


def _command(model: type[RunSettings]) -> Command:
    def command(
        settings: RunSettings,
        config: Path | None = None,
        out: Annotated[Path | None, typer.Option(help="The run's folder. [default: a new one in runs/]")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, or the latest one.")] = False,
        json: JsonFlag = False,
    ) -> None:
        run = trainer.train(settings, out, resume=resume)
        title = model.model_construct(None, **run.config["settings"]).title
        if json:
            print_metrics(run.path, with_labels(run), json=True)
        elif run.config["kind"] == "reward":
            print_reward_run(run, title)
        else:
            print(printable(f"Method: {title}."))
            print_metrics(run.path, with_labels(run), json=False)
            print(f"Load it in Python with trainer.load_policy({str(run.path)!r})")
            if run.metrics.get("stopped"):
                print(f"To continue it: {shlex.join(['pref-train', model.method, '--out', str(run.path), '--resume'])}")
        if config is not None:
            _say_if_repeated(config, run)

    command.__doc__ = model.__doc__
    usual = common(
        "data labels tasks inputs chunk loss variant online queries teacher budget select steps seed device out resume"
    )
    return usual(with_settings(model)(command))


def _say_if_repeated(config: Path, run: "trainer.Run") -> None:
    from trainer.comparison.groups import repeat_verdict
    from trainer.runs.folder import CONFIG, METRICS

    folder = (config.parent if config.name == CONFIG else config).expanduser()
    if (folder / METRICS).is_file() and (verdict := repeat_verdict(trainer.open_run(folder), run)):
        notice(verdict)


@common("out quick seeds device")
def reproduce(
    table: Annotated[str, typer.Argument(metavar="TABLE", help=_TABLES)],
    out: Annotated[Path, typer.Option(help="The folder for datasets, runs and reports.")] = Path("runs/reproduce"),
    quick: Annotated[bool, typer.Option("--quick", help="A tiny version in OUT/quick, to try the command.")] = False,
    seeds: Annotated[int | None, typer.Option(help="How many training seeds. [default: the table's own]")] = None,
    row: Annotated[list[str] | None, typer.Option(help="Make only rows with these words. Repeatable.")] = None,
    loss: Annotated[list[str] | None, typer.Option(help="Your loss or score, as module:callable. Repeatable.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    workers: Workers = None,
    executor: ExecutorFlag = "local",
    address: Address = None,
    json: JsonFlag = False,
) -> None:
    """Make a table of results. It generates the data it lacks, trains every method and seed, and can be resumed."""
    if seeds is not None:  # Here too, since the tables take seconds to load.
        check_range("--seeds", seeds, 1, limits.TABLE_SEEDS)
    where: dict[str, Any] = {"device": device, "workers": workers, "executor": executor, "address": address}
    report = trainer.reproduce(table, out, quick=quick, seeds=seeds, rows=row or (), losses=loss or (), **where)
    page = out.expanduser() / ("quick" if quick else "") / f"{table}.md"
    if json:
        print_json(report)
    else:
        print(page.read_text(encoding="utf-8"), end="")
    notice(f"Wrote {page}, with its JSON and its plot beside it.")

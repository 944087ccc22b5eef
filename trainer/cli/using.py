"""``pref-train eval`` and ``pref-train relabel``: what can be done with a finished run."""

from pathlib import Path
from typing import Annotated

import typer

import data_cards
import trainer
from data_cards.base.budget import MEMORY_HELP, memory_budget
from data_cards.base.commands import JsonFlag
from data_cards.base.console import notice, print_json
from data_cards.base.errors import PrefkitError
from trainer.cli.results import print_metrics

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A finished run's folder.")]
Data = Annotated[str | None, typer.Option(help="A reward model's data: a folder or Hub id. [default: the run's own]")]
MemoryGb = Annotated[float | None, typer.Option(help=MEMORY_HELP)]


def evaluate(
    run: RunFolder,
    data: Data = None,
    eval_labels: Annotated[str | None, typer.Option(help="The label set that accuracy is scored against.")] = None,
    episodes: Annotated[int | None, typer.Option(help="A policy's new starts for each task. [default: 200]")] = None,
    seed: Annotated[int | None, typer.Option(help="Chooses those starts. [default: 0]")] = None,
    video: Annotated[bool, typer.Option("--video", help="Film the first few of them, as RUN/video.mp4.")] = False,
    clone: Annotated[bool, typer.Option("--clone", help="Measure the plain clone that a policy began as.")] = False,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Measure a policy's success on unseen starts, or a reward model's accuracy on a dataset."""
    if trainer.open_run(run).config["kind"] == "reward":
        if video or clone or episodes is not None or seed is not None:
            raise PrefkitError(f"{run} holds a reward model. --episodes, --seed, --video and --clone are for a policy.")
        with memory_budget(memory_gb):
            metrics = trainer.evaluate_reward(run, data=data, eval_labels=eval_labels)
    else:
        if data or eval_labels:
            raise PrefkitError(f"{run} holds a policy, which is measured in its simulator. Leave out the data flags.")
        if memory_gb is not None:
            raise PrefkitError("--memory-gb has no effect on measuring a policy, which reads no data. Leave it out.")
        given = {name: value for name, value in (("episodes", episodes), ("seed", seed)) if value is not None}
        metrics = trainer.evaluate_policy(run, video=run / "video.mp4" if video else None, clone=clone, **given)
        if video:
            notice(f"Wrote {run / 'video.mp4'}.")
    print_metrics(run, metrics, json=json, of_clone=clone)


def relabel(
    run: RunFolder,
    data: Data = None,
    tasks: Annotated[str | None, typer.Option(help="Tasks to relabel, separated by commas.")] = None,
    out: Annotated[Path | None, typer.Option(help="The Parquet file to write. [default: RUN/rewards.parquet]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Write a reward model's reward for every step of a dataset."""
    import pyarrow.parquet as pq

    with memory_budget(memory_gb):
        path = trainer.relabel(run, out, data=data, tasks=tasks, overwrite=overwrite)
    if json:
        print_json({"path": str(path)})
    else:
        print(f"Wrote the rewards of {episode_share(pq.read_metadata(path).num_rows, run, data)} to {path}.")


def episode_share(count: int, run: Path, data: str | None) -> str:
    """Such as "16 of the dataset's 240 episodes"."""
    dataset = data_cards.open_dataset(data or trainer.open_run(run).config["settings"]["data"])
    total = sum(1 for split in dataset.splits for _ in dataset.iter_episodes(split, arrays=()))
    return f"all {total} episodes" if count == total else f"{count} of the dataset's {total} episodes"

"""The commands that use a trained reward model."""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import data_cards
import trainer
from data_cards.base.commands import JsonFlag, MemoryGb
from data_cards.base.console import print_json, print_table
from data_cards.format.folders import DEFAULT_LABELS
from trainer.cli.runs import Data, RunFolder

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="A reward model's run, or an ensemble of several.")]
_SHOWN = 5


def score(
    runs: Runs,
    data: Data = None,
    by: Annotated[str | None, typer.Option(help="A sentence to score by. [default: each episode's task]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Score these tasks alone, separated by commas.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("scores.csv"),
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Score and rank a dataset's episodes, by their task or by a sentence."""
    with data_cards.memory_budget(memory_gb):
        scored = trainer.score_episodes(runs, data=data, by=by, tasks=tasks, out=out)
    if json:
        print_json({"path": str(out), "episodes": [asdict(episode) for episode in scored]})
        return
    counts, worst = Counter(episode.task for episode in scored), {episode.task: episode for episode in scored}
    best = {episode.task: episode for episode in reversed(scored)}
    header = ["task", "episodes", "best", "score", "worst", "score"]
    rows = [(t, n, best[t].episode_id, best[t].score, worst[t].episode_id, worst[t].score) for t, n in counts.items()]
    print_table("Each task's best and worst episode", header, rows)
    if len(runs) > 1:
        unsure = {each.task: each for each in sorted(scored, key=lambda each: each.uncertainty or 0)}
        doubts = [(t, unsure[t].episode_id, unsure[t].score, unsure[t].uncertainty) for t in counts]
        print_table("Where the runs disagree most", ["task", "episode", "score", "uncertainty"], doubts)
    print(f"Wrote the scores of {_episode_share(len(scored), runs[0], data)} to {out}.")


def explain(
    run: RunFolder,
    episode: Annotated[str, typer.Option(help="An episode's id, or its number in the source that it came from.")],
    data: Data = None,
    out: Annotated[Path, typer.Option(help="The folder for a plot and a CSV, named by the id.")] = Path("explained"),
    json: JsonFlag = False,
) -> None:
    """Plot an episode's learned reward beside its frames. Each reason's share is shown too."""
    found = trainer.explain_episode(run, episode, out, data=data)
    if json:
        rewards, files = found.rewards.tolist(), list(map(str, found.files))
        print_json({"episode_id": found.episode_id, "rewards": rewards, "shares": found.shares, "files": files})
        return
    if found.shares:
        rows = sorted(found.shares.items(), key=lambda row: -row[1])
        title = f"The {len(rows)} commonest training reasons, and their shares of the reward's changes, which overlap"
        print_table(title, ["reason", "share"], rows)
    print(f"Wrote {' and '.join(map(str, found.files))}.")


def rank(
    runs: Runs,
    by: Annotated[
        Literal["uncertainty", "disagreement"] | None,
        typer.Option(help="What comes first. [default: uncertainty for one run, disagreement for several]"),
    ] = None,
    data: Data = None,
    labels: Annotated[str, typer.Option(help="The label set whose pairs are ranked.")] = DEFAULT_LABELS,
    split: Annotated[str, typer.Option(help="The split whose pairs are ranked.")] = "train",
    tasks: Annotated[str | None, typer.Option(help="Rank these tasks alone, separated by commas.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("order.csv"),
    json: JsonFlag = False,
) -> None:
    """Choose the pairs to label next. The order is for pref-gen label and annotate."""
    ranked = trainer.rank_pairs(runs, by=by, data=data, labels=labels, split=split, tasks=tasks, out=out)
    if json:
        print_json({"path": str(out), "pairs": [asdict(pair) for pair in ranked]})
        return
    rows = [(pair.pair_id, pair.task, pair.score) for pair in ranked[:_SHOWN]]
    title = f"The first {len(rows)} of {len(ranked)} ranked pairs, all from the {split} split"
    print_table(title, ["pair_id", "task", "score"], rows)
    print(f"Ask about them in this order with --order {shlex.quote(str(out))} in pref-gen label or pref-gen annotate.")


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

    with data_cards.memory_budget(memory_gb):
        path = trainer.relabel(run, out, data=data, tasks=tasks, overwrite=overwrite)
    if json:
        print_json({"path": str(path)})
    else:
        print(f"Wrote the rewards of {_episode_share(pq.read_metadata(path).num_rows, run, data)} to {path}.")


def _episode_share(count: int, run: Path, data: str | None) -> str:
    """Such as "16 of the dataset's 240 episodes"."""
    dataset = data_cards.open_dataset(data or trainer.open_run(run).config["settings"]["data"])
    total = sum(1 for split in dataset.splits for _ in dataset.iter_episodes(split, arrays=()))
    return f"all {total} episodes" if count == total else f"{count} of the dataset's {total} episodes"

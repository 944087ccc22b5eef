"""``pref-train score``."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import trainer
from data_cards.base.budget import memory_budget
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_json, print_table
from trainer.cli.using import Data, MemoryGb, episode_share


def score(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN", help="A reward model's run. Several are an ensemble, which gives an uncertainty."
        ),
    ],
    data: Data = None,
    by: Annotated[str | None, typer.Option(help="A sentence to score by. [default: each episode's task]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Score these tasks alone, separated by commas.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("scores.csv"),
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Rank a dataset's episodes by a reward model: by their task, or by a sentence."""
    with memory_budget(memory_gb):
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
    print(f"Wrote the scores of {episode_share(len(scored), runs[0], data)} to {out}.")

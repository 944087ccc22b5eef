"""``pref-train explain``."""

from pathlib import Path
from typing import Annotated

import typer

import trainer
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_json, print_table
from trainer.cli.using import Data, RunFolder


def explain(
    run: RunFolder,
    episode: Annotated[str, typer.Option(help="An episode's id, or its number in the source that it came from.")],
    data: Data = None,
    out: Annotated[Path, typer.Option(help="The folder for a plot and a CSV, named by the id.")] = Path("explained"),
    json: JsonFlag = False,
) -> None:
    """Draw an episode's learned reward over time beside its frames, with each reason's share."""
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

"""The commands that use a trained reward model."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import typer

import data_cards
import trainer
from data_cards.base.commands import JsonFlag, MemoryGb, common
from data_cards.base.console import notice, number, print_json, print_table, printable
from data_cards.format.folders import DEFAULT_LABELS
from trainer.cli.runs import Data, RunFolder
from trainer.runs.measures import reward_findings

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="A reward model's run, or an ensemble of several.")]
_SHOWN = 5


def score(
    runs: Runs,
    data: Data = None,
    by: Annotated[str | None, typer.Option(help="A sentence to score by. [default: each episode's task]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Score only these tasks, separated by commas.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("scores.csv"),
    report: Annotated[Path | None, typer.Option(help="An HTML file to write, with clips from worst to best.")] = None,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Score and rank a dataset's episodes, by their task or by a sentence."""
    with data_cards.memory_budget(memory_gb):
        scored = trainer.score_episodes(runs, data=data, by=by, tasks=tasks, out=out, report=report)
    finished = list(map(trainer.open_run, runs))
    if json:
        written = {"path": str(out), "report": report and str(report), "verdicts": _verdicts(finished)}
        print_json(written | {"episodes": [asdict(episode) for episode in scored]})
        return
    for task, group in groupby(scored, lambda episode: episode.task):
        episodes = list(group)
        best, worst = (f"{each.name} (score {number(each.score, 3)})" for each in (episodes[0], episodes[-1]))
        print(printable(f"{task}: the best of {len(episodes)} episodes is {best}, and the worst is {worst}."))
        if len(runs) > 1:
            unsure = max(episodes, key=lambda episode: episode.uncertainty or 0)
            print(f"  The runs disagree most about {unsure.name} (uncertainty {number(unsure.uncertainty or 0, 3)}).")
    print(f"Wrote the scores of {_episode_share(len(scored), runs[0], data)} to {out}.")
    if by is None:  # A verdict says nothing about scores by a sentence.
        _print_verdicts(finished)
    if report:
        print(f"Next: open {report} in a browser, and tick the episodes to drop.")
    else:
        words = ["pref-train", "score", *map(str, runs), "--report", "report.html"]
        given = {"--data": data, "--by": by, "--tasks": tasks}
        words += [word for flag, value in given.items() if value for word in (flag, value)]
        print(f"To see them: {shlex.join(words)}")


@common("source keep drop out anyway")
def curate(
    run: RunFolder,
    source: Annotated[str | None, typer.Option(help="The recordings. [default: the ones imported]")] = None,
    keep: Annotated[float | None, typer.Option(help="The share to keep. [default: all but the poor]")] = None,
    drop: Annotated[str | None, typer.Option(help="In place of --keep: the episodes to drop, such as 3,17.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder. [default: curated, or curated-2, ...]")] = None,
    anyway: Annotated[bool, typer.Option("--anyway", help="Use a model that is not shown to beat chance.")] = False,
    repo_id: Annotated[str, typer.Option(help="The name of the new dataset in LeRobot.")] = "local/curated",
    data: Data = None,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Drop the worst episodes of your recordings. The source is never changed."""
    with data_cards.memory_budget(memory_gb):
        done = trainer.curate(run, source, out, keep=keep, drop=drop, data=data, repo_id=repo_id, anyway=anyway)
    if json:
        print_json(asdict(done) | {"path": str(done.path)})
        return
    _print_verdicts([trainer.open_run(run)])
    kept, excluded = len(done.keep_episodes), done.exclude_episodes
    print(f"Kept {kept} of {kept + len(excluded)} episodes. {done.path / 'prefkit.json'} lists the others: {excluded}")
    if keep is None and drop is None:
        print("Only clearly poor episodes are dropped. To keep just the best-scoring 70%, add --keep 0.7.")
    if done.masks:
        print(f"The copy in {done.path} has masks for robomimic's train.hdf5_filter_key: {', '.join(done.masks)}.")
    if done.convert_command:
        print(f"LeRobot trains on v3.0 only. In its environment, convert the copy, once:\n  {done.convert_command}")
    if done.train_flags:
        train = shlex.join(["lerobot-train", *done.train_flags, "--policy.type=act", "--policy.push_to_hub=false"])
        print(f"Next, with this or any other policy:\n  {train}")


def print_reward_run(run: "trainer.Run", method: str) -> None:
    """What a reward run found, in a few lines, and what to do next."""
    from data_cards.store.catalog import catalog, imported_sources
    from trainer.runs.verdict import beats_chance

    for warning in run.metrics.get("warnings", ()):
        notice(f"warning: {printable(warning)}")
    folder, settings = shlex.quote(str(run.path)), run.config["settings"]
    print(printable(f"Trained {method} on the label set {settings['labels']!r}. The reward model is in {run}."))
    for sentence in reward_findings(run):
        print(printable(sentence))
    _print_verdicts([run])
    print(f"For accuracy by task, and calibration: pref-train eval {folder}")
    dataset, look = data_cards.open_dataset(settings["data"]), f"pref-train score {folder} --report report.html"
    if beats_chance(run.metrics) and any(entry.number is not None for entry in catalog(dataset).values()):
        print(f"To see the episodes from worst to best: {look}")
        for source in [f" --source {shlex.quote(source)}" for source in imported_sources(dataset)] or [""]:
            print(f"Next: pref-train curate {folder}{source}")
    else:
        print(f"Next: {look}")


def _verdicts(runs: Sequence["trainer.Run"]) -> list[str]:
    from trainer.runs.verdict import NOT_SHOWN

    return [run.metrics.get("verdict", NOT_SHOWN) for run in runs]


def _print_verdicts(runs: Sequence["trainer.Run"]) -> None:
    from trainer.runs.verdict import verdict_sentence

    for run in runs:
        print(printable(f"{run}: {verdict_sentence(run.metrics)}" if len(runs) > 1 else verdict_sentence(run.metrics)))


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
        shown = {"episode_id": found.episode_id, "rewards": rewards, "shares": found.shares, "files": files}
        print_json(shown | {"verdict": _verdicts([trainer.open_run(run)])[0]})
        return
    if found.shares:
        rows = sorted(found.shares.items(), key=lambda row: -row[1])
        title = "The share of the reward's variance along each common reason. Shares overlap, so need not add up to 1."
        print_table(title, ["reason", "share"], rows)
    _print_verdicts([trainer.open_run(run)])
    print(f"Wrote {' and '.join(map(str, found.files))}.")


def rank(
    runs: Runs,
    by: Annotated[
        Literal["uncertainty", "disagreement"] | None,
        typer.Option(help="What to sort by. [default: uncertainty for one run, disagreement for several]"),
    ] = None,
    data: Data = None,
    labels: Annotated[str, typer.Option(help="The label set whose pairs are ranked.")] = DEFAULT_LABELS,
    split: Annotated[str, typer.Option(help="The split whose pairs are ranked.")] = "train",
    tasks: Annotated[str | None, typer.Option(help="Rank only these tasks, separated by commas.")] = None,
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
    manifest = data_cards.open_dataset(data or trainer.open_run(run).config["settings"]["data"]).manifest
    total = sum(manifest.files[path].rows or 0 for path in manifest.shards("episodes"))
    return f"all {total} episodes" if count == total else f"{count} of the dataset's {total} episodes"

"""The commands that measure, compare and share finished runs."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import data_cards
import trainer
from data_cards.base.commands import JsonFlag, MemoryGb
from data_cards.base.console import notice, number, print_json, print_table, printable
from data_cards.base.errors import PrefkitError
from data_cards.hub.cli import DryRun, License, Public, RepoId, print_push
from trainer.runs.measures import policy_findings, policy_tables, reward_tables, unscored

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A finished run's folder.")]
Data = Annotated[str | None, typer.Option(help="A reward model's data: a folder or Hub id. [default: the run's own]")]
_ONE_SEED = (
    "A test that allows for {} alone says whether these trained models differ on new episodes. It says nothing of "
    "another seed, and so nothing of the method: for that, train three or more seeds of each."
)
_SCOPES = {
    "pairs": _ONE_SEED.format("pairs"),
    "starts": _ONE_SEED.format("starts"),
    "seeds": "A test that allows for seeds says whether the groups differ when trained again on the same data.",
}


def evaluate(
    run: RunFolder,
    data: Data = None,
    eval_labels: Annotated[str | None, typer.Option(help="The label set that accuracy is scored against.")] = None,
    episodes: Annotated[int | None, typer.Option(help="A policy's test episodes for each task. [default: 200]")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed of those episodes. [default: 0]")] = None,
    video: Annotated[bool, typer.Option("--video", help="Save the first few of them as RUN/video.mp4.")] = False,
    clone: Annotated[bool, typer.Option("--clone", help="Test the behaviour clone instead.")] = False,
    network: Annotated[str | None, typer.Option(help="Your network's module:factory, if trained elsewhere.")] = None,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Measure a policy's success, or a reward model's accuracy. A policy is tested on new episodes."""
    if trainer.open_run(run).config["kind"] == "reward":
        if video or clone or network or episodes is not None or seed is not None:
            raise PrefkitError(
                f"{run} holds a reward model. --episodes, --seed, --video, --clone and --network are for a policy."
            )
        with data_cards.memory_budget(memory_gb):
            metrics = trainer.evaluate_reward(run, data=data, eval_labels=eval_labels)
    else:
        if data or eval_labels or memory_gb is not None:
            raise PrefkitError(f"{run} holds a policy. --data, --eval-labels and --memory-gb are for a reward model.")
        named = {"episodes": episodes, "seed": seed, "network": network}
        given: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
        metrics = trainer.evaluate_policy(run, video=run / "video.mp4" if video else None, clone=clone, **given)
        if video:
            notice(f"Wrote {run / 'video.mp4'}.")
    print_metrics(run, metrics, json=json, of_clone=clone)


def print_metrics(run: Path, metrics: dict[str, Any], *, json: bool, of_clone: bool = False) -> None:
    if json:
        print_json({"run": str(run), **metrics})
    elif "accuracy" in metrics:
        from trainer.runs.verdict import verdict_sentence

        print(f"The reward model in {run}:\n")
        for title, columns, rows in reward_tables(metrics):
            print_table(printable(title), columns, rows)
        if sentence := unscored(metrics):
            print(printable(sentence))
        print(printable(verdict_sentence(metrics)))
    elif tables := list(policy_tables(metrics, f"the clone in {run}" if of_clone else run)):
        for table in tables:
            print_table(*table)
        for sentence in policy_findings(metrics):
            print(printable(sentence))
    else:
        print(f"Trained {run}. It was not evaluated in a simulator.")
    if "labels" in metrics and not json:
        print(f"It learned from the label set {metrics['labels']!r}.")
    if "answer_set" in metrics and not json:
        from trainer.runs.folder import PROGRESS

        flags = shlex.join(["--data", str(run / "data"), "--labels", metrics["answer_set"]])
        print(printable(f"Its plot is {run / PROGRESS}. To build on its episodes and answers, train with {flags}"))
    for warning in metrics.get("warnings", ()):
        notice(f"warning: {printable(warning)}")


def push(
    run: RunFolder,
    repo_id: RepoId,
    license: License = None,
    public: Public = False,
    dry_run: DryRun = False,
    json: JsonFlag = False,
) -> None:
    """Upload a model, with its card, to the Hugging Face Hub. Run it again to finish after a failure."""
    print_push(trainer.push_run(run, repo_id, license=license, public=public, dry_run=dry_run), json=json)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished runs. The first is the baseline.")],
    data: Annotated[list[str] | None, typer.Option(help="Where a reward model's data has moved. Repeatable.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the CSV files and the plot.")] = Path("comparison"),
    json: JsonFlag = False,
) -> None:
    """Compare runs with the first. It shows the settings that differ, the means over seeds, and a paired test."""
    found = trainer.compare_runs(runs, out, data=data or ())
    if json:
        groups = [
            vars(g) | {"runs": {seed: str(run) for seed, run in g.runs.items()}, "eval_labels": g.eval_labels}
            for g in found.groups
        ]
        tables = {"means": list(map(asdict, found.means)), "differences": list(map(asdict, found.differences))}
        print_json({"notes": found.notes, "groups": groups, **tables, "files": list(map(str, found.files))})
        return
    for note in found.notes:
        print(f"note: {printable(note)}\n")
    _print_results(found)
    if found.differences:
        _print_tests(found)
    print(f"Wrote {', '.join(path.name for path in found.files)} in {out}.")


def _print_results(found: "trainer.RunComparison") -> None:
    from trainer.comparison.groups import accuracy_caption, as_words

    rows: list[Any] = [(g.name, ", ".join(map(str, g.runs)), as_words(g.settings) or None) for g in found.groups]
    print_table("Runs, grouped by their settings", ["group", "seed numbers", "settings that differ"], rows)
    rows = [(*_metric(m), m.group, _rounded(m.mean), _span(m.interval)) for m in found.means]
    title = "Results"
    if any(mean.measure == "accuracy" for mean in found.means):
        title = printable(f"Results. {accuracy_caption(found.groups)}")
    print_table(title, ["metric", "task", "group", "mean", "95% over seeds"], _ditto(rows))


def _print_tests(found: "trainer.RunComparison") -> None:
    rows = [
        (*_metric(d), d.group, _rounded(d.difference, "+"), _span(d.interval), _p(d.p), _p(d.p_holm), d.allows_for)
        for d in found.differences
    ]
    header = ["metric", "task", "group", "difference", "95% interval", "p", "Holm's p", "allows for"]
    print_table(printable(f"Each group minus {found.groups[0].name}"), header, _ditto(rows))
    for scope in (scopes := dict.fromkeys(d.allows_for.split()[-1] for d in found.differences if d.allows_for)):
        print(_SCOPES[scope])
    if scopes:
        print("Holm's p is p corrected for the number of tests. A high p does not show that two groups are alike.")


def _metric(row: Any) -> tuple[str, str]:
    return " ".join(filter(None, (row.split, row.measure))), row.task


def _ditto(rows: list[Any]) -> list[Any]:
    """The metric and the task stand only where they change."""
    return [
        (*("" if row[:n] == before[:n] else row[n - 1] for n in (1, 2)), *row[2:])
        for row, before in zip(rows, [(), *rows], strict=False)
    ]


def _span(interval: tuple[float, float] | None) -> str | None:
    return " to ".join(map(_rounded, interval)) if interval else None


def _rounded(value: float, plus: str = "") -> str:
    return (plus if value > 0 else "") + number(round(value, 12) + 0.0, 3)


def _p(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.3f}" if value >= 0.001 else "<0.001"

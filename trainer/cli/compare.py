"""``pref-train compare``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import trainer
from data_cards.base.commands import JsonFlag
from data_cards.base.console import number, print_json, print_table, printable

_ONE_SEED = (
    "A test that allows for {} alone says whether these trained models differ on new episodes. It says nothing of "
    "another seed, and so nothing of the method: for that, train three or more seeds of each."
)
_SCOPES = {
    "pairs": _ONE_SEED.format("pairs"),
    "starts": _ONE_SEED.format("starts"),
    "seeds": "A test that allows for seeds says whether the groups differ when trained again on the same data.",
}


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished runs. The first is the baseline.")],
    data: Annotated[list[str] | None, typer.Option(help="Where a reward model's data has moved. Repeatable.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the CSV files and the plot.")] = Path("comparison"),
    json: JsonFlag = False,
) -> None:
    """Compare runs: the settings that differ, the metrics over seeds, and a paired test against the first."""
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
        print(f"note: {printable(note)}")
    if found.notes:
        print()
    _print_results(found)
    if found.differences:
        _print_tests(found)
    print(f"Wrote {', '.join(path.name for path in found.files)} in {out}.")


def _print_results(found: "trainer.Comparison") -> None:
    from trainer.comparing.groups import accuracy_caption, as_words

    rows: list[Any] = [(g.name, ", ".join(map(str, g.runs)), as_words(g.settings) or None) for g in found.groups]
    print_table("Runs, grouped by their settings", ["group", "seed numbers", "settings that differ"], rows)
    rows = [(*_metric(m), m.group, _rounded(m.mean), _span(m.interval)) for m in found.means]
    title = "Results"
    if any(mean.measure == "accuracy" for mean in found.means):
        title = printable(f"Results. {accuracy_caption(found.groups)}")
    print_table(title, ["metric", "task", "group", "mean", "95% over seeds"], _ditto(rows))


def _print_tests(found: "trainer.Comparison") -> None:
    rows = [
        (*_metric(d), d.group, _signed(d.difference), _span(d.interval), _p(d.p), _p(d.p_holm), d.allows_for)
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


def _signed(value: float) -> str:
    return "+" * (value > 0) + _rounded(value)


def _span(interval: tuple[float, float] | None) -> str | None:
    return " to ".join(map(_rounded, interval)) if interval else None


def _rounded(value: float) -> str:
    return number(round(value, 12) + 0.0, 3)


def _p(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}" if value >= 0.001 else "<0.001"

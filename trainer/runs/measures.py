"""A run's metrics as rows of tables: a policy's success and return, and a reward's calibration and breakdowns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_INTERVALS = {"success": ("interval", "{:.2f}-{:.2f}"), "return": ("return_interval", "{:.4g} to {:.4g}")}
Row = tuple[str, float, str | None, float | None]
"""A task, its policy's mean, the 95% interval of that, and its clone's mean."""
Detail = tuple[str, Sequence[str], list[Sequence[object]]]
"""A table's title, header and rows."""
_REST = {"others": "(all others)", "none": "(none given)"}


def measures(metrics: Mapping[str, Any]) -> Iterator[tuple[str, list[Row]]]:
    """``success`` and ``return``, of those that were measured."""
    for name, (key, form) in _INTERVALS.items():
        intervals, cloning = metrics.get(key, {}), metrics.get(f"cloning_{name}", {})
        if means := metrics.get(name):
            yield name, [(t, v, intervals[t] and form.format(*intervals[t]), cloning.get(t)) for t, v in means.items()]


def reward_details(metrics: Mapping[str, Any], *, bins: bool = False) -> Iterator[Detail]:
    """Each split's calibration. Then, of the first held-out split, its ``bins`` and any breakdown that has two rows."""
    if not (splits := metrics.get("calibration")):
        return
    rows: list[Sequence[object]] = [(s, c["log_loss"], c["brier"], c["ece"], c["pairs"]) for s, c in splits.items()]
    yield "Calibration", ("split", "log loss", "Brier score", "calibration error", "pairs, ties included"), rows
    split = next((name for name in splits if name != "train"), "train")
    if bins:
        rows = [
            (f"{b['low']:.2f} to {b['high']:.2f}", b["confidence"], b["observed"], b["pairs"])
            for b in splits[split]["bins"]
        ]
        yield f"Reliability in {split}", ("predicted probability", "its mean", "observed", "pairs"), rows
    for kind in ("reason", "annotator"):
        found = metrics.get(f"accuracy_by_{kind}", {}).get(split, {"groups": []})
        groups = [*found["groups"], *(found[key] | {"name": name} for key, name in _REST.items() if key in found)]
        if len(groups) > 1:
            rows = [(group["name"], group["accuracy"], group["pairs"]) for group in groups]
            yield f"Accuracy by {kind} in {split}", (kind, "accuracy", "pairs"), rows

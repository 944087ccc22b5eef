"""A run's metrics as tables: a policy's success and return, and a reward's accuracy, calibration and breakdowns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.runs.folder import Run

_INTERVALS = {"success": ("interval", "{:.2f}-{:.2f}"), "return": ("return_interval", "{:.4g} to {:.4g}")}
_REST = {"others": "(all others)", "none": "(none given)"}
Tables = Iterator[tuple[str, Sequence[str], Sequence[Sequence[object]]]]
"""Each one's title, header and rows."""


def unscored(metrics: Mapping[str, Any]) -> str | None:
    """A sentence on the tasks that a reward's figures leave out."""
    if not (tasks := metrics.get("unscored_tasks")):
        return None
    scored = len({task for counts in metrics["pairs"].values() for task in counts})
    return f"These figures cover {scored} of the dataset's {scored + len(tasks)} tasks. Not scored: {', '.join(tasks)}."


def with_labels(run: "Run") -> dict[str, Any]:
    """A run's metrics, with the names of its label sets, which version 0.1.0 kept in its settings alone."""
    settings = run.config["settings"]
    return {name: settings[name] for name in ("labels", "eval_labels") if settings.get(name)} | run.metrics


def reward_findings(run: "Run") -> Iterator[str]:
    """For each label set that a reward was measured against, a sentence on its accuracy in each split."""
    for own in filter(None, (with_labels(run), run.metrics.get("training_labels"))):
        shares = []
        for split, tasks in own["accuracy"].items():
            counts = own["pairs"][split]
            right = sum(accuracy * counts[task] for task, accuracy in tasks.items())
            shares.append(f"{right / sum(counts.values()):.0%} of {split} pairs")
        if shares:
            yield f"It agrees with {_label_set(own)} on {', '.join(shares)}."
    if sentence := unscored(run.metrics):
        yield sentence


def _label_set(metrics: Mapping[str, Any]) -> str:
    return f"the label set {metrics['eval_labels']!r}" + (f" ({metrics['judge']})" if "judge" in metrics else "")


def policy_tables(metrics: Mapping[str, Any], subject: object) -> Tables:
    """A table each for success and return, where measured, with the plain clone's figures if there are any."""
    for name, (key, form) in _INTERVALS.items():
        if means := metrics.get(name):
            spans = {task: interval and form.format(*interval) for task, interval in metrics[key].items()}
            columns = {name: means, "95% interval": spans}
            if cloning := metrics.get(f"cloning_{name}"):
                columns["plain cloning"] = cloning
            rows = [(task, *(column.get(task) for column in columns.values())) for task in means]
            yield (
                f"{name.capitalize()} of {subject}, over {metrics['episodes']} test episodes",
                ("task", *columns),
                rows,
            )


def policy_findings(metrics: Mapping[str, Any]) -> Iterator[str]:
    """For each task, a sentence on what ``--select`` chose, and one on whether the policy beat its clone."""
    if "kept_round" in metrics:
        ended = "stopped early, after" if metrics.get("stopped") else "took"
        newest = metrics["kept_round"] >= len(metrics["rounds"])
        kept = "its newest policy" if newest else f"the policy of round {metrics['kept_round']}"
        yield f"The run {ended} {metrics['answers']} answer{'' if metrics['answers'] == 1 else 's'}, and kept {kept}."
    selection, gains = metrics.get("selection", {}), metrics.get("gain", {})
    for task in selection | metrics.get("cloning_success", {}) | metrics.get("cloning_return", {}):
        if found := selection.get(task):
            yield (
                f"On {task}, rollouts chose {found['chosen']} among {len(found['candidates'])} candidates. That took "
                f"{found['episodes']} episodes, none of which count in the result above."
            )
        if task in gains:
            yield f"On {task}, the policy {_against_clone(**gains[task])}."
        elif "gain" in metrics and not found:
            yield f"On {task}, the policy is its clone."


def _against_clone(measure: str, difference: float, interval: Sequence[float] | None) -> str:
    def shown(value: float) -> str:
        return f"{round(100 * value):+d}" if measure == "success" else f"{value:+.4g}"

    size = f"{shown(difference)} {'points of success' if measure == 'success' else 'in return'} on the same starts"
    if not interval:
        return f"was not shown to beat its clone: {size}, which are too few to tell"
    low, high = interval
    verdict = "beat" if low > 0 else "did worse than" if high < 0 else "was not shown to beat"
    return f"{verdict} its clone: {size} (95% interval {shown(low)} to {shown(high)})"


def reward_tables(metrics: Mapping[str, Any], *, bins: bool = False) -> Tables:
    """Accuracy and calibration. Then, of the first held-out split, its ``bins`` and any breakdown that has two rows."""
    for own in filter(None, (metrics, metrics.get("training_labels"))):
        rows: list[Sequence[object]] = [
            (split, task, own["accuracy"].get(split, {}).get(task), count, own["ties"][split][task])
            for split, counts in own["pairs"].items()
            for task, count in counts.items()
        ]
        yield f"Accuracy against {_label_set(own)}", ("split", "task", "accuracy", "pairs", "ties left out"), rows
    if not (splits := metrics.get("calibration")):
        return
    rows = [(s, c["log_loss"], c["brier"], c["ece"], c["pairs"]) for s, c in splits.items()]
    against = f"against {metrics['eval_labels']!r}"
    header = "split", "log loss", "Brier score", "calibration error", "pairs, ties included"
    yield f"Calibration {against}", header, rows
    split = next((name for name in splits if name != "train"), "train")
    if bins:
        rows = [
            (f"{b['low']:.2f} to {b['high']:.2f}", b["confidence"], b["observed"], b["pairs"])
            for b in splits[split]["bins"]
        ]
        yield f"Reliability in {split}, {against}", ("predicted probability", "its mean", "observed", "pairs"), rows
    for kind in ("reason", "annotator"):
        found = metrics.get(f"accuracy_by_{kind}", {}).get(split, {"groups": []})
        groups = [*found["groups"], *(found[key] | {"name": name} for key, name in _REST.items() if key in found)]
        if len(groups) > 1:
            rows = [(group["name"], group["accuracy"], group["pairs"]) for group in groups]
            yield f"Accuracy by {kind} in {split}, {against}", (kind, "accuracy", "pairs"), rows

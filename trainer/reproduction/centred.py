"""prefkit's centred objective beside the published one, with one default for every task."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from trainer.policies.settings import CPLSettings, PPLSettings
from trainer.reproduction.plans import Data, Entry, Table
from trainer.reproduction.ppl import TASKS, beside_clone, experience, policy_sizes, published, success_of

_UNTUNED = ("coffee-push", "faucet-close", "hammer", "window-open")
_SEED = 2
"""The objective was designed to mend what seed 1 showed, and tuned on seed 0."""
_VALIDATION = {"eval_episodes": 40, "eval_pairs": 300}


def _as_today(data: Data, quick: bool, **changes: Any) -> Data:
    """With the default retries, and validation pairs enough for the diagnostics."""
    settings = {name: value for name, value in data.settings.items() if name != "value_retries"}
    settings |= changes | ({} if quick else _VALIDATION)
    return replace(data, name=f"{data.name}-{_SEED}", settings=settings, seed=_SEED, teachers=("advantage",))


def _row(row: str, task: str, data: Data, dense: bool, quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    labels, ideal = (f"{teacher}-dense" if dense else teacher for teacher in ("regret", "advantage"))
    yield Entry(
        row, data, PPLSettings(labels=labels, **policy_sizes(quick)), partial(beside_clone, "PPL, centred", task)
    )
    sizes: dict[str, Any] = {"eval_cloning": False, **policy_sizes(quick)}
    methods = {
        "CPL, centred": CPLSettings(labels=labels, **sizes),
        "PPL, published": PPLSettings(labels=labels, **sizes, **published(task)),
        "Centred, labels shuffled": PPLSettings(labels=labels, shuffle_labels=True, fall_back=False, **sizes),
        "Centred, `advantage`": PPLSettings(labels=ideal, **sizes),
        **{score: PPLSettings(labels=labels, score=score, **sizes, **published(task)) for score in scores},
    }
    for method, settings in methods.items():
        yield Entry(row, data, settings, partial(success_of, method, task))


def _entries(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    tasks = ("drawer-open",) if quick else TASKS
    for behavior, comparisons, task in product(("homogeneous", "heterogeneous"), ("dense", "sparse"), tasks):
        data = _as_today(experience(task, behavior, quick), quick)
        yield from _row(
            f"{behavior.capitalize()} {comparisons}: {task}", task, data, comparisons == "dense", quick, scores
        )
    for task in () if quick else _UNTUNED:
        data = _as_today(experience(task, "heterogeneous", quick), quick, comparisons="dense")
        yield from _row(f"Untuned: {task}", task, replace(data, dense_pairs=0), False, quick, scores)


TABLES = {
    "centred": Table(
        "The centred objective",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_entries,
        note="Seeds vary the training and its 50 test starts, on one dataset a row. The centred columns have one "
        "default for all rows. The published loss takes λ 0.9, and 0.5 on bin-picking. The shuffled control may not "
        "fall back on its clone.",
    )
}

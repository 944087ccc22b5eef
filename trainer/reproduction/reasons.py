"""What reasons buy: twin datasets that only they tell apart, and accuracy for a budget of labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

from trainer.reproduction.plans import Data, Entry, Labels, Metrics, Table
from trainer.reproduction.recouple import Methods, reward_settings
from trainer.rewards.settings import BTMultiSettings, ReCouPLeSettings, RFPSettings

LOSSES: Methods = {
    "BT-Multi": (BTMultiSettings, {}),
    "RFP": (RFPSettings, {}),
    "EC": (ReCouPLeSettings, {"variant": "ec"}),
    "IC": (ReCouPLeSettings, {"variant": "ic"}),
    "RFP, shuffled": (RFPSettings, {"shuffle_reasons": True}),
}
_READOUTS = {"by the task": "task_readout_accuracy", "by reasons": "accuracy"}
"""A run with ``--readout reasons`` records both."""
_SMALL: dict[str, Any] = {"batch_size": 64, "segment_samples": 4, "hidden_size": 128}
_INPUTS: dict[str, dict[str, Any]] = {
    "state": {"inputs": "state,actions", "steps": 1500, "weight_decay": 5, **_SMALL},
    "pixels": {},
}
_TRAINED = (
    *("button-press", "coffee-push", "door-open", "drawer-open", "faucet-open"),
    *("handle-press", "pick-place", "plate-slide", "sweep-into", "window-open"),
)
_HELD_OUT = (
    *("button-press-topdown", "coffee-pull", "door-close", "drawer-close", "faucet-close"),
    *("handle-pull", "push", "plate-slide-side", "soccer", "window-close"),
)
_BUDGETS = (50, 200, 800, 3200)


def _mean(metric: str, split: str, columns: Sequence[str], metrics: Metrics) -> dict[str, float]:
    return dict.fromkeys(columns, fmean(metrics[metric][split].values()))


def _twins(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    sizes = (
        {"pairs": 6, "eval_pairs": 2, "image_size": 32} if quick else {"pairs": 250, "eval_pairs": 50, "image_size": 64}
    )
    for (inputs, shared), cause in product(_INPUTS.items(), ("size", "color")):
        data = Data(f"twin-{cause}", "maniskill", {"cause": cause, "anchors": ("place", "pull"), **sizes})
        columns = inputs, f"{inputs}, `{cause}`"
        for loss, settings in reward_settings(LOSSES, quick, losses, readout="reasons", **shared):
            for readout, metric in _READOUTS.items():
                yield Entry(f"{loss}, {readout}", data, settings, partial(_mean, metric, "test_swapped", columns))


def _budget(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    tasks = {"tasks": _TRAINED[: 2 if quick else None], "holdout": _HELD_OUT[: 1 if quick else None]}
    sizes = {"episodes": 54, "eval_episodes": 6, "pairs": 320, "eval_pairs": 200, "segment_length": 32}
    sizes |= {"episodes": 6, "pairs": 40, "eval_pairs": 10, "episode_length": 64} if quick else {"episode_length": 160}
    data = Data("twenty-tasks", "metaworld", {**tasks, **sizes, "values": False})
    methods = {name: method for name, method in LOSSES.items() if name != "EC"}
    for budget in (20, 80) if quick else _BUDGETS:
        labels = Labels(f"first-{budget}", {"teacher": "oracle", "budget": budget, "reasons": "softmax"}, True)
        for loss, settings in reward_settings(methods, quick, losses, readout="reasons", steps=800, **_SMALL):
            for readout, metric in _READOUTS.items():
                figures = partial(_mean, metric, "test_heldout", [str(budget)])
                yield Entry(f"{loss}, {readout}", data, settings, figures, labels=labels)


TABLES = {
    "twins": Table(
        "Twin datasets, which only their reasons tell apart",
        "accuracy with the colours swapped",
        decimals=2,
        seeds=3,
        entries=_twins,
        note="Seeds vary the training, on one pair of twins. A column that names no cause is the mean of both, on pick "
        "and push. BT-Multi by the task reads no reasons. The state models' settings were chosen with RFP.",
    ),
    "reasons-budget": Table(
        "Ten held-out tasks, by the number of labelled pairs",
        "accuracy",
        decimals=3,
        seeds=3,
        entries=_budget,
        axis="pairs",
        note="Seeds vary the questions and the training, on one dataset. The pairs are spread over ten other tasks. "
        "BT-Multi by the task reads no reasons. No setting was tuned.",
    ),
}

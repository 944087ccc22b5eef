"""The ReCouPLe paper's three tables, and the one of robustness against the confound's strength."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from trainer.reproduction.plans import ONE_ROLLOUT, Data, Entry, Metrics, Table, by_column
from trainer.rewards.settings import (
    BTMultiSettings,
    BTSettings,
    CustomRewardSettings,
    ReCouPLeSettings,
    RewardSettings,
    RFPSettings,
)

_TWO, _FOUR = ("pick", "push"), ("pick", "push", "place", "pull")
_CONFOUNDS = (0.5, 0.8, 0.95, 1.0)
_QUICK_TRAINING: dict[str, Any] = {"steps": 30, "batch_size": 8}
Methods = dict[str, tuple[type[RewardSettings], dict[str, Any]]]

_BASELINES: Methods = {"BT": (BTSettings, {}), "BT-Multi": (BTMultiSettings, {}), "RFP": (RFPSettings, {})}
_BOTH_ALPHAS: Methods = {
    f"ReCouPLe-{variant.upper()}, α {alpha}": (ReCouPLeSettings, {"variant": variant, "alpha": alpha})
    for variant in ("ec", "ic")
    for alpha in (0.2, 0.4)
}
_EC: Methods = {"ReCouPLe-EC": (ReCouPLeSettings, {"variant": "ec"})}
_RANDOM_REASON: Methods = {"EC, random reason": (ReCouPLeSettings, {"variant": "ec", "random_reasons": True})}
_FLATTENED: Methods = {
    "BT-Multi, flattened": (BTMultiSettings, {"pooling": "flatten"}),
    "RFP, flattened": (RFPSettings, {"pooling": "flatten"}),
    "EC, flattened": (ReCouPLeSettings, {"variant": "ec", "pooling": "flatten"}),
}


def reward_settings(
    methods: Methods, quick: bool, losses: Sequence[str], **shared: Any
) -> Iterator[tuple[str, RewardSettings]]:
    """Each of ``methods`` and then of the user's ``losses``, with its name."""
    own: Methods = {loss: (CustomRewardSettings, {"loss": loss}) for loss in losses}
    for row, (kind, given) in (methods | own).items():
        yield row, kind(**given, **shared | (_QUICK_TRAINING if quick else {}))


def _cubes(quick: bool, confound: float = 1.0) -> Data:
    """At full confound it has all four tasks, so that three tables share it."""
    sizes = {"pairs": 4, "eval_pairs": 2, "image_size": 48} if quick else {}
    if confound == 1:
        return Data("cubes", "maniskill", {"swap_colors": True, **sizes})
    return Data(f"cubes-{confound}", "maniskill", {"swap_colors": True, "tasks": _TWO, "confound": confound, **sizes})


def _swap_columns(tasks: Sequence[str]) -> list[str]:
    return [*tasks, *(f"{task}, swapped" for task in tasks)]


def _color_swap(tasks: Sequence[str], controls: Methods, quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(metrics: Metrics) -> dict[str, float]:
        values = [metrics["accuracy"][split][task] for split in ("validation", "test_swapped") for task in tasks]
        return dict(zip(_swap_columns(tasks), values, strict=True))

    for row, settings in reward_settings(_BASELINES | _BOTH_ALPHAS | controls, quick, losses, tasks=tasks):
        yield Entry(row, _cubes(quick), settings, figures)


def _confound(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(confound: float, metrics: Metrics) -> dict[str, float]:
        return {str(confound): fmean(metrics["accuracy"]["test_swapped"].values())}

    for confound in (0.5, 1.0) if quick else _CONFOUNDS:
        for row, settings in reward_settings(_BASELINES | _EC, quick, losses, tasks=_TWO):
            yield Entry(row, _cubes(quick, confound), settings, partial(figures, confound))


def transfer_data(quick: bool) -> Data:
    sizes = {"episodes": 6, "eval_episodes": 3, "pairs": 60, "eval_pairs": 16, "segment_length": 32}
    small = sizes | {"episode_length": 96} if quick else {}
    return Data("transfer", "metaworld", {"reasons": "softmax", **ONE_ROLLOUT, **small})


def _transfer(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(metrics: Metrics) -> dict[str, float]:
        held_out = metrics["accuracy"].get("test_heldout", {})  # Single-task BT has no model for it.
        return metrics["accuracy"]["validation"] | {f"{task}, held out": value for task, value in held_out.items()}

    ours: Methods = {
        "ReCouPLe-IC": (ReCouPLeSettings, {"variant": "ic"}),
        "IC, reasons shuffled": (ReCouPLeSettings, {"variant": "ic", "shuffle_reasons": True}),
    }
    for row, settings in reward_settings(_BASELINES | _EC | ours, quick, losses):
        yield Entry(row, transfer_data(quick), settings, figures)


# Hwang, Korkmaz, Seita and Bıyık, "Causally Robust Preference Learning with Reasons", Tables I to III.
_TABLE_I = {
    "BT": (0.833, 1.000, 0.167, 0.610),
    "BT-Multi": (0.870, 0.999, 0.167, 0.673),
    "RFP": (0.847, 0.990, 0.290, 0.813),
    "ReCouPLe-EC, α 0.2": (0.987, 1.000, 0.733, 1.000),
    "ReCouPLe-EC, α 0.4": (0.980, 1.000, 0.707, 0.987),
    "ReCouPLe-IC, α 0.2": (0.980, 1.000, 0.560, 0.653),
    "ReCouPLe-IC, α 0.4": (0.940, 1.000, 0.433, 0.927),
}
_TABLE_II = {
    "BT": (0.833, 1.000, 0.980, 1.000, 0.167, 0.610, 0.460, 0.053),
    "BT-Multi": (0.867, 1.000, 0.987, 1.000, 0.533, 0.867, 0.833, 0.587),
    "RFP": (0.867, 1.000, 0.993, 1.000, 0.807, 0.967, 0.947, 0.833),
    "ReCouPLe-EC, α 0.2": (0.993, 1.000, 0.993, 1.000, 0.960, 1.000, 1.000, 0.973),
    # The paper heads both of its EC rows 0.2. Its other tables' order makes the second 0.4.
    "ReCouPLe-EC, α 0.4": (0.980, 1.000, 0.993, 1.000, 0.960, 1.000, 1.000, 0.980),
    "ReCouPLe-IC, α 0.2": (0.973, 1.000, 1.000, 1.000, 0.940, 1.000, 0.993, 0.987),
    "ReCouPLe-IC, α 0.4": (0.960, 1.000, 1.000, 1.000, 0.960, 1.000, 0.993, 0.987),
}
_TRAINED = ("pick-place", "pick-place-wall", "push-wall")
_TABLE_III = by_column(_TRAINED, {"BT": (0.872, 0.701, 0.786)}) | by_column(
    (*_TRAINED, "push, held out"),
    {
        "BT-Multi": (0.759, 0.673, 0.327, 0.328),
        "RFP": (0.798, 0.535, 0.811, 0.695),
        "ReCouPLe-EC": (0.719, 0.678, 0.770, 0.718),
        "ReCouPLe-IC": (0.808, 0.653, 0.860, 0.789),
    },
)

TABLES = {
    "recouple-1": Table(
        "The colour swap with two tasks, from pixels",
        "accuracy",
        decimals=2,
        seeds=5,
        entries=partial(_color_swap, _TWO, _RANDOM_REASON | _FLATTENED),
        paper=by_column(_swap_columns(_TWO), _TABLE_I),
    ),
    "recouple-2": Table(
        "The colour swap with four tasks, from pixels",
        "accuracy",
        decimals=2,
        seeds=3,
        entries=partial(_color_swap, _FOUR, _RANDOM_REASON),
        paper=by_column(_swap_columns(_FOUR), _TABLE_II),
    ),
    "recouple-3": Table("Transfer in Meta-World", "accuracy", decimals=3, seeds=3, entries=_transfer, paper=_TABLE_III),
    "confound": Table(
        "The colour swap on pick and push, by the strength of the confound",
        "accuracy with the colours swapped",
        decimals=2,
        seeds=3,
        entries=_confound,
        axis="--confound",
    ),
}

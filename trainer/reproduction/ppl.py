"""The PPL slides' offline table, two smaller relatives of it, and their online comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from trainer.policies.settings import (
    CPLSettings,
    PebbleSettings,
    PIQLSettings,
    PolicySettings,
    PPLSettings,
    SFTSettings,
)
from trainer.reproduction.plans import DENSE_LABELS, ONE_ROLLOUT, Data, Entry, Metrics, Table

TASKS = ("bin-picking", "button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
_DENSE_PAIRS = 1250
"""Their 2,500 segments are all compared with each other."""
_LAMBDAS: dict[str, dict[str, Any]] = {"bin-picking": {"lambda_loser": 0.5}}
"""Grasping fails at the usual λ."""
_CONDITIONS: dict[str, dict[str, Any]] = {
    "equal noise": {},
    "unequal noise": {"noise": "0.5,0.15"},
    "random transitions": {"disturbance": 0.5},
}
QUICK_DATA = {"pairs": 40, "segment_length": 32, "episode_length": 96}


def policy_sizes(quick: bool) -> dict[str, Any]:
    return {"steps": 30, "cloning_steps": 100, "eval_episodes": 2} if quick else {"eval_episodes": 50}


def published(task: str) -> dict[str, Any]:
    return {"objective": "published", **_LAMBDAS.get(task, {})}


def success_of(column: str, task: str, metrics: Metrics) -> dict[str, float]:
    return {column: 100 * metrics["success"][task]}


def beside_clone(column: str, task: str, metrics: Metrics) -> dict[str, float]:
    return {"Cloning": 100 * metrics["cloning_success"][task]} | success_of(column, task, metrics)


def experience(task: str, behavior: str, quick: bool) -> Data:
    """Its pairs are the sparse comparisons, and some of their segments the dense ones, so both share episodes."""
    # Policies are measured in the simulator, so a token validation split will do.
    settings = {"tasks": task, "behavior": behavior, "comparisons": "sparse", "eval_episodes": 2, "eval_pairs": 4}
    small = ONE_ROLLOUT | (QUICK_DATA if quick else {})
    return Data(f"{task}-{behavior}", "metaworld", settings | small, dense_pairs=20 if quick else _DENSE_PAIRS)


def _heterogeneous(task: str, condition: str, quick: bool) -> Data:
    settings = {"tasks": task, "behavior": "heterogeneous", "eval_episodes": 4, "eval_pairs": 20, **ONE_ROLLOUT}
    small = QUICK_DATA | {"episodes": 8} if quick else {}
    return Data(f"{task}-{condition.replace(' ', '-')}", "metaworld", settings | _CONDITIONS[condition] | small)


def _methods(task: str, quick: bool, scores: Sequence[str], labels: str | None) -> dict[str, PolicySettings]:
    shared: dict[str, Any] = {"labels": labels, "eval_cloning": False, **policy_sizes(quick)}
    contrastive = shared | published(task)
    return {
        "SFT": SFTSettings(**shared),
        "P-IQL": PIQLSettings(**shared, reward_steps=30) if quick else PIQLSettings(**shared),
        "CPL": CPLSettings(**contrastive),
        "PPL": PPLSettings(**contrastive),
        "PPL, pseudo-labels": PPLSettings(policy_labels="deterministic", **contrastive),
        "PPL, labels shuffled": PPLSettings(shuffle_labels=True, **contrastive),
        **{score: PPLSettings(score=score, **contrastive) for score in scores},
    }


def _offline(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """A row for each dataset, since data is most of the cost, and so one row can be made in minutes."""
    for behavior in ("homogeneous", "heterogeneous"):
        for comparisons, labels in (("dense", DENSE_LABELS), ("sparse", "regret")):
            for task in ("drawer-open",) if quick else TASKS:
                row, data = f"{behavior.capitalize()} {comparisons}: {task}", experience(task, behavior, quick)
                for method, settings in _methods(task, quick, scores, labels).items():
                    yield Entry(row, data, settings, partial(success_of, method, task))


def _by_task(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    for task in ("drawer-open",) if quick else TASKS:
        data, methods = _heterogeneous(task, "equal noise", quick), _methods(task, quick, scores, None)
        for method in ("SFT", "PPL", "PPL, labels shuffled", *scores):
            yield Entry(method, data, methods[method], partial(success_of, task, task))


def _policy_labels(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    tasks = ("drawer-open",) if quick else ("button-press", "drawer-open")
    for task, condition, labels in product(tasks, _CONDITIONS, ("regret", "policy-regret")):
        data, methods = _heterogeneous(task, condition, quick), _methods(task, quick, scores, labels)
        for method in ("CPL", "PPL", "PPL, pseudo-labels", *scores):
            yield Entry(f"{task}, {condition}, `{labels}`", data, methods[method], partial(success_of, method, task))


def _by_dataset(published: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    """From the slides' rows, ``KIND: METHOD`` by task, to ours."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for name, figures in published.items():
        kind, method = name.split(": ")
        for task, figure in zip(TASKS, figures, strict=True):
            rows[f"{kind}: {task}"][method] = figure
    return dict(rows)


def _online(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    def figures(metrics: Metrics) -> dict[str, float]:
        curve = {str(point["queries"]): 100 * point["success"] for point in metrics["curve"]}
        return curve | {"Final": 100 * metrics["success"]["button-press"], "Parameters": metrics["parameters"]}

    small = {"rounds": 2, "round_episodes": 3, "round_steps": 10, "queries": 20, "eval_episodes": 2}
    shared: dict[str, Any] = {"tasks": "button-press", **(small if quick else {})}
    yield Entry("PPL", None, PPLSettings(online=True, **shared), figures)
    baseline = PebbleSettings(**shared, sac_steps=10) if quick else PebbleSettings(**shared)
    yield Entry("PEBBLE-style SAC", None, baseline, figures)
    for score in scores:
        yield Entry(score, None, PPLSettings(online=True, score=score, **shared), figures)


# Cho, Ju, Han, Kim, Lee and Lee, "Policy-labeled Preference Learning", Table 2: maxima over training.
_TABLE_2 = {
    "Homogeneous dense: SFT": (39.7, 71.5, 48.0, 56.2, 64.8, 70.0),
    "Homogeneous dense: P-IQL": (62.0, 72.3, 47.7, 58.0, 70.5, 65.8),
    "Homogeneous dense: CPL": (22.7, 64.3, 29.0, 54.0, 65.5, 69.8),
    "Homogeneous dense: PPL": (83.5, 79.8, 39.3, 69.2, 64.7, 72.8),
    "Homogeneous sparse: SFT": (33.5, 67.4, 31.3, 54.9, 67.1, 78.3),
    "Homogeneous sparse: P-IQL": (72.4, 74.5, 58.5, 51.4, 76.3, 79.0),
    "Homogeneous sparse: CPL": (26.5, 63.7, 28.5, 50.1, 65.1, 72.9),
    "Homogeneous sparse: PPL": (87.2, 87.3, 49.3, 68.5, 64.0, 73.9),
    "Heterogeneous dense: SFT": (18.5, 63.7, 26.0, 32.0, 62.8, 53.0),
    "Heterogeneous dense: P-IQL": (51.2, 62.5, 32.0, 41.8, 67.0, 59.3),
    "Heterogeneous dense: CPL": (1.2, 49.7, 17.3, 26.0, 59.2, 51.2),
    "Heterogeneous dense: PPL": (59.7, 73.8, 25.8, 58.5, 69.8, 57.3),
    "Heterogeneous sparse: SFT": (12.2, 63.7, 17.8, 38.7, 70.7, 60.7),
    "Heterogeneous sparse: P-IQL": (48.0, 71.0, 44.1, 47.5, 72.0, 64.3),
    "Heterogeneous sparse: CPL": (18.0, 50.8, 18.5, 32.1, 67.3, 55.5),
    "Heterogeneous sparse: PPL": (83.8, 83.5, 34.3, 60.8, 71.2, 63.3),
}

TABLES = {
    "ppl": Table(
        "Policies from offline preferences",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_offline,
        paper=_by_dataset(_TABLE_2),
        note="Seeds vary the training and its 50 test starts, on one dataset a row. On bin-picking, CPL and PPL take "
        "λ 0.5 for 0.9; SFT and P-IQL have no setting by task. In dense rows, SFT clones the stored pairs' winners.",
    ),
    "offline": Table(
        "SFT and PPL on heterogeneous dense data",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_by_task,
        note="Seeds vary the training and its test starts, on one dataset a task. On bin-picking, PPL takes λ 0.5 "
        "for 0.9; SFT has no setting by task.",
    ),
    "policy-labels": Table(
        "Do policy labels help?",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_policy_labels,
        note="Seeds vary the training and its test starts, on one dataset for each task and condition.",
    ),
    # An online run makes its own data from its seed, and the defaults were chosen on seeds below 4.
    "ppl-online": Table(
        "Button-press from scratch, by the number of queries",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_online,
        axis="queries",
        first_seed=4,
        note="The curve is measured on 20 starts, and Final on 100 others. PPL was tuned, and asks about segments that "
        "start alike. The baseline was not tuned, and asks about random ones.",
    ),
}

"""Three more questions for the transfer dataset: imperfect teachers, chosen queries, and policies from rewards."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from trainer.policies.settings import TRUE_REWARD, PIQLSettings
from trainer.reproduction.plans import Entry, Labels, Metrics, Table
from trainer.reproduction.ppl import policy_sizes
from trainer.reproduction.recouple import Methods, reward_settings, transfer_data
from trainer.rewards.settings import BTMultiSettings, ReCouPLeSettings

_IC: Methods = {"ReCouPLe-IC": (ReCouPLeSettings, {})}
_METHODS: Methods = _IC | {"BT-Multi": (BTMultiSettings, {})}
_TEACHERS = ("oracle", "regret", "policy-regret", "noisy", "myopic", "mistake", "skip", "equal")


def _accuracy(method: str, metrics: Metrics) -> dict[str, float]:
    splits = {"validation": "validation", "held out": "test_heldout"}
    return {f"{method}, {name}": fmean(metrics["accuracy"][split].values()) for name, split in splits.items()}


def _teachers(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def row(name: str, labels: Labels, methods: Methods) -> Iterator[Entry]:
        for method, settings in reward_settings(methods, quick, losses, steps=1200):
            yield Entry(name, transfer_data(quick), settings, partial(_accuracy, method), labels=labels)

    asking: dict[str, Any] = {"split": "train", "reasons": "softmax"}
    for teacher in _TEACHERS:
        yield from row(f"`{teacher}`", Labels(f"{teacher}-explained", {"teacher": teacher, **asking}), _METHODS)
    for percent in (50, 10):
        labels = Labels(f"oracle-{percent}", {"teacher": "oracle", **asking, "reason_fraction": percent / 100})
        yield from row(f"`oracle`, reasons on {percent}%", labels, _IC)


def _queries(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    data, half = transfer_data(quick), 30 if quick else 150
    asking = {"teacher": "oracle", "budget": half, "reasons": "softmax"}
    first = Labels("first", asking, for_each_seed=True)
    random = Labels("random", asking, for_each_seed=True, extends=first)
    for method, settings in reward_settings(_METHODS, quick, losses, steps=400):
        # A loss's name may hold what a label set's cannot.
        name = hashlib.sha256(method.encode()).hexdigest()[:8] if settings.plugin else settings.method
        ranker = Entry(method, data, settings, labels=first)
        ranked = Labels(f"ranked-{name}", asking, for_each_seed=True, extends=first, ranked_by=ranker)
        for second, labels in ((f"{half} random", random), (f"the {half} most uncertain", ranked)):
            yield Entry(f"{half} random, then {second}", data, settings, partial(_accuracy, method), labels=labels)


def _heldout_policy(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(measure: str, metrics: Metrics) -> dict[str, float]:
        return {"Success": 100 * metrics[measure]["push"]}

    data = transfer_data(quick)
    learned = PIQLSettings(tasks=("push",), eval_cloning=False, **policy_sizes(quick))
    for method, settings in reward_settings(_METHODS, quick, losses):
        yield Entry(method, data, learned, partial(figures, "success"), reward=Entry(method, data, settings))
    true = PIQLSettings(tasks=("push",), reward=TRUE_REWARD, **policy_sizes(quick))
    yield Entry("The true reward", data, true, partial(figures, "success"))
    yield Entry("Plain cloning", data, true, partial(figures, "cloning_success"))


TABLES = {
    "teachers": Table(
        "Imperfect teachers and fewer reasons",
        "accuracy against the oracle",
        decimals=3,
        seeds=1,
        entries=_teachers,
        note="Seeds vary the training, on one label set a row. Validation is the mean of three tasks.",
    ),
    "queries": Table(
        "Random queries and uncertain ones",
        "accuracy",
        decimals=3,
        seeds=3,
        entries=_queries,
        note="Seeds vary the questions and the training, on one dataset. Each method ranks its own second half. "
        "Validation is the mean of three tasks.",
    ),
    "heldout-policy": Table(
        "P-IQL on held-out push, by its reward",
        "success in percent",
        decimals=0,
        seeds=3,
        entries=_heldout_policy,
        note="Seeds vary the reward model, the policy and its test starts, on one dataset. Plain cloning is measured "
        "in the runs of the true reward.",
    ),
}

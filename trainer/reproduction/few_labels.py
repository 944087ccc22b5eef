"""The table of policies from as many answers as a person gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.methods.cpl import CPLSettings
from trainer.methods.improve import ImproveSettings
from trainer.methods.piql import PIQLSettings
from trainer.methods.ppl import PPLSettings
from trainer.methods.rewards import BTSettings
from trainer.policies.settings import TRUE_REWARD, PolicySettings
from trainer.reproduction.ppl import QUICK_DATA, TASKS, UNTUNED, percent, policy_sizes, success_table
from trainer.reproduction.tables import Data, Entry, Labels

_USUAL = 200
_BUDGETS = (20, 50, _USUAL, 1000)
_MISTAKES = {"200 answers, 15% wrong": 0.15, "200 coin flips": 0.5}


def heterogeneous(task: str, quick: bool) -> Data:
    settings = {"tasks": task, "behavior": "heterogeneous", "values": False, "eval_episodes": 4, "eval_pairs": 20}
    return Data(f"{task}-few-labels", settings | (QUICK_DATA | {"episodes": 16} if quick else {}), seed=7)


def answers(count: int, mistake_rate: float = 0) -> Labels:
    teacher = {"teacher": "mistake", "mistake_rate": mistake_rate} if mistake_rate else {"teacher": "oracle"}
    name = f"answers-{count}-wrong-{round(100 * mistake_rate)}"
    return Labels(name, teacher | {"budget": count, "split": "train"}, for_each_seed=True)


def _rows(task: str, quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    data, sizes = heterogeneous(task, quick), policy_sizes(quick)
    offline: dict[str, Any] = sizes | {"eval_cloning": False}
    by_rollouts: dict[str, Any] = offline | {"select": "auto"} | ({"select_episodes": 2} if quick else {})
    critic: dict[str, Any] = {"rounds": 1, "critic_steps": 30} if quick else {}
    reward: dict[str, Any] = {"reward_steps": 30} if quick else {}
    sparse: dict[str, Any] = offline | {"comparisons": "sparse"}

    def entry(row: str, column: str, settings: PolicySettings, labels: Labels | None, seeds: int | None = 1) -> Entry:
        columns = {column: "success"} | ({"Cloning": "cloning_success"} if settings.eval_cloning else {})
        return Entry(f"{row}: {task}", data, settings, partial(percent, columns, task), labels, seeds=seeds)

    for count in (_USUAL,) if quick else _BUDGETS:
        row, labels, main = f"{count} answers", answers(count), count in (50, _USUAL)
        if main or task in UNTUNED:
            settings = ImproveSettings(**sizes if count == _USUAL else offline, **critic)
            yield entry(row, "improve", settings, labels, None if main else 1)
        if count == _USUAL or task in UNTUNED:
            yield entry(row, "PPL", PPLSettings(**sparse), labels)
            yield entry(row, "CPL", CPLSettings(**sparse), labels)
            yield entry(row, "P-IQL", PIQLSettings(**sparse, **reward), labels)
            yield from (entry(row, score, PPLSettings(**sparse, score=score), labels) for score in scores)
    for row, rate in () if quick else _MISTAKES.items():
        yield entry(row, "improve", ImproveSettings(**offline), answers(_USUAL, rate), None)
    if task in UNTUNED or quick:
        row, labels = f"{_USUAL} answers", answers(_USUAL)
        bt = Entry(f"{row}: {task}", data, BTSettings.model_validate({"steps": 30} if quick else {}), labels=labels)
        yield replace(entry(row, "P-IQL on `bt`", PIQLSettings(**offline), None), reward=bt)
        row = f"{_USUAL} answers, chosen by rollouts"
        yield entry(row, "improve", ImproveSettings(**by_rollouts, **critic), labels)
        yield entry(row, "PPL", PPLSettings(**by_rollouts, comparisons="sparse"), labels)
        yield entry("The true reward", "improve", ImproveSettings(**offline, **critic, reward=TRUE_REWARD), None)


def _few_labels(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the answers, the training and its 50 test starts, on one dataset a task. A cell with no spread has
    one seed. Runs are strictly offline unless their row says otherwise, and every method has its defaults. Those of
    improve were chosen for 200 answers, on other data of six of the tasks.
    """
    for task in ("drawer-open",) if quick else (*TASKS, *UNTUNED):
        yield from _rows(task, quick, scores)


TABLES = {"few-labels": success_table(_few_labels, "Policies from few answers")}

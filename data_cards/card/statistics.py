"""The numbers on a card that are not the audit's: each policy's results, and how far regret labels can be trusted."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from data_cards.format.folders import label_config
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import SECOND_VALUES, VALUE_HORIZON, Episode
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import Memo, folder_key, iter_pairs, key_of

Gains = dict[int, float]
"""An episode's second value less its first, by step."""
RegretRow = tuple[str, str, str, int, str | None]
_COMPARED = 2000
"""The most segments of a task that are compared, each with each."""


@dataclass
class PolicyRecord:
    task: str
    policy: str
    episodes: int = 0
    successes: list[bool] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)


@dataclass
class Statistics:
    policies: list[PolicyRecord]
    experts: dict[str, Counter[str]]
    """By task, the sums of :func:`_expert_values`."""
    measured_twice: dict[str, Gains]
    """By the id of each episode that has second values."""
    explained: list[str] = field(default_factory=list)
    """The label sets that have reasons."""


def gather_statistics(dataset: Dataset, memo: Memo) -> Statistics:
    found = memo.get(key_of("episodes", folder_key(dataset.manifest, "episodes")), Statistics, partial(_count, dataset))
    for labels in dataset.label_sets:
        key = key_of("reasons", folder_key(dataset.manifest, label_config(labels)))
        if memo.get(key, bool, partial(lambda name: bool(count_reasons(dataset, name)), labels)):
            found.explained.append(labels)
    return found


def _count(dataset: Dataset) -> Statistics:
    policies: dict[tuple[str, str], PolicyRecord] = {}
    experts: dict[str, Counter[str]] = defaultdict(Counter)
    twice = {}
    for split in dataset.splits:
        if split == "test_swapped" and "validation" in dataset.splits:
            continue  # Twins would count the same rollouts twice.
        for episode in dataset.iter_episodes(split, arrays=["rewards", "value_steps", "values"]):
            record = policies.setdefault(place := (episode.task, episode.policy), PolicyRecord(*place))
            record.episodes += 1
            if episode.success is not None:
                record.successes.append(episode.success)
            if episode.rewards is not None:
                record.returns.append(float(episode.rewards.sum(dtype=float)))
            experts[episode.task].update(_expert_values(episode, dataset.manifest.tasks[episode.task]))
            if (gains := _second_gains(episode)) is not None:
                twice[episode.episode_id] = gains
    return Statistics(list(policies.values()), experts, twice)


def count_reasons(dataset: Dataset, labels: str) -> dict[str, Counter[str]]:
    """How often each task has each reason's term, or its sentence where it stands for none."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path in dataset.manifest.shards(label_config(labels)):
        columns = dataset.read_table(path, ["task", "reason_key", "reason"]).to_pydict()
        for task, key, reason in zip(columns["task"], columns["reason_key"], columns["reason"], strict=True):
            if key or reason:
                counts[task][key or reason] += 1
    return dict(counts)


def regret_noise(dataset: Dataset, labels: str, teacher: str, twice: Mapping[str, Gains]) -> list[RegretRow]:
    """A row for each task of a regret label set, whose values come from an expert that is not optimal.

    After the set and the task, it has the share of scores above zero, which no segment could have against a true
    optimum; the segments that were measured ``twice``; and the :func:`reversed_share` of those.
    """
    scores: dict[str, dict[tuple[str, int, int], float]] = defaultdict(dict)
    for path in dataset.manifest.shards(label_config(labels)):
        for pair in iter_pairs(dataset.read_table(path)):
            if pair.score_a is not None and pair.score_b is not None and pair.annotator == teacher:
                scores[pair.task].update(zip(pair.spans, (pair.score_a, pair.score_b), strict=True))
    rows = []
    for task, own in scores.items():
        discount = dataset.manifest.tasks[task].value_discount or 1
        spans = [span for span in own if span[0] in twice][:_COMPARED]
        second = [own[span] + _change(teacher, twice[span[0]], *span[1:], discount) for span in spans]
        impossible = sum(score > 0 for score in own.values()) / len(own)
        turned = reversed_share([own[span] for span in spans], second)
        rows.append((labels, task, f"{impossible:.1%}", len(spans), None if turned is None else f"{turned:.1%}"))
    return rows


def reversed_share(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Of all comparisons that ``first`` decides, the share that ``second`` decides the other way."""
    signs, again = (np.sign(np.subtract.outer(scores, scores)) for scores in (first, second))
    return float((signs * again < 0).sum() / np.count_nonzero(signs)) if signs.any() else None


def _expert_values(episode: Episode, task: TaskInfo) -> dict[str, int]:
    """Count the unsolved ``states`` that have a value, and the low values among them.

    One that ``failed`` is too low for any success within ``VALUE_HORIZON``. ``below_half`` is of a solved state's.
    """
    discount = task.value_discount
    if episode.values is None or episode.value_steps is None or not task.max_reward or not discount or discount >= 1:
        return {}
    solved = task.max_reward / (1 - discount)
    last = len(episode) if episode.success_step is None else episode.success_step
    values = episode.values[episode.value_steps <= last]
    failed, below_half = values < solved * discount**VALUE_HORIZON, values < solved / 2
    return {"states": len(values), "failed": int(failed.sum()), "below_half": int(below_half.sum())}


def _second_gains(episode: Episode) -> Gains | None:
    """``None`` for an episode that has no second values."""
    second = episode.attributes.get(SECOND_VALUES)
    if not isinstance(second, list) or episode.values is None or episode.value_steps is None:
        return None
    if not all(isinstance(value, int | float) for value in second) or (len(second),) != episode.values.shape:
        return None
    gains = np.array(second, dtype=np.float32) - episode.values
    return dict(zip(episode.value_steps.tolist(), gains.tolist(), strict=True))


def _change(teacher: str, gain: Gains, start: int, length: int, discount: float) -> float:
    """What a segment's score gains if the second values take the place of the first."""
    if teacher == "regret":
        return discount**length * gain[start + length] - gain[start]
    return -float(np.mean([value for step, value in gain.items() if start <= step < start + length]))

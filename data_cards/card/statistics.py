"""What a card shows besides the audit: sample pairs, reasons, each policy's results, and the noise in regret labels."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from data_cards.format.folders import label_config
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import SECOND_VALUES, VALUE_HORIZON, Episode, Pair
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import TaskReader, iter_pairs

Gains = dict[int, float]
"""An episode's second estimate of the expert's value minus its first, by step."""
RegretRow = tuple[str, str, str, int, str | None]
_COMPARED = 2000
"""The most segments of a task that are compared, each with every other."""
_SAMPLES, _REASONS = 3, 10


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


@dataclass
class Sample:
    """A pair, or an episode, that the card's picture shows."""

    split: str
    task: str
    segments: dict[str, tuple[str, int, int]]
    """The episode, first step and length of the ``winner`` and ``loser``, or of ``a`` and ``b`` in a tie."""
    caption: str


def choose_samples(reader: TaskReader, labels: str) -> list[Sample]:
    """Pairs from the first tasks of the first split that has any, with ties last. Without ``labels``, episodes."""
    dataset = reader.dataset
    for split in dataset.splits:
        if not labels:
            episodes = itertools.islice(dataset.iter_episodes(split, arrays=()), _SAMPLES)
            return [Sample(split, e.task, {"": (e.episode_id, 0, len(e))}, e.task) for e in episodes]
        groups = (reader.pairs(labels, split, task) for task in reader.tasks)
        best = filter(None, (heapq.nsmallest(_SAMPLES, group, key=lambda pair: pair.label == 0.5) for group in groups))
        if pairs := [
            pair for turn in itertools.zip_longest(*itertools.islice(best, _SAMPLES)) for pair in turn if pair
        ]:
            return [_sample(split, pair) for pair in pairs[:_SAMPLES]]
    return []


def _sample(split: str, pair: Pair) -> Sample:
    tie, order = pair.label == 0.5, 1 if pair.label >= 0.5 else -1
    caption = f"{pair.task}, judged on the aspect {pair.aspect}." if pair.aspect else f"{pair.task}."
    if pair.score_a is not None and pair.score_b is not None:
        caption += " The scores are {:.4g} and {:.4g}.".format(*(pair.score_a, pair.score_b)[::order])
    if tie:
        caption += " It is a tie."
    elif 0 < pair.label < 1:
        caption += f" The winner is preferred with probability {max(pair.label, 1 - pair.label):.3g}."
    if pair.reason and not tie:
        caption += f' Reason: "{pair.reason[:300]}"'
    roles = ("a", "b") if tie else ("winner", "loser")
    return Sample(split, pair.task, dict(zip(roles, pair.spans[::order], strict=True)), caption)


def episode_statistics(dataset: Dataset) -> Statistics:
    policies: dict[tuple[str, str], PolicyRecord] = {}
    experts: dict[str, Counter[str]] = defaultdict(Counter)
    twice = {}
    for split in dataset.splits:
        if split == "test_swapped" and "validation" in dataset.splits:
            continue  # It repeats validation's rollouts.
        for episode in dataset.iter_episodes(split, arrays=["rewards", "value_steps", "values"]):
            record = policies.setdefault((episode.task, episode.policy), PolicyRecord(episode.task, episode.policy))
            record.episodes += 1
            if episode.success is not None:
                record.successes.append(episode.success)
            if episode.rewards is not None:
                record.returns.append(float(episode.rewards.sum(dtype=float)))
            experts[episode.task].update(_expert_values(episode, dataset.manifest.tasks[episode.task]))
            if gains := _second_gains(episode):
                twice[episode.episode_id] = gains
    return Statistics(list(policies.values()), experts, twice)


def common_reasons(dataset: Dataset, labels: str) -> list[tuple[str, str, int]]:
    """Each task's commonest reasons, with their counts. A reason is its key, or its sentence if it has no key."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path in dataset.manifest.shards(label_config(labels)):
        columns = dataset.read_table(path, ["task", "reason_key", "reason"]).to_pydict()
        for task, key, reason in zip(columns["task"], columns["reason_key"], columns["reason"], strict=True):
            if key or reason:
                counts[task][key or reason] += 1
    return [(task, text[:300], count) for task in sorted(counts) for text, count in counts[task].most_common(_REASONS)]


def regret_noise(dataset: Dataset, labels: str, teacher: str, twice: Mapping[str, Gains]) -> list[RegretRow]:
    """For each task: the share of scores above 0, the segments measured ``twice``, and their reversed share."""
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


def _second_gains(episode: Episode) -> Gains:
    second = episode.attributes.get(SECOND_VALUES)
    if not isinstance(second, list) or episode.values is None or episode.value_steps is None:
        return {}
    if not all(isinstance(value, int | float) for value in second) or (len(second),) != episode.values.shape:
        return {}
    gains = np.array(second, dtype=np.float32) - episode.values
    return dict(zip(episode.value_steps.tolist(), gains.tolist(), strict=True))


def _change(teacher: str, gain: Gains, start: int, length: int, discount: float) -> float:
    """What a segment's score gains if the second values take the place of the first."""
    if teacher == "regret":
        return discount**length * gain[start + length] - gain[start]
    return -float(np.mean([value for step, value in gain.items() if start <= step < start + length]))

"""How far a regret label set can be trusted, given that its values come from an expert that is not optimal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from data_cards.format.folders import label_config
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import SECOND_VALUES, VALUE_HORIZON, Episode
from data_cards.store.memo import Memo, folder_key, key_of
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import iter_pairs

Gains = dict[int, float]
"""An episode's second value less its first, by step."""
_COMPARED = 2000
"""The most segments of a task that are compared, each with each."""


@dataclass(frozen=True)
class RegretNoise:
    labels: str
    task: str
    impossible: float
    """The share of scores above zero, which no segment could have against a true optimum."""
    measured_twice: int
    """Segments that have a second estimate of their values."""
    reversed: float | None
    """Of the comparisons between those that are no tie, the share that the second estimate turns round."""


def regret_noise(dataset: Dataset, twice: Mapping[str, Gains], memo: Memo) -> Iterator[RegretNoise]:
    """For each task of each regret label set. ``twice`` is of the dataset's episodes that have second values, by id."""
    manifest = dataset.manifest
    for name, info in manifest.label_sets.items():
        if info.origin == "teacher" and info.annotator in ("regret", "policy-regret"):
            shards = [folder_key(manifest, config) for config in ("episodes", label_config(name))]
            count = partial(_noise, dataset, name, info.annotator, twice)
            yield from memo.get(key_of("regret noise", name, info.annotator, shards), list[RegretNoise], count)


def _noise(dataset: Dataset, labels: str, teacher: str, twice: Mapping[str, Gains]) -> list[RegretNoise]:
    scores: dict[str, dict[tuple[str, int, int], float]] = defaultdict(dict)
    paths = (path for split in dataset.splits for path in dataset.manifest.shards(label_config(labels), split))
    for pair in (pair for path in paths for pair in iter_pairs(dataset.read_table(path))):
        if pair.annotator == teacher and pair.score_a is not None and pair.score_b is not None:
            scores[pair.task].update(zip(pair.spans, (pair.score_a, pair.score_b), strict=True))
    found = []
    for task, own in scores.items():
        discount = dataset.manifest.tasks[task].value_discount or 1
        spans = [span for span in own if span[0] in twice][:_COMPARED]
        second = [own[span] + _change(teacher, twice[span[0]], *span[1:], discount) for span in spans]
        impossible = sum(score > 0 for score in own.values()) / len(own)
        found.append(RegretNoise(labels, task, impossible, len(spans), reversed_share([own[s] for s in spans], second)))
    return found


def second_gains(episode: Episode) -> Gains | None:
    """``None`` for an episode that has no second values."""
    second = episode.attributes.get(SECOND_VALUES)
    if not isinstance(second, list) or episode.values is None or episode.value_steps is None:
        return None
    if not all(isinstance(value, int | float) for value in second) or (len(second),) != episode.values.shape:
        return None
    gains = np.array(second, dtype=np.float32) - episode.values
    return dict(zip(episode.value_steps.tolist(), gains.tolist(), strict=True))


def reversed_share(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Of all comparisons that ``first`` decides, the share that ``second`` decides the other way."""
    signs, again = (np.sign(np.subtract.outer(scores, scores)) for scores in (first, second))
    return float((signs * again < 0).sum() / np.count_nonzero(signs)) if signs.any() else None


def _change(teacher: str, gain: Gains, start: int, length: int, discount: float) -> float:
    """What a segment's score gains if the second values take the place of the first."""
    if teacher == "regret":
        return discount**length * gain[start + length] - gain[start]
    return -float(np.mean([value for step, value in gain.items() if start <= step < start + length]))


@dataclass
class PolicyRecord:
    task: str
    policy: str
    episodes: int = 0
    successes: list[bool] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)


@dataclass
class ExpertRecord:
    """The expert's values in the states where the task was not yet solved."""

    states: int = 0
    failed: int = 0
    """Those too low for any success within ``VALUE_HORIZON``. A failure that earns much reward is not among them."""
    below_half: int = 0
    """Those under half of a solved state's value."""


@dataclass
class Facts:
    policies: list[PolicyRecord]
    experts: dict[str, ExpertRecord]
    """By task."""
    measured_twice: dict[str, Gains]
    """By the id of each episode that has second values."""
    explained: list[str] = field(default_factory=list)
    """The label sets that have reasons."""


def gather_facts(dataset: Dataset, memo: Memo) -> Facts:
    manifest = dataset.manifest
    facts = memo.get(key_of("episode facts", folder_key(manifest, "episodes")), Facts, partial(_count, dataset))
    for labels in dataset.label_sets:
        config = label_config(labels)
        if memo.get(key_of("reasons", folder_key(manifest, config)), bool, partial(_has_reasons, dataset, config)):
            facts.explained.append(labels)
    return facts


def _has_reasons(dataset: Dataset, config: str) -> bool:
    tables = (dataset.read_table(path, ["reason_key", "reason"]) for path in dataset.manifest.shards(config))
    return any(text.as_py() for table in tables for column in table.columns for text in column.drop_null())


def _count(dataset: Dataset) -> Facts:
    policies: dict[tuple[str, str], PolicyRecord] = {}
    experts: dict[str, ExpertRecord] = defaultdict(ExpertRecord)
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
            _count_values(experts[episode.task], episode, dataset.manifest.tasks[episode.task])
            if (gains := second_gains(episode)) is not None:
                twice[episode.episode_id] = gains
    return Facts(list(policies.values()), {task: record for task, record in experts.items() if record.states}, twice)


def _count_values(record: ExpertRecord, episode: Episode, task: TaskInfo) -> None:
    discount = task.value_discount
    if episode.values is None or episode.value_steps is None or not task.max_reward or not discount or discount >= 1:
        return
    solved = task.max_reward / (1 - discount)
    last = len(episode) if episode.success_step is None else episode.success_step
    values = episode.values[episode.value_steps <= last]
    record.states += len(values)
    record.failed += int((values < solved * discount**VALUE_HORIZON).sum())
    record.below_half += int((values < solved / 2).sum())

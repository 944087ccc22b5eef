"""How far a regret label set can be trusted, given that its values come from an expert that is not optimal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from data_cards.format.records import SECOND_VALUES, Episode
from data_cards.store.reader import Dataset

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


def regret_noise(dataset: Dataset, twice: Mapping[str, Episode]) -> Iterator[RegretNoise]:
    """For each task of each regret label set. ``twice`` has the episodes with second values, by id."""
    for name, info in dataset.manifest.label_sets.items():
        if info.origin != "teacher" or info.annotator not in ("regret", "policy-regret"):
            continue
        scores: dict[str, dict[tuple[str, int, int], float]] = defaultdict(dict)
        for pair in (pair for split in dataset.splits for pair in dataset.pairs(split, name)):
            if pair.annotator == info.annotator and pair.score_a is not None and pair.score_b is not None:
                scores[pair.task].update(zip(pair.spans, (pair.score_a, pair.score_b), strict=True))
        for task, own in scores.items():
            discount = dataset.manifest.tasks[task].value_discount or 1
            spans = [span for span in own if span[0] in twice][:_COMPARED]
            second = [own[span] + _change(info.annotator, twice[span[0]], *span[1:], discount) for span in spans]
            impossible = sum(score > 0 for score in own.values()) / len(own)
            yield RegretNoise(name, task, impossible, len(spans), reversed_share([own[s] for s in spans], second))


def has_second_values(episode: Episode) -> bool:
    second = episode.attributes.get(SECOND_VALUES)
    if not isinstance(second, list) or episode.values is None:
        return False
    return all(isinstance(value, int | float) for value in second) and (len(second),) == episode.values.shape


def reversed_share(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Of all comparisons that ``first`` decides, the share that ``second`` decides the other way."""
    signs, again = (np.sign(np.subtract.outer(scores, scores)) for scores in (first, second))
    return float((signs * again < 0).sum() / np.count_nonzero(signs)) if signs.any() else None


def _change(teacher: str, episode: Episode, start: int, length: int, discount: float) -> float:
    """What a segment's score gains if the second values take the place of the first."""
    gains = np.array(episode.attributes[SECOND_VALUES], dtype=np.float32) - np.asarray(episode.values)
    gain = dict(zip(np.asarray(episode.value_steps).tolist(), gains.tolist(), strict=True))
    if teacher == "regret":
        return discount**length * gain[start + length] - gain[start]
    return -float(np.mean([value for step, value in gain.items() if start <= step < start + length]))

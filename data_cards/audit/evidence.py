"""One pass over a task's episodes that keeps only what the audit needs, so that memory stays small."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from data_cards.audit.design import Design
from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Floats, Pair
from data_cards.store.reader import Dataset, pasteable
from data_cards.store.validation import check_pairs

RUN_STEPS = 8
"""Two episodes overlap where this many consecutive steps are the same in both."""
ACTION_SUMMARIES = ("mean", "spread", "roughness", "first", "middle", "last", "lowest", "highest")


@dataclass(frozen=True, slots=True)
class EpisodeFacts:
    episode_id: str
    policy: str
    steps: int
    scene: Mapping[str, Any]
    start: bytes
    """A hash of the first observation."""
    runs: NDArray[np.uint64]
    """A hash of each run of ``RUN_STEPS`` steps."""


@dataclass(frozen=True, slots=True, eq=False)
class SegmentFacts:
    episode: EpisodeFacts
    steps: int
    content: bytes
    """A hash of the observations and actions, which is the same for copies under other ids."""
    actions: Floats
    """``ACTION_SUMMARIES`` of each action column."""
    first_observation: Floats
    amounts: Mapping[str, float]
    """How much the segment has of whatever a reason can name."""


@dataclass(frozen=True, slots=True)
class Judged:
    pair: Pair
    a: SegmentFacts
    b: SegmentFacts


@dataclass(frozen=True)
class Evidence:
    """One task in one split."""

    episodes: list[EpisodeFacts]
    judged: dict[str, list[Judged]]
    """By label set."""


def gather(dataset: Dataset, task: str, split: str, design: Design) -> Evidence:
    pairs = {labels: dataset.pairs(split, labels, tasks=[task]) for labels in dataset.label_sets}
    spans: dict[str, set[tuple[int, int]]] = defaultdict(set)
    index = {e.episode_id: (task, len(e)) for e in dataset.iter_episodes(split, tasks=[task], arrays=())}
    for group in pairs.values():
        check_pairs(dataset, group, index)
        for pair in group:
            for name, first, length in pair.spans:
                spans[name].add((first, length))
    episodes, segments = [], {}
    for episode in dataset.iter_episodes(split, tasks=[task], arrays=["observations", "reward_terms"]):
        steps = np.hstack([episode.observations[: len(episode)], episode.actions])
        if not np.isfinite(steps).all():
            raise PrefkitError(
                f"Episode {episode.episode_id} holds NaN. {pasteable('validate', dataset)} lists all faults."
            )
        scene, start = design.scene(episode.attributes), _digest(episode.observations[0])
        facts = EpisodeFacts(episode.episode_id, episode.policy, len(episode), scene, start, _runs(steps))
        episodes.append(facts)
        for first, length in spans.get(episode.episode_id, ()):
            span = slice(first, first + length)
            amounts = design.reason_amounts(scene) | _term_totals(episode, dataset.manifest.tasks[task], span)
            summary, observation = (
                _summary(design.action_values(episode.actions[span])),
                episode.observations[first].copy(),
            )
            segments[facts.episode_id, first, length] = SegmentFacts(
                facts, length, _digest(steps[span]), summary, observation, amounts
            )
    return Evidence(episodes, {labels: _judged(group, segments) for labels, group in pairs.items()})


def _judged(pairs: Sequence[Pair], segments: Mapping[tuple[str, int, int], SegmentFacts]) -> list[Judged]:
    return [Judged(pair, *map(segments.__getitem__, pair.spans)) for pair in pairs]


def _digest(array: Floats) -> bytes:
    return hashlib.blake2b(array.tobytes(), digest_size=12).digest()


def _runs(steps: Floats) -> NDArray[np.uint64]:
    """Hashes of the runs in which something changes: two robots at rest share no data."""
    weights = np.random.default_rng(0).integers(2**64, size=steps.shape[1] + RUN_STEPS, dtype=np.uint64) | np.uint64(1)
    rows = steps.view(np.uint32).astype(np.uint64) @ weights[RUN_STEPS:]
    runs = sliding_window_view(rows ^ (rows >> np.uint64(32)), min(RUN_STEPS, len(rows)))
    changing = (runs != runs[:, :1]).any(axis=1) | (len(rows) == 1)
    hashes: NDArray[np.uint64] = runs[changing] @ weights[: runs.shape[1]]
    return hashes


def _summary(actions: Floats) -> Floats:
    wide = actions.astype(np.float64)
    roughness = np.abs(wide[1:] - wide[:-1]).sum(axis=0) / len(wide)
    moments = [wide.mean(axis=0), wide.std(axis=0), roughness]
    return np.concatenate([*moments, wide[0], wide[len(wide) // 2], wide[-1], wide.min(axis=0), wide.max(axis=0)])


def _term_totals(episode: Episode, task: TaskInfo, span: slice) -> dict[str, float]:
    if episode.reward_terms is None:
        return {}
    totals = episode.reward_terms[span].sum(axis=0, dtype=np.float64)
    return dict(zip(task.reward_terms or (), totals.tolist(), strict=False))

"""One pass over a task's episodes that keeps only what the audit needs, so that memory stays small."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from data_cards.audit.report import RUN_STEPS
from data_cards.base.errors import PrefkitError
from data_cards.format.facts import Facts
from data_cards.format.records import SOURCE_INDEX, Episode, Floats, Pair
from data_cards.store.reader import pasteable
from data_cards.store.task_reader import TaskReader
from data_cards.store.validation import check_pairs

ACTION_SUMMARIES = ("mean", "spread", "roughness", "first", "middle", "last", "lowest", "highest")
_MAX_ACTIONS = 256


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
    label: float
    reason_key: str | None
    aspect: str | None
    a: SegmentFacts
    b: SegmentFacts


@dataclass(frozen=True)
class Evidence:
    """One task in one split."""

    episodes: list[EpisodeFacts]
    judged: dict[str, list[Judged]]
    """By label set."""


def side(label: float) -> int:
    """1 for a, -1 for b and 0 for a tie."""
    return (label > 0.5) - (label < 0.5)


def action_choices(facts: Facts) -> list[tuple[int, int]]:
    """The column and the number of each discrete action. Numbers have no order, so each is summarised by itself."""
    sizes = enumerate(facts.action_sizes or ())
    return [(column, choice) for column, size in sizes for choice in range(min(size, _MAX_ACTIONS))]


def gather(
    reader: TaskReader, task: str, split: str, facts: Facts, label_sets: Collection[str], *, all_episodes: bool
) -> Evidence:
    """The pairs of ``label_sets``, each checked, and their episodes or all."""
    spans: dict[str, set[tuple[int, int]]] = defaultdict(set)
    for labels in label_sets:
        for pair in reader.pairs(labels, split, task):
            for name, first, length in pair.spans:
                spans[name].add((first, length))
    terms, choices = reader.dataset.manifest.tasks[task].reward_terms or (), np.transpose(action_choices(facts))
    episodes, segments = [], {}
    for episode in reader.episodes(split, task, ["observations", "reward_terms"], None if all_episodes else spans):
        name, steps = episode.episode_id, np.hstack([episode.observations[: len(episode)], episode.actions])
        if not np.isfinite(steps).all():
            raise PrefkitError(
                f"Episode {name} contains NaN. {pasteable('validate', reader.dataset)} lists all faults."
            )
        scene, start = _scene(episode, facts), _digest(episode.observations[0])
        episodes.append(EpisodeFacts(name, episode.policy, len(episode), scene, start, _runs(steps)))
        for first, length in spans.get(name, ()):
            if None in (first, length) or not 0 <= first < first + length <= len(episode):
                continue  # Its pair is refused below.
            span = slice(first, first + length)
            amounts = {key: float(true.items() <= scene.items()) for key, true in facts.reason_attributes.items()}
            if episode.reward_terms is not None:
                amounts |= zip(terms, episode.reward_terms[span].sum(axis=0, dtype=float).tolist(), strict=False)
            actions = episode.actions[span]
            summary = _summary(actions[:, choices[0]] == choices[1] if choices.size else actions)
            content, observation = _digest(steps[span]), episode.observations[first].copy()
            segments[name, first, length] = SegmentFacts(episodes[-1], length, content, summary, observation, amounts)
    index = {episode.episode_id: (task, episode.steps) for episode in episodes}

    def judged(pair: Pair) -> Judged:
        check_pairs(reader.dataset, [pair], index)
        return Judged(pair.label, pair.reason_key, pair.aspect, *(segments[span] for span in pair.spans))

    return Evidence(episodes, {labels: list(map(judged, reader.pairs(labels, split, task))) for labels in label_sets})


def _scene(episode: Episode, facts: Facts) -> dict[str, Any]:
    """An episode's attributes, with the confound that follows from them, and without its number in the source."""
    scene = {name: value for name, value in episode.attributes.items() if name != SOURCE_INDEX}
    if facts.confound is not None and (value := facts.confound.value(scene)) is not None:
        scene[facts.confound.cue] = value
    return scene


def _digest(array: Floats) -> bytes:
    return hashlib.blake2b(array.tobytes(), digest_size=12).digest()


def _runs(steps: Floats) -> NDArray[np.uint64]:
    """Hashes of the runs of steps in which something changes. Two robots at rest do not count as overlap."""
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

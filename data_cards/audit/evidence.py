"""One pass over a task's episodes that keeps only what the audit needs, so that memory stays small."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.format.facts import Facts
from data_cards.format.manifest import Manifest, TaskInfo
from data_cards.format.records import SOURCE_INDEX, Episode, Floats, Pair
from data_cards.store.reader import pasteable
from data_cards.store.task_reader import TaskReader
from data_cards.store.validation import check_pairs

_MAX_ACTIONS = 256


@dataclass(frozen=True)
class Design:
    intended: frozenset[str]
    """Cues that are meant to predict the label."""
    facts: Facts

    def is_confound(self, cue: str) -> bool:
        return self.facts.confound is not None and cue == self.facts.confound.cue

    def scene(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """An episode's attributes, with the confound that follows from them. Its number in a source is no cue."""
        attributes = {name: value for name, value in attributes.items() if name != SOURCE_INDEX}
        confound = self.facts.confound
        if confound is None or (value := confound.value(attributes)) is None:
            return attributes
        return {**attributes, confound.cue: value}

    def action_names(self, fields: Sequence[str]) -> Sequence[str]:
        """The columns of ``action_values``."""
        return [f"{fields[column]} = {choice}" for column, choice in self._choices] or fields

    def action_values(self, actions: Floats) -> Floats:
        """Discrete actions become a column each, since their numbers have no order."""
        if not self._choices:
            return actions
        columns, choices = np.transpose(self._choices)
        return np.equal(actions[:, columns], choices).astype(np.float32)

    @property
    def _choices(self) -> list[tuple[int, int]]:
        sizes = enumerate(self.facts.action_sizes or ())
        return [(column, choice) for column, size in sizes for choice in range(min(size, _MAX_ACTIONS))]

    def reason_amounts(self, attributes: Mapping[str, Any]) -> dict[str, float]:
        """How much an episode has of each reason that is no reward term."""
        return {key: float(true.items() <= attributes.items()) for key, true in self.facts.reason_attributes.items()}


def design_of(manifest: Manifest, intended: Collection[str]) -> Design:
    return Design(frozenset({*intended, *manifest.intended, *manifest.facts.causes}), manifest.facts)


RUN_STEPS = 8
"""Two episodes overlap where this many consecutive steps are the same in both."""
ACTION_SUMMARIES = ("mean", "spread", "roughness", "first", "middle", "last", "lowest", "highest")
Contents = tuple[bytes, bytes]
"""The ``content`` of segments a and b."""
_Spans = dict[str, set[tuple[int, int]]]
"""The start and length of segments, by episode."""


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
    a: SegmentFacts
    b: SegmentFacts


@dataclass(frozen=True)
class Evidence:
    """One task in one split."""

    episodes: list[EpisodeFacts]
    judged: dict[str, list[Judged]]
    """By label set."""


@dataclass(frozen=True)
class Choices:
    """Pairs of one task, in all splits. Their episodes are read only if ``contents`` is called."""

    pair_ids: Sequence[str]
    sides: Sequence[int]
    """1 for a, -1 for b and 0 for a tie."""
    contents: Callable[[], Sequence[Contents]]

    def only(self, rows: Sequence[int]) -> "Choices":
        def contents() -> list[Contents]:
            return list(map(self.contents().__getitem__, rows))

        return Choices([self.pair_ids[row] for row in rows], [self.sides[row] for row in rows], contents)


def side(label: float) -> int:
    return (label > 0.5) - (label < 0.5)


def gather(
    reader: TaskReader, task: str, split: str, design: Design, label_sets: Collection[str], *, all_episodes: bool
) -> Evidence:
    """The pairs of ``label_sets``, each checked, and their episodes or all."""
    spans, info = _spans(reader, task, split, label_sets), reader.dataset.manifest.tasks[task]
    episodes, segments = [], {}
    for episode in reader.episodes(split, task, ["observations", "reward_terms"], None if all_episodes else spans):
        if not np.isfinite(steps := _steps(episode)).all():
            raise PrefkitError(
                f"Episode {episode.episode_id} holds NaN. {pasteable('validate', reader.dataset)} lists all faults."
            )
        scene, start = design.scene(episode.attributes), _digest(episode.observations[0])
        facts = EpisodeFacts(episode.episode_id, episode.policy, len(episode), scene, start, _runs(steps))
        episodes.append(facts)
        for first, length in spans.get(episode.episode_id, ()):
            if None in (first, length) or not 0 <= first < first + length <= len(episode):
                continue  # Its pair is refused below.
            span = slice(first, first + length)
            amounts = design.reason_amounts(scene) | _term_totals(episode, info, span)
            summary, observation = (
                _summary(design.action_values(episode.actions[span])),
                episode.observations[first].copy(),
            )
            segments[facts.episode_id, first, length] = SegmentFacts(
                facts, length, _digest(steps[span]), summary, observation, amounts
            )
    index = {facts.episode_id: (task, facts.steps) for facts in episodes}

    def judged(pair: Pair) -> Judged:
        check_pairs(reader.dataset, [pair], index)
        return Judged(pair.label, pair.reason_key, *map(segments.__getitem__, pair.spans))

    return Evidence(episodes, {labels: list(map(judged, reader.pairs(labels, split, task))) for labels in label_sets})


def choices(reader: TaskReader, task: str, labels: str) -> Choices:
    """Of a label set that has passed :func:`gather`, now or before."""

    def contents() -> Iterator[Contents]:
        for split in reader.splits(task):
            spans = _spans(reader, task, split, [labels])
            digests: dict[tuple[str, int, int], bytes] = {}
            for episode in reader.episodes(split, task, ["observations"], spans):
                name, steps = episode.episode_id, _steps(episode)
                digests |= {(name, first, size): _digest(steps[first : first + size]) for first, size in spans[name]}
            yield from ((digests[a], digests[b]) for a, b in (pair.spans for pair in reader.pairs(labels, split, task)))

    pair_ids, given = reader.columns(labels, reader.splits(task), task, ["pair_id", "label"])
    if not all(pair_ids):  # A record derives an id that was left empty.
        pair_ids = [pair.pair_id for split in reader.splits(task) for pair in reader.pairs(labels, split, task)]
    return Choices(pair_ids, list(map(side, given)), functools.cache(lambda: list(contents())))


def _spans(reader: TaskReader, task: str, split: str, label_sets: Collection[str]) -> _Spans:
    spans: _Spans = defaultdict(set)
    for labels in label_sets:
        for pair in reader.pairs(labels, split, task):
            for name, first, length in pair.spans:
                spans[name].add((first, length))
    return spans


def _steps(episode: Episode) -> Floats:
    return np.hstack([episode.observations[: len(episode)], episode.actions])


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

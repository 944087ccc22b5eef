"""The ``aspects`` teacher. Each pair gets a judge with random weights on the aspects, who says which one decided.

An aspect is a measurable quality of a trajectory, such as its speed, with sentences that describe it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from annotators.segments import Segment, whole_episodes
from annotators.settings import AnnotateSettings
from annotators.teachers import wordings as words
from annotators.teachers.reasons import Reason
from annotators.teachers.teacher import Judgment, Rule, by_scores
from data_cards import Dataset
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.plugins import load_callable
from data_cards.base.seeds import random_stream
from data_cards.format.records import NO_ACTION, Floats, Pair

_HAND = ("hand_x", "hand_y", "hand_z")
_EVALUATION_EVERY = 4
_STRAIGHT_STEPS = 8
CONCENTRATION = 0.3
"""Of the Dirichlet distribution. Most judges care about one or two aspects."""
TASTE_TOTAL = 10.0
"""What a judge's weights add up to, in logits of the reason's softmax for each standard deviation."""
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Aspect:
    """A number that ``measure`` gives for a segment, and sentences that praise ``more`` or ``less`` of it.

    With both kinds of sentence it is a matter of taste, and each judge likes one way or the other.
    """

    name: str
    measure: Callable[[Segment], float]
    more: Sequence[str] = ()
    less: Sequence[str] = ()
    fields: Sequence[str] = ()
    """The observation fields that it reads."""
    needs_rewards: bool = False
    least_steps: int = 1
    """It is ignored in a pair that has a shorter segment."""

    def __post_init__(self) -> None:
        for sentences in (self.more, self.less):
            if isinstance(sentences, str) or not all(isinstance(each, str) and each.strip() for each in sentences):
                raise PrefkitError(f"In the aspect {self.name}, more and less should each be a list of sentences.")
        if not self.signs:
            raise PrefkitError(f"The aspect {self.name} has no sentences. Give it more=[...] or less=[...].")

    def __call__(self, segment: Segment) -> float:
        try:
            amount = float(self.measure(segment))
        except Exception as error:
            raise PrefkitError(f"The aspect {self.name} raised {type(error).__name__}: {error}") from None
        if not math.isfinite(amount):
            raise PrefkitError(f"The aspect {self.name} is {amount} in episode {segment.episode.episode_id}.")
        return amount

    @property
    def signs(self) -> list[int]:
        """1 if more of it can be preferred, and -1 if less can."""
        return [sign for sign, sentences in ((1, self.more), (-1, self.less)) if sentences]

    def key(self, sign: int) -> str:
        return f"{'more' if sign > 0 else 'less'}_{self.name}" if len(self.signs) > 1 else self.name

    def wordings(self, sign: int, *, training: bool) -> Sequence[str]:
        """Every fourth sentence is kept from training. With fewer than four, evaluation uses all of them."""
        sentences = self.more if sign > 0 else self.less
        chosen = [text for n, text in enumerate(sentences, 1) if bool(n % _EVALUATION_EVERY) == training]
        return chosen or sentences

    def lacks(self, segment: Segment) -> str | None:
        """What it needs that this segment's episode does not have, if anything."""
        if missing := [name for name in self.fields if name not in segment.task_info.observation_fields]:
            return f"the observation fields {', '.join(missing)}"
        return "rewards" if self.needs_rewards and segment.episode.rewards is None else None


def observed(segment: Segment, *fields: str) -> Floats:
    """(length + 1, fields), or one row fewer where the episode's final observation is unknown."""
    columns = [segment.task_info.observation_fields.index(name) for name in fields]
    return segment.episode.observations[segment.start : segment.stop + 1, columns].astype(np.float64)


def _mean_length(vectors: Floats) -> float:
    return float(np.linalg.norm(vectors, axis=1).mean()) if len(vectors) else 0.0


def _directness(segment: Segment) -> float:
    """Distance gained over distance travelled, in stretches of 8 steps, so that any length is measured alike."""
    path = observed(segment, *_HAND)
    travelled = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    gained = np.linalg.norm(np.diff(np.vstack([path[::_STRAIGHT_STEPS], path[-1]]), axis=0), axis=1).sum()
    return float(gained / travelled) if travelled else 0.0


def action_aspects(*, absolute: bool) -> tuple[Aspect, Aspect]:
    """Where actions are ``absolute`` positions, what is asked of the robot is their change from step to step."""

    def size(differences: int, segment: Segment) -> float:
        actions = segment.episode.actions[segment.start : segment.stop].astype(np.float64)
        return _mean_length(np.diff(actions, differences + absolute, axis=0))

    smooth = Aspect("smooth", lambda segment: -size(1, segment), more=words.SMOOTH, least_steps=2 + absolute)
    return smooth, Aspect("effort", lambda segment: size(0, segment), less=words.GENTLE, least_steps=1 + absolute)


BUILT_IN_ASPECTS = (
    Aspect("progress", lambda segment: float(segment.rewards.mean()), more=words.PROGRESS, needs_rewards=True),
    *action_aspects(absolute=False),
    Aspect("speed", lambda s: _mean_length(np.diff(observed(s, *_HAND), axis=0)), words.FAST, words.SLOW, _HAND),
    Aspect("height", lambda segment: float(observed(segment, "hand_z").mean()), words.HIGH, words.LOW, ["hand_z"]),
    Aspect("direct", _directness, more=words.DIRECT, fields=_HAND, least_steps=2),
)
MoreAspects = Callable[[], Sequence[Aspect]]
"""Gives the aspects that a dataset's simulator adds."""


def choose_aspects(
    dataset: Dataset, tasks: Sequence[str], names: Sequence[str] | None, more: MoreAspects | None
) -> list[Aspect]:
    """The named aspects, or all that can be measured in every one of ``tasks``."""
    of_actions = action_aspects(absolute=dataset.manifest.facts.absolute_actions)
    known = {aspect.name: aspect for aspect in (*BUILT_IN_ASPECTS, *of_actions)}
    if more and (names is None or any(name not in known and ":" not in name for name in names)):
        known |= {aspect.name: aspect for aspect in more()}
    samples = [next(whole_episodes(dataset, task)) for task in tasks]
    unrecorded = any(sample.task_info.action_fields == [NO_ACTION] for sample in samples)

    def fault(aspect: Aspect) -> str | None:
        if aspect in of_actions and (dataset.manifest.facts.discrete_actions or unrecorded):
            return "continuous actions"
        return next(filter(None, map(aspect.lacks, samples)), None)

    possible = [aspect for aspect in known.values() if not fault(aspect)]
    fix = f"Choose from: {', '.join(a.name for a in possible)}." if possible else "Name your own, as module:name."
    if names is None and not possible:
        raise PrefkitError(f"{dataset.root} has no rewards, hand position or continuous actions to measure. {fix}")
    chosen = possible if names is None else [_named(name, known) for name in names]
    for aspect in chosen:
        if missing := fault(aspect):
            raise PrefkitError(f"The aspect {aspect.name} needs {missing}, which {dataset.root} lacks. {fix}")
        if [each.name for each in chosen].count(aspect.name) > 1:
            raise PrefkitError(f"Two aspects are called {aspect.name}. Rename one of them.")
    return chosen


def _named(name: str, known: dict[str, Aspect]) -> Aspect:
    aspect = load_callable(name) if ":" in name else known.get(name)
    if aspect is None:
        raise PrefkitError(f"{unknown_name('aspect', name, known)} Name your own as module:name.")
    if not isinstance(aspect, Aspect):
        raise PrefkitError(f"{name} is not an aspect. Define it as annotators.Aspect(name, measure, more=[...]).")
    return aspect


@dataclass(frozen=True)
class Tastes:
    """Judges the pairs of one task, in one split."""

    aspects: Sequence[Aspect]
    spreads: Floats
    """Each aspect's standard deviation in this task, which is its unit. It is infinite for one that never varies."""
    seed: int
    training: bool
    temperature: float
    """Of the reason's softmax. At 0 it is the argmax."""
    _measured: dict[tuple[str, int, int], Floats] = field(default_factory=dict, repr=False)

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment:
        taste = self._taste(a, b)
        return by_scores(float(taste @ self._amounts(a)), float(taste @ self._amounts(b)))

    def explain(self, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason:
        """Draws one of the aspects in which this judge finds the winner better, so the reason is always true."""
        taste = self._taste(winner, loser)
        leads = taste * (self._amounts(winner) - self._amounts(loser))
        drawn = leads + self.temperature * rng.gumbel(size=len(leads))
        chosen = int(np.where(leads > 0, drawn, -np.inf).argmax())
        aspect, sign = self.aspects[chosen], int(np.sign(taste[chosen]))
        sentences = aspect.wordings(sign, training=self.training)
        return Reason(sentences[rng.integers(len(sentences))], aspect.key(sign))

    def by_aspect(self) -> dict[str, Rule]:
        """For each aspect, a judge who says which segment has more of it."""

        def rule(aspect: Aspect) -> Rule:
            return lambda a, b, rng: by_scores(aspect(a), aspect(b))

        return {aspect.name: rule(aspect) for aspect in self.aspects}

    def _taste(self, a: Segment, b: Segment) -> Floats:
        """The judge's signed weights. They are seeded by the two segments, in either order."""
        rng = random_stream(self.seed, "taste", *(part for span in sorted((a.span, b.span)) for part in span))
        weights = TASTE_TOTAL * rng.dirichlet([CONCENTRATION] * len(self.aspects))
        weights *= [min(a.length, b.length) >= aspect.least_steps for aspect in self.aspects]
        return weights * np.array([aspect.signs[rng.integers(len(aspect.signs))] for aspect in self.aspects], float)

    def _amounts(self, segment: Segment) -> Floats:
        if segment.span not in self._measured:
            self._measured[segment.span] = np.array([aspect(segment) for aspect in self.aspects]) / self.spreads
        return self._measured[segment.span]


def tastes_of(
    dataset: Dataset, aspects: Sequence[Aspect], pairs: Iterable[Pair], settings: AnnotateSettings
) -> Callable[[str, str], Tastes]:
    """From a split and a task, its judges. Aspects are scaled over stretches as long as the task's longest segment."""
    lengths: dict[str, int] = {}
    for pair in pairs:
        lengths[pair.task] = max(lengths.get(pair.task, 0), *pair.lengths)

    @functools.cache
    def spreads(task: str) -> Floats:
        amounts = [
            [aspect(Segment(e.episode, e.task_info, start, min(lengths[task], e.length))) for aspect in aspects]
            for e in whole_episodes(dataset, task)
            for start in range(0, max(e.length - lengths[task], 0) + 1, lengths[task])
        ]
        varies = np.ptp(amounts, axis=0) > _ROUNDING * np.abs(amounts).max(axis=0)
        return np.where(varies, np.std(amounts, axis=0), math.inf)

    temperature = settings.reason_temperature if settings.reasons == "softmax" else 0
    return lambda split, task: Tastes(aspects, spreads(task), settings.seed, split == "train", temperature)

"""Aspects: what can be measured of a trajectory, beside whether it succeeds, and the words for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from annotators.segments import Segment
from annotators.teachers import aspect_wordings as words
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats

_HAND = ("hand_x", "hand_y", "hand_z")
_EVALUATION_EVERY = 4
_STRAIGHT_STEPS = 8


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
    """It plays no part in a pair that has a shorter segment."""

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
        """The ways in which it can be liked."""
        return [1] * bool(self.more) + [-1] * bool(self.less)

    def key(self, sign: int) -> str:
        return f"{'more' if sign > 0 else 'less'}_{self.name}" if len(self.signs) > 1 else self.name

    def wordings(self, sign: int, *, training: bool) -> Sequence[str]:
        """Every fourth sentence is kept from training. With fewer than four, all serve both ends."""
        sentences = self.more if sign > 0 else self.less
        chosen = [text for n, text in enumerate(sentences, 1) if bool(n % _EVALUATION_EVERY) == training]
        return chosen or sentences

    def lacks(self, segment: Segment) -> str | None:
        """What it needs and episodes like this one do not have."""
        if missing := [name for name in self.fields if name not in segment.task_info.observation_fields]:
            return f"the observation fields {', '.join(missing)}"
        return "rewards" if self.needs_rewards and segment.episode.rewards is None else None


def observed(segment: Segment, *fields: str) -> Floats:
    """(length + 1, fields), or one row fewer where the episode's final observation is unknown."""
    columns = [segment.task_info.observation_fields.index(name) for name in fields]
    return segment.episode.observations[segment.start : segment.stop + 1, columns].astype(np.float64)


def _actions(segment: Segment) -> Floats:
    return segment.episode.actions[segment.start : segment.stop].astype(np.float64)


def _mean_length(vectors: Floats) -> float:
    return float(np.linalg.norm(vectors, axis=1).mean()) if len(vectors) else 0.0


def _speed(segment: Segment) -> float:
    return _mean_length(np.diff(observed(segment, *_HAND), axis=0))


def _directness(segment: Segment) -> float:
    """Distance gained over distance travelled, in stretches of 8 steps, so that any length is measured alike."""
    path = observed(segment, *_HAND)
    travelled = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    gained = np.linalg.norm(np.diff(np.vstack([path[::_STRAIGHT_STEPS], path[-1]]), axis=0), axis=1).sum()
    return float(gained / travelled) if travelled else 0.0


def action_aspects(*, absolute: bool) -> tuple[Aspect, Aspect]:
    """Where actions are ``absolute`` positions, what is asked of the robot is their change from step to step."""

    def size(differences: int, segment: Segment) -> float:
        return _mean_length(np.diff(_actions(segment), differences + absolute, axis=0))

    smooth = Aspect("smooth", lambda segment: -size(1, segment), more=words.SMOOTH, least_steps=2 + absolute)
    return smooth, Aspect("effort", lambda segment: size(0, segment), less=words.GENTLE, least_steps=1 + absolute)


BUILT_IN_ASPECTS = (
    Aspect("progress", lambda segment: float(segment.rewards.mean()), more=words.PROGRESS, needs_rewards=True),
    *action_aspects(absolute=False),
    Aspect("speed", _speed, words.FAST, words.SLOW, _HAND),
    Aspect("height", lambda segment: float(observed(segment, "hand_z").mean()), words.HIGH, words.LOW, ["hand_z"]),
    Aspect("direct", _directness, more=words.DIRECT, fields=_HAND, least_steps=2),
)

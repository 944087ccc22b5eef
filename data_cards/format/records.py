"""The rows of a dataset: episodes, queries that point into two of them, and pairs, which are judged queries."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data_cards.base.documents import TOO_DEEP, parse_json
from data_cards.base.errors import PrefkitError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
SECOND_VALUES = "second_values"
"""The attribute of an episode that holds another estimate of its ``values``, from rollouts of its own."""
SOURCE_INDEX = "source_index"
"""The attribute of an imported episode that holds its number in its source."""
COPY = "copy"
"""The attribute that numbers the copies of a segment, where a pair file repeats a pair."""
NO_STATE, NO_ACTION = "no_state", "no_action"
"""The one field, always 0, of recordings that have no states, or no actions."""
REMAINDER = "reward_minus_stages"
"""The last of a task's ``reward_terms``, where the others are stages of the task. It is never a reason."""
OTHER_TERMS = "other_terms"
"""The last of a task's ``reward_terms``, where an environment names only some. It is a reason only where it differs."""
GRADER = "grades/"
"""With a name after it, the ``annotator`` of a pair whose label follows from its episodes' grades."""
VALUE_HORIZON = 200
"""The steps that the expert is given to succeed from a restored state, in an episode's ``values``."""


def _plain(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic):
        raise PrefkitError(f"An episode's facts must be JSON values, not {type(value).__name__}. Convert {value!r}.")
    return value.tolist()


def _as_stored(name: str, value: object) -> Any:
    try:
        return None if value is None else parse_json(json.dumps(value, default=_plain))
    except (RecursionError, TypeError, ValueError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise PrefkitError(f"Cannot store an episode's {name}: {cause}.") from None


def _without_values(attributes: Any) -> Any:
    """Values are estimated afterwards, and a better estimate must not part an episode from its labels."""
    return {k: v for k, v in attributes.items() if k != SECOND_VALUES} if isinstance(attributes, dict) else attributes


@dataclass(frozen=True, kw_only=True, eq=False)
class Episode:
    """One rollout of T steps. Action t is taken in observation t and earns reward t.

    Arrays are stored as float32. Whatever was not recorded is ``None``.
    """

    task: str
    policy: str
    observations: Floats
    """(T + 1, D), or (T, D) where the final observation is unknown."""
    actions: Floats
    """(T, A), as the simulator received them. A discrete action is its number, in (T, 1)."""
    seed: int | None = None
    success: bool | None = None
    success_step: int | None = None
    """The first step whose action reached success."""
    terminated: bool | None = None
    """False where the episode was cut off."""
    rewards: Floats | None = None
    """(T,)"""
    reward_terms: Floats | None = None
    """(T, K) weighted terms that sum to ``rewards``."""
    raw_actions: Floats | None = None
    """(T, A) the behaviour policy's Gaussian samples, before clipping or squashing."""
    policy_means: Floats | None = None
    policy_stds: Floats | None = None
    log_probs: Floats | None = None
    """(T,) of each action, under the distribution that ``Facts.log_prob_kind`` names."""
    value_steps: Ints | None = None
    values: Floats | None = None
    """The expert's value at each of ``value_steps``."""
    sim_states: Floats | None = None
    """(T + 1, S) what a renderer needs to draw each observation."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """Facts of the scene, as JSON values."""
    episode_id: str = ""
    """Derived from the content when left empty."""

    def __post_init__(self) -> None:
        if not self.episode_id:
            # NumPy's scalars and arrays become the plain values that will be read back.
            for name in ("seed", "success", "success_step", "terminated", "attributes"):
                object.__setattr__(self, name, _as_stored(name, getattr(self, name)))
            object.__setattr__(self, "episode_id", self.content_id())

    def __len__(self) -> int:
        return len(self.actions)

    def content_id(self) -> str:
        """A hash of what happened, so that old labels never match new data."""
        facts = [self.task, self.policy, self.seed, _without_values(self.attributes)]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for array in (self.observations, self.actions, self.rewards):
            if array is not None:
                digest.update(np.ascontiguousarray(array, dtype="<f4").tobytes())
        return digest.hexdigest()[:20]

    def steps_id(self) -> str:
        """A hash of the task, observations and actions. Equal episodes share it, whatever their seeds or attributes."""
        digest = hashlib.sha256(self.task.encode())
        for array in (self.observations, self.actions):
            digest.update(np.ascontiguousarray(array, dtype="<f4").tobytes())
        return digest.hexdigest()[:20]

    def told_by_frames(self, split: str) -> bool:
        """Whether only its frames can tell it from another: it is a swapped twin, or its numbers never change."""
        arrays = map(np.asarray, (self.observations, self.actions))
        return split == "test_swapped" or all((array == array[0]).all() for array in arrays)


@dataclass(frozen=True, kw_only=True, slots=True)
class Query:
    """Two segments to compare: steps ``[start, start + length)`` of two episodes."""

    task: str
    instruction: str
    episode_a: str
    start_a: int
    episode_b: str
    start_b: int
    length: int
    length_b: int | None = None
    """The steps of segment b, where they are not ``length``."""
    pair_id: str = ""
    """Derived from the two segments when left empty, so it is the same in every label set."""

    def __post_init__(self) -> None:
        if self.length_b == self.length:
            object.__setattr__(self, "length_b", None)
        if not self.pair_id:
            object.__setattr__(self, "pair_id", self.content_id())

    @property
    def lengths(self) -> tuple[int, int]:
        """The steps of segments a and b."""
        return self.length, self.length if self.length_b is None else self.length_b

    @property
    def spans(self) -> tuple[tuple[str, int, int], tuple[str, int, int]]:
        """The episode, start and length of segments a and b."""
        a, b = self.lengths
        return (self.episode_a, self.start_a, a), (self.episode_b, self.start_b, b)

    def content_id(self) -> str:
        """A hash of the segments, in order, and of any aspect: an answer can never land on another question."""
        text = f"{self.episode_a}:{self.start_a}|{self.episode_b}:{self.start_b}|{self.length}"
        if self.length_b not in (None, self.length):
            text += f"|{self.length_b}"
        if aspect := getattr(self, "aspect", None):
            text += f"|{aspect}|"
        # The letter stops a spreadsheet from reading an id such as 123e45 as a number.
        return "p" + hashlib.sha256(text.encode()).hexdigest()[:19]


def choice_of(label: float) -> Literal["a", "b", "tie"]:
    return "tie" if label == 0.5 else "a" if label > 0.5 else "b"


@dataclass(frozen=True, kw_only=True, slots=True)
class Pair(Query):
    """A judgment of two segments."""

    label: float
    """The probability that **a** is preferred, from 0 to 1. A tie is 0.5."""
    score_a: float | None = None
    score_b: float | None = None
    reason: str | None = None
    reason_key: str | None = None
    annotator: str
    votes: tuple[float, ...] | None = None
    """The labels that were merged into ``label``."""
    aspect: str | None = None
    """With one, ``label`` says which segment this word fits better. It is also the reason and its key."""

    def __post_init__(self) -> None:
        if self.aspect and not self.pair_id:
            object.__setattr__(self, "reason", self.aspect)
            object.__setattr__(self, "reason_key", self.aspect)
        Query.__post_init__(self)

    @property
    def choice(self) -> Literal["a", "b", "tie"]:
        return choice_of(self.label)

    @property
    def from_grades(self) -> bool:
        """Whether nobody compared the two, and the label follows from their grades. It is no answer of its own."""
        return self.annotator.startswith(GRADER)


@dataclass(frozen=True, slots=True)
class Grade:
    """One judgment of a whole episode."""

    episode_id: str
    task: str
    grade: float
    """From 1 to 5, or a success flag as 0 or 1. Higher is better."""
    reason: str | None
    annotator: str
    split: str

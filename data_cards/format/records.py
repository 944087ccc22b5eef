"""The rows of a dataset: episodes, queries that point into two of them, and pairs, which are judged queries."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from numbers import Real
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.base.files import TOO_DEEP, parse_json
from data_cards.format.facts import Facts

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


ARRAY_COLUMNS = tuple(f.name for f in fields(Episode) if f.type in (Floats, Floats | None, Ints | None))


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


_EPSILON = float(np.finfo(np.float32).eps)
TANH_FLOOR = 1e-6
"""Stable-Baselines3 puts this under the slope of tanh."""
_POLICY_COLUMNS = ("raw_actions", "policy_means", "policy_stds")

_REQUIRED = ("task", "instruction", "episode_a", "start_a", "episode_b", "start_b", "length")
_INTEGERS = [(int, np.integer)] * 4
_required_values = attrgetter(*_REQUIRED)


def episode_problems(episode: Episode, facts: Facts | None = None) -> Iterator[str]:
    """Without ``facts``, actions are taken to be continuous and log-probs Gaussian."""
    if problems := list(_shape_problems(episode)):
        yield from problems
        return
    for name in ARRAY_COLUMNS:
        array = getattr(episode, name)
        if array is not None and not (np.abs(array) <= np.finfo(np.float32).max).all():
            yield f"{name} holds NaN or infinity"
    if episode.success_step is not None and not 0 <= episode.success_step < len(episode):
        yield f"success_step {episode.success_step} is outside its {len(episode)} steps"
    terms, rewards = episode.reward_terms, episode.rewards
    if terms is not None and (rewards is None or not _sum_to(terms, rewards)):
        yield "reward_terms do not sum to rewards"
    steps = episode.value_steps
    if steps is not None and ((steps < 0) | (steps > len(episode)) | (np.diff(steps, prepend=-1) <= 0)).any():
        yield "value_steps do not rise within the episode"
    kind = facts.distribution_of(episode.policy) if facts else "gaussian"
    if facts is not None:
        yield from _action_problems(episode, facts, kind)
    if episode.policy_stds is not None and (episode.policy_stds <= 0).any():
        yield "policy_stds are not all positive"
    elif kind in ("gaussian", "squashed") and not _log_probs_agree(episode, squashed=kind == "squashed"):
        sample = "tanh(raw_actions)" if kind == "squashed" else "raw_actions"
        yield f"log_probs are not the log-density of {sample} under policy_means and policy_stds"


def _action_problems(episode: Episode, facts: Facts, kind: str) -> Iterator[str]:
    actions, space, sizes = episode.actions, facts.action_space, facts.action_sizes
    if sizes and (actions.shape[1] != len(sizes) or ((actions < 0) | (actions >= sizes) | (actions % 1 != 0)).any()):
        columns = f"{len(sizes)} columns" if len(sizes) > 1 else "one column"
        last = ", ".join(str(size - 1) for size in sizes)
        yield f"its discrete actions are not {columns} of whole numbers from 0 to {last}"
    if space and space.kind == "box" and actions.shape[1] != len(space.low or ()):
        yield f"actions has {actions.shape[1]} columns, and the action space {len(space.low or ())}"
    if episode.log_probs is None:
        return
    if kind in ("gaussian", "squashed") and sizes:
        yield "its actions are discrete, so log_prob_kind should be categorical"
    elif kind == "categorical" and (space is None or space.kind == "box"):
        yield "its log_probs are categorical, so action_space should be discrete"
    elif kind == "categorical" and (episode.log_probs > 1e-6).any():
        yield "its categorical log_probs are not all 0 or less"


def _log_probs_agree(episode: Episode, *, squashed: bool) -> bool:
    raw, means, stds, stored = episode.raw_actions, episode.policy_means, episode.policy_stds, episode.log_probs
    if raw is None or means is None or stds is None or stored is None:
        return True
    wide, stds = raw.astype(np.float64), stds.astype(np.float64)
    z = (wide - means) / stds
    least = most = (-0.5 * z**2 - np.log(stds * math.sqrt(2 * math.pi))).sum(1)
    rounding = _EPSILON * np.maximum(np.abs(wide), np.abs(means)) / stds  # Of z, where actions are far from 0.
    slack = 1e-3 * (1 + np.abs(stored)) + (rounding * (np.abs(z) + rounding)).sum(1)
    if squashed:  # Where tanh is flat, libraries put a floor under its slope, and lose digits.
        log_slope = 2 * (math.log(2) - np.logaddexp(wide, -wide))
        floored = np.exp(log_slope) + TANH_FLOOR
        least, most = least - np.log(floored).sum(1), most - log_slope.sum(1)
        slack += (2 * _EPSILON / floored).sum(1)
    return bool(((least - slack <= stored) & (stored <= most + slack)).all())


def _sum_to(terms: Floats, rewards: Floats) -> bool:
    """Large terms that cancel are allowed their own rounding."""
    slack = 1e-5 * (1 + np.abs(terms).sum(1, dtype=np.float64))
    return bool((np.abs(terms.sum(1, dtype=np.float64) - rewards) <= slack).all())


def _shape_problems(episode: Episode) -> Iterator[str]:
    for name in ("actions", "observations"):
        shape = np.shape(getattr(episode, name))
        if len(shape) != 2 or 0 in shape:
            yield f"{name} has shape {shape}, not (steps, width)"
            return
    steps, width = episode.actions.shape
    if len(episode.observations) not in (steps, steps + 1):
        yield f"there are {len(episode.observations)} observations for {steps} actions"
    expected: dict[str, tuple[int | None, ...]] = {
        "rewards": (steps,),
        "log_probs": (steps,),
        "reward_terms": (steps, None),
        "sim_states": (len(episode.observations), None),
        "value_steps": (None,),
        **dict.fromkeys(_POLICY_COLUMNS, (steps, width)),
    }
    for name, wanted in expected.items():
        if (array := getattr(episode, name)) is not None:
            shape = np.shape(array)
            if len(shape) != len(wanted) or any(w not in (None, n) for n, w in zip(shape, wanted, strict=True)):
                yield f"{name} has shape {shape}, not {str(wanted).replace('None', 'any')}"
    if np.asarray(episode.values).shape != np.asarray(episode.value_steps).shape:
        yield "values and value_steps differ in length"


def pair_problems(pair: Query) -> Iterator[str]:
    """Those of a query, or of a pair with its judgment."""
    if None in _required_values(pair):
        yield f"it has no {', '.join(name for name in _REQUIRED if getattr(pair, name) is None)}"
        return
    start_a, start_b, (length_a, length_b) = pair.start_a, pair.start_b, pair.lengths
    plain = type(start_a) is type(start_b) is type(length_a) is type(length_b) is int  # The usual case, and quick.
    if not (plain or all(map(isinstance, (start_a, start_b, length_a, length_b), _INTEGERS))):
        yield "its starts and length are not all integers"
    elif length_a < 1 or length_b < 1 or start_a < 0 or start_b < 0:
        yield "it has a negative start or an empty segment"
    if not isinstance(pair, Pair):
        return
    if pair.label is None:
        yield "it has no label"
    elif not 0 <= pair.label <= 1:
        yield f"its label {pair.label} is outside 0-1"
    if not (math.isfinite(pair.score_a or 0) and math.isfinite(pair.score_b or 0)):
        yield "a score is NaN or infinite"
    if pair.votes is not None and not _are_probabilities(pair.votes):
        yield "its votes are not a list of numbers from 0 to 1"


def _are_probabilities(votes: object) -> bool:
    return isinstance(votes, tuple | list | np.ndarray) and all(
        isinstance(v, Real) and 0 <= float(v) <= 1 for v in votes
    )

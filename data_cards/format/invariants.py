"""What must hold within one record. Checked before a record is written, and again by ``validate``."""

import math
from collections.abc import Iterator
from numbers import Real
from operator import attrgetter

import numpy as np

from data_cards.format.facts import Facts
from data_cards.format.records import Episode, Floats, Pair, Query
from data_cards.format.schema import ARRAY_COLUMNS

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

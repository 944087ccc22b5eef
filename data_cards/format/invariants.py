"""What must hold within one record. Checked before a record is written, and again by ``validate``."""

import math
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from data_cards.format.records import Episode, Floats, Pair
from data_cards.format.schema import ARRAY_COLUMNS

_EPSILON = float(np.finfo(np.float32).eps)
_POLICY_COLUMNS = ("raw_actions", "policy_means", "policy_stds")

_REQUIRED = ("task", "instruction", "episode_a", "start_a", "episode_b", "start_b", "length", "label")
_required_values = attrgetter(*_REQUIRED)


def episode_problems(episode: Episode) -> Iterator[str]:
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
    raw, means, stds = episode.raw_actions, episode.policy_means, episode.policy_stds
    if stds is not None and (stds <= 0).any():
        yield "policy_stds are not all positive"
    elif raw is not None and means is not None and stds is not None and episode.log_probs is not None:
        wide, stds = raw.astype(np.float64), stds.astype(np.float64)
        z = (wide - means) / stds
        density = (-0.5 * z**2 - np.log(stds * math.sqrt(2 * math.pi))).sum(1)
        rounding = _EPSILON * np.maximum(np.abs(wide), np.abs(means)) / stds  # Of z, where actions are far from 0.
        slack = 1e-3 * (1 + np.abs(episode.log_probs)) + (rounding * (np.abs(z) + rounding)).sum(1)
        if not (np.abs(density - episode.log_probs) <= slack).all():
            yield "log_probs are not the log-density of raw_actions under policy_means and policy_stds"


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


def pair_problems(pair: Pair) -> Iterator[str]:
    if None in _required_values(pair):
        yield f"it has no {', '.join(name for name in _REQUIRED if getattr(pair, name) is None)}"
        return
    if not 0 <= pair.label <= 1:
        yield f"its label {pair.label} is outside 0-1"
    if not all(isinstance(number, int | np.integer) for number in (pair.start_a, pair.start_b, pair.length)):
        yield "its starts and length are not all integers"
    elif pair.length < 1 or pair.start_a < 0 or pair.start_b < 0:
        yield "it has a negative start or an empty segment"
    if not (math.isfinite(pair.score_a or 0) and math.isfinite(pair.score_b or 0)):
        yield "a score is NaN or infinite"

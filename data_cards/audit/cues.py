"""How well each scene attribute, and each shortcut, predicts the label on its own.

The probe is a linear Bradley–Terry model, scored only on episodes that it was not fitted to.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from data_cards.audit.evidence import ACTION_SUMMARIES, Judged, SegmentFacts, action_choices
from data_cards.audit.report import Cue, Reading
from data_cards.base.seeds import random_stream
from data_cards.format.facts import Facts
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Floats, Ints

PROBES = ("actions", "length", "first_observation", "policy")
SHORTCUT = 0.6
SCENE_LEAK = 0.75
"""From this accuracy on, a cue that should say nothing about the winner is a leak."""
BEHAVIOR_LEAK = 0.95
"""Actions and states rightly show better behaviour, so they count as a leak only at this accuracy."""
_SIGNIFICANT = 3.3
"""Standard errors above chance. It is high, as cross-validated scores vary a quarter more than a coin's."""
_SWAP_EFFECT = 0.25
_MAX_PAIRS = 4000
_MAX_CATEGORIES = 64
_MAX_NUMBERS = 64
FOLDS = 3
_MIN_FIT = 6
_MAX_COLUMNS = 128
_RIDGE = 1.0
_NEWTON_STEPS = 8
_Features = tuple[Literal["attribute", "probe"], str, Sequence[str], Floats]
"""A cue's kind, its name, the names of its columns, and its values (segments, columns)."""
_REACH = 10
"""A margin counts up to this many times its column's median, so that one extreme value cannot set the scale."""


@dataclass(frozen=True)
class Probe:
    weights: Floats
    strongest: int | None
    """The column whose sign alone most often names the winner."""
    reach: Floats
    """Where each column is clipped."""

    def hits(self, margins: Floats) -> Floats:
        """(pairs,) 1 where it names the winner, 0 where the loser, and 0.5 where it sees no difference."""
        return (np.sign(margins.clip(-self.reach, self.reach) @ self.weights) + 1) / 2


def fit_probe(margins: Floats) -> Probe:
    """Fit to ``margins`` (pairs, columns), each row being the winner's features minus the loser's."""
    weights = np.zeros(margins.shape[1])
    reach = _REACH * np.array([np.median(size[size > 0]) if size.any() else 1 for size in np.abs(margins).T])
    margins = margins.clip(-reach, reach)
    scale = reach * np.sqrt(((margins / reach) ** 2).mean(axis=0))
    if not (varying := np.flatnonzero(scale > 0)).size:
        return Probe(weights, None, reach)
    alone = np.sign(margins).mean(axis=0)
    columns = varying[np.argsort(-np.abs(alone[varying]), kind="stable")[:_MAX_COLUMNS]]
    x, best = margins[:, columns] / scale[columns], int(columns[0])
    fitted = np.zeros(len(columns))
    for _ in range(_NEWTON_STEPS):
        wrong = 0.5 - 0.5 * np.tanh(x @ fitted / 2)
        curvature = (x.T * (wrong * (1 - wrong))) @ x + _RIDGE * np.eye(len(columns))
        fitted += np.linalg.solve(curvature, x.T @ wrong - _RIDGE * fitted)
    # With few pairs, irrelevant columns would hide the one that gives the label away.
    if abs(alone[best]) >= min(float(np.sign(x @ fitted).mean()), 0.95):
        weights[best] = np.sign(alone[best])
    else:
        weights[columns] = fitted / scale[columns]
    return Probe(weights, best, reach)


def episode_folds(episodes: Sequence[tuple[str, str]]) -> Ints:
    """(pairs, 2) the fold of each pair's two episodes. Partners share a fold where they still can."""
    folds: dict[str, int] = {}
    sizes = [0] * FOLDS
    for both in episodes:
        fold = next((folds[name] for name in both if name in folds), sizes.index(min(sizes)))
        for name in both:
            sizes[fold] += name not in folds
            folds.setdefault(name, fold)
    return np.array([(folds[a], folds[b]) for a, b in episodes])


def cross_validate(margins: Floats, folds: Ints) -> Floats:
    """The hits on each fold's pairs, of a probe that was fitted to pairs from the other folds' episodes only."""
    hits: list[Floats] = [np.zeros(0)]
    for fold in range(FOLDS):
        test, fit = (folds == fold).all(axis=1), (folds != fold).all(axis=1)
        if test.any() and fit.sum() >= _MIN_FIT:
            hits.append(fit_probe(margins[fit]).hits(margins[test]))
    return np.concatenate(hits)


def measure_cues(
    labels: str, task: str, info: TaskInfo, by_split: Mapping[str, Sequence[Judged]], facts: Facts
) -> Iterator[Cue]:
    """Every cue of one task and label set. Probes are fitted to the first split that has a winner."""
    decided = {split: found for split, judged in by_split.items() if (found := _winners_first(judged))}
    if not decided:
        return
    segments = list(dict.fromkeys(segment for group in decided.values() for both in group for segment in both))
    row = {segment: number for number, segment in enumerate(segments)}
    rows = {split: np.array([(row[w], row[x]) for w, x in group]).T for split, group in decided.items()}
    home, *others = decided
    episodes = [(winner.episode.episode_id, loser.episode.episode_id) for winner, loser in decided[home]]
    folds, distinct = episode_folds(episodes), len({name for both in episodes for name in both})
    for kind, name, columns, values in _features(segments, info, facts):
        margins = {split: values[w] - values[x] for split, (w, x) in rows.items()}
        hits = cross_validate(margins[home], folds)
        accuracy, strongest = {}, None
        if hits.size:
            probe = fit_probe(margins[home])
            accuracy = {home: float(hits.mean())} | {s: float(probe.hits(margins[s]).mean()) for s in others}
            strongest = None if probe.strongest is None else columns[probe.strongest]
        told = float(hits[hits != 0.5].mean()) if (hits != 0.5).any() else None
        reading = _reading(kind == "attribute", name, accuracy, hits, distinct, facts)
        yield Cue(labels, task, kind, name, accuracy, told, hits.size, strongest, reading)


def _winners_first(judged: Sequence[Judged]) -> list[tuple[SegmentFacts, SegmentFacts]]:
    decided = [(j.a, j.b) if j.label > 0.5 else (j.b, j.a) for j in judged if j.label != 0.5]
    return [decided[i] for i in random_stream("audit").permutation(len(decided))[:_MAX_PAIRS]]


def _reading(
    in_scene: bool, name: str, accuracy: dict[str, float], hits: Floats, episodes: int, facts: Facts
) -> Reading:
    trials: float = min(hits.size, episodes)  # Pairs that share episodes are not independent trials.
    if _lower_bound(1, trials, _SIGNIFICANT) <= 0.5:
        return "untested"
    score, differing = float(hits.mean()), hits != 0.5
    if in_scene and differing.any():
        # An attribute with two values is the same on both sides of half the pairs, however much it gives away.
        score, trials = float(hits[differing].mean()), trials * float(differing.mean())
    if score < SHORTCUT or _lower_bound(score, trials, _SIGNIFICANT) <= 0.5:
        return "none"
    if name in facts.causes:
        return "intended"
    usual = accuracy.get("validation", score)
    broken_by_swap = abs(usual - accuracy.get("test_swapped", usual)) >= _SWAP_EFFECT * differing.mean() > 0
    if broken_by_swap or (facts.confound and name == facts.confound.cue):
        return "confound"
    if in_scene or facts.matched_pairs:
        return "leak" if score >= SCENE_LEAK else "shortcut"
    return "leak" if score >= BEHAVIOR_LEAK and _lower_bound(score, trials, 2) >= 0.85 else "shortcut"


def _lower_bound(share: float, trials: float, z: float) -> float:
    """The lower end of Wilson's interval, ``z`` standard errors wide."""
    return (share * trials + z**2 / 2 - z * math.sqrt(trials * share * (1 - share) + z**2 / 4)) / (trials + z**2)


def _features(segments: Sequence[SegmentFacts], info: TaskInfo, facts: Facts) -> Iterator[_Features]:
    for name in sorted({name for segment in segments for name in segment.episode.scene}):
        yield "attribute", name, *_encode(name, [segment.episode.scene.get(name) for segment in segments])
    fields = [f"{info.action_fields[column]} = {n}" for column, n in action_choices(facts)] or info.action_fields
    summaries = [f"{summary} of {field}" for summary in ACTION_SUMMARIES for field in fields]
    yield "probe", "actions", summaries, np.array([segment.actions for segment in segments])
    lengths = np.array([[segment.episode.steps, segment.steps] for segment in segments], dtype=float)
    yield "probe", "length", ["steps", "the segment's steps"], lengths
    observations = np.array([segment.first_observation for segment in segments], dtype=float)
    yield "probe", "first_observation", info.observation_fields, observations
    yield "probe", "policy", *_encode("policy", [segment.episode.policy for segment in segments])


def _encode(name: str, values: Sequence[Any]) -> tuple[list[str], Floats]:
    """JSON values as columns: one for each number in them, and one for each common value."""
    known = {id(value): value for value in values}  # The segments of one episode share its values.
    texts = {key: json.dumps(value, sort_keys=True, ensure_ascii=False) for key, value in known.items()}
    numbers = {key: dict(_numbers(name, value)) for key, value in known.items()}
    paths = list(dict.fromkeys(path for found in numbers.values() for path in found))[:_MAX_NUMBERS]
    counts = Counter(texts[id(value)] for value in values)
    common = [] if paths and len(counts) > 8 else [text for text, _ in counts.most_common(_MAX_CATEGORIES)]
    rows = {
        key: [*(numbers[key].get(path, math.nan) for path in paths), *(float(texts[key] == text) for text in common)]
        for key in known
    }
    columns, table = [*paths, *(f"{name} = {text}" for text in common)], np.array([rows[id(v)] for v in values])
    # A missing number is its column's median, as any constant would make the result depend on the column's offset.
    gaps = (missing := np.isnan(table)).any(axis=0)
    table[:, gaps] = np.where(missing[:, gaps], np.nanmedian(table[:, gaps], axis=0), table[:, gaps])
    columns += [f"{columns[i]} being absent" for i in np.flatnonzero(gaps)]
    return columns, np.hstack([table, missing[:, gaps]])


def _numbers(path: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, list | dict):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _numbers(f"{path}[{key}]", item)
    elif isinstance(value, int | float) and abs(value) < 1e300:
        yield path, float(value)

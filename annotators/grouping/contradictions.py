"""Checking the direction that was read in a reason against what its winners did."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from annotators.grouping.groups import Said, Signs
from data_cards import Dataset, Episode, Pair
from data_cards.format.records import Floats

_SURE, _RIDGE = 2.5, 0.1
"""A reason needs at least seven pairs to be this many standard errors on the wrong side."""


def contradicted(dataset: Dataset, free: Mapping[Said, Sequence[Pair]], groups: Mapping[Said, Signs]) -> set[Said]:
    """The reasons whose training winners go against those of the other reasons of an aspect.

    "Slow" may praise the winner or blame the loser, and only the clips can tell.
    """
    if all(len(pairs) < _SURE**2 for pairs in free.values()):
        return set()
    spans, seen = defaultdict[str, set[tuple[int, int]]](set), dict[tuple[str, int, int], Floats]()
    for name, start, length in (span for pairs in free.values() for pair in pairs for span in pair.spans):
        spans[name].add((start, length))
    for episode in dataset.iter_episodes(arrays=["observations"]) if "train" in dataset.splits else ():
        seen |= {(episode.episode_id, *span): _summary(episode, *span) for span in spans[episode.episode_id]}
    leads = defaultdict[tuple[str, str], list[tuple[Said, Floats]]](list)
    margins = defaultdict[tuple[Said, str], list[float]](list)
    for said, signs in groups.items():
        for pair, (aspect, sign) in product((pair for pair in free[said] if pair.spans[0] in seen), signs.items()):
            lead = sign * np.sign(pair.label - 0.5) * (seen[pair.spans[0]] - seen[pair.spans[1]])
            leads[pair.task, aspect].append((said, lead))
    for (_, aspect), own in leads.items():
        rows, texts = np.array([lead for _, lead in own]), np.array([said.text for said, _ in own])
        rows /= np.sqrt(np.square(rows).mean(0)).clip(1e-30)
        whitened = np.linalg.solve(rows.T @ rows / len(rows) + _RIDGE * np.eye(rows.shape[1]), rows.T).T
        for said in dict(own):
            margins[said, aspect] += list(whitened[texts == said.text] @ rows[texts != said.text].sum(0))
    return {said for (said, _), found in margins.items() if sum(found) < -_SURE * np.linalg.norm(found)}


def _summary(episode: Episode, start: int, length: int) -> Floats:
    """The mean of each column of the state and the action, and how much it changes from step to step."""
    steps = np.hstack([each[start : start + length] for each in (episode.observations, episode.actions)], dtype=float)
    return np.concatenate([steps.mean(0), np.abs(np.diff(steps, axis=0, prepend=steps[:1])).mean(0)])

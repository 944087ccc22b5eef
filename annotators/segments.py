"""Segments: the stretches of episodes that are judged."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.format.facts import Facts
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Floats, Pair


@dataclass(frozen=True)
class Segment:
    """Steps ``[start, start + length)`` of an episode."""

    episode: Episode
    task_info: TaskInfo
    """The task's sentence, and the names of its columns and reward terms."""
    start: int
    length: int

    @property
    def task(self) -> str:
        return self.episode.task

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def rewards(self) -> Floats:
        """(length,) in float64."""
        if self.episode.rewards is None:
            raise PrefkitError(
                f"The episodes of {self.episode.task} have no rewards, which a simulated teacher needs. "
                "Have people label them instead."
            )
        return self.episode.rewards[self.start : self.stop].astype(np.float64)

    @property
    def term_totals(self) -> Floats:
        """(K,) each reward term summed over the segment, in the order of ``task_info.reward_terms``."""
        if self.episode.reward_terms is None:
            raise PrefkitError(
                f"The episodes of {self.episode.task} have no reward terms to give reasons from. "
                "Leave out --reasons and the flags that go with it. Older data may have them once it is generated anew."
            )
        return self.episode.reward_terms[self.start : self.stop].sum(axis=0, dtype=np.float64)


Segments = tuple[Segment, Segment]
"""Segments a and b, not yet judged."""


def query_of(pair: Pair, episodes: Mapping[str, Episode], task: TaskInfo) -> Segments:
    """The segments that a stored pair points at."""
    a, b = (Segment(episodes[name], task, start, length) for name, start, length in pair.spans)
    return a, b


def as_shown(segment: Segment, facts: Facts) -> Segment:
    """The steps that a segment's clip shows.

    Where a pair is two successful episodes that differ in one thing, as in ManiSkill, the clip runs on to the end of
    its episode. A segment that stops short of the goal would look like a miss.
    """
    if facts.matched_pairs and facts.failures_redrawn:
        return replace(segment, length=len(segment.episode) - segment.start)
    return segment

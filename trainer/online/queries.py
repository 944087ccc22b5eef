"""What a round asks: duels of the newest policy with an earlier one, and then pairs about what it now does."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice, zip_longest
from operator import itemgetter

import numpy as np

from annotators.pairs import neighbour_queries, possible_pairs, windows
from annotators.segments import Segment, Segments
from annotators.settings import value_spacing
from annotators.teachers.teacher import unjudged
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair

_TRIES = 20
"""For each query that is wanted. Few short episodes may not make that many different ones."""
_CANDIDATES = 8
"""Among which a close partner is chosen. With many more, no judge could tell the two apart."""


def _terminates(segment: Segment) -> bool:
    return bool(segment.episode.terminated) and segment.stop == len(segment.episode)


class Proposer:
    """Draws the queries of one task, with segments of ``length`` steps or a termination's fewer."""

    def __init__(self, info: TaskInfo, length: int, rng: np.random.Generator) -> None:
        self._info, self._length, self._rng = info, length, rng
        self._chosen: dict[str, Segments] = {}
        self._mirrors: set[str] = set()
        self.duels: dict[str, str] = {}

    @property
    def queries(self) -> list[Pair]:
        return [unjudged(a, b, "") for a, b in self._chosen.values()]

    def add_duels(self, newest: Sequence[Episode], rivals: Sequence[Episode], count: int) -> None:
        """The episodes of ``newest`` and ``rivals`` have the same starts, in turn. Each pair has its turn.

        Steps in which either terminates come first, since under a sparse reward all others tie.
        """
        turns = []
        for ours, theirs in zip(newest, rivals, strict=False):
            at = {segment.start: segment for segment in self._segments(theirs)}
            shared = [(segment, at[segment.start]) for segment in self._segments(ours) if segment.start in at]
            shuffled = [shared[place] for place in self._rng.permutation(len(shared))]
            turns.append(sorted(shuffled, key=lambda duel: not any(map(_terminates, duel))))
        duels = (duel for turn in zip_longest(*turns) for duel in turn if duel)
        self._add(islice(duels, count), len(self._chosen) + count)
        own = {episode.episode_id for episode in newest}
        self.duels = {name: "a" if a.episode.episode_id in own else "b" for name, (a, _) in self._chosen.items()}

    def fill(self, first: Sequence[Episode], second: Sequence[Episode], total: int) -> None:
        """Up to ``total`` queries in all, each with a segment of one of ``first`` and one of ``second``."""
        drawn = ((self._draw(first), self._draw(second)) for _ in range(_TRIES * total))
        self._add(((a, b) for a, b in drawn if a and b), total)

    def fill_close(
        self,
        first: Sequence[Episode],
        pools: Sequence[Sequence[Episode]],
        total: int,
        score: Callable[[Segment], float],
    ) -> None:
        """As :meth:`fill`, with a partner from each of ``pools`` in turn that has about the same ``score``.

        A policy goes where the reward is too high. Against a random segment it still wins, and the answer teaches
        nothing. Against one that the reward rates as highly, it loses.
        """

        def drawn() -> Iterator[Segments]:
            for pool in islice(cycle(pools), _TRIES * total):
                ours, others = self._draw(first), [self._draw(pool) for _ in range(_CANDIDATES)]
                if ours and (gaps := [(abs(score(each) - score(ours)), each) for each in others if each]):
                    yield ours, min(gaps, key=itemgetter(0))[1]

        self._add(drawn(), total)

    def fill_alike(self, episodes: Sequence[Episode], total: int) -> None:
        """With segments that start near each other: by the hand's and the object's places, where those are named."""
        names = self._info.observation_fields
        places = [index for index, name in enumerate(names) if re.fullmatch(r"(hand|object)_[xyz]", name)]
        segments = [segment for episode in episodes for segment in self._segments(episode)]
        if count := min(total - len(self._chosen), possible_pairs(segments)):
            self._add(iter(neighbour_queries(segments, count, places or range(len(names)))), total)

    def _draw(self, episodes: Sequence[Episode]) -> Segment | None:
        segments = self._segments(episodes[self._rng.integers(len(episodes))])
        return segments[self._rng.integers(len(segments))] if segments else None

    def _add(self, drawn: Iterator[Segments], total: int) -> None:
        while len(self._chosen) < total and (pair := next(drawn, None)):
            a, b = pair if self._rng.random() < 0.5 else pair[::-1]
            name = unjudged(a, b, "").pair_id
            if a.episode is not b.episode and name not in self._mirrors:
                self._chosen[name] = a, b
                self._mirrors.add(unjudged(b, a, "").pair_id)

    def _segments(self, episode: Episode) -> list[Segment]:
        """Where an episode has the expert's values, those that a regret teacher can judge."""
        found = windows(episode, self._info, self._length, value_spacing(self._length))
        valued = set() if episode.value_steps is None else set(episode.value_steps.tolist())
        return [segment for segment in found if {segment.start, segment.stop} <= valued] or found

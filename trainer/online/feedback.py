"""What a round asks: duels of the newest policy with an earlier one, and then pairs about what it now does."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import annotators
import datagen
from annotators.annotation import SkippedError
from annotators.pairs import neighbour_queries, possible_pairs, windows
from annotators.questions import Question, stored_pairs
from annotators.segments import Segment, Segments
from annotators.settings import value_spacing
from annotators.teachers.teacher import unjudged
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, DiskFullError, write_atomically
from data_cards.format.folders import QUERIES
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset, open_local
from data_cards.store.writer import held_still
from datagen.registry import redrawing
from datagen.workers import Pool
from trainer.online.settings import OnlineSettings
from trainer.runs import curves

if TYPE_CHECKING:
    from annotators.page.answers import Publisher
    from annotators.page.live import LiveQueue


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


_Z = 1.645


@dataclass
class Round:
    """It is written before the round's episodes are stored, and again after each later stage."""

    queries: list[str]
    duels: dict[str, str]
    """For those queries that are duels, the side of the round's own policy."""
    rival: int
    steps: int
    """Those taken in the simulator."""
    test: dict[str, float | None] | None = None
    """How well the reward predicted the round's answers, before it had learned from them."""
    outcome: dict[str, float] | None = None
    """Set last. In some rounds it has the success or return of the policy that came of them."""


@dataclass
class History:
    """Rounds are counted from 1, and a policy has the number of the round in which it acts."""

    rounds: list[Round] = field(default_factory=list)
    answers: dict[str, Pair] = field(default_factory=dict)
    """By pair id."""
    earliest: int = 1
    """The first policy that may be kept in place of a later one."""

    def answers_to(self, each: Round) -> list[Pair]:
        return [self.answers[name] for name in each.queries if name in self.answers]

    def score(self, each: Round) -> tuple[int, int]:
        """How many duels a round's policy won and lost."""
        decided = [pair for pair in self.answers_to(each) if pair.pair_id in each.duels and pair.choice != "tie"]
        wins = sum(pair.choice == each.duels[pair.pair_id] for pair in decided)
        return wins, len(decided) - wins

    def standing(self) -> tuple[int, int, int]:
        """The latest policy that beat its rival, and how many duels later ones have won and lost in all."""
        best, wins, losses = 1, 0, 0
        for number, (won, lost) in enumerate(map(self.score, self.rounds), start=1):
            best, wins, losses = (
                (number, 0, 0) if won > lost or number <= self.earliest else (best, wins + won, losses + lost)
            )
        return best, wins, losses

    def preferred(self) -> tuple[int, int, int] | None:
        """As :meth:`standing`, where that policy's lead is one that a coin has only one time in 20.

        The lead is over all later policies, or else over the newest alone.
        """
        best, *pooled = self.standing()
        for wins, losses in (pooled, self.score(self.rounds[-1])) if best < len(self.rounds) else ():
            if losses - wins > _Z * math.sqrt(wins + losses):
                return best, wins, losses
        return None

    def verdict(self) -> str | None:
        if not (found := self.preferred()):
            return None
        best, wins, losses = found
        return f"The judge prefers the policy of round {best} to later ones, by {losses} to {wins}, so it is kept."

    def summary(self) -> str:
        """Of the last round, once it is over."""
        last, words = self.rounds[-1], [f"Answers so far: {len(self.answers)}."]
        if last.test and last.test["accuracy"] is not None:
            words.append(f"The reward predicted {last.test['accuracy']:.0%} of the new ones.")
        if last.duels:
            wins, losses = self.score(last)
            words.append(f"Against round {last.rival}, the policy won {wins} and lost {losses}.")
        words += [f"{name.capitalize()} is now {value:.4g}." for name, value in (last.outcome or {}).items()]
        return " ".join(filter(None, [*words, self.verdict()]))

    def metrics(self) -> dict[str, Any]:
        rounds, curve, totals = [], [], {"queries": 0, "environment_steps": 0}
        for each in self.rounds:
            totals["queries"] += len(self.answers_to(each) if each.outcome is None else each.queries)
            totals["environment_steps"] += each.steps
            wins, losses = self.score(each)
            duels = {"rival": each.rival, "wins": wins, "losses": losses} if each.duels else {}
            rounds.append(totals | (each.test or {}) | duels)
            if each.outcome:
                curve.append(totals | each.outcome)
        return totals | {"answers": len(self.answers), "rounds": rounds, "curve": curve}

    def plot(self, path: Path, title: str) -> None:
        """Success or return, and the reward's accuracy, against the queries so far."""
        found = self.metrics()
        measure = "success" if any("success" in point for point in found["curve"]) else "return"
        outcomes = [(point["queries"], point[measure]) for point in found["curve"] if measure in point]
        tests = [(each["queries"], each["accuracy"]) for each in found["rounds"] if each.get("accuracy") is not None]
        panels = {title: outcomes, f"The reward, on each round's new answers/{curves.ACCURACY}": tests}
        if outcomes or tests:
            curves.plot(path, {name: points for name, points in panels.items() if points}, "queries", measure)


_MOST_SKIPS = 10


class Judge:
    """A teacher, whose answers are stored in the label set ``name`` of the dataset in ``root``."""

    def __init__(self, root: Path, name: str, settings: OnlineSettings, pool: Pool, held: ExitStack) -> None:
        self._root, self._name, self._settings, self._pool, self._held = root, name, settings, pool, held

    def answers(self) -> dict[str, Pair]:
        """By pair id."""
        with held_still(self._root) as dataset:
            pairs = dataset.pairs("train", self._name) if self._name in dataset.label_sets else []
        return {pair.pair_id: pair for pair in pairs}

    def ask(self, history: History, newest: Episode) -> str | None:
        """Have the last round's queries answered, of which ``newest`` is an episode. It gives any cause to stop."""
        dataset, last, settings = open_local(self._root), history.rounds[-1], self._settings
        if history.answers_to(last):
            return None
        order = self._root / STATE_FOLDER / f"round-{len(history.rounds):03d}.csv"
        write_atomically(order, "\n".join(["pair_id", *last.queries]).encode())
        extend = self._name if self._name in dataset.label_sets else None
        asking = settings.teacher_settings(labels=QUERIES, order=order, extend=extend)
        own = ":" in asking.teacher_name
        try:
            annotators.annotate(
                dataset,
                self._name,
                asking,
                overwrite=True,
                keep_answers=own,
                render=redrawing(dataset),
                experts=datagen.experts_of(dataset),
                more_aspects=datagen.aspects_of(dataset),
                values=datagen.values_of(dataset, self._pool),
            )
        except SkippedError as error:
            notice(f"warning: {error}")
        except PrefkitError as error:
            # Any other teacher always answers, unless it does not suit the simulator.
            if isinstance(error, DiskFullError) or not (own or asking.model):
                raise
            return f"warning: the judge gives no more answers, so the run ends with its best policy. {error}"
        return None

    def gave_up(self, history: History) -> str | None:
        """Once a round is over, whether it is useless to ask more."""
        silent = takewhile(lambda each: not history.answers_to(each), reversed(history.rounds))
        if (count := sum(len(each.queries) for each in silent)) < _MOST_SKIPS:
            return None
        return f"warning: the judge skipped the last {count} pairs, so the run ends with its best policy."


class Person(Judge):
    """A round goes on to training while some of its pairs are still open, so the next is ready when they run out."""

    STOPPED = "You stopped the run."
    _page: "tuple[LiveQueue, Publisher] | None" = None

    def ask(self, history: History, newest: Episode) -> str | None:
        dataset, number, settings = open_local(self._root), len(history.rounds), self._settings
        ids = [name for each in history.rounds for name in each.queries]
        stored = stored_pairs(dataset, QUERIES, only=set(ids))
        queue, publisher = self._page = self._page or self._open(dataset, [stored[name] for name in ids])
        whole = Segment(newest, dataset.manifest.tasks[newest.task], 0, len(newest))
        status = f"Round {number} of {settings.rounds}. {history.verdict() or ''}".strip()
        later = settings.total - settings.asked_by(number)
        queue.add(dataset, map(stored.__getitem__, ids), later, status, Question("train", unjudged(whole, whole, "")))
        following = settings.asked_by(min(number + 1, settings.rounds)) - settings.asked_by(number)
        going_on = False
        with suppress(KeyboardInterrupt):
            going_on = queue.wait(min(following, len(history.rounds[-1].queries)) // 2)
        publisher.publish(queue.snapshot())
        return None if going_on else self.STOPPED

    def gave_up(self, history: History) -> None:
        """A person stops the run on the page."""

    def _open(self, dataset: Dataset, questions: list[Question]) -> "tuple[LiveQueue, Publisher]":
        from annotators.page.server import live_page

        page = live_page(dataset, self._name, questions, self._settings.port, redrawing(dataset))
        address, queue, publisher = self._held.enter_context(page)
        notice(f"Label at {address} in a browser. Each answer is saved. Stop there or with Ctrl-C, at any time.")
        return queue, publisher

"""The record of a run's rounds, and the watch for reward hacking, which goes by the judge's answers alone.

A *duel* compares the newest policy with an earlier one, its rival, over the same steps from the same start. The rival
is the latest policy that won its own duels, so a slow decline adds up as a sudden one would.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_cards.format.records import Pair
from trainer.runs import curves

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

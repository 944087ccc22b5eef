"""One task's steps and preferences, held as tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data_cards.base.seeding import random_stream
from data_cards.format.facts import Facts
from data_cards.format.records import Episode, Pair
from trainer.core.columns import TARGETS, Strays
from trainer.core.steps import Steps, every_row, in_blocks, joined, one_hot_actions
from trainer.policies.actions import SMALLEST_STD, ActionUnits
from trainer.policies.families import Categorical, Family, Gaussian, unsquashed

PairLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the scores of a and b and the label, the loss of each comparison."""


class Experience:
    """The steps of one task's episodes, with actions and their densities in the units that are learned."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        device: torch.device,
        *,
        unit_free: bool = False,
        units: ActionUnits | None = None,
        facts: Facts | None = None,
    ) -> None:
        episodes = [unsquashed(episode, facts) for episode in episodes] if facts else episodes
        self.steps, self.unit_free = Steps(episodes, device), unit_free
        self.choices = facts.action_sizes if facts else None
        """How many choices each part of an action has, where they are discrete. They are then held one-hot."""
        self.family: Family = Categorical(self.choices) if self.choices else Gaussian()
        self.clipped: dict[str, int] = {}
        """How many stray values each of the columns that were read had."""
        self.observations = self.steps.column("observations")
        if self.choices:
            self.actions = self.samples = self.steps.computed(partial(one_hot_actions, sizes=self.choices), "actions")
            self.units = ActionUnits.of(self.samples, unit_free=False)
            return
        samples = self.steps.column("actions", lambda e: e.actions if e.raw_actions is None else e.raw_actions)
        self.units = units or ActionUnits.of(samples, unit_free=unit_free)
        self.actions = self.learned(self.steps.column("actions"))
        self.samples = self.learned(samples)
        """The actions before clipping, where known. Likelihoods are of these, as the stored log-probs are."""

    def has(self, column: str) -> bool:
        return all(getattr(episode, column) is not None for episode in self.steps.episodes)

    def learned(self, actions: Tensor) -> Tensor:
        """Stored actions (N, A), in the units that are learned."""
        blocks = in_blocks(self.tamed(actions, "actions"))
        return joined(((block - self.units.origin) / self.units.unit for (block,) in blocks), len(actions))

    def log_probs(self) -> Tensor:
        """(N,)"""
        return self.units.learned_log_probs(self.tamed(self.steps.column("log_probs"), "log_probs"))

    def policy_stds(self) -> Tensor:
        """(A,) the behaviour policies' mean standard deviation."""
        stds = self.tamed(self.steps.column("policy_stds"), "policy_stds")
        return torch.where(self.units.stored_unit > 0, stds.double().mean(0).float() / self.units.unit, SMALLEST_STD)

    def tamed(self, values: Tensor, name: str, strays: Strays = TARGETS) -> Tensor:
        """Without stray values, which a simulator never stores."""
        if not self.unit_free:
            return values
        tamed = values.new_tensor(strays.clip(values.cpu().numpy()))
        self.clipped[name] = max(self.clipped.get(name, 0), int((tamed != values).sum()))
        return tamed

    def at(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The observations and samples of ``rows``."""
        return self.observations[rows], self.samples[rows]


class Preferences:
    """Pairs of segments of ``steps``. When ``dense``, all segments in a batch are compared by their scores.

    Where a pair's two differ in length, all are scaled to the mean length, unless they are to be ``summed``.
    """

    def __init__(self, pairs: Sequence[Pair], steps: Steps, *, dense: bool, summed: bool = False) -> None:
        self.starts, self.lengths = steps.segments(pairs)
        self.pairs, self.summed = pairs, summed
        self._scales = (
            self.lengths.float().mean() / self.lengths if any(p.length_b for p in pairs) and not summed else None
        )
        self.longest = max(max(pair.lengths) for pair in pairs)
        self.labels = torch.tensor([pair.label for pair in pairs], device=steps.device)
        self._ranks = None
        if dense and all(pair.score_a is not None and pair.score_b is not None for pair in pairs):
            scores = torch.tensor([(pair.score_a, pair.score_b) for pair in pairs], dtype=torch.float64)
            self._ranks = scores.unique(return_inverse=True)[1].to(steps.device)

    def win_rates(self) -> Tensor:
        """(N, 2) on the CPU: each side's label; or when dense, the share of segments that it beats, ties as halves."""
        if self._ranks is None:
            return torch.stack([self.labels, 1 - self.labels], 1).cpu().double()
        ranks = self._ranks.cpu()
        counts = ranks.flatten().bincount().double()
        return ((counts.cumsum(0) - counts / 2) / counts.sum())[ranks]

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of ``count`` random pairs, the rows and weights that ``every_row`` gives, and the verdicts for ``loss``."""
        chosen = torch.randint(len(self.labels), (count,), device=self.labels.device)
        verdicts = self.labels if self._ranks is None else self._ranks
        rows, inside = every_row(self.starts[chosen], self.lengths[chosen], self.longest)
        return rows, inside if self._scales is None else inside * self._scales[chosen, :, None], verdicts[chosen]

    def loss(self, verdicts: Tensor, scores: Tensor, pair_loss: PairLoss) -> Tensor:
        """The mean loss of drawn pairs, whose segments a learner has given ``scores`` (B, 2)."""
        if self._ranks is None:
            return pair_loss(scores[:, 0], scores[:, 1], verdicts).mean()
        ranks, scores = verdicts.flatten(), scores.flatten()
        a, b = torch.triu_indices(len(ranks), len(ranks), offset=1, device=ranks.device)
        return pair_loss(scores[a], scores[b], ((ranks[a] - ranks[b]).sign() + 1) / 2).mean()


def shuffle_labels(pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """The same pairs, each with the label and scores of another."""
    sources = (pairs[index] for index in random_stream(seed, "shuffle").permutation(len(pairs)))
    return [
        replace(pair, label=source.label, score_a=source.score_a, score_b=source.score_b)
        for pair, source in zip(pairs, sources, strict=True)
    ]


def shuffle_episodes(values: Tensor, steps: Steps, seed: int) -> Tensor:
    """``values`` (N,), with each episode given those of a random one, repeated or cut to its own length."""
    rows = list(steps.rows.values())
    sources = random_stream(seed, "shuffle episodes").permutation(len(rows))
    taken = [np.resize(rows[source], len(own)) for own, source in zip(rows, sources, strict=True)]
    return values[torch.from_numpy(np.concatenate(taken)).to(values.device)]

"""Episodes laid end to end, so that a segment is a range of rows and a batch of pairs is one indexing operation."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats, Pair, Query, pair_problems
from data_cards.store.scratch import concatenated

_FIX = "Run pref-gen validate to see all that is wrong with the dataset."


def held_bytes(episodes: Sequence[Episode]) -> int:
    """About what a method holds of ``episodes``: up to three copies of their observations and actions."""
    return 3 * sum(e.actions.nbytes + getattr(e.observations, "nbytes", 0) for e in episodes)


def step_array(episode: Episode, name: str, of: Callable[[Episode], Floats | None] | None = None) -> Floats:
    """An episode's array ``name``, or whatever ``of`` gives for it: checked, and without any final observation."""
    if (array := of(episode) if of else getattr(episode, name)) is None:
        raise PrefkitError(f"Episode {episode.episode_id} has no {name}. Choose a method that needs none.")
    if len(array) not in (len(episode), len(episode) + (name == "observations")):
        raise PrefkitError(f"Episode {episode.episode_id} has {len(array)} {name} for {len(episode)} actions. {_FIX}")
    if not np.isfinite(array).all():
        raise PrefkitError(f"The {name} of episode {episode.episode_id} hold NaN or infinity. {_FIX}")
    return array[: len(episode)].astype(np.float32, copy=False)


class Steps:
    """The steps of ``episodes``, one row each, on ``device``."""

    def __init__(self, episodes: Sequence[Episode], device: torch.device) -> None:
        self.episodes, self.device, self.count = episodes, device, sum(map(len, episodes))
        ends = np.cumsum([len(episode) for episode in episodes]).tolist()
        self.rows = {e.episode_id: range(end - len(e), end) for e, end in zip(episodes, ends, strict=True)}

    def column(self, name: str, of: Callable[[Episode], Floats | None] | None = None) -> Tensor:
        """:func:`step_array` of all the episodes. ``of`` is called for one at a time."""

        def arrays() -> Iterator[Floats]:
            widths = set()
            for episode in self.episodes:
                widths.add((array := step_array(episode, name, of)).shape[1:])
                if len(widths) > 1:
                    raise PrefkitError(f"These episodes' {name} differ in width. Choose tasks that agree with --tasks.")
                yield array

        return torch.from_numpy(concatenated(arrays(), self.count)).to(self.device)

    def episode_numbers(self, rows: Tensor) -> Tensor:
        """The place in ``episodes`` of the one that each of ``rows`` belongs to."""
        return torch.bucketize(rows, rows.new_tensor([each.stop for each in self.rows.values()]), right=True)

    def sequences(self, rows: Tensor, most: int) -> Iterator[Tensor]:
        """The sorted ``rows``, in batches (B, T) of about ``most`` steps. Each line holds all those of one episode."""
        counts = self.episode_numbers(rows).unique_consecutive(return_counts=True)[1]
        firsts = counts.cumsum(0) - counts
        for count in counts.unique().tolist():
            for block in firsts[counts == count].split(max(most // count, 1)):
                yield rows[block[:, None] + torch.arange(count)]

    def segments(self, pairs: Sequence[Query]) -> tuple[Tensor, Tensor]:
        """The first rows (N, 2) of segments a and b, and their lengths (N, 2)."""
        places: list[int] = []
        for pair in pairs:
            if problem := next(iter(pair_problems(pair)), None):
                raise PrefkitError(f"Pair {pair.pair_id} is damaged: {problem}. {_FIX}")
            a, b = self.rows.get(pair.episode_a, ()), self.rows.get(pair.episode_b, ())
            length_a, length_b = pair.lengths
            if (outside_a := pair.start_a + length_a > len(a)) or pair.start_b + length_b > len(b):
                episode = pair.episode_a if outside_a else pair.episode_b
                raise PrefkitError(f"Pair {pair.pair_id} points outside episode {episode}. {_FIX}")
            places += a[pair.start_a], b[pair.start_b], length_a, length_b
        starts, lengths = np.array(places, dtype=np.int64).reshape(-1, 2, 2).transpose(1, 0, 2)
        return torch.from_numpy(starts.copy()).to(self.device), torch.from_numpy(lengths.copy()).to(self.device)


def joined(blocks: Iterator[Tensor], rows: int) -> Tensor:
    """``blocks``, which have ``rows`` in all, end to end. On the host, that is within the memory budget.

    A list of a network's outputs would take a kilobyte a step: each one pins the heap that its activations were in.
    """
    if not (first := next(blocks)).is_cpu:
        return torch.cat([first, *blocks])
    return torch.from_numpy(concatenated((block.numpy() for block in itertools.chain([first], blocks)), rows))


def one_hot_actions(actions: Tensor, sizes: Sequence[int]) -> Tensor:
    """(..., sum of sizes) from discrete actions (..., P), whose P parts have so many choices."""
    parts = []
    for column, size in zip(actions.unbind(-1), sizes, strict=True):
        parts.append(column[..., None] == torch.arange(size, device=actions.device))
        if not parts[-1].any(-1).all():
            raise PrefkitError(f"A discrete action should be a whole number from 0 to {size - 1}.")
    return torch.cat(parts, -1).float()


FRAME_STRIDE = 8
"""A segment is seen through every 8th frame, since neighbouring frames are nearly alike."""
_BLOCK_PAIRS = 1024
_ALL = slice(None)
PairLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the scores of a and b and the label, the loss of each comparison."""


class Segments:
    """The two segments of each of ``pairs``, whose ``starts`` and ``lengths`` are (N, 2).

    Where a pair's two differ in length, their sums are scaled to one length, unless they are to be ``summed``. That is
    the mean of all segments, so that any two compare; or with ``by_pair``, the mean of the pair's own.
    """

    def __init__(self, pairs: Sequence[Query], steps: Steps, *, summed: bool = False, by_pair: bool = False) -> None:
        self.starts, self.lengths = steps.segments(pairs)
        self.summed, self.longest = summed, max(max(pair.lengths) for pair in pairs)
        sides = self.lengths.float()
        self.scales = torch.ones_like(sides)
        if not summed and any(pair.length_b for pair in pairs):
            self.scales = (sides.mean(1, keepdim=True) if by_pair else sides.mean()) / sides

    def rows(self, chosen: Tensor | slice = _ALL, samples: int = 0, *, framed: bool = False) -> tuple[Tensor, Tensor]:
        """The rows (B, 2, T) of the ``chosen`` pairs in order of time, and weights that make a sum over them a score.

        These are all steps, or if ``framed`` the middle one of each ``FRAME_STRIDE``, with a weight of 0 in padding.
        Of those, ``samples`` takes a random one from each of so many equal parts of a segment.
        """
        starts, span, stride = self.starts[chosen], self.lengths[chosen, :, None], FRAME_STRIDE if framed else 1
        counts, most = (span // stride).clamp(min=1), max(self.longest // stride, 1)
        if 0 < samples < most:
            jitter = torch.rand(*starts.shape, samples, device=starts.device)
            places = ((torch.arange(samples, device=starts.device) + jitter) * counts / samples).long()
            weights = (span / samples).expand(-1, -1, samples)
        else:
            places = torch.arange(most, device=starts.device)
            weights = (places < counts) * (span / counts)
        first = starts[..., None] + (span - (counts - 1) * stride) // 2
        return first + stride * places.minimum(counts - 1), weights * self.scales[chosen, :, None]

    def framed_rows(self) -> Tensor:
        """In order and on the CPU, every row whose frame a batch can hold."""
        seen = torch.zeros(int((self.starts + self.lengths).max()), dtype=torch.bool)
        for first in range(0, len(self.starts), _BLOCK_PAIRS):
            seen[self.rows(slice(first, first + _BLOCK_PAIRS), framed=True)[0].cpu()] = True
        return seen.nonzero()[:, 0]

    def sums(self, values: Tensor) -> Tensor:
        """(N, 2) on the CPU and in float64: the plain sum over each segment of ``values``, which has one for each step.

        Each is summed on its own. In a running sum, one huge value would drown all that follow it.
        """
        edges = torch.stack([self.starts, self.starts + self.lengths], -1).view(-1, 2).cpu().numpy()
        order, sums = edges[:, 0].argsort(), np.empty(len(edges))  # The gaps are summed too, and in order are short.
        sums[order] = np.add.reduceat(np.append(values.cpu().double().numpy(), 0), edges[order].ravel())[::2]
        return torch.from_numpy(sums).view(-1, 2)


class PairSampler(Segments):
    """Labelled pairs. When ``dense``, all segments in a batch are compared by their stored scores."""

    def __init__(
        self, pairs: Sequence[Pair], steps: Steps, *, dense: bool = False, summed: bool = False, by_pair: bool = False
    ) -> None:
        super().__init__(pairs, steps, summed=summed, by_pair=by_pair)
        self.pairs, self.labels = pairs, torch.tensor([pair.label for pair in pairs], device=steps.device)
        self._ranks = None
        if dense and all(pair.score_a is not None and pair.score_b is not None for pair in pairs):
            scores = torch.tensor([(pair.score_a, pair.score_b) for pair in pairs], dtype=torch.float64)
            self._ranks = scores.unique(return_inverse=True)[1].to(steps.device)

    def choose(self, count: int) -> Tensor:
        """The places of ``count`` random pairs."""
        return torch.randint(len(self.labels), (count,), device=self.labels.device)

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of ``count`` random pairs, all :meth:`rows` and their weights, and the verdicts for :meth:`loss`."""
        chosen = self.choose(count)
        return *self.rows(chosen), (self.labels if self._ranks is None else self._ranks)[chosen]

    def loss(self, verdicts: Tensor, scores: Tensor, pair_loss: PairLoss) -> Tensor:
        """The mean loss of drawn pairs, whose segments a learner has given ``scores`` (B, 2)."""
        if self._ranks is None:
            return pair_loss(scores[:, 0], scores[:, 1], verdicts).mean()
        ranks, scores = verdicts.flatten(), scores.flatten()
        a, b = torch.triu_indices(len(ranks), len(ranks), offset=1, device=ranks.device)
        return pair_loss(scores[a], scores[b], ((ranks[a] - ranks[b]).sign() + 1) / 2).mean()

    def win_rates(self) -> Tensor:
        """(N, 2) on the CPU: each side's label; or when dense, the share of segments that it beats, ties as halves."""
        if self._ranks is None:
            return torch.stack([self.labels, 1 - self.labels], 1).cpu().double()
        ranks = self._ranks.cpu()
        counts = ranks.flatten().bincount().double()
        return ((counts.cumsum(0) - counts / 2) / counts.sum())[ranks]

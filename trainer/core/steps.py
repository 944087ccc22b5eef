"""Episodes laid end to end, so that a segment is a range of rows and a batch is one indexing operation."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats, Query, pair_problems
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

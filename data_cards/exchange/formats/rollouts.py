"""``.npz`` files that hold no pairs: CPL's segments, and the rollouts of the ``imitation`` library."""

from pathlib import Path

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import Take
from data_cards.exchange.formats.arrays import ArrayArchive
from data_cards.exchange.npz import read_arrays


class Segments(ArrayArchive):
    """``obs``, ``action`` and ``reward``, with a row for each segment."""

    title = "npz"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._arrays, self.unread = read_arrays(path, ("obs", "action", "reward"), max_gb)
        shapes = {key: array.shape for key, array in self._arrays.items()}
        if len(shapes["obs"]) < 3 or len({shape[:1] for shape in shapes.values()}) > 1:
            raise PrefkitError(f"{path} should have obs (N, T, D), action (N, T, A) and reward (N, T), not {shapes}.")
        self.sentences = dict.fromkeys(range(shapes["obs"][0]))

    def take(self, number: int) -> Take:
        row = {key: array[number] for key, array in self._arrays.items()}
        return Take(self.path, row["action"], *self.observed({"observation": row["obs"]}), rewards=row.get("reward"))


class Rollouts(ArrayArchive):
    """Episodes end to end. ``indices`` are the cuts in ``acts``, and each episode has one more row of ``obs``."""

    title = "imitation"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._arrays, self.unread = read_arrays(path, ("obs", "acts", "rews", "indices", "terminal"), max_gb)
        self._starts = np.r_[0, self._arrays["indices"].astype(int), len(self._arrays["acts"])]
        steps, episodes = self._starts[-1], len(self._starts) - 1
        for key, count in {"obs": steps + episodes, "rews": steps, "terminal": episodes}.items():
            if key in self._arrays and (found := len(self._arrays[key])) != count:
                raise PrefkitError(
                    f"{path} has {found} {key} for {steps} acts in {episodes} episodes, and not {count}."
                )
        self.sentences = dict.fromkeys(range(episodes))

    def take(self, number: int) -> Take:
        arrays, (start, stop) = self._arrays, self._starts[number : number + 2]
        return Take(
            self.path,
            arrays["acts"][start:stop],
            *self.observed({"observation": arrays["obs"][start + number : stop + number + 1]}),
            rewards=arrays["rews"][start:stop] if "rews" in arrays else None,
            # An episode that ran into its time limit is marked terminal too, so only the opposite says anything.
            terminated=False if "terminal" in arrays and not arrays["terminal"][number] else None,
        )

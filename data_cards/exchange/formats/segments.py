"""An ``.npz`` with no pairs, as CPL released: ``obs``, ``action`` and ``reward``, with a row for each segment."""

from pathlib import Path

from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import Archive, Take
from data_cards.exchange.npz import read_arrays

KEYS = ("obs", "action", "reward")


class Segments(Archive):
    title = "npz"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._arrays, self.unread = read_arrays(path, KEYS, max_gb)
        for key in (key for key, array in self._arrays.items() if array.dtype.kind not in "biuf"):
            raise PrefkitError(f"{path}: {key} should hold numbers, not {self._arrays[key].dtype}.")
        shapes = {key: array.shape for key, array in self._arrays.items()}
        if len(shapes["obs"]) != 3 or len({shape[:1] for shape in shapes.values()}) > 1:
            raise PrefkitError(f"{path} should have obs (N, T, D), action (N, T, A) and reward (N, T), not {shapes}.")
        self.sentences = dict.fromkeys(range(shapes["obs"][0]))

    def take(self, number: int) -> Take:
        row = {key: array[number] for key, array in self._arrays.items()}
        return Take(self.path, row["action"], {"observation": row["obs"]}, rewards=row.get("reward"))

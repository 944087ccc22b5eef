"""``.npz`` files, never trusted: IPL's and Preference Transformer's pairs, CPL's segments, imitation's rollouts."""

import math
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import refuse_lfs_pointer
from data_cards.exchange.formats.archive import Array, ArrayArchive, Take, check_size, reading
from data_cards.exchange.settings import ImportSettings
from data_cards.exchange.source import warn_of_lost_columns
from data_cards.format.records import Floats

_REQUIRED = ("obs_1", "obs_2", "action_1", "action_2", "label")
_REWARDS = ("reward_1", "reward_2")
_Shape = tuple[int, ...]


class _NpzFile:
    """Those of ``keys`` that a file has. Their types and shapes are read from its headers, with nothing unpacked."""

    def __init__(self, path: Path, keys: Collection[str]) -> None:
        self.path, self.names = path, array_names(path)
        with zipfile.ZipFile(path) as archive:
            self.shapes = {key: self._shape(archive, key) for key in self.names if key in keys}

    def arrays(self, max_gb: float, more: int = 0) -> Iterator[tuple[str, Array]]:
        """One at a time, unless they would take too much memory as float32, together with ``more`` bytes."""
        with zipfile.ZipFile(self.path) as archive:
            sizes = (max(4 * math.prod(s), archive.getinfo(f"{key}.npy").file_size) for key, s in self.shapes.items())
            check_size(str(self.path), sum(sizes) + more, max_gb)
            for key in self.shapes:
                with archive.open(f"{key}.npy") as file:
                    yield key, npy.read_array(file, allow_pickle=False)

    def _shape(self, archive: zipfile.ZipFile, key: str) -> _Shape:
        with archive.open(member := archive.getinfo(f"{key}.npy")) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.kind not in "biuf":
            held = "pickled objects, which can run code when loaded" if dtype.hasobject else dtype
            raise PrefkitError(f"{self.path}: {key} holds {held}. Save it as an array of real numbers.")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{key} claims the shape {shape}, and holds only {member.file_size} bytes")
        return tuple(shape)


def array_names(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_pair_file(path: Path, settings: ImportSettings) -> dict[str, Floats]:
    """The arrays of N pairs, by their names. ``label`` is (N,), the probability that the **second** segment won."""
    refuse_lfs_pointer(path)
    with reading(f"{path} as an .npz file"):
        file = _NpzFile(path, _REQUIRED + _REWARDS if {*_REWARDS} <= {*array_names(path)} else _REQUIRED)
        _check_shapes(path, file.shapes, file.names)
        records = file.shapes["label"][0] * limits.PAIR_BYTES  # Each pair becomes records whatever its size.
        arrays = {key: _numbers(path, key, array) for key, array in file.arrays(settings.max_gb, records)}
    if unused := sorted(set(file.names) - set(arrays)):
        notice(f"These arrays of {path.name} are not imported: {', '.join(map(repr, unused))}.")
    return arrays | {"label": _labels(path, arrays["label"], settings)}


def _check_shapes(path: Path, shapes: dict[str, _Shape], names: list[str]) -> None:
    """``names`` are all the arrays that the file has."""
    if missing := [key for key in _REQUIRED if key not in shapes]:
        found = ", ".join(map(repr, names[:12])) or "no arrays"
        raise PrefkitError(
            f"{path} lacks {', '.join(missing)}. It has {found}; a pair file has {', '.join(_REQUIRED)}."
        )
    for key in ("obs_1", "action_1"):
        if len(shapes[key]) != 3 or min(shapes[key]) < 1:
            raise PrefkitError(
                f"{path}: {key} has shape {shapes[key]}. It should be (pairs, steps, width), none of them 0."
            )
    pairs, steps, width = shapes["obs_1"]
    if (columns := width + shapes["action_1"][2]) > limits.COLUMNS:
        raise PrefkitError(f"{path} has {columns:,} columns, past the limit of {limits.COLUMNS:,}. Leave some out.")
    allowed: dict[str, list[_Shape]] = {
        "obs_2": [shapes["obs_1"]],
        "action_1": [(pairs, steps, shapes["action_1"][2])],
        "action_2": [shapes["action_1"]],
        "label": [(pairs,), (pairs, 1), (pairs, 2)],
    }
    if "reward_1" in shapes:
        allowed |= {key: [(pairs, steps), (pairs, steps, 1)] for key in _REWARDS}
    for key, options in allowed.items():
        if shapes[key] not in options:
            raise PrefkitError(
                f"{path}: {key} has shape {shapes[key]}, which does not match the other arrays. "
                f"With obs_1 of {shapes['obs_1']}, it should be {options[0]}."
            )


def _numbers(path: Path, key: str, stored: Array) -> Floats:
    with np.errstate(over="ignore"):
        array: Floats = stored.astype(np.float64 if key == "label" else np.float32, copy=False)
    if not (finite := np.isfinite(array)).all():
        index = tuple(int(i) for i in np.unravel_index(finite.argmin(), array.shape))
        raise PrefkitError(
            f"{path}: {key}{list(index)} is {stored[index]}, not a finite float32. Fix or remove pair {index[0]}."
        )
    if key != "label":
        warn_of_lost_columns(key, stored)
    return array.reshape(array.shape[:2]) if key in _REWARDS else array


def _labels(path: Path, labels: Floats, settings: ImportSettings) -> Floats:
    if labels.shape[1:] == (2,):  # Preference Transformer's own form: one probability for each side.
        if (wrong := np.flatnonzero(~np.isclose(labels.sum(axis=1), 1))).size:
            raise PrefkitError(f"{path}: label[{wrong[0]}] is {labels[wrong[0]].tolist()}. It should sum to 1.")
        labels = labels[:, 1]
    labels = labels.ravel()
    if (codes := settings.label_codes) is not None:
        matches = np.isclose(labels[:, None], codes, rtol=1e-7, atol=0)
        if (wrong := np.flatnonzero(~matches.any(axis=1))).size:
            raise PrefkitError(f"{path}: label[{wrong[0]}] is {labels[wrong[0]]:g}, which --label-codes does not list.")
        meanings: Floats = np.linspace(0, 1, len(codes))[matches.argmax(axis=1)]
        return meanings
    meant = np.where(labels == settings.tie_label, 0.5, labels)
    if (wrong := np.flatnonzero((meant < 0) | (meant > 1))).size:
        raise PrefkitError(
            f"{path}: label[{wrong[0]}] is {labels[wrong[0]]:g}, outside 0-1. Use 0 where the first segment won, "
            f"1 where the second did and 0.5 for a tie.{_codes_advice(np.unique(labels).tolist())}"
        )
    return meant


def _codes_advice(values: list[float]) -> str:
    """Only the file's maker knows what its codes mean, so each flag is offered with the meaning that it gives them."""
    if len(values) not in (2, 3):
        return ""
    codes = [f"{value:.9g}" for value in values]
    meanings = ["the first won", "a tie", "the second won"] if len(codes) == 3 else ["the first won", "the second won"]
    meant = ", ".join(f"{code} means {meaning}" for code, meaning in zip(codes, meanings, strict=True))
    advice = f" If here {meant}, add --label-codes {','.join(codes)} (reorder them for other meanings)."
    if len(values) == 3 and {0, 1} < set(values):
        (other,) = set(codes) - {"0", "-0", "1"}
        advice += f" If 0 and 1 are as usual and {other} marks a tie, add --tie-label {other} instead."
    return advice


class Segments(ArrayArchive):
    """``obs``, ``action`` and ``reward``, with a row for each segment."""

    title = "npz"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._arrays = dict(_NpzFile(path, ("obs", "action", "reward")).arrays(max_gb))
        self.pass_over(array_names(path), *self._arrays)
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
        self._arrays = dict(_NpzFile(path, ("obs", "acts", "rews", "indices", "terminal")).arrays(max_gb))
        self.pass_over(array_names(path), *self._arrays)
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

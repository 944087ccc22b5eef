"""``.npz`` files, never trusted: IPL's and Preference Transformer's pairs, CPL's segments, imitation's rollouts."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.documents import refuse_lfs_pointer
from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import ArrayArchive, Take
from data_cards.exchange.settings import ImportSettings
from data_cards.exchange.source import warn_of_lost_columns
from data_cards.format.records import Floats

_REQUIRED = ("obs_1", "obs_2", "action_1", "action_2", "label")
_REWARDS = ("reward_1", "reward_2")
_KEYS = (*_REQUIRED, *_REWARDS)
_Shape = tuple[int, ...]


@dataclass(frozen=True)
class PairFile:
    """N pairs of segments of T steps. Each tuple holds the first side, then the second."""

    observations: tuple[Floats, Floats]
    actions: tuple[Floats, Floats]
    rewards: tuple[Floats, Floats] | None
    second_wins: Floats
    """(N,) the probability that the **second** segment is preferred."""


def read_pair_file(path: Path, settings: ImportSettings) -> PairFile:
    """Read a pair file. Sizes, types and shapes are checked from its headers, before anything is unpacked."""
    refuse_lfs_pointer(path)
    try:
        shapes, names = _headers(path, _KEYS)
        keys = _check_shapes(path, shapes, names)
        records = shapes["label"][0] * limits.PAIR_BYTES  # Each pair becomes records whatever its size.
        arrays = {key: _numbers(path, key, array) for key, array in _unpacked(path, keys, settings.max_gb, records)}
    except MemoryError:
        raise PrefkitError(f"{path} does not fit in this machine's memory. Import a part of it.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TokenError, ValueError) as error:
        raise PrefkitError(
            f"{path} is damaged, or is not an .npz file ({error}). Fetch it again, or save it with numpy.savez."
        ) from None
    if unused := sorted(set(names) - set(keys)):
        notice(f"These arrays of {path.name} are not imported: {', '.join(map(repr, unused))}.")
    return PairFile(
        observations=(arrays["obs_1"], arrays["obs_2"]),
        actions=(arrays["action_1"], arrays["action_2"]),
        rewards=(arrays["reward_1"], arrays["reward_2"]) if "reward_1" in arrays else None,
        second_wins=_labels(path, arrays["label"], settings),
    )


def _headers(path: Path, keys: Collection[str]) -> tuple[dict[str, _Shape], list[str]]:
    """The shapes of those of ``keys`` that the file has, and the names of all its arrays."""
    with zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}
        return {key: _shape(path, archive, key, m) for key, m in members.items() if key in keys}, list(members)


def _unpacked(path: Path, keys: Collection[str], max_gb: float, more: int = 0) -> Iterator[tuple[str, NDArray[Any]]]:
    """Those of ``keys`` that the file has, unless they would take too much memory as float32, with ``more`` bytes."""
    shapes, _ = _headers(path, keys)
    with zipfile.ZipFile(path) as archive:
        size = more + sum(max(4 * math.prod(s), archive.getinfo(f"{key}.npy").file_size) for key, s in shapes.items())
        if size > max_gb * 1e9:
            raise PrefkitError(
                f"{path} would unpack to {size / 1e9:.3g} GB, past the limit of {max_gb:g} GB. "
                f"If you have the memory, add {limits.raised_limit(size)}."
            )
        for key in shapes:
            with archive.open(f"{key}.npy") as file:
                yield key, npy.read_array(file, allow_pickle=False)


def _shape(path: Path, archive: zipfile.ZipFile, key: str, member: zipfile.ZipInfo) -> _Shape:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise PrefkitError(
            f"{path}: {key!r} holds pickled objects, which can run code when loaded. Save it as an array of numbers."
        )
    if dtype.kind not in "biuf":
        raise PrefkitError(f"{path}: {key} holds {dtype}. Save it as an array of real numbers.")
    if math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(f"{key!r} claims the shape {shape}, and holds only {member.file_size} bytes")
    return tuple(shape)


def _check_shapes(path: Path, shapes: dict[str, _Shape], names: list[str]) -> tuple[str, ...]:
    """The keys to read, once their shapes are known to fit together. ``names`` are all that the file has."""
    if missing := [key for key in _REQUIRED if key not in shapes]:
        if "obs" in names and ("action" in names or "acts" in names):
            raise PrefkitError(f"{path} has episodes or segments, and no pairs. Use import_source.")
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
    if all(key in shapes for key in _REWARDS):
        allowed |= {key: [(pairs, steps), (pairs, steps, 1)] for key in _REWARDS}
    for key, options in allowed.items():
        if shapes[key] not in options:
            raise PrefkitError(
                f"{path}: {key} has shape {shapes[key]}, which does not match the other arrays. "
                f"With obs_1 of {shapes['obs_1']}, it should be {options[0]}."
            )
    return ("obs_1", *allowed)


def _numbers(path: Path, key: str, stored: NDArray[Any]) -> Floats:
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
    meanings = ["the first won", *["a tie"] * (len(codes) == 3), "the second won"]
    reading = ", ".join(f"{code} means {meaning}" for code, meaning in zip(codes, meanings, strict=True))
    advice = f" If here {reading}, add --label-codes {','.join(codes)} (reorder them for other meanings)."
    if len(values) == 3 and {0, 1} < set(values):
        (other,) = set(codes) - {"0", "-0", "1"}
        advice += f" If 0 and 1 are as usual and {other} marks a tie, add --tie-label {other} instead."
    return advice


class Segments(ArrayArchive):
    """``obs``, ``action`` and ``reward``, with a row for each segment."""

    title = "npz"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._arrays = dict(_unpacked(path, ("obs", "action", "reward"), max_gb))
        self.pass_over(_headers(path, ())[1], *self._arrays)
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
        self._arrays = dict(_unpacked(path, ("obs", "acts", "rews", "indices", "terminal"), max_gb))
        self.pass_over(_headers(path, ())[1], *self._arrays)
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

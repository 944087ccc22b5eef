"""``pref-gen export``: pairs as a CSV table, or with their segments as an ``.npz`` pair file."""

import codecs
import csv
import itertools
import os
import shlex
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, refuse_existing, staged
from data_cards.base.text import escape_cell
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.records import Floats, Pair
from data_cards.store.reader import Dataset, as_dataset, pasteable, require_overall
from data_cards.store.scratch import held_episodes
from data_cards.store.validation import check_pairs
from data_cards.store.writer import note_sheet

_CSV_COLUMNS = (
    *("pair_id", "choice", "reason", "reason_key", "label", "split", "task", "instruction"),
    *("episode_a", "start_a", "episode_b", "start_b", "length", "score_a", "score_b", "annotator"),
)


def export_pairs(
    source: Dataset | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: str = DEFAULT_LABELS,
    split: str | None = None,
    tasks: Collection[str] | None = None,
    overwrite: bool = False,
) -> int:
    """Write a label set to ``out``, in the form that its suffix names, and return the number of pairs.

    A ``.csv`` has a row for each pair, of every split unless one is named. An ``.npz`` has the segments of one task
    and one split, by default ``train``, and its label 1 means that the *second* segment won.
    """
    path = Path(out).expanduser()
    if (suffix := path.suffix.lower()) not in (".csv", ".npz"):
        raise PrefkitError(f"Cannot tell which form to write from {path}. End --out in .csv or .npz.")
    if not overwrite:
        refuse_existing(path)
    check_writable(path.parent)
    dataset = as_dataset(source)
    if suffix == ".npz":
        require_overall(dataset, labels, "Export a .csv instead.")
    splits = [split] if split else dataset.splits if suffix == ".csv" else ["train"]
    pairs = {name: dataset.pairs(name, labels, tasks=tasks) for name in splits}
    if not (count := sum(map(len, pairs.values()))):
        raise PrefkitError(
            f"The label set {labels!r} has no such pairs in {', '.join(splits)}. "
            f"{pasteable('inspect', dataset)} shows its splits and tasks."
        )
    write = partial(_write_csv, pairs) if suffix == ".csv" else _npz_writer(dataset, splits[0], pairs[splits[0]])
    with staged(path, write):
        if not overwrite:
            refuse_existing(path)  # Another export may have come first.
        if suffix == ".csv":  # It can be edited, and come back as labels.
            note_sheet(dataset.root)
    shards = dataset.manifest.shards(label_config(dataset.label_set(labels)))
    if count < (total := sum(dataset.manifest.files[shard].rows or 0 for shard in shards)):
        chosen = ", ".join(splits) + (f" of {', '.join(tasks)}" if tasks else "")
        notice(f"{path.name} has {count} of the {total} pairs of {labels}: those in {chosen}.")
    return count


def _write_csv(pairs: Mapping[str, Sequence[Pair]], file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file))  # Without the byte-order mark, Excel does not read UTF-8.
    rows = list(itertools.chain(*pairs.values()))
    used = (name for name in ("length_b", "votes", "aspect") if any(getattr(row, name) for row in rows))
    columns = [*_CSV_COLUMNS, *used]
    writer.writerow([*columns, "exported_label"])  # By that, an edit to choice is told from one to label.
    for split, group in pairs.items():
        for pair in group:
            special = {"split": split, "length_b": pair.lengths[1], "votes": list(pair.votes) if pair.votes else None}
            cells = (special[name] if name in special else getattr(pair, name) for name in (*columns, "label"))
            writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def _npz_writer(dataset: Dataset, split: str, pairs: Sequence[Pair]) -> Callable[[BinaryIO], None]:
    if len(tasks := list(dict.fromkeys(pair.task for pair in pairs))) > 1:
        raise PrefkitError(
            f"An .npz file holds one task, and {split} has {', '.join(tasks)}. "
            f"Choose one with --tasks {shlex.quote(tasks[0])}."
        )
    if len(lengths := {length for pair in pairs for length in pair.lengths}) > 1:
        raise PrefkitError(
            f"An .npz file holds segments of one length, and these have {min(lengths)} to {max(lengths)} steps. "
            "Export a .csv instead."
        )
    held = held_episodes(dataset.iter_episodes(split, tasks=tasks, arrays=["observations", "rewards"]))
    episodes = {episode.episode_id: episode for episode in held}
    check_pairs(dataset, pairs, {name: (episode.task, len(episode)) for name, episode in episodes.items()})
    columns = {"obs": "observations", "action": "actions"}
    if all(episode.rewards is not None for episode in episodes.values()):
        columns["reward"] = "rewards"
    (length,) = lengths
    sides = {1: [(p.episode_a, p.start_a) for p in pairs], 2: [(p.episode_b, p.start_b) for p in pairs]}
    label = np.array([1 - pair.label for pair in pairs])
    narrow = label.astype(np.float32)  # Rounding would turn a probability just off 0.5 into a tie.

    def write(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for (key, column), (side, spans) in itertools.product(columns.items(), sides.items()):
                segments = [getattr(episodes[name], column)[start : start + length] for name, start in spans]
                _write_stacked(archive, f"{key}_{side}", segments)
            with archive.open("label.npy", "w", force_zip64=True) as member:
                np.save(member, narrow if (narrow == label).all() else label)

    return write


def _write_stacked(archive: zipfile.ZipFile, key: str, segments: Sequence[Floats]) -> None:
    """What ``np.savez`` would write of ``np.stack(segments)``, one segment at a time."""
    if len({segment.shape for segment in segments}) > 1:
        raise PrefkitError(f"The segments of {key} differ in shape. Run pref-gen validate to see what is wrong.")
    header = npy.header_data_from_array_1_0(segments[0]) | {"shape": (len(segments), *segments[0].shape)}
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        member.writelines(segment.tobytes() for segment in segments)

"""``pref-gen export --unlabelled``: a sheet to fill in, with a clip for each row."""

import csv
import io
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from annotators.questions import Question, refuse_aspects, stored_pairs, with_segments
from annotators.segments import Frames, Renderer, StoredVideos, as_shown, close_renderer
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.settings import known_tasks
from data_cards.base.text import escape_cell
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import SOURCE_INDEX
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.video import USUAL_FPS, encode_frames
from data_cards.store.writer import note_sheet

SHEET = "sheet.csv"
SHOWN_COLUMNS = ("instruction", "clip", "segment_a", "segment_b")
"""They are for whoever fills the sheet in, and are not read back."""
_LEAST_HEIGHT, _BANNER, _GAP = 192, 28, 8


def export_sheet(
    source: Dataset | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: str = DEFAULT_LABELS,
    split: str | None = None,
    tasks: Collection[str] | None = None,
    without: str | None = None,
    clips: bool = False,
    render: Renderer | None = None,
    overwrite: bool = False,
) -> int:
    """Write ``sheet.csv`` in the folder ``out``, with no judgment in it, and return the number of its rows.

    With ``clips``, each row names an MP4 beside it that has segment a on the left and b on the right. ``render`` draws
    them in place of the dataset's videos. ``without`` names a label set whose pairs are left out.
    """
    dataset, folder = as_dataset(source), Path(out).expanduser()
    if folder.suffix.lower() in (".csv", ".npz"):
        raise PrefkitError(f"With --unlabelled, --out names a folder, such as {folder.with_suffix('')}.")
    if not overwrite:
        refuse_existing(folder / SHEET)
    if split not in (None, *dataset.splits):
        raise unknown_name("split", str(split), dataset.splits)
    refuse_aspects(dataset, labels)
    wanted = known_tasks(tasks or dataset.tasks(), dataset.tasks())
    rows = [q for q in stored_pairs(dataset, labels).values() if split in (None, q.split) and q.pair.task in wanted]
    done = stored_pairs(dataset, dataset.label_set(without)) if without else {}
    if not (rows := [row for row in rows if row.pair.pair_id not in done]):
        raise PrefkitError(f"{dataset.root} has no such pairs. Check --labels, --without, --split and --tasks.")
    if clips and render is None and not dataset.manifest.shards("videos"):
        raise PrefkitError(f"{dataset.root} has no videos, and no simulator to draw clips with. Leave out --clips.")
    check_writable(folder)
    names = {row.pair.pair_id: f"{number:05d}-{row.pair.pair_id}.mp4" for number, row in enumerate(rows, 1) if clips}
    if clips:
        _write_clips(dataset, rows, render, {pair_id: folder / name for pair_id, name in names.items()})
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(["pair_id", "choice", "reason", *SHOWN_COLUMNS])
    episodes = (e for split in {row.split for row in rows} for e in dataset.iter_episodes(split, arrays=()))
    numbers = {episode.episode_id: episode.attributes.get(SOURCE_INDEX, episode.episode_id) for episode in episodes}
    for pair in (row.pair for row in rows):
        places = (f"episode {numbers[name]}, steps {start} to {start + steps}" for name, start, steps in pair.spans)
        writer.writerow([pair.pair_id, "", "", escape_cell(pair.instruction), names.get(pair.pair_id), *places])
    note_sheet(dataset.root)
    write_keeping(folder / SHEET, text.getvalue().encode("utf-8-sig"), overwrite)
    return len(rows)


def write_keeping(path: Path, content: bytes, overwrite: bool) -> None:
    """An older sheet may have been filled in, so it is moved aside."""
    if overwrite and path.exists() and path.read_bytes() != content:
        aside = next(other for n in count(1) if not (other := path.with_suffix(f".kept-{n}.csv")).exists())
        write_atomically(aside, path.read_bytes())
        notice(f"The old sheet is now {aside}.")
    write_atomically(path, content, overwrite=overwrite)


def _write_clips(dataset: Dataset, rows: Sequence[Question], render: Renderer | None, paths: dict[str, Path]) -> None:
    fps = USUAL_FPS if render else dataset.manifest.facts.fps or USUAL_FPS
    draw = render or StoredVideos(dataset, {row.split for row in rows})
    try:
        with progress("Drawing clips", len(rows)) as advance:
            for _, _, questions, queries in with_segments(dataset, rows):
                for row, segments in zip(questions, queries, strict=True):
                    a, b = (draw(as_shown(segment, dataset.manifest.facts)) for segment in segments)
                    write_atomically(paths[row.pair.pair_id], encode_frames(_side_by_side(a, b), fps=fps))
                    advance(1)
    finally:
        close_renderer(draw)


def _side_by_side(a: Frames, b: Frames) -> Iterator[Frames]:
    """Under the letters A and B. The shorter one holds its last frame, and says that it has ended."""
    scale = -(-_LEAST_HEIGHT // a.shape[1])
    height, width = (scale * max(a.shape[axis], b.shape[axis]) for axis in (1, 2))
    for step in range(max(len(a), len(b))):
        picture = Image.new("RGB", (2 * width + _GAP, _BANNER + height))
        for left, letter, frames in ((0, "A", a), (width + _GAP, "B", b)):
            frame = frames[min(step, len(frames) - 1)].repeat(scale, axis=0).repeat(scale, axis=1)
            picture.paste(Image.fromarray(frame), (left, _BANNER))
            title = letter if step < len(frames) else f"{letter} (ended)"
            ImageDraw.Draw(picture).text((left + 6, 2), title, fill="white", font_size=20)
        yield np.asarray(picture)

"""``pref-gen export --unlabelled``: a sheet to fill in, with a clip for each row."""

import csv
import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, count, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from annotators.label_sets import Source
from annotators.questions import Question, chosen, refuse_aspects, stored_pairs, with_segments
from annotators.segments import Frames, Renderer, StoredVideos, as_shown, close_renderer, drawn, enlarged
from annotators.sheets import SHOWN_COLUMNS
from data_cards import PrefkitError
from data_cards.base.console import notice, progress
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.text import escape_cell
from data_cards.base.threads import in_threads
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.store.catalog import catalog
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.video import USUAL_FPS, encode_frames
from data_cards.store.writer import note_sheet

_LEAST_HEIGHT, _BANNER, _GAP = 192, 28, 8


def export_sheet(
    source: Source,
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
        refuse_existing(folder / "sheet.csv")
    refuse_aspects(dataset, labels)
    fits, done = chosen(dataset, split, tasks), stored_pairs(dataset, dataset.label_set(without)) if without else {}
    rows = [
        row for key, row in stored_pairs(dataset, labels).items() if fits(row.split, row.pair.task) if key not in done
    ]
    if not rows:
        raise PrefkitError(f"{dataset.root} has no such pairs. Check --labels, --without, --split and --tasks.")
    if clips and render is None and not dataset.manifest.shards("videos"):
        raise PrefkitError(f"{dataset.root} has no videos, and no simulator to draw clips with. Leave out --clips.")
    check_writable(folder)
    names = {row: f"{number:05d}-{row.pair.pair_id}.mp4" for number, row in enumerate(rows, 1) if clips}
    if clips:
        _write_clips(dataset, render, folder, names)
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(["pair_id", "choice", "reason", *SHOWN_COLUMNS])
    numbers = {name: name if entry.number is None else entry.number for name, entry in catalog(dataset).items()}
    for row in rows:
        places = (f"episode {numbers[name]}, steps {start} to {start + n}" for name, start, n in row.pair.spans)
        writer.writerow([row.pair.pair_id, "", "", escape_cell(row.pair.instruction), names.get(row), *places])
    note_sheet(dataset.root)
    write_keeping(folder / "sheet.csv", text.getvalue().encode("utf-8-sig"), overwrite)
    return len(rows)


def write_keeping(path: Path, content: bytes, overwrite: bool) -> None:
    """An older sheet may have been filled in, so it is moved aside."""
    if overwrite and path.exists() and path.read_bytes() != content:
        aside = next(other for n in count(1) if not (other := path.with_suffix(f".kept-{n}.csv")).exists())
        write_atomically(aside, path.read_bytes())
        notice(f"The old sheet is now {aside}.")
    write_atomically(path, content, overwrite=overwrite)


def _write_clips(dataset: Dataset, render: Renderer | None, folder: Path, names: Mapping[Question, str]) -> None:
    """A renderer draws on this thread. Stored videos are decoded, and every clip is encoded, on all cores."""
    facts = dataset.manifest.facts
    draw, fps = (
        (partial(drawn, render), USUAL_FPS) if render else (StoredVideos(dataset).stream, facts.fps or USUAL_FPS)
    )

    def write(clip: tuple[str, list[Iterable[Frames]]]) -> None:
        write_atomically(folder / clip[0], encode_frames(_side_by_side(*clip[1]), fps=fps))

    clips = (
        (names[row], list[Iterable[Frames]](draw(as_shown(each, facts)) for each in segments))
        for _, _, questions, queries in with_segments(dataset, names)
        for row, segments in zip(questions, queries, strict=True)
    )
    try:
        with progress("Drawing clips", len(names)) as advance:
            for _ in in_threads(write, clips):
                advance(1)
    finally:
        close_renderer(render)


def _side_by_side(a: Iterable[Frames], b: Iterable[Frames]) -> Iterator[Frames]:
    """Under the letters A and B. The shorter one holds its last frame, and says that it has ended."""
    first = next(steps := zip_longest(a, b))
    scale = -(-_LEAST_HEIGHT // len(first[0]))
    height, width, _ = scale * np.maximum(first[0].shape, first[1].shape)
    picture = np.zeros((_BANNER + height, 2 * width + _GAP, 3), np.uint8)
    for frames in chain([first], steps):
        for left, letter, frame in zip((0, width + _GAP), "AB", frames, strict=True):
            picture[:_BANNER, left : left + width] = _banner(f"{letter} (ended)" if frame is None else letter, width)
            if frame is not None:
                rows, columns, _ = (frame := enlarged(frame, scale)).shape
                picture[_BANNER : _BANNER + rows, left : left + columns] = frame
        yield picture.copy()


@lru_cache
def _banner(title: str, width: int) -> Frames:
    ImageDraw.Draw(picture := Image.new("RGB", (width, _BANNER))).text((6, 2), title, fill="white", font_size=20)
    return np.asarray(picture)

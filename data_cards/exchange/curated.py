"""The way back to a source: telling that it is the one imported, and writing a copy that its own trainer filters."""

import json
import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import locked, partial_name, refuse_lfs_pointer, writing
from data_cards.exchange.conversion import as_episode
from data_cards.exchange.formats.archive import Archive, Take, reading
from data_cards.exchange.formats.lerobot import LeRobot
from data_cards.format.records import SOURCE_INDEX, Floats
from data_cards.store.reader import Dataset
from data_cards.store.video import iter_frames

NAME, SIGNAL = "prefkit", "advantage"
"""Of the score file and the mask, and of the score file's column."""
LIST = f"{NAME}.json"
KAPPA = 0.01
"""LeRobot gives a frame its full weight if the signal rises by more than this over the next chunk of actions."""
_SAME_PICTURE = 4
"""The grey levels by which compression may change a 16 px copy of a frame, at the most."""


def match_episodes(archive: Archive, dataset: Dataset, source: str) -> dict[int, str]:
    """The id under which ``dataset`` stores each episode of ``archive``, by content. Any other source is refused."""
    stored: dict[str, dict[str, int | None]] = defaultdict(dict)
    filmed: dict[str, Floats] = {}
    for split in dataset.splits:
        still = set()
        for episode in dataset.iter_episodes(split, arrays=["observations"]):
            stored[replace(episode, task="").steps_id()][episode.episode_id] = episode.attributes.get(SOURCE_INDEX)
            if episode.told_by_frames(split):
                still.add(episode.episode_id)
        for name, video in dataset.iter_videos(split) if still else ():
            filmed |= {name: _thumbnail(next(iter_frames(video)))} if name in still else {}
    found = {}
    for number in archive.sentences:
        with reading(f"episode {number} of {archive.path}"):
            equal = stored.get(as_episode(take := archive.take(number), "", number).steps_id(), {})
            # An episode that was stored once for several equal ones has the number of only one of them.
            names = [name for name in equal if equal[name] == number] + list(equal)
            if match := next((name for name in names if name not in filmed or _shows(take, filmed[name])), None):
                found[number] = match
    numbered = {name: number for equal in stored.values() for name, number in equal.items() if number is not None}
    moved = sorted(number for name, number in numbered.items() if found.get(number) != name)
    refusal = f"{source} is not the source that {dataset.root} was imported from"
    if not found or (moved and not dataset.manifest.appended):
        cause = f"its episode {moved[0]} is missing or differs" if found else "they share no episode"
        old = not found and dataset.manifest.versions.get("prefkit") == "0.1.0"
        again = " If this is that one, prefkit 0.1.0 misread it: import it again, and train on that." if old else ""
        raise PrefkitError(f"{refusal}: {cause}. Name that one with --source.{again}")
    if new := [number for number in archive.sentences if number not in found]:
        command = shlex.join(["pref-gen", "import", source, "--out", str(dataset.root), "--append"])
        raise PrefkitError(
            f"{refusal}: {len(new)} of its episodes were not imported, such as episode {new[0]}. "
            f"If it has grown, first add them, with the flags of the first import: {command}"
        )
    return found


def _thumbnail(frame: NDArray[np.uint8]) -> Floats:
    return np.asarray(Image.fromarray(frame).convert("L").resize((16, 16), Image.Resampling.BOX), float)


def _shows(take: Take, stored: Floats) -> bool:
    """Whether a camera's first frame is the ``stored`` one, which may have been turned upright."""
    firsts = (_thumbnail(next(iter(clip.frames()))) for clip in take.cameras.values())
    return any(np.abs(each - stored).max() <= _SAME_PICTURE for first in firsts for each in (first, first[::-1]))


def check_unused(out: Path) -> None:
    if out.is_file() or any(out.glob("*")):
        raise PrefkitError(f"{out} exists, and is never replaced. Choose a new or empty folder for --out.")


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes ``out`` once the block has ended without an error."""
    partial = partial_name(out := out.resolve())
    with locked(partial), writing(out):
        try:
            shutil.rmtree(folder := partial / "folder", ignore_errors=True)  # What a killed command left.
            folder.mkdir()
            yield folder
            check_unused(out)
            folder.rename(out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def is_trainable(archive: LeRobot, out: Path) -> bool:
    """Whether LeRobot could train on a copy. An ``out`` whose neighbours its converter would delete is refused."""
    for other in _converter_folders(out) if archive.version == "2.1" else ():
        if other.exists():
            raise PrefkitError(f"{other} exists, and LeRobot's converter would replace it. Choose another --out.")
    if archive.version == "2.0":
        notice("warning: LeRobot no longer reads or converts v2.0, so only the list is written.")
        return False
    for file in sorted({clip.file for number in archive.sentences for clip in archive.take(number).cameras.values()}):
        refuse_lfs_pointer(file)
        if not file.is_file():
            notice(f"warning: {file} is missing, and LeRobot trains on every camera. So only the list is written.")
            return False
    return True


def _converter_folders(out: Path) -> list[Path]:
    """Where LeRobot's converter moves the v2.1 dataset in ``out``, and where it builds the new one."""
    return [out.resolve().with_name(f"{out.resolve().name}_{ending}") for ending in ("old", "v30")]


def write_lerobot(archive: LeRobot, folder: Path, repo_id: str, signals: Mapping[int, Floats]) -> None:
    """Copy the dataset, and add the score file that ``lerobot.datasets.load_scores`` reads."""
    for parent, folders, files in os.walk(archive.path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        (place := folder / Path(parent).relative_to(archive.path)).mkdir(exist_ok=True)
        for name in (name for name in files if not name.startswith(".")):
            _link_or_copy(Path(parent, name), place / name)
    frames, scored = archive.frame_numbers(), sorted(signals)
    about = "The running sum of a learned reward, less what is usual at that stage of the task."
    metadata = {
        "format": "lerobot.scores",
        "schema_version": "1",
        "dataset": json.dumps(
            {"repo_id": repo_id, "total_episodes": len(frames), "total_frames": sum(map(len, frames.values()))}
        ),
        "info": json.dumps(
            {"provenance": {"scorer": NAME}, "signals": {SIGNAL: {"description": about, "greater_is_better": True}}}
        ),
    }
    columns = {"index": pa.int64(), "episode_index": pa.int64(), "frame_index": pa.int64(), SIGNAL: pa.float32()}
    schema = pa.schema(columns, {f"lerobot.scores.{key}": value for key, value in metadata.items()})
    (folder / "scores").mkdir(exist_ok=True)
    with pq.ParquetWriter(folder / f"scores/{NAME}.parquet", schema) as writer:
        for number in scored:  # LeRobot's merge_scores needs a row group for each episode.
            steps = np.arange(len(frames[number]))
            rows = [frames[number], np.full_like(steps, number), steps, signals[number].astype(np.float32)]
            writer.write_table(pa.table(rows, schema=schema))


def lerobot_commands(archive: LeRobot, out: Path, repo_id: str, excluded: Collection[int]) -> dict[str, Any]:
    """The flags of ``lerobot-train`` for the copy in ``out``, and the line that converts it if it is v2.1."""
    root, old = str(out.resolve()), _converter_folders(out)[0]
    chosen = {"repo_id": repo_id, "root": root, "exclude_episodes": f"[{','.join(map(str, excluded))}]"}
    weights = {"type": "rabc", "score_name": NAME, "signal_name": SIGNAL, "kappa": KAPPA}
    module = "lerobot.scripts.convert_dataset_v21_to_v30"
    convert = shlex.join(["python", "-m", module, f"--repo-id={repo_id}", f"--root={root}", "--push-to-hub=false"])
    restore = shlex.join(["cp", "-r", str(old / "scores"), str(old / LIST), root])  # The converter moves them aside.
    return {
        "convert_command": f"{convert} && {restore}" if archive.version == "2.1" else None,
        "train_flags": [f"--dataset.{name}={value}" for name, value in chosen.items()],
        "weight_flags": [f"--sample_weighting.{name}={value}" for name, value in weights.items()],
    }


def write_robomimic(source: Path, folder: Path, kept: Collection[int]) -> list[str]:
    """Copy the file, and add a mask of the ``kept`` demos, and one for each of its splits. Gives their names."""
    shutil.copyfile(source, folder / source.name)
    masks = {NAME: [f"demo_{number}".encode() for number in kept]}
    with h5py.File(folder / source.name, "r+") as file:
        for split in ("train", "valid"):
            if f"mask/{split}" in file:
                members = set(file[f"mask/{split}"][:])
                masks[f"{NAME}_{split}"] = [demo for demo in masks[NAME] if demo in members]
        for name, demos in masks.items():
            file.pop(f"mask/{name}", None)
            file[f"mask/{name}"] = np.array(demos, "S")
    return list(masks)


def _link_or_copy(source: Path, target: Path) -> None:
    """Only videos are linked. LeRobot's tools rewrite tables and JSON in place, which a link would pass on."""
    with suppress(OSError):  # A link cannot cross file systems.
        if source.suffix == ".mp4":
            target.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, target)

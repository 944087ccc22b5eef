"""``pref-gen import``: someone's recordings, or a pair file, told apart by their content."""

import hashlib
import itertools
import os
import shlex
import zipfile
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError
from data_cards.base.files import refuse_lfs_pointer, write_json
from data_cards.base.hub_client import parse_hub_id
from data_cards.base.settings import flag
from data_cards.exchange.conversion import Conversion
from data_cards.exchange.episodes import Destination, episode_files, new_manifest, row_files
from data_cards.exchange.formats import lerobot, minari
from data_cards.exchange.formats.archive import Archive, reading
from data_cards.exchange.formats.hdf5 import ManiSkillTrajectories, Robomimic
from data_cards.exchange.formats.npz import Rollouts, Segments, array_names, read_pair_file
from data_cards.exchange.settings import PAIRS_ONLY, RECORDINGS_ONLY, ImportSettings
from data_cards.exchange.source import Recording
from data_cards.format.facts import Facts, GeneratorInfo
from data_cards.format.manifest import MANIFEST, PAIR_FILES, PolicyInfo, numbered_task, read_manifest
from data_cards.format.records import COPY, Episode, Floats, Pair
from data_cards.store.catalog import SOURCES, imported_sources
from data_cards.store.reader import Dataset, fetch
from data_cards.store.validation import misread_recordings

_FILE_SUFFIXES = (".npz", ".h5", ".hdf5")
_POLICY = "unknown"
_NOTE = (
    "Each imported segment is stored as an episode of its own, without a final observation. What the files do not "
    "hold is null, and they do not say which policy acted. Their `label` names the second segment, and was reversed."
)


def import_source(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: ImportSettings | None = None,
    *,
    overwrite: bool = False,
    append: bool = False,
) -> Dataset:
    """Import a LeRobot dataset (a folder or a Hub id), a Minari, robomimic or ManiSkill one, or an ``.npz``.

    ``out`` changes only once every episode has been read, and the source never does. With ``append``, the dataset in
    ``out`` gains the episodes that it lacks, and its ids, splits and labels stay.
    """
    settings, destination = settings or ImportSettings(), Destination(out, overwrite=overwrite, append=append)
    path, hub_name = locate_source(source, settings, destination.root)
    with reading(str(path)):
        archive = open_archive(path, settings.max_gb)
    if archive is None:
        return import_npz(path, out, settings, overwrite=overwrite, append=append)
    with closing(archive):
        if given := settings.changed(PAIRS_ONLY):
            raise PrefkitError(f"{flag(given[0])} is for labelled pairs, and {source} has none. Leave it out.")
        archive.name = hub_name or archive.name
        if destination.target:
            _check_appendable(destination.target, settings)
        conversion = Conversion(archive, settings, destination.target)
        if archive.unread:
            notice(f"These parts of {source} are not imported: {printable(', '.join(sorted(archive.unread)))}.")
        for note in archive.notes:
            notice(note)
        dataset = destination.write_source(conversion, archive.notes, _command(hub_name or path.name or ".", settings))
    earlier = imported_sources(dataset) if destination.target else []
    write_json(dataset.root / SOURCES, {"sources": list(dict.fromkeys([*earlier, hub_name or str(path.resolve())]))})
    return dataset


def locate_source(source: str | os.PathLike[str], settings: ImportSettings, out: Path) -> tuple[Path, str | None]:
    """Where ``source`` is on disk, which ``out`` may not be inside. One on the Hub also has ``user/name@commit``."""
    path, hub_name = Path(source).expanduser(), None
    if hub_id := isinstance(source, str) and path.suffix.lower() not in _FILE_SUFFIXES and parse_hub_id(source):
        path = _download(*hub_id, settings)
        hub_name = f"{hub_id[0]}@{path.name}"
    if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
        raise PrefkitError(f"{out} is inside the source, which is never changed. Choose another --out.")
    return path, hub_name


def _check_appendable(target: Dataset, settings: ImportSettings) -> None:
    """Refuse to store recordings beside others that were read in another way."""
    if fault := next(misread_recordings(target), None):
        raise PrefkitError(f"Nothing can be appended to {target.root}. {fault}")
    flags = {word for command in target.manifest.commands() for word in command.split()}
    if settings.upside_down is None and (given := flags & {"--upside-down", "--no-upside-down"}):
        raise PrefkitError(
            f"{target.root} was imported with {min(given)}. Say whether these frames are upside down: "
            "add --upside-down or --no-upside-down."
        )


def _command(source: str, settings: ImportSettings) -> str:
    return settings.command(f"pref-gen import {shlex.quote(source)} --out DIR")


def _download(repo_id: str, revision: str | None, settings: ImportSettings) -> Path:
    if not ((root := fetch(repo_id, revision, [lerobot.INFO])) / lerobot.INFO).is_file():
        raise PrefkitError(f"{repo_id} on the Hub is not a LeRobot dataset: it has no {lerobot.INFO}. Check the name.")
    notice(f"Fetching {repo_id} from the Hub.")
    fetch(repo_id, root.name, ["README.md", "meta/*", "data/*"])  # The folder is named after the commit.
    with reading(repo_id):
        videos = lerobot.LeRobot(root, settings.max_gb).video_patterns(settings.cameras)
    return fetch(repo_id, root.name, [lerobot.INFO, *videos])


def open_archive(path: Path, max_gb: float) -> Archive | None:
    """``None`` for a file that is none of these, and so may be a pair file."""
    if path.is_dir():
        if (path / lerobot.INFO).is_file():
            return lerobot.LeRobot(path, max_gb)
        for folder in (path / "data", path):
            if (folder / minari.METADATA).is_file() or (folder / minari.MAIN).is_file():
                return minari.Minari(path, folder, max_gb)
        raise PrefkitError(
            f"{path} is a folder with neither LeRobot's {lerobot.INFO} nor Minari's data/{minari.METADATA}. "
            "Name the dataset's own folder, or an .hdf5, .h5 or .npz file."
        )
    if not path.is_file():
        return None
    refuse_lfs_pointer(path)
    if h5py.is_hdf5(path):
        return _hdf5(path, max_gb)
    if zipfile.is_zipfile(path):
        keys = set(array_names(path))
        if {"obs", "action"} <= keys and "obs_1" not in keys:
            return Segments(path, max_gb)
        if {"obs", "acts", "indices"} <= keys:
            return Rollouts(path, max_gb)
    return None


def _hdf5(path: Path, max_gb: float) -> Archive:
    with h5py.File(path, "r", locking=False) as file:
        kinds = {name.partition("_")[0] for name in file}
    if "traj" in kinds:
        return ManiSkillTrajectories(path, max_gb)
    if "data" in kinds:
        return Robomimic(path, max_gb)
    if "episode" in kinds and path.name == minari.MAIN:
        return minari.Minari(path, path.parent, max_gb)
    raise PrefkitError(
        f"{path} has neither robomimic's data/demo_N nor ManiSkill's traj_N, and is not Minari's {minari.MAIN}. "
        "For a layout of your own, subclass data_cards.EpisodeSource."
    )


def import_npz(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: ImportSettings,
    *,
    overwrite: bool = False,
    append: bool = False,
) -> Dataset:
    """Import a pair file of IPL or Preference Transformer, whose label 1 means that the *second* segment won.

    Where ``out`` holds earlier pair files, a new split or task is appended. More pairs for one that is there need
    ``append``. With ``overwrite`` a new dataset is started instead, and the old one is moved aside.
    """
    path, root = Path(file).expanduser(), Path(out).expanduser()
    later = not overwrite and (root / MANIFEST).is_file() and read_manifest(root).generator.name == PAIR_FILES
    destination = Destination(root, overwrite=overwrite, append=append or later)
    if misplaced := settings.changed(RECORDINGS_ONLY):
        raise PrefkitError(f"{flag(misplaced[0])} is for recordings, and not for a pair file. Leave it out.")
    if not path.is_file():
        raise PrefkitError(f"Cannot read {path}: there is no such file. Check the path.")
    if not settings.task:
        raise PrefkitError("--task is required for a pair file, which does not name its task.")
    arrays = read_pair_file(path, settings)
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    unused = {"max_gb", *RECORDINGS_ONLY, *([] if settings.label_codes else ["label_codes"])}
    record = {"file": path.name, "sha256": digest, **settings.model_dump(mode="json", exclude=unused)}
    target = destination.target
    if target and not append:
        _refuse_second_file(target, record)
    known = target.manifest.tasks.get(settings.task) if target else None
    instruction = settings.instruction or (known.instruction if known else settings.task)
    episodes, pairs = _records(arrays, settings, instruction)
    generator = GeneratorInfo(name=PAIR_FILES, command=_command(path.name, settings), settings={"imports": [record]})
    manifest = new_manifest(generator, Facts(), [_NOTE])
    manifest.tasks[settings.task] = numbered_task(instruction, episodes[0])
    manifest.policies[_POLICY] = PolicyInfo(description="Not recorded in the imported files.")
    files = episode_files(Recording(episode, settings.split) for episode in episodes)
    return destination.write(manifest, itertools.chain(files, row_files(manifest, {settings.split: pairs}, {})))


def _refuse_second_file(dataset: Dataset, record: dict[str, Any]) -> None:
    """Refuse another file for a task and split that have one. A repeated call is let through, and adds nothing."""
    earlier = (old for part in dataset.manifest.parts for old in part.generator.settings.get("imports", ()))
    repeated = any(old | {"file": record["file"]} == record for old in earlier)
    if not repeated and record["task"] in dataset.tasks(record["split"]):
        raise PrefkitError(
            f"{dataset.root} already has {record['split']} pairs of {record['task']}. Name another --split or --task, "
            "or add --append to add these pairs or --overwrite to start again."
        )


def _records(arrays: dict[str, Floats], settings: ImportSettings, instruction: str) -> tuple[list[Episode], list[Pair]]:
    """The file's distinct segments, and a pair for each of its rows, in order.

    Ids come from content, so a pair that the file repeats gets a copy of a segment, told apart by an attribute.
    """
    episodes: dict[str, Episode] = {}
    pairs: list[Pair] = []
    copies: Counter[tuple[str, str]] = Counter()
    for row, second_wins in enumerate(arrays["label"].tolist()):
        a, b = (
            Episode(
                task=settings.task,
                policy=_POLICY,
                observations=arrays[f"obs_{side}"][row],
                actions=arrays[f"action_{side}"][row],
                rewards=arrays[f"reward_{side}"][row] if "reward_1" in arrays else None,
            )
            for side in (1, 2)
        )
        if earlier := copies[key := (a.episode_id, b.episode_id)]:
            b = replace(b, attributes={COPY: earlier}, episode_id="")
        copies[key] += 1
        episodes |= {a.episode_id: a, b.episode_id: b}
        pair = Pair(
            task=settings.task,
            instruction=instruction,
            episode_a=a.episode_id,
            start_a=0,
            episode_b=b.episode_id,
            start_b=0,
            length=len(a),
            label=1 - second_wins,
            annotator=settings.annotator,
        )
        pairs.append(pair)
    return list(episodes.values()), pairs

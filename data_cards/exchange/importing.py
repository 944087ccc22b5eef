"""An ``.npz`` pair file becomes one task of one split."""

import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from data_cards.card.dataset import create_dataset, edit_dataset
from data_cards.exchange.npz import PairFile, read_pair_file
from data_cards.exchange.source import Recording
from data_cards.exchange.storing import episode_files, pair_files
from data_cards.format.facts import GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.imports import RECORDINGS_ONLY, ImportSettings
from data_cards.format.manifest import MANIFEST, LabelSetInfo, Manifest, PolicyInfo, numbered_task, package_versions
from data_cards.format.records import Episode, Pair
from data_cards.store.draft import Draft, interrupted
from data_cards.store.reader import Dataset, open_dataset
from data_cards.store.writer import check_destination

_GENERATOR = "import"
_POLICY = "unknown"
_NOTE = (
    "Each imported segment is stored as an episode of its own, without a final observation. What the files do not "
    "hold is null, and they do not say which policy acted. Their `label` names the second segment, and was reversed."
)


@dataclass(frozen=True)
class _Import:
    settings: ImportSettings
    arrays: PairFile
    record: dict[str, Any]
    """What the manifest says of the file."""
    command: str


def import_npz(
    file: str | os.PathLike[str], out: str | os.PathLike[str], settings: ImportSettings, *, overwrite: bool = False
) -> Dataset:
    """Import a pair file of IPL or Preference Transformer, whose label 1 means that the *second* segment won.

    Where ``out`` holds an earlier import, this adds a split or a task to it. With ``overwrite`` it starts a new
    dataset instead, and the old one is moved aside.
    """
    path, root = Path(file).expanduser(), Path(out).expanduser()
    check_destination(root)
    if misplaced := settings.changed(RECORDINGS_ONLY):
        raise PrefkitError(f"{flag(misplaced[0])} is for recordings, and not for a pair file. Leave it out.")
    if not settings.task and path.is_file():
        raise PrefkitError("--task is required for a pair file, which does not name its task.")
    arrays = read_pair_file(path, settings)
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    unused = {"max_gb", *RECORDINGS_ONLY, *([] if settings.label_codes else ["label_codes"])}
    record = {"file": path.name, "sha256": digest, **settings.model_dump(mode="json", exclude=unused)}
    job = _Import(settings, arrays, record, settings.command(f"pref-gen import {shlex.quote(path.name)} --out DIR"))
    if (root / MANIFEST).exists() and not overwrite:
        if not interrupted(root) and not _is_new(held := open_dataset(root), job):
            return held  # Untouched, so an older format stays as it is.
        with edit_dataset(root) as draft:
            if _is_new(draft.dataset, job):
                _add(draft, job)
        return draft.dataset
    generator = GeneratorInfo(name=_GENERATOR, settings={"imports": [record]})
    manifest = Manifest(generator=generator, versions=package_versions(["numpy", "pyarrow"]), notes=[_NOTE])
    manifest.policies[_POLICY] = PolicyInfo(description="Not recorded in the imported files.")
    with create_dataset(root, manifest, overwrite=overwrite) as writer:
        if writer.complete:
            return writer.dataset
        _add(writer, job)
        return writer.commit()


def _is_new(dataset: Dataset, job: _Import) -> bool:
    """Whether the file has yet to be added to ``dataset``. One that does not belong there is an error."""
    generator, task, split = dataset.manifest.generator, job.settings.task, job.settings.split
    fix = "Choose another --out, or add --overwrite to start again."
    if generator.name != _GENERATOR:
        raise PrefkitError(f"{dataset.root} holds a {generator.name} dataset, which takes no imports. {fix}")
    if any(old | {"file": job.record["file"]} == job.record for old in generator.settings["imports"]):
        notice(f"{dataset.root} already holds this file as {split}.")
        return False
    if task in dataset.tasks(split):
        raise PrefkitError(f"{dataset.root} already has {split} pairs of {task}. Name another --split or --task. {fix}")
    if (known := dataset.manifest.tasks.get(task)) is not None:
        widths = (job.arrays.observations[0].shape[2], job.arrays.actions[0].shape[2])
        if widths != (old := (len(known.observation_fields), len(known.action_fields))):
            raise PrefkitError(
                f"This file's observations and actions are {widths[0]} and {widths[1]} wide, and those of {task} in "
                f"{dataset.root} are {old[0]} and {old[1]}. Name another --task."
            )
        if job.settings.instruction not in (None, known.instruction):
            raise PrefkitError(f"{task} already has the instruction {known.instruction!r}. Leave out --instruction.")
    return True


def _add(draft: Draft, job: _Import) -> None:
    manifest, settings, split = draft.manifest, job.settings, job.settings.split
    known = manifest.tasks.get(settings.task)
    instruction = known.instruction if known else settings.instruction or settings.task
    elsewhere = {
        episode.steps_id()
        for other in (draft.dataset.splits if known else ())
        if "train" in (split, other)
        for episode in draft.dataset.iter_episodes(other, tasks=[settings.task], arrays=["observations"])
    }
    episodes, pairs = _records(job, instruction, elsewhere)
    if not pairs:
        return
    manifest.tasks.setdefault(settings.task, numbered_task(instruction, episodes[0]))
    recordings = (Recording(episode, split) for episode in episodes)
    for file in episode_files(recordings, draft.next_index("episodes", split)):
        draft.add_file(file)
    for file in pair_files({split: pairs}, draft.next_index(DEFAULT_LABELS, split)):
        draft.add_file(file)
    if job.record not in (imports := manifest.generator.settings["imports"]):
        imports.append(job.record)
    annotators = ", ".join(dict.fromkeys(record["annotator"] for record in imports))
    manifest.label_sets.setdefault(DEFAULT_LABELS, LabelSetInfo(origin="import", annotator="")).annotator = annotators
    manifest.generator.command = " && ".join(filter(None, [manifest.generator.command, job.command]))


def _records(job: _Import, instruction: str, elsewhere: Collection[str]) -> tuple[list[Episode], list[Pair]]:
    """The file's distinct segments, and a pair for each of its rows, in order.

    A row is left out if a segment's ``steps_id`` is in ``elsewhere``. Ids come from content, so a pair that the file
    repeats gets a copy of a segment, told apart by the attribute ``copy``.
    """
    arrays, settings = job.arrays, job.settings
    episodes: dict[str, Episode] = {}
    pairs: list[Pair] = []
    copies: Counter[tuple[str, str]] = Counter()
    for row, second_wins in enumerate(arrays.second_wins.tolist()):
        a, b = (_segment(job, row, side) for side in (0, 1))
        if elsewhere and (a.steps_id() in elsewhere or b.steps_id() in elsewhere):
            continue
        if earlier := copies[key := (a.episode_id, b.episode_id)]:
            b = replace(b, attributes={"copy": earlier}, episode_id="")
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
    if shared := len(arrays.second_wins) - len(pairs):
        other = "another split" if settings.split == "train" else "train"
        notice(
            f"{shared} of the {len(arrays.second_wins)} pairs in {job.record['file']} are left out. Each has a segment "
            f"that is already in {other}, and would make accuracy a measure of memory."
        )
    return list(episodes.values()), pairs


def _segment(job: _Import, row: int, side: int) -> Episode:
    arrays = job.arrays
    return Episode(
        task=job.settings.task,
        policy=_POLICY,
        observations=arrays.observations[side][row],
        actions=arrays.actions[side][row],
        rewards=None if arrays.rewards is None else arrays.rewards[side][row],
    )

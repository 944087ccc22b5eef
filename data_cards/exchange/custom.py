"""Writing a dataset from a user's own episodes, whatever simulator or robot made them."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.names import task_name
from data_cards.card.editing import create_dataset
from data_cards.exchange.precision import warn_of_lost_columns
from data_cards.exchange.storing import episode_files, numbered_task, pair_files
from data_cards.format.facts import GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS, SPLITS
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Pair
from data_cards.format.schema import ARRAY_COLUMNS
from data_cards.store.reader import Dataset
from data_cards.store.validation import segment_problems, task_problems
from data_cards.store.video import video_problem
from data_cards.store.writer import check_destination


def write_dataset(
    out: str | os.PathLike[str],
    episodes: Mapping[str, Iterable[Episode]],
    pairs: Iterable[Pair] = (),
    *,
    tasks: Mapping[str, str | TaskInfo] | None = None,
    policies: Mapping[str, str] | None = None,
    videos: Mapping[str, bytes] | None = None,
    notes: Sequence[str] = (),
    intended: Sequence[str] = (),
    overwrite: bool = False,
) -> Dataset:
    """Write your own data as a dataset, with its card. All of it is checked before anything is written.

    Args:
        episodes: The episodes of each split.
        pairs: The default label set. Each pair goes into the split of its episodes.
        tasks: Each task's instruction, or a ``TaskInfo`` that also names its columns. By default the instruction
            is that of the task's pairs.
        policies: A sentence on each behaviour policy, for the card.
        videos: An MP4 for every episode, by id, whose frame t is observation t.
        notes: Where the data came from and its limits, as sentences for the card.
        intended: Attributes and probes that are meant to predict the label, so that the audit calls them no leak.
    """
    if not isinstance(episodes, Mapping):
        raise PrefkitError('episodes should map each split to its episodes, as in {"train": episodes}.')
    check_destination(Path(out).expanduser())  # The episodes may be rolled out only as they are asked for.
    given = {split: list(group) for split, group in episodes.items()}
    splits = {split: found for split, group in given.items() if (found := list(_checked(split, group)))}
    if not splits:
        raise PrefkitError("There are no episodes to write. Give at least one.")
    homes = _homes(splits)
    labelled = _by_split(pairs, homes)
    if videos is not None:
        _check_videos(videos, {name: episode for name, (_, episode) in homes.items()})
    manifest = Manifest(generator=GeneratorInfo(name="custom"), versions=package_versions(["numpy", "pyarrow"]))
    manifest.notes = [notes] if isinstance(notes, str) else list(notes)
    manifest.intended = [intended] if isinstance(intended, str) else list(intended)
    instructions = {pair.task: pair.instruction for group in labelled.values() for pair in group}
    manifest.tasks = _tasks([episode for _, episode in homes.values()], {**instructions, **(tasks or {})})
    for pair in itertools.chain(*labelled.values()):
        if pair.instruction != (sentence := manifest.tasks[pair.task].instruction):
            raise PrefkitError(
                f"The task {pair.task!r} has two instructions, {pair.instruction!r} and {sentence!r}. "
                "Keep one, or make each a task of its own."
            )
    for _, episode in homes.values():
        manifest.policies[episode.policy] = PolicyInfo(description=(policies or {}).get(episode.policy, ""))
    for name in set(policies or ()) - set(manifest.policies):
        raise unknown_name("policy", name, manifest.policies)
    _warn_of_rounding(itertools.chain(*given.values()))
    files = [file for split, group in splits.items() for file in episode_files(split, group, videos=videos)]
    files += [file for split, group in labelled.items() for file in pair_files(split, group)]
    if labelled:
        annotators = sorted({str(pair.annotator) for group in labelled.values() for pair in group})
        manifest.label_sets[DEFAULT_LABELS] = LabelSetInfo(origin="import", annotator=", ".join(annotators))
    # A hash stands in for a generator's settings: it tells a repeated call from one with other data.
    content = manifest.model_dump_json(exclude={"versions", "facts"}) + "".join(file.info().sha256 for file in files)
    manifest.generator.settings = {"content": hashlib.sha256(content.encode()).hexdigest()[:16]}
    with create_dataset(Path(out), manifest, overwrite=overwrite) as writer:
        if writer.complete:
            return writer.dataset
        for file in files:
            writer.add_file(file)
        return writer.commit()


def _checked(split: str, episodes: Iterable[Episode]) -> Iterator[Episode]:
    """The episodes with NumPy arrays, whether they were given those, lists or tensors."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    for number, given in enumerate(episodes):
        try:
            columns = {name: value for name in ARRAY_COLUMNS if (value := getattr(given, name)) is not None}
            arrays = {k: np.asarray(v, np.int32 if k == "value_steps" else np.float32) for k, v in columns.items()}
            flags = {k: bool(v) for k in ("success", "terminated") if (v := getattr(given, k)) is not None}
            episode = replace(given, **arrays, **flags)  # type: ignore[arg-type]
            problems = list(episode_problems(episode))
        except (AttributeError, TypeError, ValueError) as error:
            problems = [f"it is not an Episode of numeric arrays ({error})"]
        if problems:
            raise PrefkitError(f"Cannot store episode {number} of {split}: {problems[0]}.")
        yield episode


def _warn_of_rounding(episodes: Iterable[Episode]) -> None:
    arrays = defaultdict(list)
    for episode in episodes:
        for name in ("observations", "actions", "rewards"):
            if (array := getattr(episode, name)) is not None:
                arrays[f"the {name} of {episode.task}"].append(np.asarray(array))
    for name, group in arrays.items():
        warn_of_lost_columns(name, group)


def _check_videos(videos: Mapping[str, bytes], episodes: Mapping[str, Episode]) -> None:
    if odd := set(videos) ^ set(episodes):
        raise PrefkitError(f"videos should have one MP4 for each episode id, and no others; {min(odd)} breaks that.")
    for name, video in videos.items():
        if problem := video_problem(video, len(episodes[name])):
            raise PrefkitError(f"Cannot store episode {name}: {problem}.")


def _homes(splits: Mapping[str, Sequence[Episode]]) -> dict[str, tuple[str, Episode]]:
    """Each episode with its split, by id."""
    homes: dict[str, tuple[str, Episode]] = {}
    for split, episodes in splits.items():
        for number, episode in enumerate(episodes):
            if episode.episode_id in homes:
                raise PrefkitError(
                    f"Episode {number} of {split} has the id of an earlier one in {homes[episode.episode_id][0]}. "
                    "Ids come from content: leave it out, or tell the two apart by seed or attributes."
                )
            homes[episode.episode_id] = (split, episode)
    return homes


def _by_split(pairs: Iterable[Pair], homes: Mapping[str, tuple[str, Episode]]) -> dict[str, list[Pair]]:
    indexes: dict[str, dict[str, tuple[str, int]]] = {split: {} for split in SPLITS}
    for name, (split, episode) in homes.items():
        indexes[split][name] = (episode.task, len(episode))
    found: dict[str, dict[str, Pair]] = {}
    for number, pair in enumerate(pairs):
        if not isinstance(pair, Pair):
            raise PrefkitError(f"pairs should be one flat list of Pair, and item {number} is a {type(pair).__name__}.")
        split = homes[pair.episode_a][0] if pair.episode_a in homes else "train"
        problems = list(pair_problems(pair)) or list(segment_problems(pair, indexes[split]))
        if pair.pair_id in found.setdefault(split, {}):
            problems.append("an earlier pair has the same segments; give their mean label, or a second label set")
        if problems:
            raise PrefkitError(f"Cannot store pair {number}: {problems[0]}.")
        found[split][pair.pair_id] = replace(pair, label=float(pair.label))
    return {split: list(group.values()) for split, group in found.items()}


def _tasks(episodes: Sequence[Episode], given: Mapping[str, str | TaskInfo]) -> dict[str, TaskInfo]:
    tasks: dict[str, TaskInfo] = {}
    for episode in episodes:
        if (name := episode.task) not in tasks:
            if not task_name(name) or "," in name or task_name(name) in map(task_name, tasks):
                raise PrefkitError(f"{name!r} cannot name a task: it is empty, has a comma, or reads as another task.")
            if name not in given:
                raise PrefkitError(f"The task {name!r} has no instruction. Add tasks={{{name!r}: 'a sentence'}}.")
            info = given[name]
            tasks[name] = numbered_task(info, episode) if isinstance(info, str) else info
        for problem in task_problems(episode, tasks[name]):
            raise PrefkitError(f"Cannot store episode {episode.episode_id} of {name}: {problem}.")
    for name in set(given) - set(tasks):
        raise unknown_name("task", name, tasks)
    return tasks

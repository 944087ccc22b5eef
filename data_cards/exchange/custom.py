"""Writing a dataset from a user's own episodes, whatever simulator or robot made them."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.names import task_name
from data_cards.card.editing import create_dataset
from data_cards.exchange.precision import warn_of_lost_columns
from data_cards.exchange.storing import episode_files, numbered_task, pair_files, query_files
from data_cards.format.facts import ACTION_KINDS, LOG_PROB_KINDS, Facts, GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS, SPLITS, video_configs
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Pair, Query
from data_cards.format.schema import ARRAY_COLUMNS
from data_cards.store.reader import Dataset
from data_cards.store.shards import EncodedFile
from data_cards.store.validation import segment_problems, task_problems
from data_cards.store.video import video_problem
from data_cards.store.writer import check_destination

_Row = TypeVar("_Row", bound=Query)


def write_dataset(
    out: str | os.PathLike[str],
    episodes: Mapping[str, Iterable[Episode]],
    pairs: Iterable[Pair] = (),
    *,
    queries: Iterable[Query] = (),
    tasks: Mapping[str, str | TaskInfo] | None = None,
    policies: Mapping[str, str] | None = None,
    videos: Mapping[str, bytes] | None = None,
    cameras: Mapping[str, Mapping[str, bytes]] | None = None,
    facts: Facts | None = None,
    notes: Sequence[str] = (),
    intended: Sequence[str] = (),
    overwrite: bool = False,
) -> Dataset:
    """Write your own data as a dataset, with its card. All of it is checked before anything is written.

    Args:
        episodes: The episodes of each split.
        pairs: The default label set. Each pair goes into the split of its episodes.
        queries: Pairs that nobody has judged yet.
        tasks: Each task's instruction, or a ``TaskInfo`` that also names its columns. By default the instruction
            is that of the task's pairs or queries.
        policies: A sentence on each behaviour policy, for the card.
        videos: An MP4 for every episode, by id, whose frame t is observation t.
        cameras: In place of ``videos``, such a mapping for each named camera. The first is the default one.
        facts: What the rows do not say, such as the frame rate and the action space.
        notes: Where the data came from and its limits, as sentences for the card.
        intended: Attributes and probes that are meant to predict the label, so that the audit calls them no leak.
    """
    if not isinstance(episodes, Mapping):
        raise PrefkitError('episodes should map each split to its episodes, as in {"train": episodes}.')
    check_destination(Path(out).expanduser())  # The episodes may be rolled out only as they are asked for.
    facts = _checked_facts(facts, videos, cameras)
    given = {split: list(group) for split, group in episodes.items()}
    splits = {split: found for split, group in given.items() if (found := list(_checked(split, group, facts)))}
    if not splits:
        raise PrefkitError("There are no episodes to write. Give at least one.")
    homes = _homes(splits)
    labelled = {split: list(map(_plain, group)) for split, group in _by_split(pairs, Pair, homes).items()}
    unjudged = _by_split(queries, Query, homes)
    folders = {} if videos is None else {"videos": videos}
    folders |= {config: (cameras or {})[camera] for camera, config in video_configs(list(cameras or ())).items()}
    for config, clips in folders.items():
        _check_videos(config, clips, {name: episode for name, (_, episode) in homes.items()})
    manifest = Manifest(generator=GeneratorInfo(name="custom"), versions=package_versions(["numpy", "pyarrow"]))
    manifest.facts = facts
    manifest.notes = [notes] if isinstance(notes, str) else list(notes)
    manifest.intended = [intended] if isinstance(intended, str) else list(intended)
    rows: list[Query] = [*itertools.chain(*labelled.values(), *unjudged.values())]
    instructions = {pair.task: pair.instruction for pair in rows}
    manifest.tasks = _tasks([episode for _, episode in homes.values()], {**instructions, **(tasks or {})})
    for pair in rows:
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
    files = [file for split, group in splits.items() for file in episode_files(split, group, 0, folders, facts)]
    files += [*pair_files(labelled), *query_files(unjudged)]
    if labelled:
        annotators = sorted({str(pair.annotator) for group in labelled.values() for pair in group})
        manifest.label_sets[DEFAULT_LABELS] = LabelSetInfo(origin="import", annotator=", ".join(annotators))
    manifest.generator.settings = {"content": _content_hash(manifest, files)}
    with create_dataset(Path(out), manifest, overwrite=overwrite) as writer:
        if writer.complete:
            return writer.dataset
        for file in files:
            writer.add_file(file)
        return writer.commit()


def _content_hash(manifest: Manifest, files: Sequence[EncodedFile]) -> str:
    """It stands in for a generator's settings, and tells a repeated call from one with other data.

    A call that format 1 could store has the hash that it had then.
    """
    content = manifest.model_copy(update={"format_version": 1}).model_dump_json(exclude={"versions", "facts"})
    content += "".join(file.info().sha256 for file in files)
    if manifest.facts != Facts():
        content += manifest.facts.model_dump_json(exclude_defaults=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _checked_facts(given: Facts | None, videos: object, cameras: Mapping[str, object] | None) -> Facts:
    """A copy that names ``cameras``. What a reader would keep as unknown is here more likely a slip."""
    if not isinstance(given, Facts | None):
        raise PrefkitError(f"facts should be a data_cards.Facts, not a {type(given).__name__}.")
    if cameras is not None and (videos is not None or not isinstance(cameras, Mapping)):
        raise PrefkitError('cameras should map each name to its videos, as in {"wrist": videos}, in place of videos.')
    given = given or Facts()
    names = list(cameras or given.cameras[: videos is not None])
    if given.cameras not in ([], names):
        raise PrefkitError(f"facts names the cameras {given.cameras}. Give their videos as cameras=, in that order.")
    facts = Facts.model_validate(given.model_dump() | {"cameras": names})
    for name in facts.model_extra or ():
        raise unknown_name("fact", name, Facts.model_fields)
    if facts.log_prob_kind not in (None, *LOG_PROB_KINDS):
        raise unknown_name("log_prob_kind", str(facts.log_prob_kind), LOG_PROB_KINDS)
    if facts.action_space and facts.action_space.kind not in ACTION_KINDS:
        raise unknown_name("kind of action space", facts.action_space.kind, ACTION_KINDS)
    return facts


def _checked(split: str, episodes: Iterable[Episode], facts: Facts) -> Iterator[Episode]:
    """The episodes with NumPy arrays, whether they were given those, lists or tensors."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    for number, given in enumerate(episodes):
        try:
            columns = {name: value for name in ARRAY_COLUMNS if (value := getattr(given, name)) is not None}
            arrays = {k: np.asarray(v, np.int32 if k == "value_steps" else np.float32) for k, v in columns.items()}
            flags = {k: bool(v) for k in ("success", "terminated") if (v := getattr(given, k)) is not None}
            if facts.discrete_actions and "actions" in arrays and arrays["actions"].ndim == 1:
                arrays["actions"] = arrays["actions"][:, None]
            episode = replace(given, **arrays, **flags)  # type: ignore[arg-type]
            problems = list(episode_problems(episode, facts))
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


def _check_videos(config: str, videos: Mapping[str, bytes], episodes: Mapping[str, Episode]) -> None:
    if not isinstance(videos, Mapping):
        raise PrefkitError(f"{config} should map each episode id to an MP4, and is a {type(videos).__name__}.")
    if odd := set(videos) ^ set(episodes):
        raise PrefkitError(f"{config} should have one MP4 for each episode id, and no others; {min(odd)} breaks that.")
    for name, video in videos.items():
        if problem := video_problem(video, len(episodes[name])):
            raise PrefkitError(f"Cannot store episode {name}: {problem}{f' in {config}' * (config != 'videos')}.")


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


def _by_split(
    rows: Iterable[_Row], kind: type[_Row], homes: Mapping[str, tuple[str, Episode]]
) -> dict[str, list[_Row]]:
    one, many = ("pair", "pairs") if kind is Pair else ("query", "queries")
    indexes: dict[str, dict[str, tuple[str, int]]] = {split: {} for split in SPLITS}
    for name, (split, episode) in homes.items():
        indexes[split][name] = (episode.task, len(episode))
    found: dict[str, dict[str, _Row]] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, kind) or isinstance(row, Pair) != (kind is Pair):
            raise PrefkitError(
                f"{many} should be one flat list of {kind.__name__}, and item {number} is a {type(row).__name__}."
            )
        split = homes[row.episode_a][0] if row.episode_a in homes else "train"
        problems = list(pair_problems(row)) or list(segment_problems(row, indexes[split]))
        if row.pair_id in found.setdefault(split, {}):
            fix = "give their mean label, or a second label set" if kind is Pair else "leave one out"
            problems.append(f"an earlier {one} has the same segments; {fix}")
        if problems:
            raise PrefkitError(f"Cannot store {one} {number}: {problems[0]}.")
        found[split][row.pair_id] = row
    return {split: list(group.values()) for split, group in found.items()}


def _plain(pair: Pair) -> Pair:
    return replace(pair, label=float(pair.label), votes=None if pair.votes is None else tuple(map(float, pair.votes)))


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

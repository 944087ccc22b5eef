"""Checking a whole dataset: its files, each record, and how the records refer to each other."""

import os
from collections.abc import Iterable, Iterator

from data_cards.base.errors import PrefkitError
from data_cards.format import schema
from data_cards.format.folders import QUERIES, SPLITS, label_config, video_configs
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair, Query
from data_cards.store.faults import known_faults
from data_cards.store.reader import Dataset, as_dataset, pasteable

EpisodeIndex = dict[str, tuple[str, int]]
"""Each episode's task and number of steps, by id."""


def validate(source: Dataset | str | os.PathLike[str]) -> list[str]:
    """Everything that is wrong with a dataset, one sentence each. A sound dataset gives an empty list."""
    dataset = as_dataset(source)
    # Records are read only from intact files, or one lost shard would show as thousands of bad pairs.
    return list(_file_problems(dataset)) or list(_record_problems(dataset)) or list(known_faults(dataset))


def _file_problems(dataset: Dataset) -> Iterator[str]:
    for path, info in dataset.manifest.files.items():
        try:
            if not path.endswith(".parquet"):
                dataset.read_file(path)
                continue
            config = path.partition("/")[0]
            table = dataset.read_table(path, ["task"] if "task" in schema.schema_of(config).names else [])
            if len(table) != info.rows:
                yield f"{path} has {len(table)} rows, and the manifest says {info.rows}."
            # A reader passes over a file by its tasks, so a wrong list would hide rows.
            elif table.num_columns and (info.tasks or config == "episodes"):
                held = set(table["task"].unique().to_pylist()) & set(dataset.manifest.tasks)
                for task in sorted(held - set(info.tasks or ())):
                    yield f"{path} has rows of {task}, which the manifest does not list among that file's tasks."
        except PrefkitError as error:
            yield str(error)
    cameras = video_configs(dataset.manifest.facts.cameras).values()
    for config in ("episodes", *map(label_config, dataset.label_sets), *cameras):
        if not dataset.manifest.shards(config):
            yield f"The manifest lists no files in {config}/."


def _record_problems(dataset: Dataset) -> Iterator[str]:
    manifest = dataset.manifest
    indexes: dict[str, EpisodeIndex] = {split: {} for split in dataset.splits}
    for split, index in indexes.items():
        for path in manifest.shards("episodes", split):
            try:
                episodes = schema.table_to_episodes(dataset.read_table(path))
            except ValueError as error:
                yield f"{path}: {error}."
                continue
            for episode in episodes:
                problems = list(episode_problems(episode, manifest.facts))
                problems = problems or list(task_problems(episode, manifest.tasks.get(episode.task)))
                if episode.episode_id in index:
                    problems.append("it appears twice")
                elif episode.episode_id in indexes.get("train", ()):
                    problems.append("it is also in train")
                yield from (f"{path}, episode {episode.episode_id}: {problem}." for problem in problems)
                index[episode.episode_id] = (episode.task, 0 if episode.actions is None else len(episode))
        for camera in dataset.cameras:
            yield from _video_problems(dataset, split, camera, index)
    for labels in dataset.label_sets:
        for grade in dataset.grades(labels):
            task, _ = indexes[grade.split].get(grade.episode_id, (None, 0))
            if task != grade.task or grade.grade is None or not 0 <= grade.grade <= 5:
                yield f"In {labels!r}, the grade of {grade.episode_id} is outside 0-5, or of no episode of its task."
    for config in (*map(label_config, dataset.label_sets), QUERIES):
        read = schema.table_to_queries if config == QUERIES else schema.table_to_pairs
        for split in SPLITS:
            seen: set[str] = set()
            for path in manifest.shards(config, split):
                for pair in read(dataset.read_table(path)):
                    problems = list(pair_problems(pair)) or list(_segment_problems(pair, indexes.get(split, {})))
                    if pair.task in manifest.tasks and pair.instruction != manifest.tasks[pair.task].instruction:
                        problems.append("its instruction is not its task's")
                    if isinstance(pair, Pair) and pair.aspect and {pair.reason, pair.reason_key} != {pair.aspect}:
                        problems.append("its reason and reason_key are not its aspect")
                    if pair.pair_id in seen:
                        problems.append("it appears twice")
                    seen.add(pair.pair_id)
                    yield from (f"{path}, pair {pair.pair_id}: {problem}." for problem in problems)


def _video_problems(dataset: Dataset, split: str, camera: str, index: EpisodeIndex) -> Iterator[str]:
    from data_cards.store.video import video_problem

    found, where = set(), f"{split} (camera {camera})" if dataset.manifest.facts.cameras else split
    for name, video in dataset.iter_videos(split, camera):
        found.add(name)
        if name in index and (problem := video_problem(video, index[name][1])):
            yield f"Episode {name} of {where}: {problem}."
    if found != set(index):
        yield f"The videos of {where} are not those of its episodes."


def task_problems(episode: Episode, task: TaskInfo | None) -> Iterator[str]:
    """What is wrong with an episode's id, or with its widths given its task's entry in the manifest."""
    if episode.episode_id != episode.content_id():
        yield "its id does not match its content"
    if task is None:
        yield f"its task {episode.task!r} is not in the manifest"
        return
    named = {
        "observations": task.observation_fields,
        "actions": task.action_fields,
        "reward_terms": task.reward_terms or [],
    }
    for column, names in named.items():
        if (array := getattr(episode, column)) is not None and array.shape[1] != len(names):
            yield f"{column} has {array.shape[1]} columns, and the manifest names {len(names)}"


def _segment_problems(pair: Query, episodes: EpisodeIndex) -> Iterator[str]:
    """What is wrong with the way ``pair`` points into its split's episodes."""
    for side, (episode_id, start, length) in zip("ab", pair.spans, strict=True):
        if episode_id not in episodes:
            yield f"episode_{side} {episode_id} is not in its split"
            continue
        task, steps = episodes[episode_id]
        if task != pair.task:
            yield f"episode_{side} is of {task}, not {pair.task}"
        if start + length > steps:
            yield f"segment {side} ends at step {start + length}, outside its episode of {steps} steps"
    if pair.pair_id != pair.content_id():
        yield "its id does not match its segments"


def pair_problem(pair: Query, episodes: EpisodeIndex) -> str | None:
    """The first fault of a pair, in itself or in where it points."""
    return next(pair_problems(pair), None) or next(_segment_problems(pair, episodes), None)


def check_pairs(dataset: Dataset, pairs: Iterable[Query], episodes: EpisodeIndex) -> None:
    """Raise at the first pair that is unsound, or that points outside ``episodes``."""
    for pair in pairs:
        if problem := pair_problem(pair, episodes):
            raise PrefkitError(f"Pair {pair.pair_id}: {problem}. {pasteable('validate', dataset)} lists all faults.")

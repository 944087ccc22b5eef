"""Checking a whole dataset: its files, each record, and how the records refer to each other."""

import os
from collections.abc import Iterable, Iterator

from data_cards.base.errors import PrefkitError
from data_cards.format import schema
from data_cards.format.folders import SPLITS, label_config
from data_cards.format.format1 import first_observation_problems
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset, as_dataset, pasteable

EpisodeIndex = dict[str, tuple[str, int]]
"""Each episode's task and number of steps, by id."""


def validate(source: Dataset | str | os.PathLike[str]) -> list[str]:
    """Everything that is wrong with a dataset, one sentence each. A sound dataset gives an empty list."""
    dataset = as_dataset(source)
    # Records are read only from intact files, or one lost shard would show as thousands of bad pairs.
    problems = list(_file_problems(dataset)) or list(_record_problems(dataset))

    def episodes_of(task: str) -> Iterator[Episode]:
        return (
            e for split in dataset.splits for e in dataset.iter_episodes(split, tasks=[task], arrays=["observations"])
        )

    manifest = dataset.manifest
    made = manifest.generator, manifest.tasks, manifest.versions
    return problems or list(first_observation_problems(dataset.root, *made, episodes_of))


def _file_problems(dataset: Dataset) -> Iterator[str]:
    for path, info in dataset.manifest.files.items():
        try:
            if not path.endswith(".parquet"):
                dataset.read_file(path)
            elif (rows := dataset.read_table(path, []).num_rows) != info.rows:
                yield f"{path} has {rows} rows, and the manifest says {info.rows}."
        except PrefkitError as error:
            yield str(error)
    for config in ("episodes", *map(label_config, dataset.label_sets)):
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
                problems = list(episode_problems(episode))
                problems = problems or list(task_problems(episode, manifest.tasks.get(episode.task)))
                if episode.episode_id in index:
                    problems.append("it appears twice")
                elif episode.episode_id in indexes.get("train", ()):
                    problems.append("it is also in train")
                yield from (f"{path}, episode {episode.episode_id}: {problem}." for problem in problems)
                index[episode.episode_id] = (episode.task, 0 if episode.actions is None else len(episode))
        if manifest.shards("videos"):
            yield from _video_problems(dataset, split, index)
    for labels in dataset.label_sets:
        for split in SPLITS:
            seen: set[str] = set()
            for path in manifest.shards(label_config(labels), split):
                for pair in schema.table_to_pairs(dataset.read_table(path)):
                    problems = list(pair_problems(pair)) or list(segment_problems(pair, indexes.get(split, {})))
                    if pair.task in manifest.tasks and pair.instruction != manifest.tasks[pair.task].instruction:
                        problems.append("its instruction is not its task's")
                    if pair.pair_id in seen:
                        problems.append("it appears twice")
                    seen.add(pair.pair_id)
                    yield from (f"{path}, pair {pair.pair_id}: {problem}." for problem in problems)


def _video_problems(dataset: Dataset, split: str, index: EpisodeIndex) -> Iterator[str]:
    from data_cards.store.video import video_problem

    found = set()
    for name, video in dataset.iter_videos(split):
        found.add(name)
        if name in index and (problem := video_problem(video, index[name][1])):
            yield f"Episode {name} of {split}: {problem}."
    if found != set(index):
        yield f"The videos of {split} are not those of its episodes."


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


def segment_problems(pair: Pair, episodes: EpisodeIndex) -> Iterator[str]:
    """What is wrong with the way ``pair`` points into its split's episodes."""
    for side, episode_id, start in (("a", pair.episode_a, pair.start_a), ("b", pair.episode_b, pair.start_b)):
        if episode_id not in episodes:
            yield f"episode_{side} {episode_id} is not in its split"
            continue
        task, steps = episodes[episode_id]
        if task != pair.task:
            yield f"episode_{side} is of {task}, not {pair.task}"
        if start + pair.length > steps:
            yield f"segment {side} ends at step {start + pair.length}, outside its episode of {steps} steps"
    if pair.pair_id != pair.content_id():
        yield "its id does not match its segments"


def check_pairs(dataset: Dataset, pairs: Iterable[Pair], episodes: EpisodeIndex) -> None:
    """Raise at the first pair that is unsound, or that points outside ``episodes``."""
    for pair in pairs:
        for problem in list(pair_problems(pair)) or segment_problems(pair, episodes):
            raise PrefkitError(f"Pair {pair.pair_id}: {problem}. {pasteable('validate', dataset)} lists all faults.")

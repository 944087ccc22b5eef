"""Checking a whole dataset: its files, each record, and how the records refer to each other."""

import hashlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import cached_hub_id
from data_cards.base.text import local_folders
from data_cards.format import schema
from data_cards.format.folders import QUERIES, SPLITS, label_config, video_configs
from data_cards.format.manifest import Manifest, TaskInfo
from data_cards.format.records import NO_STATE, Episode, Pair, Query, episode_problems, pair_problems
from data_cards.store.reader import Dataset, as_dataset, pasteable
from data_cards.store.writer import journal_path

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


RESET_VERSION = "metaworld_reset"
"""The entry of a manifest's ``versions`` that says that its episodes of ``STALE_RESET_TASKS`` start rightly."""
STALE_RESET_TASKS = ("dial-turn", "drawer-open", "faucet-open", "lever-pull", "window-close", "window-open")
"""Meta-World's reset of these reads the object's position before it has worked out where the object was moved to."""
GRASP_TASK, GRASP_VERSION = "stick-push", "metaworld_stick_push"
"""Its success needs a grasp, which was never seen in a dataset whose ``versions`` lack this entry."""
_STALE_REWARD_TASKS = ("dial-turn", "window-close", "window-open")
_OBJECT = slice(4, 7)
_LEAST_JUMP = 0.001
_PLAIN_ENGLISH = re.compile(r"(?ia)(?=[ -~]*$).*\b(?:it|is|was|the|has|more|less|and|not|\w{3,}(?:er|ly|ed|ing))\b")
_SIDE = re.compile(r"\b(?:[AB12]|(?i:b|a (?:is|was|has)|left|right|first|second|former|latter|1st|2nd))\b")


def known_faults(dataset: Dataset) -> Iterator[str]:
    """A sentence or two on each fault of a dataset whose files and rows are sound."""
    yield from _metaworld_faults(dataset)
    yield from misread_recordings(dataset)
    for policy, about in dataset.manifest.policies.items():
        if re.match(r"A Stable-Baselines3 Maskable.*ε-greedy", about.description):
            yield (
                f"{policy} is a MaskablePPO that was run as if it were a DQN, so its actions and log-probs are not "
                f"its own. {_remaking_advice(dataset)}"
            )
    command = shlex.join(["pref-gen", "repair", str(dataset.root), "--out", str(_new_folder(dataset))])
    repair = f"Make a copy without this fault, with the labels: {command}"
    if path := _local_path(dataset.manifest):
        yield f"The manifest names the local path {path}, which the card and rows may repeat. {repair}"
    if copies := copied_episodes(dataset):
        yield f"{len(copies)} validation episodes are copies of training episodes, so they test nothing. {repair}"
    for name, info in dataset.manifest.label_sets.items():
        if _cut_by_ollama(info.settings):
            yield (
                f"Ollama was sent more images for {name!r} than its default context holds, so it may have dropped the "
                "task and most of clip A. Ask for these labels again, with --overwrite."
            )
        if doubtful := swapped_reasons(dataset, name):
            yield (
                f"{len(doubtful)} reasons in {name!r} were typed while the page had swapped the clips, so they may be "
                f"reworded wrongly, or be about the other clip. The labels are right. {repair}"
            )


def _local_path(manifest: Manifest) -> str | None:
    """What the user wrote in an instruction or a note is meant to be published, wherever it is repeated."""
    meant = set(local_folders([[task.instruction for task in manifest.tasks.values()], manifest.notes]))
    found = local_folders(manifest.model_dump(exclude={"tasks", "notes", "files"}))
    return next((folder for folder in found if folder not in meant), None)


def copied_episodes(dataset: Dataset) -> set[str]:
    """The validation episodes whose task, observations, actions and videos are those of a training episode."""
    if dataset.manifest.facts.fresh_layouts or not {"train", "validation"} <= {*dataset.splits}:
        return set()
    contents = {
        split: {e.episode_id: e.steps_id() for e in dataset.iter_episodes(split, arrays=["observations"])}
        for split in ("train", "validation")
    }
    if {*contents["train"].values()}.isdisjoint(contents["validation"].values()):
        return set()
    for split, camera in itertools.product(contents, dataset.cameras):
        for episode, video in dataset.iter_videos(split, camera):
            contents[split][episode] += hashlib.sha256(video).hexdigest()
    trained = set(contents["train"].values())
    return {episode for episode, content in contents["validation"].items() if content in trained}


def swapped_reasons(dataset: Dataset, name: str) -> set[tuple[str, str]]:
    """The pair's id and the text of each doubtful reason of a person. Release 0.1.0 showed b on the left at random."""
    standing = {}
    if (journal := journal_path(dataset.root, name)).is_file():
        for line in journal.read_bytes().splitlines()[1:]:
            with suppress(ValueError, LookupError, TypeError):  # A kill may have cut the last line short.
                entry = json.loads(line)
                standing[entry["pair_id"]] = entry
    return {
        (pair_id, entry["reason"])
        for pair_id, entry in standing.items()
        if entry.get("left") == "b" and entry.get("reason") and ("typed" in entry or _may_name_a_side(entry["reason"]))
    }


def _may_name_a_side(reason: str) -> bool:
    """Only what reads as English, and has no word for a side, is taken to name none."""
    return not _PLAIN_ENGLISH.match(reason) or bool(_SIDE.search(reason))


def _cut_by_ollama(settings: dict[str, Any]) -> bool:
    """Release 0.1.0 sent frames one by one, unchecked. A command that does so now has ``--no-grid``."""
    by_one = not settings.get("grid") and "--no-grid" not in settings.get("command", "")
    return "fp_ollama" in (settings.get("revision") or "") and by_one and settings.get("frames", 0) >= 3


def misread_recordings(dataset: Dataset) -> Iterator[str]:
    """The faults of an import by release 0.1.0."""
    manifest = dataset.manifest
    source = re.match(r"Episodes: the (\w+) dataset \S+(?: of (\S+))?", "".join(manifest.facts.citations[:1]))
    if manifest.versions.get("prefkit") != "0.1.0" or not source:
        return
    kind, environment = source[1], (source[2] or "").lower()
    fields = {field for task in manifest.tasks.values() for field in task.observation_fields}
    again = "Import the source again into another folder, and keep this one for any labels from people."
    if kind == "robomimic" and (environment.startswith("libero") or _is_unnamed_libero(dataset, environment)):
        yield (
            "These LIBERO episodes are one step out of line: each observation is the one after its action, so a "
            f"policy would learn the previous action. {again}"
        )
    if kind == "robomimic" and {"robot0_base_pos_0", "robot0_base_to_eef_pos_0"} & fields:
        yield f"These RoboCasa episodes lost their own sentences, and share one task. {again}"
    if kind == "Minari" and fields == {NO_STATE} and not dataset.cameras:
        yield f"The observations of these Minari episodes were dropped, and are stored as zeros. {again}"
    for camera in dataset.cameras:
        if kind == "LeRobot" and "depth" in camera and _is_mostly_white(dataset, camera):
            yield f"The camera {camera} is a depth map that was read as a white picture. {again}"


def _is_unnamed_libero(dataset: Dataset, environment: str) -> bool:
    """Regenerated files have LIBERO's columns too, are in line, and name no environment. Then the steps tell."""
    fields = next(iter(dataset.manifest.tasks.values())).observation_fields
    if "ee_states_0" not in fields or environment:
        return "ee_states_0" in fields
    hand, own, following = fields.index("ee_states_0"), 0.0, 0.0
    for episode in dataset.iter_episodes(dataset.splits[0], arrays=["observations"]):
        moves = np.diff(episode.observations[: len(episode), hand])
        own += moves @ episode.actions[:-1, 0]
        following += moves @ episode.actions[1:, 0]
    return following > own


def _is_mostly_white(dataset: Dataset, camera: str) -> bool:
    from data_cards.store.video import decode_video

    _, video = next(dataset.iter_videos(dataset.splits[0], camera))
    return bool(np.median(decode_video(video)[0]) > 245)


def _metaworld_faults(dataset: Dataset) -> Iterator[str]:
    manifest = dataset.manifest
    if manifest.generator.name != "metaworld":
        return
    tasks = manifest.parts[0].tasks  # Those that were appended are sound.
    suspects = [task for task in tasks if task in STALE_RESET_TASKS and RESET_VERSION not in manifest.versions]
    if jumps := {task: jump for task in suspects if (jump := _largest_jump(dataset, task)) > _LEAST_JUMP}:
        found = ", ".join(f"{task} (by up to {100 * jump:.1f} cm)" for task, jump in jumps.items())
        problem = f"The first observations have the object in the wrong place in {found}."
        if rewarded := [task for task in jumps if task in _STALE_REWARD_TASKS]:
            problem += f" The rewards of {', '.join(rewarded)} are measured from that place, and teachers use them."
        yield (
            f"{problem} An earlier prefkit did this. Clips show the true scene, so labels from people hold for these "
            f"episodes: keep this folder for them. {_remaking_advice(dataset)}"
        )
    if GRASP_TASK in tasks and GRASP_VERSION not in manifest.versions:
        yield (
            "Every episode of stick-push is marked a failure, and its values and regret labels follow from that. An "
            f"earlier prefkit did this. Rewards, and labels by return or from people, hold. {_remaking_advice(dataset)}"
        )


def _largest_jump(dataset: Dataset, task: str) -> float:
    """How far, in metres, the object moves in an episode's first step."""
    episodes = (e for s in dataset.splits for e in dataset.iter_episodes(s, tasks=[task], arrays=["observations"]))
    return max((float(np.linalg.norm(np.diff(e.observations[:2, _OBJECT], axis=0))) for e in episodes), default=0.0)


def _remaking_advice(dataset: Dataset) -> str:
    generator = dataset.manifest.generator
    if generator.settings.get("online"):
        return f"Train again, in a new run: {generator.command}"
    again = dataset.manifest.remaking(_new_folder(dataset))
    return f"Make sound data in a new one: {again}" if again else "Generate the dataset again in another folder."


def _new_folder(dataset: Dataset) -> Path:
    """An unused folder beside the dataset's."""
    root = Path("data", dataset.manifest.generator.name) if cached_hub_id(dataset.root) else dataset.root.resolve()
    names = (root.with_name(f"{root.name}-{number}") for number in itertools.count(2))
    return next(path for path in names if not path.exists())

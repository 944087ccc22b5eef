"""What prefkit asks of someone's recordings, and the checks on what they give. A refusal names the episode or pair."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings import task_name
from data_cards.format.facts import ACTION_KINDS, LOG_PROB_KINDS, Facts
from data_cards.format.folders import SPLITS
from data_cards.format.manifest import Manifest, PolicyInfo, TaskInfo, numbered_task
from data_cards.format.records import ARRAY_COLUMNS, Episode, Pair, Query, episode_problems
from data_cards.store.append import check_fit, check_sample
from data_cards.store.reader import Dataset
from data_cards.store.validation import EpisodeIndex, pair_problem, task_problems
from data_cards.store.video import video_problem


@dataclass(frozen=True)
class Recording:
    episode: Episode
    split: str = "train"
    videos: Mapping[str, bytes] = field(default_factory=dict)
    """An MP4 for each of the source's cameras, whose frame t is observation t."""


class EpisodeSource(ABC):
    """Recordings in some outside format. Give it ``tasks`` and ``recordings``, and pass it to ``import_episodes``."""

    @abstractmethod
    def tasks(self) -> Mapping[str, str | TaskInfo]:
        """Each task's instruction, or a ``TaskInfo`` that also names its columns."""

    @abstractmethod
    def recordings(self) -> Iterable[Recording]:
        """Each episode once, in any order. A generator keeps them out of memory."""

    def pairs(self) -> Iterable[Pair]:
        """The labels that came with the recordings. It is called after they have all been read."""
        return ()

    def facts(self) -> Facts:
        """What the rows do not say, such as the cameras, the frame rate and the licence."""
        return Facts()


_Row = TypeVar("_Row", bound=Query)
_WATCHED = 64
"""A task's first episodes, in which columns are looked for whose changes float32 loses."""
_WATCHED_TASKS = 16
_SAMPLE = 2_000_000
"""The numbers looked at for that, in episodes spread over the data."""
_LEVELS = 16
"""Changes are lost where float32 has fewer values than this to span them."""
_NOISE = 1e-13
"""Relative changes below this are float64's own rounding."""


def known_facts(given: Facts) -> Facts:
    """A checked copy. What a reader would keep as unknown is here more likely a slip."""
    if not isinstance(given, Facts):
        raise PrefkitError(f"facts should be a data_cards.Facts, not a {type(given).__name__}.")
    facts = Facts(**given.model_dump())
    if facts.model_extra:
        raise unknown_name("fact", min(facts.model_extra), Facts.model_fields)
    if facts.log_prob_kind not in (None, *LOG_PROB_KINDS):
        raise unknown_name("log_prob_kind", str(facts.log_prob_kind), LOG_PROB_KINDS)
    if facts.action_space and facts.action_space.kind not in ACTION_KINDS:
        raise unknown_name("kind of action space", facts.action_space.kind, ACTION_KINDS)
    return facts


class Intake:
    """Checks recordings and then their pairs, and adds their tasks and policies to ``manifest``.

    ``target`` is the dataset that they are appended to, whose tasks they may use.
    """

    def __init__(self, manifest: Manifest, tasks: Mapping[str, str | TaskInfo], target: Dataset | None) -> None:
        self.manifest, self._target, self._tasks = manifest, target, dict(tasks)
        for name, info in target.manifest.tasks.items() if target else ():
            if tasks.get(name, info.instruction) == info.instruction:
                self._tasks[name] = info
        self._splits: dict[str, str] = {}
        """By episode id."""
        self._indexes: dict[str, EpisodeIndex] = defaultdict(dict)
        self._first_splits: dict[str, str] = {}
        """By content."""
        self._moved: set[str] = set()
        """The ids of those that followed an equal episode into its split."""
        self._watched: dict[str, list[Episode]] = {}

    def recording(self, given: Recording, place: str) -> Recording:
        """As it is to be stored. ``place`` names it in a refusal."""
        if not isinstance(given, Recording):
            raise PrefkitError(f"Item {place} is a {type(given).__name__}, not a Recording.")
        manifest, videos = self.manifest, given.videos
        if given.split not in SPLITS:
            raise unknown_name("split", given.split, SPLITS)
        episode = _storable(given.episode, manifest.facts, place)
        if not isinstance(videos, Mapping) or set(videos) != set(manifest.facts.cameras):
            raise PrefkitError(
                f"Episode {place} should have an MP4 for each camera that its facts name, {manifest.facts.cameras}, "
                "and no other."
            )
        for camera, video in videos.items():
            if problem := video_problem(video, len(episode)):
                raise PrefkitError(f"Cannot store episode {place}: {problem} from the camera {camera}.")
        if episode.task not in manifest.tasks:
            self._add_task(episode)
        manifest.policies.setdefault(episode.policy, PolicyInfo(description=""))
        if self._target and not self._splits:
            check_fit(self._target, manifest)
            check_sample(self._target, manifest, episode, videos)
        if problem := next(task_problems(episode, manifest.tasks[episode.task]), None):
            raise PrefkitError(f"Cannot store episode {place}, of {episode.task}: {problem}.")
        if episode.task in self._watched or len(self._watched) < _WATCHED_TASKS:
            watched = self._watched.setdefault(episode.task, [])
            if len(watched) < _WATCHED:
                watched.append(copy.deepcopy(given.episode))
        videos = {camera: videos[camera] for camera in manifest.facts.cameras}
        return Recording(episode, self._split(episode, given.split, videos.values(), place), videos)

    def _add_task(self, episode: Episode) -> None:
        name, tasks = episode.task, self.manifest.tasks
        others = {*tasks, *(self._target.manifest.tasks if self._target else ())} - {name}
        if not task_name(name) or "," in name or task_name(name) in map(task_name, others):
            raise PrefkitError(f"{name!r} cannot name a task: it is empty, has a comma, or reads as another task.")
        if name not in self._tasks:
            raise PrefkitError(f"The task {name!r} has no instruction. Add to the tasks: {{{name!r}: 'a sentence'}}.")
        info = self._tasks[name]
        tasks[name] = numbered_task(info, episode) if isinstance(info, str) else info

    def _split(self, episode: Episode, split: str, videos: Iterable[bytes], place: str) -> str:
        """The split for an episode that was given for ``split``. Equal ones are never both in train and outside it."""
        if episode.episode_id in self._splits:
            raise PrefkitError(
                f"Episode {place} has the id of an earlier one in {self._splits[episode.episode_id]}. "
                "Ids come from content: leave it out, or tell the two apart by seed or attributes."
            )
        content = episode.steps_id()
        if episode.told_by_frames(split):
            content += "".join(hashlib.sha256(video).hexdigest() for video in videos)
        if (first := self._first_splits.setdefault(content, split)) != split and "train" in (first, split):
            self._moved.add(episode.episode_id)
            split = first
        self._splits[episode.episode_id] = split
        self._indexes[split][episode.episode_id] = (episode.task, len(episode))
        return split

    def report(self) -> None:
        """Call this after the last recording."""
        if not self._splits:
            raise PrefkitError("There are no episodes to write. Give at least one.")
        if self._moved:
            notice(f"{len(self._moved)} episodes equal an earlier one of another split, and are stored in that split.")
        for task, episodes in self._watched.items():
            for name in ("observations", "actions", "rewards"):
                if arrays := [np.asarray(a) for episode in episodes if (a := getattr(episode, name)) is not None]:
                    warn_of_lost_columns(f"the {name} of {task}", arrays)

    def rows(self, rows: Iterable[_Row], kind: type[_Row]) -> dict[str, list[_Row]]:
        """Pairs or queries, by the split of their episodes."""
        one, many = ("pair", "pairs") if kind is Pair else ("query", "queries")
        found: dict[str, dict[str, _Row]] = defaultdict(dict)
        for number, row in enumerate(rows):
            if not isinstance(row, kind) or isinstance(row, Pair) != (kind is Pair):
                raise PrefkitError(
                    f"{many} should be one flat list of {kind.__name__}, and item {number} is a {type(row).__name__}."
                )
            split = self._splits.get(row.episode_a, "train")
            problem = pair_problem(row, self._indexes[split])
            if problem and (copies := self._moved & {row.episode_a, row.episode_b}):
                problem += (
                    f". Episode {min(copies)} equals one in {self._splits[min(copies)]}, and equal episodes stay in "
                    f"one split. Leave out the {one}, or give both of its episodes for that split"
                )
            if not problem and row.pair_id in found[split]:
                fix = "give their mean label, or a second label set" if kind is Pair else "leave one out"
                problem = f"an earlier {one} has the same segments; {fix}"
            if problem:
                raise PrefkitError(f"Cannot store {one} {number}: {problem}.")
            if row.instruction != (sentence := self.manifest.tasks[row.task].instruction):
                raise PrefkitError(
                    f"The task {row.task!r} has two instructions, {row.instruction!r} and {sentence!r}. "
                    "Keep one, or make each a task of its own."
                )
            if isinstance(row, Pair):
                votes = None if row.votes is None else tuple(map(float, row.votes))
                row = replace(row, label=float(row.label), votes=votes)
            found[split][row.pair_id] = row
        return {split: list(group.values()) for split, group in found.items()}


def _storable(given: Episode, facts: Facts, place: str) -> Episode:
    """The episode with NumPy arrays of its own, as a source may read its next episode into those that it gave."""
    try:
        columns = {name: value for name in ARRAY_COLUMNS if (value := getattr(given, name)) is not None}
        arrays = {k: np.asarray(v, np.int32 if k == "value_steps" else np.float32).copy() for k, v in columns.items()}
        flags = {k: bool(v) for k in ("success", "terminated") if (v := getattr(given, k)) is not None}
        if facts.discrete_actions and "actions" in arrays and arrays["actions"].ndim == 1:
            arrays["actions"] = arrays["actions"][:, None]
        episode = replace(given, **arrays, **flags, attributes=copy.deepcopy(given.attributes))  # type: ignore[arg-type]
        problem = next(episode_problems(episode, facts), None)
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"it is not an Episode of numeric arrays ({error})"
    if problem:
        raise PrefkitError(f"Cannot store episode {place}: {problem}.")
    return episode


def warn_of_lost_columns(name: str, episodes: Sequence[NDArray[Any]] | NDArray[Any]) -> None:
    """``episodes`` are finite arrays of (steps, width) or (steps,), as they were given."""
    stride = 1 + len(episodes) * episodes[0].size // _SAMPLE
    given = [episode.reshape(len(episode), -1) for episode in episodes[::stride]]
    if all(np.can_cast(episode.dtype, np.float32) for episode in given):
        return
    sample = [episode.astype(np.float64) for episode in given]
    rows = np.concatenate(sample)
    middle = np.median(rows, axis=0)
    overall = np.quantile(np.abs(rows - middle), 0.95, axis=0, method="lower") * 2
    overall = np.where(overall > 0, overall, np.ptp(rows, axis=0))
    # A clock may differ by days between episodes, and still stand still within each.
    rising = np.all([(np.diff(episode, axis=0) > 0).all(axis=0) for episode in sample if len(episode) > 1], axis=0)
    within = np.median([np.ptp(episode, axis=0) for episode in sample], axis=0)
    change = np.where(rising & (within > 0), within, overall)
    coarse = change < _LEVELS * np.spacing(np.abs(middle).astype(np.float32))
    lost = coarse & (change > _NOISE * np.abs(middle)) & (rows != rows.astype(np.float32)).any(axis=0)
    if (columns := np.flatnonzero(lost)).size:
        first = columns[0]
        others = f", as in columns {', '.join(map(str, columns[1:8]))}" if columns.size > 1 else ""
        notice(
            f"warning: column {first} of {name} changes by about {change[first]:.2g} around {middle[first]:.6g}, "
            f"which is lost in the float32 that is stored{others}. "
            "If the changes matter, first subtract the column's starting value."
        )

"""Checks on what a user gives to be stored. Each refusal names the episode or the pair."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings import task_name
from data_cards.exchange.precision import warn_of_lost_columns
from data_cards.format.facts import ACTION_KINDS, LOG_PROB_KINDS, Facts
from data_cards.format.folders import SPLITS
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import TaskInfo, numbered_task
from data_cards.format.records import Episode, Pair, Query
from data_cards.format.schema import ARRAY_COLUMNS
from data_cards.store.validation import segment_problems, task_problems
from data_cards.store.video import video_problem

_Row = TypeVar("_Row", bound=Query)


def known_facts(given: Facts, cameras: list[str]) -> Facts:
    """A copy that names ``cameras``. What a reader would keep as unknown is here more likely a slip."""
    if not isinstance(given, Facts):
        raise PrefkitError(f"facts should be a data_cards.Facts, not a {type(given).__name__}.")
    facts = Facts.model_validate(given.model_dump() | {"cameras": cameras})
    if facts.model_extra:
        raise unknown_name("fact", min(facts.model_extra), Facts.model_fields)
    if facts.log_prob_kind not in (None, *LOG_PROB_KINDS):
        raise unknown_name("log_prob_kind", str(facts.log_prob_kind), LOG_PROB_KINDS)
    if facts.action_space and facts.action_space.kind not in ACTION_KINDS:
        raise unknown_name("kind of action space", facts.action_space.kind, ACTION_KINDS)
    return facts


def storable(given: Episode, split: str, facts: Facts, place: str) -> Episode:
    """The episode with NumPy arrays, whether it was given those, lists or tensors."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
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
        raise PrefkitError(f"Cannot store episode {place}: {problems[0]}.")
    return episode


class Splits:
    """Where each episode is stored. Equal ones are never both in ``train`` and outside it."""

    def __init__(self) -> None:
        self.homes: dict[str, tuple[str, str, int]] = {}
        """Each episode's split, task and length, by id."""
        self.moved: set[str] = set()
        """The ids of those that followed an equal episode into its split."""
        self._first: dict[str, str] = {}

    def add(self, episode: Episode, split: str, videos: Iterable[bytes], place: str) -> str:
        """The split in which to store an episode that was given for ``split``."""
        if episode.episode_id in self.homes:
            raise PrefkitError(
                f"Episode {place} has the id of an earlier one in {self.homes[episode.episode_id][0]}. "
                "Ids come from content: leave it out, or tell the two apart by seed or attributes."
            )
        content = episode.steps_id()
        if episode.still or split == "test_swapped":  # A swapped twin differs from its original only in its frames.
            content += "".join(hashlib.sha256(video).hexdigest() for video in videos)
        if (first := self._first.setdefault(content, split)) != split and "train" in (first, split):
            self.moved.add(episode.episode_id)
            split = first
        self.homes[episode.episode_id] = (split, episode.task, len(episode))
        return split

    def report(self) -> None:
        if self.moved:
            notice(f"{len(self.moved)} episodes equal an earlier one of another split, and are stored in that split.")


def add_task(tasks: dict[str, TaskInfo], episode: Episode, given: Mapping[str, str | TaskInfo]) -> None:
    """Add the episode's task if it is new, and refuse an episode that does not fit its task."""
    if (name := episode.task) not in tasks:
        if not task_name(name) or "," in name or task_name(name) in map(task_name, tasks):
            raise PrefkitError(f"{name!r} cannot name a task: it is empty, has a comma, or reads as another task.")
        if name not in given:
            raise PrefkitError(f"The task {name!r} has no instruction. Add tasks={{{name!r}: 'a sentence'}}.")
        info = given[name]
        tasks[name] = numbered_task(info, episode) if isinstance(info, str) else info
    if problem := next(iter(task_problems(episode, tasks[name])), None):
        raise PrefkitError(f"Cannot store episode {episode.episode_id} of {name}: {problem}.")


def check_video(config: str, video: bytes, episode: Episode) -> None:
    if problem := video_problem(video, len(episode)):
        where = "" if config == "videos" else f" in {config}"
        raise PrefkitError(f"Cannot store episode {episode.episode_id}: {problem}{where}.")


def check_instructions(rows: Iterable[Query], tasks: Mapping[str, TaskInfo]) -> None:
    for pair in rows:
        if pair.instruction != (sentence := tasks[pair.task].instruction):
            raise PrefkitError(
                f"The task {pair.task!r} has two instructions, {pair.instruction!r} and {sentence!r}. "
                "Keep one, or make each a task of its own."
            )


def warn_of_rounding(episodes: Iterable[Episode]) -> None:
    arrays = defaultdict(list)
    for episode in episodes:
        for name in ("observations", "actions", "rewards"):
            if (array := getattr(episode, name)) is not None:
                arrays[f"the {name} of {episode.task}"].append(np.asarray(array))
    for name, group in arrays.items():
        warn_of_lost_columns(name, group)


def by_split(rows: Iterable[_Row], kind: type[_Row], splits: Splits) -> dict[str, list[_Row]]:
    homes = splits.homes
    one, many = ("pair", "pairs") if kind is Pair else ("query", "queries")
    indexes: dict[str, dict[str, tuple[str, int]]] = {split: {} for split in SPLITS}
    for name, (split, task, steps) in homes.items():
        indexes[split][name] = (task, steps)
    found: dict[str, dict[str, _Row]] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, kind) or isinstance(row, Pair) != (kind is Pair):
            raise PrefkitError(
                f"{many} should be one flat list of {kind.__name__}, and item {number} is a {type(row).__name__}."
            )
        split = homes[row.episode_a][0] if row.episode_a in homes else "train"
        problems = list(pair_problems(row)) or list(segment_problems(row, indexes[split]))
        if problems and (copies := splits.moved & {row.episode_a, row.episode_b}):
            problems[0] += (
                f". Episode {min(copies)} equals one in {homes[min(copies)][0]}, and equal episodes stay in one split. "
                f"Leave out the {one}, or give both of its episodes for that split"
            )
        if row.pair_id in found.setdefault(split, {}):
            fix = "give their mean label, or a second label set" if kind is Pair else "leave one out"
            problems.append(f"an earlier {one} has the same segments; {fix}")
        if problems:
            raise PrefkitError(f"Cannot store {one} {number}: {problems[0]}.")
        found[split][row.pair_id] = row
    return {split: list(group.values()) for split, group in found.items()}


def plain(pair: Pair) -> Pair:
    return replace(pair, label=float(pair.label), votes=None if pair.votes is None else tuple(map(float, pair.votes)))

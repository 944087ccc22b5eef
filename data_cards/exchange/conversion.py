"""An outside format's episodes as an :class:`EpisodeSource`: named columns, tasks, splits and MP4 videos."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.text import without_paths
from data_cards.base.threads import in_threads
from data_cards.exchange.formats.archive import Archive, Array, Clip, Take, chosen_cameras, plain_names, reading
from data_cards.exchange.settings import ImportSettings
from data_cards.exchange.source import EpisodeSource, Recording
from data_cards.format.facts import ActionSpace, Facts, discrete_space
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import NO_STATE, SOURCE_INDEX, Episode
from data_cards.store.append import whole_id
from data_cards.store.reader import Dataset
from data_cards.store.video import USUAL_FPS, encode_frames, scaled

_MOST_CHOICES = 32
"""In each column of integer actions. With more, they are a robot's degrees or servo ticks."""
_FEWEST_TO_SPLIT = 5
"""A new task with fewer episodes keeps all for training, as does one that would be left without a pair there."""


class Conversion(EpisodeSource):
    """Making one looks at every episode without decoding a frame, so that faults are found before the long work.

    Only episodes whose numbers never change have their frames hashed.
    """

    def __init__(self, archive: Archive, settings: ImportSettings, target: Dataset | None = None) -> None:
        """``target`` is the dataset that is appended to. The episodes that it has are passed over."""
        self._archive, self._settings, self._target = archive, settings, target
        if not archive.sentences:
            raise PrefkitError(f"{archive.path} holds no episodes.")
        with reading(f"episode {(first := next(iter(archive.sentences)))} of {archive.path}"):
            self._cameras = chosen_cameras(archive.take(first).cameras, settings.cameras)
        self._first = self._take(first)
        self._upside_down = archive.upside_down if settings.upside_down is None else settings.upside_down
        if self._upside_down is None and self._cameras:
            notice("LIBERO's frames are often upside down, and this file does not say. If so, add --upside-down.")
        stored = _stored_tasks(target) if target else {}
        self._stored: dict[int, str] = {}
        """The task under which the target has an episode's steps and rewards, by its number."""
        self._known: set[int] = set()
        """Those that it surely has. Without states, equal actions may have been taken in another scene."""
        contents, still, ranges = {}, set(), []
        for number in archive.sentences:
            with reading(f"episode {number} of {archive.path}"):
                self._check(take := self._take(number), number, first)
            contents[number] = (episode := as_episode(take, "", number)).steps_id()
            if episode.told_by_frames(settings.split):
                still.add(number)
            elif stored and (task := stored.get(whole_id(episode))):
                self._stored[number] = task
                if np.ptp(episode.observations, axis=0).any():
                    self._known.add(number)
            if take.actions.dtype.kind in "biu":
                ranges.append([episode.actions.min(axis=0), episode.actions.max(axis=0)])
        self._space = archive.facts.action_space
        if self._space is None and target:
            self._space = target.manifest.facts.action_space
        elif self._space is None and len(ranges) == len(contents) and not settings.absolute_actions:
            self._space = _implied_space(np.concatenate(ranges))
        self._tasks = self._named_tasks()
        contents |= {number: contents[number] + self._frames_id(number) for number in still}
        self._validation = self._held_back(contents)

    def tasks(self) -> dict[str, TaskInfo]:
        fields = self._state_fields(self._first.states) or [NO_STATE]
        actions = self._fields("action", self._first.actions, False)
        return {
            task: TaskInfo(instruction=sentence, observation_fields=fields, action_fields=actions)
            for task, sentence in self._tasks.values()
        }

    def facts(self) -> Facts:
        archive, settings = self._archive, self._settings
        name, environment = without_paths([archive.name, archive.environment])
        origin = f"the {archive.title} dataset {name}" + (f" of {environment}" if environment else "")
        terms = f"is under the licence {archive.license}" if archive.license else "states no licence. Ask its authors"
        changes: dict[str, Any] = {
            "cameras": list(self._cameras.values()),
            "fps": settings.fps or archive.facts.fps,
            "absolute_actions": settings.absolute_actions or archive.facts.absolute_actions,
            "citations": [f"Episodes: {origin}."],
            "licenses": [f"The source, {name}, {without_paths(terms)}."],
            "action_space": self._space,
            "robot_fields": self._state_fields(archive.robot_states) or None,
        }
        return Facts(**archive.facts.model_dump() | changes)

    def recordings(self) -> Iterator[Recording]:
        # One episode is given even if all are stored, so that other cameras or frame sizes are refused.
        numbers = [number for number in self._tasks if number not in self._known] or list(self._tasks)[:1]

        def converted(given: tuple[int, Take]) -> Recording:
            number, take = given
            videos = {plain: self._video(take.cameras[name], number) for name, plain in self._cameras.items()}
            split = "validation" if number in self._validation else self._settings.split
            return Recording(as_episode(take, self._tasks[number][0], number), split, videos=videos)

        takes = ((number, self._take(number)) for number in numbers)
        with progress("Importing episodes", len(numbers)) as advance:
            for recording in in_threads(converted, takes) if self._cameras else map(converted, takes):
                yield recording
                advance(1)

    def _take(self, number: int) -> Take:
        with reading(f"episode {number} of {self._archive.path}"):
            take = self._archive.take(number)
        if self._settings.cameras is None:
            return take
        return replace(take, cameras={name: clip for name, clip in take.cameras.items() if name in self._cameras})

    def _check(self, take: Take, number: int, first: int) -> None:
        """Refuse an episode that is unsound, has other parts than the first, or whose frames cannot be found."""
        steps, where = len(take.actions), f"Episode {number} of {take.file}"
        if not steps:
            raise PrefkitError(f"{where} has no steps. Take it out of the source.")
        counts = {name: len(rows) for name, rows in take.states.items()}
        for name, count in (counts | {name: clip.count for name, clip in take.cameras.items()}).items():
            if count not in (steps, steps + 1):
                raise PrefkitError(f"{where} has {count} of {name} for {steps} actions.")
        if len(set(counts.values())) > 1:
            raise PrefkitError(f"{where} has states of different lengths: {counts}.")
        for name, rows in {"rewards": take.rewards, "successes": take.successes}.items():
            if rows is not None and rows.size != steps:
                raise PrefkitError(f"{where} has {rows.size} {name} for {steps} actions.")
        for name, rows in {"action": take.actions, "rewards": take.rewards, **take.states}.items():
            if rows is not None and not np.isfinite(rows).all():
                raise PrefkitError(f"{where} holds NaN or infinity in {name}. Fix it, or take it out of the source.")
        if (shape := _shape(take)) != _shape(self._first):
            raise PrefkitError(f"In {take.file}, episode {number} has {shape}, and {first} has {_shape(self._first)}.")
        for clip in take.cameras.values():
            with reading(f"the frames of episode {number} in {clip.file}"):
                clip.check()

    def _state_fields(self, parts: Collection[str]) -> list[str]:
        states = self._first.states
        return [f for name, rows in states.items() if name in parts for f in self._fields(name, rows, len(states) > 1)]

    def _fields(self, name: str, rows: Array, prefixed: bool) -> list[str]:
        width, given = rows[0].size, self._archive.column_names.get(name, ())
        short = name.removeprefix("observation.")
        if len(given) != width or len(set(given)) != width:
            return [f"{short}_{column}" for column in range(width)]
        return [f"{short}.{column}" if prefixed else column for column in given]

    def _frames_id(self, number: int) -> str:
        digest = hashlib.sha256()
        for clip in self._take(number).cameras.values():
            for frame in _frames(clip, number):
                digest.update(frame.tobytes())
        return digest.hexdigest()

    def _named_tasks(self) -> dict[int, tuple[str, str]]:
        """Each episode's task and its instruction."""
        archive, settings = self._archive, self._settings
        known = {name: info.instruction for name, info in self._target.manifest.tasks.items()} if self._target else {}
        # A source without sentences goes on with the task that it was stored under, even if it has been renamed.
        stored = next((task for number, task in self._stored.items() if not archive.sentences[number]), "")
        task = settings.task or ("" if settings.instruction else stored)
        usual = known.get(task) or task or without_paths(archive.environment or archive.name)
        sentences = {number: settings.instruction or own or usual for number, own in archive.sentences.items()}
        distinct = list(dict.fromkeys(sentences.values()))
        if settings.task and len(distinct) > 1:
            raise PrefkitError(
                f"{archive.path} has {len(distinct)} tasks, such as {distinct[0]!r} and {distinct[1]!r}. "
                "Leave out --task, or make them one by adding --instruction."
            )
        names = {text: name for name, text in known.items()}
        names |= plain_names({text: text for text in distinct if text not in names}, taken=known)
        tasks = {number: (settings.task or names[sentence], sentence) for number, sentence in sentences.items()}
        return tasks | {number: (self._stored[number], known[self._stored[number]]) for number in self._known}

    def _held_back(self, contents: Mapping[int, str]) -> set[int]:
        """The episodes for validation. Each follows from its hash in ``contents``, so more episodes move none."""
        settings, own = self._settings, self._archive.validation
        if settings.split != "train":
            return set()
        if own is not None and "validation_fraction" not in settings.model_fields_set:
            trained = {content for number, content in contents.items() if number not in own}
            if copies := {number for number in own if contents.get(number) in trained}:
                notice(f"{len(copies)} of the source's validation episodes equal a training one, so they go to train.")
            return own - copies
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for number, (task, _) in self._tasks.items():
            groups[task][number] = contents[number]
        chosen, stored = set(), self._target.tasks("train") if self._target else []
        for task, group in groups.items():
            distinct = set(group.values())
            aside = {content for content in distinct if _share(content) < settings.validation_fraction}
            if task in stored or (len(distinct) >= _FEWEST_TO_SPLIT and len(distinct - aside) >= 2):
                chosen |= {number for number, content in group.items() if content in aside}
        if settings.validation_fraction and len(chosen) < 2 and not self._target:
            notice(
                f"{len(chosen)} of the {len(contents)} episodes fall in validation, too few for a pair, so accuracy "
                "cannot be measured. Append more episodes, or import again with a higher --validation-fraction."
            )
        return chosen

    def _video(self, clip: Clip, number: int) -> bytes:
        """The codecs release the interpreter's lock, so threads use every core."""
        fps, longest = self._settings.fps or self._archive.facts.fps or USUAL_FPS, self._settings.image_size
        # Episodes without states are told apart by their videos' bytes, and that release encoded them all.
        beside_old = self._target and self._target.manifest.versions.get("prefkit") == "0.1.0"
        with reading(f"the frames of episode {number} in {clip.file}"):
            if not (self._upside_down or beside_old) and (kept := clip.kept(fps, longest)):
                return kept
            frames = (scaled(frame, longest) for frame in _frames(clip, number))
            if self._upside_down:
                frames = (frame[::-1] for frame in frames)
            return encode_frames(frames, fps=fps)


def _frames(clip: Clip, number: int) -> Iterator[Array]:
    """A fault of the source is named here, before an encoder takes it for its own."""
    with reading(f"the frames of episode {number} in {clip.file}"):
        yield from clip.frames()


def _implied_space(actions: Array) -> ActionSpace | None:
    """That of integer ``actions`` (N, A), or ``None`` where they do not look like choices that count from 0."""
    if actions.min() < 0 or actions.max() >= _MOST_CHOICES:
        return None
    sizes = [int(largest) + 1 for largest in actions.max(axis=0)]
    notice(
        f"The actions are small integers, so they are taken as discrete, with {' by '.join(map(str, sizes))} choices. "
        "If they are amounts, import them with --absolute-actions."
    )
    return discrete_space(sizes)


def _shape(take: Take) -> str:
    parts = [f"{name} of width {rows[0].size}" for name, rows in {"action": take.actions, **take.states}.items()]
    return ", ".join(parts + sorted(take.cameras) + ([] if take.rewards is None else ["rewards"]))


def as_episode(take: Take, task: str, number: int) -> Episode:
    steps, won = len(take.actions), None if take.successes is None else np.flatnonzero(take.successes)
    states = [rows.reshape(len(rows), -1) for rows in take.states.values()]
    return Episode(
        task=task,
        policy="unknown",
        observations=np.hstack(states) if states else np.zeros((steps, 1)),
        actions=take.actions.reshape(steps, -1),
        rewards=None if take.rewards is None else take.rewards.ravel(),
        success=take.success if won is None else bool(won.size),
        success_step=int(won[0]) if won is not None and won.size else None,
        terminated=take.terminated,
        seed=take.seed,
        attributes={SOURCE_INDEX: number},
    )


def _share(content: str) -> float:
    """A number from 0 to 1 that is as good as random, and the same for the same ``content``."""
    return int.from_bytes(hashlib.sha256(content.encode()).digest()[:6]) / 2**48


def _stored_tasks(dataset: Dataset) -> dict[str, str]:
    """Each episode's task, by a hash of its content without that."""
    episodes = (e for split in dataset.splits for e in dataset.iter_episodes(split, arrays=["observations", "rewards"]))
    return {whole_id(replace(episode, task="")): episode.task for episode in episodes}

"""An outside format's episodes as an :class:`EpisodeSource`: named columns, tasks, splits and H.264 videos."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from data_cards.base import limits
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import random_stream
from data_cards.base.text import without_paths
from data_cards.exchange.formats.archive import (
    Archive,
    Array,
    Clip,
    Take,
    chosen_cameras,
    discrete_space,
    plain_names,
    reading,
)
from data_cards.exchange.source import EpisodeSource, Recording
from data_cards.format.facts import Facts
from data_cards.format.imports import ImportSettings
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import NO_STATE, SOURCE_INDEX, Episode
from data_cards.store.video import USUAL_FPS, encode_frames, scaled, video_problem

_MOST_CHOICES = 32
"""In each part of an action that is stored as integers. With more, they are a robot's degrees or servo ticks."""


class Conversion(EpisodeSource):
    """Making one looks at every episode without decoding a frame, so that faults are found before the long work.

    Only episodes that differ in nothing else have their frames compared.
    """

    def __init__(self, archive: Archive, settings: ImportSettings) -> None:
        self._archive, self._settings = archive, settings
        if not archive.sentences:
            raise PrefkitError(f"{archive.path} holds no episodes.")
        self._tasks = _tasks(archive, settings)
        with reading(f"episode {(first := next(iter(archive.sentences)))} of {archive.path}"):
            self._cameras = chosen_cameras(archive.take(first).cameras, settings.cameras)
        self._first = self._take(first)
        self._upside_down = archive.upside_down if settings.upside_down is None else settings.upside_down
        if self._upside_down is None and self._cameras:
            notice("LIBERO's frames are often upside down, and this file does not say. If so, add --upside-down.")
        contents, still, largest = {}, set(), []
        for number, (task, _) in self._tasks.items():
            if (shape := _shape(take := self._take(number))) != _shape(self._first):
                raise PrefkitError(
                    f"In {take.file}, episode {number} has {shape}, and {first} has {_shape(self._first)}."
                )
            for clip in take.cameras.values():
                with reading(f"the frames of episode {number} in {clip.file}"):
                    clip.check()
            contents[number] = (episode := _episode(take, task, number)).steps_id()
            if episode.still:
                still.add(number)
            if take.actions.dtype.kind in "biu" and take.actions.min() >= 0:
                largest.append(episode.actions.max(axis=0))
        self._space = archive.facts.action_space
        if self._space is None and len(largest) == len(contents) and not settings.absolute_actions:
            sizes = [int(choice) + 1 for choice in np.max(largest, axis=0)]
            if max(sizes) <= (limits.DISCRETE_ACTIONS if len(sizes) == 1 else _MOST_CHOICES):
                self._space = discrete_space(sizes)
        uses = Counter(contents.values())
        contents |= {n: contents[n] + self._frames_id(n) for n in still if uses[contents[n]] > 1}
        self._validation = self._held_back(contents)

    def tasks(self) -> dict[str, TaskInfo]:
        states = self._first.states
        prefixed = len(states) > 1
        fields = [field for name, rows in states.items() for field in self._fields(name, rows, prefixed)] or [NO_STATE]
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
        }
        return Facts(**archive.facts.model_dump() | changes)

    def recordings(self) -> Iterator[Recording]:
        with progress("Importing episodes", len(self._tasks)) as advance:
            for number, (task, _) in self._tasks.items():
                take = self._take(number)
                videos = {plain: self._video(take.cameras[name], number, take) for name, plain in self._cameras.items()}
                split = "validation" if number in self._validation else self._settings.split
                yield Recording(_episode(take, task, number), split, videos)
                advance(1)

    def _take(self, number: int) -> Take:
        with reading(f"episode {number} of {self._archive.path}"):
            take = self._archive.take(number)
            steps, where = len(take.actions), f"Episode {number} of {take.file}"
        if self._settings.cameras is not None:
            take = replace(take, cameras={name: clip for name, clip in take.cameras.items() if name in self._cameras})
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
                raise PrefkitError(f"{where} holds NaN or infinity in {name}. Mend it, or take it out of the source.")
        return take

    def _fields(self, name: str, rows: Array, prefixed: bool) -> list[str]:
        width, given = rows[0].size, self._archive.column_names.get(name, ())
        short = name.removeprefix("observation.")
        if len(given) != width or len(set(given)) != width:
            return [f"{short}_{column}" for column in range(width)]
        return [f"{short}.{column}" if prefixed else column for column in given]

    def _frames_id(self, number: int) -> str:
        digest = hashlib.sha256()
        for clip in self._take(number).cameras.values():
            with reading(f"the frames of episode {number} in {clip.file}"):
                for frame in clip.frames():
                    digest.update(frame.tobytes())
        return digest.hexdigest()

    def _held_back(self, contents: Mapping[int, str]) -> set[int]:
        """A share of each task's distinct episodes, with their copies.

        It is two or more, to make a pair, if three are left to train on. Equal episodes have equal ``contents``.
        """
        settings, own = self._settings, self._archive.validation
        if settings.split != "train":
            return set()
        if own is not None and "validation_fraction" not in settings.model_fields_set:
            trained = {content for number, content in contents.items() if number not in own}
            if copies := {number for number in own if contents.get(number) in trained}:
                notice(f"{len(copies)} of the source's validation episodes equal a training one, so they go to train.")
            return own - copies
        groups: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for number, (task, _) in self._tasks.items():
            groups[task][contents[number]] = None
        chosen = set()
        for task, distinct in groups.items():
            count = max(round(settings.validation_fraction * len(distinct)), 2)
            if settings.validation_fraction and len(distinct) - count > 2:
                chosen.update(random_stream("validation", task).choice(list(distinct), count, replace=False).tolist())
        return {number for number, content in contents.items() if content in chosen}

    def _video(self, clip: Clip, number: int, take: Take) -> bytes:
        with reading(f"the frames of episode {number} in {clip.file}"):
            frames = (scaled(frame, self._settings.image_size) for frame in clip.frames())
            if self._upside_down:
                frames = (frame[::-1] for frame in frames)
            video = encode_frames(frames, fps=self._settings.fps or self._archive.facts.fps or USUAL_FPS)
        if problem := video_problem(video, len(take.actions)):
            raise PrefkitError(f"In {clip.file}, episode {number} cannot be imported: once decoded, {problem}.")
        return video


def _shape(take: Take) -> str:
    widths = {name: rows[0].size for name, rows in {"action": take.actions, **take.states}.items()}
    return ", ".join(
        [
            *(f"{name} of width {width}" for name, width in widths.items()),
            *sorted(take.cameras),
            *([] if take.rewards is None else ["rewards"]),
        ]
    )


def _episode(take: Take, task: str, number: int) -> Episode:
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


def _tasks(archive: Archive, settings: ImportSettings) -> dict[int, tuple[str, str]]:
    """Each episode's task and its instruction."""
    usual = without_paths(archive.environment or archive.name)
    sentences = {n: settings.instruction or own or settings.task or usual for n, own in archive.sentences.items()}
    distinct = list(dict.fromkeys(sentences.values()))
    if settings.task and len(distinct) > 1:
        raise PrefkitError(
            f"{archive.path} has {len(distinct)} tasks, such as {distinct[0]!r} and {distinct[1]!r}. "
            "Leave out --task, or make them one by adding --instruction."
        )
    names = dict.fromkeys(distinct, settings.task) if settings.task else plain_names({text: text for text in distinct})
    return {number: (names[sentence], sentence) for number, sentence in sentences.items()}

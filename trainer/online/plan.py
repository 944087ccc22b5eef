"""What an online run starts from."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.files import read_json
from data_cards.base.plugins import code_digest
from data_cards.format.facts import GeneratorInfo, SimulatorInfo
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.manifest import MANIFEST, TEACHERS_LENGTHS
from data_cards.format.records import NO_STATE, Pair
from data_cards.store.reader import Dataset, open_dataset
from datagen.online import recording_simulator, scratch_manifest
from datagen.registry import is_simulator, load_simulator
from trainer.online.settings import PERSON, OnlineSettings
from trainer.runs.folder import CONFIG
from trainer.runs.sources import choose_dataset, file_hashes, free_name, training_pairs, training_tasks

GATHERED = "data"
"""The folder, in a run's, of the dataset that the run grows."""


@dataclass(frozen=True)
class OnlinePlan:
    settings: OnlineSettings
    source: Dataset
    """What the run's own dataset begins as. From scratch, it has no files."""
    files: dict[str, str]
    name: str
    """That of the label set of the new answers. The policy of round 3 is stored as ``NAME-003``."""

    @property
    def task(self) -> str:
        return "".join(self.settings.tasks or ())

    @property
    def simulator(self) -> SimulatorInfo:
        return recording_simulator(_simulator(self.source), self.source.manifest.tasks[self.task])


def plan_online(settings: OnlineSettings, folder: Path) -> OnlinePlan:
    """A run that has its own dataset goes on with that, whatever has become of the one that it began with."""
    _check_teacher(settings := settings.resolved())
    config = read_json(folder / CONFIG, "Restore it.") if (folder / CONFIG).exists() else None
    if config and "answers" not in config["model"]:
        raise PrefkitError(f"{folder} was started by an earlier prefkit. Start again in another --out.")
    if config and (folder / GATHERED / MANIFEST).exists():
        return OnlinePlan(settings, open_dataset(folder / GATHERED), config["files"], config["model"]["answers"])
    plan = _from_data(settings) if settings.data or not settings.from_scratch else _from_scratch(settings, folder)
    if plan.settings.segment_length > plan.settings.episode_length:
        raise PrefkitError("--segment-length is longer than an episode. Lower it, or raise --episode-length.")
    return plan


def _check_teacher(settings: OnlineSettings) -> None:
    """A teacher that fails later ends the run with what it has, so what is wrong from the start is refused now."""
    settings.check_teacher()
    if isinstance(settings.teacher, str) and ":" in settings.teacher:
        code_digest(settings.teacher, runs_here=True)
    if settings.endpoint is not None:
        from annotators.teachers.vlm.server import Endpoint

        Endpoint(settings.endpoint)


def _from_scratch(settings: OnlineSettings, folder: Path) -> OnlinePlan:
    if settings.tasks is None or len(settings.tasks) != 1 or settings.labels:
        raise PrefkitError(
            "Without --data, online learning takes one Meta-World task and no --labels. "
            "Name it, as in --tasks drawer-open."
        )
    if settings.episode_length > limits.EPISODE_LENGTH:
        raise PrefkitError(f"--episode-length has a limit of {limits.EPISODE_LENGTH} in Meta-World.")
    possible = math.comb(settings.round_episodes, 2) * (settings.episode_length // settings.segment_length) ** 2
    if 0 < possible * settings.rounds < settings.total:
        raise PrefkitError(f"These rounds make only {possible * settings.rounds} --queries. Raise --round-episodes.")
    shared = settings.model_dump(include={"teacher", "segment_length", "episode_length", "seed"})
    generator = GeneratorInfo(name="metaworld", settings={"online": True, **shared})
    if settings.teacher not in ("vlm", PERSON):  # A model's flags may name private paths.
        generator.command = settings.command(f"pref-train {settings.method}")
    source = Dataset(folder / GATHERED, scratch_manifest(settings.tasks[0], generator))
    return OnlinePlan(settings.model_copy(update={"tasks": tuple(source.manifest.tasks)}), source, {}, DEFAULT_LABELS)


def _from_data(settings: OnlineSettings) -> OnlinePlan:
    dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    simulator, (task, *others) = _simulator(dataset), training_tasks(dataset, settings.tasks)
    if others:
        raise PrefkitError(
            f"A run learns one task online, and has {task}, {', '.join(others)} to choose from. "
            f"Name one, as in --tasks {shlex.quote(task)}."
        )
    if dataset.manifest.tasks[task].observation_fields == [NO_STATE]:
        raise PrefkitError(
            f"A run learns online from states, and {task} has none. Use pref-train improve on its frames."
        )
    labels = settings.labels and dataset.label_set(settings.labels)
    chosen: dict[str, Any] = {"data": source, "tasks": (task,), "labels": labels}
    if "episode_length" not in settings.model_fields_set:
        cut = [len(episode) for episode in dataset.iter_episodes(tasks=[task], arrays=()) if not episode.terminated]
        chosen["episode_length"] = max(cut) if cut else _horizon(simulator)
    if "segment_length" not in settings.model_fields_set:
        sets = [labels] if labels else dataset.label_sets
        pairs = next(filter(None, (dataset.pairs("train", name, tasks=[task]) for name in sets)), None)
        lengths = [max(pair.lengths) for pair in pairs or dataset.queries(tasks=[task])] or [settings.segment_length]
        chosen["segment_length"] = min(median_low(lengths), chosen.get("episode_length", settings.episode_length))
    if labels:
        _check_labels(dataset, labels, training_pairs(dataset, labels, [task]), settings)
    taken = [*dataset.label_sets, *(policy.rpartition("-")[0] for policy in dataset.manifest.policies)]
    name = free_name(PERSON if settings.teacher == PERSON else "loop", taken)
    files = file_hashes(dataset, ["episodes", *([label_config(labels)] if labels else [])])
    return OnlinePlan(settings.model_copy(update=chosen), dataset, files, name)


def _check_labels(dataset: Dataset, labels: str, pairs: Sequence[Pair], settings: OnlineSettings) -> None:
    """One reward is fitted to them and to the new answers."""
    if dataset.aspects(labels):
        raise PrefkitError(f"{labels!r} has answers by aspect, and the judge gives one overall. Leave out --labels.")
    rules = dataset.manifest.compared_lengths(dataset.manifest.label_sets[labels])
    rules.add(TEACHERS_LENGTHS.get(str(settings.teacher), "unknown"))
    if settings.lengths is None and len(rules) > 1 and any(pair.length_b for pair in pairs):
        raise PrefkitError(
            f"Segments differ in length, and the judge of {labels!r} may compare those otherwise than this one. "
            "Add --lengths sum if length counts, or --lengths mean if it does not."
        )


def _horizon(info: SimulatorInfo) -> int:
    simulator = load_simulator(info.name, info.arguments)
    simulator.require()
    simulator.close()
    return simulator.horizon


def _simulator(dataset: Dataset) -> SimulatorInfo:
    if (simulator := dataset.manifest.facts.simulator) and is_simulator(simulator.name):
        return simulator
    root = shlex.quote(str(dataset.root))
    raise PrefkitError(
        f"{dataset.root} names no simulator to roll a policy out in. Do each round by hand:\n"
        f"  pref-gen propose {root}\n"
        f"  pref-gen label {root} --name me --labels queries\n"
        f"  pref-train improve --data {root} --labels me\n"
        "Then record that policy's episodes on your robot, and add them before the next round:\n"
        f"  pref-gen import RECORDINGS --out {root} --append"
    )

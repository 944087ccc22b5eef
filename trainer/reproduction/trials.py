"""The runs of a table: their commands and folders, and the jobs that train them here or on other machines."""

import functools
import hashlib
import io
import json
import platform
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from data_cards.base.console import progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, write_atomically, write_json
from data_cards.base.plugins import code_digest
from data_cards.base.settings import flag
from data_cards.format.manifest import MANIFEST
from data_cards.store.reader import open_dataset
from datagen.cluster import choose_pool
from datagen.workers import Job, worker_count
from trainer.core.devices import choose_device, has_fast_bfloat16, sharers
from trainer.core.loop import sharing
from trainer.core.memory import GpuMemoryError
from trainer.core.settings import RunSettings
from trainer.reproduction.tables import Entry, Labels, Metrics
from trainer.runs.folder import CHECKPOINT, CONFIG, METRICS, WEIGHTS, Run, changed_file, open_run, weights_digest
from trainer.training import train

HARDWARE, ORDER, _LOG, _MEASURES = "hardware.txt", "order.csv", "log.txt", "measures.json"
DATA_PACKAGES = ("data_cards", "annotators", "datagen")
_ON_EVERY_NODE = ("numpy", "torch", "transformers", "metaworld", "mujoco")
Codes = Mapping[str | None, str]
"""What :func:`run_code` gave for each plug-in, and for none, when the table was begun."""
Files = Mapping[str, bytes]
Measure = Callable[[Run], Metrics] | None


@dataclass(frozen=True)
class Trial:
    """An entry with one seed, in the folder ``root``."""

    entry: Entry
    seed: int
    root: Path
    codes: Codes

    @property
    def data(self) -> Path | None:
        return self.root / self._typed_data if self._typed_data else None

    def of(self, entry: Entry) -> "Trial":
        return replace(self, entry=entry)

    @property
    def reward(self) -> "Trial | None":
        return self.of(self.entry.reward) if self.entry.reward else None

    @property
    def label_sets(self) -> list[Labels]:
        """Its own, after the one that it extends."""
        own = self.entry.labels
        return [labels for labels in (own and own.extends, own) if labels]

    @property
    def earlier(self) -> list["Trial"]:
        """The runs whose results it takes."""
        entries = [*(labels.ranked_by for labels in self.label_sets), self.entry.reward]
        return [self.of(entry) for entry in entries if entry]

    @property
    def command(self) -> str:
        """What trains it when typed in ``root``, after its ``preparation``."""
        settings = self._settings(data=self._typed_data, reward=self.reward and self.reward._typed_folder)
        return settings.command(f"pref-train {settings.method}")

    @property
    def preparation(self) -> list[str]:
        """The commands that make its label sets and earlier runs, given the dataset as generated."""
        commands = []
        for trial in self.earlier:
            commands += [*trial.preparation, f"{trial.command} --out {trial._typed_folder}"]
        for labels in self.label_sets:
            flags = {"name": labels.name_for(self.seed)} | labels.settings_for(self.seed)
            if labels.ranked_by:
                ranker = self.of(labels.ranked_by)._typed_folder
                flags["order"] = f"{ranker}/{ORDER}"
                commands.append(f"pref-train rank {ranker} --out {flags['order']}")
            words = (word for name, value in flags.items() for word in (flag(name), str(value)))
            commands.append(f"pref-gen annotate {self._typed_data} {shlex.join(words)}")
        return list(dict.fromkeys(commands))

    @property
    def folder(self) -> Path:
        """Tables that ask for the same run share it. Other code, data, settings or earlier runs make another run."""
        made = [self.command, self.codes[self.entry.settings.plugin], bool(self.entry.measure), *self.preparation]
        digest = hashlib.sha256(repr([*made, *(trial.folder.name for trial in self.earlier)]).encode())
        source = "online" if self.entry.data is None else self.entry.data.name
        return self.root / "runs" / f"{source}-{self.entry.settings.method}-{self.seed}-{digest.hexdigest()[:8]}"

    def settings(self, device: str) -> RunSettings:
        data, reward = self.data and str(self.data.resolve()), self.reward and str(self.reward.folder.resolve())
        return self._settings(data=data, reward=reward, device=device)

    def finished(self) -> Run | None:
        """Its run, if that is whole. One that read other data or another reward than is now in ``root`` is an error."""
        if not all((self.folder / name).exists() for name in (HARDWARE, METRICS)):
            return None
        run = open_run(self.folder)
        if self.data is not None and (self.data / MANIFEST).exists() and changed_file(run, open_dataset(self.data)):
            raise PrefkitError(f"{self.data} has changed since {run.path} was trained. Delete that run.")
        reward = self.reward and self.reward.finished()
        if reward and weights_digest(reward) != run.config["files"]["reward"]:
            raise PrefkitError(f"{reward} has changed since {run.path} was trained on it. Delete {run.path}.")
        measured = json.loads((self.folder / _MEASURES).read_bytes()) if self.entry.measure else {}
        return replace(run, metrics=run.metrics | measured)

    def _settings(self, **given: object) -> RunSettings:
        given |= {"seed": self.seed, "labels": self.entry.labels and self.entry.labels.name_for(self.seed)}
        return self.entry.settings.model_copy(update={name: v for name, v in given.items() if v is not None})

    @property
    def _typed_data(self) -> str | None:
        return f"data/{self.entry.data.name}" if self.entry.data else None

    @property
    def _typed_folder(self) -> str:
        """Unlike ``folder``, it stays the same when the code is edited, so that commands can be compared."""
        return "runs/" + re.sub(r"[^\w.]+", "-", self.command.removeprefix("pref-train ")).strip("-")


def stages(trials: Iterable[Trial]) -> list[list[Trial]]:
    """The unfinished ones of ``trials`` and of what they need, each once, in groups that can be trained in turn."""
    due = {trial.folder: trial for trial in trials if not trial.finished()}
    if not due:
        return []
    before = stages(earlier for trial in due.values() for earlier in trial.earlier)
    planned = {trial.folder for stage in before for trial in stage}
    return [*before, [trial for folder, trial in due.items() if folder not in planned]]


@functools.cache
def package_digest(*packages: str) -> str:
    """The SHA-256 of the source files of prefkit's ``packages``. Its version stays the same through many edits."""
    files = (path for package in packages for path in (Path(__file__).parents[2] / package).rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".vert", ".frag"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def run_code(plugin: str | None) -> str:
    """A hash of the code that trains a run: prefkit's, and that of the user's loss or score."""
    return package_digest(*DATA_PACKAGES, "trainer") + (code_digest(plugin) if plugin else "")


def train_trials(trials: Sequence[Trial], device: str, where: Mapping[str, Any]) -> None:
    """Runs of one dataset follow each other, so that a worker can share its cloning and its frames among them."""
    gpus = int(device != "cpu")
    if gpus and where["executor"] == "local" and where["workers"] is None:
        where = {**where, "workers": min(sharers(device), worker_count(None))}
    named = {f"`{trial.command}`": trial for trial in sorted(trials, key=lambda trial: str(trial.data))}
    datasets = {folder: open_dataset(folder).manifest for folder in {trial.data for trial in trials} if folder}
    with choose_pool(**where, packages=_ON_EVERY_NODE) as pool, progress("Training runs", len(trials)) as advance:
        sent = {} if pool.shares_disk else {f: pool.share(_read(f, [MANIFEST, *datasets[f].files])) for f in datasets}
        jobs: list[Job[Any]] = []
        for name, trial in named.items():
            key = hashlib.sha256((trial.data / MANIFEST).read_bytes()).hexdigest() if trial.data else ""
            given = trial.settings(device), trial.codes, key, trial.entry.measure, name
            if pool.shares_disk:
                jobs.append(Job(name, _train, (trial.folder, *given), gpus))
            else:
                data = sent[trial.data] if trial.data else {}
                reward = _read(trial.reward.folder, [CONFIG, WEIGHTS, METRICS]) if trial.reward else {}
                jobs.append(Job(name, _train_elsewhere, (data, reward, *given), gpus))
        for job, files in pool.run(jobs):
            if not pool.shares_disk:
                _store(named[job.name], files)
            advance(1)


def _train(folder: Path, settings: RunSettings, codes: Codes, dataset: str, measure: Measure, name: str) -> None:
    """Train a run in ``folder``, or finish it. ``dataset`` is equal for runs whose data is."""
    log = io.StringIO()
    try:
        if run_code(settings.plugin) != codes[settings.plugin]:
            raise PrefkitError("The code was edited meanwhile, or a node has another copy of it. Run this again.")
        with sharing(dataset), redirect_stderr(log):
            run = train(settings, folder, resume=True)
            if measure:
                write_json(folder / _MEASURES, measure(run))
    except GpuMemoryError:
        raise PrefkitError(
            f"The GPU's memory ran out in {name}. Finished work is kept: "
            "run this again with fewer --workers, or with --device cpu."
        ) from None
    except PrefkitError as error:
        raise PrefkitError(f"{name} failed, and finished runs are kept. {error}") from None
    write_atomically(folder / _LOG, log.getvalue().encode())
    write_atomically(folder / HARDWARE, _hardware(choose_device(settings.device)).encode())


def _train_elsewhere(data: Files, reward: Files, settings: RunSettings, *rest: Any) -> Files:
    """The job of a worker that shares no disk with us: the dataset's and reward's files in, and the run's files out."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "run")
        for setting, files in (("data", data), ("reward", reward)):
            for path, content in files.items():
                write_atomically(Path(name, setting, path), content)
            if files:
                settings = settings.model_copy(update={setting: str(Path(name, setting))})
        _train(folder, settings, *rest)
        made = (path for path in folder.rglob("*") if path.is_file() and STATE_FOLDER not in path.parts)
        return _read(folder, [str(path.relative_to(folder)) for path in made])


def _read(folder: Path, names: Sequence[str]) -> Files:
    return {name: (folder / name).read_bytes() for name in names}


def _store(trial: Trial, files: Files) -> None:
    """Write a run that was trained elsewhere, as if it had been trained here."""
    config = json.loads(files[CONFIG])
    config["settings"] |= trial.settings("auto").model_dump(include={"data", "reward"})
    (trial.folder / CHECKPOINT).unlink(missing_ok=True)
    write_json(trial.folder / CONFIG, config)
    for path in sorted(files.keys() - {CONFIG}, key=lambda path: (path == HARDWARE, path == METRICS)):
        write_atomically(trial.folder / path, files[path])


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    precision = "bfloat16" if has_fast_bfloat16("cpu") else "float32 only"
    return f"{named[1] if named else platform.machine()} ({precision}), {torch.get_num_threads()} thread"

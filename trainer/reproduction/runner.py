"""Making a table: the datasets that it lacks, then the runs and their label sets, here or on a cluster."""

import functools
import hashlib
import io
import itertools
import json
import os
import platform
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, Literal

import torch

import datagen
from data_cards import PrefkitError, open_dataset
from data_cards.base import limits
from data_cards.base.console import notice, progress
from data_cards.base.errors import unknown_name
from data_cards.base.files import STATE_FOLDER, locked, write_atomically, write_json, writing
from data_cards.base.plugins import code_digest
from data_cards.base.settings import check_range
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import MANIFEST
from datagen.cluster import choose_pool
from datagen.workers import Job, worker_count
from trainer import RunSettings, rank_pairs, train
from trainer.core.devices import choose_device, has_fast_bfloat16, sharers
from trainer.core.loop import sharing
from trainer.core.memory import GpuMemoryError
from trainer.policies.plan import add_teacher_labels
from trainer.policies.scores import load_score
from trainer.reproduction import few_labels, ppl, recouple, steering
from trainer.reproduction.tables import HARDWARE, MEASURES, ORDER, Data, Entry, Measure, Trial, stages
from trainer.rewards.losses import load_loss
from trainer.runs.folder import CHECKPOINT, CONFIG, METRICS, WEIGHTS

_POLICY_TABLES = few_labels.TABLES | ppl.TABLES
TABLES = recouple.TABLES | steering.TABLES | _POLICY_TABLES
_DATA_PACKAGES = ("data_cards", "annotators", "datagen")
_ON_EVERY_NODE = ("numpy", "torch", "transformers", "metaworld", "mujoco")
_Files = Mapping[str, bytes]


def reproduce(
    table: str,
    out: str | os.PathLike[str] = "runs/reproduce",
    *,
    quick: bool = False,
    seeds: int | None = None,
    rows: Sequence[str] = (),
    losses: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    executor: Literal["local", "ray"] = "local",
    address: str | None = None,
) -> dict[str, Any]:
    """Make ``table`` in ``out``, or finish it, and return what its JSON file holds.

    ``rows`` limits the work to the rows that are so named, or else have words that start so. Each of ``losses``, as
    ``module:callable``, adds a method: a reward loss where reward models are compared, or else a policy score.
    """
    from trainer.reproduction.report import write_report  # Workers load this module, and need no plots.

    if table not in TABLES:
        raise unknown_name("table", table, TABLES)
    if seeds is not None:
        check_range("--seeds", seeds, 1, limits.TABLE_SEEDS)
    rows, losses = ([given] if isinstance(given, str) else list(dict.fromkeys(given)) for given in (rows, losses))
    for loss in losses:
        (load_score if table in _POLICY_TABLES else load_loss)(loss)
    where: dict[str, Any] = {"executor": executor, "address": address, "workers": workers}
    if choose_pool(**where).shares_disk:
        device = str(choose_device(device))
    elif device not in ("auto", "cpu", "cuda"):
        raise PrefkitError(f"On a cluster, --device is cpu or cuda, not {device!r}.")
    plan, root = TABLES[table], Path(out).expanduser() / ("quick" if quick else "")
    entries = list(plan.entries(quick, losses))
    wanted, count = _chosen_rows(entries, rows), seeds or (1 if quick else None)
    codes = {plugin: _run_code(plugin) for plugin in (None, *losses)}
    trials = [Trial(entry, seed, root, codes) for entry in entries for seed in plan.seeds_of(entry, count)]
    words = [table, *(["--quick"] if quick else []), *(["--seeds", str(seeds)] if seeds else [])]
    words += [word for loss in losses for word in ("--loss", loss)]
    with locked(root), writing(f"to {root}"):
        due = stages(trial for trial in trials if trial.entry.row in wanted)
        for folder, data in {trial.data: trial.entry.data for stage in due for trial in stage}.items():
            if folder and data:
                _generate(data, folder, where)
        for stage in filter(None, due):
            _annotate(stage)
            _train_trials(stage, "cpu" if device == "auto" else device, where)
        return write_report(root, table, plan, trials, f"pref-train reproduce {shlex.join(words)}")


def _chosen_rows(entries: Sequence[Entry], starts: Sequence[str]) -> set[str]:
    plain = {entry.row: entry.row.replace("`", "").casefold() for entry in entries}
    chosen = set() if starts else set(plain)
    for start in starts:
        typed = start.replace("`", "").strip().casefold()
        exact = {row for row in plain if plain[row] == typed}
        if not (matches := exact or {row for row in plain if f" {typed}" in f" {plain[row]}"}):
            raise PrefkitError(f"No row of this table matches {start!r}. Choose from: {'; '.join(plain)}.")
        chosen |= matches
    return chosen


def _generate(data: Data, folder: Path, where: Mapping[str, Any]) -> None:
    """Make the dataset or finish it. One that a table made with other code or settings is set aside."""
    notice(f"Preparing the dataset {folder}.")
    settings = data.kind(**data.settings, seed=data.seed)
    stamp, made = folder / STATE_FOLDER / "code", (_package_digest(*_DATA_PACKAGES) + settings.command("")).encode()
    if (folder / MANIFEST).exists() and not stamp.exists():
        raise PrefkitError(f"{folder} holds a dataset that reproduce did not make. Move it, or choose another --out.")
    if stamp.exists() and stamp.read_bytes() != made:
        aside = next(path for n in itertools.count(1) if not (path := Path(f"{folder}.stale-{n}")).exists())
        with locked(folder):
            folder.rename(aside)
        notice(f"{folder} was made with other code or settings, so it is made again. The old one is now {aside}.")
    write_atomically(stamp, made)
    dataset = getattr(datagen, f"generate_{data.simulator}")(settings, folder, **where)
    for teacher in data.teachers:
        if teacher not in dataset.manifest.label_sets:
            add_teacher_labels(folder, teacher, {"teacher": teacher})
    if data.dense_pairs:
        for labels in ("regret", *data.teachers):
            _add_dense_labels(folder, labels, data.dense_pairs)


def _add_dense_labels(folder: Path, labels: str, count: int) -> None:
    """Make ``LABELS-dense``: an exact teacher's first ``count`` training pairs, and its validation pairs."""
    dataset, name = open_dataset(folder), f"{labels}-dense"
    sets = dataset.manifest.label_sets
    info = sets[labels].model_copy(update={"dense": True, "settings": {f"first_pairs_of_{labels}": count}})
    if sets.get(name) != info:
        pairs = [("train", dataset.pairs("train", labels)[:count]), ("validation", dataset.pairs("validation", labels))]
        with edit_dataset(folder) as draft:
            draft.add_labels(name, info, pairs, replace=True)


def _annotate(trials: Sequence[Trial]) -> None:
    """Make their label sets, whatever has those names now. A teacher gives the same answers each time."""
    sets = {(t.data, labels.name_for(t.seed)): (t, labels) for t in trials for labels in t.label_sets if t.data}
    for (folder, name), (trial, labels) in sets.items():
        notice(f"Making the label set {name}.")
        settings = labels.settings_for(trial.seed)
        if labels.ranked_by:
            ranker = trial.of(labels.ranked_by).folder
            settings["order"] = ranker / ORDER
            rank_pairs(ranker, data=folder, out=settings["order"])
        add_teacher_labels(folder, name, settings)


@functools.cache
def _package_digest(*packages: str) -> str:
    """The SHA-256 of the source files of prefkit's ``packages``. Its version stays the same through many edits."""
    files = (path for package in packages for path in (Path(__file__).parents[2] / package).rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".vert", ".frag"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _run_code(plugin: str | None) -> str:
    """A hash of the code that trains a run: prefkit's, and that of the user's loss or score."""
    return _package_digest(*_DATA_PACKAGES, "trainer") + (code_digest(plugin) if plugin else "")


def _train_trials(trials: Sequence[Trial], device: str, where: Mapping[str, Any]) -> None:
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
            given = trial.settings(device), trial.codes[trial.entry.settings.plugin], key, trial.entry.measure, name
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


def _train(folder: Path, settings: RunSettings, code: str, dataset: str, measure: Measure, name: str) -> None:
    """Train a run in ``folder``, or finish it. ``dataset`` is equal for runs whose data is."""
    log = io.StringIO()
    try:
        if _run_code(settings.plugin) != code:
            raise PrefkitError("The code was edited during the run, or differs between nodes. Run this again.")
        with sharing(dataset), redirect_stderr(log):
            run = train(settings, folder, resume=True)
            if measure:
                write_json(folder / MEASURES, measure(run))
    except GpuMemoryError:
        raise PrefkitError(
            f"The GPU's memory ran out in {name}. Finished runs are kept. Use fewer --workers, or --device cpu."
        ) from None
    except PrefkitError as error:
        raise PrefkitError(f"{name} failed, and finished runs are kept. {error}") from None
    write_atomically(folder / "log.txt", log.getvalue().encode())
    write_atomically(folder / HARDWARE, _hardware(choose_device(settings.device)).encode())


def _train_elsewhere(data: _Files, reward: _Files, settings: RunSettings, *rest: Any) -> _Files:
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
        return _read(folder, (str(path.relative_to(folder)) for path in made))


def _read(folder: Path, names: Iterable[str]) -> _Files:
    return {name: (folder / name).read_bytes() for name in names}


def _store(trial: Trial, files: _Files) -> None:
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

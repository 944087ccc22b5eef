"""Making a table: the datasets that it lacks, then the runs and their label sets, then the report."""

import hashlib
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from data_cards.base import limits
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import STATE_FOLDER, locked, write_atomically, writing
from data_cards.base.settings import check_range
from data_cards.card.dataset import edit_dataset
from data_cards.format.folders import label_config
from data_cards.format.manifest import MANIFEST
from data_cards.store.reader import Dataset, open_dataset
from trainer import simulation
from trainer.core.devices import choose_device, sharers
from trainer.policies.custom import load_score
from trainer.reproduction import ppl, recouple, steering
from trainer.reproduction.report import write_report
from trainer.reproduction.tables import Data, Entry, Labels, table_folder
from trainer.reproduction.trials import (
    ORDER,
    PACKAGES,
    Trial,
    dataset_files,
    prefkit_digest,
    reward_files,
    run_code,
    stages,
    store,
    train_elsewhere,
    train_here,
)
from trainer.rewards.losses import load_loss
from trainer.rewards.scores import rank_pairs
from trainer.runs.folder import weights_digest

TABLES = recouple.TABLES | steering.TABLES | ppl.TABLES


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
    if table not in TABLES:
        raise unknown_name("table", table, TABLES)
    if seeds is not None:
        check_range("--seeds", seeds, 1, limits.TABLE_SEEDS)
    rows, losses = ([given] if isinstance(given, str) else list(dict.fromkeys(given)) for given in (rows, losses))
    for loss in losses:
        (load_score if table in ppl.TABLES else load_loss)(loss)
    cluster = simulation.Cluster(executor, address, workers)
    if cluster.is_local:
        device = str(choose_device(device))
    elif device not in ("auto", "cpu", "cuda"):
        raise PrefkitError(f"On a cluster, --device is cpu or cuda, not {device!r}.")
    plan, root = TABLES[table], table_folder(out, quick)
    entries = list(plan.entries(quick, losses))
    wanted = _chosen_rows(entries, rows)
    count = seeds or (1 if quick else plan.seeds)
    codes = {plugin: run_code(plugin) for plugin in (None, *losses)}
    trials = [Trial(entry, plan.first_seed + number, root, codes) for entry in entries for number in range(count)]
    words = [table, *["--quick"] * quick, *(["--seeds", str(seeds)] if seeds else [])]
    words += [word for loss in losses for word in ("--loss", loss)]
    with locked(root), writing(f"to {root}"):
        due = stages(trial for trial in trials if trial.entry.row in wanted)
        for folder, data in {trial.data: trial.entry.data for stage in due for trial in stage}.items():
            if folder and data:
                _generate(data, folder, cluster)
        for stage in due:
            for trial in stage:
                if trial.data:
                    add_labels(trial, trial.data)
            _train(stage, "cpu" if device == "auto" else device, cluster)
        return write_report(root, table, plan, trials, f"pref-train reproduce {shlex.join(words)}")


def _chosen_rows(entries: Sequence[Entry], starts: Sequence[str]) -> set[str]:
    names = list(dict.fromkeys(entry.row for entry in entries))
    chosen = set() if starts else set(names)
    for start in starts:
        folded = _plain(start)
        exact = {name for name in names if _plain(name) == folded}
        if not (matches := exact or {name for name in names if f" {folded}" in f" {_plain(name)}"}):
            raise PrefkitError(f"No row of this table has a word that starts {start!r}. Its rows: {'; '.join(names)}.")
        chosen |= matches
    return chosen


def _plain(row: str) -> str:
    return row.replace("`", "").strip().casefold()


def _generate(data: Data, folder: Path, cluster: simulation.Cluster) -> None:
    notice(f"Dataset {folder}")
    stamp, code = folder / STATE_FOLDER / "code", prefkit_digest(PACKAGES[:-1]).encode()
    if (folder / MANIFEST).exists() and not stamp.exists():
        _dataset(data, folder, cluster)  # Refuses one that is not this table's.
    if folder.exists() and not (stamp.exists() and stamp.read_bytes() == code):
        aside = next(path for n in itertools.count(1) if not (path := Path(f"{folder}.stale-{n}")).exists())
        with locked(folder):
            folder.rename(aside)
        notice(f"{folder} was made by other code than this, so it is made again. The old one is now {aside}.")
    write_atomically(stamp, code)
    dataset = _dataset(data, folder, cluster)
    for teacher in data.teachers:
        if teacher not in dataset.manifest.label_sets:
            simulation.annotate(folder, teacher, {"teacher": teacher})
    for labels in ("regret", *data.teachers) if data.dense_pairs else ():
        add_dense_labels(folder, labels, data.dense_pairs)


def _dataset(data: Data, folder: Path, cluster: simulation.Cluster) -> Dataset:
    try:
        return cluster.generate(data.simulator, {**data.settings, "seed": data.seed}, folder)
    except PrefkitError as error:
        if "--overwrite" not in str(error):
            raise
        raise PrefkitError(f"{error}\nA table has no --overwrite. In its place, delete {folder}.") from None


def _train(trials: Sequence[Trial], device: str, cluster: simulation.Cluster) -> None:
    """Runs of one dataset follow each other, so that a worker can share its cloning and its frames among them."""
    if not trials:
        return
    ordered = sorted(trials, key=lambda trial: str(trial.data))
    gpus = int(device != "cpu")
    with (
        cluster.open_pool(most=sharers(device) if gpus and cluster.is_local else None) as pool,
        progress("Training runs", len(trials)) as advance,
    ):
        folders = {trial.data for trial in ordered if trial.data}
        keys = {folder: hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest() for folder in folders}
        sent = {} if pool.shares_disk else {f: pool.share(dataset_files(open_dataset(f))) for f in folders}

        jobs = {}
        for trial in ordered:
            key, name = keys[trial.data] if trial.data else "", f"`{trial.command}`"
            given = trial.command, trial.settings(device), trial.code, key, trial.entry.measure
            if pool.shares_disk:
                job = simulation.job(name, train_here, (*given, trial.folder), gpus)
            else:
                files = sent[trial.data] if trial.data else {}
                job = simulation.job(name, train_elsewhere, (*given, files, reward_files(trial)), gpus)
            jobs[job.name] = job, trial
        for job, result in pool.run([job for job, _ in jobs.values()]):
            if not pool.shares_disk:
                store(jobs[job.name][1], result)
            advance(1)


def add_labels(trial: Trial, data: Path) -> None:
    """Make those of its label sets that are missing, or were made otherwise. Its earlier runs must be finished."""
    for labels in trial.label_sets:
        name, settings = labels.name_for(trial.seed), labels.settings_for(trial.seed)
        stamp = data / STATE_FOLDER / f"recipe-{name}"
        if stamp.exists() and stamp.read_bytes() == _recipe(trial, labels, data):
            continue
        notice(f"Label set {name}")
        if labels.ranked_by:
            ranker = trial.of(labels.ranked_by).folder
            rank_pairs(ranker, data=data, out=ranker / ORDER)
            settings["order"] = ranker / ORDER
        simulation.annotate(data, name, settings)
        write_atomically(stamp, _recipe(trial, labels, data))


def add_dense_labels(data: Path, labels: str, count: int) -> None:
    """Make ``LABELS-dense``: an exact teacher's first ``count`` training pairs, and its validation pairs."""
    dataset, name = open_dataset(data), f"{labels}-dense"
    sets = dataset.manifest.label_sets
    info = sets[labels].model_copy(update={"dense": True, "settings": {f"first_pairs_of_{labels}": count}})
    if sets.get(name) != info:
        pairs = [("train", dataset.pairs("train", labels)[:count]), ("validation", dataset.pairs("validation", labels))]
        with edit_dataset(data) as draft:
            draft.add_labels(name, info, pairs, replace=True)


def _recipe(trial: Trial, labels: Labels, data: Path) -> bytes:
    """What a label set is made from, and what it now holds."""
    manifest = open_dataset(data).manifest
    names = [each.name_for(trial.seed) for each in (labels, labels.extends) if each]
    made = [manifest.files[path].sha256 for name in names for path in manifest.shards(label_config(name))]
    if labels.ranked_by:
        ranker = trial.of(labels.ranked_by).folder
        made += [ranker.name, weights_digest(ranker)]
    return repr([labels.settings_for(trial.seed), made]).encode()

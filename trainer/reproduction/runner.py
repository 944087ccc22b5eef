"""Making a table: the datasets that it lacks, then the runs and their label sets, then the report."""

import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import datagen
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import STATE_FOLDER, locked, write_atomically, writing
from data_cards.base.settings import check_range
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import MANIFEST
from data_cards.store.reader import open_dataset
from datagen.cluster import choose_pool
from trainer.core.devices import choose_device
from trainer.policies.plan import add_teacher_labels
from trainer.policies.scores import load_score
from trainer.reproduction import cameras, color_swap, few_labels, loop, ppl, recouple, steering
from trainer.reproduction.report import write_report
from trainer.reproduction.tables import Data, Entry, table_folder
from trainer.reproduction.trials import DATA_PACKAGES, ORDER, Trial, package_digest, run_code, stages, train_trials
from trainer.rewards.losses import load_loss
from trainer.rewards.scores import rank_pairs

_POLICY_TABLES = few_labels.TABLES | cameras.TABLES | loop.TABLES | ppl.TABLES
TABLES = recouple.TABLES | color_swap.TABLES | steering.TABLES | _POLICY_TABLES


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
        (load_score if table in _POLICY_TABLES else load_loss)(loss)
    where: dict[str, Any] = {"executor": executor, "address": address, "workers": workers}
    if choose_pool(**where).shares_disk:
        device = str(choose_device(device))
    elif device not in ("auto", "cpu", "cuda"):
        raise PrefkitError(f"On a cluster, --device is cpu or cuda, not {device!r}.")
    plan, root = TABLES[table], table_folder(out, quick)
    entries = list(plan.entries(quick, losses))
    wanted = _chosen_rows(entries, rows)
    count = seeds or (1 if quick else None)
    codes = {plugin: run_code(plugin) for plugin in (None, *losses)}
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
            train_trials(stage, "cpu" if device == "auto" else device, where)
        return write_report(root, table, plan, trials, f"pref-train reproduce {shlex.join(words)}")


def _chosen_rows(entries: Sequence[Entry], starts: Sequence[str]) -> set[str]:
    plain = {entry.row: entry.row.replace("`", "").casefold() for entry in entries}
    chosen = set() if starts else set(plain)
    for start in starts:
        typed = start.replace("`", "").strip().casefold()
        exact = {row for row in plain if plain[row] == typed}
        if not (matches := exact or {row for row in plain if f" {typed}" in f" {plain[row]}"}):
            raise PrefkitError(f"No row of this table has a word that starts {start!r}. Its rows: {'; '.join(plain)}.")
        chosen |= matches
    return chosen


def _generate(data: Data, folder: Path, where: Mapping[str, Any]) -> None:
    """Make the dataset or finish it. One that a table made with other code or settings is set aside."""
    notice(f"Dataset {folder}")
    settings = data.kind(**data.settings, seed=data.seed)
    stamp, made = folder / STATE_FOLDER / "code", (package_digest(*DATA_PACKAGES) + settings.command("")).encode()
    if (folder / MANIFEST).exists() and not stamp.exists():
        raise PrefkitError(f"{folder} holds a dataset that no table made. Move it, or choose another --out.")
    if stamp.exists() and stamp.read_bytes() != made:
        aside = next(path for n in itertools.count(1) if not (path := Path(f"{folder}.stale-{n}")).exists())
        with locked(folder):
            folder.rename(aside)
        notice(f"{folder} was made by other code than this, so it is made again. The old one is now {aside}.")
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
        notice(f"Label set {name}")
        settings = labels.settings_for(trial.seed)
        if labels.ranked_by:
            ranker = trial.of(labels.ranked_by).folder
            settings["order"] = ranker / ORDER
            rank_pairs(ranker, data=folder, out=settings["order"])
        add_teacher_labels(folder, name, settings)

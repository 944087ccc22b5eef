"""The one pipeline by which every simulator's datasets are made, shard by shard and resumably."""

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import TypedDict

from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import code_digest
from data_cards.base.settings import Settings
from data_cards.card.dataset import create_dataset
from data_cards.format.facts import GeneratorInfo
from data_cards.format.manifest import MANIFEST, Manifest, package_versions, read_manifest
from data_cards.format.schema import Shard
from data_cards.store.reader import Dataset, open_local
from data_cards.store.writer import DatasetWriter, check_destination, made_with
from datagen.cluster import Executor, choose_pool
from datagen.simulator import Simulator
from datagen.workers import Job, Pool

_JOBS_AT_ONCE = 20_000
"""The largest datasets have millions, which would fill the memory before the first one ran."""
_COUNTS = ("episodes", "eval_episodes", "pairs", "eval_pairs")
_MAY_DIFFER = (*_COUNTS, "seed", "tasks", "holdout", "policy", "behavior", "noise")
"""The settings in which appended episodes need not agree with a dataset."""


class Options(TypedDict, total=False):
    """How a generator runs."""

    workers: int | None
    """Processes that simulate. By default there is one for each core."""
    overwrite: bool
    """Replace the dataset in ``out``."""
    append: bool
    """Add to the dataset in ``out``. Its ids, splits and labels stay."""
    executor: Executor
    """``local``, the default, or ``ray``."""
    address: str | None
    """That of a Ray cluster."""


class Recipe(ABC):
    """What one generator makes of its simulator: a manifest, shards of episodes, and then labels."""

    settings: Settings
    simulator: Simulator
    growing: Dataset | None = None
    """The dataset that its episodes are to join."""
    plugins: Sequence[str] = ()
    """The user's code that the episodes depend on, each as ``module:name``."""
    digests: Mapping[str, str] = {}
    """A hash of whatever else they depend on, or its version, by its name."""
    typed: str | None = None
    """The command with the user's paths, where the stored one has names in their place."""

    @abstractmethod
    def manifest(self, pool: Pool) -> Manifest:
        """So far without files. Whatever can be refused is refused here, before anything is written."""

    @abstractmethod
    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        """The jobs, and their number."""

    @abstractmethod
    def finish(self, writer: DatasetWriter) -> None:
        """Add what follows from the episodes."""


def generate(
    recipe: Recipe,
    out: str | os.PathLike[str],
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    executor: Executor = "local",
    address: str | None = None,
) -> Dataset:
    """Make the recipe's dataset in ``out``, or finish the one that an interrupted call began."""
    root = Path(out).expanduser()
    recipe.simulator.require()
    pool = choose_pool(executor, address, workers, installed_packages(recipe.simulator))
    with closing(recipe.simulator), ExitStack() as folder:
        check_destination(root, overwrite=overwrite, append=append)
        recipe.growing = open_local(root) if append and (root / MANIFEST).exists() else None
        with pool:
            manifest = recipe.manifest(pool)
            manifest.versions |= {reference: code_digest(reference) for reference in recipe.plugins}
            manifest.versions |= recipe.digests
            if not overwrite:
                _compare_settings(root, manifest.generator, recipe)
            if not (overwrite or recipe.growing):
                _refuse_other_code(root, manifest, recipe)
            writer = folder.enter_context(create_dataset(root, manifest, overwrite=overwrite, append=append))
            if writer.complete:
                return writer.dataset
            _simulate(writer, pool, *recipe.shard_jobs(writer, pool))
        recipe.finish(writer)
        return writer.commit()


def new_manifest(generator: str, settings: Settings, simulator: Simulator) -> Manifest:
    """The manifest, so far without files, of ``pref-gen GENERATOR`` run with ``settings``."""
    command = settings.command(f"pref-gen {generator}")
    info = GeneratorInfo(name=generator, command=command, settings=settings.model_dump(mode="json"))
    return Manifest(generator=info, facts=simulator.facts(), versions=package_versions(installed_packages(simulator)))


def _compare_settings(root: Path, generator: GeneratorInfo, recipe: Recipe) -> None:
    """Against a finished dataset's, with those that an earlier release left out filled in."""
    if not (root / MANIFEST).exists():
        return
    try:
        stored = type(recipe.settings).from_file(root).model_dump(mode="json")
    except PrefkitError:  # Something else made it, which the writer will name.
        return
    changed = {name: value for name, value in generator.settings.items() if stored[name] != value}
    if not (changed and recipe.growing):  # So that the writer sees no difference but these.
        generator.settings = read_manifest(root).generator.settings | changed
    if recipe.growing and (fixed := [name for name in changed if name not in _MAY_DIFFER]):
        found = "; ".join(f"{name} {stored[name]}, not {changed[name]}" for name in fixed)
        raise PrefkitError(
            f"These episodes cannot join {root}, which was made with other settings ({found}). "
            f"Give the same ones, as --config {shlex.quote(str(root))} does, or choose another --out."
        )


def _refuse_other_code(root: Path, manifest: Manifest, recipe: Recipe) -> None:
    """Episodes that other code made are neither mixed with today's, nor passed off as them."""
    stored = made_with(root, manifest.generator) or manifest.versions
    if changed := [name for name in (*recipe.plugins, *recipe.digests) if stored.get(name) != manifest.versions[name]]:
        cause = f"{changed[0]} before it was edited"
        if stored.get("prefkit") != manifest.versions["prefkit"]:
            cause = f"an earlier prefkit, whose {changed[0]} may differ"
        raise PrefkitError(
            f"{root} was made by {cause}. Choose another --out, or replace it, which keeps any labels from people: "
            f"{recipe.typed or manifest.generator.command} --out {shlex.quote(str(root))} --overwrite"
        )


def installed_packages(simulator: Simulator) -> tuple[str, ...]:
    for name in simulator.packages:
        if not any(metadata.distributions(name=name)):
            raise PrefkitError(f"{type(simulator).__name__} names the package {name}, which is not installed.")
    return "numpy", "pyarrow", *simulator.packages


def _simulate(writer: DatasetWriter, pool: Pool, jobs: Iterator[Job[Shard]], count: int) -> None:
    """Run those of the ``count`` ``jobs`` that no earlier attempt finished, and store their shards."""
    reused = 0
    with progress("Simulating shards", count) as advance:
        while batch := list(islice(jobs, _JOBS_AT_ONCE)):
            remaining = [job for job in batch if not writer.reuse_shard(job.name)]
            if done := len(batch) - len(remaining):
                reused += done
                notice(f"Resuming: {reused} of {count} shards are already made.")
                advance(done)
            for job, shard in pool.run(remaining):
                writer.add_shard(job.name, shard)
                advance(1)

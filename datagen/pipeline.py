"""What every generator shares: the manifest's account of it and resumable simulation."""

from collections.abc import Iterable, Iterator
from itertools import islice

from data_cards.console import notice, progress
from data_cards.manifest import GeneratorInfo, Manifest, package_versions
from data_cards.settings import Settings
from data_cards.shards import Shard
from data_cards.writer import DatasetWriter
from datagen.jobs import Job, Pool

_JOBS_AT_ONCE = 20_000
"""The largest datasets have millions, which would fill the memory before the first one ran."""


def new_manifest(generator: str, settings: Settings, packages: Iterable[str]) -> Manifest:
    """The manifest, so far without files, of ``pref-gen GENERATOR`` run with ``settings``."""
    info = GeneratorInfo(
        name=generator,
        command=settings.command(f"pref-gen {generator}"),
        settings=settings.model_dump(mode="json"),
    )
    return Manifest(generator=info, versions=package_versions(packages))


def simulate(writer: DatasetWriter, pool: Pool, jobs: Iterator[Job[Shard]], count: int) -> None:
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

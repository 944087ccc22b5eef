"""What every generator shares: the manifest's account of it and resumable simulation."""

from collections.abc import Iterable, Sequence

from data_cards.console import notice, progress
from data_cards.manifest import GeneratorInfo, Manifest, package_versions
from data_cards.settings import Settings
from data_cards.shards import Shard
from data_cards.writer import DatasetWriter
from datagen.jobs import Job, Pool


def new_manifest(generator: str, settings: Settings, packages: Iterable[str]) -> Manifest:
    """The manifest, so far without files, of ``pref-gen GENERATOR`` run with ``settings``."""
    info = GeneratorInfo(
        name=generator,
        command=settings.command(f"pref-gen {generator}"),
        settings=settings.model_dump(mode="json"),
    )
    return Manifest(generator=info, versions=package_versions(packages))


def simulate(writer: DatasetWriter, pool: Pool, jobs: Sequence[Job[Shard]]) -> None:
    """Run those of ``jobs`` that no earlier attempt finished, and store their shards."""
    remaining = [job for job in jobs if not writer.reuse_shard(job.name)]
    done = len(jobs) - len(remaining)
    if done:
        notice(f"Resuming: {done} of {len(jobs)} shards are already made.")
    with progress("Simulating shards", len(jobs), done) as advance:
        for job, shard in pool.run(remaining):
            writer.add_shard(job.name, shard)
            advance(1)

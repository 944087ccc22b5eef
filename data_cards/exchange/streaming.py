"""Writing a dataset from an :class:`EpisodeSource`, with a shard of each split in memory at a time."""

import copy
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import writing
from data_cards.base.plugins import require_whole
from data_cards.card.dataset import create_dataset
from data_cards.exchange import checks
from data_cards.exchange.source import EpisodeSource, Recording
from data_cards.exchange.storing import content_hash, episode_files, given_labels, pair_files
from data_cards.format.facts import Facts, GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS, video_configs
from data_cards.format.manifest import Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from data_cards.store.shards import EncodedFile
from data_cards.store.writer import check_destination

_WATCHED = 64
"""A task's first episodes, in which columns are looked for whose changes float32 loses."""
_WATCHED_TASKS = 16


def import_episodes(
    source: EpisodeSource | type[EpisodeSource],
    out: str | os.PathLike[str],
    *,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> Dataset:
    """Write what ``source`` holds as a dataset, with its card. ``notes`` are sentences for the card.

    The shards wait in a temporary file beside ``out``, so nothing there changes until all of the source has passed.
    """
    source, root = _made(source), Path(out).expanduser()
    check_destination(root)
    manifest = Manifest(generator=GeneratorInfo(name="episodes"), versions=package_versions(["numpy", "pyarrow"]))
    facts = source.facts()
    manifest.facts = checks.known_facts(facts, facts.cameras if isinstance(facts, Facts) else [])
    manifest.notes = [notes] if isinstance(notes, str) else list(notes)
    with writing(f"beside {root}"):
        spool = tempfile.TemporaryFile(dir=next(path for path in root.absolute().parents if path.exists()))  # noqa: SIM115
    with spool:
        waiting = []
        for file in _files(source, manifest):
            with writing(f"beside {root}"):
                spool.write(file.content)
                spool.flush()
            waiting.append((replace(file, content=b""), file.info()))
        manifest.generator.settings = {"content": content_hash(manifest, [info for _, info in waiting])}
        with create_dataset(root, manifest, overwrite=overwrite) as writer:
            if writer.complete:
                return writer.dataset
            spool.seek(0)
            for file, info in waiting:
                writer.add_file(replace(file, content=spool.read(info.size)))
            return writer.commit()


def _made(source: object) -> EpisodeSource:
    kind = source if isinstance(source, type) else type(source)
    if not issubclass(kind, EpisodeSource):
        raise PrefkitError(f"{kind.__name__} is not a subclass of data_cards.EpisodeSource. Make it one.")
    require_whole(kind, f"source {kind.__name__}")
    return source if isinstance(source, EpisodeSource) else kind()


def _files(source: EpisodeSource, manifest: Manifest) -> Iterator[EncodedFile]:
    """The source's shards. ``manifest`` gains its tasks, policies and label set as they are met."""
    if not isinstance(tasks := source.tasks(), Mapping):
        raise PrefkitError("A source's tasks should map each task's name to its instruction.")
    splits = checks.Splits()
    yield from episode_files(_rows(source.recordings(), tasks, manifest, splits), facts=manifest.facts, lean=True)
    if not splits.homes:
        raise PrefkitError("There are no episodes to write. Give at least one.")
    if labelled := checks.by_split(source.pairs(), Pair, splits):
        pairs = list(itertools.chain(*labelled.values()))
        checks.check_instructions(pairs, manifest.tasks)
        manifest.label_sets[DEFAULT_LABELS] = given_labels(pairs)
        yield from pair_files({split: list(map(checks.plain, group)) for split, group in labelled.items()})


def _rows(
    recordings: Iterable[Recording], tasks: Mapping[str, str | TaskInfo], manifest: Manifest, splits: checks.Splits
) -> Iterator[Recording]:
    configs = video_configs(manifest.facts.cameras)
    first: dict[str, list[Episode]] = {}
    for number, recording in enumerate(recordings):
        if not isinstance(recording, Recording):
            raise PrefkitError(f"Item {number} of the recordings is a {type(recording).__name__}, not a Recording.")
        given = copy.deepcopy(recording.episode)  # The source may read its next episode into the same arrays.
        episode = checks.storable(given, recording.split, manifest.facts, f"{number} of the source")
        if episode.task not in tasks:
            raise unknown_name("task", episode.task, tasks)
        checks.add_task(manifest.tasks, episode, tasks)
        manifest.policies.setdefault(episode.policy, PolicyInfo(description=""))
        if not isinstance(recording.videos, Mapping) or set(recording.videos) != set(configs):
            raise PrefkitError(
                f"Episode {number} of the source should have an MP4 for each camera that its facts name, "
                f"{list(configs)}, and no other."
            )
        for camera, video in recording.videos.items():
            checks.check_video(configs[camera], video, episode)
        if len(first.get(episode.task, ())) < _WATCHED and (episode.task in first or len(first) < _WATCHED_TASKS):
            first.setdefault(episode.task, []).append(given)
        videos = {configs[camera]: recording.videos[camera] for camera in configs}
        split = splits.add(episode, recording.split, videos.values(), f"{number} of the source")
        yield Recording(episode, split, videos)
    splits.report()
    checks.warn_of_rounding(itertools.chain(*first.values()))

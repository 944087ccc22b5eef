"""Writing a dataset from a user's own episodes, with a shard of each split in memory at a time."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import temporary_file, writing
from data_cards.base.plugins import construct
from data_cards.card.dataset import create_dataset
from data_cards.exchange.source import EpisodeSource, Intake, Recording, known_facts
from data_cards.format import schema
from data_cards.format.facts import Facts, GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, SPLITS, video_configs
from data_cards.format.manifest import MANIFEST, LabelSetInfo, Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import ARRAY_COLUMNS, Episode, Pair, Query
from data_cards.format.schema import EncodedFile, encode_table, encode_videos
from data_cards.store.reader import Dataset, open_local
from data_cards.store.writer import check_destination

SHARD_BYTES = 32 << 20
SHARD_PAIRS = 100_000
_ARRAY_WEIGHT, _VIDEO_WEIGHT = 8, 2
"""What a byte counts as towards ``SHARD_BYTES``. Encoding arrays takes ten times their size."""


def write_dataset(
    out: str | os.PathLike[str],
    episodes: Mapping[str, Iterable[Episode]],
    pairs: Iterable[Pair] = (),
    *,
    queries: Iterable[Query] = (),
    tasks: Mapping[str, str | TaskInfo] | None = None,
    policies: Mapping[str, str] | None = None,
    videos: Mapping[str, bytes] | None = None,
    cameras: Mapping[str, Mapping[str, bytes]] | None = None,
    facts: Facts | None = None,
    notes: Sequence[str] = (),
    intended: Sequence[str] = (),
    overwrite: bool = False,
    append: bool = False,
) -> Dataset:
    """Write your own data as a dataset, with its card. All of it is checked before anything is written.

    Args:
        episodes: The episodes of each split. One that equals an episode of ``train`` is stored there.
        pairs: The default label set. Each pair goes into the split of its episodes.
        queries: Pairs that nobody has judged yet.
        tasks: Each task's instruction, or a ``TaskInfo`` that also names its columns. By default the instruction
            is that of the task's pairs or queries.
        policies: A sentence on each behaviour policy, for the card.
        videos: An MP4 for every episode, by id, whose frame t is observation t.
        cameras: In place of ``videos``, such a mapping for each named camera. The first is the default one.
        facts: What the rows do not say, such as the frame rate and the action space.
        notes: Where the data came from and its limits, as sentences for the card.
        intended: Attributes and probes that are meant to predict the label, so that the audit calls them no leak.
        append: Add to the dataset in ``out`` the episodes and pairs that it lacks. Give both episodes of each pair,
            even if one is already there.
    """
    if not isinstance(episodes, Mapping):
        raise PrefkitError('episodes should map each split to its episodes, as in {"train": episodes}.')
    destination = Destination(out, overwrite=overwrite, append=append)  # Before any episode is asked for.
    if unknown := set(episodes) - set(SPLITS):
        raise unknown_name("split", min(unknown), SPLITS)
    given = {split: list(episodes.get(split, ())) for split in SPLITS}  # Train is first, so that copies join it.
    every = list(itertools.chain(*given.values()))
    if odd := [type(episode).__name__ for episode in every if not isinstance(episode, Episode)]:
        raise PrefkitError(f"episodes should map each split to a list of Episode, and one item is a {odd[0]}.")
    manifest = new_manifest(GeneratorInfo(name="custom"), Facts() if facts is None else facts, notes)
    manifest.intended = [intended] if isinstance(intended, str) else list(intended)
    manifest.policies = {e.policy: PolicyInfo(description=(policies or {}).get(e.policy, "")) for e in every}
    for kind, named, used in (("task", tasks, {e.task for e in every}), ("policy", policies, set(manifest.policies))):
        if every and (unknown := set(named or ()) - used):
            raise unknown_name(kind, min(unknown), used)
    clips = _camera_videos(manifest, videos, cameras, every)
    recordings = {
        split: [Recording(e, split, {camera: by_id[e.episode_id] for camera, by_id in clips.items()}) for e in group]
        for split, group in given.items()
    }
    pairs, queries = list(pairs), list(queries)
    sentences = {row.task: row.instruction for row in (*pairs, *queries) if isinstance(row, Query)}
    intake = Intake(manifest, {**sentences, **(tasks or {})}, destination.target)
    return destination.write(manifest, _checked_files(intake, recordings, lambda: pairs, queries))


def _camera_videos(
    manifest: Manifest,
    videos: Mapping[str, bytes] | None,
    cameras: Mapping[str, Mapping[str, bytes]] | None,
    episodes: Sequence[Episode],
) -> Mapping[str, Mapping[str, bytes]]:
    """The videos of each camera, which the manifest then names."""
    named = manifest.facts.cameras
    if cameras is not None and (videos is not None or not isinstance(cameras, Mapping)):
        raise PrefkitError('cameras should map each name to its videos, as in {"wrist": videos}, in place of videos.')
    clips = (cameras or {}) if videos is None else {named[0] if named else "main": videos}
    if named not in ([], list(clips)):
        raise PrefkitError(f"facts names the cameras {named}. Give their videos as cameras=, in that order.")
    manifest.facts = known_facts(manifest.facts.model_copy(update={"cameras": list(clips)}))
    for camera, by_id in clips.items():
        what = f"The videos of the camera {camera}"
        if not isinstance(by_id, Mapping):
            raise PrefkitError(f"{what} should map each episode id to an MP4, and are a {type(by_id).__name__}.")
        if odd := set(by_id) ^ {episode.episode_id for episode in episodes}:
            raise PrefkitError(f"{what} need one MP4 for each episode id, and no others; {min(odd)} breaks that.")
    return clips


def import_episodes(
    source: EpisodeSource | type[EpisodeSource],
    out: str | os.PathLike[str],
    *,
    notes: Sequence[str] = (),
    overwrite: bool = False,
    append: bool = False,
) -> Dataset:
    """Write what ``source`` holds as a dataset, with its card. ``notes`` are sentences for the card.

    Nothing in ``out`` changes until all of the source has passed. With ``append``, the dataset there gains the
    episodes and pairs that it lacks.
    """
    kind = source if isinstance(source, type) else type(source)
    if not issubclass(kind, EpisodeSource):
        raise PrefkitError(f"{kind.__name__} is not a subclass of data_cards.EpisodeSource. Make it one.")
    destination = Destination(out, overwrite=overwrite, append=append)
    made = source if isinstance(source, EpisodeSource) else construct(kind, f"source {kind.__name__}")
    return destination.write_source(made, notes)


class Destination:
    """The folder that an import goes to. Making one refuses a folder that cannot take it."""

    def __init__(self, out: str | os.PathLike[str], *, overwrite: bool, append: bool) -> None:
        self.root, self._flags = Path(out).expanduser(), {"overwrite": overwrite, "append": append}
        check_destination(self.root, **self._flags)
        self.target = open_local(self.root) if append and (self.root / MANIFEST).exists() else None
        """The dataset that is appended to."""

    def write_source(self, source: EpisodeSource, notes: Sequence[str], command: str | None = None) -> Dataset:
        manifest = new_manifest(GeneratorInfo(name="episodes", command=command), source.facts(), notes)
        if not isinstance(tasks := source.tasks(), Mapping):
            raise PrefkitError("A source's tasks should map each task's name to its instruction.")
        intake = Intake(manifest, tasks, self.target)
        return self.write(manifest, _checked_files(intake, {"the source": source.recordings()}, source.pairs))

    def write(self, manifest: Manifest, files: Iterable[EncodedFile]) -> Dataset:
        """The files wait in a temporary one until the last is made, by when ``manifest`` must be complete."""
        with temporary_file(self.root) as spool:
            waiting, digest = [], hashlib.sha256()
            for file in files:
                with writing(f"to {self.root}"):
                    spool.write(file.content)
                    spool.flush()
                digest.update(file.content)
                waiting.append((replace(file, content=b""), len(file.content)))
            digest.update(manifest.model_dump_json(exclude={"versions", "generator"}).encode())
            # It stands in for settings, and tells a repeated call from one with other data.
            manifest.generator.settings = manifest.generator.settings or {"content": digest.hexdigest()[:16]}
            with create_dataset(self.root, manifest, **self._flags) as writer:
                if writer.complete:
                    return writer.dataset
                spool.seek(0)
                for file, size in waiting:
                    writer.add_file(replace(file, content=spool.read(size)))
                return writer.commit()


def new_manifest(generator: GeneratorInfo, facts: Facts, notes: Sequence[str]) -> Manifest:
    notes = [notes] if isinstance(notes, str) else list(notes)
    versions = package_versions(["numpy", "pyarrow"])
    return Manifest(generator=generator, facts=known_facts(facts), versions=versions, notes=notes)


def _checked_files(
    intake: Intake,
    groups: Mapping[str, Iterable[Recording]],
    pairs: Callable[[], Iterable[Pair]],
    queries: Iterable[Query] = (),
) -> Iterator[EncodedFile]:
    """A refusal names a recording by its number in its group. ``pairs`` is called after the last one."""
    placed = ((given, f"{number} of {name}") for name, group in groups.items() for number, given in enumerate(group))
    yield from episode_files(itertools.starmap(intake.recording, placed))
    intake.report()
    yield from row_files(intake.manifest, intake.rows(pairs(), Pair), intake.rows(queries, Query))


def episode_files(recordings: Iterable[Recording]) -> Iterator[EncodedFile]:
    """Shards of sound recordings, each as soon as it is full."""
    indexes: Counter[str] = Counter()
    for batch in _batches(recordings):
        split = batch[0].split
        yield encode_table("episodes", split, indexes[split], schema.episodes_to_table([r.episode for r in batch]))
        for camera, config in video_configs(list(batch[0].videos)).items():
            yield encode_videos(split, indexes[split], {r.episode.episode_id: r.videos[camera] for r in batch}, config)
        indexes[split] += 1


def _batches(recordings: Iterable[Recording]) -> Iterator[list[Recording]]:
    waiting: dict[str, list[Recording]] = {}
    sizes: Counter[str] = Counter()
    for recording in recordings:
        split, arrays = recording.split, (getattr(recording.episode, name) for name in ARRAY_COLUMNS)
        waiting.setdefault(split, []).append(recording)
        sizes[split] += _ARRAY_WEIGHT * sum(4 * array.size for array in arrays if array is not None)
        sizes[split] += _VIDEO_WEIGHT * sum(map(len, recording.videos.values()))
        if sizes[split] >= SHARD_BYTES:
            del sizes[split]
            yield waiting.pop(split)
    yield from waiting.values()


def row_files(
    manifest: Manifest, pairs: Mapping[str, Sequence[Pair]], queries: Mapping[str, Sequence[Query]]
) -> Iterator[EncodedFile]:
    """Shards of sound pairs and queries, by split. The pairs become the manifest's default label set."""
    if annotators := sorted({str(pair.annotator) for group in pairs.values() for pair in group}):
        manifest.label_sets[DEFAULT_LABELS] = LabelSetInfo(origin="import", annotator=", ".join(annotators))
    for config, splits in ((DEFAULT_LABELS, pairs), (QUERIES, queries)):
        for split, rows in splits.items():
            for index, start in enumerate(range(0, len(rows), SHARD_PAIRS)):
                table = schema.pairs_to_table(rows[start : start + SHARD_PAIRS], schema.schema_of(config))
                yield encode_table(config, split, index, table)

"""Reading a dataset, in a folder or on the Hub. Every file is checked against the manifest as it is read."""

import hashlib
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief, unknown_name
from data_cards.base.files import refuse_lfs_pointer
from data_cards.base.hub_client import cached_hub_id, explained, parse_hub_id, warn_unless_newest
from data_cards.base.settings import known_tasks
from data_cards.format import schema
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, SPLITS, grade_config, label_config
from data_cards.format.manifest import MANIFEST, PLAN, Manifest, read_manifest
from data_cards.format.records import SOURCE_INDEX, Episode, Grade, Pair, Query

if TYPE_CHECKING:
    import datasets

_READERS = 8
_Map = Callable[..., Iterable[pa.Table]]


class Dataset:
    """A dataset on disk. Get one from :func:`open_dataset`."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest

    def __repr__(self) -> str:
        return f"Dataset({str(self.root)!r})"

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if self.manifest.shards("episodes", split)]

    @property
    def label_sets(self) -> list[str]:
        return list(self.manifest.label_sets)

    @property
    def cameras(self) -> list[str]:
        """The cameras that have videos. The first is the one used wherever none is named."""
        return list(self.manifest.camera_configs())

    def tasks(self, split: str | None = None) -> list[str]:
        """The tasks that have episodes in ``split``, or in any split."""
        if split is not None and split not in SPLITS:
            raise unknown_name("split", split, self.splits)
        files = [self.manifest.files[path] for path in self.manifest.shards("episodes", split)]
        return [task for task in self.manifest.tasks if any(task in (file.tasks or ()) for file in files)]

    def label_set(self, labels: str) -> str:
        """The name of an existing label set, given that name or its folder's."""
        name = labels.removeprefix("pairs_")
        if name not in self.manifest.label_sets:
            raise missing_labels(self, labels)
        return name

    def pairs(
        self, split: str = "train", labels: str = DEFAULT_LABELS, *, tasks: Collection[str] | None = None
    ) -> list[Pair]:
        """The pairs of one split and label set; none where the set does not cover the split."""
        config = label_config(self.label_set(labels))
        return [pair for _, table in self._tables(config, split, tasks) for pair in schema.table_to_pairs(table)]

    def aspects(self, labels: str = DEFAULT_LABELS) -> list[str]:
        """Those on which a label set compares its pairs, with a row for each. Most sets have none."""
        shards = self.manifest.shards(label_config(self.label_set(labels)))
        found = (name for path in shards for name in self.read_table(path, ["aspect"])["aspect"].unique().to_pylist())
        return list(filter(None, dict.fromkeys(found)))

    def grades(self, labels: str = DEFAULT_LABELS) -> list[Grade]:
        """The grades behind a label set, in every split, with a row for each grader. Most sets have none."""
        config = grade_config(self.label_set(labels))
        tables = ((s, table) for s in self.splits for _, table in self._tables(config, s, None, schema.GRADES.names))
        return [Grade(**row, split=split) for split, table in tables for row in table.to_pylist()]

    def means_queries(self, labels: str) -> bool:
        """Whether a command that only asks about the pairs of ``labels`` should take the queries in their place."""
        return (
            labels in (QUERIES, DEFAULT_LABELS)
            and labels not in self.label_sets
            and bool(self.manifest.shards(QUERIES))
        )

    def queries(self, split: str = "train", *, tasks: Collection[str] | None = None) -> list[Query]:
        """The pairs of one split that are stored without a judgment."""
        return [query for _, table in self._tables(QUERIES, split, tasks) for query in schema.table_to_queries(table)]

    def episodes(
        self,
        split: str = "train",
        *,
        tasks: Collection[str] | None = None,
        arrays: Collection[str] | None = None,
    ) -> list[Episode]:
        """The episodes of one split, their arrays being read-only views of Arrow buffers.

        ``arrays`` names the array columns to load beside ``actions``. The others are ``None``.
        """
        return list(self._episodes(split, tasks, arrays, _in_threads))

    def iter_episodes(
        self,
        split: str = "train",
        *,
        tasks: Collection[str] | None = None,
        arrays: Collection[str] | None = None,
    ) -> Iterator[Episode]:
        """As :meth:`episodes`, reading one shard at a time."""
        return self._episodes(split, tasks, arrays, map)

    def _episodes(
        self, split: str, tasks: Collection[str] | None, arrays: Collection[str] | None, each: _Map
    ) -> Iterator[Episode]:
        columns = schema.episode_columns(arrays)
        for path, table in self._tables("episodes", split, tasks, columns, each):
            yield from self.read_episodes(path, table)

    def read_episodes(self, path: str, table: pa.Table | None = None) -> list[Episode]:
        """The episodes of one shard, or of ``table``, a part of it that has been read."""
        try:
            return schema.table_to_episodes(self.read_table(path) if table is None else table)
        except ValueError as error:
            raise PrefkitError(f"{self.root / path} is damaged: {error}. {self._fix(path)}") from None

    def iter_videos(self, split: str = "train", camera: str | None = None) -> Iterator[tuple[str, bytes]]:
        """Each episode's id and MP4, one shard at a time; nothing where there are no pixels."""
        if camera is not None and camera not in self.cameras:
            raise unknown_name("camera", camera, self.cameras)
        config = "videos" if camera is None else self.manifest.camera_configs()[camera]
        for _, table in self._tables(config, split, None):
            for episode_id, video in zip(table["episode_id"].to_pylist(), table["video"], strict=True):
                yield episode_id, video["bytes"].as_py()

    def to_datasets(self, config: str | None = None) -> "datasets.DatasetDict":
        """One folder, by split and in memory: a label set such as ``pairs_regret``, ``episodes`` or ``queries``.

        The default is that of ``load_dataset``. Unlike there, files are checked, and no optional column is missing.
        """
        import datasets

        manifest, config = self.manifest, config or self.manifest.default_config()
        if config not in manifest.configs():
            raise unknown_name("config", config, manifest.configs())
        tables = {path: self.read_table(path) for split in SPLITS for path in manifest.shards(config, split)}
        try:
            empty = pa.unify_schemas([table.schema for table in tables.values()]).empty_table()
        except pa.ArrowException as error:
            raise PrefkitError(f"The files of {self.root / config} disagree on a column ({brief(error)}).") from None
        if schema.schema_of(config) is schema.VIDEOS:
            empty = empty.replace_schema_metadata(schema.VIDEOS.metadata)
        splits = datasets.DatasetDict()
        for split in SPLITS:
            if paths := manifest.shards(config, split):
                table = pa.concat_tables([empty, *map(tables.get, paths)], promote_options="default")
                # Given no fingerprint, `datasets` would hash every row.
                digest = hashlib.sha256("".join(manifest.files[path].sha256 for path in paths).encode()).hexdigest()
                splits[split] = datasets.Dataset(table, split=datasets.NamedSplit(split), fingerprint=digest[:16])
        return splits

    def read_file(self, path: str) -> bytes:
        """The content of a file in the manifest, after checking its size and checksum."""
        info, file = self.manifest.files[path], self.root / path
        try:
            with file.open("rb") as stream:
                content = stream.read(max(min(os.fstat(stream.fileno()).st_size, info.size + 1), 0))
        except OSError as error:
            self._refuse_changed(path)
            state = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
            raise PrefkitError(f"{file} {state}. {self._fix(path)}") from None
        if hashlib.sha256(content).hexdigest() == info.sha256:
            return content
        self._refuse_changed(path)
        refuse_lfs_pointer(file)
        if len(content) < info.size:
            raise PrefkitError(f"{file} is truncated: it has {len(content)} of {info.size} bytes. {self._fix(path)}")
        raise PrefkitError(f"{file} was altered: its checksum is not the manifest's. {self._fix(path)}")

    def read_table(self, path: str, columns: list[str] | None = None) -> pa.Table:
        """One shard as an Arrow table, after checking its checksum and its columns.

        A missing optional column is filled with nulls, and a column that this release does not know is kept.
        """
        try:
            # Arrow's own threads may release Python's bytes while the interpreter exits, which aborts the process.
            file = pq.ParquetFile(pa.BufferReader(self.read_file(path)), pre_buffer=False)
            found = {field.name: field.type for field in file.schema_arrow}
            missing = {}
            for column in schema.schema_of(path.partition("/")[0]):
                if column.name not in schema.REQUIRED and found.get(column.name, pa.null()) == pa.null():
                    missing[column.name] = column
                elif found.get(column.name) != column.type:
                    raise PrefkitError(
                        f"{self.root / path} has no column {column.name} of {column.type}. {self._fix(path)}"
                    )
            wanted = list(found | missing) if columns is None else columns
            table = file.read([name for name in wanted if name not in missing], use_threads=False)
            for column in (missing[name] for name in wanted if name in missing):
                table = table.append_column(column, pa.nulls(len(table), column.type))
            return table
        except (pa.ArrowException, OSError) as error:
            raise PrefkitError(f"{self.root / path} is not valid Parquet ({error}). {self._fix(path)}") from None

    def _refuse_changed(self, path: str) -> None:
        """A file that a writer has replaced since the dataset was opened is not damaged."""
        if (self.root / MANIFEST).is_file():
            changed = read_manifest(self.root).files.get(path) != self.manifest.files[path]
        else:
            changed = (self.root / PLAN).is_file()
        if changed:
            raise PrefkitError(f"{self.root} changed while it was being read. Run this again.") from None

    def _fix(self, path: str) -> str:
        """What to do about a damaged file: one sentence, which ends in a command where there is one."""
        if hub_id := cached_hub_id(self.root):
            name, _, commit = hub_id.partition("@")
            words = ["hf", "download", name, path, "--repo-type", "dataset", "--revision", commit, "--force-download"]
            return f"Fetch it again: {shlex.join(words)}"
        if path.startswith("assets/card-"):
            return f"Draw it again: pref-gen card {shlex.quote(str(self.root))}"
        if again := self.manifest.remaking(self.root, "--overwrite"):
            return f"Restore the file from a copy, or make the dataset again: {again}"
        return "Restore the file from a copy, or write the dataset again with overwrite=True."

    def _tables(
        self, config: str, split: str, tasks: Collection[str] | None, columns: list[str] | None = None, each: _Map = map
    ) -> Iterator[tuple[str, pa.Table]]:
        if split not in self.splits:
            raise unknown_name("split", split, self.splits)
        wanted = None if tasks is None else set(known_tasks(tasks, self.manifest.tasks))
        files = self.manifest.files
        held = {path: set(files[path].tasks or self.manifest.tasks) for path in self.manifest.shards(config, split)}
        paths = [path for path, names in held.items() if wanted is None or names & wanted]
        for path, table in zip(paths, each(partial(self.read_table, columns=columns), paths), strict=True):
            if wanted is None or held[path] <= wanted:
                yield path, table
            else:
                rows = [row for row, task in enumerate(table["task"].to_pylist()) if task in wanted]
                yield path, schema.take_rows(table, rows)


def _in_threads(read: Callable[[str], pa.Table], paths: list[str]) -> list[pa.Table]:
    """Checksums and Parquet's decoding release the interpreter's lock, so shards are read side by side."""
    with ThreadPoolExecutor(min(pa.cpu_count(), _READERS)) as readers:
        return list(readers.map(read, paths))


def open_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Open the dataset in a folder, or on the Hub as ``user/name[@revision]``.

    A ``Path`` is always a folder. So is a string whose first part is a folder here, or is ``data`` or ``runs``,
    unless it has a revision: ``user/name@main`` then reaches the Hub.
    """
    if isinstance(source, str) and (hub_id := parse_hub_id(source)):
        root = _download(*hub_id)
    else:
        root = Path(source).expanduser()
    if (root / MANIFEST).is_file():
        return Dataset(root, read_manifest(root))
    if (root / PLAN).is_file():
        raise PrefkitError(f"{root} is unfinished. Run the pref-gen command that began it again to finish it.")
    state = f"has no {MANIFEST}" if root.exists() else "does not exist"
    raise PrefkitError(f"There is no dataset at {root}: it {state}. Check the path, or make one with pref-gen.")


def missing_labels(dataset: Dataset, labels: str) -> PrefkitError:
    """The error for a label set that ``dataset`` does not have."""
    if dataset.label_sets:
        return unknown_name("label set", labels, dataset.label_sets)
    folder = shlex.quote(str(dataset.root))
    if dataset.manifest.shards(QUERIES):
        held, fix = "episodes and unjudged queries", judging_advice(dataset)
    else:
        held, fix = "episodes alone", f"Draw pairs to judge with `pref-gen propose {folder}`, or grade the episodes"
        fix += f": {grading_advice(dataset)}"
    return PrefkitError(f"{dataset.root} has {held}, and this needs labelled pairs. {fix}")


def require_overall(dataset: Dataset, labels: str, fix: str) -> None:
    """Refuse answers by aspect, for a use that would take them for one preference. An aspect may be a fault."""
    if aspects := dataset.aspects(labels):
        raise PrefkitError(
            f"{labels!r} compares its pairs on {', '.join(aspects)}, and has no overall preference. {fix}"
        )


def grading_advice(dataset: Dataset) -> str:
    """The quickest command from episodes alone to labels."""
    folder = shlex.quote(str(dataset.root))
    if dataset.cameras or dataset.manifest.facts.simulator:
        return f"pref-gen label {folder} --name me --grade"
    episodes = (episode for split in dataset.splits for episode in dataset.iter_episodes(split, arrays=()))
    flags, numbered = zip(*((episode.success, SOURCE_INDEX in episode.attributes) for episode in episodes), strict=True)
    if {True, False} <= set(flags):
        return f"pref-gen annotate {folder} --name success --teacher success"
    column = "episode_index" if all(numbered) else "episode_id"
    sheet = f"with no videos to show, write grades.csv with the columns {column} and grade, from 1 to 5"
    return f"{sheet}. Then: pref-gen annotate {folder} --name me --from grades.csv"


def judging_advice(dataset: Dataset) -> str:
    """How to get the dataset's queries judged, ending in a command."""
    given = shlex.quote(str(dataset.root))
    if DEFAULT_LABELS in dataset.label_sets:
        given += f" --labels {QUERIES}"
    if dataset.manifest.shards("videos") or dataset.manifest.facts.simulator:
        return f"Judge them with: pref-gen label {given} --name me"
    return f"There are no videos to show, so judge by a teacher, or on a sheet: pref-gen export {given} --unlabelled"


def pasteable(command: str, dataset: Dataset) -> str:
    """A subcommand of ``pref-gen`` on ``dataset``, in backticks, for a message."""
    return f"`pref-gen {command} {shlex.quote(str(dataset.root))}`"


def as_dataset(source: Dataset | str | os.PathLike[str]) -> Dataset:
    return source if isinstance(source, Dataset) else open_dataset(source)


def open_local(source: Dataset | str | os.PathLike[str]) -> Dataset:
    """The dataset as it now stands on disk. A string is never a Hub id here."""
    return open_dataset(source.root if isinstance(source, Dataset) else Path(source))


def _download(repo_id: str, revision: str | None) -> Path:
    """The folder that holds one commit's manifest and the files that it lists. A cached one opens offline."""
    root = fetch(repo_id, revision, [MANIFEST])
    if not (root / MANIFEST).is_file():
        raise PrefkitError(f"{repo_id} on the Hub is not a prefkit dataset: it has no {MANIFEST}. Check the name.")
    if missing := {path: file.size for path, file in read_manifest(root).files.items() if not (root / path).exists()}:
        notice(f"Fetching {sum(missing.values()) / 1e6:.1f} MB of {repo_id} from the Hub.")
        # The client tries every pattern on every file, so there is one for each folder.
        patterns = {f"{Path(path).parent}/*{Path(path).suffix}" for path in missing}
        fetch(repo_id, root.name, sorted(patterns))  # The folder is named after the commit.
    return root


def fetch(repo_id: str, revision: str | None, paths: list[str]) -> Path:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    action = f"open {repo_id}, which is no folder here"
    with explained(action, "Check the name and the connection, and try again."), disable_progress_bars():
        root = Path(HfApi().snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=paths))
    warn_unless_newest(repo_id, "dataset", revision, root.name)
    return root

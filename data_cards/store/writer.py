"""Making a new dataset, shard by shard, so that an interrupted command can be run again to finish."""

import hashlib
import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import (
    STATE_FOLDER,
    BusyError,
    check_writable,
    locked,
    parse_json,
    partial_name,
    read_document,
    read_json,
    staged,
    write_atomically,
    write_json,
    writing,
)
from data_cards.base.hub_client import cached_hub_id
from data_cards.format.facts import GeneratorInfo
from data_cards.format.folders import CARD, QUERIES, SPLITS, check_label_name, grade_config, label_config
from data_cards.format.manifest import MANIFEST, PLAN, SAFE_PATH, FileInfo, LabelSetInfo, Manifest, read_manifest
from data_cards.format.records import Grade, Pair
from data_cards.format.schema import GRADES, EncodedFile, Shard, encode_pairs, encode_table, pairs_to_table
from data_cards.store.reader import Dataset, open_local

PairBatches = Iterable[tuple[str, Sequence[Pair]]]
"""Pairs with the name of their split. Each batch becomes one shard."""
_WAIT_SECONDS = 300
_PROGRESS = f"{STATE_FOLDER}/progress"
"""What a writer notes down as it goes, so that the next one can finish or clear up after a kill."""


class Cards(Protocol):
    """What writes a dataset's card."""

    def next_card(self, draft: "Draft") -> bytes:
        """The card of a draft that is about to be committed, to which it may add pictures."""

    def mark_unfinished(self, root: Path) -> None:
        """Write a card that names no shard."""


class Draft:
    """A manifest being changed, and the files that it will list."""

    def __init__(self, root: Path, manifest: Manifest, cards: Cards) -> None:
        self.root, self._cards = root, cards
        self.manifest = manifest
        self._replaced: list[str] = []

    @property
    def dataset(self) -> Dataset:
        """The dataset as it stands, with whatever has been added so far."""
        return Dataset(self.root, self.manifest)

    def add_file(self, file: EncodedFile) -> None:
        claim(self.root, file.path)
        write_atomically(self.root / file.path, file.content)
        self.manifest.files[file.path] = file.info()

    def remove_file(self, path: str) -> None:
        """Take a file out of the manifest. It stays on disk until the commit."""
        claim(self.root, path)
        self._replaced.append(path)
        del self.manifest.files[path]

    def next_index(self, config: str, split: str) -> int:
        """The lowest shard number in a folder and split that is above all those in use."""
        prefix = f"{config}/{split}-"
        paths = itertools.chain(self.manifest.files, self._replaced)
        return 1 + max((int(Path(p).stem.rpartition("-")[2]) for p in paths if p.startswith(prefix)), default=-1)

    def add_table(self, config: str, split: str, table: pa.Table) -> None:
        """Add a shard to a folder, whose shards ``load_dataset`` needs to have the same columns.

        Older shards may lack some. They are written again only if ``table`` has values in one of those.
        """
        if paths := self.manifest.shards(config):
            stored = pq.read_schema(self.root / paths[0])
            table = table.select([name for name in table.column_names if table[name].null_count < len(table)])
            table = pa.concat_tables([stored.empty_table(), table], promote_options="default")
            if table.schema != stored:
                for path in paths:
                    rows = self.dataset.read_table(path, stored.names)
                    self.remove_file(path)
                    wider = pa.concat_tables([table.slice(0, 0), rows], promote_options="default")
                    self._add_shard(config, Path(path).name.partition("-")[0], wider)
        self._add_shard(config, split, table)

    def _add_shard(self, config: str, split: str, table: pa.Table) -> None:
        self.add_file(encode_table(config, split, self.next_index(config, split), table))

    def remove_labels(self, name: str) -> None:
        """Take a label set's files out of the manifest."""
        for path in self.manifest.shards(label_config(name)) + self.manifest.shards(grade_config(name)):
            self.remove_file(path)

    def add_labels(
        self,
        name: str,
        info: LabelSetInfo,
        batches: PairBatches,
        grades: Sequence[Grade] = (),
        *,
        replace: bool = False,
    ) -> None:
        """Add a label set, a batch at a time. With ``replace``, the old shards stay on disk until the commit."""
        check_label_name(name)
        if name in self.manifest.label_sets and not replace:
            raise PrefkitError(f"{self.root} already has a label set {name!r}. Choose another name.")
        self.remove_labels(name)
        self.manifest.label_sets[name] = info
        for split in SPLITS:
            if own := [grade for grade in grades if grade.split == split]:
                self._add_shard(grade_config(name), split, pairs_to_table(own, GRADES))
        indexes = {split: itertools.count(self.next_index(label_config(name), split)) for split in SPLITS}
        for split, pairs in batches:
            if pairs:
                self.add_file(encode_pairs(name, split, next(indexes[split]), pairs))
        if not self.manifest.shards(label_config(name)):
            raise PrefkitError(f"The label set {name!r} would hold no pairs, so it was not written.")

    def commit(self) -> Dataset:
        """Write the manifest, then the card, and then delete what neither lists.

        So the card, by which ``load_dataset`` goes, only ever names files that a manifest has committed.
        """
        with writing(f"to {self.root}"):
            (self.root / _PROGRESS).mkdir(parents=True, exist_ok=True)  # Even a change that adds no file is noted.
        with staged(self.root / CARD, self._cards.next_card(self)):
            self.manifest.save(self.root)
        clear_up(self.root, keep=self.manifest.files)
        return self.dataset


def finish_interrupted(dataset: Dataset, cards: Cards) -> None:
    """After a writer was killed, bring the card level with the manifest and delete what was never committed."""
    if interrupted(dataset.root):
        Draft(dataset.root, dataset.manifest, cards).commit()


def check_editable(root: Path) -> None:
    """Refuse a dataset that is read-only, on a full disk, or in the Hub's cache. Call this before any costly work."""
    if hub_id := cached_hub_id(root):
        name, _, commit = hub_id.partition("@")
        raise PrefkitError(
            f"A dataset on the Hub cannot be changed in place. Copy it to a folder first: "
            f"hf download {name} --repo-type dataset --revision {commit} --local-dir data/{name.partition('/')[2]}"
        )
    check_writable(root)
    check_writable(root / STATE_FOLDER)


@contextmanager
def open_draft(root: Path, cards: Cards) -> Iterator[Draft]:
    """Change a finished dataset under its lock. Nothing is committed if the block raises."""
    check_editable(root)
    with locked(root, wait=_WAIT_SECONDS):
        finish_interrupted(before := open_local(root), cards)
        draft = Draft(root, before.manifest.model_copy(deep=True), cards)
        try:
            yield draft
            draft.commit()
        except BaseException:
            with suppress(PrefkitError):
                if open_local(root).manifest == before.manifest:
                    clear_up(root, keep=before.manifest.files)
            raise


@contextmanager
def held_still(root: Path) -> Iterator[Dataset]:
    """The dataset, which no writer changes meanwhile. One that cannot be written to needs no lock."""
    with ExitStack() as stack:
        try:
            if not cached_hub_id(root):
                stack.enter_context(locked(root, wait=_WAIT_SECONDS))
        except BusyError:
            raise
        except PrefkitError:
            pass
        yield open_local(root)


def record_path(root: Path, kind: str, name: str) -> Path:
    return root / _PROGRESS / kind / f"{name.replace('/', '.')}.json"


def read_record(path: Path) -> Any:
    """A record's value. One that is missing or damaged raises ``LookupError``, and its work is done again."""
    try:
        return parse_json(read_document(path))
    except (OSError, ValueError):
        raise LookupError(path) from None


def claim(root: Path, path: str) -> None:
    """Note that a file is prefkit's, before it is written or left out of the manifest."""
    write_json(record_path(root, "files", path), path)


def interrupted(root: Path) -> bool:
    return (root / _PROGRESS).exists() or (root / PLAN).exists()


def clear_up(root: Path, keep: Container[str] = ()) -> None:
    """Delete the claimed files that are not in ``keep``, then the notes, and the plan of a finished dataset."""
    with writing(f"to {root}"):
        for record in (root / _PROGRESS).glob("files/*.json"):
            if SAFE_PATH.fullmatch(path := record.stem.replace(".", "/", 1)):  # The record's name is all that counts.
                partial_name(file := root / path).unlink(missing_ok=True)
                if path not in keep:
                    file.unlink(missing_ok=True)
                if file.parent.is_dir() and not any(file.parent.iterdir()):
                    file.parent.rmdir()
        shutil.rmtree(root / _PROGRESS, ignore_errors=True)
        if (root / MANIFEST).exists():
            (root / PLAN).unlink(missing_ok=True)


JOURNALS = "journals"
"""The folder, inside a dataset, where people's answers are kept as they are given."""
GROWING = f"{STATE_FOLDER}/growing"
"""This file marks a dataset that a run is adding to, round after round. Its card is a short one meanwhile."""
_SHEETS_OUT = f"{STATE_FOLDER}/sheets-out"


def journal_path(root: Path, name: str) -> Path:
    return root / JOURNALS / f"{name}.jsonl"


def journal_marks(path: Path) -> list[str]:
    """A hash of each entry, after the header. Entries have times, so two copies that went apart share no later one."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [hashlib.sha256(line.strip()).hexdigest()[:16] for line in lines[1:] if line.strip()]


def note_sheet(root: Path) -> None:
    """Remember that a sheet of the dataset's pairs was written: its answers can only come back to those pairs."""
    with suppress(PrefkitError):  # What cannot be written to cannot be overwritten either.
        check_editable(root)
        write_json(root / _SHEETS_OUT, True)


def sheets_may_be_out(root: Path, manifest: Manifest) -> bool:
    """Release 0.1.0 kept no note of its sheets."""
    return (root / _SHEETS_OUT).exists() or manifest.versions.get("prefkit") == "0.1.0"


class DatasetWriter(Draft):
    """A new dataset. Each file is recorded before it is written, so prefkit can tell its own from a user's."""

    def __init__(self, root: Path, manifest: Manifest, cards: Cards, *, complete: bool = False) -> None:
        super().__init__(root, manifest, cards)
        self.complete = complete
        """Whether the folder already holds this very dataset, so that nothing is left to do."""

    def add_file(self, file: EncodedFile) -> None:
        if (self.root / file.path).exists() and not record_path(self.root, "files", file.path).exists():
            raise PrefkitError(f"{self.root / file.path} was not written by prefkit. Move it, and run this again.")
        super().add_file(file)

    def add_shard(self, name: str, shard: Shard) -> None:
        for file in shard.files:
            self.add_file(file)
        files = {file.path: self.manifest.files[file.path].model_dump() for file in shard.files}
        write_json(record_path(self.root, "shards", name), {"files": files, "counts": dict(shard.counts)})
        self._count(shard.counts)

    def reuse_shard(self, name: str) -> bool:
        """Take over a shard that an earlier attempt finished. False if it has to be made."""
        try:
            done = read_record(record_path(self.root, "shards", name))
            files = {path: FileInfo(**info) for path, info in done["files"].items()}
            counts = {event: int(count) for event, count in done["counts"].items()}
            _check_files(Dataset(self.root, Manifest(generator=self.manifest.generator, files=files)))
        except (AttributeError, LookupError, TypeError, ValueError, PrefkitError):
            return False
        self.manifest.files.update(files)
        self._count(counts)
        return True

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value of ``compute()``, which is called only once across attempts."""
        record = record_path(self.root, "values", name)
        with suppress(LookupError):
            return read_record(record)
        write_json(record, compute())
        return read_record(record)

    def _count(self, counts: Mapping[str, int]) -> None:
        total = Counter(self.manifest.generator.counts)
        total.update(counts)
        self.manifest.generator.counts = dict(sorted(total.items()))


@contextmanager
def open_writer(root: Path, manifest: Manifest, cards: Cards, *, overwrite: bool = False) -> Iterator[DatasetWriter]:
    """Lock ``root`` and yield a writer for the dataset that ``manifest.generator`` describes.

    The caller adds files and calls ``commit``, unless the writer is already ``complete``.
    """
    root, plan = root.expanduser(), _plan(manifest)
    with ExitStack() as stack:
        stack.enter_context(locked(root))
        if (root / MANIFEST).exists():
            old = read_manifest(root)
            if not overwrite:
                stored = _plan(old) | {"versions": manifest.versions}
                grows = manifest.generator.name != "maniskill" and not plan.get("online")
                flags = "--append to add to it or --overwrite" if grows else "--overwrite"
                _refuse_other_settings(root, "a dataset", stored, plan, flags)
                finish_interrupted(Dataset(root, old), cards)
                _check_files(Dataset(root, old))
                notice(f"{root} already holds this dataset. pref-gen makes it again with --overwrite.")
                yield DatasetWriter(root, old, cards, complete=True)
                return
            if _holds_irreplaceable_labels(root, old):
                _move_aside(root)
                stack.enter_context(locked(root, wait=2))  # A writer that was waiting looks in, and leaves.
                if (root / MANIFEST).exists() or (root / PLAN).exists():
                    raise PrefkitError(f"Another prefkit command has begun a dataset in {root}. Choose another --out.")
            else:
                _remove_dataset(root, old, plan, cards)
        elif (root / PLAN).exists() and (begun := _read_plan(root, overwrite)) != plan:
            if not overwrite:
                _refuse_other_settings(root, "an unfinished dataset", begun, plan, "--overwrite")
            clear_up(root)
        write_json(root / PLAN, plan)
        cards.mark_unfinished(root)
        yield DatasetWriter(root, manifest, cards)


def _plan(manifest: Manifest) -> dict[str, Any]:
    """What two commands must agree on to make the same dataset."""
    settings: dict[str, Any] = manifest.generator.model_dump(mode="json")["settings"]
    return {"generator": manifest.generator.name, "versions": manifest.versions} | settings


def made_with(root: Path, generator: GeneratorInfo) -> dict[str, str] | None:
    """The versions of the dataset in ``root``, finished or not, if it has the settings of ``generator``."""
    stored = _plan(read_manifest(root)) if (root / MANIFEST).exists() else _read_plan(root, overwrite=True)
    wanted = _plan(Manifest(generator=generator)) | {"versions": stored.get("versions")}
    return stored.get("versions") if stored == wanted else None


def check_destination(root: Path, *, overwrite: bool = False, append: bool = False) -> None:
    """Refuse a folder that cannot take a dataset. Call this before any costly work."""
    if overwrite and append:
        raise PrefkitError("--append adds to a dataset, and --overwrite replaces it. Leave out one of them.")
    root = root.expanduser()
    with writing(f"to {root}"):
        if root.exists() and not root.is_dir():
            raise PrefkitError(f"{root} is a file. Choose a new or empty folder for --out.")
        others = sorted(path.name for path in root.glob("*") if path.name != STATE_FOLDER)
        if MANIFEST in others:
            read_manifest(root)
        elif others and not (root / PLAN).exists():
            raise PrefkitError(
                f"{root} holds something other than a prefkit dataset ({', '.join(others[:3])}). "
                "Choose a new or empty folder for --out."
            )
    check_editable(root)


def _read_plan(root: Path, overwrite: bool) -> dict[str, Any]:
    try:
        return read_json(root / PLAN, "Add --overwrite to start the unfinished dataset again.")
    except PrefkitError:
        if overwrite:
            return {}
        raise


def _check_files(dataset: Dataset) -> None:
    for path in dataset.manifest.files:
        dataset.read_file(path)


def _refuse_other_settings(root: Path, what: str, old: dict[str, Any], new: dict[str, Any], flags: str) -> None:
    changed = [
        f"{key} {old.get(key, 'at its default')}, not {new.get(key, 'the default')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changed:
        raise PrefkitError(
            f"{root} holds {what} made with other settings ({'; '.join(changed[:3])}). "
            f"Choose another --out, or add {flags} to replace it."
        )


def _holds_irreplaceable_labels(root: Path, manifest: Manifest) -> bool:
    """Labels that people may still be giving count too, and so do the episodes of other commands."""
    awaited = bool(manifest.shards(QUERIES) or manifest.appended) or sheets_may_be_out(root, manifest)
    return awaited or any((root / JOURNALS).glob("*")) or not all(s.remakeable for s in manifest.label_sets.values())


def _move_aside(root: Path) -> None:
    root, number = root.resolve(), 1
    if Path.cwd().is_relative_to(root):
        raise PrefkitError(f"{root} holds labels to keep, so it has to be moved aside. Run this from outside it.")
    while (aside := root.with_name(f"{root.name}.kept-{number}")).exists():
        number += 1
    with writing(aside):
        root.rename(aside)
    notice(f"{root} may hold labels or pairs that cannot be made again, so it was moved to {aside}.")


def _remove_dataset(root: Path, manifest: Manifest, plan: dict[str, Any], cards: Cards) -> None:
    """Delete the files that the manifest lists, once nothing names them. What the user wrote in the card stays."""
    clear_up(root, keep=manifest.files)  # So that no shard of an earlier attempt is taken over.
    for path in manifest.files:
        claim(root, path)
    write_json(root / PLAN, plan)  # Marks the folder as ours while it has no manifest.
    cards.mark_unfinished(root)
    with writing(root / MANIFEST):
        (root / MANIFEST).unlink()
    clear_up(root)

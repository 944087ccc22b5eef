"""Changing a dataset. New files become part of it only when the manifest is written, last."""

import itertools
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.documents import parse_json, read_document
from data_cards.base.errors import PrefkitError
from data_cards.base.files import (
    STATE_FOLDER,
    BusyError,
    check_writable,
    locked,
    partial_name,
    staged,
    write_atomically,
    write_json,
    writing,
)
from data_cards.base.hub_client import cached_hub_id
from data_cards.format.folders import CARD, SPLITS, check_label_name, grade_config, label_config
from data_cards.format.manifest import MANIFEST, PLAN, SAFE_PATH, LabelSetInfo, Manifest
from data_cards.format.records import Grade, Pair
from data_cards.format.schema import GRADES, pairs_to_table
from data_cards.store.reader import Dataset, open_local
from data_cards.store.shards import EncodedFile, encode_pairs, encode_table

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

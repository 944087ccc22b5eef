"""Making a new dataset, shard by shard, so that an interrupted command can be run again to finish."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from data_cards.base.console import notice
from data_cards.base.documents import read_json
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, locked, write_json, writing
from data_cards.format.facts import GeneratorInfo
from data_cards.format.folders import QUERIES
from data_cards.format.manifest import MANIFEST, PLAN, FileInfo, Manifest, read_manifest
from data_cards.store.draft import (
    Cards,
    Draft,
    check_editable,
    claim,
    clear_up,
    finish_interrupted,
    read_record,
    record_path,
)
from data_cards.store.reader import Dataset
from data_cards.store.shards import EncodedFile, Shard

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
    notice(f"{root} may have sheets out, or holds what this cannot make again, so it was moved whole to {aside}.")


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

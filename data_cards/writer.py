"""Making a new dataset, shard by shard, so that an interrupted command can be run again to finish."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from data_cards.console import notice
from data_cards.draft import Draft
from data_cards.errors import PrefkitError
from data_cards.files import STATE_FOLDER, check_writable, locked, partial_name, write_json
from data_cards.manifest import MANIFEST, FileInfo, GeneratorInfo, Manifest, read_manifest
from data_cards.reader import Dataset
from data_cards.shards import EncodedFile, Shard

JOURNALS = "journals"
"""The folder, inside a dataset, where people's answers are kept as they are given."""
_PLAN = f"{STATE_FOLDER}/plan.json"
_PROGRESS = f"{STATE_FOLDER}/progress"


def journal_path(root: Path, name: str) -> Path:
    return root / JOURNALS / f"{name}.jsonl"


def journal_marks(path: Path) -> list[str]:
    """A hash of each entry, after the header. Entries have times, so two copies that went apart share no later one."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [hashlib.sha256(line.strip()).hexdigest()[:16] for line in lines[1:] if line.strip()]


class DatasetWriter(Draft):
    """A new dataset. Each file is recorded before it is written, so prefkit can tell its own from a user's."""

    def __init__(self, root: Path, manifest: Manifest, *, complete: bool = False) -> None:
        super().__init__(root, manifest)
        self.complete = complete
        """Whether the folder already holds this very dataset, so that nothing is left to do."""
        self._counts: Counter[str] = Counter()

    def add_file(self, file: EncodedFile) -> None:
        record = self._record("files", file.path)
        if (self.root / file.path).exists() and not record.exists():
            raise PrefkitError(f"{self.root / file.path} was not written by prefkit. Move it, and run this again.")
        write_json(record, file.path)
        super().add_file(file)

    def add_shard(self, name: str, shard: Shard) -> None:
        for file in shard.files:
            self.add_file(file)
        files = {file.path: self.manifest.files[file.path].model_dump() for file in shard.files}
        write_json(self._record("shards", name), {"files": files, "counts": dict(shard.counts)})
        self._counts.update(shard.counts)

    def reuse_shard(self, name: str) -> bool:
        """Take over a shard that an earlier attempt finished. False if it has to be made."""
        record = self._record("shards", name)
        if not record.exists():
            return False
        done = json.loads(record.read_bytes())
        files = {path: FileInfo(**info) for path, info in done["files"].items()}
        try:
            _check_files(Dataset(self.root, Manifest(generator=self.manifest.generator, files=files)))
        except PrefkitError:
            return False
        self.manifest.files.update(files)
        self._counts.update(done["counts"])
        return True

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value of ``compute()``, which is called only once across attempts."""
        record = self._record("values", name)
        if not record.exists():
            write_json(record, compute())
        return json.loads(record.read_bytes())

    def commit(self) -> Dataset:
        self.manifest.generator.counts = dict(sorted(self._counts.items()))
        dataset = super().commit()
        _forget_progress(self.root)
        return dataset

    def _record(self, kind: str, name: str) -> Path:
        return self.root / _PROGRESS / kind / f"{name.replace('/', '.')}.json"


@contextmanager
def create_dataset(root: Path, manifest: Manifest, *, overwrite: bool = False) -> Iterator[DatasetWriter]:
    """Lock ``root`` and yield a writer for the dataset that ``manifest.generator`` describes.

    The caller adds files and calls ``commit``, unless the writer is already ``complete``.
    """
    root = root.expanduser()
    _refuse_foreign(root)
    plan = {"generator": manifest.generator.name, "versions": manifest.versions}
    plan |= manifest.generator.model_dump(mode="json")["settings"]
    with ExitStack() as stack:
        stack.enter_context(locked(root))
        if (root / MANIFEST).exists():
            old = read_manifest(root)
            if not overwrite:
                stored = {"generator": old.generator.name} | old.generator.settings
                # The same command also agrees on any setting that a later release added, which is at its default.
                same_command = old.generator.command is not None and old.generator.command == manifest.generator.command
                assumed = plan if same_command else {"versions": manifest.versions}
                _refuse_other_settings(root, "a dataset", assumed | stored, plan)
                _check_files(Dataset(root, old))
                notice(f"{root} already holds this dataset. pref-gen makes it again with --overwrite.")
                yield DatasetWriter(root, old, complete=True)
                return
            if _holds_irreplaceable_labels(root, old):
                _move_aside(root)
                stack.enter_context(locked(root))
            else:
                _remove_dataset(root, old)
        if (root / _PLAN).exists() and (begun := json.loads((root / _PLAN).read_bytes())) != plan:
            if not overwrite:
                _refuse_other_settings(root, "an unfinished dataset", begun, plan)
            _remove_files(root, [json.loads(r.read_bytes()) for r in (root / _PROGRESS).glob("files/*.json")])
            _forget_progress(root)
        write_json(root / _PLAN, plan)
        yield DatasetWriter(root, manifest)


def check_destination(root: Path) -> None:
    """Refuse a folder in which no dataset can be made, for a caller that has work to do before it opens one."""
    _refuse_foreign(root.expanduser())
    check_writable(root.expanduser())


def made_with(root: Path, generator: GeneratorInfo) -> dict[str, str] | None:
    """The versions of the dataset in ``root``, finished or not, if it has the settings of ``generator``."""
    stored: dict[str, Any]
    if (root / MANIFEST).exists():
        old = read_manifest(root)
        stored = {"generator": old.generator.name, "versions": old.versions} | old.generator.settings
    else:
        stored = json.loads((root / _PLAN).read_bytes()) if (root / _PLAN).exists() else {}
    wanted = {"generator": generator.name} | generator.model_dump(mode="json")["settings"]
    return stored.get("versions") if all(stored.get(key, value) == value for key, value in wanted.items()) else None


def _check_files(dataset: Dataset) -> None:
    for path in dataset.manifest.files:
        dataset.read_file(path)


def _refuse_foreign(root: Path) -> None:
    if root.exists() and not root.is_dir():
        raise PrefkitError(f"{root} is a file. Choose a new or empty folder for --out.")
    if (root / MANIFEST).exists():
        read_manifest(root)
    elif root.is_dir() and not (root / _PLAN).exists():
        others = sorted(path.name for path in root.iterdir() if path.name != STATE_FOLDER)
        if others:
            raise PrefkitError(
                f"{root} holds something other than a prefkit dataset ({', '.join(others[:3])}). "
                "Choose a new or empty folder for --out."
            )


def _refuse_other_settings(root: Path, what: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    changed = [f"{key} {old.get(key)}, not {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    if changed:
        raise PrefkitError(
            f"{root} holds {what} made with other settings ({'; '.join(changed[:3])}). "
            "Choose another --out, or add --overwrite to replace it."
        )


def _holds_irreplaceable_labels(root: Path, manifest: Manifest) -> bool:
    return any((root / JOURNALS).glob("*")) or not all(s.remakeable for s in manifest.label_sets.values())


def _move_aside(root: Path) -> None:
    root, number = root.resolve(), 1
    if Path.cwd().is_relative_to(root):
        raise PrefkitError(f"{root} holds labels to keep, so it has to be moved aside. Run this from outside it.")
    while (aside := root.with_name(f"{root.name}.kept-{number}")).exists():
        number += 1
    root.rename(aside)
    notice(f"{root} held labels that cannot be made again, so it was moved whole to {aside}.")


def _remove_dataset(root: Path, manifest: Manifest) -> None:
    """Delete the files that the manifest lists. The card stays, since part of it is the user's."""
    _forget_progress(root)
    _remove_files(root, list(manifest.files))
    write_json(root / _PLAN, {})  # Marks the folder as ours while it has no manifest.
    (root / MANIFEST).unlink()


def _remove_files(root: Path, paths: list[str]) -> None:
    for file in (root / path for path in paths):
        file.unlink(missing_ok=True)
        partial_name(file).unlink(missing_ok=True)
        if file.parent.is_dir() and not any(file.parent.iterdir()):
            file.parent.rmdir()


def _forget_progress(root: Path) -> None:
    shutil.rmtree(root / _PROGRESS, ignore_errors=True)
    if (root / MANIFEST).exists():
        (root / _PLAN).unlink(missing_ok=True)

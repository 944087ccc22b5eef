"""What a writer notes down as it goes, so that the next one can finish or clear up after a kill."""

import shutil
from pathlib import Path
from typing import Any

from data_cards.base.documents import parse_json, read_document
from data_cards.base.files import STATE_FOLDER, partial_name, write_json, writing
from data_cards.format.manifest import MANIFEST, SAFE_PATH

PLAN = f"{STATE_FOLDER}/plan.json"
_PROGRESS = f"{STATE_FOLDER}/progress"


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


def begin(root: Path) -> None:
    """Note that a change is under way, even one that adds no file."""
    with writing(f"to {root}"):
        (root / _PROGRESS).mkdir(parents=True, exist_ok=True)


def interrupted(root: Path) -> bool:
    return (root / _PROGRESS).exists() or (root / PLAN).exists()


def remove_claimed(root: Path, keep: set[str]) -> None:
    """Delete the claimed files that are not in ``keep``."""
    with writing(f"to {root}"):
        for record in (root / _PROGRESS).glob("files/*.json"):
            if SAFE_PATH.fullmatch(path := record.stem.replace(".", "/", 1)):  # The record's name is all that counts.
                partial_name(file := root / path).unlink(missing_ok=True)
                if path not in keep:
                    file.unlink(missing_ok=True)
                if file.parent.is_dir() and not any(file.parent.iterdir()):
                    file.parent.rmdir()


def forget_work(root: Path) -> None:
    """Make sure that no earlier shard or value is taken over. Files stay claimed."""
    for kind in ("shards", "values"):
        shutil.rmtree(root / _PROGRESS / kind, ignore_errors=True)


def forget(root: Path) -> None:
    shutil.rmtree(root / _PROGRESS, ignore_errors=True)
    if (root / MANIFEST).exists():
        with writing(root / PLAN):
            (root / PLAN).unlink(missing_ok=True)

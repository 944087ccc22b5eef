"""One run of a table: its folder, and the job that trains it here or on another machine."""

import functools
import hashlib
import io
import json
import platform
import re
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import torch

from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, write_atomically, write_json
from data_cards.base.plugins import code_digest
from data_cards.format.manifest import MANIFEST
from data_cards.store.reader import Dataset, open_dataset
from trainer.core.devices import choose_device, has_fast_bfloat16
from trainer.core.settings import RunSettings
from trainer.core.sharing import sharing
from trainer.policies.settings import ONLINE_DEFAULTS
from trainer.reproduction.plans import GENERATOR_SEED, Entry
from trainer.rewards.settings import PIXEL_DEFAULTS
from trainer.runs.folder import CHECKPOINT, CONFIG, METRICS, Run, changed_file, open_run
from trainer.training import train

HARDWARE, _LOG = "hardware.txt", "log.txt"
PACKAGES = ("data_cards", "annotators", "datagen", "trainer")
_CODE = (".py", ".vert", ".frag")
Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Trial:
    """An entry with one seed, in the folder ``root``."""

    entry: Entry
    seed: int
    root: Path
    code: str
    """What :func:`run_code` gave when the table was begun."""

    @property
    def data(self) -> Path | None:
        return None if self.entry.data is None else self.root / "data" / self.entry.data.name

    @property
    def command(self) -> str:
        """What trains it when typed in ``root``."""
        data = None if self.data is None else str(self.data.relative_to(self.root))
        settings = self.entry.settings.model_copy(update={"data": data, "seed": self.seed})
        return settings.command(f"pref-train {settings.method}")

    @property
    def folder(self) -> Path:
        """Tables that ask for the same run share it. Other code, data or settings make another run."""
        made = [self.command, self.entry.settings.model_dump(mode="json"), self.entry.data, self.code]
        digest = hashlib.sha256(repr([*made, GENERATOR_SEED, PIXEL_DEFAULTS, ONLINE_DEFAULTS]).encode())
        source = "online" if self.entry.data is None else self.entry.data.name
        return self.root / "runs" / f"{source}-{self.entry.settings.method}-{self.seed}-{digest.hexdigest()[:8]}"

    def settings(self, device: str) -> RunSettings:
        data = None if self.data is None else str(self.data.resolve())
        return self.entry.settings.model_copy(update={"data": data, "seed": self.seed, "device": device})

    def finished(self) -> Run | None:
        """Its run, if that is whole. One that read other data than is now in ``root`` is an error."""
        if not ((self.folder / HARDWARE).exists() and (self.folder / METRICS).exists()):
            return None
        run = open_run(self.folder)
        if self.data is not None and (self.data / MANIFEST).exists() and changed_file(run, open_dataset(self.data)):
            raise PrefkitError(f"{self.data} has changed since {run.path} was trained. Delete that run.")
        return run


@functools.cache
def prefkit_digest(packages: tuple[str, ...] = PACKAGES) -> str:
    """A hash of prefkit's own source. Its version stays the same through many edits."""
    source = Path(__file__).resolve().parents[2]
    files = sorted(path for package in packages for path in (source / package).rglob("*") if path.suffix in _CODE)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def run_code(settings: RunSettings) -> str:
    """A hash of the code that trains a run: prefkit's, and that of the user's loss or score."""
    return prefkit_digest() + (code_digest(settings.plugin) if settings.plugin else "")


def train_here(command: str, settings: RunSettings, code: str, dataset: str, folder: Path) -> None:
    """A worker's job. ``dataset`` is equal for runs whose data is."""
    log = io.StringIO()
    try:
        if run_code(settings) != code:
            raise PrefkitError("The code was edited meanwhile, or a node has another copy of it. Run this again.")
        with sharing(dataset), redirect_stderr(log):
            train(settings, folder, resume=True)
    except PrefkitError as error:
        raise PrefkitError(f"`{command}` failed, and finished runs are kept. {error}") from None
    write_atomically(folder / _LOG, log.getvalue().encode())
    write_atomically(folder / HARDWARE, _hardware(choose_device(settings.device)).encode())


def train_elsewhere(command: str, settings: RunSettings, code: str, dataset: str, data: Files) -> Files:
    """The job of a worker that shares no disk with us: the dataset's files in, and the run's files out."""
    with tempfile.TemporaryDirectory() as name:
        root, folder = Path(name, "data"), Path(name, "run")
        for path, content in data.items():
            write_atomically(root / path, content)
        train_here(command, settings.model_copy(update={"data": str(root)} if data else {}), code, dataset, folder)
        kept = (path for path in folder.rglob("*") if path.is_file() and STATE_FOLDER not in path.parts)
        return {str(path.relative_to(folder)): path.read_bytes() for path in kept}


def dataset_files(dataset: Dataset) -> Files:
    files = {path: dataset.read_file(path) for path in dataset.manifest.files}
    return files | {MANIFEST: (dataset.root / MANIFEST).read_bytes()}


def store(trial: Trial, files: Files) -> None:
    """Write a run that was trained elsewhere, as if it had been trained here."""
    config = json.loads(files[CONFIG])
    config["settings"]["data"] = trial.settings("auto").data
    (trial.folder / CHECKPOINT).unlink(missing_ok=True)
    write_json(trial.folder / CONFIG, config)
    for path in sorted(files.keys() - {CONFIG}, key=lambda path: (path == HARDWARE, path == METRICS)):
        write_atomically(trial.folder / path, files[path])


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    precision = "bfloat16" if has_fast_bfloat16("cpu") else "float32 only"
    return f"{named[1] if named else platform.machine()} ({precision}), {torch.get_num_threads()} thread"

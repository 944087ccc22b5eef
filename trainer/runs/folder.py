"""A run's folder: claiming it, resuming it, and what it holds when done."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.numpy import load_file

from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, BusyError, locked, read_json, refuse_lfs_pointer, write_json
from data_cards.base.hub_client import cached_hub_id, warn_of_old_run
from data_cards.base.plugins import code_digest
from data_cards.base.settings import flag
from data_cards.format.manifest import package_versions
from data_cards.store.reader import Dataset, open_dataset
from trainer.core.settings import AnySettings, RunSettings
from trainer.runs.sources import file_hashes, free_name, lasting_name

RUN_FORMAT_VERSION = 1
RUNS_FOLDER = Path("runs")
CONFIG, WEIGHTS, METRICS = "config.json", "model.safetensors", "metrics.json"
CLONE = "clone.safetensors"
CHECKPOINT, CURVES, PROGRESS = "checkpoint.safetensors", "curves.png", "success.png"

Kind = Literal["reward", "policy"]
_KIND_NAMES = {"reward": "reward model", "policy": "policy"}
_RESTORE = "Restore it, or train again in another folder."


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever its folder is asked for."""

    path: Path
    config: dict[str, Any]
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def open_run(folder: str | os.PathLike[str], kind: Kind | None = None) -> Run:
    """Read a finished run, which must be of ``kind`` if that is given."""
    path = Path(folder).expanduser()
    config = read_config(path)
    if kind not in (None, config["kind"]):
        raise PrefkitError(f"{path} holds a {_KIND_NAMES[config['kind']]}. Name the run of a {_KIND_NAMES[kind]}.")
    if not (path / METRICS).exists():
        command = shlex.join(["pref-train", config["method"], "--out", str(path), "--resume"])
        raise PrefkitError(f"{path} is unfinished. Finish it with: {command}")
    if hub_id := cached_hub_id(path, "model"):
        warn_of_old_run(hub_id)
    return Run(path, config, read_json(path / METRICS, _RESTORE))


def training_dataset(run: Run) -> Dataset:
    """The dataset that a run was trained on, provided that the files it read are still the same."""
    dataset = open_dataset(run.config["settings"]["data"])
    if path := changed_file(run, dataset):
        raise PrefkitError(
            f"The data has changed since {run.path} was trained: {dataset.root / path} is not the file that it "
            "read. Train in another --out, or to apply the old run to the new data, name it with --data."
        )
    return dataset


def changed_file(run: Run, dataset: Dataset) -> str | None:
    """The first file that ``run`` read and that ``dataset`` does not hold as it was."""
    held = set(_contents({path: file.sha256 for path, file in dataset.manifest.files.items()}))
    read = {path: digest for path, digest in run.config["files"].items() if "/" in path}
    return next((path for path, content in zip(read, _contents(read), strict=True) if content not in held), None)


def _contents(files: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each file's folder and split, and its checksum. A shard that is written again gets another number."""
    return [(path.rpartition("-")[0], digest) for path, digest in files.items()]


def read_weights(run: Run, name: str = WEIGHTS) -> dict[str, Any]:
    """The final weights, or those in the file ``name``, as NumPy arrays."""
    refuse_lfs_pointer(run.path / name)
    try:
        return load_file(run.path / name)
    except (OSError, SafetensorError) as error:
        raise PrefkitError(f"{run.path / name} is missing or damaged ({error}). Train the model again.") from None


def weights_digest(run: str | os.PathLike[str]) -> str:
    return hashlib.sha256((open_run(run).path / WEIGHTS).read_bytes()).hexdigest()


def check_current(run: Run, settings: RunSettings) -> None:
    """Refuse to pass a finished run off as that of data, a reward or a plug-in that has changed since."""
    files = run.config["files"]
    if settings.data:
        folders = {path.partition("/")[0] for path in files if "/" in path}
        if len(file_hashes(training_dataset(run), folders)) > sum("/" in path for path in files):
            raise PrefkitError(f"{settings.data} has grown since {run} was trained. Train in another --out.")
    digests, reward = {}, None
    with suppress(PrefkitError, OSError):  # What is gone has not been replaced.
        digests = {name: code_digest(name) for name in settings.plugins}
        reward = "reward" in files and weights_digest(run.config["settings"]["reward"])
    if reward and reward != files["reward"]:
        raise PrefkitError(f"{run.config['settings']['reward']} was trained anew since {run} was. Use another --out.")
    _check_plugin(run.path, run.config, digests)


class TakenError(BusyError):
    """The folder is in use, or holds another run than the one that is to be trained."""


def choose_folder(settings: AnySettings, out: str | os.PathLike[str] | None, resume: bool) -> tuple[Path, AnySettings]:
    """Where to train, and with what settings: on ``resume``, the run's own. Nothing is written."""
    folder = _default_folder(settings.method, resume) if out is None else Path(out).expanduser()
    if not _is_used(folder):
        return folder, settings
    if not (folder / CONFIG).exists():
        raise PrefkitError(f"{folder} holds something other than a prefkit run. Choose a new or empty --out.")
    config = read_config(folder)
    if not resume:
        raise PrefkitError(f"{folder} already holds a run. Add --resume to continue it, or choose another --out.")
    if config["method"] != settings.method:
        raise PrefkitError(f"{folder} holds a run of {config['method']}, not {settings.method}. Choose another --out.")
    if "plugins" not in config and not (folder / METRICS).exists():
        raise PrefkitError(f"{folder} was started by prefkit's first release. Start again in another --out.")
    kind = type(type(settings)(**config["settings"]))  # Those of ppl may turn out to be online ones.
    stored = kind(**kind.implied | config["settings"] | settings.of_this_attempt)
    for name in settings.model_fields_set:
        given, own = getattr(settings, name), getattr(stored.resolved(), name, None)
        own = config["settings"].get(name) if name == "network" else own  # That of this attempt is in ``stored``.
        if given is not None and not _means_the_same(name, given, own):
            raise PrefkitError(
                f"{folder} was started with {flag(name)} {own}, not {given}. "
                "Leave the flag out to resume it, or choose another --out."
            )
    return folder, stored


@contextmanager
def claim_folder(
    folder: Path, settings: RunSettings, kind: Kind, model: Mapping[str, Any], files: Mapping[str, str]
) -> Iterator[None]:
    """Lock ``folder`` and write its ``config.json``; or check that a resumed run would read the same ``files``.

    ``model`` is whatever it takes to rebuild the model from its weights.
    """
    digests = {name: code_digest(name, runs_here=True) for name in settings.plugins}
    config: dict[str, Any] = {
        "format_version": RUN_FORMAT_VERSION,
        "kind": kind,
        "method": settings.method,
        "settings": settings.model_dump(mode="json", exclude=settings.unused_fields),
        "model": dict(model),
        "files": dict(files),
        "plugins": digests,
        "versions": package_versions(["numpy", "torch", "transformers"]),
    }
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder))
        except BusyError as error:
            raise TakenError(str(error)) from None
        if not (folder / CONFIG).exists():
            write_json(folder / CONFIG, config)
        elif _contents((old := read_config(folder))["files"]) != _contents(files):
            raise TakenError(f"The data has changed since {folder} was started. Start again in another --out.")
        elif (folder / METRICS).exists() or any(
            not _means_the_same(key, value, config["settings"].get(key))
            for key, value in old["settings"].items()
            if key != "device"
        ):
            raise TakenError(f"Another command has started a run in {folder}. Choose another --out.")
        else:
            _check_plugin(folder, old, digests)
        yield


def finish(folder: Path, metrics: Mapping[str, Any], model: Mapping[str, Any] | None = None) -> Run:
    """Write ``metrics.json``, which comes last and so marks the run as finished.

    ``model`` replaces the one in ``config.json``, where training has measured a part of it.
    """
    if model is not None:
        write_json(folder / CONFIG, read_config(folder) | {"model": dict(model)})
    write_json(folder / METRICS, metrics)
    return open_run(folder)


def _check_plugin(folder: Path, config: Mapping[str, Any], digests: Mapping[str, str]) -> None:
    for name, stored in config.get("plugins", {}).items():
        if digests.get(name) and digests[name] != stored:
            raise PrefkitError(
                f"The code of {name} has changed since {folder} was started. Undo the edit, or use another --out."
            )


def _means_the_same(name: str, given: Any, stored: Any) -> bool:
    """Whether a flag as typed resolves to the setting as stored."""
    if name in ("data", "reward", "image_encoder", "language_model") and given and stored:
        return given == stored or lasting_name(given) in (stored, stored.rpartition("@")[0])
    return (given.removeprefix("pairs_") if name.endswith("labels") and isinstance(given, str) else given) == stored


def _default_folder(method: str, resume: bool) -> Path:
    """The first free one of ``runs/METHOD``, ``runs/METHOD-2`` and so on; or to resume, the one started last."""
    if not resume:
        return RUNS_FOLDER / free_name(method, [path.name for path in RUNS_FOLDER.glob("*") if _is_used(path)])
    configs = [path for path in RUNS_FOLDER.glob(f"*/{CONFIG}") if re.fullmatch(rf"{method}(-\d+)?", path.parent.name)]
    if not configs:
        raise PrefkitError(f"There is no run of {method} under runs/ to resume. Name one with --out.")
    return max(configs, key=lambda path: path.stat().st_mtime_ns).parent


def _is_used(folder: Path) -> bool:
    return folder.is_file() or any(not path.name.endswith((STATE_FOLDER, ".partial")) for path in folder.glob("*"))


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise PrefkitError(f"There is no run at {folder}: it has no {CONFIG}. Check the path.")
    config = read_json(folder / CONFIG, _RESTORE)
    if not {"format_version", "kind", "method", "settings", "model"} <= config.keys():
        raise PrefkitError(f"{folder / CONFIG} is not that of a prefkit run. Choose another folder.")
    if config["format_version"] > RUN_FORMAT_VERSION:
        raise PrefkitError(
            f"{folder} has format_version {config['format_version']}, and this prefkit reads up to "
            f"{RUN_FORMAT_VERSION}. Install a newer prefkit from its source."
        )
    return config

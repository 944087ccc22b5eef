"""SIGKILL the real commands at random moments, and check that nothing is lost. Writes benchmarks/results/kills.json.

python benchmarks/kills.py [--kills 200] [--seed 0] [--only KIND]

Each victim is forked from this process, which has done the imports. Half are killed just before a random one of their
file operations, since few moments by the clock fall between two of those. The others are killed by the clock.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors
import torch

import datagen.cli
import trainer.cli
from annotators.journal import Journal
from data_cards import PrefkitError, open_dataset, validate
from data_cards.format.manifest import Manifest
from data_cards.store.writer import DatasetWriter, Draft
from trainer.core import loop
from trainer.runs.folder import CHECKPOINT, open_run

HERE = Path(__file__).resolve().parent
OUT, PRINTED, TOLD = Path("out"), Path("printed.txt"), Path("told.jsonl")
MEMO = OUT / ".prefkit/figures"
"""A cache of whatever the last card asked for. The card itself is compared."""
AT_AN_OPERATION, BY_THE_CLOCK = "at a file operation", "by the clock"
KILLS_IN_A_ROW = 4
KILLS_FOR_A_FAULT = 30
TRAINING = "--data base --hidden-size 16 --batch-size 8 --device cpu --out out --resume"
GYM = (
    "pref-gen gym Pendulum-v1 --eval-episodes 4 --pairs 20 --eval-pairs 4 --episode-length 4 --segment-length 4 "
    "--workers 1"
)
SETUP = (
    f"{GYM} --episodes 20 --out pendulum",
    "pref-gen import fewer.hdf5 --out recorded",
    "pref-gen propose recorded --pairs 8",
    "pref-gen metaworld --tasks reach --reasons softmax --episodes 6 --eval-episodes 2 --pairs 24 --eval-pairs 4 "
    "--episode-length 8 --segment-length 4 --workers 1 --out base",
    "pref-gen import train.npz --task mine --out imported",
)


@dataclass(frozen=True)
class Work:
    kind: str
    command: str
    start: str | None = None
    """The dataset of which ``out`` begins as a copy."""


WORK = (
    Work("Generation", f"{GYM} --episodes 160 --out out"),
    Work("Appending", f"{GYM} --episodes 120 --seed 1 --out out --append", "pendulum"),
    Work("Appending", "pref-gen import demos.hdf5 --out out --append", "recorded"),
    Work("Import", "pref-gen import demos.hdf5 --out out"),
    Work("Import", "pref-gen import train.npz --task mine --out out"),
    Work("Import", "pref-gen import validation.npz --task mine --split validation --out out", "imported"),
    Work("Annotation", "pref-gen annotate out --name new --teacher paid:teacher", "base"),
    Work("Annotation", "pref-gen annotate out --name new --from sheet.csv", "base"),
    Work("Merging", "pref-gen merge out --name new --labels pairs,regret,policy-regret", "base"),
    Work("Training", f"pref-train recouple --steps 200 {TRAINING}"),
    Work("Training", f"pref-train cpl --cloning-steps 150 --steps 150 --eval-episodes 0 {TRAINING}"),
)
TEACHER = """
import time

def teacher(a, b, rng):
    time.sleep(0.03)
    return float(rng.random() < 0.5)
"""


class LossError(Exception):
    """A kill cost something."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise LossError(otherwise)


# The victim's side.


def run(command: str) -> int:
    program, *_ = sys.argv = command.split()
    with PRINTED.open("w", buffering=1) as printed, redirect_stdout(printed), redirect_stderr(printed):
        try:
            {"pref-gen": datagen.cli.main, "pref-train": trainer.cli.main}[program]()
        except SystemExit as ending:
            return int(ending.code or 0)
    return 0


def tell(kind: str, what: Any) -> None:
    with TOLD.open("a") as file:
        file.write(json.dumps([kind, what]) + "\n")


def tell_after(owner: type, method: str, kind: str, what: Callable[..., Any]) -> None:
    """Work counts as acknowledged once ``method`` has returned."""
    real = getattr(owner, method)

    def telling(*arguments: Any, **options: Any) -> None:
        real(*arguments, **options)
        tell(kind, what(*arguments))

    setattr(owner, method, telling)


def shard_files(writer: DatasetWriter, name: str, shard: Any) -> dict[str, str]:
    """By their paths in ``out``. An append's are in a staging folder."""
    return {str((writer.root / file.path).relative_to(OUT)): digest(file.content) for file in shard.files}


def changes_out(event: str, arguments: tuple[Any, ...]) -> bool:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not (writes or event in ("os.rename", "os.remove", "os.rmdir")) or isinstance(arguments[0], int):
        return False
    in_a_tree = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)  # As rmtree names its files.
    return in_a_tree or Path(os.fsdecode(arguments[0])).absolute().is_relative_to(OUT.absolute())


def victim(command: str, fatal: int | None, began: Any) -> None:
    """Run ``command``, and die just before the file operation numbered ``fatal``."""
    tell_after(DatasetWriter, "add_shard", "shards", shard_files)
    tell_after(Journal, "append", "answers", lambda _, entry: [entry.pair_id, entry.choice])
    tell_after(Manifest, "save", "commits", lambda manifest, _: listed(manifest))
    tell_after(loop.Loop, "save", "checkpoints", lambda *_: saved_steps())
    loop.CHECKPOINT_SECONDS = 0
    operations = 0

    def count(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal operations
        if changes_out(event, arguments):
            if not operations:
                began.send(time.monotonic())
            if operations == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            operations += 1

    sys.addaudithook(count)
    status = run(command)
    began.send(operations)
    sys.exit(status)


# The checks.


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def listed(manifest: Manifest) -> dict[str, str]:
    """The files of rows. The card's pictures come and go."""
    return {path: info.sha256 for path, info in manifest.files.items() if path.endswith(".parquet")}


def told(kind: str) -> list[Any]:
    lines = TOLD.read_text().splitlines() if TOLD.exists() else []
    return [what for each, what in map(json.loads, lines) if each == kind]


def saved_steps() -> int:
    with safetensors.safe_open(OUT / CHECKPOINT, "np") as file:
        return sum(json.loads(file.metadata()["done"]).values())


def journalled() -> list[list[str]]:
    lines = [line for path in sorted(OUT.glob("journals/*.jsonl")) for line in path.read_text().splitlines()[1:]]
    return [[entry["pair_id"], entry["choice"]] for entry in map(json.loads, lines)]


def check_kept(work: Work) -> None:
    """What was acknowledged is there, none of it was done twice, and the folder opens or says that it is unfinished."""
    shards, answers, steps, commits = map(told, ("shards", "answers", "checkpoints", "commits"))
    commits += [listed(open_dataset(work.start).manifest)] if work.start else []
    joined = work.start and open_dataset(OUT).manifest.appended  # Its staged shards are then deleted.
    for path, wanted in (item for files in (*([] if joined else shards), *commits) for item in files.items()):
        require((OUT / path).exists() and digest((OUT / path).read_bytes()) == wanted, f"{path} is lost")
    require(all(shards.count(shard) == 1 for shard in shards), "a finished shard was made again")
    require(all(answer in journalled() for answer in answers), "an answer is lost")
    require(len(dict(answers)) == len(answers), "an answer was asked for again")
    if steps:
        require((OUT / CHECKPOINT).exists() and saved_steps() >= steps[-1], "a checkpoint is lost")
        earlier = [count for count in steps if count != steps[-1]]  # The last is saved again when training ends.
        require(steps == sorted(steps) and len(set(earlier)) == len(earlier), "saved steps were trained again")
    try:
        opened = (open_run if work.kind == "Training" else open_dataset)(OUT)
    except PrefkitError as error:
        untouched = not any(path.name != ".prefkit" and path.suffix != ".partial" for path in OUT.glob("*"))
        require(not commits and ("is unfinished" in str(error) or untouched), f"it does not open: {error}")
        return
    if work.kind != "Training":
        require(not (problems := validate(opened)), f"it is not valid: {problems}")
        require(all(files.items() <= listed(opened.manifest).items() for files in commits), "a commit is lost")


def outcome() -> dict[str, Any]:
    """Every file in ``out``, by its hash. Journals and events hold times, and a checkpoint's header has no order."""
    files = [path for path in OUT.rglob("*") if path.is_file() and not path.name.endswith("lock") and path != MEMO]
    loose = [path for path in files if path.suffix == ".jsonl" or path.name.startswith(("events.", CHECKPOINT))]
    hashes = {str(path.relative_to(OUT)): digest(path.read_bytes()) for path in files if path not in loose}
    return hashes | {"the answers": journalled(), "the number of other files": len(loose)}


# The killer's side.


@dataclass
class Target:
    """A command, with what an unkilled run of it does."""

    work: Work
    tally: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._clear()
        require(run(self.work.command) == 0, PRINTED.read_text())  # Here, so that no victim has anything to import.
        self.whole = outcome()
        self._clear()
        _, self.operations, self.seconds = self._attempt()
        self._check_whole()

    def round(self, kills: int, moments: random.Random) -> None:
        """From the start, kill the command up to ``kills`` times in a row, and then let it finish."""
        self._clear()
        self.tally["rounds"] += 1
        for _ in range(kills):
            by_clock = self.tally[BY_THE_CLOCK] < self.tally[AT_AN_OPERATION]
            delay, fatal = moments.uniform(0, self.seconds), moments.randrange(self.operations)
            if self._attempt(*((None, delay) if by_clock else (fatal, None)))[0] != -signal.SIGKILL:
                break  # It ended first, which is no kill.
            self.tally[BY_THE_CLOCK if by_clock else AT_AN_OPERATION] += 1
            check_kept(self.work)
        else:
            self._attempt()
        check_kept(self.work)
        self._check_whole()

    @property
    def kills(self) -> int:
        return self.tally[BY_THE_CLOCK] + self.tally[AT_AN_OPERATION]

    def _attempt(self, fatal: int | None = None, delay: float | None = None) -> tuple[int, int, float]:
        """The exit status, the file operations, and the seconds from the first of those."""
        has_set = self.work.start and "new" in open_dataset(OUT).label_sets
        ours, theirs = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=victim, args=(self.work.command, fatal, theirs))
        process.start()
        theirs.close()
        began, operations = time.monotonic(), 0
        with ours, suppress(EOFError):
            began = ours.recv()
            if not ours.poll(delay):
                process.kill()
            operations = ours.recv()
        process.join()
        status = process.exitcode or 0
        message = PRINTED.read_text()[-500:].strip()
        as_after_no_kill = has_set and "already has a label set" in message
        require(status in (0, -signal.SIGKILL) or as_after_no_kill, f"running it again fails: {message}")
        return status, operations, time.monotonic() - began

    def _check_whole(self) -> None:
        found = outcome()
        other = sorted(name for name in found | self.whole if found.get(name) != self.whole.get(name))
        require(not other, f"it ends unlike an unkilled run, in {', '.join(other[:4])}")

    def _clear(self) -> None:
        shutil.rmtree(OUT, ignore_errors=True)
        TOLD.unlink(missing_ok=True)
        if self.work.start:
            shutil.copytree(self.work.start, OUT)


def prepare() -> None:
    rng = np.random.default_rng(0)
    for name in ("train", "validation"):
        arrays = {f"{kind}_{side}": rng.normal(size=(6, 5, 3)) for kind in ("obs", "action") for side in (1, 2)}
        np.savez(f"{name}.npz", **arrays, label=np.arange(6) % 2)
    robomimic = runpy.run_path(str(HERE.parent / "tests/recordings.py"))["robomimic"]
    robomimic("demos.hdf5")
    robomimic("fewer.hdf5", count=8)
    Path("paid.py").write_text(TEACHER)
    for command in SETUP:
        require(run(command) == 0, PRINTED.read_text())
    rows = (f"{pair.pair_id},{rng.choice(['a', 'b'])}\n" for pair in open_dataset("base").pairs())
    Path("sheet.csv").write_text("pair_id,choice\n" + "".join(rows))


def planted_fault(kind: str) -> Any:
    """A fault in that kind of work, to show that the checks can fail."""
    add_file, save = Draft.add_file, loop.Loop.save

    def commit_first(draft: Draft, file: Any) -> None:
        if draft.root == OUT:
            draft.manifest.files[file.path] = file.info()
            draft.manifest.save(draft.root)
        add_file(draft, file)

    return {
        "Generation": mock.patch.object(DatasetWriter, "reuse_shard", lambda *_: False),
        "Appending": mock.patch.object(Draft, "add_file", commit_first),
        "Import": mock.patch("data_cards.store.writer.claim", lambda *_: None),
        "Annotation": mock.patch.object(Journal, "append", lambda journal, entry: journal._apply(entry)),
        "Merging": mock.patch.object(Draft, "add_file", commit_first),
        "Training": mock.patch.object(loop.Loop, "save", lambda self, *_: save(self)),  # Without Adam's state.
    }[kind]


def losses(targets: list[Target], kills: int, moments: random.Random) -> Iterator[tuple[str, str]]:
    """Kill the targets ``kills`` more times in all. Yields each command that lost something, and what."""
    last = kills + sum(target.kills for target in targets)
    while (left := last - sum(target.kills for target in targets)) > 0:
        target = min(targets, key=lambda target: target.kills)
        before = target.kills
        try:
            target.round(min(left, moments.randint(1, KILLS_IN_A_ROW)), moments)
        except LossError as loss:
            yield target.work.command, str(loss)
            if before == target.kills:
                return  # It fails with no kill at all.


def measure(kind: str, kills: int, seed: int) -> dict[str, Any]:
    targets, moments = [Target(work) for work in WORK if work.kind == kind], random.Random(f"{seed} {kind}")
    lost = list(losses(targets, kills, moments))
    tally = {key: sum(target.tally[key] for target in targets) for key in (AT_AN_OPERATION, BY_THE_CLOCK, "rounds")}
    with planted_fault(kind):
        _, found = next(losses(targets, KILLS_FOR_A_FAULT, moments), (None, None))
    return tally | {"losses": lost, "planted fault": found}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", help="One kind of work, such as Appending. Nothing is recorded then.")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Threads do not survive a fork.
    torch.set_num_threads(1)
    kinds, results = list(dict.fromkeys(work.kind for work in WORK if options.only in (None, work.kind))), {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare()
        for kind in kinds:
            results[kind] = measure(kind, -(-options.kills // len(kinds)), options.seed)
            print(kind, results[kind], file=sys.stderr)
    if not options.only:
        (HERE / "results/kills.json").write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any(found["losses"] or not found["planted fault"] for found in results.values()))

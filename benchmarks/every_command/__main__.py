"""Times every command and its Python call, whole, beside its floor. Use an otherwise idle Linux machine.

    python benchmarks/every_command [GROUP ...] [--lerobot SMALL LARGE]

A floor is the time to start Python, load the libraries that the work needs, read the data and decode any video, plus
the time that the call spends inside physics and PyTorch's layers. Workers' time is divided by the number of cores.
"""

import argparse
import array
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import GROUPS, Job, generators, video

from data_cards.base.limits import cores

HERE = Path(__file__).resolve().parent
RESULTS = HERE.parent / "results" / "commands.json"
SIZES = {"small": 1, "large": 10}
_IMPORTS = "import annotators, data_cards, datagen, trainer"


def timed(words: list[str], folder: Path, *, serves: bool = False, meter: str | None = None) -> tuple[float, int]:
    """The seconds that a program takes, and its process id."""
    paths = [str(HERE), *([str(HERE / "meter")] if meter else []), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "METER_DIR": meter or ""}
    program, pipe = Path(sys.executable).with_name(words[0]), subprocess.PIPE
    with (folder / "log").open("w") as log:
        began, output = time.perf_counter(), pipe if serves else log
        with subprocess.Popen([program, *words[1:]], -1, None, pipe, output, log, cwd=folder, env=environment) as child:
            failed = not child.stdout.readline() if child.stdout else child.wait()
            seconds = time.perf_counter() - began
            child.send_signal(signal.SIGINT)
    if failed:
        sys.exit(f"{shlex.join(words)} failed:\n{(folder / 'log').read_text()[-2000:]}")
    return seconds, child.pid


def measure(job: Job, work: Path) -> dict[str, float]:
    """The command and the call each have a folder of their own, so that neither finds the other's work done."""
    for folder in (work / "command", work / "call"):
        if job.before:
            timed(["python", "-c", f"import inputs; {job.before}"], folder)
    command, _ = timed(shlex.split(job.command), work / "command", serves=job.serves)
    with tempfile.TemporaryDirectory() as meter:
        call, pid = timed(["python", "-c", f"{_IMPORTS}\n{job.call}"], work / "call", serves=job.serves, meter=meter)
        inside = sum(
            array.array("d", path.read_bytes())[0] / (1 if path.name.startswith(f"{pid}-") else cores())
            for path in Path(meter).iterdir()
        )
    bare, _ = timed(["python", str(HERE / "bare.py"), *shlex.split(job.bare)], work / "call")
    return {"command": round(command, 2), "call": round(call, 2), "floor": round(bare + inside, 2)}


def prepare(work: Path, group: str, k: int) -> None:
    shutil.rmtree(work / group, ignore_errors=True)
    for side in ("command", "call"):
        (work / group / side).mkdir(parents=True)
    if group not in ("generators", "video"):
        made = work / "generators" / "command"
        made.mkdir(parents=True, exist_ok=True)
        timed(shlex.split(next(generators(k)).command), made)  # It does nothing if the dataset is there.
        for side in ("command", "call"):
            shutil.copytree(made / "sim", work / group / side / "sim")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)} and video [default: all]")
    parser.add_argument("--lerobot", nargs=2, metavar="DIR", help="two LeRobot datasets, the second ten times as long")
    parser.add_argument("--size", choices=SIZES, help="only this input [default: both]")
    parser.add_argument("--work", type=Path, default=Path("runs/bench/commands"), help="the folder for data and runs")
    parser.add_argument("--save", action="store_true", help="keep the figures in benchmarks/results/commands.json")
    given = parser.parse_args()
    sources = {k: str(Path(folder).resolve()) for k, folder in zip(SIZES.values(), given.lerobot or (), strict=False)}
    known = GROUPS | ({"video": lambda k: video(sources[k])} if sources else {})
    for group in set(given.groups) - set(known):
        parser.error(f"unknown group {group}; choose from {', '.join(GROUPS)}, or video with --lerobot")
    if not sources:
        print("The commands on video are left out. To time them, add --lerobot SMALL LARGE.")
    print(f"{'Seconds':36}{'input':>7}{'command':>9}{'Python':>9}{'floor':>9}")
    for group, size in itertools.product(given.groups or known, [given.size] if given.size else SIZES):
        prepare(work := given.work.resolve() / size, group, SIZES[size])
        for job in known[group](SIZES[size]):
            found = measure(job, work / group)
            slow = "  over twice the floor plus 3 s" if found["command"] > 2 * found["floor"] + 3 else ""
            print(f"{job.name:36}{size:>7}{''.join(f'{each:9.1f}' for each in found.values())}{slow}", flush=True)
            if given.save:
                saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
                saved.setdefault(job.name, {})[size] = found
                RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()

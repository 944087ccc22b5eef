"""Times every command and its Python call, whole, beside its floor. Use an otherwise idle Linux machine.

    python benchmarks/every_command [WORD ...] [--lerobot SMALL LARGE]

A floor is the time to start Python, load the libraries that the work needs, read the data and decode any video, plus
the time that the call spends inside physics and PyTorch's layers. Workers' time is divided by the number of cores.
"""

import argparse
import array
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

from jobs import Job, jobs

from data_cards.base.limits import cores

HERE = Path(__file__).resolve().parent
RESULTS = HERE.parent / "results" / "commands.json"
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
        folder.mkdir(parents=True, exist_ok=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="time only these commands, on what an earlier run left in --work")
    parser.add_argument("--lerobot", nargs=2, metavar="DIR", help="two LeRobot datasets, the second ten times as long")
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    parser.add_argument("--work", type=Path, default=Path("runs/bench/commands"), help="the folder for data and runs")
    parser.add_argument("--save", action="store_true", help="keep the figures in benchmarks/results/commands.json")
    given = parser.parse_args()
    sources = [str(Path(each).resolve()) for each in given.lerobot] if given.lerobot else [None, None]
    if not given.lerobot:
        print("The commands on video are left out. To time them, add --lerobot SMALL LARGE.")
    print(f"{'Seconds':36}{'input':>7}{'command':>9}{'Python':>9}{'floor':>9}")
    for size, k, source in [*zip(("small", "large"), (1, 10), sources, strict=True)][: 1 if given.small else 2]:
        work = given.work.resolve() / size
        for side in () if given.words else ("command", "call"):
            shutil.rmtree(work / side, ignore_errors=True)
        for job in jobs(k, source):
            if given.words and job.name.split()[0].rstrip(",") not in given.words:
                continue
            found = measure(job, work)
            slow = "  over twice the floor plus 3 s" if found["command"] > 2 * found["floor"] + 3 else ""
            print(f"{job.name:36}{size:>7}{''.join(f'{each:9.1f}' for each in found.values())}{slow}", flush=True)
            if given.save:
                saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
                saved.setdefault(job.name, {})[size] = found
                RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()

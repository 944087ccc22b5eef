"""prefkit beside what a user would run instead. Use an otherwise idle Linux machine.

    python benchmarks/speed [CASE ...]

The two sides of a case run in turn, each in a new process that is held to the same cores. Memory is the peak
of all of a side's processes together, so shared pages count more than once. Each side's function describes its work.
"""

import argparse
import functools
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from cases import CASES, LONG_CASES, Case

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"


def run_side(side: tuple[Any, ...], cores: int, work: Path) -> dict[str, float]:
    """Its facts, and the peak of the memory that all its processes held together."""
    report = work / "side.json"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(cores))
    environment = os.environ | threads | {"PYTHONPATH": str(ROOT)}
    with (work / "side.log").open("w") as log:
        command = [sys.executable, Path(__file__).resolve(), "--side", json.dumps([cores, *side])]
        child, peak = psutil.Popen(command, cwd=work, env=environment, stdout=log, stderr=log), 0
        while child.poll() is None:
            try:
                peak = max(peak, sum(process.memory_info().rss for process in [child, *child.children(True)]))
            except psutil.Error:
                continue
            time.sleep(0.5)
    if child.returncode:
        sys.exit(f"{side[0]} failed:\n{(work / 'side.log').read_text()[-2000:]}")
    return json.loads(report.read_text()) | {"peak_mb": round(peak / 1e6)}


_run_once = functools.cache(run_side)
"""Cases may share a long baseline."""


def be_side(cores: int, name: str, *arguments: Any) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    module, function = name.split(".")
    facts = getattr(importlib.import_module(module), function)(*arguments)
    Path("side.json").write_text(json.dumps({key: float(f"{value:.4g}") for key, value in facts.items()}))


def measure(case: Case, work: Path) -> dict[str, Any]:
    sides = {name: side for name, side in (("baseline", case.baseline), ("prefkit", case.ours)) if side}
    if case.preparation:
        _run_once(case.preparation, os.cpu_count() or 1, work)
    run = _run_once if case.repeats == 1 else run_side
    turns = [{name: run(side, case.cores, work) for name, side in sides.items()} for _ in range(case.repeats)]
    middle = {name: {key: median(turn[name][key] for turn in turns) for key in turns[0][name]} for name in sides}
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {"work": case.work, "processor": named[1] if named else platform.machine(), **middle}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"[default: {' '.join(CASES)}] Also: {' '.join(LONG_CASES)}")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="the folder for datasets")
    parser.add_argument("--save", action="store_true", help="keep the figures in benchmarks/results/speed.json")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    given, known = parser.parse_args(), CASES | LONG_CASES
    if given.side:
        return be_side(*given.side)
    for name in set(given.cases) - set(known):
        parser.error(f"unknown case {name}; choose from {', '.join(known)}")
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.cases or CASES:
        if name.startswith(("updates", "opening")):
            generate = [Path(sys.executable).with_name("pref-gen"), "metaworld", "--reasons", "softmax"]
            subprocess.run(generate, cwd=given.work, check=True, capture_output=True)
        result = measure(known[name], given.work.resolve())
        ours, theirs = result["prefkit"], result.get("baseline")
        ratio = f": {theirs['seconds'] / ours['seconds']:.2f}x as fast" if theirs else ""
        print(f"{name}: {result['work']}{ratio}")
        print("".join(f"  {side}: {result[side]}\n" for side in ("baseline", "prefkit") if side in result), flush=True)
        if given.save:
            saved = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: result}
            RESULTS.write_text(json.dumps({key: saved[key] for key in known if key in saved}, indent=1) + "\n")
    return None


if __name__ == "__main__":
    main()

"""How long a person who takes 5 s a pair waits in pref-train loop, between its rounds and within them.

python benchmarks/loop_wait.py DATASET [BUDGET] [PAIRS]

It answers the first PAIRS pairs in Chromium, and writes benchmarks/results/loop-wait.json.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import median

from labelling_wait import waits

SECONDS = 5


def main(source: str, budget: str = "100", pairs: str = "66") -> None:
    with tempfile.TemporaryDirectory() as folder:
        words = ["loop", "--data", source, "--teacher", "person", "--budget", budget, "--port", "0", "--out", folder]
        with subprocess.Popen([Path(sys.executable).with_name("pref-train"), *words], stderr=subprocess.PIPE) as run:
            try:
                address = next(filter(None, (re.search(r"http://\S+", line.decode()) for line in run.stderr)))[0]
                found, load = waits(address, int(pairs), SECONDS), os.getloadavg()[1]
            finally:
                run.kill()
        records = sorted(Path(folder, "rounds").glob("*.json"))
        ends = set(accumulate(len(json.loads(path.read_bytes())["queries"]) for path in records))
    within = [wait for number, wait in enumerate(found, start=1) if number not in ends]
    result = {
        "budget": int(budget),
        "between_rounds_ms": [round(wait) for number, wait in enumerate(found, start=1) if number in ends],
        "within_rounds_ms": {"median": round(median(within)), "longest": round(max(within)), "pairs": len(within)},
        "cores": os.cpu_count(),
        "load": round(load, 1),
    }
    Path(__file__).with_name("results").joinpath("loop-wait.json").write_text(json.dumps(result, indent=1) + "\n")
    print(result)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What one default run of ``improve`` from pixels costs, rollouts included. Run it after the table cameras.

python benchmarks/camera_cost.py runs/reproduce
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RESULTS = Path(__file__).resolve().parent / "results/camera-cost.json"
TASK = "window-open"


def main(root: Path) -> None:
    given = ["--data", root / f"data/{TASK}-cameras", "--labels", "answers-200-wrong-0-0", "--device", "cpu"]
    with tempfile.TemporaryDirectory() as out:
        command = ["pref-train", "improve", "--inputs", "pixels,robot", "--chunk", "8", *given, "--out", out]
        run, peak = psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}), 0
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (run, *run.children(recursive=True))))
            time.sleep(0.2)
        metrics, times = json.loads(Path(out, "metrics.json").read_bytes()), os.times()
    found = {
        "Cloning": 100 * metrics["cloning_success"][TASK],
        "improve": 100 * metrics["success"][TASK],
        "Core-seconds": times.children_user + times.children_system,
        "Peak MB": peak / 1e6,
    }
    RESULTS.write_text(json.dumps({TASK: found}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

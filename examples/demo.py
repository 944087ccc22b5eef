"""What `make demo` runs: ordinary commands on small datasets, and then their results in a few sentences.

    python examples/demo.py FOLDER

Run it again to resume.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

TASK = "plate-slide"
POLICIES = (
    f"pref-gen metaworld --tasks {TASK} --behavior heterogeneous --episodes 120 --eval-episodes 8 --pairs 1500 "
    "--eval-pairs 20 --out data/plate",
    "pref-gen annotate data/plate --name few --teacher oracle --split train --budget 200 --overwrite",
    "pref-train improve --data data/plate --labels few --eval-episodes 50 --out improve --resume",
    "pref-train ppl --data data/plate --labels regret --eval-episodes 50 --out ppl --resume",
)
REASONS = (
    "pref-gen maniskill --cause color --anchors place,pull --obs state --pairs 150 --eval-pairs 40 --out data/cubes",
    "pref-train recouple --data data/cubes --readout reasons --out recouple --resume",
    "pref-train bt-multi --data data/cubes --out no-reasons --resume",
)


def run(commands: tuple[str, ...], log: Path) -> None:
    """Run them in turn in the folder of ``log``, which takes what they print."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Two parts run at once, and their threads would fight.
    with log.open("w") as output:
        for command in commands:
            for stream in (sys.stdout, output):
                stream.write(f"$ {command}\n")
                stream.flush()
            program, *arguments = command.split()
            words = [Path(sys.executable).with_name(program), *arguments]
            if subprocess.run(words, cwd=log.parent, env=environment, stdout=output, stderr=output).returncode:
                sys.exit(f"This failed: {command}\nThe end of {log} is:\n{log.read_text()[-1500:]}")


def metrics(run: Path) -> dict[str, Any]:
    return json.loads((run / "metrics.json").read_bytes())


def policies(folder: Path) -> str:
    run(POLICIES, folder / "policies.log")
    improve, ppl = metrics(folder / "improve"), metrics(folder / "ppl")
    return f"""\
Preferences make a better policy
  A simulated robot arm must slide a plate into a goal. Most of its recorded tries fail.
  Simulated judges compared pairs of clips from them. In {improve["episodes"]} new tries, the robot succeeds:

    {improve["cloning_success"][TASK]:4.0%}  by imitating the recordings (behaviour cloning)
    {improve["success"][TASK]:4.0%}  after learning from 200 comparisons (improve)
    {ppl["success"][TASK]:4.0%}  after learning from 1,500 comparisons and the log-probs (PPL)
"""


def reasons(folder: Path) -> str:
    if not find_spec("mani_skill"):
        return "The part on reasons was left out: it needs ManiSkill, on Linux and x86-64.\n"
    run(REASONS, folder / "reasons.log")
    plain, with_reasons = (metrics(folder / name)["accuracy"]["test_swapped"] for name in ("no-reasons", "recouple"))
    return f"""\
Reasons tell the cause from a coincidence
  A robot handles one of two cubes. The judge wants the red one, which in training is also the larger.
  In the test the red cube is the smaller. A reward model agrees with the judge:

    {fmean(plain.values()):4.0%}  from the choices alone (Bradley–Terry)
    {fmean(with_reasons.values()):4.0%}  from choices with reasons, such as "the cube is red" (ReCouPLe)
"""


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The demo takes a minute or two. It runs these commands in {folder}, and keeps their output there.\n")
    with ThreadPoolExecutor() as threads:
        findings = list(threads.map(lambda part: part(folder), (policies, reasons)))
    print(
        "",
        *findings,
        "These are single small runs. docs/results.md has the full results. Try next:\n",
        f"  source {Path(sys.prefix, 'bin', 'activate')}",
        f"  pref-train eval {folder / 'improve'} --video        # film the policy",
        f"  pref-gen label {folder / 'data/plate'} --name me    # be the judge, in a browser",
        sep="\n",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

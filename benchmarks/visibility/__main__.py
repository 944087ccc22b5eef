"""Whether clips show the fingers, the object and the goal, by segmentation masks. It fails if a task's do not.

    python benchmarks/visibility [--tasks shelf-place,maniskill/pick] [--sheets runs/visibility]

Look at the contact sheets too. A run of every task at the usual size is recorded in benchmarks/results.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import maniskill_tasks
import metaworld_tasks
import numpy as np
from PIL import Image, ImageDraw
from shares import FIRST_SEED, WANTED, Seen, passes

from datagen import ManiSkillSettings, generate_maniskill
from datagen.maniskill.tasks import TASKS
from datagen.metaworld.tasks import INSTRUCTIONS
from datagen.workers import Job, WorkerPool

MANISKILL = "maniskill/"
ALL = [*INSTRUCTIONS, *(MANISKILL + task for task in TASKS)]
STARTS = 3
_SHEET_ROWS, _ROW_HEIGHT = 9, 180


def measured(tasks: list[str], starts: int) -> Iterator[tuple[str, Seen]]:
    for task in tasks:
        if task in INSTRUCTIONS:
            yield task, metaworld_tasks.measure(task, starts)
    if planned := [task.removeprefix(MANISKILL) for task in tasks if task not in INSTRUCTIONS]:
        settings = ManiSkillSettings(tasks=planned, pairs=starts, eval_pairs=1, obs="state", seed=FIRST_SEED)
        with tempfile.TemporaryDirectory() as folder, WorkerPool(1) as pool:
            dataset = generate_maniskill(settings, Path(folder) / "data", workers=1)
            for task in planned:
                job = Job(task, maniskill_tasks.measure, (dataset.episodes(tasks=[task]),))
                yield MANISKILL + task, pool.map([job])[0]


def write_sheets(found: dict[str, Seen], folder: Path) -> None:
    """A row for each task: its start, middle and success in the first view, and then in the second."""
    rows = []
    for task, seen in found.items():
        row = Image.fromarray(np.hstack(seen.frames))
        row.thumbnail((row.width, _ROW_HEIGHT))
        ImageDraw.Draw(row).text((4, 2), task, font_size=15, stroke_width=2, stroke_fill="black")
        rows.append(row)
    folder.mkdir(parents=True, exist_ok=True)
    for number, first in enumerate(range(0, len(rows), _SHEET_ROWS), start=1):
        group = rows[first : first + _SHEET_ROWS]
        sheet = Image.new("RGB", (max(row.width for row in group), _ROW_HEIGHT * len(group)))
        for place, row in enumerate(group):
            sheet.paste(row, (0, place * _ROW_HEIGHT))
        sheet.save(folder / f"sheet-{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=lambda names: names.split(","), default=ALL)
    parser.add_argument("--starts", type=int, choices=range(1, 21), metavar="N", default=STARTS)
    parser.add_argument("--sheets", type=Path, default=Path("runs/visibility"))
    flags = parser.parse_args()
    if unknown := [task for task in flags.tasks if task not in ALL]:
        parser.error(f"There is no task {unknown[0]}. Choose from {', '.join(ALL)}.")
    os.environ.setdefault("LP_NUM_THREADS", "0")
    found, results = {}, {"Meta-World": {}, "ManiSkill": {}}
    for task, seen in measured(flags.tasks, flags.starts):
        found[task], shares = seen, {key: round(float(share), 3) for key, share in seen.shares.items()}
        results["Meta-World" if task in INSTRUCTIONS else "ManiSkill"][task.removeprefix(MANISKILL)] = shares
        print(task, json.dumps(shares), flush=True)
    write_sheets(found, flags.sheets)
    if (flags.tasks, flags.starts) == (ALL, STARTS):
        target = Path(__file__).resolve().parent.parent / "results/visibility.json"
        target.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    if hidden := [task for task, seen in found.items() if not passes(task, seen.shares)]:
        sys.exit(f"The fingers or the object can be seen in under {WANTED:.0%} of the frames of {', '.join(hidden)}.")


if __name__ == "__main__":
    main()

"""Checks the trainer on a GPU against the CPU, and times its updates on both.

    make gpu-check

It needs no installed prefkit, network, simulator or language model. With no GPU, it tries the steps that need none.
"""

import argparse
import json
import platform
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
sys.path[1:1] = [str(ROOT), str(ROOT / ".gpu-wheels" / PYTHON)]
try:
    import torch
    from measures import TOLERANCES, check_method
    from methods import METHODS

    from data_cards.base.errors import PrefkitError, brief
    from trainer.core.devices import WARM_UP, choose_device, has_fast_bfloat16
except ModuleNotFoundError as error:
    sys.exit(
        f"error: this Python has no {error.name}. Install it; or where there is a network, run "
        f"`make gpu-wheels GPU_PYTHON={PYTHON}` and bring .gpu-wheels along. "
        "That fetches pydantic and lazy_loader, and WHEELS=NAME adds others."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", help=f"[default: {' '.join(METHODS)}]")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=50, help="updates in each training and timing")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    given = parser.parse_args()
    for name in set(given.methods) - set(METHODS):
        parser.error(f"unknown method {name}; choose from {', '.join(METHODS)}")
    if given.steps <= WARM_UP:
        parser.error(f"--steps should be above {WARM_UP}, or no update is replayed")
    try:
        device = choose_device(given.device)
    except PrefkitError as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    on_gpu = device.type == "cuda"
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU alone: no GPU was checked"
    report: dict[str, Any] = {
        "gpu": on_gpu,
        "device": where,
        "bfloat16": has_fast_bfloat16(device),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: metadata.version(name) for name in ("torch", "numpy")},
        "steps": given.steps,
        "tolerances": TOLERANCES,
        "passed": False,
    }
    print(f"Running on {where}.", flush=True)
    rows: list[dict[str, Any]] = []
    for name in given.methods or METHODS:
        try:
            cloned = any(row["phase"].endswith("cloning") for row in rows)
            for row in check_method(name, device, given.steps, cloning=not cloned):
                rows.append({key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()})
                times = ", ".join(f"{key[:-3]} {row[key]:.2f} ms" for key in row if key.endswith("_ms"))
                print(f"{name}, {row['phase']}: {times}. {'; '.join(row['failures']) or 'Passed'}.", flush=True)
        except Exception as error:  # Time on a GPU is scarce, so one run shows every method's faults.
            traceback.print_exc()
            rows.append({"method": name, "phase": "", "failures": [f"{type(error).__name__}: {brief(error)}"]})
        _write(given.out, report, rows)
    report["passed"] = not any(row["failures"] for row in rows)
    _write(given.out, report, rows)
    print(f"{'Passed' if report['passed'] else 'FAILED'} on {where}. Wrote {given.out}.")
    sys.exit(not report["passed"])


def _write(path: Path, report: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.write_text(f'{json.dumps(report)[:-1]}, "phases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()

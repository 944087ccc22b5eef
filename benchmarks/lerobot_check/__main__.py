"""``make lerobot-check``: follow the commands that prefkit prints, from a LeRobot folder to the real ``lerobot-train``.

A v2.1 dataset is graded, curated, converted, and trains ACT. Its converted copy, as a v3.0 source, is then curated
too, and trains SmolVLA with weights. Trackers are off and nothing is pushed. SmolVLA downloads a tokenizer.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import reaching

EPISODES = 60
BRIEFLY = (
    "--steps=2 --batch_size=2 --num_workers=0 --log_freq=1 --policy.device=cpu --dataset.video_backend=pyav "
    "--trackio.enable=false"
)
ACT = (
    "--policy.pretrained_backbone_weights=null --policy.dim_model=32 --policy.dim_feedforward=32 "
    "--policy.n_encoder_layers=1 --policy.use_vae=false"
)
SMOLVLA = (
    "--policy.type=smolvla --policy.vlm_model_name=HuggingFaceTB/SmolVLM2-256M-Video-Instruct "
    "--policy.num_vlm_layers=2 '--policy.resize_imgs_with_padding=[64,64]'"
)


def shell(line: str, work: Path, programs: Path) -> str:
    """Run ``line`` as if it were pasted where ``programs`` is the active environment, and give what it prints."""
    print(f"$ {line}", flush=True)
    changed = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    changed |= {"HF_LEROBOT_HOME": str(work / "cache"), "HF_DATASETS_CACHE": str(work / "cache")}
    done = subprocess.run(line, shell=True, cwd=work, env=os.environ | changed, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def printed(start: str, text: str) -> str:
    return re.findall(rf"(?m)(?:^ +|Next: )({start}.*)", text)[-1]


def digest(folder: Path) -> dict[Path, str]:
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def share(weights: dict[str, list[float]], planted: dict[int, tuple[bool, slice]], spoiled: bool) -> float:
    """The mean weight in the stretches of spoiled episodes, or of clean ones, over that of the frames outside them."""
    inside, outside = [], []
    for number, frames in weights.items():
        is_spoiled, stretch = planted[int(number)]
        inside += frames[stretch] if is_spoiled == spoiled else []
        outside += [*np.delete(frames, stretch)] if is_spoiled or not spoiled else frames
    return round(float(np.mean(inside) / np.mean(outside)), 3)


def check(work: Path, lerobot: Path, seed: int) -> dict[str, object]:
    ours, planted = Path(sys.executable).parent, reaching.write(work / "reach", EPISODES, seed)
    before = digest(work / "reach")
    grades = "".join(f"{number},{1 if spoiled else 5}\n" for number, (spoiled, _) in planted.items())
    (work / "grades.csv").write_text(f"episode_index,grade\n{grades}")
    said = shell("pref-gen import reach --out data/reach", work, ours)
    from_sheet = printed("pref-gen label", said).replace("label", "annotate", 1).replace("--grade", "--from grades.csv")
    print(said := shell(printed("pref-train bt", shell(from_sheet, work, ours)), work, ours))
    print(said := shell(curate := printed("pref-train curate", said) + " --keep 0.7", work, ours))
    shell(printed("python -m", said), work, lerobot)
    shell(f"{printed('lerobot-train', said)} {BRIEFLY} {ACT} --output_dir=act", work, lerobot)
    converted = digest(work / "curated")
    done = json.loads(shell(f"{curate} --source curated --out again --json", work, ours))
    weighted = shlex.join(["lerobot-train", *done["train_flags"], *done["weight_flags"], "--policy.push_to_hub=false"])
    shell(f"{weighted} {BRIEFLY} {SMOLVLA} --output_dir=smolvla", work, lerobot)
    shell(f"python '{Path(__file__).resolve().with_name('weights.py')}' weights.json act smolvla", work, lerobot)

    found, listed = (json.loads((work / name).read_text()) for name in ("weights.json", "curated/prefkit.json"))
    weights, scores = found["smolvla"], (work / "again/scores/prefkit.parquet").read_bytes()
    results = {
        "episodes": EPISODES,
        "excluded": len(listed["exclude_episodes"]),
        "excluded_spoiled": sum(planted[number][0] for number in listed["exclude_episodes"]),
        "spoiled": sum(spoiled for spoiled, _ in planted.values()),
        "bad_stretches": share(weights["all"], planted, True),
        "bad_stretches_of_kept": share(weights["trained"], planted, True),
        "clean_stretches": share(weights["all"], planted, False),
    }
    checks = {
        "the sources are unchanged": (before, converted) == (digest(work / "reach"), digest(work / "curated")),
        "both policies trained on the kept episodes alone": all(
            sorted(map(int, run["trained"])) == listed["keep_episodes"] != sorted(planted) for run in found.values()
        ),
        "the converted copy has the same scores": (work / "curated/scores/prefkit.parquet").read_bytes() == scores,
        "bad stretches have under a third of the weight": max(results[k] for k in results if "bad" in k) < 1 / 3,
        "clean stretches have their weight": results["clean_stretches"] > 2 / 3,
    }
    print(json.dumps(results, indent=2))
    if failed := [name for name, passed in checks.items() if not passed]:
        sys.exit(f"It is not so that {', or that '.join(failed)}.")
    print(f"Passed: {'; '.join(checks)}.")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, required=True, help="a virtual environment that has LeRobot")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep everything")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--record", type=Path, help="a JSON file for the figures")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        figures = check((given.work or Path(temporary)).resolve(), given.environment.resolve() / "bin", given.seed)
    if given.record:
        given.record.write_text(json.dumps(figures, indent=2) + "\n")

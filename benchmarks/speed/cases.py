"""What is timed, and against what."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """Each side is ``module.function`` and its arguments. It returns its ``seconds`` for a unit, and other facts."""

    work: str
    baseline: tuple[Any, ...] | None
    ours: tuple[Any, ...]
    cores: int = 1
    repeats: int = 3
    preparation: tuple[Any, ...] | None = None
    """Called like a side, once and untimed, to leave data in the working folder."""


CASES = {
    "frames": Case("A ManiSkill episode with 128 px frames", ("cubes.stock", "rgb"), ("cubes.ours", "rgb"), repeats=1),
    "state": Case("A ManiSkill episode, state only", ("cubes.stock", "none"), ("cubes.ours", "none"), repeats=1),
    "steps": Case("A Meta-World step", ("rollouts.plain",), ("rollouts.ours",)),
    "physics": Case(
        "A step of the expert's rollouts", ("rollouts.rollout_step", True), ("rollouts.rollout_step", False)
    ),
    "workers": Case("A dataset, by 2 workers", ("commands.workers", 1), ("commands.workers", 2), cores=2, repeats=1),
    "updates": Case("A ReCouPLe update", ("updates.plain",), ("updates.ours", True), repeats=1),
    "updates-float32": Case("The same without bfloat16", ("updates.plain",), ("updates.ours", False), repeats=1),
    "opening": Case("Opening 12,000 pairs", ("opening.by_rows", True), ("opening.ours",), cores=2, repeats=1),
    "opening-columns": Case(
        "The same, with only three columns read", ("opening.by_rows", False), ("opening.ours",), cores=2, repeats=1
    ),
    "annotate": Case(
        "`annotate --budget 100` on 50 tasks", None, ("annotating.annotate",), 1, 1, ("annotating.prepare",)
    ),
    "pairing": Case("A million pairs, drawn the slowest way", None, ("pairing.every_way",), repeats=1),
    "help": Case("The slower `--help`", None, ("commands.help_screens",), repeats=1),
}
LONG_CASES = {
    f"scale-{simulator}": Case(
        f"One {name} task, at ten times its episodes and pairs",
        ("commands.scaled", simulator, 1),
        ("commands.scaled", simulator, 10),
        cores=2,
        repeats=1,
    )
    for simulator, name in (("maniskill", "ManiSkill"), ("metaworld", "Meta-World"))
} | {
    name: Case(work, None, ("commands.metaworld", *flags), cores=2, repeats=1)
    for name, work, *flags in (
        ("metaworld", "`pref-gen metaworld --reasons softmax`"),
        ("no-values", "The same with `--no-values`", "--no-values"),
    )
}
LONG_CASES |= {
    "envpool": Case("A Meta-World step with random actions", ("peers.peer", "envpool"), ("peers.steps",)),
    "lerobot-all": Case("A frame of real video, in order", ("peers.peer", "lerobot", 1), ("peers.frames", True)),
    "lerobot-any": Case("The same, at random", ("peers.peer", "lerobot", 0), ("peers.frames", False)),
}
LONG_CASES |= {
    f"memory-{side}": Case(
        work, (f"large.{side}", 1000), (f"large.{side}", None), repeats=1, preparation=(f"large.make_{data}",)
    )
    for side, data, work in (
        ("states", "states", "ReCouPLe on ten times the default data"),
        ("policy", "states", "P-IQL on that"),
        ("export", "states", "A 0.9 GB npz export of that"),
        ("frames", "frames", "A pixel model on 10 GB of decoded frames"),
    )
}

"""Dividing a dataset into shards. A task's rows do not depend on which other tasks are made."""

from dataclasses import dataclass, replace

from data_cards.base.errors import PrefkitError
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import TASKS, RobotMesh, Task
from datagen.maniskill.variants import Variant
from datagen.maniskill.vulkan import Driver, find_driver

POLICY = "planner"
PAIRS_PER_SHARD = 25


@dataclass(frozen=True)
class Camera:
    """How frames are drawn."""

    driver: Driver
    image_size: int
    mesh: RobotMesh
    on_cluster: bool = False
    """Whether ``driver`` was found on another machine, so that a worker must find its own."""
    fetch_driver: bool = True

    def on_this_machine(self) -> "Camera":
        driver = find_driver(self.fetch_driver) if self.on_cluster else self.driver
        if driver.device != self.driver.device:
            raise PrefkitError(
                f"One node renders with {self.driver.device} and another with {driver.device}, so frames would "
                "differ between shards. Use nodes of one kind, or --obs state."
            )
        return replace(self, driver=driver)


@dataclass(frozen=True)
class ShardPlan:
    """All that a shard depends on."""

    task: Task
    split: str
    index: int
    seed: int
    first_pair: int
    variant: Variant
    values: tuple[str, ...]
    """The larger cube's value of the cue in each of the shard's pairs."""
    twins: bool
    camera: Camera | None

    @property
    def name(self) -> str:
        last = self.first_pair + len(self.values) - 1
        return f"{self.task.name} {self.split} pairs {self.first_pair}-{last}"


def plan_shards(settings: ManiSkillSettings, camera: Camera | None) -> list[ShardPlan]:
    plans: list[ShardPlan] = []
    for split in ("validation", "train"):
        first_index = len(plans)
        for task in (TASKS[name] for name in settings.all_tasks):
            values = _values(settings, task, split)
            for first in range(0, len(values), PAIRS_PER_SHARD):
                plan = ShardPlan(
                    task=task,
                    split=split,
                    index=len(plans) - first_index,
                    seed=settings.seed,
                    first_pair=first,
                    variant=settings.variant,
                    values=values[first : first + PAIRS_PER_SHARD],
                    twins=settings.has_twins and split != "train" and task.name not in settings.variant.anchors,
                    camera=camera,
                )
                plans.append(plan)
    return plans


def _values(settings: ManiSkillSettings, task: Task, split: str) -> tuple[str, ...]:
    variant = settings.variant
    pairs, strength = (settings.pairs, settings.confound) if split == "train" else (settings.eval_pairs, 1)
    strength = 0.5 if task.name in variant.anchors else strength
    return variant.confound.dealt(variant.usual(task), pairs, strength, settings.seed, task.name)

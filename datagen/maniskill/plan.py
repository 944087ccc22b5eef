"""Dividing a dataset into shards. A task's rows do not depend on which other tasks are made."""

from dataclasses import dataclass, replace

from data_cards.errors import PrefkitError
from data_cards.seeding import random_stream
from data_cards.shards import Shard
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import TASKS, Color, RobotMesh, Task, other_color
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
    large_colors: tuple[Color, ...]
    """The larger cube's colour in each of the shard's pairs."""
    twins: bool
    camera: Camera | None

    @property
    def name(self) -> str:
        last = self.first_pair + len(self.large_colors) - 1
        return f"{self.task.name} {self.split} pairs {self.first_pair}-{last}"


def plan_shards(settings: ManiSkillSettings, camera: Camera | None) -> list[ShardPlan]:
    plans: list[ShardPlan] = []
    for split in ("validation", "train"):
        first_index = len(plans)
        for task in (TASKS[name] for name in settings.tasks):
            training = split == "train"
            colors = training_colors(task, settings) if training else (task.large_color,) * settings.eval_pairs
            for first in range(0, len(colors), PAIRS_PER_SHARD):
                plan = ShardPlan(
                    task=task,
                    split=split,
                    index=len(plans) - first_index,
                    seed=settings.seed,
                    first_pair=first,
                    large_colors=colors[first : first + PAIRS_PER_SHARD],
                    twins=settings.swap_colors and not training,
                    camera=camera,
                )
                plans.append(plan)
    return plans


def training_colors(task: Task, settings: ManiSkillSettings) -> tuple[Color, ...]:
    """The larger cube's colour in each training pair. A lower confound only recolours more pairs."""
    ranks = random_stream("confound", settings.seed, task.name).permutation(settings.pairs)
    usual = round(settings.confound * settings.pairs)
    return tuple(task.large_color if rank < usual else other_color(task.large_color) for rank in ranks)


def run_shard(plan: ShardPlan) -> Shard:
    """A worker's job. The simulator is imported here, so that only workers load it."""
    if plan.camera is not None:
        camera = plan.camera.on_this_machine()
        camera.driver.activate()
        plan = replace(plan, camera=camera)
    from datagen.maniskill.shards import make_shard

    return make_shard(plan)

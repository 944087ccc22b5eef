"""A dataset's shards: each is a few layouts of one task, solved for both cubes by a worker.

A task's rows do not depend on which other tasks are made. Only workers import the simulator and the renderer.
"""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import derive_seed
from data_cards.format.records import Episode
from data_cards.format.schema import EncodedFile, Shard, encode_episodes, encode_videos
from data_cards.store.video import encode_video
from datagen.maniskill.scenes import COLOR, Layout, Scene, Variant, draw_layout, draw_slots
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import CONTROL_HZ, SIZES, TASKS, RobotMesh, Size, Task
from datagen.maniskill.vulkan import Driver, find_driver

if TYPE_CHECKING:
    from datagen.maniskill.physics import Rollout

_Solved = tuple[Scene, dict[Size, "Rollout"]]
"""A pair: its scene, and the rollout for each cube, in the order of storing."""
POLICY = "planner"
PAIRS_PER_SHARD = 25
MAX_DRAWS = 10
"""Layouts tried for one pair before giving up."""
_freeze_imports = cache(gc.freeze)
"""ManiSkill collects garbage for every new scene, which is quick once it passes over all that was imported."""


@dataclass(frozen=True)
class RenderPlan:
    """How frames are drawn."""

    driver: Driver
    image_size: int
    mesh: RobotMesh
    on_cluster: bool = False
    """Whether ``driver`` was found on another machine, so that a worker must find its own."""
    fetch_driver: bool = True

    def activated(self) -> "RenderPlan":
        """With this machine's driver, which the process then uses."""
        driver = find_driver(self.fetch_driver) if self.on_cluster else self.driver
        if driver.device != self.driver.device:
            raise PrefkitError(
                f"One node renders with {self.driver.device} and another with {driver.device}, so frames would "
                "differ between shards. Use nodes of one kind, or --obs state."
            )
        driver.activate()
        return replace(self, driver=driver)


@dataclass(frozen=True)
class ShardPlan:
    """All that a shard depends on."""

    task: Task
    split: str
    index: int
    seed: int
    variant: Variant
    values: dict[int, str]
    """The larger cube's value of the cue, by the number of each of the shard's pairs."""
    twins: bool
    camera: RenderPlan | None

    @property
    def name(self) -> str:
        return f"{self.task.name} {self.split} pairs {min(self.values)}-{max(self.values)}"


def plan_shards(settings: ManiSkillSettings, camera: RenderPlan | None) -> list[ShardPlan]:
    variant, seed = Variant.of(settings), settings.seed
    plans: list[ShardPlan] = []
    for split, pairs, share in (("validation", settings.eval_pairs, 1), ("train", settings.pairs, settings.confound)):
        earlier = len(plans)
        for task in (TASKS[name] for name in settings.all_tasks):
            values = list(enumerate(variant.values(task, pairs, share, seed)))
            twins = settings.has_twins and split != "train" and task.name not in variant.anchors
            for first in range(0, pairs, PAIRS_PER_SHARD):
                own = dict(values[first : first + PAIRS_PER_SHARD])
                plans.append(ShardPlan(task, split, len(plans) - earlier, seed, variant, own, twins, camera))
    return plans


def make_shard(plan: ShardPlan) -> Shard:
    """The episodes of ``plan``, two for each pair, with their videos and swapped twins."""
    if plan.camera is not None:  # Before SAPIEN is imported.
        plan = replace(plan, camera=plan.camera.activated())
    from datagen.maniskill.physics import Physics
    from datagen.maniskill.planner import PlanFailedError, plan_actions

    def attempt(layout: Layout, size: Size) -> "Rollout | None":
        try:
            rollout = physics.run(layout, plan_actions(plan.task, layout, layout.places[size]))
        except PlanFailedError:
            return None
        return rollout if rollout.solved[size] else None

    _freeze_imports()
    physics = Physics(plan.task)  # State survives a reset, so each shard gets its own scene.
    counts: Counter[str] = Counter()
    solved = [_solve(plan, attempt, number, counts) for number in plan.values]
    splits = (plan.split, "test_swapped") if plan.twins else (plan.split,)
    by_split = zip(splits, zip(*solved, strict=True), strict=True)
    return Shard([file for split, pairs in by_split for file in _files(plan, split, pairs)], counts)


def _solve(
    plan: ShardPlan, attempt: Callable[[Layout, Size], "Rollout | None"], number: int, counts: Counter[str]
) -> list[_Solved]:
    """A pair, and then its twin if the plan has them."""
    task, variant, value = plan.task, plan.variant, plan.values[number]
    for draw in range(MAX_DRAWS):
        seed = derive_seed("maniskill", plan.seed, task.name, plan.split, number, draw)
        layout = draw_layout(task, np.random.default_rng(seed))
        counts[f"{task.name}_layouts_drawn"] += 1
        solved: list[_Solved] = []
        for each in (value, variant.confound.swapped(value)) if plan.twins else (value,):
            scene = variant.scene(layout, each, seed)
            # A twin has its pair's motions. Where the cubes changed places, each episode follows its place.
            if not solved or variant.cue == "position":
                sizes = SIZES[::-1] if solved else SIZES
                rollouts = {size: rollout for size in sizes if (rollout := attempt(scene.layout, size))}
                counts.update({f"{task.name}_{size}_cube_failures": int(size not in rollouts) for size in sizes})
            solved.append((scene, rollouts))
        if all(len(rollouts) == len(SIZES) for _, rollouts in solved):
            return solved
    raise PrefkitError(
        f"The planner failed on {MAX_DRAWS} layouts of {task.name} in a row, which points to a broken "
        "installation. Run `pref-gen doctor`."
    )


def _files(plan: ShardPlan, split: str, solved: Sequence[_Solved]) -> list[EncodedFile]:
    episodes = [_episode(plan, scene, *each) for scene, rollouts in solved for each in rollouts.items()]
    files = [encode_episodes(split, plan.index, episodes)]
    if camera := plan.camera:
        from datagen.maniskill.rendering import shared_renderer

        renderer = shared_renderer(camera.driver, camera.image_size, camera.mesh)
        videos = {episode.episode_id: encode_video(renderer.frames(episode), fps=CONTROL_HZ) for episode in episodes}
        files.append(encode_videos(split, plan.index, videos))
    return files


def _episode(plan: ShardPlan, scene: Scene, target: Size, rollout: "Rollout") -> Episode:
    attributes = scene.attributes | {"target": target}
    if plan.variant.cause:
        attributes[COLOR.cue] = COLOR.of_cube(attributes[COLOR.attribute], target)
    return Episode(
        task=plan.task.name,
        policy=POLICY,
        seed=scene.seed,
        success=True,
        terminated=True,
        observations=scene.observe(rollout.states, draw_slots(scene.seed, target)),
        actions=rollout.actions,
        rewards=rollout.reward_terms.sum(axis=1),
        reward_terms=rollout.reward_terms,
        sim_states=rollout.sim_states,
        attributes=attributes,
    )

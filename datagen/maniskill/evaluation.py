"""Rolling a state policy out. It needs no Vulkan driver."""

from collections.abc import Callable, Sequence

import numpy as np

from data_cards.base.seeding import random_stream
from data_cards.format.records import Floats
from datagen.maniskill.layouts import draw_layout
from datagen.maniskill.observations import draw_slots, observe
from datagen.maniskill.physics import Physics
from datagen.maniskill.tasks import MAX_STEPS, TASKS, Task
from datagen.maniskill.variants import Variant


def controller_successes(
    task: str, act: Callable[[Floats], Floats], seeds: Sequence[int], variant: Variant
) -> list[bool]:
    """Whether ``act`` solves the task with the larger cube, at any step, from the layout of each seed.

    It is given observations as a dataset stores them, in the task's usual scene.
    """
    physics = Physics(TASKS[task])
    return [_succeeds(physics, TASKS[task], act, seed, variant) for seed in seeds]


def _succeeds(physics: Physics, task: Task, act: Callable[[Floats], Floats], seed: int, variant: Variant) -> bool:
    scene = variant.scene(variant.usual(task), seed)
    layout, slots = scene.arranged(draw_layout(task, random_stream("evaluation", seed))), draw_slots(seed)
    rollout = physics.control(
        layout, lambda state: np.asarray(act(observe(state[None], layout, scene, slots)[0])), MAX_STEPS
    )
    return bool(rollout.reward_terms[:, -1].any())

"""One unit of work: a few layouts of one task, each solved for both cubes. Runs in a worker."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import derive_seed
from data_cards.format.records import Episode
from data_cards.store.shards import EncodedFile, Shard, encode_episodes, encode_videos
from data_cards.store.video import encode_video
from datagen.maniskill.confounds import COLOR
from datagen.maniskill.graphics.rendering import shared_renderer
from datagen.maniskill.layouts import Layout, draw_layout
from datagen.maniskill.observations import draw_slots, observe
from datagen.maniskill.physics import Physics, Rollout
from datagen.maniskill.plan import POLICY, ShardPlan
from datagen.maniskill.planning.planner import PlanFailedError
from datagen.maniskill.planning.solutions import plan_actions
from datagen.maniskill.tasks import CONTROL_HZ, SIZES, Color, Size, Task

MAX_DRAWS = 10
"""Layouts tried for one pair before giving up."""


@dataclass(frozen=True)
class _Solved:
    seed: int
    layout: Layout
    rollouts: dict[Size, Rollout]


def make_shard(plan: ShardPlan) -> Shard:
    """The episodes of ``plan``, two for each pair, with their videos and swapped twins."""
    physics = Physics(plan.task)  # State survives a reset, so each shard gets its own scene.
    counts: Counter[str] = Counter()
    solved = [_solve(plan, physics, plan.first_pair + offset, counts) for offset in range(len(plan.large_colors))]
    files = _files(plan, plan.split, solved, plan.large_colors)
    if plan.twins:
        files += _files(plan, "test_swapped", solved, tuple(map(COLOR.swapped, plan.large_colors)))
    return Shard(files, counts)


def _solve(plan: ShardPlan, physics: Physics, pair: int, counts: Counter[str]) -> _Solved:
    task = plan.task
    for draw in range(MAX_DRAWS):
        seed = derive_seed("maniskill", plan.seed, task.name, plan.split, pair, draw)
        layout = draw_layout(task, np.random.default_rng(seed))
        counts[f"{task.name}_layouts_drawn"] += 1
        rollouts = {}
        for size in SIZES:
            rollout = _attempt(task, physics, layout, size)
            counts[f"{task.name}_{size}_cube_failures"] += rollout is None
            if rollout is not None:
                rollouts[size] = rollout
        if len(rollouts) == len(SIZES):
            return _Solved(seed, layout, rollouts)
    raise PrefkitError(
        f"The planner failed on {MAX_DRAWS} layouts of {task.name} in a row, which points to a broken "
        "installation. Run `pref-gen doctor`."
    )


def _attempt(task: Task, physics: Physics, layout: Layout, size: Size) -> Rollout | None:
    try:
        rollout = physics.run(layout, plan_actions(task, layout, layout.places[size]))
    except PlanFailedError:
        return None
    return rollout if rollout.solved[size] else None


def _files(plan: ShardPlan, split: str, solved: list[_Solved], large_colors: tuple[Color, ...]) -> list[EncodedFile]:
    episodes, videos = [], {}
    for pair, color in zip(solved, large_colors, strict=True):
        for target in SIZES:
            episode = _episode(plan.task, pair, target, color)
            episodes.append(episode)
            if plan.camera is not None:
                renderer = shared_renderer(plan.camera.driver, plan.camera.image_size, plan.camera.mesh)
                frames = renderer.render(pair.rollouts[target].sim_states, color)
                videos[episode.episode_id] = encode_video(frames, fps=CONTROL_HZ)
    files = [encode_episodes(split, plan.index, episodes)]
    return [*files, encode_videos(split, plan.index, videos)] if videos else files


def _episode(task: Task, pair: _Solved, target: Size, large_color: Color) -> Episode:
    rollout = pair.rollouts[target]
    return Episode(
        task=task.name,
        policy=POLICY,
        seed=pair.seed,
        success=True,
        terminated=True,
        observations=observe(rollout.states, pair.layout, large_color, draw_slots(pair.seed, target)),
        actions=rollout.actions,
        rewards=rollout.reward_terms.sum(axis=1),
        reward_terms=rollout.reward_terms,
        sim_states=rollout.sim_states,
        attributes={COLOR.attribute: large_color, "target": target},
    )

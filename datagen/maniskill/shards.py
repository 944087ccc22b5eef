"""One unit of work: a few layouts of one task, each solved for both cubes. Runs in a worker."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import derive_seed
from data_cards.format.records import Episode
from data_cards.store.shards import EncodedFile, Shard, encode_episodes, encode_videos
from data_cards.store.video import encode_video
from datagen.maniskill.physics import Physics, Rollout
from datagen.maniskill.plan import POLICY, ShardPlan
from datagen.maniskill.planner import PlanFailedError, plan_actions
from datagen.maniskill.rendering import shared_renderer
from datagen.maniskill.scenes import COLOR, Layout, Scene, draw_layout, draw_slots, observe
from datagen.maniskill.tasks import CONTROL_HZ, SIZES, Size, Task

MAX_DRAWS = 10
"""Layouts tried for one pair before giving up."""


@dataclass(frozen=True)
class _Solved:
    seed: int
    scene: Scene
    layout: Layout
    rollouts: dict[Size, Rollout]
    """In the order of storing."""


def make_shard(plan: ShardPlan) -> Shard:
    """The episodes of ``plan``, two for each pair, with their videos and swapped twins."""
    physics = Physics(plan.task)  # State survives a reset, so each shard gets its own scene.
    counts: Counter[str] = Counter()
    solved = [_solve(plan, physics, offset, counts) for offset in range(len(plan.values))]
    splits = (plan.split, "test_swapped") if plan.twins else (plan.split,)
    by_split = zip(splits, zip(*solved, strict=True), strict=True)
    return Shard([file for split, pairs in by_split for file in _files(plan, split, pairs)], counts)


def _solve(plan: ShardPlan, physics: Physics, offset: int, counts: Counter[str]) -> list[_Solved]:
    """A pair, and then its twin if the plan has them."""
    task, variant, value = plan.task, plan.variant, plan.values[offset]
    for draw in range(MAX_DRAWS):
        seed = derive_seed("maniskill", plan.seed, task.name, plan.split, plan.first_pair + offset, draw)
        drawn = draw_layout(task, np.random.default_rng(seed))
        counts[f"{task.name}_layouts_drawn"] += 1
        solved: list[_Solved] = []
        for each in (value, variant.confound.swapped(value)) if plan.twins else (value,):
            layout = (scene := variant.scene(each, seed)).arranged(drawn)
            if solved and layout.places == solved[0].layout.places:
                solved.append(replace(solved[0], scene=scene))
            else:  # Where the cubes changed places, each episode follows its place, and so keeps its actions.
                rollouts = _attempts(task, physics, layout, SIZES[::-1] if solved else SIZES, counts)
                solved.append(_Solved(seed, scene, layout, rollouts))
        if all(len(pair.rollouts) == len(SIZES) for pair in solved):
            return solved
    raise PrefkitError(
        f"The planner failed on {MAX_DRAWS} layouts of {task.name} in a row, which points to a broken "
        "installation. Run `pref-gen doctor`."
    )


def _attempts(
    task: Task, physics: Physics, layout: Layout, sizes: Sequence[Size], counts: Counter[str]
) -> dict[Size, Rollout]:
    """Those that succeed."""
    rollouts = {size: _attempt(task, physics, layout, size) for size in sizes}
    counts.update({f"{task.name}_{size}_cube_failures": int(rollout is None) for size, rollout in rollouts.items()})
    return {size: rollout for size, rollout in rollouts.items() if rollout is not None}


def _attempt(task: Task, physics: Physics, layout: Layout, size: Size) -> Rollout | None:
    try:
        rollout = physics.run(layout, plan_actions(task, layout, layout.places[size]))
    except PlanFailedError:
        return None
    return rollout if rollout.solved[size] else None


def _files(plan: ShardPlan, split: str, solved: Sequence[_Solved]) -> list[EncodedFile]:
    episodes, videos = [], {}
    for pair in solved:
        for target, rollout in pair.rollouts.items():
            episodes.append(episode := _episode(plan, pair, target))
            if plan.camera is not None:
                renderer = shared_renderer(plan.camera.driver, plan.camera.image_size, plan.camera.mesh)
                frames = renderer.render(rollout.sim_states, pair.scene.color, pair.scene.shape)
                videos[episode.episode_id] = encode_video(frames, fps=CONTROL_HZ)
    files = [encode_episodes(split, plan.index, episodes)]
    return [*files, encode_videos(split, plan.index, videos)] if videos else files


def _episode(plan: ShardPlan, pair: _Solved, target: Size) -> Episode:
    rollout = pair.rollouts[target]
    handled = {COLOR.cue: COLOR.of_cube(pair.scene.color, target)} if plan.variant.cause else {}
    return Episode(
        task=plan.task.name,
        policy=POLICY,
        seed=pair.seed,
        success=True,
        terminated=True,
        observations=observe(rollout.states, pair.layout, pair.scene, draw_slots(pair.seed, target)),
        actions=rollout.actions,
        rewards=rollout.reward_terms.sum(axis=1),
        reward_terms=rollout.reward_terms,
        sim_states=rollout.sim_states,
        attributes=pair.scene.attributes | {"target": target} | handled,
    )

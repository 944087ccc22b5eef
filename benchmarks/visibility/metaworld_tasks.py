"""What can be seen in successful episodes of Meta-World's experts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice

import numpy as np
from metaworld_masks import Masks
from shares import FIRST_SEED, Seen, goal_in_either_view, in_one_view

from data_cards.format.records import Episode
from datagen.metaworld.behavior import expert
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.rendering import HEIGHT, WIDTH, Scene, open_context
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.tasks import HORIZON, VIEWS, Camera, camera_of

_WHOLE_STRIDE = 10


def successes(env: MetaWorldEnv) -> Iterator[Episode]:
    act = expert(env.task)
    for seed in range(FIRST_SEED, FIRST_SEED + 100):
        if (episode := MetaWorldRecorder(env, seed).play(act, HORIZON).episode("expert")).success:
            yield episode
    raise RuntimeError(f"The expert of {env.task} succeeds too seldom.")


def measure(task: str, count: int, cameras: Sequence[Camera] = ()) -> Seen:
    """On ``count`` episodes, with the task's own cameras unless others are given."""
    cameras = cameras or [camera_of(task, view) for view in VIEWS]
    with ExitStack() as stack:
        stack.callback(open_context(WIDTH, HEIGHT).free)
        scene = Scene(task, WIDTH, HEIGHT)
        stack.callback(scene.close)
        episodes = list(islice(successes(scene.env), count))
        scene.lay_out(first := episodes[0])
        shown = first.sim_states[np.linspace(0, first.success_step + 1, 3).astype(int)]
        frames = [scene.draw(state, camera) for camera in cameras for state in shown]
        masks, rows = Masks(scene), []
        for episode in episodes:
            scene.lay_out(episode)
            until, whole = range(episode.success_step + 2), range(0, HORIZON + 1, _WHOLE_STRIDE)
            pixels = np.zeros((HORIZON + 1, len(cameras), 3), int)
            for step in {*until, *whole}:
                pixels[step] = [masks.pixels(episode.sim_states[step], camera) for camera in cameras]
            rows.append([in_one_view(pixels[until]), in_one_view(pixels[whole]), goal_in_either_view(pixels[until])])
    return Seen(dict(zip(("until_success", "whole_episode", "goal"), np.min(rows, axis=0), strict=True)), frames)

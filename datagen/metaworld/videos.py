"""The videos of ``--obs rgb``, drawn in a worker from the joint positions that it has just recorded."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.format.folders import video_configs
from data_cards.format.records import Episode
from data_cards.store.shards import EncodedFile, encode_videos
from data_cards.store.video import encode_frames
from datagen.metaworld.graphics.cameras import camera_of
from datagen.metaworld.graphics.opengl import device_name, open_context
from datagen.metaworld.graphics.scene import Scene
from datagen.metaworld.tasks import FPS


@dataclass(frozen=True)
class VideoPlan:
    """All that a shard's videos depend on, beside its episodes."""

    cameras: Sequence[str]
    image_size: int
    device: str


def find_device() -> str:
    """A worker's job: what it draws with."""
    with ExitStack() as stack:
        stack.callback(_worker_context(1).free)
        return device_name()


def video_files(plan: VideoPlan, split: str, index: int, episodes: Sequence[Episode]) -> list[EncodedFile]:
    """A file for each camera. The ``episodes`` are of one task."""
    task, size = episodes[0].task, plan.image_size
    videos: dict[str, dict[str, bytes]] = {view: {} for view in plan.cameras}
    with ExitStack() as stack:
        stack.callback(_worker_context(size).free)
        if (device := device_name()) != plan.device:
            raise PrefkitError(
                f"One node renders with {plan.device} and another with {device}, so frames would differ between "
                "shards. Use nodes of one kind, or --obs state."
            )
        scene = Scene(task, size, size)
        stack.callback(scene.free)
        for episode in episodes:
            scene.lay_out(episode)
            for view in plan.cameras:
                frames = (scene.draw(state, camera_of(task, view)) for state in np.asarray(episode.sim_states))
                videos[view][episode.episode_id] = encode_frames(frames, fps=FPS)
    return [encode_videos(split, index, videos[view], config) for view, config in video_configs(plan.cameras).items()]


def _worker_context(size: int) -> Any:
    # Shards are spread over processes, so the software renderer's own threads would only compete with them.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    return open_context(size, size)

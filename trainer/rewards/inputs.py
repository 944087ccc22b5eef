"""What a reward model sees of a step: any of its frame, its state and its action."""

from collections.abc import Sequence

import data_cards
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.records import NO_ACTION
from data_cards.store.reader import Dataset
from trainer.rewards.settings import SCALED_FRAME, SMALLEST_FRAME, UNSCALED_FRAME, Input

_THINNEST = 4
"""The side of the first convolution."""


def choose_inputs(dataset: Dataset, given: tuple[Input, ...] | None) -> tuple[Input, ...]:
    """``given``, checked against the dataset; by default pixels where it has them, else state, and actions."""
    if given is None:
        acts = any(info.action_fields != [NO_ACTION] for info in dataset.manifest.tasks.values())
        seen: Input = "pixels" if dataset.manifest.shards("videos") else "state"
        return (seen, "actions") if acts else (seen,)
    if "fingers" in given and not any(_finger_columns(dataset, task) for task in dataset.manifest.tasks):
        raise PrefkitError(f"{dataset.root} keeps no finger joints apart from its state. Drop fingers from --inputs.")
    return given


def observation_columns(dataset: Dataset, task: str, inputs: tuple[Input, ...]) -> list[int]:
    """The columns of ``observations`` that ``inputs`` select."""
    fingers = _finger_columns(dataset, task)
    columns = range(len(dataset.manifest.tasks[task].observation_fields))
    return [column for column in columns if ("fingers" if column in fingers else "state") in inputs]


def choose_cameras(dataset: Dataset, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """``None`` where there is only one."""
    if given is None:
        if len(dataset.cameras) < 2:
            return None
        notice(f"Of the cameras {', '.join(dataset.cameras)}, the model sees only the first. --cameras chooses others.")
        return (dataset.cameras[0],)
    spelled = {camera.replace("_", "-"): camera for camera in dataset.cameras}
    for name in (name for name in given if name.replace("_", "-") not in spelled):
        raise unknown_name("camera", name, dataset.cameras)
    return tuple(dict.fromkeys(spelled[name.replace("_", "-")] for name in given))


def view_sizes(dataset: Dataset, cameras: Sequence[str | None], longest: int | None) -> list[tuple[int, int]]:
    """The height and width of each camera's frames, once scaled down to no side above ``longest``."""
    sizes = [data_cards.decode_video(first_video(dataset, camera), [0]).shape[1:3] for camera in cameras]
    height, width = joined_size(sizes)
    if min(height, width) < SMALLEST_FRAME:
        raise PrefkitError(
            f"{dataset.root} has {width}x{height} frames, and a pixel model needs {SMALLEST_FRAME} "
            "a side. Make larger frames, or train with --inputs state,actions."
        )
    factors = [
        (longest or SCALED_FRAME) / side if side > (longest or UNSCALED_FRAME) else 1 for side in map(max, sizes)
    ]
    return [
        (max(round(height * factor), _THINNEST), max(round(width * factor), _THINNEST))
        for (height, width), factor in zip(sizes, factors, strict=True)
    ]


def joined_size(sizes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
    """That of frames of these heights and widths, side by side."""
    return max(size[0] for size in sizes), sum(size[1] for size in sizes)


def first_video(dataset: Dataset, camera: str | None) -> bytes:
    if not (first := next((item for split in dataset.splits for item in dataset.iter_videos(split, camera)), None)):
        raise PrefkitError(f"A pixel model needs videos, and {dataset.root} has none. Use a dataset that has them.")
    return first[1]


def _finger_columns(dataset: Dataset, task: str) -> list[int]:
    """The fields that give the label away, as fingers that measure a cube do, are an input of their own."""
    fields, leaking = dataset.manifest.tasks[task].observation_fields, dataset.manifest.facts.leaking_fields
    return [column for column, name in enumerate(fields) if name in leaking]

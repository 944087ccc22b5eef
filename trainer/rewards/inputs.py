"""What a reward model sees of a step: any of its frame, its state and its action."""

import data_cards
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
from trainer.rewards.settings import Input

_SMALLEST_FRAME = 32


def choose_inputs(dataset: Dataset, given: tuple[Input, ...] | None) -> tuple[Input, ...]:
    """``given``, checked against the dataset; by default pixels where it has them, else state, and actions."""
    if len(dataset.cameras) > 1 and (given is None or "pixels" in given):
        notice(f"Of the cameras {', '.join(dataset.cameras)}, the model sees only the first.")
    if given is None:
        return ("pixels" if dataset.manifest.shards("videos") else "state", "actions")
    if "fingers" in given and not any(_finger_columns(dataset, task) for task in dataset.manifest.tasks):
        raise PrefkitError(f"{dataset.root} keeps no finger joints apart from its state. Drop fingers from --inputs.")
    return given


def observation_columns(dataset: Dataset, task: str, inputs: tuple[Input, ...]) -> list[int]:
    """The columns of ``observations`` that ``inputs`` select."""
    fingers = _finger_columns(dataset, task)
    columns = range(len(dataset.manifest.tasks[task].observation_fields))
    return [column for column in columns if ("fingers" if column in fingers else "state") in inputs]


def frame_size(dataset: Dataset) -> tuple[int, int]:
    """The height and width of the dataset's frames."""
    for split in dataset.splits:
        for _, video in dataset.iter_videos(split):
            height, width = data_cards.decode_video(video, [0]).shape[1:3]
            if min(height, width) < _SMALLEST_FRAME:
                raise PrefkitError(
                    f"{dataset.root} has {width}x{height} frames, and a pixel model needs {_SMALLEST_FRAME} "
                    "a side. Make larger frames, or train with --inputs state,actions."
                )
            return height, width
    raise PrefkitError(f"A pixel model needs videos, and {dataset.root} has none. Use a dataset that has them.")


def _finger_columns(dataset: Dataset, task: str) -> list[int]:
    """The fields that give the label away, as fingers that measure a cube do, are an input of their own."""
    fields, leaking = dataset.manifest.tasks[task].observation_fields, dataset.manifest.facts.leaking_fields
    return [column for column, name in enumerate(fields) if name in leaking]

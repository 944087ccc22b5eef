"""Choosing what a reward model trains on and sees. Nothing here loads torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

import data_cards
from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.seeds import random_stream
from data_cards.base.settings import flag, known_tasks
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import NO_ACTION, Pair
from data_cards.store.reader import Dataset
from trainer.core.memory import require_room
from trainer.rewards.settings import (
    ASPECTS_ENCODER,
    MANY_ANSWERS,
    PIXEL_DEFAULTS,
    ROBOT_CONTEXT,
    SCALED_FRAME,
    SMALLEST_FRAME,
    UNSCALED_FRAME,
    RewardSettings,
    few_label_defaults,
)
from trainer.runs.sources import (
    Plan,
    choose_dataset,
    lasting_name,
    scored_pairs,
    tie_warnings,
    training_labels,
    training_pairs,
    training_tasks,
    with_lengths,
)
from trainer.runs.verdict import FOLDS, can_tell

_ENOUGH_VALIDATION = 100
"""With this many validation answers, a verdict needs no cross-validation."""
_ENOUGH_FOR_FIVE = 200
"""From this many answers, five folds leave enough to train on."""
_THINNEST = 4
"""The side of the first convolution."""


def plan_reward(settings: RewardSettings) -> Plan[RewardSettings]:
    use = settings.reason_use
    try:
        dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    except PrefkitError as error:
        if not use.readout:
            raise
        raise PrefkitError(str(error).replace("bt-multi instead", "bt-multi without --readout reasons")) from None
    settings = _resolved(settings, dataset).model_copy(update={"data": source})
    tasks, labels = settings.tasks or (), settings.labels or DEFAULT_LABELS
    pairs = training_pairs(dataset, labels, tasks)
    if use.shuffled:
        pairs = shuffle_reasons(pairs, settings.seed)
    if not (use.loss or use.readout):
        pairs = [replace(pair, reason=None) for pair in pairs]
    warnings = tie_warnings(pairs, labels)
    if all(pair.label == 0.5 for pair in pairs):
        raise PrefkitError(f"{warnings[0]} Choose other --labels, or add a label set that has winners.")
    require_decided(dataset, settings.eval_labels, measured_tasks(dataset, tasks))
    settings = _for_labels(with_lengths(dataset, settings, pairs), dataset, pairs)
    longest = max(max(pair.lengths) for pair in pairs)
    steps = 1 if "pixels" in (settings.inputs or ()) else min(settings.segment_samples or longest, longest)
    networks = len(tasks) if settings.model_for_each_task else 1
    require_room(settings.device, networks, settings.hidden_size, 2 * settings.batch_size * steps)
    return Plan(dataset, settings, pairs, warnings)


def _resolved(settings: RewardSettings, dataset: Dataset) -> RewardSettings:
    """With the fields that depend on the dataset filled in."""
    labels = dataset.label_set(training_labels(settings.needs, dataset, settings.tasks))
    scored_on_own = settings.eval_labels == DEFAULT_LABELS and DEFAULT_LABELS not in dataset.label_sets
    scored_on_own |= bool(dataset.aspects(labels)) and settings.eval_labels == DEFAULT_LABELS
    weighs_aspects = "aspects" in dataset.manifest.label_sets[labels].settings
    reads = settings.reason_use.loss or settings.reason_use.readout
    typed = reads and any(is_explained(pair) and not pair.reason_key for pair in dataset.pairs("train", labels))
    by_aspects = (weighs_aspects or typed) and "language_model" not in settings.model_fields_set
    chosen = _chosen_inputs(settings, dataset) | {
        "labels": labels,
        "eval_labels": labels if scored_on_own else dataset.label_set(settings.eval_labels),
        "tasks": training_tasks(dataset, settings.tasks, labels),
    }
    if (given := settings.language_model) and (name := ASPECTS_ENCODER if by_aspects else lasting_name(given)) != given:
        chosen["language_model"] = name
    return settings.model_copy(update=chosen).for_dataset(dataset)


def _for_labels(settings: RewardSettings, dataset: Dataset, pairs: Sequence[Pair]) -> RewardSettings:
    """With the fields that depend on the labels. Whoever gives ``steps`` sizes the run themselves."""
    if settings.bounded and settings.lengths == "sum":
        raise PrefkitError("A bounded reward is positive, so its sums favour whatever lasts longer. Drop --bounded.")
    tasks, answers, given = settings.tasks or (), count_answers(pairs), settings.model_fields_set
    learns_frames = "pixels" in (settings.inputs or ()) and not settings.image_encoder
    share = answers / len(tasks) if settings.model_for_each_task else answers
    defaults: Mapping[str, object] = PIXEL_DEFAULTS if learns_frames else {}
    recorded = dataset.manifest.facts.simulator is None
    if few := answers < MANY_ANSWERS * len(tasks) and "steps" not in given and (recorded or not learns_frames):
        defaults = few_label_defaults(share, frames=learns_frames, matched=dataset.manifest.facts.matched_pairs)
    chosen = {name: value for name, value in defaults.items() if name not in given}
    has_numbers = settings.inputs != ("pixels",) or bool(settings.image_encoder)
    if settings.context and not has_numbers:
        raise PrefkitError("--context has no effect on the small encoder. Add actions to --inputs, or leave it out.")
    if settings.context is None:
        graded = dataset.manifest.facts.fps and any(pair.from_grades for pair in pairs)
        of_robot = recorded and (dataset.cameras or graded)
        whole = not any(pair.start_a or pair.start_b for pair in pairs)
        chosen["context"] = ROBOT_CONTEXT if of_robot and whole and has_numbers else 0
    if settings.folds is None:
        held = scored_pairs(dataset, "validation", settings.labels or DEFAULT_LABELS, tasks)
        validated = can_tell(held) and count_answers(held) >= _ENOUGH_VALIDATION
        wanted = can_tell(pairs) and (few or not validated)
        chosen["folds"] = (FOLDS if share < _ENOUGH_FOR_FIVE else 5) if wanted else 0
    return settings.model_copy(update=chosen)


def _chosen_inputs(settings: RewardSettings, dataset: Dataset) -> dict[str, object]:
    """By default a model sees pixels where there are some, else the state; and actions where there are some."""
    tasks, seen = dataset.manifest.tasks, "pixels" if dataset.manifest.shards("videos") else "state"
    acts = any(info.action_fields != [NO_ACTION] for info in tasks.values())
    inputs = settings.inputs or ((seen, "actions") if acts else (seen,))
    if "fingers" in inputs and not any(observation_columns(dataset, task, ("fingers",)) for task in tasks):
        raise PrefkitError(f"{dataset.root} keeps no finger joints apart from its state. Drop fingers from --inputs.")
    return checked_inputs(settings, dataset, inputs, settings.cameras)


def checked_inputs(
    settings: Any, dataset: Dataset, inputs: Collection[str], cameras: tuple[str, ...] | None
) -> dict[str, object]:
    """The settings that say what a reward model or a policy sees."""
    chosen: dict[str, object] = {"inputs": inputs}
    if "robot" in inputs:
        for task in dataset.tasks("train") if settings.tasks is None else known_tasks(settings.tasks, dataset.tasks()):
            _robot_fields(dataset, task, settings.robot_fields)
    elif settings.robot_fields:
        raise PrefkitError("--robot-fields has no effect without robot. Put robot in --inputs.")
    if "pixels" not in inputs:
        if unused := settings.changed(["image_size", "pooling", "cameras", "image_encoder", "encoder_steps", "freeze"]):
            raise PrefkitError(f"{flag(unused[0])} has no effect without pixels. Add pixels to --inputs.")
        return chosen
    chosen["cameras"] = choose_cameras(dataset, cameras)
    if not settings.image_encoder:
        return chosen
    if unused := settings.changed(["image_size", "pooling"]):
        raise PrefkitError(f"{flag(unused[0])} has no effect with --image-encoder. Leave it out.")
    return chosen | {"image_encoder": lasting_name(settings.image_encoder)}


def measured_tasks(dataset: Dataset, trained: Collection[str]) -> list[str]:
    """Those on which a run's accuracy is measured: its own, and the held-out ones."""
    return [task for task in dataset.tasks() if task in trained or task not in dataset.tasks("train")]


def require_decided(dataset: Dataset, labels: str, tasks: Collection[str]) -> None:
    """Refuse labels against which there would be no accuracy at all."""

    def decides(name: str) -> bool:
        return any(p.label != 0.5 and p.task in tasks for s in dataset.splits for p in dataset.pairs(s, name))

    if not decides(labels):
        other = next(filter(decides, dataset.label_sets), None)
        raise PrefkitError(
            f"No pair of these tasks has a winner in the label set {labels!r}, so there is no accuracy to measure. "
            + (f"Use --eval-labels {other}." if other else "Add a label set that has winners.")
        )


def count_answers(pairs: Sequence[Pair]) -> int:
    """A graded episode is one answer, however many pairs follow from it."""
    graded = {episode for pair in pairs if pair.from_grades for episode, _, _ in pair.spans}
    return len(graded) + sum(not pair.from_grades for pair in pairs)


def is_explained(pair: Pair) -> bool:
    return bool(pair.reason) and (pair.label != 0.5 or bool(pair.aspect))


def shuffle_reasons(pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """The same pairs, with the reasons of each task shuffled among the pairs that had one."""
    explained = {(pair.task, pair.reason) for pair in pairs if is_explained(pair)}
    if len(explained) == len({task for task, _ in explained}):
        raise PrefkitError(
            "--shuffle-reasons would change nothing, as no task has two reasons. In its place, use --random-reasons."
        )
    shuffled = list(pairs)
    for task in dict.fromkeys(pair.task for pair in pairs):
        places = [index for index, pair in enumerate(pairs) if pair.task == task and is_explained(pair)]
        for place, source in zip(places, random_stream(seed, task, "shuffle").permutation(places), strict=True):
            shuffled[place] = replace(pairs[place], reason=pairs[source].reason, reason_key=pairs[source].reason_key)
    return shuffled


def observation_columns(
    dataset: Dataset, task: str, inputs: Collection[str], robot_fields: Sequence[str] | None = None
) -> list[int]:
    """Those that ``inputs`` select. Fields that give the label away, as fingers that measure a cube do, stand apart."""
    fields, leaking = dataset.manifest.tasks[task].observation_fields, dataset.manifest.facts.leaking_fields
    seen = set(fields if "state" in inputs else _robot_fields(dataset, task, robot_fields) if "robot" in inputs else ())
    if "fingers" not in inputs:
        seen -= set(leaking)
    elif "robot" not in inputs:
        seen |= set(leaking)
    return [column for column, name in enumerate(fields) if name in seen]


def _robot_fields(dataset: Dataset, task: str, given: Sequence[str] | None) -> list[str]:
    fields = dataset.manifest.tasks[task].observation_fields
    for pattern in given or ():
        if not any(_matches(name, pattern) for name in fields):
            raise unknown_name("field", pattern, fields)
    if given:
        return [name for name in fields if any(_matches(name, pattern) for pattern in given)]
    if (own := dataset.manifest.facts.robot_fields) is None:
        raise PrefkitError(
            f"{dataset.root} does not say which fields of its state are the robot's own. Name them with "
            f"--robot-fields, or all with --robot-fields '*'. They are: {printable(', '.join(fields)):.500}"
        )
    return own


def _matches(field: str, pattern: str) -> bool:
    return fnmatchcase(field.lower(), pattern.replace("[", "[[]"))


def choose_cameras(dataset: Dataset, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """``None`` where there is only one."""
    if given is None:
        if len(dataset.cameras) < 2:
            return None
        notice(f"Of the cameras {', '.join(dataset.cameras)}, the model sees only the first. --cameras chooses others.")
        return (dataset.cameras[0],)
    spelled = {camera.replace("_", "-"): camera for camera in dataset.cameras}
    if unknown := [name for name in given if name.replace("_", "-") not in spelled]:
        raise unknown_name("camera", unknown[0], dataset.cameras)
    return tuple(dict.fromkeys(spelled[name.replace("_", "-")] for name in given))


def camera_fields(dataset: Dataset, settings: Any) -> dict[str, Any]:
    """The arguments of ``InputFields`` that say how a model with these ``settings`` sees frames."""
    from trainer.core.pretrained import encoder_digest, frame_features

    cameras, fields = settings.cameras or (None,), settings.model_dump(include={"cameras", "image_encoder"})
    if encoder := settings.image_encoder:
        width = len(cameras) * frame_features(np.zeros((1, 8, 8, 3), np.uint8), encoder).size
        return fields | {"image_encoder_digest": encoder_digest(encoder), "image_features": width}
    if "pixels" not in (settings.inputs or ()):
        return {}
    sizes = view_sizes(dataset, cameras, settings.image_size)
    return fields | {"view_sizes": sizes, "frame_size": _joined_size(sizes)}


def stored_size(dataset: Dataset, camera: str | None) -> tuple[int, int]:
    _, height, width, _ = data_cards.decode_video(first_video(dataset, camera), [0]).shape
    return height, width


def view_sizes(dataset: Dataset, cameras: Sequence[str | None], longest: int | None) -> list[tuple[int, int]]:
    """The height and width of each camera's frames, once scaled down to no side above ``longest``."""
    sizes = [stored_size(dataset, camera) for camera in cameras]
    height, width = _joined_size(sizes)
    if min(height, width) < SMALLEST_FRAME:
        raise PrefkitError(
            f"{dataset.root} has {width}x{height} frames, and a pixel model needs {SMALLEST_FRAME} "
            "a side. Make larger frames, or train with --inputs state,actions."
        )
    return [_scaled_size(height, width, longest) for height, width in sizes]


def _scaled_size(height: int, width: int, longest: int | None) -> tuple[int, int]:
    if (side := max(height, width)) <= (longest or UNSCALED_FRAME):
        return height, width
    factor = (longest or SCALED_FRAME) / side
    return max(round(height * factor), _THINNEST), max(round(width * factor), _THINNEST)


def _joined_size(sizes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
    """That of frames of these heights and widths, side by side."""
    return max(size[0] for size in sizes), sum(size[1] for size in sizes)


def first_video(dataset: Dataset, camera: str | None) -> bytes:
    if not (first := next((item for split in dataset.splits for item in dataset.iter_videos(split, camera)), None)):
        raise PrefkitError(f"A pixel model needs videos, and {dataset.root} has none. Use a dataset that has them.")
    return first[1]

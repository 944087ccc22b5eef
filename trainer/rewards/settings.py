"""What all reward methods are told, and how a dataset fills in the rest. Nothing here loads torch."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field

import data_cards
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.seeding import random_stream
from data_cards.base.settings import flag
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import NO_ACTION, Pair
from data_cards.store.reader import Dataset
from trainer.core.memory import require_room
from trainer.core.settings import LENGTHS, BatchSize, HiddenSize, Lengths, Needs, RunSettings, Updates
from trainer.runs.labels import training_labels
from trainer.runs.sources import (
    Plan,
    choose_dataset,
    lasting_name,
    tie_warnings,
    training_pairs,
    training_tasks,
    with_lengths,
)

if TYPE_CHECKING:
    from trainer.rewards.losses import RewardLoss
    from trainer.rewards.network import RewardNetwork, RewardSpec

Input = Literal["pixels", "state", "fingers", "actions"]
PIXEL_DEFAULTS = {"steps": 400, "batch_size": 32, "learning_rate": 1e-3, "segment_samples": 2}
"""What a pixel model takes in place of the defaults below."""
SMALLEST_FRAME, SCALED_FRAME, UNSCALED_FRAME = 32, 96, 128
_THINNEST = 4
"""The side of the first convolution."""
PREFER_WEIGHT = 0.5
ASPECTS_ENCODER = "sentence-transformers/paraphrase-mpnet-base-v2"
"""Of those that were measured, it reads a new wording of an aspect best."""


def _names(given: Any) -> tuple[str, ...]:
    names = (str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given))
    if not (found := tuple(filter(None, names))):
        raise ValueError("should name at least one")
    return found


def _parse_inputs(given: Any) -> tuple[str, ...]:
    if unknown := sorted({*(names := _names(given))} - {*get_args(Input)}):
        raise unknown_name("input", unknown[0], get_args(Input))
    return tuple(name for name in get_args(Input) if name in names)


class ReasonUse(NamedTuple):
    """Whether the loss and the readout read reasons, and whether those are made a control."""

    loss: bool = False
    readout: bool = False
    shuffled: bool = False
    random: bool = False


class RewardSettings(RunSettings):
    """What all reward methods share, so that they differ in their loss alone."""

    family = "reward"
    needs_reasons: ClassVar[bool] = False
    model_for_each_task: ClassVar[bool] = False

    eval_labels: str = Field(
        DEFAULT_LABELS,
        description="The label set that accuracy is scored against; --labels, where there is none called pairs.",
    )
    inputs: Annotated[tuple[Input, ...], BeforeValidator(_parse_inputs)] | None = Field(
        None,
        description="What the model sees: any of pixels, state, fingers and actions. With pixels, the defaults are "
        + ", ".join(f"{flag(name)} {value}" for name, value in PIXEL_DEFAULTS.items())
        + ". [default: pixels,actions where there are videos, otherwise state,actions]",
    )
    steps: Updates = Field(3000, description="Updates of each model.")
    batch_size: BatchSize = Field(128, description="Pairs in an update.")
    learning_rate: float = Field(4e-3, gt=0, description="Adam's first learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Adam's weight decay, decoupled as in AdamW.")
    hidden_size: HiddenSize = Field(256, description="The width of the encoder's two hidden layers.")
    segment_samples: int = Field(
        8, ge=0, description="Steps drawn from each segment in an update; 0 takes all that evaluation does."
    )
    image_size: int | None = Field(
        None,
        ge=SMALLEST_FRAME,
        le=limits.IMAGE_SIZE,
        description="Larger frames are scaled down to this longest side. "
        f"[default: {SCALED_FRAME}, but frames of up to {UNSCALED_FRAME} stay as they are]",
    )
    pooling: Literal["max", "flatten"] = Field(
        "max", description="What becomes of a frame's last feature map. DrQ-v2 flattens it."
    )
    cameras: Annotated[tuple[str, ...], BeforeValidator(_names)] | None = Field(
        None, description="The cameras that a pixel model sees, separated by commas. [default: the first]"
    )
    image_encoder: str | None = Field(
        None,
        description="A frozen, pretrained model of images, such as facebook/dinov2-small: a Hub id or a folder. "
        "The defaults stay those of states. [default: train a small one]",
    )
    lengths: Lengths = Field(None, description=LENGTHS)
    language_model: str = Field(
        "google-t5/t5-small",
        description=f"The frozen text encoder: a Hub id or a folder. Labels that weigh aspects take {ASPECTS_ENCODER}.",
    )

    @property
    def needs(self) -> Needs:
        videos = "pixels" in (self.inputs or ()) or bool(self.cameras or self.image_encoder)
        reasons = self.needs_reasons or self.reason_use.readout
        return Needs((self.labels or DEFAULT_LABELS,), bool(self.labels), reasons=reasons, videos=videos)

    @property
    def reason_use(self) -> ReasonUse:
        return ReasonUse()

    def reward_loss(self) -> "RewardLoss":
        from trainer.rewards.losses import bt

        return bt

    def reward_network(self, spec: "RewardSpec") -> "RewardNetwork":
        from trainer.rewards.network import StepNetwork

        return StepNetwork(spec)

    def for_dataset(self, dataset: Dataset) -> Self:
        """With the fields that depend on the dataset filled in."""
        labels = dataset.label_set(training_labels(self.needs, dataset, self.tasks))
        scored_on_own = self.eval_labels == DEFAULT_LABELS and DEFAULT_LABELS not in dataset.label_sets
        weighs_aspects = "aspects" in dataset.manifest.label_sets[labels].settings
        by_aspects = weighs_aspects and "language_model" not in self.model_fields_set
        chosen = self._chosen_inputs(dataset) | {
            "labels": labels,
            "eval_labels": labels if scored_on_own else dataset.label_set(self.eval_labels),
            "tasks": training_tasks(dataset, self.tasks, labels),
        }
        if (name := ASPECTS_ENCODER if by_aspects else lasting_name(self.language_model)) != self.language_model:
            chosen["language_model"] = name
        return self.model_copy(update=chosen)

    def _chosen_inputs(self, dataset: Dataset) -> dict[str, object]:
        """By default a model sees pixels where there are some, else the state; and actions where there are some."""
        tasks = dataset.manifest.tasks
        if (inputs := self.inputs) is None:
            seen: Input = "pixels" if dataset.manifest.shards("videos") else "state"
            inputs = (seen, "actions") if any(t.action_fields != [NO_ACTION] for t in tasks.values()) else (seen,)
        if "fingers" in inputs and not any(observation_columns(dataset, task, ("fingers",)) for task in tasks):
            raise PrefkitError(
                f"{dataset.root} keeps no finger joints apart from its state. Drop fingers from --inputs."
            )
        if "pixels" not in inputs:
            if unused := self.changed(["image_size", "pooling", "cameras", "image_encoder"]):
                raise PrefkitError(f"{flag(unused[0])} has no effect without pixels. Add pixels to --inputs.")
            return {"inputs": inputs}
        chosen: dict[str, object] = {"inputs": inputs, "cameras": choose_cameras(dataset, self.cameras)}
        if not self.image_encoder:
            return chosen | {name: value for name, value in PIXEL_DEFAULTS.items() if name not in self.model_fields_set}
        if unused := self.changed(["image_size", "pooling"]):
            raise PrefkitError(f"{flag(unused[0])} has no effect with --image-encoder. Leave it out.")
        return chosen | {"image_encoder": lasting_name(self.image_encoder)}

    def _other_defaults(self) -> Collection[str]:
        return ["language_model", *(PIXEL_DEFAULTS if self.inputs is None or "pixels" in self.inputs else ())]


class ReadoutSettings(RewardSettings):
    """What the methods share that have one model for all sentences."""

    readout: Literal["task", "reasons"] = Field(
        "task", description="Score a task along its sentence, or along the reasons that its training pairs gave."
    )

    @property
    def reason_use(self) -> ReasonUse:
        return ReasonUse(readout=self.readout == "reasons")


class ReasonedSettings(ReadoutSettings):
    """What the methods that read reasons share."""

    shuffle_reasons: bool = Field(False, description="A control: give each pair the reason of another in its task.")
    random_reasons: bool = Field(False, description="A control: embed each reason as a random vector of its length.")

    @property
    def reason_use(self) -> ReasonUse:
        return ReasonUse(True, self.readout == "reasons", self.shuffle_reasons, self.random_reasons)


def observation_columns(dataset: Dataset, task: str, inputs: Collection[Input]) -> list[int]:
    """Those that ``inputs`` select. Fields that give the label away, as fingers that measure a cube do, stand apart."""
    fields, leaking = dataset.manifest.tasks[task].observation_fields, dataset.manifest.facts.leaking_fields
    return [column for column, name in enumerate(fields) if ("fingers" if name in leaking else "state") in inputs]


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


def plan_reward(settings: RewardSettings) -> Plan[RewardSettings]:
    use = settings.reason_use
    try:
        dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    except PrefkitError as error:
        if not use.readout:
            raise
        raise PrefkitError(str(error).replace("bt-multi instead", "bt-multi without --readout reasons")) from None
    settings = settings.for_dataset(dataset).model_copy(update={"data": source})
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
    longest = max(max(pair.lengths) for pair in pairs)
    steps = 1 if "pixels" in (settings.inputs or ()) else min(settings.segment_samples or longest, longest)
    networks = len(tasks) if settings.model_for_each_task else 1
    require_room(settings.device, networks, settings.hidden_size, 2 * settings.batch_size * steps)
    return Plan(dataset, with_lengths(dataset, settings, pairs), pairs, warnings)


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


def is_explained(pair: Pair) -> bool:
    return bool(pair.reason) and pair.label != 0.5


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

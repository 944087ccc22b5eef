"""What all reward methods are told. Each method's own settings are in ``trainer.methods``."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field

from data_cards.base import limits
from data_cards.base.errors import unknown_name
from data_cards.base.settings import flag
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import LENGTHS, BatchSize, HiddenSize, Lengths, Needs, RunSettings, Updates

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.rewards.losses import RewardLoss
    from trainer.rewards.network import RewardNetwork, RewardSpec

Input = Literal["pixels", "state", "robot", "fingers", "actions"]
PIXEL_DEFAULTS = {"steps": 400, "batch_size": 32, "learning_rate": 1e-3, "segment_samples": 2}
"""What a pixel model takes in place of the defaults below."""
SMALLEST_FRAME, SCALED_FRAME, UNSCALED_FRAME = 32, 96, 128
MANY_ANSWERS = 2000
"""With fewer for each task, :func:`few_label_defaults` holds."""
ROBOT_CONTEXT = 4
PREFER_WEIGHT = 0.5
ASPECTS_ENCODER = "sentence-transformers/paraphrase-mpnet-base-v2"
"""Of those that were measured, it reads a new wording of an aspect best."""


def few_label_defaults(answers: float, *, frames: bool, matched: bool) -> dict[str, float]:
    """For a network that learns from so many ``answers``. The more steps it takes, the less each one decays it.

    The sides of ``matched`` pairs differ in one cause throughout. One step shows it, and more help to memorise a pair.
    """
    steps = min(max(round(answers / 100) * 50, 100 if frames else 150), 3000)
    sizes = {"steps": steps, "segment_samples": 1 if matched else 4, "hidden_size": 128}
    if frames:
        return sizes | {"batch_size": 16, "learning_rate": 0.003, "weight_decay": round(min(300 / steps, 1), 2)}
    return sizes | {"batch_size": 64, "learning_rate": 0.01, "weight_decay": round(min(1500 / steps, 5), 2)}


def _names(given: Any) -> tuple[str, ...]:
    names = (str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given))
    if not (found := tuple(filter(None, names))):
        raise ValueError("should name at least one")
    return found


def parse_inputs(known: Sequence[str], given: Any) -> tuple[str, ...]:
    if unknown := sorted({*(names := _names(given))} - {*known}):
        raise unknown_name("input", unknown[0], known)
    return tuple(name for name in known if name in names)


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
ROBOT_FIELDS = Field(
    None,
    description="The fields of the state that --inputs robot means, separated by commas, with * for any letters. "
    "[default: as the dataset says]",
)


class ReasonUse(NamedTuple):
    """Whether the loss and the readout read reasons, and whether those are made a control."""

    loss: bool = False
    readout: bool = False
    shuffled: bool = False
    random: bool = False


class RewardSettings(RunSettings):
    """What all reward methods share, so that they differ in their loss alone."""

    family = "reward"
    implied: ClassVar[dict[str, Any]] = {"folds": 0, "context": 0}
    needs_reasons: ClassVar[bool] = False
    model_for_each_task: ClassVar[bool] = False

    eval_labels: str = Field(
        DEFAULT_LABELS,
        description="The label set that accuracy is scored against; --labels, where there is none called pairs.",
    )
    inputs: Annotated[tuple[Input, ...], BeforeValidator(partial(parse_inputs, get_args(Input)))] | None = Field(
        None,
        description="What the model sees: any of pixels, state, robot, fingers and actions. With pixels and many "
        "labels, the defaults are "
        + ", ".join(f"{flag(name)} {value}" for name, value in PIXEL_DEFAULTS.items())
        + ". [default: pixels,actions where there are videos, otherwise state,actions]",
    )
    robot_fields: Names | None = ROBOT_FIELDS
    steps: Updates = Field(
        3000,
        description=f"Updates of each model. Without it, and with under {MANY_ANSWERS:,} answers a task, this and the "
        "next five settings follow from the number of answers.",
    )
    batch_size: BatchSize = Field(128, description="Pairs in an update.")
    learning_rate: float = Field(4e-3, gt=0, description="The initial learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Adam's weight decay, decoupled as in AdamW.")
    hidden_size: HiddenSize = Field(256, description="The width of the encoder's two hidden layers.")
    segment_samples: int = Field(
        8, ge=0, description="Steps drawn from each segment in an update; 0 takes all that evaluation does."
    )
    bounded: bool = Field(
        False, description="Keep each step's reward between 0 and 1, and take a segment's odds as the ratio of sums."
    )
    folds: int | None = Field(
        None,
        ge=0,
        le=limits.FOLDS,
        description="Folds of the cross-validation that gives the verdict and calibrates the model. With 0, the "
        "verdict is that of the validation split. [default: 5 or 10 where labels are few, otherwise 0]",
    )
    context: int | None = Field(
        None,
        ge=0,
        le=limits.CONTEXT,
        description="The model also sees how its states, actions and pretrained features changed over this many "
        f"steps, and the step's number. [default: {ROBOT_CONTEXT} for whole episodes of a real robot, otherwise 0]",
    )
    image_size: int | None = Field(
        None,
        ge=SMALLEST_FRAME,
        le=limits.IMAGE_SIZE,
        description="Larger frames are scaled down to this longest side. "
        f"[default: {SCALED_FRAME}, but frames of up to {UNSCALED_FRAME} stay as they are]",
    )
    pooling: Literal["max", "flatten"] = Field(
        "max", description="How a frame's last feature map is pooled. DrQ-v2 flattens it."
    )
    cameras: Names | None = Field(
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
        description=f"The frozen text encoder: a Hub id or a folder. Free text and aspects take {ASPECTS_ENCODER}.",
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

    def for_dataset(self, dataset: "Dataset") -> Self:
        """With any of the method's own fields that depend on the dataset filled in."""
        return self

    def _other_defaults(self) -> Collection[str]:
        return ["language_model", "steps", *(PIXEL_DEFAULTS if self.inputs is None or "pixels" in self.inputs else ())]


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

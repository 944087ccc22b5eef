"""What every training run is told."""

import os
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import Field

from data_cards.base import limits
from data_cards.base.commands import MEMORY_HELP
from data_cards.base.settings import Seed, Settings, TaskNames


@dataclass(frozen=True)
class Needs:
    labels: tuple[str, ...] = ()
    """Label sets, of which the first that is there is trained on. Empty where no preferences are read."""
    labels_named: bool = False
    """Whether the user named the set. If not, another than the usual ones may be meant."""
    reasons: bool = False
    videos: bool = False
    rewards: bool = False
    log_probs: bool = False
    control: bool = False
    """Whether a policy is fitted, which takes actions, and states or videos."""

    def __str__(self) -> str:
        wanted = {"reasons": self.reasons, "videos": self.videos, "rewards": self.rewards, "log-probs": self.log_probs}
        names = [f"the label set {name!r}" if self.labels_named else "labels" for name in self.labels[-1:]]
        names += [name for name in wanted if wanted[name]]
        return " and ".join(names) or "a train split"


Updates = Annotated[int, Field(ge=1, le=limits.UPDATES)]
BatchSize = Annotated[int, Field(ge=1, le=limits.BATCH_SIZE)]
HiddenSize = Annotated[int, Field(ge=1, le=limits.HIDDEN_SIZE)]
Starts = Annotated[int, Field(ge=0, le=limits.EPISODES)]
LENGTHS = (
    "Where a pair's segments differ in length, compare their mean steps, or their sums, in which length counts. "
    "[default: as a simulated teacher did, or as the dataset suggests, or mean]"
)
Lengths = Literal["mean", "sum"] | None


class RunSettings(Settings):
    """A field left as ``None`` is chosen from the dataset, and the choice is kept in the run's ``config.json``."""

    method: ClassVar[str]
    family: ClassVar[Literal["reward", "policy", "online"]]
    paper: ClassVar[str | None] = None

    data: str | None = Field(
        None, description="A dataset's folder or Hub id. [default: the newest that suits, in data/]"
    )
    labels: str | None = Field(
        None,
        description="The label set to train on. Required where people's or a model's labels stand beside others. "
        "[default: pairs; for a policy, regret where there is one; or the only set]",
    )
    tasks: TaskNames | None = Field(
        None, description="Tasks to train on, separated by commas. [default: all in the train split]"
    )
    seed: Seed = Field(0, description="Seeds the weights, the batches and the evaluation.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    memory_gb: float | None = Field(None, ge=0, exclude=True, description=MEMORY_HELP)
    """It changes no result, so it is not stored with a run."""

    def __init__(self, **values: object) -> None:
        super().__init__(**{k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()})

    def command(self, program: str) -> str:
        return Settings.command(self.model_copy(update={"memory_gb": None}), program)

    @property
    def of_this_attempt(self) -> dict[str, object]:
        """The fields that a resumed run takes from its new command, and not from its folder."""
        return {"device": self.device, "memory_gb": self.memory_gb}

    @property
    def title(self) -> str:
        """The method, as a run names it."""
        return self.method

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def plugin(self) -> str | None:
        """The user's own function that this run trains with, as ``module:callable``."""
        return None

    @property
    def plugins(self) -> list[str]:
        """All of the user's code that it trains with."""
        return [self.plugin] if self.plugin else []

    @property
    def unused_fields(self) -> set[str]:
        """Fields that play no part in this run, and so are not stored with it."""
        return set()

    def resolved(self) -> Self:
        """With whatever follows from the other fields filled in."""
        return self


AnySettings = TypeVar("AnySettings", bound=RunSettings)

"""What the online methods share: the flags of the loop and of its judge, and what the loop asks of a method."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, create_model, field_serializer, model_validator

from annotators.settings import MODEL_DEFAULTS, TEACHER_NAMES, AnnotateSettings
from data_cards.base import limits
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.plugins import callable_name
from data_cards.base.settings import TaskNames, flag
from trainer.core.settings import LENGTHS, HiddenSize, Lengths, Needs, RunSettings, Starts, Updates

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.format.records import Pair
    from data_cards.store.reader import Dataset
    from trainer.policies.learner import Learner

PERSON = "person"
JUDGES = (PERSON, *filter("success".__ne__, TEACHER_NAMES))
"""``success`` grades episodes, and answers no pairs."""
TEACHER_HELP = f"Who is asked: {', '.join(JUDGES)}, or your own as module:callable."
_FLAWS = "beta", "discount", "mistake_rate", "skip_threshold", "equal_threshold"
_TEACHER_FLAGS = ("aspects", *_FLAWS, "model", "prompt", "camera", "grid", *filter("device".__ne__, MODEL_DEFAULTS))
_LAST_ROUND = 24
"""The most answers that go to the last round, which only checks the newest policy."""

if TYPE_CHECKING:
    _TeacherFlags = RunSettings
else:
    _fields = {name: (field.annotation, field) for name, field in AnnotateSettings.model_fields.items()}
    _TeacherFlags = create_model("_TeacherFlags", __base__=RunSettings, **{n: _fields[n] for n in _TEACHER_FLAGS})


@dataclass(frozen=True)
class Lesson:
    """What a method learns from in one round, beside the learner's experience and pairs. It holds no true reward."""

    number: int
    """Counted from 1."""
    answers: list[list[Pair]]
    """Those to each round's queries so far. The first round's begin with those of ``--labels``."""
    given: int
    """How many those are."""
    dataset: Dataset
    """The run's own, for the groups of its reasons."""
    source: str
    """The flags that name it and the new answers."""
    fit: Callable[..., None]
    """Trains a phase. Its ``repeat`` is how often one of that name has come before."""


class OnlineSettings(_TeacherFlags):
    family = "online"
    squashed: ClassVar[bool] = False
    """Whether the policy's mean passes through tanh, and so stays within the bounds of the actions."""
    from_scratch: ClassVar[bool] = False
    """Whether it learns a Meta-World task with no data where it is given none, and does not look for some."""
    partners: ClassVar[Literal["random", "alike", "close"]] = "random"
    """What a new segment is compared with: any other, a new one that starts near it, or one of about its score."""

    data: str | None = Field(
        None, description="A dataset that names a simulator. [default: none, to learn a Meta-World task from scratch]"
    )
    labels: str | None = Field(
        None,
        description="An existing label set to learn from too. It does not count against the budget. [default: none]",
    )
    tasks: TaskNames | None = Field(None, description="The one task to learn. [default: the dataset's only one]")
    hidden_size: HiddenSize = Field(128, description="The width of every network's two hidden layers.")
    eval_episodes: Starts = Field(100, description="Test episodes in the simulator. 0 skips the test.")
    rounds: int = Field(60, ge=1, le=limits.EPISODES, description="How often to roll out, ask and update.")
    round_episodes: int = Field(24, ge=2, le=limits.EPISODES, description="Episodes in a round.")
    teacher: str | Callable[..., Any] | None = Field("oracle", description=TEACHER_HELP)
    segment_length: int = Field(32, ge=1, description="Steps in a segment. [default: as in the data's pairs, or 32]")
    episode_length: int = Field(
        128, ge=1, le=limits.EPISODES, description="The most steps in an episode. [default: as in the data, or 128]"
    )
    cloning_steps: Updates = Field(2000, description="Updates of behaviour cloning, which comes first.")
    lengths: Lengths = Field(None, description=LENGTHS)
    endpoint: str | None = Field(None, repr=False, description=AnnotateSettings.model_fields["endpoint"].description)
    port: int | None = Field(
        None, ge=0, le=65535, exclude=True, description="The labelling page's port. [default: the first free from 8765]"
    )

    @property
    def total(self) -> int:
        """How many queries the run may ask."""
        raise NotImplementedError

    @property
    def steers(self) -> bool:
        """Whether more is asked of the policy than the judge asks. If so, the clone cannot stand in for it."""
        return False

    def begin(self, learner: Learner) -> None:
        """Give the learner any further networks."""

    def exploration(self, learner: Learner) -> Tensor:
        """(A,) the standard deviation of the noise in the next rollouts, in the units that are learned."""
        raise NotImplementedError

    def learn(self, learner: Learner, lesson: Lesson) -> None:
        """Train ``learner.actor`` on."""
        raise NotImplementedError

    def step_scores(self, learner: Learner) -> Tensor:
        """(N,) each step's share of the score by which the method expects the judge to compare segments."""
        raise NotImplementedError

    def asked_by(self, number: int) -> int:
        """How many queries the first ``number`` rounds ask."""
        if number in (0, self.rounds):
            return self.total if number else 0
        teaching = self.total - min(-(-self.total // self.rounds), _LAST_ROUND)
        first = max(min(self.first_round, teaching - self.rounds + 2), teaching // (self.rounds - 1))
        return first + (teaching - first) * (number - 1) // (self.rounds - 2) if self.rounds > 2 else teaching

    @property
    def first_round(self) -> int:
        """The queries of the first round, where that is to have more than an equal share."""
        return 0

    @property
    def needs(self) -> Needs:
        return Needs((self.labels,) if self.labels else (), bool(self.labels), control=True)

    @property
    def unused_fields(self) -> set[str]:
        return {name for name in (*_TEACHER_FLAGS, "endpoint") if getattr(self, name) is None}

    @property
    def of_this_attempt(self) -> dict[str, Any]:
        own = {
            "endpoint": self.endpoint,
            "port": self.port,
            "teacher": self.teacher if callable(self.teacher) else None,
        }
        return super().of_this_attempt | {name: value for name, value in own.items() if value is not None}

    def teacher_settings(self, **given: Any) -> AnnotateSettings:
        """Those of ``pref-gen annotate``."""
        own = {name: getattr(self, name) for name in (*_TEACHER_FLAGS, "endpoint", "teacher", "seed")}
        return AnnotateSettings(**{name: value for name, value in own.items() if value is not None}, **given)

    def _other_defaults(self) -> Collection[str]:
        return ("segment_length", "episode_length") if self.data else ()

    @field_serializer("teacher", "endpoint", when_used="unless-none")
    def _public(self, value: Any, field: Any) -> str:
        """An address may hold a password."""
        return "URL" if field.field_name == "endpoint" else callable_name(value) if callable(value) else value

    @model_validator(mode="after")
    def _rounds_can_spend_the_budget(self) -> Self:
        if self.total < self.resolved().rounds:
            raise ValueError(f"{self.total} queries are too few for {self.rounds} rounds. Lower --rounds.")
        if self.rounds * self.round_episodes > limits.EPISODES:
            raise ValueError(f"--rounds times --round-episodes has a limit of {limits.EPISODES:,}. Lower one of them.")
        return self

    def check_teacher(self) -> None:
        """Not a validator, since a resumed run takes its teacher from its folder."""
        if self.teacher is None:
            raise PrefkitError(f"Say who judges: --teacher with one of {', '.join(JUDGES)}.")
        if isinstance(self.teacher, str) and ":" not in self.teacher and self.teacher not in JUDGES:
            raise PrefkitError(f"{unknown_name('teacher', self.teacher, JUDGES)} Name your own as module:callable.")
        unused = self.changed([*_TEACHER_FLAGS, "endpoint"] if self.teacher == PERSON else ["port"])
        if unused:
            raise PrefkitError(f"{flag(unused[0])} has no effect with this --teacher. Leave it out.")
        if self.teacher != PERSON:
            self.teacher_settings()


class BaselineSettings(OnlineSettings):
    """The published methods, which spread many queries evenly over many short rounds."""

    squashed = from_scratch = True

    queries: int = Field(6000, ge=1, le=limits.PAIRS, description="Comparisons in all, spread evenly over the rounds.")
    round_steps: Updates = Field(50, description="Updates on the preferences in a round.")

    @property
    def total(self) -> int:
        return self.queries

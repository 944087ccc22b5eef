"""What a dataset says about itself, so that nothing that reads it has to know who made it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator, model_validator

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import PLAIN_NAME

LOG_PROB_KINDS = ("gaussian", "squashed", "categorical")
POLICY_TEACHER = "policy_teacher"
"""Among ``Facts.suggested``: the teacher whose labels a policy method adds, where the dataset lacks them."""
ACTION_KINDS = {"box": ["low", "high"], "discrete": ["n"], "multi_discrete": ["sizes"]}
"""The fields of an :class:`ActionSpace` that each kind has."""


class Record(BaseModel):
    # Keys added by a later release survive an update made by this one.
    model_config = ConfigDict(extra="allow")


class _Checked(Record):
    """A record that users fill in, and whose faults are therefore a :class:`PrefkitError`."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, (type(self).__name__, *first["loc"])))
            raise PrefkitError(f"{where}: {first['msg'].removeprefix('Value error, ')}.") from None


class GeneratorInfo(Record):
    name: str
    """What made the episodes. It is for people: a program reads ``facts``."""
    command: str | None = None
    """The command that makes the same rows again."""
    settings: dict[str, Any] = Field(default_factory=dict)
    counts: dict[str, int] = Field(default_factory=dict)
    """Events tallied while simulating, such as failed plans."""


class SimulatorInfo(Record):
    """How to build the environment again."""

    name: str
    """That of a built-in simulator, or a user's own as ``module:Class``."""
    title: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    """What the class is called with."""


class ConfoundInfo(Record):
    """A cue that is tied to the winner on purpose, and that ``test_swapped`` unties."""

    cue: str
    """Its name in the audit."""
    description: str
    sources: list[str]
    """The attributes of an episode that it follows from."""
    values: dict[str, str]
    """Its value for each of theirs, joined by spaces."""

    def value(self, attributes: Mapping[str, Any]) -> str | None:
        return self.values.get(" ".join(str(attributes.get(name)) for name in self.sources))


class ActionSpace(_Checked):
    """``ActionSpace(kind="box", low=[-2], high=[2])``, ``ActionSpace(kind="discrete", n=3)``, or
    ``ActionSpace(kind="multi_discrete", sizes=[3, 2])``."""

    kind: str
    low: list[float | None] | None = None
    """A box's bound for each column of ``actions``. An infinite one is ``None``."""
    high: list[float | None] | None = None
    n: int | None = Field(default=None, ge=1)
    """A discrete action is one of 0 to n - 1."""
    sizes: list[PositiveInt] | None = None
    """A multi-discrete action has a column for each part, which holds one of 0 to its size - 1."""

    @field_validator("low", "high")
    @classmethod
    def _as_json(cls, bounds: list[float | None] | None) -> list[float | None] | None:
        if any(math.isnan(bound or 0) for bound in bounds or ()):
            raise ValueError("a bound is NaN")
        return bounds and [None if math.isinf(bound or 0) else bound for bound in bounds]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = [name for name in ("low", "high", "n", "sizes") if getattr(self, name)]
        if given != (needed := ACTION_KINDS.get(self.kind, given)):
            raise ValueError(f"a {self.kind} space has {' and '.join(needed)}, not {' and '.join(given) or 'nothing'}")
        if self.low and self.high:
            if len(self.low) != len(self.high):
                raise ValueError("low and high differ in length")
            if any(a is not None and b is not None and a > b for a, b in zip(self.low, self.high, strict=True)):
                raise ValueError("low is above high")
        return self


def discrete_space(sizes: list[int]) -> ActionSpace:
    """That of actions with this many choices in each column."""
    if len(sizes) == 1:
        return ActionSpace(kind="discrete", n=sizes[0])
    return ActionSpace(kind="multi_discrete", sizes=sizes)


class Facts(_Checked):
    simulator: SimulatorInfo | None = None
    """``None`` for recordings."""
    fps: float | None = Field(default=None, ge=0.01, le=limits.FPS)
    """Steps in a second, and so frames of a video."""
    cameras: list[str] = Field(default_factory=list)
    """The first one's videos are in ``videos/``, and the others' in ``videos_NAME/``."""
    action_space: ActionSpace | None = None
    """That of every task. ``None`` is continuous, with unknown bounds."""
    log_prob_kind: str | None = None
    """The distribution behind ``log_probs``: one of ``LOG_PROB_KINDS``. ``None`` is read as gaussian."""
    squashed_policies: list[str] = Field(default_factory=list)
    """Those whose distribution is squashed, where the others' is gaussian."""
    known_units: bool = False
    """Whether observations are in metres and radians, and actions range over about ±1."""
    absolute_actions: bool = False
    """Whether an action is a position to go to, and not a movement or a force."""
    fresh_layouts: bool = False
    """Whether each split is promised start layouts of its own."""
    failures_redrawn: bool = False
    """Whether an episode that failed was replaced, so that the stored success says nothing of the policy."""
    frame_stride: PositiveInt | None = None
    """For how many steps the videos hold each frame, where that is more than one."""
    robot_fields: list[str] | None = None
    """The observation fields that a real robot knows of itself: joints, hand and gripper, and no object or goal."""
    leaking_fields: list[str] = Field(default_factory=list)
    """Observation fields that give the label away. A reward model sees them only on request."""
    matched_pairs: bool = False
    """Whether the episodes of a pair should differ in nothing but the cause, so that any other cue is a leak."""
    causes: list[str] = Field(default_factory=list)
    """Attributes that decide the label by design."""
    reason_attributes: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For a ``reason_key`` that is no reward term, the attributes of an episode of which it is true."""
    confound: ConfoundInfo | None = None
    suggested: dict[str, Any] = Field(default_factory=dict)
    """Training settings that suit this data, by name. They replace a method's default, and a flag replaces them."""
    tags: list[str] = Field(default_factory=list)
    """For the Hub."""
    licenses: list[str] = Field(default_factory=list)
    """Sentences on the licences of what made the data."""
    frames_license: str | None = None
    """A warning that holds where there are videos."""
    citations: list[str] = Field(default_factory=list)

    @field_validator("cameras")
    @classmethod
    def _plain_names(cls, cameras: list[str]) -> list[str]:
        for camera in cameras:
            if not PLAIN_NAME.fullmatch(camera) or cameras.count(camera) > 1:
                raise ValueError(f"{camera!r} is repeated, or is not up to 64 lower-case letters, digits, '-' and '_'")
        return cameras

    def distribution_of(self, policy: str) -> str:
        """That behind the ``log_probs`` of one behaviour policy."""
        return "squashed" if policy in self.squashed_policies else self.log_prob_kind or "gaussian"

    @property
    def discrete_actions(self) -> int | None:
        """How many actions there are, where they are discrete."""
        return self.action_space.n if self.action_space and self.action_space.kind == "discrete" else None

    @property
    def action_sizes(self) -> list[int] | None:
        """How many choices each column of ``actions`` has, where they are discrete or multi-discrete."""
        if self.action_space and self.action_space.kind == "multi_discrete":
            return self.action_space.sizes
        return [self.discrete_actions] if self.discrete_actions else None


def implied_facts(generator: str, settings: Mapping[str, Any]) -> Facts:
    """The facts of a dataset whose manifest has none. They are history, and do not follow later generators."""
    if generator == "maniskill":
        return _colour_swap_facts()
    if generator != "metaworld":
        return Facts()
    behavior = settings.get("behavior") or ("own" if settings.get("policy") else "mixed")
    loser_weight = 0.1 if behavior == "mixed" and not settings.get("online") else 0.9
    arguments = {"disturbance": settings["disturbance"]} if "disturbance" in settings else {}
    return Facts(
        simulator=SimulatorInfo(name=generator, title="Meta-World", arguments=arguments),
        fps=80,
        action_space=ActionSpace(kind="box", low=[-1] * 4, high=[1] * 4),
        log_prob_kind="gaussian",
        known_units=True,
        fresh_layouts=True,
        suggested={} if behavior == "own" else {"lambda_loser": loser_weight},
        tags=[generator],
        licenses=["Meta-World and its assets are under the MIT licence, and MuJoCo under Apache-2.0."],
        citations=["Simulator: McLean et al., Meta-World+: An Improved, Standardized, RL Benchmark, NeurIPS 2025."],
    )


def implied_robot_fields(facts: Facts, fields: Sequence[str]) -> list[str] | None:
    """Those among the ``fields`` of a dataset from a release that did not record them, where its source tells."""
    if facts.simulator and facts.simulator.name in ("metaworld", "maniskill"):
        return [name for name in fields if re.match("(previous_)?(arm|finger|hand|gripper)_", name)]
    if not any(line.startswith("Episodes: the LeRobot dataset") for line in facts.citations):
        return None
    if any(name.startswith(("state.", "state_0", "environment_state")) for name in fields):  # Named by feature.
        return [name for name in fields if re.fullmatch(r"state(\..+|_\d+)", name)] or None
    return list(fields)


def _colour_swap_facts() -> Facts:
    return Facts(
        simulator=SimulatorInfo(name="maniskill", title="ManiSkill"),
        fps=20,
        action_space=ActionSpace(
            kind="box",
            low=[-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973, -1],
            high=[2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973, 1],
        ),
        known_units=True,
        absolute_actions=True,
        fresh_layouts=True,
        failures_redrawn=True,
        leaking_fields=["finger_left", "finger_right"],
        matched_pairs=True,
        causes=["target"],
        reason_attributes={"larger": {"target": "large"}},
        confound=ConfoundInfo(
            cue="target_color",
            description="the colour of the cube that an episode handles",
            sources=["large_color", "target"],
            values={"red large": "red", "red small": "blue", "blue large": "blue", "blue small": "red"},
        ),
        suggested={"variant": "ec"},
        tags=["maniskill"],
        licenses=["ManiSkill's code is under Apache-2.0, and its assets under CC BY-NC 4.0."],
        frames_license="The videos and pictures show those assets, whose licence allows no commercial use.",
        citations=[
            "Simulator: Tao et al., ManiSkill3: GPU Parallelized Robotics Simulation and Rendering for Generalizable "
            "Embodied AI, RSS 2025.",
            "The colour swap and its reasons: Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026.",
        ],
    )

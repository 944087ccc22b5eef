"""What the settings of the policy methods share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import Settings
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import LENGTHS, HiddenSize, Lengths, Needs, RunSettings, Starts, Updates
from trainer.rewards.settings import PREFER_WEIGHT, ROBOT_FIELDS, SMALLEST_FRAME, Names, parse_inputs

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.learner import Learner

TRUE_REWARD = "true"
PREFER = "A sentence that says how the task should be done. The reasons given with the labels must mention it."
_TUNING_RATE = 3e-4
_Inputs = Annotated[tuple[str, ...], BeforeValidator(partial(parse_inputs, ("pixels", "state", "robot")))]


class PolicySettings(RunSettings):
    """What all policy methods share. Each starts by cloning all the data, and trains one policy for each task."""

    family = "policy"
    implied: ClassVar[dict[str, Any]] = {"select": "none"}
    stop_shares: ClassVar[tuple[float, ...]] = (1 / 3,)
    """The shares of ``steps`` after which the phase ``TASK METHOD`` leaves a candidate for ``select``."""
    usual_labels: ClassVar[tuple[str, ...]] = ("regret", DEFAULT_LABELS)

    steps: Updates = Field(1500, description="Updates after behaviour cloning.")
    learning_rate: float = Field(1e-3, gt=0, description="The initial learning rate after cloning.")
    cloning_steps: int = Field(
        2000, ge=0, le=limits.UPDATES, description="Updates of behaviour cloning. Give 0 for a trained --network."
    )
    network: str | None = Field(None, description="Your own policy network, as module:factory.")
    """In Python, it may also be a factory or a trained module."""
    hidden_size: HiddenSize = Field(128, description="The width of the two hidden layers.")
    eval_episodes: Starts = Field(100, description="Test episodes in the simulator. 0 skips the test.")
    eval_cloning: bool = Field(True, description="Also test the policy as it was after behaviour cloning.")
    select: Literal["auto", "none"] = Field(
        "auto", description="Pick the best of a few candidates in the simulator, if there is one, or stay offline."
    )
    select_episodes: int = Field(60, ge=1, le=limits.EPISODES, description="The most episodes that a candidate plays.")
    comparisons: Literal["dense", "sparse"] | None = Field(
        None, description="Compare all segments in a batch, or only the stored pairs. [default: dense if possible]"
    )
    shuffle_labels: bool = Field(False, description="Shuffle the labels and scores among the pairs, as a control.")
    inputs: _Inputs | None = Field(
        None,
        description="What the policy sees: any of pixels, state and robot (the robot's own part of the state), as in "
        "pixels,robot. [default: state, or pixels if there is no state]",
    )
    robot_fields: Names | None = ROBOT_FIELDS
    chunk: int = Field(1, ge=1, le=limits.CHUNK, description="How many actions the policy plans at a time.")
    cameras: Names | None = Field(None, description="The cameras to use, separated by commas. [default: all]")
    image_size: int = Field(
        64, ge=SMALLEST_FRAME, le=limits.IMAGE_SIZE, description="Larger frames are scaled down to this longest side."
    )
    image_encoder: str | None = Field(
        None, description="A frozen, pretrained image model: a Hub id or a folder. [default: train a small one]"
    )
    encoder_steps: Updates = Field(1500, description="Updates of the image encoder, which is trained first.")
    freeze: bool = Field(True, description="Freeze the image encoder once it is trained. This is many times faster.")

    _presumed_trained: bool = PrivateAttr(False)
    _network: Any = PrivateAttr(None)

    def __init__(self, **values: Any) -> None:
        """A network that is an object is stored by name. A module's has a hash, by which a resumed run knows it."""
        if callable(given := values.get("network")):
            values["network"] = f"<{getattr(given, '__name__', type(given).__name__)}{_weights_hash(given)}>"
        super().__init__(**values)
        self._network = given if callable(given) else None

    @property
    def network_source(self) -> Any:
        """``module:factory``, a factory or a module; or ``None`` for the built-in network."""
        return self.network if self._network is None else self._network

    @property
    def of_this_attempt(self) -> dict[str, object]:
        same = {} if self._network is None else {"network": self._network}
        return super().of_this_attempt | same

    @property
    def plugins(self) -> list[str]:
        if self.network and not self.network.startswith("<"):
            return [*super().plugins, self.network]
        return super().plugins

    def suited_to(self, dataset: Dataset) -> Self:
        """With the defaults that depend on the network and the dataset filled in.

        A module is taken to be trained. A trained network is not cloned, and takes smaller steps.
        """
        chosen: dict[str, Any] = {}
        if _is_module(self._network) and "cloning_steps" not in self.model_fields_set:
            chosen["cloning_steps"] = 0
        if not chosen.get("cloning_steps", self.cloning_steps):
            if not self.network:
                raise PrefkitError("--cloning-steps should be at least 1, unless --network names a trained network.")
            if "learning_rate" not in self.model_fields_set:
                chosen["learning_rate"] = _TUNING_RATE
        settings = self.model_copy(update=chosen)
        settings._presumed_trained = "cloning_steps" in chosen
        return settings

    @property
    def given_reward(self) -> str | None:
        """What the policy learns from in place of preferences: a reward model's run, or the stored rewards."""
        return getattr(self, "reward", None)

    def falls_back(self, at_chance: bool | None) -> bool:
        """Whether the clone is kept in the policy's place. ``at_chance`` is ``None`` with too few labels."""
        return False

    @property
    def needs(self) -> Needs:
        videos = "pixels" in (self.inputs or ())
        if self.given_reward:
            return Needs(control=True, videos=videos, rewards=self.given_reward == TRUE_REWARD)
        labels, reasons = (self.labels,) if self.labels else self.usual_labels, sentence_of(self) is not None
        return Needs(labels, bool(self.labels), reasons=reasons, videos=videos, control=True)

    def selects(self, dataset: Dataset) -> bool:
        """Whether rollouts choose the policy. They go by success alone, and so would often undo ``--prefer``."""
        simulator = dataset.manifest.facts.simulator
        if self.select == "none" or not (self.eval_episodes and simulator) or sentence_of(self) is not None:
            return False
        from datagen.registry import is_simulator

        return is_simulator(simulator.name)

    def footprint(self, longest: int) -> tuple[int, int, int]:
        """A task's networks, and an update's steps and comparisons, where a segment has up to ``longest`` steps."""
        raise NotImplementedError

    def phases(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        """The phases that take ``learner.actor`` on from the clone. Each is asked for once those before are fitted.

        The call itself comes before any training: it gives the learner any further networks and candidates, and
        refuses what it can.
        """
        raise NotImplementedError


class ShapingSettings(Settings):
    """What a method that learns from a reward adds to it: a sentence that steers, and the value of a termination."""

    prefer: str | None = Field(None, description=PREFER)
    prefer_weight: float = Field(PREFER_WEIGHT, gt=0, description="How much --prefer counts, if the task counts 1.")
    ending: Literal["good", "bad"] | None = Field(
        None, description="Whether a termination is good (a goal) or bad (a crash). [default: inferred from the data]"
    )

    @model_validator(mode="after")
    def _weight_has_an_effect(self) -> Self:
        if self.prefer is None and self.changed(["prefer_weight"]):
            raise ValueError("--prefer-weight has no effect without --prefer. Leave it out.")
        return self


def sentence_of(settings: Settings) -> str | None:
    """That of ``--prefer``, if the method has the flag."""
    return settings.prefer if isinstance(settings, ShapingSettings) else None


class RewardedSettings(ShapingSettings, PolicySettings):
    """The reward is given, or else the method fits one to the labels, in ``reward_steps`` updates."""

    reward: str | None = Field(
        None, description="A reward model's run, or 'true' for the stored rewards. [default: fit one to --labels]"
    )
    lengths: Lengths = Field(None, description=LENGTHS)

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.reward and self.changed(["reward_steps"]):
            raise ValueError("--reward-steps has no effect with --reward, since no reward is fitted. Leave it out.")
        if self.prefer is not None and self.reward == TRUE_REWARD:
            raise ValueError("--prefer learns from reasons, and --reward true reads none. Leave out --reward.")
        return self


def _is_module(network: Any) -> bool:
    return hasattr(network, "state_dict") and not isinstance(network, type)


def _weights_hash(network: Any) -> str:
    if not _is_module(network):
        return ""
    digest = hashlib.sha256()
    for weights in network.parameters():
        digest.update(weights.detach().cpu().float().numpy().tobytes())
    return f" {digest.hexdigest()[:8]}"

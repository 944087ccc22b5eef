"""What the settings of the policy methods share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import HiddenSize, Needs, RunSettings, Starts, Updates
from trainer.rewards.settings import ROBOT_FIELDS, SMALLEST_FRAME, Names, parse_inputs

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.learner import Learner

TRUE_REWARD = "true"
_TUNING_RATE = 3e-4
_Inputs = Annotated[tuple[str, ...], BeforeValidator(partial(parse_inputs, ("pixels", "state", "robot")))]


class PolicySettings(RunSettings):
    """What all policy methods share. Each starts by cloning all the data, and trains one policy for each task."""

    family = "policy"
    implied: ClassVar[dict[str, Any]] = {"select": "none"}
    stop_shares: ClassVar[tuple[float, ...]] = (1 / 3,)
    """The shares of ``steps`` after which the phase ``TASK METHOD`` leaves a candidate for ``select``."""

    steps: Updates = Field(1500, description="Updates after cloning.")
    learning_rate: float = Field(1e-3, gt=0, description="Adam's first learning rate after cloning.")
    cloning_steps: int = Field(
        2000,
        ge=0,
        le=limits.UPDATES,
        description="Updates of plain cloning. 0 starts from a trained --network as it is.",
    )
    network: str | None = Field(
        None, description="Your own network, as module:factory. In Python, also a factory or a trained module."
    )
    hidden_size: HiddenSize = Field(128, description="The width of the two hidden layers.")
    eval_episodes: Starts = Field(100, description="New starts on which success is measured; 0 skips that.")
    eval_cloning: bool = Field(True, description="Also measure the policy as it was after plain cloning.")
    select: Literal["auto", "none"] = Field(
        "auto",
        description="Where success is measured in a simulator, choose among a few candidates and the clone by "
        "rollouts from other starts; or stay strictly offline, with a cautious default.",
    )
    select_episodes: int = Field(60, ge=1, le=limits.EPISODES, description="The most starts that a candidate plays.")
    comparisons: Literal["dense", "sparse"] | None = Field(
        None,
        description="Compare all segments in a batch by their scores, or keep to the stored pairs. "
        "[default: dense where the label set allows it]",
    )
    shuffle_labels: bool = Field(False, description="A control: shuffle the labels and scores among the pairs.")
    inputs: _Inputs | None = Field(
        None,
        description="All that the run sees: pixels, the whole state, or only the robot's own part of it, as in "
        "pixels,robot. [default: state, or pixels where there is none]",
    )
    robot_fields: Names | None = ROBOT_FIELDS
    chunk: int = Field(1, ge=1, le=limits.CHUNK, description="The policy plans this many actions, and takes them all.")
    cameras: Names | None = Field(None, description="The cameras that it sees, separated by commas. [default: all]")
    image_size: int = Field(
        64, ge=SMALLEST_FRAME, le=limits.IMAGE_SIZE, description="Larger frames are scaled down to this longest side."
    )
    image_encoder: str | None = Field(
        None, description="A frozen, pretrained model of images: a Hub id or a folder. [default: train a small one]"
    )
    encoder_steps: Updates = Field(1500, description="Updates of the encoder of frames, which is trained first.")
    freeze: bool = Field(True, description="Leave that encoder as it is afterwards, which is many times as fast.")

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

    def for_network(self) -> Self:
        """A module is taken to be trained. What is trained is not cloned, and takes smaller steps."""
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
        return None

    def falls_back(self, at_chance: bool | None) -> bool:
        """Whether the clone is kept in the policy's place. ``at_chance`` is ``None`` with too few labels."""
        return False

    @property
    def needs(self) -> Needs:
        needs = Needs(control=True, videos="pixels" in (self.inputs or ()))
        if self.given_reward:
            return replace(needs, rewards=self.given_reward == TRUE_REWARD)
        labels = (self.labels,) if self.labels else ("regret", DEFAULT_LABELS)
        return replace(needs, labels=labels, labels_named=bool(self.labels))

    def selects(self, dataset: Dataset) -> bool:
        """Whether rollouts choose the policy."""
        if self.select == "none" or not self.eval_episodes or not (simulator := dataset.manifest.facts.simulator):
            return False
        from datagen.registry import is_simulator

        return is_simulator(simulator.name)

    def suited_to(self, dataset: Dataset) -> Self:
        """With the method's own choices that depend on the dataset made."""
        return self

    def footprint(self, longest: int) -> tuple[int, int, int]:
        """A task's networks, and an update's steps and comparisons, where a segment has up to ``longest`` steps."""
        raise NotImplementedError

    def phases(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        """The phases that take ``learner.actor`` on from the clone. Each is asked for once those before are fitted.

        The call itself comes before any training: it gives the learner any further networks and candidates, and
        refuses what it can.
        """
        raise NotImplementedError


def _is_module(network: Any) -> bool:
    return hasattr(network, "state_dict") and not isinstance(network, type)


def _weights_hash(network: Any) -> str:
    if not _is_module(network):
        return ""
    digest = hashlib.sha256()
    for weights in network.parameters():
        digest.update(weights.detach().cpu().float().numpy().tobytes())
    return f" {digest.hexdigest()[:8]}"

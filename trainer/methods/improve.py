"""prefkit's own way from a few labels to a policy. It learns from all the steps that nobody labelled, too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pydantic import Field

from data_cards.base import limits
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import Needs, Updates
from trainer.policies.rewards import RewardedSettings

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.actors import Actor
    from trainer.policies.improvement import Improver
    from trainer.policies.learner import Learner

CRITIC_STEPS, SHIFT = 800, 1.4
_SHIFTS = (0.0, 2.8)
"""The others among which rollouts choose."""


def reward_steps(pairs: int) -> int:
    return min(300 + pairs // 4, 3000)


class ImproveSettings(RewardedSettings):
    """The recommended way to a policy: fit a reward and a critic, and clone the data again, leaning to what pays."""

    method = "improve"
    without_flags = ("comparisons",)
    stop_shares = ()

    steps: Updates = Field(1500, description="Updates of the policy in the last round. Earlier ones take half as many.")
    learning_rate: float = Field(3e-3, gt=0, description="Adam's first learning rate for the policy, in each round.")
    rounds: int = Field(3, ge=1, le=limits.EPISODES, description="How often the critic and the policy take turns.")
    critic_steps: Updates | None = Field(
        None, description=f"Updates of the critic in a round. [default: {CRITIC_STEPS}, or fewer with little data]"
    )
    reward_steps: Updates | None = Field(
        None, description="Updates of the reward. [default: 300, and one more for every four pairs]"
    )
    shift: float | None = Field(
        None,
        ge=0,
        description="How far a stored action may be shifted, in units of the actions' spread around the clone. "
        f"0 is weighted cloning. [default: {SHIFT}, or chosen by --select; 0 with --network]",
    )
    discount: float = Field(0.98, ge=0, lt=1, description="The discount.")
    fall_back: bool = Field(True, description="Keep the clone unless the labels are shown to beat chance.")

    @property
    def needs(self) -> Needs:
        return super().needs if self.reward or self.labels else replace(super().needs, labels=(DEFAULT_LABELS,))

    def falls_back(self, at_chance: bool | None) -> bool:
        return self.fall_back and not (self.reward or self.prefer) and at_chance is not False

    def for_network(self) -> Self:
        own = super().for_network()
        return own.model_copy(update={"shift": 0.0}) if self.network and self.shift is None else own

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 10, 4096, 0

    def phases(self, learner: Learner, dataset: Dataset) -> Iterator[Phase]:
        from trainer.policies.diagnostics import checked_folds
        from trainer.policies.improvement import Improver

        given = self.given(learner, dataset)
        learner.improver = improver = Improver(learner, self.discount, () if given else checked_folds(learner.pairs))
        actors = {SHIFT if self.shift is None else self.shift: learner.actor}
        if self.shift is None and learner.selects and not learner.spec.action_sizes:
            learner.candidates = {f"shift {SHIFT}": learner.actor}
            actors |= {size: learner.branch(f"shift {size:g}") for size in _SHIFTS}
        return self._phases(learner, improver, actors, given)

    def _phases(
        self, learner: Learner, improver: Improver, actors: Mapping[float, Actor], given: tuple[Tensor, Tensor] | None
    ) -> Iterator[Phase]:
        from trainer.policies.diagnostics import at_chance
        from trainer.runs.verdict import judge

        task = learner.task
        improver.read()
        if not given:
            pairs = learner.pairs
            yield improver.reward_phase(f"{task} reward", self.reward_steps or reward_steps(len(pairs.labels)))
            rewards, margins = improver.fitted()
            learner.verdict = judge(pairs.pairs, margins, cross_validated=True)
            if self.falls_back(at_chance(learner.verdict, pairs)):
                return
            given = self.fitted(learner, rewards)
        (size, actor), *others = actors.items()
        steps = self.critic_steps or round(CRITIC_STEPS * improver.plenty)
        for number in range(1, self.rounds):
            yield improver.critic_phase(f"{task} critic {number}", number, steps, *given)
            trained = [(f"{task} policy {number}", actor, size)]
            yield from improver.policy_phases(trained, max(self.steps // 2, 1), self.learning_rate)
        yield improver.critic_phase(f"{task} critic {self.rounds}", self.rounds, steps, *given)
        trained = [(f"{task} improve", actor, size), *((f"{task} shift {own:g}", each, own) for own, each in others)]
        yield from improver.policy_phases(trained, self.steps, self.learning_rate)

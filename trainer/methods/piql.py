"""P-IQL: implicit Q-learning (Kostrikov et al., 2022) on rewards that were learned from preferences.

Unlike the original, the policy starts from cloning, as every policy here does, and rewards are standardised.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from data_cards.base.settings import flag
from trainer.core.settings import BatchSize, Updates
from trainer.policies.settings import PREFER, RewardedSettings

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.actors import Inputs
    from trainer.policies.experience import Experience
    from trainer.policies.learner import Learner

PREFER_DEFAULTS: dict[str, Any] = {"temperature": 0.07, "steps": 1500}
"""What P-IQL takes with a sentence. At its usual temperature the policy hardly leaves the data's usual manner."""
_TARGET_RATE = 0.02
_LARGEST_WEIGHT = 100.0
_REWARD_PAIRS = 32


class PIQLSettings(RewardedSettings):
    """Fit a Bradley-Terry reward, relabel the data with it, and run implicit Q-learning."""

    method = "piql"
    steps: Updates = Field(6000, description="Updates of IQL.")
    batch_size: BatchSize = Field(256, description="Steps in an update.")
    prefer: str | None = Field(
        None,
        description=f"{PREFER} The defaults become "
        + ", ".join(f"{flag(name)} {value}" for name, value in PREFER_DEFAULTS.items())
        + ".",
    )
    reward_steps: Updates = Field(1500, description="Updates of the reward that is fitted.")
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that V learns.")
    temperature: float = Field(1 / 3, gt=0, description="The temperature of the advantage weights.")
    discount: float = Field(0.99, ge=0, lt=1, description="The discount.")

    def resolved(self) -> Self:
        defaults = {name: PREFER_DEFAULTS[name] for name in self._other_defaults() if name not in self.model_fields_set}
        return self.model_copy(update=defaults)

    def _other_defaults(self) -> Collection[str]:
        return () if self.prefer is None else PREFER_DEFAULTS

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 8, self.batch_size, 0

    def phases(self, learner: Learner, dataset: Dataset) -> Iterator[Phase]:
        from trainer.policies.rewards import given_rewards

        learner.critics = critics = _new_critics(learner)
        return self._phases(learner, critics, given_rewards(self, learner, dataset, self.discount))

    def _phases(self, learner: Learner, critics: Any, given: Tensor | None) -> Iterator[Phase]:
        inputs = _every_input(learner.experience)  # Only after cloning does it hold the codes of any frames.
        for critic in (critics.reward, *critics.q, *critics.target_q):
            critic.standardize.fit(inputs)
        critics.v.standardize.fit(learner.experience.states)
        del inputs
        yield from self._fitted(learner, critics) if given is None else self._iql(learner, critics, given)

    def _fitted(self, learner: Learner, critics: Any) -> Iterator[Phase]:
        """Fit a reward to the preferences first."""
        import torch

        from trainer.core.loop import Phase
        from trainer.core.networks import predict
        from trainer.policies.rewards import fitted_rewards
        from trainer.rewards.losses import bradley_terry

        experience, pairs = learner.experience, learner.pairs

        def draw() -> tuple[Tensor, ...]:
            rows, inside, verdicts = pairs.draw(_REWARD_PAIRS)
            return experience.state_actions(rows), inside, verdicts

        def loss(inputs: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
            returns = (inside * critics.reward(inputs)[..., 0]).sum(-1)
            return pairs.loss(verdicts, returns, lambda a, b, label: bradley_terry(torch.stack([a, b], -1), label))

        yield Phase(f"{learner.task} reward", critics.reward, draw, loss, self.reward_steps, self.learning_rate)
        rewards = predict(critics.reward, _every_input(experience))[:, 0]
        yield from self._iql(learner, critics, fitted_rewards(self, learner, rewards, self.discount))

    def _iql(self, learner: Learner, critics: Any, rewards: Tensor) -> Iterator[Phase]:
        import torch

        experience, actor = learner.experience, learner.actor
        steps, stops, following = experience.steps, experience.bounds[1:], experience.next_states()
        discounts = torch.full_like(rewards, self.discount).index_fill(0, experience.terminal_rows(), 0)
        # A last step has no backup if the episode was cut off and its final observation is unknown.
        cut = [number for number, e in enumerate(steps.episodes) if not e.terminated and len(e.observations) == len(e)]
        usable = torch.ones_like(rewards).index_fill(0, stops[cut] - 1, 0).nonzero()[:, 0]

        def draw() -> tuple[Tensor, ...]:
            rows = usable[torch.randint(len(usable), (self.batch_size,), device=usable.device)]
            return rows, experience.state_actions(rows), rewards[rows], discounts[rows], following(rows)

        def loss(inputs: Inputs, samples: Tensor, taken: Tensor, reward: Tensor, gamma: Tensor, then: Tensor) -> Tensor:
            with torch.no_grad():
                target_q = torch.minimum(*[network(taken)[:, 0] for network in critics.target_q])
                backup = reward + gamma * critics.v(then)[:, 0]
            q = torch.stack([network(taken)[:, 0] for network in critics.q])
            v, error = critics.v(taken[:, : then.shape[1]])[:, 0], actor.loss(inputs, samples)
            return iql_losses(q, target_q, v, backup, error, self.expectile, self.temperature)

        slow, fast = list(critics.target_q.parameters()), list(critics.q.parameters())
        follow = torch.no_grad()(lambda: torch._foreach_lerp_(slow, fast, _TARGET_RATE))
        phase = experience.phase(f"{learner.task} piql", actor, draw, loss, self.steps, self.learning_rate)
        yield replace(phase, module=torch.nn.ModuleList([actor, critics.q, critics.v]), after_step=follow)


def iql_losses(
    q: Tensor, target_q: Tensor, v: Tensor, backup: Tensor, error: Tensor, expectile: float, temperature: float
) -> Tensor:
    """The sum of IQL's three losses, from Q (2, N), its target (N,), V, r + γ V', and the policy's error."""
    import torch

    advantage = target_q - v
    value_loss = torch.where(advantage < 0, 1 - expectile, expectile) * advantage.square()
    weight = (advantage.detach() / temperature).exp().clamp(max=_LARGEST_WEIGHT)
    return value_loss.mean() + (q - backup).square().mean() + (weight * error).mean()


def _new_critics(learner: Learner) -> Any:
    """The ``reward`` that is fitted when none is given, twin ``q`` functions with a slow ``target_q``, and ``v``."""
    from torch import nn

    from trainer.policies.actors import new_critic

    states, actions = learner.experience.states.shape[1], learner.experience.actions.shape[1]
    reward, *twins, v = (new_critic(learner.spec, states + more) for more in (actions, actions, actions, 0))
    q = nn.ModuleList(twins)
    return nn.ModuleDict({"reward": reward, "q": q, "target_q": copy.deepcopy(q).requires_grad_(False), "v": v})


def _every_input(experience: Experience) -> Tensor:
    from trainer.core.steps import joined

    return joined(map(experience.state_actions, experience.rows.split(4096)), len(experience.rows))

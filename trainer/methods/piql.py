"""P-IQL: implicit Q-learning (Kostrikov et al., 2022) on rewards that were learned from preferences.

Unlike the original, the policy starts from cloning, as every policy here does, and rewards are standardised.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from trainer.core.settings import LENGTHS, BatchSize, Lengths, Updates
from trainer.policies.settings import TRUE_REWARD, PolicySettings
from trainer.rewards.settings import PREFER_WEIGHT

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.actors import Inputs
    from trainer.policies.experience import Experience
    from trainer.policies.learner import Learner

PREFER_DEFAULTS: dict[str, Any] = {"temperature": 0.07, "steps": 1500}
"""What P-IQL takes with a sentence. At its usual temperature the policy hardly leaves the data's usual manner."""
_REWARD_SPREAD = 0.1
"""At a spread of 1, the critics' noise drives the advantage weights, and the policy ends below its clone."""
_TARGET_RATE = 0.02
_LARGEST_WEIGHT = 100.0
_REWARD_PAIRS = 32
_MOST_AFTER = 100
"""The most steps after a termination that count in the rewards' mean and spread."""


class PIQLSettings(PolicySettings):
    """Fit a Bradley-Terry reward, relabel the data with it, and run implicit Q-learning."""

    method = "piql"
    steps: Updates = Field(6000, description="Updates of IQL.")
    batch_size: BatchSize = Field(256, description="Steps in an update.")
    reward: str | None = Field(
        None, description="A reward model's run, or 'true' for the stored rewards. [default: fit one to --labels]"
    )
    prefer: str | None = Field(
        None,
        description="A sentence that says how the task should be done, for --reward RUN. The defaults become "
        + ", ".join(f"{flag(name)} {value}" for name, value in PREFER_DEFAULTS.items())
        + ".",
    )
    prefer_weight: float = Field(
        PREFER_WEIGHT, gt=0, description="The spread of that sentence's reward, over that of the task's."
    )
    reward_steps: Updates = Field(1500, description="Updates of the reward that is fitted.")
    lengths: Lengths = Field(None, description=LENGTHS)
    ending: Literal["good", "bad"] | None = Field(
        None, description="Whether a termination is good, as a goal is, or bad. [default: as labels or success say]"
    )
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that V learns.")
    temperature: float = Field(1 / 3, gt=0, description="The temperature of the advantage weights.")
    discount: float = Field(0.99, ge=0, lt=1, description="The discount.")

    @property
    def given_reward(self) -> str | None:
        return self.reward

    def resolved(self) -> Self:
        defaults = {name: PREFER_DEFAULTS[name] for name in self._other_defaults() if name not in self.model_fields_set}
        return self.model_copy(update=defaults)

    def _other_defaults(self) -> Collection[str]:
        return () if self.prefer is None else PREFER_DEFAULTS

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.reward and self.changed(["reward_steps"]):
            raise ValueError("--reward-steps has no effect with --reward, since no reward is fitted. Leave it out.")
        if self.prefer is not None and self.reward in (None, TRUE_REWARD):
            raise ValueError("--prefer needs a reward model that was trained on reasons. Name its run with --reward.")
        if self.prefer is None and self.changed(["prefer_weight"]):
            raise ValueError("--prefer-weight has no effect without --prefer. Leave it out.")
        return self

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 8, self.batch_size, 0

    def phases(self, learner: Learner, dataset: Dataset) -> Iterator[Phase]:
        from trainer.rewards.endings import comparisons

        episodes = learner.experience.steps.episodes
        learner.critics = critics = _new_critics(learner)
        if self.reward:
            return self._iql(learner, critics, *self._given(self.reward, learner, dataset))
        unsaid = not self.ending and any(each.terminated and each.success is None for each in episodes)
        if unsaid and not comparisons(learner.pairs.pairs, episodes, summed=self.lengths == "sum"):
            raise _question(learner.task)  # Now, and not once a reward has been fitted.
        return self._fitted(learner, critics)

    def _given(self, reward: str, learner: Learner, dataset: Dataset) -> tuple[Tensor, Tensor]:
        """The reward of each step, and what each termination earns."""
        from trainer.rewards.model import RewardModel, load_reward

        task, steps = learner.task, learner.experience.steps
        if reward == TRUE_REWARD:
            rewards = steps.column("rewards")
            return rewards, self._endings(learner, {"unflagged": 0}, rewards, rewards)
        split = next(split for split in dataset.splits if task in dataset.tasks(split))

        def relabel(model: RewardModel) -> Tensor:
            by_id = model.step_rewards(dataset, task, split=split)
            return steps.column("rewards", lambda episode: by_id[episode.episode_id])

        model = load_reward(reward)
        steered = model if self.prefer is None else model.preferring(self.prefer, self.prefer_weight)
        plain = rewards = relabel(steered)
        if steered is not model and any(episode.terminated for episode in steps.episodes):
            plain = relabel(model)
        return rewards, self._endings(learner, model.ending_worths(task), plain, rewards)

    def _fitted(self, learner: Learner, critics: Any) -> Iterator[Phase]:
        """Fit a reward to the preferences first."""
        import torch

        from trainer.core.loop import Phase
        from trainer.core.networks import predict
        from trainer.rewards.endings import ending_worths
        from trainer.rewards.losses import bradley_terry

        experience, pairs, steps = learner.experience, learner.pairs, learner.experience.steps

        def draw() -> tuple[Tensor, ...]:
            rows, inside, verdicts = pairs.draw(_REWARD_PAIRS)
            return experience.state_actions(rows), inside, verdicts

        def loss(inputs: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
            returns = (inside * critics.reward(inputs)[..., 0]).sum(-1)
            return pairs.loss(verdicts, returns, lambda a, b, label: bradley_terry(torch.stack([a, b], -1), label))

        yield Phase(f"{learner.task} reward", critics.reward, draw, loss, self.reward_steps, self.learning_rate)
        rewards, worths = predict(critics.reward, _every_input(experience))[:, 0], {}
        if any(episode.terminated for episode in steps.episodes):
            by_id = {name: rewards[rows.start : rows.stop].cpu().numpy() for name, rows in steps.rows.items()}
            worths = ending_worths(pairs.pairs, steps.episodes, by_id, summed=self.lengths == "sum")
        yield from self._iql(learner, critics, rewards, self._endings(learner, worths, rewards, rewards))

    def _endings(self, learner: Learner, worths: Mapping[str, float], plain: Tensor, steered: Tensor) -> Tensor:
        """What each termination earns, from ``worths`` in the units of the rewards before steering."""
        from trainer.core.columns import REWARDS
        from trainer.rewards.endings import worth_of

        experience = learner.experience
        if not (flags := [episode.success for episode in experience.steps.episodes if episode.terminated]):
            return steered[:0]
        before, after = (experience.tamed(each, "rewards", REWARDS).cpu().numpy() for each in (plain, steered))
        found = {success: worth_of(worths, success, self.ending, before, after) for success in set(flags)}
        if None in found.values():
            raise _question(learner.task)
        return steered[:0].double().new_tensor([found[success] for success in flags])

    def _iql(self, learner: Learner, critics: Any, rewards: Tensor, after: Tensor) -> Iterator[Phase]:
        """``after`` is the worth of each termination, in the order of the episodes."""
        import numpy as np
        import torch

        from trainer.core.columns import REWARDS

        experience, actor = learner.experience, learner.actor
        steps, states, stops = experience.steps, experience.states, experience.bounds[1:]
        rewards = experience.tamed(rewards, "rewards", REWARDS)
        if experience.unit_free:
            rewards = rewards.double()  # In float32, the mean of rewards with a large offset is too coarse.
        ends = stops[[number for number, episode in enumerate(steps.episodes) if episode.terminated]] - 1
        rewards = scaled_rewards(rewards, ends, after.to(rewards), self.discount)
        if not np.isfinite(last := np.array([e.observations[-1] for e in steps.episodes], np.float32)).all():
            raise PrefkitError("An episode's final observation holds NaN or infinity. Run pref-gen validate.")
        finals, discounts = states.new_tensor(last), torch.full_like(rewards, self.discount).index_fill(0, ends, 0)
        # A last step has no backup if the episode was cut off and its final observation is unknown.
        cut = [number for number, e in enumerate(steps.episodes) if not e.terminated and len(e.observations) == len(e)]
        usable = torch.ones_like(rewards).index_fill(0, stops[cut] - 1, 0).nonzero()[:, 0]

        def draw() -> tuple[Tensor, ...]:
            rows = usable[torch.randint(len(usable), (self.batch_size,), device=usable.device)]
            episodes = torch.bucketize(rows, stops, right=True)
            is_last = rows + 1 == stops[episodes]
            following = torch.where(is_last[:, None], finals[episodes], states[rows + ~is_last])
            return rows, experience.state_actions(rows), rewards[rows], discounts[rows], following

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


def scaled_rewards(rewards: Tensor, ends: Tensor, after: Tensor, discount: float) -> Tensor:
    """Standardised. Each of the rows ``ends`` also earns its entry of ``after``, at every step for ever."""
    import torch

    ever = discount / (1 - discount)
    both = torch.cat([rewards, after.repeat(min(round(ever), _MOST_AFTER))])
    spread = both.std(correction=0).clamp(min=torch.finfo(rewards.dtype).tiny)
    scaled = _REWARD_SPREAD * (rewards - both.mean()) / spread
    scaled[ends] += ever * _REWARD_SPREAD * (after - both.mean()) / spread
    return scaled.float()


def _new_critics(learner: Learner) -> Any:
    """The ``reward`` that is fitted when none is given, twin ``q`` functions with a slow ``target_q``, and ``v``."""
    from torch import nn

    from trainer.policies.actors import new_critic

    def fitted_to(inputs: Tensor) -> nn.Module:
        critic = new_critic(learner.spec, inputs.shape[1]).to(inputs.device)
        critic.standardize.fit(inputs)
        return critic

    inputs = _every_input(learner.experience)
    reward, q = fitted_to(inputs), nn.ModuleList([fitted_to(inputs), fitted_to(inputs)])
    target_q = copy.deepcopy(q).requires_grad_(False)
    return nn.ModuleDict({"reward": reward, "q": q, "target_q": target_q, "v": fitted_to(learner.experience.states)})


def _every_input(experience: Experience) -> Tensor:
    from trainer.core.steps import joined

    return joined(map(experience.state_actions, experience.rows.split(4096)), len(experience.rows))


def _question(task: str) -> PrefkitError:
    return PrefkitError(
        f"Episodes of {task} terminate, and no label or success flag says whether that is good. "
        "Start a new run with --ending good if they reach a goal, or --ending bad if they fail."
    )

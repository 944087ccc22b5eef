"""P-IQL: implicit Q-learning (Kostrikov et al., 2022) on rewards that were learned from preferences.

Unlike the original, the policy starts from cloning, as every policy here does, and rewards are standardised.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode
from trainer.core.columns import REWARDS
from trainer.core.devices import Batch
from trainer.core.loop import Phase
from trainer.core.networks import MLP, predict
from trainer.core.steps import in_blocks, joined
from trainer.policies.experience import Experience, Preferences
from trainer.policies.learner import Learner
from trainer.policies.settings import PIQLSettings
from trainer.rewards.endings import comparisons, ending_worths, worth_of

_REWARD_SPREAD = 0.1
"""At a spread of 1, the critics' noise drives the advantage weights, and the policy ends below its clone."""
_TARGET_RATE = 0.02
_LARGEST_WEIGHT = 100.0
_REWARD_PAIRS = 32
_MOST_AFTER = 100
"""The most steps after a termination that count in the rewards' mean and spread."""


class Critics(nn.Module):
    """Twin Q functions with their slow copies, V, and the reward that is fitted when none is given."""

    def __init__(self, experience: Experience, hidden_size: int) -> None:
        super().__init__()
        self._columns = experience.observations, experience.actions
        inputs = self._every_input()
        network = partial(_scalar_network, hidden_size=hidden_size, unit_free=experience.unit_free)
        self.reward = network(inputs)
        self.q = nn.ModuleList([network(inputs), network(inputs)])
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.v = network(experience.observations)

    def inputs(self, rows: Tensor) -> Tensor:
        """The observation and action of each of ``rows``."""
        return torch.cat([column[rows] for column in self._columns], dim=-1)

    def fitted_rewards(self) -> Tensor:
        return predict(self.reward, self._every_input())[:, 0]

    def _every_input(self) -> Tensor:
        return joined((torch.cat(block, dim=1) for block in in_blocks(*self._columns)), len(self._columns[0]))


def _scalar_network(inputs: Tensor, hidden_size: int, unit_free: bool) -> MLP:
    network = MLP(inputs.shape[1], [hidden_size] * 2, 1, unit_free=unit_free).to(inputs.device)
    network.standardize.fit(inputs)
    return network


def reward_phase(name: str, critics: Critics, preferences: Preferences, steps: int, learning_rate: float) -> Phase:
    def bradley_terry(score_a: Tensor, score_b: Tensor, label: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(score_a - score_b, label, reduction="none")

    def draw() -> Batch:
        rows, inside, verdicts = preferences.draw(_REWARD_PAIRS)
        return critics.inputs(rows), inside, verdicts

    def loss(inputs: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
        return preferences.loss(verdicts, (inside * critics.reward(inputs)[..., 0]).sum(-1), bradley_terry)

    return Phase(name, critics.reward, draw, loss, steps, learning_rate)


def iql_losses(
    q: Tensor, target_q: Tensor, v: Tensor, backup: Tensor, error: Tensor, expectile: float, temperature: float
) -> Tensor:
    """The sum of IQL's three losses, from Q (2, N), its target (N,), V, r + γ V', and the policy's error."""
    advantage = target_q - v
    value_loss = torch.where(advantage < 0, 1 - expectile, expectile) * advantage.square()
    weight = (advantage.detach() / temperature).exp().clamp(max=_LARGEST_WEIGHT)
    return value_loss.mean() + (q - backup).square().mean() + (weight * error).mean()


def scaled_rewards(rewards: Tensor, ends: Tensor, after: Tensor, discount: float) -> Tensor:
    """Standardised. Each of the rows ``ends`` also earns its entry of ``after``, at every step for ever."""
    ever = discount / (1 - discount)
    both = torch.cat([rewards, after.repeat(min(round(ever), _MOST_AFTER))])
    spread = both.std(correction=0).clamp(min=torch.finfo(rewards.dtype).tiny)
    scaled = _REWARD_SPREAD * (rewards - both.mean()) / spread
    scaled[ends] += ever * _REWARD_SPREAD * (after - both.mean()) / spread
    return scaled.float()


def iql_phase(
    name: str,
    actor: MLP,
    critics: Critics,
    experience: Experience,
    rewards: Tensor,
    settings: PIQLSettings,
    after: Tensor,
) -> Phase:
    """``after`` is the worth of each termination, in the order of the episodes."""
    steps = experience.steps
    rewards = experience.tamed(rewards, "rewards", REWARDS)
    if experience.unit_free:
        rewards = rewards.double()  # In float32, the mean of rewards with a large offset is too coarse.
    finals = torch.from_numpy(np.array([e.observations[-1] for e in steps.episodes], np.float32))
    if not finals.isfinite().all():
        raise PrefkitError("An episode's final observation holds NaN or infinity. Run pref-gen validate.")
    finals = finals.to(steps.device)
    stops = torch.tensor([rows.stop for rows in steps.rows.values()], device=steps.device)
    continues = steps.column("terminated", lambda e: np.append(np.ones(len(e) - 1), not e.terminated))
    ends = stops[[number for number, episode in enumerate(steps.episodes) if episode.terminated]] - 1
    rewards = scaled_rewards(rewards, ends, after.to(rewards), settings.discount)
    # A last step has no backup if the episode was cut off and its final observation is unknown.
    usable = steps.column("steps", lambda e: np.append(np.ones(len(e) - 1), _ends_usably(e))).nonzero()[:, 0]

    def draw() -> Batch:
        rows = usable[torch.randint(len(usable), (settings.batch_size,), device=usable.device)]
        discounts = settings.discount * continues[rows]
        episodes = torch.bucketize(rows, stops, right=True)
        is_last = rows + 1 == stops[episodes]
        following = torch.where(is_last[:, None], finals[episodes], experience.observations[rows + ~is_last])
        return *experience.at(rows), critics.inputs(rows), rewards[rows], discounts, following

    def loss(
        states: Tensor, samples: Tensor, inputs: Tensor, reward: Tensor, discounts: Tensor, next_states: Tensor
    ) -> Tensor:
        with torch.no_grad():
            target_q = torch.minimum(*[network(inputs)[:, 0] for network in critics.target_q])
            backup = reward + discounts * critics.v(next_states)[:, 0]
        q = torch.stack([network(inputs)[:, 0] for network in critics.q])
        return iql_losses(
            q,
            target_q,
            critics.v(states)[:, 0],
            backup,
            experience.family.error(actor(states), samples),
            settings.expectile,
            settings.temperature,
        )

    slow, fast = list(critics.target_q.parameters()), list(critics.q.parameters())

    @torch.no_grad()
    def follow() -> None:
        torch._foreach_lerp_(slow, fast, _TARGET_RATE)  # type: ignore[arg-type]

    trained = nn.ModuleList([actor, critics.q, critics.v])
    return Phase(name, trained, draw, loss, settings.steps, settings.learning_rate, after_step=follow)


class IQLLearner(Learner[PIQLSettings]):
    def __init__(
        self, experience: Experience, preferences: Preferences | None, rewards: Tensor | None, settings: PIQLSettings
    ) -> None:
        super().__init__(experience, preferences, rewards, settings)
        self.critics = Critics(experience, settings.hidden_size)
        episodes = experience.steps.episodes
        self._ended, self._after = [episode for episode in episodes if episode.terminated], torch.zeros(0)
        unsaid = self._ended and not settings.ending and any(episode.success is None for episode in self._ended)
        if unsaid and preferences and not comparisons(preferences.pairs, episodes, summed=preferences.summed):
            raise self._question()  # Now, and not once a reward has been fitted.

    def value_endings(self, worths: Mapping[str, float], plain: Tensor) -> None:
        """Settle what each termination earns, from ``worths`` in the units of the rewards before steering."""
        given = plain, plain if self.rewards is None else self.rewards
        own, steered = (self.experience.tamed(each, "rewards", REWARDS).cpu().numpy() for each in given)
        flags = {episode.success for episode in self._ended}
        after = {success: worth_of(worths, success, self.settings.ending, own, steered) for success in flags}
        if None in after.values():
            raise self._question()
        self._after = torch.tensor([after[episode.success] for episode in self._ended], dtype=torch.float64)

    def improve(self, task: str) -> Iterator[Phase]:
        settings, steps = self.settings, self.experience.steps
        if (rewards := self.rewards) is None:
            preferences = self.require_preferences()
            yield reward_phase(
                f"{task} reward", self.critics, preferences, settings.reward_steps, settings.learning_rate
            )
            rewards = self.critics.fitted_rewards()
            if self._ended:
                fitted = rewards.cpu().numpy()
                by_id = {name: fitted[rows.start : rows.stop] for name, rows in steps.rows.items()}
                worths = ending_worths(preferences.pairs, steps.episodes, by_id, summed=preferences.summed)
                self.value_endings(worths, rewards)
        name = f"{task} {settings.method}"
        yield iql_phase(name, self.actor, self.critics, self.experience, rewards, settings, self._after)

    def _question(self) -> PrefkitError:
        return PrefkitError(
            f"Episodes of {self._ended[0].task} terminate, and no label or success flag says whether that is good. "
            "Start a new run with --ending good if they reach a goal, or --ending bad if they fail."
        )


def _ends_usably(episode: Episode) -> bool:
    return bool(episode.terminated) or len(episode.observations) > len(episode)

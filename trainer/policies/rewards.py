"""What the policy methods that learn from a reward share: where it comes from, and what a termination earns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self, cast

from pydantic import Field, model_validator

from data_cards.base.errors import PrefkitError
from data_cards.base.settings import Settings
from trainer.core.settings import LENGTHS, Lengths, Needs
from trainer.policies.settings import TRUE_REWARD, PolicySettings
from trainer.rewards.settings import PREFER_WEIGHT

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.policies.learner import Learner
    from trainer.rewards.endings import Ending

PREFER = "A sentence that says how the task should be done. The reasons of the labels must speak of it."
_REWARD_SPREAD = 0.1
"""At a spread of 1, the noise of IQL's critics drives its weights, and the policy ends below its clone."""
_MOST_AFTER = 100
"""The most steps after a termination that count in the rewards' mean and spread."""


class PreferSettings(Settings):
    """A sentence that steers the policy."""

    prefer: str | None = Field(None, description=PREFER)
    prefer_weight: float = Field(
        PREFER_WEIGHT, gt=0, description="The spread of that sentence's reward, over that of the task's."
    )

    @model_validator(mode="after")
    def _weight_has_an_effect(self) -> Self:
        if self.prefer is None and self.changed(["prefer_weight"]):
            raise ValueError("--prefer-weight has no effect without --prefer. Leave it out.")
        return self

    def read_preference(self, learner: Learner, dataset: Dataset) -> None:
        """Read the sentence by the reasons of the learner's pairs, or refuse it."""
        if self.prefer is not None:
            from trainer.policies.preference import read_preference

            learner.preference = read_preference(learner, dataset, self.prefer)  # type: ignore[assignment]

    def steered(self, learner: Learner, rewards: Tensor) -> Tensor:
        """``rewards`` (N,), plus those of the sentence that was read for the learner's present pairs."""
        if self.prefer is None:
            return rewards
        from trainer.policies.preference import preference_rewards

        added = preference_rewards(learner, cast("list[list[int]]", learner.preference))
        return rewards + self.prefer_weight * rewards.std(correction=0) * added.to(rewards)


class RewardedSettings(PreferSettings, PolicySettings):
    """The reward is given, or else the method fits one to the labels, in ``reward_steps`` updates."""

    reward: str | None = Field(
        None, description="A reward model's run, or 'true' for the stored rewards. [default: fit one to --labels]"
    )
    lengths: Lengths = Field(None, description=LENGTHS)
    ending: Literal["good", "bad"] | None = Field(
        None, description="Whether a termination is good, as a goal is, or bad. [default: as labels or success say]"
    )

    @property
    def given_reward(self) -> str | None:
        return self.reward

    @property
    def needs(self) -> Needs:
        return replace(super().needs, reasons=self.prefer is not None and not self.reward)

    def selects(self, dataset: Dataset) -> bool:
        """Rollouts choose by success alone, and so would often undo a sentence."""
        return self.prefer is None and super().selects(dataset)

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.reward and self.changed(["reward_steps"]):
            raise ValueError("--reward-steps has no effect with --reward, since no reward is fitted. Leave it out.")
        if self.prefer is not None and self.reward == TRUE_REWARD:
            raise ValueError("--prefer learns from reasons, and --reward true reads none. Leave out --reward.")
        return self

    def given(self, learner: Learner, dataset: Dataset) -> tuple[Tensor, Tensor] | None:
        """The reward of each step, and what each termination earns. ``None`` where a reward is still to be fitted."""
        from trainer.rewards.endings import comparisons
        from trainer.rewards.model import RewardModel, load_reward

        task, steps = learner.task, learner.experience.steps
        if not self.reward:
            unsaid = not self.ending and any(each.terminated and each.success is None for each in steps.episodes)
            if unsaid and not comparisons(learner.pairs.pairs, steps.episodes, summed=learner.pairs.summed):
                raise _question(task)  # Now, and not once a reward has been fitted.
            self.read_preference(learner, dataset)
            return None
        if self.reward == TRUE_REWARD:
            rewards = steps.column("rewards")
            return rewards, _endings(learner, {"unflagged": 0}, self.ending, rewards, rewards)
        split = next(split for split in dataset.splits if task in dataset.tasks(split))

        def relabel(model: RewardModel) -> Tensor:
            by_id = model.step_rewards(dataset, task, split=split)
            return steps.column("rewards", lambda episode: by_id[episode.episode_id])

        model = load_reward(self.reward)
        steered = model if self.prefer is None else model.preferring(self.prefer, self.prefer_weight)
        plain = rewards = relabel(steered)
        if steered is not model and any(episode.terminated for episode in steps.episodes):
            plain = relabel(steered.unsteered())
        return rewards, _endings(learner, model.ending_worths(task), self.ending, plain, rewards)

    def fitted(self, learner: Learner, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """As :meth:`given`, from the ``rewards`` that were fitted in its place."""
        steered = self.steered(learner, rewards)
        return steered, fitted_endings(learner, rewards, self.ending, steered)


def fitted_endings(learner: Learner, rewards: Tensor, ending: Ending | None, steered: Tensor | None = None) -> Tensor:
    """What each termination earns, beside ``rewards`` (N,) that were fitted to the learner's pairs, or ``steered``."""
    from trainer.rewards.endings import ending_worths

    steps, pairs, worths = learner.experience.steps, learner.pairs, {}
    if any(episode.terminated for episode in steps.episodes):
        by_id = {name: rewards[rows.start : rows.stop].cpu().numpy() for name, rows in steps.rows.items()}
        worths = ending_worths(pairs.pairs, steps.episodes, by_id, summed=pairs.summed)
    return _endings(learner, worths, ending, rewards, rewards if steered is None else steered)


def _endings(
    learner: Learner, worths: Mapping[str, float], ending: Ending | None, plain: Tensor, steered: Tensor
) -> Tensor:
    """What each termination earns, in the order of the episodes, from ``worths`` in the units of ``plain``."""
    from trainer.core.networks import REWARDS
    from trainer.rewards.endings import worth_of

    experience = learner.experience
    if not (flags := [episode.success for episode in experience.steps.episodes if episode.terminated]):
        return steered[:0]
    before, after = (experience.tamed(each, "rewards", REWARDS).cpu().numpy() for each in (plain, steered))
    found = {success: worth_of(worths, success, ending, before, after) for success in set(flags)}
    if None in found.values():
        raise _question(learner.task)
    return steered[:0].double().new_tensor([found[success] for success in flags])


def critic_rewards(learner: Learner, rewards: Tensor, after: Tensor, discount: float) -> Tensor:
    """:func:`scaled_rewards` of the learner's steps, without stray values."""
    from trainer.core.networks import REWARDS

    experience = learner.experience
    rewards = experience.tamed(rewards, "rewards", REWARDS)
    if experience.unit_free:
        rewards = rewards.double()  # In float32, the mean of rewards with a large offset is too coarse.
    return scaled_rewards(rewards, experience.terminal_rows(), after.to(rewards), discount)


def scaled_rewards(rewards: Tensor, ends: Tensor, after: Tensor, discount: float) -> Tensor:
    """Standardised. Each of the rows ``ends`` also earns its entry of ``after``, at every step for ever."""
    import torch

    ever = discount / (1 - discount)
    both = torch.cat([rewards, after.repeat(min(round(ever), _MOST_AFTER))])
    spread = both.std(correction=0).clamp(min=torch.finfo(rewards.dtype).tiny)
    scaled = _REWARD_SPREAD * (rewards - both.mean()) / spread
    scaled[ends] += ever * _REWARD_SPREAD * (after - both.mean()) / spread
    return scaled.float()


def _question(task: str) -> PrefkitError:
    return PrefkitError(
        f"Episodes of {task} terminate, and no label or success flag says whether that is good. "
        "Start a new run with --ending good if they reach a goal, or --ending bad if they fail."
    )

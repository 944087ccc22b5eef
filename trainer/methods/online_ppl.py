"""PPL as a learner in the online loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from data_cards.base import limits
from data_cards.format.facts import Facts, discrete_space
from trainer.core.settings import BatchSize
from trainer.methods.ppl import LOOKAHEAD, PPLSettings, says_online
from trainer.online.settings import BaselineSettings, Lesson

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.policies.learner import Learner


class OnlinePPLSettings(BaselineSettings):
    """Learn one task online by PPL, asking a judge about the policy's own rollouts."""

    method = "ppl"
    paper = PPLSettings.paper
    partners = "alike"

    learning_rate: float = Field(3e-4, gt=0, description="Adam's first learning rate in each round.")
    batch_size: BatchSize = Field(32, description="Pairs in an update.")
    objective: Literal["published"] = Field("published", description="Only the paper's objective runs online.")
    alpha: float = Field(0.1, gt=0, description="The temperature α, on the scale of a squared action error.")
    lambda_loser: float = Field(0.8, ge=0, le=1, description="λ, the weight of the loser's score.")
    likelihood: Literal["gaussian", "squared"] = Field(
        "gaussian", description="log π and log b as true log-densities, or as minus the squared error."
    )
    policy_labels: Literal["true", "deterministic"] = Field("true", description="The policy's own log-probs, or none.")
    lookahead: int = LOOKAHEAD
    score: str | None = Field(None, description="Your own score of each step, as module:callable.")
    online: bool = Field(description="Chooses this method, and not offline PPL.")
    window: int = Field(3, ge=1, le=limits.EPISODES, description="The latest rounds whose answers are trained on.")
    noise: float = Field(0.5, gt=0, description="The standard deviation of the policy's actions, which range over ±1.")

    def __new__(cls, **values: Any) -> Any:
        return PPLSettings(**values) if "online" in values and not says_online(values) else super().__new__(cls)

    @property
    def plugin(self) -> str | None:
        return self.score

    def exploration(self, learner: Learner) -> Tensor:
        return learner.experience.unit.new_full(learner.experience.unit.shape, self.noise)

    def learn(self, learner: Learner, lesson: Lesson) -> None:
        from trainer.core.steps import PairSampler
        from trainer.policies.experience import Experience

        if not (answers := [pair for group in lesson.answers[-self.window :] for pair in group]):
            return
        whole, shown = learner.experience, {name for pair in answers for name in (pair.episode_a, pair.episode_b)}
        episodes = [episode for episode in whole.steps.episodes if episode.episode_id in shown]
        facts = Facts(action_space=discrete_space(sizes)) if (sizes := learner.spec.action_sizes) else None
        experience = Experience(episodes, whole.device, facts, unit_free=whole.unit_free, trained=whole)
        pairs = PairSampler(answers, experience.steps, summed=learner.pairs.summed)
        own = {"policy_labels", "learning_rate", "batch_size", "objective", "alpha", "lambda_loser", "likelihood"}
        update = PPLSettings(**self.model_dump(include=own | {"lookahead", "score"}), steps=self.round_steps)
        log_behavior = update.stored_log_probs(experience) if experience.has("log_probs") else None
        score = update.step_score()
        phase = update.published_phase("ppl", learner.actor, [self.noise], experience, pairs, score, log_behavior)
        lesson.fit(phase, repeat=lesson.number - 1)

    def step_scores(self, learner: Learner) -> Tensor:
        """log π, which is the method's implicit reward."""
        return learner.experience.log_probs_of(learner.actor, self.exploration(learner))

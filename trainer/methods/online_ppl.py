"""PPL as a learner in the online loop."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from data_cards.base import limits
from trainer.core.settings import BatchSize
from trainer.methods.ppl import LOOKAHEAD, PPLSettings, says_online
from trainer.online.settings import OnlineSettings

if TYPE_CHECKING:
    from data_cards.format.records import Episode, Pair
    from trainer.online.rounds import Rounds


class OnlinePPLSettings(OnlineSettings):
    """Learn one task from scratch by PPL, asking a teacher about the policy's own rollouts."""

    method = "ppl"
    paper = PPLSettings.paper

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
    noise: float = Field(0.5, gt=0, description="The standard deviation of the policy's actions.")

    def __new__(cls, **values: Any) -> Any:
        return PPLSettings(**values) if "online" in values and not says_online(values) else super().__new__(cls)

    @property
    def plugin(self) -> str | None:
        return self.score

    def learn(self, rounds: Rounds) -> None:
        from trainer.core.pairs import PairSampler
        from trainer.policies.experience import Experience

        shared = self.model_dump(include=set(PPLSettings.model_fields) - {"online"})
        update, actor = PPLSettings(**shared, steps=self.round_steps), rounds.actor.to(rounds.device)
        score, recent = update.step_score(), deque[tuple[list["Episode"], list["Pair"]]](maxlen=self.window)
        for parameter in actor.get_submodule("output").parameters():
            parameter.data.zero_()  # The first round is then pure noise.
        rounds.stds = [self.noise] * len(actor.spec.action_fields)
        for _ in rounds.each(actor):
            latest = rounds.roll_out(self.noise)
            recent.append((latest, rounds.ask(latest, alike=True)))
            experience = Experience([episode for episodes, _ in recent for episode in episodes], rounds.device)
            pairs = PairSampler([pair for _, answers in recent for pair in answers], experience.steps)
            log_behavior = update.stored_log_probs(experience)
            rounds.fit(update.published_phase("ppl", actor, [self.noise], experience, pairs, score, log_behavior))

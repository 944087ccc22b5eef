"""The centred objective: prefkit's own form of CPL and PPL, which does not drift away from the data.

The published score, Σ log π, holds the term −|μ − μ₀|² for the move from a starting policy μ₀. It lowers a loser's
score by *any* move in the loser's states, so the policy is paid to leave the data. Here the score keeps only the part
that is linear in the move, (a − μ₀)·(μ − μ₀), which needs no λ, and the move is paid for in winners and losers alike.

That move is small, so it matters where it starts. μ₀ is the *anchor*: a clone in which episodes count by how often
they won.
"""

from functools import partial

import torch
from torch import Tensor

from trainer.core.devices import Batch
from trainer.core.loop import Phase
from trainer.core.networks import MLP
from trainer.policies import scores
from trainer.policies.cloning import weighted_cloning_phase
from trainer.policies.experience import Experience, Preferences
from trainer.policies.settings import CPLSettings, PPLSettings

_WIN_RATE_POWER = 4
"""An episode that wins 80% of the time counts 16 times as much as one that wins 40%."""
_AMPLE_EPISODES = 400
"""With fewer, the move can fit single episodes' noise, so its price rises as that of a fixed prior would."""


def episode_weights(experience: Experience, preferences: Preferences) -> Tensor:
    """(N,) a power of the win rate of each step's episode. One more comparison, a tie, is counted for every episode."""
    lengths = torch.tensor([len(episode) for episode in experience.steps.episodes])
    episodes = experience.steps.episode_numbers(preferences.starts.flatten()).cpu()
    wins = episodes.bincount(preferences.win_rates().flatten(), len(lengths))
    rates = (wins + 0.5) / (episodes.bincount(minlength=len(lengths)) + 1)
    return (rates**_WIN_RATE_POWER).repeat_interleave(lengths).to(experience.steps.device)


def anchor_phase(name: str, actor: MLP, experience: Experience, preferences: Preferences, steps: int) -> Phase:
    return weighted_cloning_phase(name, actor, experience, steps, episode_weights(experience, preferences))


def relevance(means: Tensor, stds: Tensor, experience: Experience, log_behavior: Tensor) -> Tensor:
    """(N,) ρ. An action that the anchor would hardly take says little about a small move from its ``means``."""
    return (experience.family.log_density(experience.samples, means, stds) - log_behavior).clamp(max=0).exp()


def centred_phase(
    name: str,
    actor: MLP,
    means: Tensor,
    weights: Tensor,
    experience: Experience,
    preferences: Preferences,
    settings: CPLSettings,
) -> Phase:
    """Move ``actor`` from the anchor's ``means`` (N, A) toward winners' actions and away from losers'.

    ``weights`` (N,) is each step's :func:`relevance`.
    """
    residuals = weights[:, None] * (experience.samples - experience.family.mean(means))
    unit = experience.family.move_unit
    score: scores.PolicyScore = scores.cpl_score
    scale = 2 * settings.alpha
    if isinstance(settings, PPLSettings):
        score, scale = partial(scores.ppl_score, lookahead=settings.lookahead), settings.alpha
    pair_loss = partial(scores.preference_loss, lambda_loser=1)
    price = settings.move_penalty * max(1, _AMPLE_EPISODES / len(experience.steps.episodes))

    def draw() -> Batch:
        rows, inside, verdicts = preferences.draw(settings.batch_size)
        return experience.observations[rows], means[rows], residuals[rows], inside, verdicts

    def loss(observations: Tensor, means: Tensor, residuals: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
        move = (actor(observations) - means) * unit
        totals, cost = scores.centred_terms(move, residuals, inside, alpha=scale, move_penalty=price, score=score)
        return preferences.loss(verdicts, totals, pair_loss) + cost

    return Phase(name, actor, draw, loss, settings.steps, settings.learning_rate)

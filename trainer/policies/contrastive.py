"""CPL and PPL: policies trained on preferences directly, with no reward model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from data_cards.base.errors import PrefkitError
from trainer.core.devices import Batch
from trainer.core.loop import Phase
from trainer.core.networks import MLP, predict
from trainer.policies import scores
from trainer.policies.actions import residual_stds
from trainer.policies.centred import anchor_phase, centred_phase, relevance
from trainer.policies.cloning import cloning_phase, new_actor
from trainer.policies.custom import load_score
from trainer.policies.experience import Experience, Preferences, shuffle_episodes
from trainer.policies.learner import Learner, rounded
from trainer.policies.settings import CPLSettings, PPLSettings


class PolicyLabels(nn.Module):
    """log b for every step, in the form in which the learner's log π is taken, or their difference is no KL."""

    def __init__(self, experience: Experience, settings: CPLSettings) -> None:
        super().__init__()
        self._experience, self._settings = experience, settings
        self._source = settings.policy_labels if isinstance(settings, PPLSettings) else "deterministic"
        self._rows: dict[str, list[int]] = {}
        if self._source == "estimated":
            for episode in experience.steps.episodes:
                self._rows.setdefault(episode.policy, []).extend(experience.steps.rows[episode.episode_id])
        self.clones = nn.ModuleList(new_actor(experience, settings.hidden_size) for _ in self._rows)
        self._stored = self._read() if self._source in ("true", "shuffled") else None
        if self._stored is not None and self._source == "shuffled":
            self._stored = shuffle_episodes(self._stored, experience.steps, settings.seed)

    @property
    def are_known(self) -> bool:
        return self._source != "deterministic"

    def phases(self) -> Iterator[Phase]:
        """The cloning of each behaviour policy, where log-probs are to be estimated."""
        for (policy, rows), clone in zip(self._rows.items(), self.clones, strict=True):
            name = f"{self._experience.steps.episodes[0].task} estimating {policy}"
            own = torch.tensor(rows, device=self._experience.steps.device)
            yield cloning_phase(name, clone, self._experience, self._settings.cloning_steps, own)  # type: ignore[arg-type]

    @torch.no_grad()
    def log_behavior(self) -> Tensor:
        """(N,). Deterministic pseudo-labels are zeros: each action had probability 1."""
        if self._stored is not None:
            return self._stored
        result = self._experience.samples.new_zeros(len(self._experience.samples))
        for rows, clone in zip(self._rows.values(), self.clones, strict=True):
            actions = self._experience.samples[rows]
            means = predict(clone, self._experience.observations[rows])  # type: ignore[arg-type]
            result[rows] = log_likelihood(self._settings, self._experience)(
                actions, means, residual_stds(actions, means)
            )
        return result

    def _read(self) -> Tensor:
        experience, steps = self._experience, self._experience.steps
        needed = ["log_probs"] if self._settings.likelihood == "gaussian" else ["log_probs", "policy_means"]
        for name in needed:
            if not experience.has(name):
                raise PrefkitError(
                    f"--policy-labels {self._source} needs {name}, and episodes of {steps.episodes[0].task} have none. "
                    "Use --policy-labels estimated or deterministic."
                )
        try:
            log_probs = experience.log_probs()
        except PrefkitError as error:
            raise PrefkitError(f"{error} --policy-labels estimated or deterministic need no log-probs.") from None
        if self._settings.likelihood == "gaussian":
            return log_probs
        return scores.negative_squared_error(experience.samples, experience.learned(steps.column("policy_means")))


def log_likelihood(settings: CPLSettings, experience: Experience) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The log-likelihood of actions, given means and standard deviations."""
    if settings.likelihood == "squared":
        return lambda actions, means, stds: scores.negative_squared_error(actions, means)
    return experience.family.log_density


def contrastive_phase(
    name: str,
    actor: MLP,
    std: float | Sequence[float],
    experience: Experience,
    preferences: Preferences,
    log_behavior: Tensor,
    settings: CPLSettings,
) -> Phase:
    """Train the mean of a Gaussian policy whose standard deviation is fixed at ``std``, or at one for each column."""
    score: scores.PolicyScore = scores.cpl_score
    if isinstance(settings, PPLSettings):
        score = (
            load_score(settings.score) if settings.score else partial(scores.ppl_score, lookahead=settings.lookahead)
        )
    # A log-density is 1 / 2σ² times as steep as a squared error. This makes one α mean the same in both forms.
    alpha = settings.alpha * (2 * float(np.square(std).mean()) if settings.likelihood == "gaussian" else 1)
    likelihood, stds = log_likelihood(settings, experience), actor.standardize.mean.new_tensor(std)
    if settings.lambda_loser is None:
        raise TypeError("lambda_loser has not been chosen")
    pair_loss = partial(scores.preference_loss, lambda_loser=settings.lambda_loser)

    def draw() -> Batch:
        rows, inside, verdicts = preferences.draw(settings.batch_size)
        return *experience.at(rows), log_behavior[rows], inside, verdicts

    def loss(observations: Tensor, samples: Tensor, log_b: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
        log_policy = likelihood(samples, actor(observations), stds)
        return preferences.loss(verdicts, alpha * (inside * score(log_policy, log_b)).sum(-1), pair_loss)

    return Phase(name, actor, draw, loss, settings.steps, settings.learning_rate, calls_plugin=bool(settings.plugin))


class ContrastiveLearner(Learner[CPLSettings]):
    def __init__(
        self, experience: Experience, preferences: Preferences | None, rewards: Tensor | None, settings: CPLSettings
    ) -> None:
        super().__init__(experience, preferences, rewards, settings)
        self.policy_labels = PolicyLabels(experience, settings)
        if settings.is_centred:
            self.anchor = new_actor(experience, settings.hidden_size)
            self.register_buffer("anchored", torch.tensor(False))
        if settings.plugin:
            load_score(settings.plugin)  # Refused now, and not after cloning.

    @property
    def may_fall_back(self) -> bool:
        return self.settings.is_centred and self.settings.fall_back

    def improve(self, task: str) -> Iterator[Phase]:
        yield from self.policy_labels.phases()
        yield from self._centred(task) if self.settings.is_centred else self._published(task)

    def _centred(self, task: str) -> Iterator[Phase]:
        experience, preferences, settings = self.experience, self.require_preferences(), self.settings
        yield anchor_phase(f"{task} anchor", self.actor, experience, preferences, settings.cloning_steps)
        if not (anchored := self.get_buffer("anchored")):  # A resumed actor has moved on since.
            self.anchor.load_state_dict(self.actor.state_dict())
            anchored.fill_(True)
        if self.policy_labels.are_known:
            log_behavior = self.policy_labels.log_behavior()
        else:
            means = predict(self.clone, experience.observations)
            spread = residual_stds(experience.samples, means)
            log_behavior = experience.family.log_density(experience.samples, means, spread)
        anchors = predict(self.anchor, experience.observations)
        weights = relevance(anchors, self.stds(), experience, log_behavior)
        self.relevance = float(weights.mean())
        name = f"{task} {settings.method}"
        yield centred_phase(name, self.actor, anchors, weights, experience, preferences, settings)

    def _published(self, task: str) -> Iterator[Phase]:
        experience, log_behavior, stds = self.experience, self.policy_labels.log_behavior(), self.stds()
        if not (experience.has("policy_stds") or experience.has("log_probs")):
            stds = stds.square().mean().sqrt()[None]  # A column that is easy to clone would outweigh the others.
        name, preferences = f"{task} {self.settings.method}", self.require_preferences()
        yield contrastive_phase(name, self.actor, rounded(stds), experience, preferences, log_behavior, self.settings)

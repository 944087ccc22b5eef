"""Policy-labeled preference learning (Cho et al., 2025): CPL with a score that also reads the behaviour policy b.

log b is always in the form in which log π is taken, or their difference would be no KL divergence.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from data_cards.format.facts import Facts, discrete_space
from trainer.core.settings import BatchSize, Needs
from trainer.methods.cpl import CPLSettings
from trainer.online.settings import BaselineSettings, Lesson

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.experience import Experience
    from trainer.policies.learner import Learner
    from trainer.policies.scores import PolicyScore

LOOKAHEAD = Field(12, ge=1, le=limits.BATCH_SIZE, description="L, the steps over which the divergence is averaged.")


def says_online(values: Mapping[str, Any]) -> bool:
    return str(values.get("online")).lower() in ("true", "yes", "on", "1")


class PPLSettings(CPLSettings):
    """Policy-labeled preference learning: score a segment by its regret, given the policy that made it."""

    method = "ppl"
    paper = "Cho et al., *Policy-labeled Preference Learning: Is Preference Enough for RLHF?*, ICML 2025."
    centred_scale = 1

    policy_labels: Literal["true", "deterministic", "estimated", "shuffled"] | None = Field(
        None,
        description="The stored log-probs, none, those of a clone of each behaviour policy, or as a control those of "
        "another episode. [default: true, or deterministic for data without log-probs]",
    )
    lookahead: int = LOOKAHEAD
    score: str | None = Field(None, description="Published: your own score of each step, as module:callable.")
    online: bool = Field(
        False, description="Learn one task from scratch instead, with the flags that ppl --online --help lists."
    )

    def __new__(cls, **values: Any) -> Any:
        """With ``online``, these are another method's settings."""
        if says_online(values):
            return OnlinePPLSettings(**values)
        if only_online := [name for name in values if name in OnlinePPLSettings.model_fields.keys() - cls.model_fields]:
            raise PrefkitError(f"{flag(only_online[0])} has no effect without --online.")
        return super().__new__(cls)

    @classmethod
    def from_file(cls, source: str | os.PathLike[str], /, **overrides: Any) -> Any:
        """The settings in a YAML file or a run's folder, offline or online, changed by ``overrides``."""
        try:
            return super().from_file(source, **overrides)
        except PrefkitError:
            with suppress(PrefkitError):
                return OnlinePPLSettings.from_file(source, **overrides)
            raise

    @property
    def needs(self) -> Needs:
        """PPL takes a named dataset that has no log-probs, but does not choose one."""
        stored = self.policy_labels in ("true", "shuffled") or not (self.policy_labels or self.data)
        return replace(super().needs, log_probs=stored)

    @property
    def plugin(self) -> str | None:
        return self.score

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.online:
            raise ValueError("--online is either true or false.")
        if self.score and self.changed(["lookahead"]):
            raise ValueError("--lookahead is part of PPL's score, which --score replaces. Leave it out.")
        return self

    def suited_to(self, dataset: Dataset) -> Self:
        from trainer.runs.sources import has_column

        source = self.policy_labels or ("true" if has_column(dataset, "log_probs", self.tasks) else "deterministic")
        if source == "deterministic" and not self.policy_labels:
            notice(
                f"{dataset.root} has no log-probs, so PPL uses deterministic pseudo-labels. "
                "--policy-labels estimated would clone each behaviour policy instead."
            )
        return super().suited_to(dataset).model_copy(update={"policy_labels": source})

    def step_score(self) -> PolicyScore:
        from trainer.policies.scores import load_score, ppl_score

        return load_score(self.score) if self.score else partial(ppl_score, lookahead=self.lookahead)

    def phases(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        if self.policy_labels == "estimated":
            return self._estimating(learner, dataset)
        stored = self.stored_log_probs(learner.experience)
        chunked = None if stored is None else learner.experience.over_chunks(stored, learner.actor)
        return self._objective(learner, dataset, lambda: chunked)

    def stored_log_probs(self, experience: Experience) -> Tensor | None:
        """(N,) log b, unless it is deterministic. When shuffled, each episode has that of a random one."""
        import numpy as np

        from data_cards.base.seeds import random_stream

        if self.policy_labels == "deterministic":
            return None
        try:
            log_probs = experience.log_probs()
            if self.likelihood == "squared":
                means = experience.learned(experience.steps.column("policy_means"))
                log_probs = -(experience.samples - means).square().sum(-1)
        except PrefkitError as error:
            raise PrefkitError(f"{error} --policy-labels estimated or deterministic need none of these.") from None
        if self.policy_labels != "shuffled":
            return log_probs
        rows = list(experience.steps.rows.values())
        sources = random_stream(self.seed, "shuffle episodes").permutation(len(rows))
        taken = [np.resize(rows[source], len(own)) for own, source in zip(rows, sources, strict=True)]
        return log_probs[experience.rows.new_tensor(np.concatenate(taken))]

    def _estimating(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        """Clone each behaviour policy first, and take log b from those clones."""
        from torch import nn

        if not self.cloning_steps:
            raise PrefkitError("--policy-labels estimated needs cloning. Choose other labels, or add --cloning-steps.")
        experience, steps = learner.experience, dict[str, list[int]]()
        for episode in experience.steps.episodes:
            steps.setdefault(episode.policy, []).extend(experience.steps.rows[episode.episode_id])
        clones = {policy: (learner.new_actor(), experience.rows.new_tensor(rows)) for policy, rows in steps.items()}
        learner.policy_labels = nn.ModuleDict({"clones": nn.ModuleList(clone for clone, _ in clones.values())})

        def log_behavior() -> Tensor:
            found = experience.samples.new_zeros(len(experience.rows))
            for clone, rows in clones.values():
                likelihood = partial(self._log_likelihood, clone, experience.stds_around(clone, rows))
                found[rows] = experience.each_step(clone, likelihood, rows)
            return found

        cloning = [learner.cloning(f"estimating {policy}", *own, self.cloning_steps) for policy, own in clones.items()]
        return itertools.chain(cloning, self._objective(learner, dataset, log_behavior))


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

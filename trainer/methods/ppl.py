"""Policy-labeled preference learning (Cho et al., 2025): CPL with a score that also reads the behaviour policy b.

log b is always in the form in which log π is taken, or their difference would be no KL divergence.
"""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from data_cards.format.facts import Facts, discrete_space
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import LENGTHS, BatchSize, Lengths, Needs, Updates
from trainer.online.settings import BaselineSettings, Lesson
from trainer.policies.settings import PolicySettings

if TYPE_CHECKING:
    from torch import Tensor

    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.core.steps import PairSampler
    from trainer.policies.actors import Actor, Inputs
    from trainer.policies.experience import Experience
    from trainer.policies.learner import Learner
    from trainer.policies.scores import PolicyScore

    LogBehavior = Callable[[], Tensor | None]
    """Gives log b (N,), as a mean over each chunk, once it is needed; or ``None`` where that is unknown."""

CENTRED_DEFAULTS = {"alpha": 0.03, "steps": 600, "learning_rate": 1e-3}
"""What the centred objective takes in place of the published one's defaults."""
_ONLY = {"centred": ("move_penalty",), "published": ("lambda_loser", "likelihood", "score")}
"""The settings that belong to one objective."""
_LAMBDA = 0.5
"""That of CPL's code."""
_LAMBDAS = (0.1, 0.3, 0.5, 0.7, 0.85)
"""Those among which rollouts choose."""
_REACH, _AMPLE_PAIRS = 0.25, 1000
_ANCHOR_RATE = 2e-3
_WIN_RATE_POWER = 4
"""An episode that wins 80% of the time counts 16 times as much as one that wins 40%."""
_AMPLE_EPISODES = 400
"""With fewer, the move can fit single episodes' noise, so its price rises as that of a fixed prior would."""


class CPLSettings(PolicySettings):
    """Contrastive preference learning: score a segment by the policy's log-likelihood."""

    method = "cpl"
    paper = "Hejna et al., CPL, ICLR 2024."
    implied = PolicySettings.implied | {"fall_back": False}
    centred_scale: ClassVar[int] = 2
    """What α is multiplied by, so that one suits both methods: PPL's weights 1 + w come to almost 2."""

    steps: Updates = Field(
        1000, description=f"Updates after cloning. [default: 1000, or {CENTRED_DEFAULTS['steps']} if centred]"
    )
    learning_rate: float = Field(
        5e-3,
        gt=0,
        description="The initial learning rate after cloning. "
        f"[default: 0.005, less with few pairs, or {CENTRED_DEFAULTS['learning_rate']} if centred]",
    )
    batch_size: BatchSize = Field(16, description="Pairs in an update.")
    objective: Literal["published", "centred"] = Field(
        "published", description="The paper's loss, or prefkit's own, which stays nearer the data."
    )
    alpha: float = Field(
        0.1,
        gt=0,
        description="The temperature α, on the scale of a squared action error. "
        f"[default: 0.1, or {CENTRED_DEFAULTS['alpha']} if centred]",
    )
    lambda_loser: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Published: λ, the weight of the loser's score. [default: chosen by --select]",
    )
    likelihood: Literal["gaussian", "squared"] = Field(
        "gaussian", description="Published: log π and log b as true log-densities, or as minus the squared error."
    )
    lengths: Lengths = Field(None, description=LENGTHS)
    move_penalty: float = Field(
        0.3, gt=0, description="Centred: β, the price of the squared move from the anchor. It rises with few episodes."
    )
    fall_back: bool = Field(True, description="Keep the clone where the labels are all ties, or at chance.")

    @property
    def is_centred(self) -> bool:
        return self.objective == "centred"

    @property
    def title(self) -> str:
        if self.is_centred:
            return f"{self.method} with prefkit's centred objective, which is not the published loss"
        loser = "" if self.lambda_loser is None else f" at λ {self.lambda_loser}"
        score = f" and the score {self.plugin}" if self.plugin else ""
        return f"{self.method} with the published loss{loser}{score}"

    def falls_back(self, at_chance: bool | None) -> bool:
        return self.fall_back and bool(at_chance)

    @property
    def unused_fields(self) -> set[str]:
        return set() if self.is_centred else set(_ONLY["centred"])

    def resolved(self) -> Self:
        """With the objective's defaults."""
        defaults = {name: CENTRED_DEFAULTS[name] for name in set(CENTRED_DEFAULTS) - self.model_fields_set}
        return self.model_copy(update=defaults) if self.is_centred else self

    def _other_defaults(self) -> Collection[str]:
        return CENTRED_DEFAULTS if self.is_centred else ("learning_rate",)

    @model_validator(mode="after")
    def _flags_suit_the_objective(self) -> Self:
        other = "published" if self.is_centred else "centred"
        if given := self.changed(_ONLY[other]):
            raise ValueError(
                f"{flag(given[0])} belongs to the {other} objective. Leave it out, or give --objective {other}."
            )
        if self.network and (self.is_centred or self.likelihood == "squared"):
            raise ValueError("--network is tuned by its own log_prob. Leave out --objective and --likelihood.")
        return self

    def suited_to(self, dataset: Dataset) -> Self:
        if self.likelihood == "squared" and dataset.manifest.facts.action_sizes:
            raise PrefkitError(f"{dataset.root} has discrete actions, which have no squared error. Drop --likelihood.")
        own, chosen = super().suited_to(dataset), {}
        if not self.is_centred and self.lambda_loser is None and not self.selects(dataset):
            chosen["lambda_loser"] = _LAMBDAS[0]  # Any higher can end far below the clone.
        if not self.is_centred and "learning_rate" not in own.model_fields_set and (share := self._ample(dataset)) < 1:
            # At the full rate, the policy fits a few pairs' noise, and ends far below its clone.
            chosen["learning_rate"] = float(f"{self.learning_rate * share**2:.2g}")
        return own.model_copy(update=chosen)

    def _ample(self, dataset: Dataset) -> float:
        """The fewest pairs that a task has, as a share of enough for the published loss."""
        counts = Counter(pair.task for pair in dataset.pairs("train", self.labels or DEFAULT_LABELS, tasks=self.tasks))
        return min(counts.values(), default=1) / _AMPLE_PAIRS

    def _lambdas(self, dataset: Dataset) -> list[float]:
        """Those that are worth trying by rollouts, from the lowest up to a little above the dataset's suggestion.

        A high λ pushes the policy past the winners. That pays only where even they are biased, and with few labels it
        pushes at random.
        """
        from trainer.runs.sources import suggested

        hint, cautious = suggested(dataset, CPLSettings, "lambda_loser", _LAMBDA), _LAMBDAS[0]
        if hint > _LAMBDA and self._ample(dataset) >= 1:
            cautious = _LAMBDA
        return [cautious, *(value for value in _LAMBDAS if cautious < value < hint + _REACH)]

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 3, 2 * longest * self.batch_size, 2 * self.batch_size**2 if self.comparisons == "dense" else 0

    def step_score(self) -> PolicyScore:
        from trainer.policies.scores import cpl_score

        return cpl_score

    def phases(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        return self._objective(learner, dataset, lambda: None)

    def _objective(self, learner: Learner, dataset: Dataset, log_behavior: LogBehavior) -> Iterator[Phase]:
        if not learner.actor.has_log_prob:
            raise PrefkitError(
                f"The network {self.network} lacks log_prob(inputs, actions), which {self.method} needs. "
                "Give it that method, or tune it by its loss with pref-train improve."
            )
        if not self.is_centred:
            return self._published(learner, self._branches(learner, dataset), self.step_score(), log_behavior)
        learner.anchor = anchor = learner.new_actor()
        return self._centred(learner, anchor, learner.copier("anchored", learner.actor, anchor), log_behavior)

    def _branches(self, learner: Learner, dataset: Dataset) -> dict[float, Actor]:
        """The actor that each λ trains. The learner's own has the given λ, or else the cautious one."""
        if self.lambda_loser is not None:
            return {self.lambda_loser: learner.actor}
        cautious, *others = self._lambdas(dataset)
        learner.candidates = {f"λ {cautious}": learner.actor}
        return {cautious: learner.actor} | {value: learner.branch(f"λ {value}") for value in others if learner.selects}

    def _published(
        self, learner: Learner, actors: Mapping[float, Actor], score: PolicyScore, log_behavior: LogBehavior
    ) -> Iterator[Phase]:
        from trainer.policies.learner import rounded

        experience, stds, log_b = learner.experience, learner.stds(), log_behavior()
        if not (experience.has("policy_stds") or experience.has("log_probs")):
            stds = stds.square().mean().sqrt()[None]  # A column that is easy to clone would outweigh the others.
        for value, actor in actors.items():
            name = f"{learner.task} {self.method}" + ("" if actor is learner.actor else f" λ {value}")
            own = self.model_copy(update={"lambda_loser": value})
            yield own.published_phase(name, actor, rounded(stds), experience, learner.pairs, score, log_b)

    def published_phase(
        self,
        name: str,
        actor: Actor,
        stds: Sequence[float],
        experience: Experience,
        pairs: PairSampler,
        score: PolicyScore,
        log_behavior: Tensor | None,
    ) -> Phase:
        """Train the mean of a policy whose standard deviations are fixed. An unknown log b is 0: a certain action."""
        from trainer.policies.scores import preference_loss

        # A log-density is 1 / 2σ² times as steep as a squared error. This makes one α mean the same in both forms.
        alpha = self.alpha * (2 * fmean(std**2 for std in stds) if self.likelihood == "gaussian" else 1)
        spread = next(actor.parameters()).new_tensor(stds)
        known = experience.samples.new_zeros(len(experience.rows)) if log_behavior is None else log_behavior
        pair_loss = partial(preference_loss, lambda_loser=_LAMBDA if self.lambda_loser is None else self.lambda_loser)

        def draw() -> tuple[Tensor, ...]:
            rows, inside, verdicts = pairs.draw(self.batch_size)
            return rows, known[rows], inside, verdicts

        def loss(inputs: Inputs, samples: Tensor, log_b: Tensor, inside: Tensor, verdicts: Tensor) -> Tensor:
            log_pi = self._log_likelihood(actor, spread, inputs, samples).view_as(log_b)
            return pairs.loss(verdicts, alpha * (inside * score(log_pi, log_b)).sum(-1), pair_loss)

        phase = experience.phase(name, actor, draw, loss, self.steps, self.learning_rate)
        return replace(phase, calls_plugin=phase.calls_plugin or bool(self.plugin))

    def _log_likelihood(self, actor: Actor, stds: Tensor, inputs: Inputs, samples: Tensor) -> Tensor:
        """CPL's code takes minus the squared error for a log-density."""
        if self.likelihood == "squared":
            return -actor.loss(inputs, samples)
        return actor.log_prob(inputs, samples, stds.to(samples))

    def _centred(
        self, learner: Learner, anchor: Actor, set_anchor: Callable[[], None], log_behavior: LogBehavior
    ) -> Iterator[Phase]:
        from trainer.policies.learner import NOMINAL_STD
        from trainer.policies.scores import centred_terms, preference_loss

        experience, pairs, actor = learner.experience, learner.pairs, learner.actor
        yield _anchor_phase(learner, self.cloning_steps)
        set_anchor()
        if (log_b := log_behavior()) is None:
            log_b = experience.log_probs_of(learner.clone, experience.stds_around(learner.clone))
        # ρ. An action that the anchor would hardly take says little about a small move from it.
        relevance = (experience.log_probs_of(anchor, learner.stds()) - log_b).clamp(max=0).exp()
        learner.relevance = float(relevance.mean())
        anchors = experience.each_step(anchor, lambda inputs, _: anchor.act(inputs))
        unit, share = NOMINAL_STD if learner.spec.action_sizes else 1.0, actor.chunk**-0.5  # Means over a chunk.
        price = self.move_penalty * max(1, _AMPLE_EPISODES / len(experience.steps.episodes))
        alpha, score = self.centred_scale * self.alpha, self.step_score()

        def draw() -> tuple[Tensor, ...]:
            rows, inside, verdicts = pairs.draw(self.batch_size)
            return rows, anchors[rows], relevance[rows], inside, verdicts

        def loss(inputs: Inputs, samples: Tensor, *drawn: Tensor) -> Tensor:
            means, rho, inside, verdicts = drawn
            move = (actor.act(inputs).view_as(means) - means).flatten(3) * (unit * share)
            residuals = share * rho[..., None] * (samples.view_as(means) - anchor.expected(means)).flatten(3)
            totals, cost = centred_terms(move, residuals, inside, alpha=alpha, move_penalty=price, score=score)
            return pairs.loss(verdicts, totals, partial(preference_loss, lambda_loser=1)) + cost

        yield experience.phase(f"{learner.task} {self.method}", actor, draw, loss, self.steps, self.learning_rate)


def episode_weights(experience: Experience, pairs: PairSampler) -> Tensor:
    """(N,) a power of the win rate of each step's episode. One more comparison, a tie, is counted for every episode."""
    episodes = experience.steps.episode_numbers(pairs.starts.flatten()).cpu()
    lengths = episodes.new_tensor([len(episode) for episode in experience.steps.episodes])
    wins = episodes.bincount(pairs.win_rates().flatten(), len(lengths))
    rates = (wins + 0.5) / (episodes.bincount(minlength=len(lengths)) + 1)
    return (rates**_WIN_RATE_POWER).repeat_interleave(lengths).to(experience.device)


def _anchor_phase(learner: Learner, steps: int) -> Phase:
    """Fit the clone further, drawing each step in proportion to its weight."""
    from trainer.policies.experience import weighted_rows
    from trainer.policies.learner import CLONING_BATCH

    draw_rows = weighted_rows(episode_weights(learner.experience, learner.pairs), CLONING_BATCH)
    return learner.experience.cloning(f"{learner.task} anchor", learner.actor, draw_rows, steps, _ANCHOR_RATE)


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

    learning_rate: float = Field(3e-4, gt=0, description="The initial learning rate in each round.")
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

"""What can be said of a trained policy with no simulator: how it left its clone, and whether its labels hold up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.pairs import PairSampler
from trainer.core.steps import joined
from trainer.policies.actors import Actor, Inputs
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner
from trainer.runs.verdict import standard_error

CLEAR_ERRORS = 2
"""An accuracy is above chance once it is this many standard errors above a half."""
FEWEST_PAIRS, FEWEST_EPISODES = 50, 10
"""With fewer validation pairs that have a winner, or episodes in them, chance cannot be told from skill."""
FAR = 1.0
"""A move larger than the clone's own error has left the data."""
LEAST_RELEVANCE = 0.05
"""Below this mean ρ, the centred objective has set nearly every step aside."""
_CLONED_STEPS = 1024
_PROBE_STEPS, _PROBE_PAIRS, _PROBE_BLOCK, _PROBE_FEATURES, _RIDGE = 8, 20_000, 512, 256, 0.1
_FORMS = {"success": "{:.0%} against {:.0%}", "return": "a return of {:.4g} against {:.4g}"}
_CLONE = "The clone is kept too: trainer.load_policy(run, clone=True), or pref-train eval with --clone."


@dataclass
class Diagnostics:
    """A task's entry under ``diagnostics`` in ``metrics.json``. The manual's page on training defines each."""

    move: float
    winner_log_likelihood: float | None = None
    loser_log_likelihood: float | None = None
    validation_pairs: int = 0
    validation_accuracy: float | None = None
    probe_accuracy: float | None = None
    at_chance: bool | None = None
    relevance: float | None = None
    fell_back: bool = False

    def warnings(self, task: str, metrics: Mapping[str, Any]) -> Iterator[str]:
        """What ``metrics`` has measured of both the policy and its clone overrules the size of the move."""
        if self.relevance is not None and self.relevance < LEAST_RELEVANCE:
            yield (
                f"The centred objective gave the steps of {task} a mean weight of {self.relevance:.1%}, so it learned "
                "little beyond a clone weighted by wins: the actions have too little noise for how far they lie from "
                "that clone's. Try --objective published."
            )
        if self.at_chance:
            yield (
                f"The labels of {task} are no better than chance on its {self.validation_pairs} validation pairs: the "
                f"policy agrees with {self.validation_accuracy:.0%}, and a linear model with {self.probe_accuracy:.0%}."
            )
        if self.fell_back:
            yield f"The run holds the plain clone as the policy of {task}. --no-fall-back would keep what it learned."
        elif name := next((name for name in _FORMS if task in metrics.get(f"cloning_{name}", ())), None):
            if (own := metrics[name][task]) < (cloning := metrics[f"cloning_{name}"][task]):
                yield (
                    f"The policy of {task} ended below its clone: {_FORMS[name].format(own, cloning)} on the same "
                    f"{metrics['episodes']} starts. {_CLONE}"
                )
        elif self.move > FAR:
            yield (
                f"The policy of {task} has left its data, and may be worse than its clone: it moved {self.move:.1f} "
                f"times as far as the stored actions lie from the clone's. {_CLONE}"
            )


class Validation:
    """One task's validation ``pairs``, in the units of the learner's training data."""

    def __init__(self, learner: Learner, dataset: Dataset, pairs: Sequence[Pair]) -> None:
        trained, named = learner.experience, {episode for pair in pairs for episode, _, _ in pair.spans}
        stored = dataset.iter_episodes("validation", tasks=[learner.task], arrays=["observations", "raw_actions"])
        episodes, facts = held_episodes(each for each in stored if each.episode_id in named), dataset.manifest.facts
        self.experience = Experience(episodes, trained.device, facts, unit_free=trained.unit_free, trained=trained)
        self._learner, self.pairs = learner, PairSampler(pairs, self.experience.steps)
        starts, size = self.pairs.starts, len(self.experience.rows) + 1
        stops = starts + self.pairs.lengths
        covering = (starts.flatten().bincount(minlength=size) - stops.flatten().bincount(minlength=size)).cumsum(0)
        self._rows = covering.nonzero()[:, 0]

    def cloning_loss(self) -> float:
        clone, rows = self._learner.clone, self._rows[:: math.ceil(len(self._rows) / _CLONED_STEPS)]
        return float(self.experience.each_step(clone, clone.loss, rows).mean())

    def policy_hits(self) -> Tensor:
        """Whether the move from the clone points more toward the winner's actions than toward the loser's."""
        move = _mean_actions(self._learner.actor, self.experience, self._rows) - self._cloned
        leans = move.new_zeros(len(self.experience.rows))
        leans[self._rows] = ((self.experience.samples[self._rows] - self._cloned) * move).sum(-1)
        return self._hits(torch.sub(*(self.pairs.sums(leans) / self.pairs.lengths.cpu()).T))

    def probe_hits(self) -> Tensor:
        """Whether a ridge regression on the training labels picks the winner.

        A good policy may rank pairs little better than a coin, since a label depends on where a segment starts as much
        as on what is done there. This model sees both.
        """
        clone, taught = self._learner.clone, self._learner.pairs
        some = slice(None, None, math.ceil(len(taught.labels) / _PROBE_PAIRS))
        features = _differences(clone, self._learner.experience, taught.starts[some], taught.lengths[some])
        scale = features.square().mean(0).sqrt().clamp(min=1e-6)
        features, targets = features / scale, taught.labels[some].cpu().double() - 0.5
        ridge = _RIDGE * len(features) * torch.eye(len(scale), dtype=scale.dtype)
        weights = torch.linalg.solve(features.T @ features + ridge, features.T @ targets)
        return self._hits(_differences(clone, self.experience, self.pairs.starts, self.pairs.lengths) / scale @ weights)

    @cached_property
    def _cloned(self) -> Tensor:
        return _mean_actions(self._learner.clone, self.experience, self._rows)

    def _hits(self, margins: Tensor) -> Tensor:
        """For each pair that has a winner, 1 if its margin for side a picks that, 0 if not, and 0.5 if it is 0."""
        leads = self.pairs.labels.cpu() - 0.5
        return ((margins * leads).sign()[leads != 0] + 1) / 2


def diagnose(learner: Learner, dataset: Dataset, validation: Sequence[Pair] | None) -> Diagnostics:
    """``validation`` has the pairs with a winner that were not trained on, unless no labels were."""
    experience, actor, clone = learner.experience, learner.actor, learner.clone
    after, before = _mean_actions(actor, experience), _mean_actions(clone, experience)
    error = (experience.samples - before).double().square().mean().clamp(min=1e-12)
    found = Diagnostics(float(((after - before).double().square().mean() / error).sqrt()), relevance=learner.relevance)
    if validation is None or ((labels := learner.pairs.labels.cpu()) == 0.5).all():
        return found
    gain = torch.sub(*(experience.log_probs_of(each, learner.stds()) for each in (actor, clone)))
    gains = learner.pairs.sums(gain) / learner.pairs.lengths.cpu()
    ranked = torch.where(labels[:, None] > 0.5, gains, gains.flip(1))[labels != 0.5]
    found.winner_log_likelihood, found.loser_log_likelihood = ranked.mean(0).tolist()
    if not validation:
        return found
    held = Validation(learner, dataset, validation)
    hits, episodes = [held.policy_hits(), held.probe_hits()], held.experience.steps.episode_numbers(held.pairs.starts)
    found.validation_pairs = len(validation)
    found.validation_accuracy, found.probe_accuracy = (float(each.mean()) for each in hits)
    if len(validation) >= FEWEST_PAIRS and len(episodes.unique()) >= FEWEST_EPISODES:
        found.at_chance = all(each.mean() <= 0.5 + CLEAR_ERRORS * standard_error(each, episodes.cpu()) for each in hits)
    return found


def _mean_actions(actor: Actor, experience: Experience, rows: Tensor | None = None) -> Tensor:
    return experience.each_step(actor, lambda inputs, _: actor.expected(actor.act(inputs))[:, 0], rows)


def _differences(clone: Actor, experience: Experience, starts: Tensor, lengths: Tensor) -> Tensor:
    """Side a minus side b in: the mean and the change of the clone's features, and its mean and squared error."""
    places = torch.linspace(0, 1, _PROBE_STEPS, device=starts.device)
    rows = starts[..., None] + (places * (lengths[..., None] - 1)).round().long()

    def features(inputs: Inputs, _: Tensor) -> Tensor:
        return clone.features(inputs)[:, :_PROBE_FEATURES]

    def differences(block: Tensor) -> Tensor:
        seen = experience.each_step(clone, features, block.flatten()).unflatten(0, block.shape).double()
        cloned = _mean_actions(clone, experience, block.flatten()).unflatten(0, block.shape)
        errors = (experience.samples[block] - cloned).double()
        sides = torch.cat([seen.mean(2), seen[:, :, -1] - seen[:, :, 0], errors.mean(2), errors.square().mean(2)], 2)
        return (sides[:, 0] - sides[:, 1]).cpu()

    return joined(map(differences, rows.split(_PROBE_BLOCK)), len(rows))

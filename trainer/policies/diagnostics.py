"""What can be said of a trained policy with no simulator: how it left its clone, and whether its labels hold up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_cards.format.records import Floats, Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.loop import seeded
from trainer.core.steps import PairSampler, joined
from trainer.policies.actors import Actor, MLPActor, new_critic
from trainer.policies.experience import Experience, read_experience
from trainer.policies.learner import Learner
from trainer.runs.sources import scored_pairs
from trainer.runs.verdict import BETTER, FEWEST_EPISODES, FEWEST_PAIRS, TOO_FEW, Fold, episode_folds, hits, judge

_CHECKED_PAIRS = 4000
_PLAIN_ACCURACY, _PLAIN_PAIRS = 2 / 3, 40
"""An accuracy that is trusted on so many pairs, even where its 95% interval still holds a half."""
_LEAST_NOISE = 0.05
"""Actions that spread less around the clone, as a share of their whole spread, leave little to choose among."""
_FAR = 1.0
"""A move larger than the clone's own error goes where the data shows nothing."""
_LEAST_RELEVANCE = 0.05
"""Below this mean ρ, the centred objective has set nearly every step aside."""
_CLONED_STEPS = 1024
_PROBE_STEPS, _PROBE_BLOCK, _PROBE_FEATURES, _RIDGE = 8, 512, 256, 0.1
_FORMS = {"success": "{:.0%} against {:.0%}", "return": "a return of {:.4g} against {:.4g}"}
_CLONE = "To use the clone instead, call trainer.load_policy(run, clone=True), or add --clone to pref-train eval."


@dataclass
class Diagnostics:
    """A task's entry under ``diagnostics`` in ``metrics.json``. The manual's page on training defines each."""

    move: float
    noise: float = 1.0
    winner_log_likelihood: float | None = None
    loser_log_likelihood: float | None = None
    validation_pairs: int = 0
    validation_accuracy: float | None = None
    probe_pairs: int = 0
    probe_accuracy: float | None = None
    at_chance: bool | None = None
    relevance: float | None = None
    fell_back: bool = False

    def warnings(self, task: str, metrics: Mapping[str, Any]) -> Iterator[str]:
        """What ``metrics`` has measured of both the policy and its clone overrules the size of the move."""
        if self.relevance is not None and self.relevance < _LEAST_RELEVANCE:
            yield (
                f"The actions of {task} have too little noise for the centred objective, so it learned little: its "
                f"steps had a mean weight of {self.relevance:.1%}. Try --objective published."
            )
        if self.noise < _LEAST_NOISE:
            yield (
                f"The actions of {task} have almost no noise ({self.noise:.1%} of their whole spread), so the data "
                "shows few alternatives to choose from. Add more varied episodes."
            )
        if self.at_chance and self.probe_accuracy is not None:
            yield (
                f"The labels of {task} are not shown to beat chance: in cross-validation, a model of them agrees with "
                f"{self.probe_accuracy:.0%} of {self.probe_pairs} pairs. Check them, or add more."
            )
        if self.fell_back and self.at_chance is None:
            needed = f"{FEWEST_PAIRS} pairs with a winner, from {FEWEST_EPISODES} episodes"
            yield f"{task} has too few labels to tell them from chance. That takes {needed}."
        if self.fell_back:
            yield f"The policy of {task} is only a behaviour clone. To use the labels anyway, add --no-fall-back."
        elif name := next((name for name in _FORMS if task in metrics.get(f"cloning_{name}", ())), None):
            if (own := metrics[name][task]) < (cloning := metrics[f"cloning_{name}"][task]):
                yield f"The policy of {task} ended below its clone: {_FORMS[name].format(own, cloning)}. {_CLONE}"
        elif self.move > _FAR:
            yield (
                f"The policy's actions in {task} are far from those in the dataset, so it may be worse than its clone. "
                f"They differ from the clone's {self.move:.1f} times as much as the stored ones do. {_CLONE}"
            )


class Validation:
    """One task's validation ``pairs``, in the units of the learner's training data."""

    def __init__(self, learner: Learner, dataset: Dataset, pairs: Sequence[Pair]) -> None:
        trained, named = learner.experience, {episode for pair in pairs for episode, _, _ in pair.spans}
        stored = dataset.iter_episodes("validation", tasks=[learner.task], arrays=["observations", "raw_actions"])
        episodes = held_episodes(each for each in stored if each.episode_id in named)
        self.experience = read_experience(dataset, "validation", episodes, learner.spec, trained.device, trained)
        learner.encode(self.experience)
        self._learner, self.pairs = learner, PairSampler(pairs, self.experience.steps)
        starts, size = self.pairs.starts, len(self.experience.rows) + 1
        stops = starts + self.pairs.lengths
        covering = (starts.flatten().bincount(minlength=size) - stops.flatten().bincount(minlength=size)).cumsum(0)
        self._rows = covering.nonzero()[:, 0]

    def cloning_loss(self) -> float:
        clone, rows = self._learner.clone, self._rows[:: math.ceil(len(self._rows) / _CLONED_STEPS)]
        return float(self.experience.each_step(clone, clone.loss, rows).mean())

    def policy_margins(self) -> Floats:
        """How much more the move from the clone points toward side a's actions than toward b's."""
        move = self.experience.mean_actions(self._learner.actor, self._rows) - self._cloned
        leans = move.new_zeros(len(self.experience.rows))
        leans[self._rows] = ((self.experience.samples[self._rows] - self._cloned) * move).sum(-1)
        return torch.sub(*(self.pairs.sums(leans) / self.pairs.lengths.cpu()).T).numpy()

    def policy_accuracy(self) -> float:
        return float(hits(self.policy_margins(), self.pairs.labels.cpu().numpy()).mean())

    @cached_property
    def _cloned(self) -> Tensor:
        return self.experience.mean_actions(self._learner.clone, self._rows)


def diagnose(learner: Learner, dataset: Dataset, label_set: str | None) -> Diagnostics:
    experience, actor, clone = learner.experience, learner.actor, learner.clone
    after, before = experience.mean_actions(actor), experience.mean_actions(clone)
    error = (experience.samples - before).double().square().mean().clamp(min=1e-12)
    move = ((after - before).double().square().mean() / error).sqrt()
    noise = (error / experience.samples.var(0, correction=0).mean().clamp(min=1e-12)).sqrt()
    found = Diagnostics(float(move), float(noise), relevance=learner.relevance)
    if not label_set:
        return found
    learner.verdict = learner.verdict or _probe(learner)
    found.at_chance, held_out = at_chance(learner.verdict, learner.pairs), learner.verdict["held_out"]
    found.probe_pairs, found.probe_accuracy = held_out["pairs"], held_out.get("accuracy")
    if ((labels := learner.pairs.labels.cpu()) == 0.5).all():
        return found
    if actor.has_log_prob:
        gain = torch.sub(*(experience.log_probs_of(each, learner.stds()) for each in (actor, clone)))
        gains = learner.pairs.sums(gain) / learner.pairs.lengths.cpu()
        ranked = torch.where(labels[:, None] > 0.5, gains, gains.flip(1))[labels != 0.5]
        found.winner_log_likelihood, found.loser_log_likelihood = ranked.mean(0).tolist()
    if validation := [p for p in scored_pairs(dataset, "validation", label_set, [learner.task]) if p.label != 0.5]:
        held = Validation(learner, dataset, validation)
        found.validation_pairs, found.validation_accuracy = len(validation), held.policy_accuracy()
        own = judge(validation, held.policy_margins(), cross_validated=False)["verdict"]
        if "probe" in learner.verdict and own == BETTER:  # The policy may have found what a linear model cannot.
            found.at_chance = False
    return found


def at_chance(verdict: Mapping[str, Any], pairs: PairSampler) -> bool | None:
    """Whether the labels are all ties, or no model was shown to predict them. ``None`` where they are too few."""
    if verdict["verdict"] == TOO_FEW:
        return True if (pairs.labels == 0.5).all() else None
    found = verdict["held_out"]
    return verdict["verdict"] != BETTER and (found["pairs"] < _PLAIN_PAIRS or found["accuracy"] < _PLAIN_ACCURACY)


def checked_folds(pairs: PairSampler) -> list[Fold]:
    """Folds by episode, of an even sample where there are very many pairs."""
    stride = math.ceil(len(pairs.labels) / _CHECKED_PAIRS)
    return [Fold(stride * fold.trained, stride * fold.held) for fold in episode_folds(pairs.pairs[::stride])]


def _probe(learner: Learner) -> dict[str, Any]:
    """The verdict on a cross-validated ridge regression, for a method that fits no reward.

    A good policy may rank pairs little better than a coin, since a label depends on where a segment starts as much as
    on what is done there. This model sees both.
    """
    pairs, stride = learner.pairs, math.ceil(len(learner.pairs.labels) / _CHECKED_PAIRS)
    features = _differences(learner.clone, learner.experience, pairs.starts[::stride], pairs.lengths[::stride]).numpy()
    features /= np.sqrt(np.square(features).mean(0)).clip(min=1e-6)
    targets, margins = pairs.labels[::stride].cpu().numpy() - 0.5, np.full(len(features), np.nan)
    for fold in episode_folds(pairs.pairs[::stride]):
        seen = features[fold.trained]
        ridge = _RIDGE * max(len(seen), _CHECKED_PAIRS / 10) * np.eye(features.shape[1])
        weights = np.linalg.solve(seen.T @ seen + ridge, seen.T @ targets[fold.trained])
        margins[fold.held] = features[fold.held] @ weights
    return judge(pairs.pairs[::stride], margins, cross_validated=True) | {"probe": True}


def _differences(clone: Actor, experience: Experience, starts: Tensor, lengths: Tensor) -> Tensor:
    """Side a minus side b in: the mean and the change of some features, and the clone's mean and squared error.

    The features are the clone's first layer, or for a user's network, a random one.
    """
    places = torch.linspace(0, 1, _PROBE_STEPS, device=starts.device)
    rows = starts[..., None] + (places * (lengths[..., None] - 1)).round().long()
    if not isinstance(clone, MLPActor):
        with seeded(0, torch.device("cpu")):
            layers = new_critic(clone.spec, experience.states.shape[1]).to(experience.device).requires_grad_(False)
        layers.standardize.fit(experience.states)

    def differences(block: Tensor) -> Tensor:
        if isinstance(clone, MLPActor):
            seen = experience.each_step(clone, lambda inputs, _: clone.features(inputs), block.flatten())
        else:
            seen = layers.hidden[0](layers.standardize(experience.states[block.flatten()])).relu()
        seen = seen[:, :_PROBE_FEATURES].unflatten(0, block.shape).double()
        cloned = experience.mean_actions(clone, block.flatten()).unflatten(0, block.shape)
        errors = (experience.samples[block] - cloned).double()
        sides = torch.cat([seen.mean(2), seen[:, :, -1] - seen[:, :, 0], errors.mean(2), errors.square().mean(2)], 2)
        return (sides[:, 0] - sides[:, 1]).cpu()

    return joined(map(differences, rows.split(_PROBE_BLOCK)), len(rows))

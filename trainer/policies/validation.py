"""A policy's figures on the validation split, as it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.loop import Phase
from trainer.core.networks import predict
from trainer.core.steps import every_row
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner
from trainer.rewards.metrics import hits
from trainer.runs.curves import ACCURACY, LOSS, validation_pairs

_PAIRS, _CLONED_STEPS = 512, 1024


def watched_phases(learner: Learner[Any], dataset: Dataset, task: str) -> Iterator[Phase]:
    """The learner's phases. Cloning measures its loss, and the method's own phase the accuracy of the diagnostics."""
    labels = learner.settings.labels
    pairs = validation_pairs(dataset, labels, [task], _PAIRS) if labels else []
    watch = _Watch(learner, dataset, pairs)
    for phase in learner.phases(task):
        if pairs and phase.module is learner.clone:
            yield replace(phase, measure=watch.cloning_loss)
        elif phase.name == f"{task} {learner.settings.method}" and any(pair.label != 0.5 for pair in pairs):
            yield replace(phase, measure=watch.accuracy)
        else:
            yield phase


def validation_experience(learner: Learner[Any], dataset: Dataset, pairs: Sequence[Pair]) -> Experience:
    """The episodes of one task's validation ``pairs``, in the units of the learner's training data."""
    trained, named = learner.experience, {episode for pair in pairs for episode, _, _ in pair.spans}
    stored = dataset.iter_episodes("validation", tasks=[pairs[0].task], arrays=["observations", "raw_actions"])
    episodes, facts = held_episodes(each for each in stored if each.episode_id in named), dataset.manifest.facts
    return Experience(episodes, trained.steps.device, unit_free=trained.unit_free, units=trained.units, facts=facts)


class _Watch:
    """The steps of ``pairs``, which are read when they are first measured."""

    def __init__(self, learner: Learner[Any], dataset: Dataset, pairs: Sequence[Pair]) -> None:
        self._learner, self._dataset, self._pairs = learner, dataset, pairs
        self._family = learner.experience.family

    def cloning_loss(self) -> dict[str, float]:
        observations, samples, _, _ = self._held
        spread = slice(None, None, -(-len(samples) // _CLONED_STEPS))
        errors = self._family.error(predict(self._learner.clone, observations[spread]), samples[spread])
        return {LOSS: float(errors.mean())}

    def accuracy(self) -> dict[str, float]:
        observations, samples, places, inside = self._held
        move = self._family.mean(predict(self._learner.actor, observations)) - self._cloned
        leans = ((samples - self._cloned) * move).sum(-1).cpu().double()
        a, b = ((leans[places] * inside).sum(-1) / inside.sum(-1)).T
        return {ACCURACY: float(hits((a - b).numpy(), np.array([pair.label for pair in self._pairs])).mean())}

    @cached_property
    def _cloned(self) -> Tensor:
        return self._family.mean(predict(self._learner.clone, self._held[0]))

    @cached_property
    def _held(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The distinct steps' observations and samples, each segment's places (B, 2, T) among them, and a mask."""
        held = validation_experience(self._learner, self._dataset, self._pairs)
        starts, lengths = (each.cpu() for each in held.steps.segments(self._pairs))
        rows, inside = every_row(starts, lengths, int(lengths.max()))
        distinct, places = torch.unique(rows, return_inverse=True)
        return *held.at(distinct), places, inside

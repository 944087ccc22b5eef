"""The batches of pairs that one reward network learns from, and their loss."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from data_cards.format.records import Pair
from trainer.core.devices import Batch
from trainer.core.frames import Inputs
from trainer.core.loop import Phase
from trainer.core.networks import random_shifts
from trainer.core.pairs import PairSampler, Segments
from trainer.rewards.losses import BoundedBatch, RewardBatch
from trainer.rewards.model import RewardModel
from trainer.rewards.network import RewardNetwork
from trainer.rewards.plan import is_explained
from trainer.rewards.settings import RewardSettings


class Batches:
    """Of ``pairs``, whose episodes are in ``inputs``. ``reasons`` has the embedding of each reason."""

    def __init__(
        self,
        model: RewardModel,
        inputs: Inputs,
        pairs: Sequence[Pair],
        reasons: Mapping[str, Tensor],
        settings: RewardSettings,
    ) -> None:
        self.inputs, self.pairs, self.reasons, self.settings = inputs, pairs, reasons, settings
        self.tasks, thetas = list(dict.fromkeys(pair.task for pair in pairs)), model.task_embeddings
        self.name = f"{settings.method} {self.tasks[0]}" if model.spec.separate_tasks else settings.method
        self._held = inputs.for_training(thetas.device, lambda: Segments(pairs, inputs.steps).framed_rows())
        self._sampler = PairSampler(pairs, self._held.steps, summed=settings.lengths == "sum", by_pair=True)
        self._place = place = self._held.steps.device
        self._embeddings = torch.stack([*thetas.to(place), *(each.to(place) for each in reasons.values())])
        task_rows = {name: row for row, name in enumerate(model.spec.instructions)}
        reason_rows = {reason: row for row, reason in enumerate(reasons, len(thetas))}
        # Where there is no reason the task stands in, so that the unused branch of a loss stays finite.
        rows = [(task_rows[pair.task], reason_rows.get(pair.reason or "", task_rows[pair.task])) for pair in pairs]
        # An answer by aspect says nothing of the task.
        rows = [(own if pair.aspect else task, own) for pair, (task, own) in zip(pairs, rows, strict=True)]
        self._sentences = torch.tensor(rows, device=place)
        self._explained = torch.tensor(list(map(is_explained, pairs)), device=place)

    def phase(self, network: RewardNetwork, places: Tensor | None = None) -> Phase:
        """Fit ``network`` to all pairs, or to those at ``places``."""
        settings, loss = self.settings, self.settings.reward_loss()
        among = (torch.arange(len(self.pairs)) if places is None else places).to(self._place)

        def draw() -> Batch:
            chosen = among[torch.randint(len(among), (settings.batch_size,), device=self._place)]
            rows, weights = self._sampler.rows(chosen, settings.segment_samples, framed=self._held.frames is not None)
            given = self._embeddings[self._sentences[chosen]], self._explained[chosen], self._sampler.labels[chosen]
            return *given, weights, *self._held[rows].values()

        def batch_loss(
            directions: Tensor, explained: Tensor, labels: Tensor, weights: Tensor, *steps: Tensor
        ) -> Tensor:
            named = dict(zip(self._held.names, steps, strict=True))
            if "frames" in named:
                named["frames"] = random_shifts(named["frames"])
            given = directions[:, 0], directions[:, 1], explained, labels
            if settings.bounded:
                scores = partial(network.bounded_scores, network(named), weights)
                return loss(BoundedBatch(labels.new_zeros(len(labels), 2, 0), *given, scores))
            return loss(RewardBatch(network.segments(named, weights), *given))

        schedule = settings.steps, settings.learning_rate, settings.weight_decay
        return Phase(self.name, network, draw, batch_loss, *schedule, calls_plugin=bool(settings.plugin))

"""Training pairs held as tensors, and batches drawn from them where they are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data_cards.base.seeding import random_stream
from data_cards.format.records import Pair
from trainer.core.gpu import Batch
from trainer.core.steps import Steps, evened, every_row, sampled_rows
from trainer.rewards.encoder import Encoder
from trainer.rewards.frames import Frames, ResidentFrames, framed_rows
from trainer.rewards.losses import RewardBatch, RewardLoss
from trainer.rewards.pixels import random_shifts
from trainer.rewards.plan import is_explained


def random_directions(embeddings: Tensor, sentences: Sequence[str], seed: int) -> Tensor:
    """For each sentence, a vector of its embedding's length that knows nothing of its meaning."""
    draws = np.array([random_stream(seed, text, "direction").normal(size=embeddings.shape[1]) for text in sentences])
    directions = torch.nn.functional.normalize(torch.from_numpy(draws).to(embeddings), dim=1)
    return directions * embeddings.norm(dim=1, keepdim=True)


class PairSampler:
    """Draws batches of ``pairs``. ``embeddings`` has a row for each of ``sentences``."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        steps: Steps,
        inputs: Tensor,
        sentences: Sequence[str],
        embeddings: Tensor,
        frames: Frames | ResidentFrames | Tensor | None = None,
        *,
        summed: bool = False,
    ) -> None:
        row = {sentence: index for index, sentence in enumerate(sentences)}
        self._inputs, self._embeddings, self._frames = inputs, embeddings, frames
        self._starts, self._lengths = steps.segments(pairs)
        self._evened = not summed and self._lengths.ndim > 1
        self._longest = max(max(pair.lengths) for pair in pairs)
        self._labels = torch.tensor([pair.label for pair in pairs], device=steps.device)
        self._explained = torch.tensor([is_explained(pair) for pair in pairs], device=steps.device)
        # Where there is no reason the task stands in, so that the unused branch of a loss stays finite.
        named = [(row[pair.instruction], row.get(pair.reason or "", row[pair.instruction])) for pair in pairs]
        self._sentences = torch.tensor(named, device=steps.device)

    def draw(self, count: int, samples: int) -> Batch:
        """The last arguments of :func:`batch_loss`, for ``count`` pairs and ``samples`` steps a segment, or all."""
        chosen = torch.randint(len(self._labels), (count,), device=self._labels.device)
        starts, lengths = self._starts[chosen], self._lengths[chosen]
        if self._frames is not None:
            rows, weights = framed_rows(starts, lengths, self._longest, samples)
        elif 0 < samples < self._longest:
            rows, weights = sampled_rows(starts, lengths, samples)
        else:
            rows, weights = every_row(starts, lengths, self._longest)
        if self._evened:
            weights = weights * evened(lengths)[..., None]
        sentences = self._embeddings[self._sentences[chosen]]
        batch = self._inputs[rows], weights, sentences, self._explained[chosen], self._labels[chosen]
        return batch if self._frames is None else (*batch, self._frames[rows])


def batch_loss(
    encoder: Encoder,
    loss: RewardLoss,
    inputs: Tensor,
    weights: Tensor,
    sentences: Tensor,
    explained: Tensor,
    labels: Tensor,
    frames: Tensor | None = None,
) -> Tensor:
    segments = encoder(inputs, weights, None if frames is None else random_shifts(frames))
    return loss(RewardBatch(segments, sentences[:, 0], sentences[:, 1], explained, labels))

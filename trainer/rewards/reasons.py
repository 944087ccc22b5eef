"""The reasons that a model was trained on, as directions in the space of sentences."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.seeds import random_stream
from data_cards.format.records import Pair
from trainer.core.pretrained import check_readable, embed_sentences
from trainer.rewards.network import KnownReason
from trainer.rewards.plan import is_explained

_RIDGE = 0.5
_NEAREST = 3
_UNSURE = 0.1
"""The share of training reasons that would be called far, if each were left out in turn."""
UNRELATED = (
    "the soup needs more salt",
    "it rained all week",
    "she sings in a choir",
    "the shop is cheaper on Mondays",
    "it smells of lavender",
    "the novel has a sad ending",
    "he forgot his password",
    "it is written in French",
    "the election was in May",
    "they adopted a kitten",
    "the music is too loud",
    "it tastes sweeter",
)
"""A sentence is far from the reasons if one of these is nearer to them. So no threshold depends on the encoder."""


@dataclass(frozen=True)
class Reading:
    key: str
    direction: Tensor
    """(E,) the mean embedding of that reason's sentences."""
    nearest: list[str]
    is_far: bool


def known_reasons(pairs: Iterable[Pair]) -> dict[str, KnownReason]:
    """By key, with the commonest sentences first."""
    counts = Counter((pair.reason_key or pair.reason or "", pair.reason or "") for pair in pairs if is_explained(pair))
    known: dict[str, KnownReason] = {}
    for (key, sentence), _ in counts.most_common(limits.KNOWN_REASONS):
        known.setdefault(key, KnownReason(sentences=[])).sentences.append(sentence)
    return known


class Reader:
    """Reads a new sentence as one of the ``known`` reasons, by a ridge classifier that is fitted to those.

    An encoder puts "it moves faster" nearer to "it moves slower" than to "it hurries", so a new sentence's own
    embedding is a poor direction to score along.
    """

    def __init__(self, known: Mapping[str, KnownReason], language_model: str) -> None:
        self._keys, self._language_model = list(known), language_model
        self._sentences = [sentence for reason in known.values() for sentence in reason.sentences]
        self._classes = torch.tensor([n for n, reason in enumerate(known.values()) for _ in reason.sentences])
        self._embeddings = embed_sentences(self._sentences, language_model)
        seen = self._centred(self._embeddings)
        targets, inverse = one_hot(self._classes).float(), (seen @ seen.T + _RIDGE * torch.eye(len(seen))).inverse()
        self._weights = seen.T @ inverse @ targets
        left_out = targets - inverse @ targets / inverse.diagonal()[:, None]
        self._unsure_below = float(left_out.amax(1).quantile(_UNSURE)) if len(known) > 1 else -math.inf
        self._far_below = float(self._similarities(embed_sentences(UNRELATED, language_model)).max())

    def __call__(self, sentence: str) -> Reading:
        check_readable([sentence], self._language_model, tolerated=0)
        embedding = embed_sentences([sentence], self._language_model)
        similarities = self._similarities(embedding)[0]
        sureness, chosen = (self._centred(embedding) @ self._weights)[0].max(0)
        is_far = float(similarities.max()) <= self._far_below or float(sureness) < self._unsure_below
        if sentence in self._sentences:
            chosen, is_far = self._classes[self._sentences.index(sentence)], False
        nearest = [self._sentences[n] for n in similarities.argsort(descending=True)[:_NEAREST].tolist()]
        return Reading(self._keys[int(chosen)], self._embeddings[self._classes == chosen].mean(0), nearest, is_far)

    def _centred(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings - self._embeddings.mean(0))

    def _similarities(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings) @ normalize(self._embeddings).T


def random_directions(embeddings: Tensor, sentences: Sequence[str], seed: int) -> Tensor:
    """For each sentence, a vector of its embedding's length that knows nothing of its meaning."""
    draws = np.array([random_stream(seed, text, "direction").normal(size=embeddings.shape[1]) for text in sentences])
    directions = normalize(torch.from_numpy(draws).to(embeddings), dim=1)
    return directions * embeddings.norm(dim=1, keepdim=True)


def reason_directions(tasks: Sequence[str], pairs: Sequence[Pair], embedded: Mapping[str, Tensor]) -> Tensor:
    """(tasks, E) the mean ψ of each task's training ``pairs``, or of all of them for a task that has no reasons."""
    counts: dict[str | None, Counter[str]] = {task: Counter() for task in (None, *tasks)}
    for pair in filter(is_explained, pairs):
        counts[None][pair.reason or ""] += 1
        counts[pair.task][pair.reason or ""] += 1
    if bare := [task for task in tasks if not counts[task]]:
        notice(f"With no training reasons of their own, these are scored along all of them: {', '.join(bare)}.")

    def mean(given: Counter[str]) -> Tensor:
        return torch.stack([count * embedded[sentence] for sentence, count in given.items()]).sum(0) / given.total()

    return torch.stack([mean(counts[task] or counts[None]) for task in tasks])

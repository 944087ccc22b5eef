"""The reasons that a model was trained on, as directions in the space of sentences."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from annotators.grouping.groups import Said, Signs, UnclearError, read_sentence
from annotators.grouping.remarks import USUAL
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import random_stream
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from trainer.core.pretrained import embed_sentences
from trainer.rewards.network import KnownReason
from trainer.rewards.plan import is_explained

Known = Mapping[str, KnownReason]
_LISTED = 20
_OPPOSITES = {"more": "less", "less": "more"}


def known_reasons(dataset: Dataset, pairs: Sequence[Pair]) -> dict[str, KnownReason]:
    """By key or by aspect, with the commonest sentences first. A sentence that has neither stands alone."""
    counts = Counter((pair.reason_key, pair.reason or "") for pair in pairs if is_explained(pair))
    from annotators.grouping.sheet import free_reasons, groups_for  # It loads a video codec, which few runs need.

    groups = {said.text: (said.winner, signs) for said, signs in groups_for(dataset, free_reasons(pairs)).items()}
    keys, known = {key for key, _ in counts}, dict[str, KnownReason]()
    names = {name for _, signs in groups.values() for name in signs}
    for place, ((key, sentence), _) in enumerate(counts.most_common()):
        winner, signs = ("", {key: 1} if key == sentence else {}) if key else groups[sentence]
        for name, sign in signs.items():
            aspect = known.setdefault(f"{name}_typed" if name in keys and not key else name, KnownReason(sentences=[]))
            aspect.sentences.append(sentence)
            aspect.signs.append(sign)
            aspect.winners.append(winner)
        if place < limits.KNOWN_REASONS and not signs and (key or sentence not in names | keys):
            known.setdefault(key or sentence, KnownReason(sentences=[])).sentences.append(sentence)
    return known


def bearings(pairs: Sequence[Pair], key: str, known: Known) -> list[int]:
    """For each pair: 1 if its reason says that the winner had more of ``key``, -1 if less, and otherwise 0."""
    if known[key].signs:
        signs = dict(zip(known[key].sentences, known[key].signs, strict=True))
        return [signs.get(pair.reason or "", 0) * is_explained(pair) for pair in pairs]
    way, _, name = key.partition("_")
    signs = {key: 1} | ({f"{_OPPOSITES[way]}_{name}": -1} if way in _OPPOSITES else {})
    return [signs.get(pair.reason_key or "", 0) * is_explained(pair) for pair in pairs]


def direction_of(key: str, known: Known, language_model: str) -> Tensor:
    """(E,) the embedding of an aspect's name, or the mean one of a key's sentences."""
    return embed_sentences([key.replace("_", " ")] if known[key].signs else known[key].sentences, language_model).mean(
        0
    )


def embed_reasons(sentences: Sequence[str], known: Known, language_model: str) -> Tensor:
    """(N, E) ψ. That of a grouped sentence is the signed sum of its aspects', so its wording plays no part."""
    sums = defaultdict[str, list[Tensor]](list)
    for name, aspect in known.items():
        if aspect.signs:
            direction = direction_of(name, known, language_model)
            for sentence, sign in zip(aspect.sentences, aspect.signs, strict=True):
                sums[sentence].append(sign * direction)
    if others := [sentence for sentence in sentences if sentence not in sums]:
        sums |= {text: [own] for text, own in zip(others, embed_sentences(others, language_model), strict=True)}
    return torch.stack([torch.stack(sums[sentence]).sum(0) for sentence in sentences])


def asked_for(sentence: str, known: Known) -> Signs:
    """The keys of which ``sentence`` asks for more or less. It is read, unless it names them, as ``+speed`` does."""
    if not sentence.strip():
        raise PrefkitError("The sentence is empty. Say what is preferred, as a reason would.")
    signs = _read(sentence, known)
    notice(f"{sentence!r} is read as {signed(signs)}.")
    return signs


def _read(sentence: str, known: Known) -> Signs:
    aspects = {key: each for key, each in known.items() if each.signs or each.sentences != [key]}
    if not aspects:
        raise PrefkitError(
            "The reasons are in no groups, so a sentence could be scored backwards. "
            "Group them with pref-gen reasons, and train again."
        )
    for name, sides in USUAL.items():  # The simulated teacher's own wordings need no reading.
        for way, texts in zip(("more", "less"), sides, strict=True):
            if f"{way}_{name}" in aspects and sentence.strip().casefold() in texts:
                return {f"{way}_{name}": 1}
    parts = ["_".join(part.split()) for part in re.split(r",|\band\b", sentence.casefold()) if part.strip()]
    if parts and all(part in aspects and aspects[part].signs for part in parts):
        return dict.fromkeys(parts, 1)
    words, said = (
        re.sub(r"[\u2010-\u2015\u2212]", "-", sentence).replace(",", " ").split(),
        defaultdict[Said, Signs](dict),
    )
    if re.search(r"^[+-]|(?<!\S)[+-]\w|\w[+-](?!\S)", " ".join(words)):
        names = {key.casefold().replace(" ", "_"): key for key in aspects}
        named = {names.get(word[1:].casefold(), ""): int(f"{word[0]}1") for word in words if word[:1] in ("+", "-")}
        if len(named) == len(words) and "" not in named:
            return named
        cause = f"{sentence!r} should name aspects of the reasons, each once and with a sign."
    else:
        for key, each in aspects.items():
            for n, text in enumerate(each.sentences[: limits.KNOWN_REASONS // len(aspects)]):
                # An answer by aspect is about its winner, even if the aspect is a complaint, such as "too high".
                own = f"this one is {key.replace('_', ' ')}" if text == key else text
                said[Said(own, each.winners[n] if each.signs else "")][key] = each.signs[n] if each.signs else 1
        try:
            return read_sentence(sentence, said, [key for key, each in aspects.items() if each.signs])
        except UnclearError as error:
            cause = str(error)
    examples = (({key: (each.signs or [1])[0]}, each.sentences[0]) for key, each in list(aspects.items())[:_LISTED])
    listed = "".join(f"\n  {signed(signs)}, where a reason was {text!r:.80}" for signs, text in examples)
    raise PrefkitError(f"{cause} Reword it, or name aspects with + for more and - for less, as in:{listed}")


def signed(signs: Signs) -> str:
    return " ".join(f"{'+' if sign > 0 else '-'}{key.replace(' ', '_')}" for key, sign in signs.items())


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

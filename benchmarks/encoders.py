"""How often each sentence encoder reads a new wording of an aspect rightly.

    python benchmarks/encoders.py

Each training wording is left out in turn, and read by the others. Those that are kept for evaluation play no part.
"""

import json
from pathlib import Path

import torch
from torch.nn.functional import normalize, one_hot

from annotators.teachers.aspects import BUILT_IN_ASPECTS
from trainer.core.pretrained import embed_sentences

ENCODERS = (
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-mpnet-base-v2",
)
WORDINGS = {a.key(sign): a.wordings(sign, training=True) for a in BUILT_IN_ASPECTS for sign in a.signs}


def nearest_class(classes):
    """From an embedding, the mean of the class (N, E) that a ridge classifier picks for it."""
    centre = (rows := torch.cat(list(classes))).mean(0)
    seen, targets = normalize(rows - centre), one_hot(torch.tensor([n for n, c in enumerate(classes) for _ in c]))
    weights = seen.T @ (seen @ seen.T + 0.5 * torch.eye(len(seen))).inverse() @ targets.float()
    return lambda embedding: classes[int(((embedding - centre) @ weights).argmax())].mean(0)


def share_right(encoder: str) -> float:
    classes, right = [embed_sentences(group, encoder) for group in WORDINGS.values()], []
    for n, own in enumerate(classes):
        for row, embedding in enumerate(own):
            rest = torch.cat([own[:row], own[row + 1 :]])
            right.append(nearest_class([*classes[:n], rest, *classes[n + 1 :]])(embedding).equal(rest.mean(0)))
    return round(sum(right) / len(right), 4)


if __name__ == "__main__":
    found = {encoder: share_right(encoder) for encoder in ENCODERS}
    (Path(__file__).parent / "results/encoders.json").write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")

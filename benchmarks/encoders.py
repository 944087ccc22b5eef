"""How often each sentence encoder reads a new wording of an aspect rightly.

    python benchmarks/encoders.py

Each training wording is left out in turn, and read by the others. Those that are kept for evaluation play no part.
"""

import json
from pathlib import Path
from unittest.mock import patch

import torch

from annotators.teachers.aspects import BUILT_IN_ASPECTS
from trainer.core.pretrained import embed_sentences
from trainer.rewards import reasons

ENCODERS = (
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-mpnet-base-v2",
)
WORDINGS = {a.key(sign): a.wordings(sign, training=True) for a in BUILT_IN_ASPECTS for sign in a.signs}


def share_right(encoder: str) -> float:
    texts = [*(text for group in WORDINGS.values() for text in group), *reasons.UNRELATED]
    embedded, right = dict(zip(texts, embed_sentences(texts, encoder), strict=True)), []
    with patch.object(reasons, "embed_sentences", lambda texts, _: torch.stack([embedded[text] for text in texts])):
        for key, group in WORDINGS.items():
            for text in group:
                rest = {k: reasons.KnownReason(sentences=[t for t in g if t != text]) for k, g in WORDINGS.items()}
                right.append(reasons.Reader(rest, encoder)(text).key == key)
    return round(sum(right) / len(right), 4)


if __name__ == "__main__":
    found = {encoder: share_right(encoder) for encoder in ENCODERS}
    (Path(__file__).parent / "results/encoders.json").write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")

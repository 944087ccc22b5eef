"""Sentence embeddings from a frozen language model."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from data_cards.errors import PrefkitError, brief

_BATCH = 64


def embed_sentences(sentences: Sequence[str], language_model: str) -> Tensor:
    """(N, E): the masked mean of the encoder's last states. Each distinct sentence is embedded once."""
    tokenizer, encoder = _load(language_model)
    distinct = {sentence: row for row, sentence in enumerate(sorted(set(sentences)))}
    texts, blocks = list(distinct), []
    with torch.no_grad():
        for first in range(0, len(texts), _BATCH):
            tokens = tokenizer(texts[first : first + _BATCH], padding=True, truncation=True, return_tensors="pt")
            mask = tokens["attention_mask"]
            states = encoder(input_ids=tokens["input_ids"], attention_mask=mask).last_hidden_state.float()
            blocks.append((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
    return torch.cat(blocks)[[distinct[sentence] for sentence in sentences]]


@functools.lru_cache(maxsize=1)
def _load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failure: Exception | None = None
    # The cache is tried first, so that a machine without a network does not wait for one.
    for cached in (True, False):
        try:
            with torch.random.fork_rng(devices=[]):
                encoder = transformers.AutoModelForTextEncoding.from_pretrained(
                    name, use_safetensors=True, local_files_only=cached
                )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached)
            if tokenizer("open the door")["input_ids"] == tokenizer("move the ball")["input_ids"]:
                raise ValueError("its tokenizer has no vocabulary")  # What transformers builds when files are missing.
        except Exception as error:  # The Hub client and transformers raise many unrelated types.
            failure = error
        else:
            return tokenizer, encoder.eval()
    raise PrefkitError(
        f"Cannot load the language model {name}: {brief(failure)}\n"
        "Check its name and the network, or download it elsewhere and give its folder to --language-model."
    )

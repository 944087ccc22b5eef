"""Pretrained models: how any is loaded, and the two that read reasons."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import hub_cause, say_cached_model
from data_cards.format.records import Floats

_BATCH, _TOKENS, _LAYER = 32, 128, 4
_BACKGROUND = """clumsy, stopping, turn, stiff, elbow bent, careful, starts late, missed, spins, pauses, lets go, aim,
gap, tidy, precise, early, natural, waits, wide, presses the button, ends in a corner, edge of the shelf, leans,
on the mark"""
_Loaded = TypeVar("_Loaded")


def load_pretrained(load: Callable[[Any, bool], _Loaded], what: str, flag: str | None = None) -> _Loaded:
    """What ``load(transformers, local_files_only)`` gives. ``what`` ends in the model's name.

    The caller's random numbers are left as they were.
    """
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = what.rpartition(" ")[2]
    # The cache is tried first, so that a machine without a network does not wait for one.
    for cached in (True, False):
        try:
            with torch.random.fork_rng(devices=[]):
                loaded = load(transformers, cached)
        except Exception as error:  # The Hub client and transformers raise many unrelated types.
            failure = error
        else:
            if cached:
                say_cached_model(name)
            return loaded
    fix = f"train with its folder as {flag}" if flag else "copy it into HF_HOME"
    raise PrefkitError(
        f"Cannot load the {what}: {hub_cause(failure)}\n"
        f"Check its name and the network, or download it elsewhere and {fix}."
    )


class Models(NamedTuple):
    """``encoders`` tell what a remark is about. They put opposites together, so a ``judge`` tells which way."""

    encoders: tuple[str, ...]
    judge: str
    """A model of natural language inference."""

    def is_word(self, word: str) -> bool:
        return len(self.tokens(word)) == 1

    def tokens(self, word: str) -> list[str]:
        return " ".join(_loaded(self.encoders[0], "AutoModel")[0].tokenize(word)).replace("▁", "").split()

    def words(self, texts: Sequence[str]) -> list[Floats]:
        """For each text (words, E): its words in their context, from an early layer, which keeps their identity."""

        def pooled(tokens: Any, output: Any, row: int) -> Floats:
            ids, states = np.array(tokens.word_ids(row), float), output.hidden_states[_LAYER][row].float().numpy()
            return unit(np.array([states[ids == n].sum(0) for n in range(int(np.nanmax([0, *ids])) + 1)]))

        split = [text.split() for text in texts]
        return _run(self.encoders[0], "AutoModel", split, pooled, is_split_into_words=True)

    def topics(self, texts: Sequence[str]) -> Floats:
        """(N, E) of length 1, less what all remarks on a robot have in common."""

        def pooled(tokens: Any, output: Any, row: int) -> Floats:
            return output.last_hidden_state[row].float().numpy()[tokens["attention_mask"][row] == 1].sum(0)

        every = [*texts, *map(str.strip, _BACKGROUND.split(","))]
        embedded = (unit(np.array(_run(name, "AutoModel", every, pooled))) for name in self.encoders)
        return unit(np.hstack([unit(each[: len(texts)] - each[len(texts) :].mean(0)) for each in embedded]))

    def agreements(self, pairs: Sequence[tuple[str, str]]) -> Floats:
        """(N,) the probability that the first predicate implies the second, less that of contradicting it."""
        kind = "AutoModelForSequenceClassification"

        def margin(tokens: Any, output: Any, row: int) -> float:
            chances, place = output.logits[row].float().softmax(0), _loaded(self.judge, kind)[1].config.label2id
            return float(chances[place["entailment"]] - chances[place["contradiction"]])

        return np.array(_run(self.judge, kind, [(f"The robot {a}.", f"The robot {b}.") for a, b in pairs], margin))


ENGLISH = Models(
    ("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-mpnet-base-v2"),
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
)
MULTILINGUAL = Models(
    ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",), "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
)


def unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


_results: dict[tuple[str, str], dict[str, Any]] = {}


def _run(name: str, kind: str, inputs: Sequence[Any], result: Callable[[Any, Any, int], Any], **how: bool) -> list[Any]:
    """The ``result`` of each input, which is computed once in a process."""
    import torch

    done = _results.setdefault((name, str(how)), {})
    new = sorted({str(each): each for each in inputs if str(each) not in done}.items(), key=lambda item: len(item[0]))
    for first in range(0, len(new), _BATCH):
        (tokenizer, model), (keys, batch) = _loaded(name, kind), zip(*new[first : first + _BATCH], strict=True)
        tokens = tokenizer(list(batch), padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt", **how)
        with torch.no_grad():
            output = model(**tokens, output_hidden_states=True)
        done |= {key: result(tokens, output, row) for row, key in enumerate(keys)}
    return [done[str(each)] for each in inputs]


@functools.cache
def _loaded(name: str, kind: str) -> tuple[Any, Any]:
    import torch

    def load(transformers: Any, cached: bool) -> tuple[Any, Any]:
        dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
        model = getattr(transformers, kind).from_pretrained(
            name, use_safetensors=True, local_files_only=cached, dtype=dtype
        )
        return transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached), model.eval()

    return load_pretrained(load, f"language model {name}")

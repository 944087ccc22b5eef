"""Frozen, pretrained models: one that embeds sentences, and one that turns frames into features."""

import functools
import hashlib
import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from annotators.grouping.models import load_pretrained
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, cache_folder, write_atomically, writing
from data_cards.format.records import Episode, Floats

STRIDE = 4
"""Every fourth frame is encoded, and stands for the three that follow it."""
_GRID = 2
"""Features are pooled over each quarter of a frame, so that they keep where things are."""
_IMAGE_BATCH, _USUAL_SIDE = 16, 224
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_BATCH = 64
_answers: ContextVar[tuple[dict[str, Tensor], bool] | None] = ContextVar("answers", default=None)
"""A run's embeddings, and whether it is being resumed."""


@contextmanager
def remembering_sentences(run: Path) -> Iterator[Callable[[], None]]:
    """Keep the language model's answers with an unfinished ``run``, so that it resumes without loading that model.

    Call what this gives once the folder is claimed. The answers are deleted when the block ends without an error.
    """
    path, answers = run / STATE_FOLDER / "sentences.safetensors", {}
    with suppress(FileNotFoundError, safetensors.SafetensorError):
        answers = safetensors.torch.load(path.read_bytes())
    token = _answers.set((answers, bool(answers)))
    try:
        yield lambda: write_atomically(path, safetensors.torch.save(answers)) if answers else None
    finally:
        _answers.reset(token)
    path.unlink(missing_ok=True)


def embed_sentences(sentences: Sequence[str], language_model: str) -> Tensor:
    """(N, E): the masked mean of the encoder's last states. Each distinct sentence is embedded once."""
    rows = {sentence: row for row, sentence in enumerate(sorted(set(sentences)))}
    key = hashlib.sha256(json.dumps([language_model, list(rows)]).encode()).hexdigest()
    answers, _ = _answers.get() or ({}, False)
    if key not in answers:
        answers[key] = _embed(list(rows), language_model)
    return answers[key][[rows[sentence] for sentence in sentences]]


def _embed(texts: list[str], language_model: str) -> Tensor:
    (tokenizer, encoder), blocks = _language_model(language_model), []
    with torch.no_grad():
        for first in range(0, len(texts), _BATCH):
            tokens = tokenizer(texts[first : first + _BATCH], padding=True, truncation=True, return_tensors="pt")
            mask = tokens["attention_mask"]
            states = encoder(input_ids=tokens["input_ids"], attention_mask=mask).last_hidden_state.float()
            blocks.append((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
    return torch.cat(blocks)


def check_readable(sentences: Iterable[str], language_model: str, *, tolerated: int = 1) -> None:
    """Refuse sentences that the encoder could not tell apart, as T5 cannot any two in Chinese.

    Those are two that differ only in what it drops, or more than ``tolerated`` of which it drops most.
    """
    if (resumed := _answers.get()) and resumed[1]:  # Its sentences passed when it began.
        return
    tokenizer, _ = _language_model(language_model)
    fix = "" if language_model == MULTILINGUAL_MODEL else f", or train with --language-model {MULTILINGUAL_MODEL}"
    read: dict[tuple[int, ...], str] = {}
    unread = []
    for text in {" ".join(text.casefold().split()): text for text in sentences}.values():
        ids = tokenizer(text, truncation=True)["input_ids"]
        unknown, cut = tokenizer.unk_token_id in ids, len(ids) >= tokenizer.model_max_length
        if (unknown or cut) and (other := read.setdefault(tuple(ids), text)) != text:
            cause = f"Make them differ in their first {len(ids)} tokens" if cut else "Use words that it knows" + fix
            raise PrefkitError(f"{language_model} cannot tell {other!r:.60} from {text!r:.60}. {cause}.")
        if unknown and not cut and 2 * _letters(tokenizer.decode(ids, skip_special_tokens=True)) < _letters(text):
            unread.append(text)
    if unread:
        message = f"{language_model} cannot read {' or '.join(f'{text!r:.60}' for text in unread[:2])}."
        if len(unread) > tolerated:
            raise PrefkitError(f"{message} Use words that it knows{fix}.")
        notice(f"warning: {message} It will be treated as a label with no meaning. Reword it{fix}.")


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


@functools.lru_cache(maxsize=1)
def _language_model(name: str) -> tuple[Any, Any]:
    def load(transformers: Any, cached: bool) -> tuple[Any, Any]:
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=cached)
        # MPNet, like many encoders, is missing from the table of AutoModelForTextEncoding.
        listed = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if listed or config.is_encoder_decoder else transformers.AutoModel
        encoder = kind.from_pretrained(name, use_safetensors=True, local_files_only=cached)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached)
        if tokenizer("open the door")["input_ids"] == tokenizer("move the ball")["input_ids"]:
            raise ValueError("its tokenizer has no vocabulary")  # What transformers builds when files are missing.
        return tokenizer, encoder.eval()

    return load_pretrained(load, f"language model {name}", "--language-model")


@dataclass(frozen=True)
class _Encoder:
    network: Any
    side: int
    mean: torch.Tensor
    std: torch.Tensor
    digest: bytes
    """Of all that decides its features."""


def frame_features(frames: Iterable[NDArray[np.uint8]], encoder: str, device: torch.device | str = "cpu") -> Floats:
    """(T, F) from T frames (H, W, 3), each of which is stretched to a square as it comes, and encoded."""
    loaded, blocks = _image_encoder(encoder), []
    network, square = loaded.network.to(device), (loaded.side, loaded.side)
    whole = (torch.tensor(frame[None]).permute(0, 3, 1, 2) / 255 for frame in frames)
    squares = (interpolate(image, square, mode="bilinear", antialias=True) for image in whole)
    while block := list(itertools.islice(squares, _IMAGE_BATCH)):
        images = torch.cat(block)
        with torch.no_grad():
            states = network(pixel_values=((images - loaded.mean) / loaded.std).to(device)).last_hidden_state.float()
        if states.ndim == 3:  # A transformer's patches come after its other tokens.
            side = math.isqrt(states.shape[1])
            states = states[:, -(side**2) :].mT.unflatten(2, (side, side))
        blocks.append(adaptive_avg_pool2d(states, _GRID).flatten(1).cpu())
    return torch.cat(blocks).numpy()


def encoder_digest(encoder: str) -> str:
    return _image_encoder(encoder).digest.hex()[:16]


def require_encoder(encoder: str, digest: str | None) -> None:
    if digest != encoder_digest(encoder):
        raise PrefkitError(f"{encoder} is no longer the encoder that this model learned on. Restore it, or train anew.")


def episode_features(
    videos: Iterable[tuple[str, bytes]], rows: Mapping[str, range], encoder: str, device: torch.device | str
) -> Callable[[Episode], Floats]:
    """Encodes the episodes' ``videos``, unless they are cached. The result gives (T, F) for each episode."""
    paths = {}
    with progress("Encoding videos", len(rows)) as advance:
        for name, video in videos:
            paths[name] = _cached(video, len(rows[name]), encoder, device)
            advance(1)
    return lambda episode: np.load(paths[episode.episode_id])[np.arange(len(episode)) // STRIDE]


def _cached(video: bytes, steps: int, encoder: str, device: torch.device | str) -> Path:
    """The file of a video's features."""
    key = hashlib.sha256(_image_encoder(encoder).digest + f"{steps} {STRIDE} {_GRID}".encode() + video).hexdigest()
    if (path := cache_folder() / "features" / f"{key}.npy").exists():
        return path
    from data_cards.store.video import iter_frames  # A model of states needs no PyAV.

    np.save(content := io.BytesIO(), frame_features(iter_frames(video, range(0, steps, STRIDE)), encoder, device))
    with writing(f"to the cache {path.parent}, which XDG_CACHE_HOME moves"):
        write_atomically(path, content.getvalue())
    return path


@functools.lru_cache(maxsize=1)
def _image_encoder(name: str) -> _Encoder:
    def load(transformers: Any, cached: bool) -> _Encoder:
        network = transformers.AutoModel.from_pretrained(name, use_safetensors=True, local_files_only=cached)
        network = getattr(network, "vision_model", network).float().eval()
        told, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name, local_files_only=cached)
        size = told.get("crop_size") or told.get("size") or _USUAL_SIDE
        side = size if isinstance(size, int) else min(filter(None, size.values()))
        mean, std = (torch.tensor(told[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
        digest = hashlib.sha256(str(side).encode())
        for tensor in (mean, std, *network.state_dict().values()):
            digest.update(tensor.numpy().tobytes())
        return _Encoder(network, side, mean, std, digest.digest())

    return load_pretrained(load, f"image encoder {name}", "--image-encoder")

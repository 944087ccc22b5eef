"""Frames as the features of a frozen, pretrained image encoder, cached on disk."""

import functools
import hashlib
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from data_cards.base.console import progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import cache_folder, write_atomically, writing
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.pretrained import load_pretrained

STRIDE = 4
"""Every fourth frame is encoded, and stands for the three that follow it."""
_GRID = 2
"""Features are pooled over each quarter of a frame, so that they keep where things are."""
_BATCH, _USUAL_SIDE = 16, 224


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
    loaded, blocks = _load(encoder), []
    network, square = loaded.network.to(device), (loaded.side, loaded.side)
    whole = (torch.tensor(frame[None]).permute(0, 3, 1, 2) / 255 for frame in frames)
    squares = (interpolate(image, square, mode="bilinear", antialias=True) for image in whole)
    while block := list(itertools.islice(squares, _BATCH)):
        images = torch.cat(block)
        with torch.no_grad():
            states = network(pixel_values=((images - loaded.mean) / loaded.std).to(device)).last_hidden_state.float()
        if states.ndim == 3:  # A transformer's patches come after its other tokens.
            side = math.isqrt(states.shape[1])
            states = states[:, -(side**2) :].mT.unflatten(2, (side, side))
        blocks.append(adaptive_avg_pool2d(states, _GRID).flatten(1).cpu())
    return torch.cat(blocks).numpy()


def encoder_digest(encoder: str) -> str:
    return _load(encoder).digest.hex()[:16]


def require_encoder(encoder: str, digest: str | None) -> None:
    if digest != encoder_digest(encoder):
        raise PrefkitError(f"{encoder} is no longer the encoder that this model learned on. Restore it, or train anew.")


def appended(observations: Floats, strided: Sequence[Floats]) -> Floats:
    """``observations``, with each camera's features of every ``STRIDE``-th frame as further columns."""
    places = np.arange(len(observations)) // STRIDE
    return np.hstack([observations, *(rows[places.clip(max=len(rows) - 1)] for rows in strided)], dtype=np.float32)


def with_features(
    dataset: Dataset,
    split: str,
    episodes: Sequence[Episode],
    encoder: str,
    cameras: Sequence[str | None],
    device: torch.device | str = "cpu",
) -> list[Episode]:
    """``episodes``, with features :func:`appended` to their observations."""
    lengths = {episode.episode_id: len(episode) for episode in episodes}
    found: dict[str, list[Path]] = {name: [] for name in lengths}
    with progress(f"Encoding {split} videos", len(lengths) * len(cameras)) as advance:
        for name, video in (item for camera in cameras for item in dataset.iter_videos(split, camera)):
            if name in lengths:
                found[name].append(_cached(video, lengths[name], encoder, device))
                advance(1)
    for name in (name for name, parts in found.items() if len(parts) != len(cameras)):
        raise PrefkitError(f"Episode {name} of {dataset.root} has no video. Run pref-gen validate.")
    return held_episodes(
        replace(e, observations=appended(e.observations, [np.load(path) for path in found[e.episode_id]]))
        for e in episodes
    )


def _cached(video: bytes, steps: int, encoder: str, device: torch.device | str) -> Path:
    """The file of a video's features."""
    key = hashlib.sha256(_load(encoder).digest + f"{steps} {STRIDE} {_GRID}".encode() + video).hexdigest()
    if (path := cache_folder() / "features" / f"{key}.npy").exists():
        return path
    from data_cards.store.video import iter_frames  # A model of states needs no PyAV.

    np.save(content := io.BytesIO(), frame_features(iter_frames(video, range(0, steps, STRIDE)), encoder, device))
    with writing(f"to the cache {path.parent}, which XDG_CACHE_HOME moves"):
        write_atomically(path, content.getvalue())
    return path


@functools.lru_cache(maxsize=1)
def _load(name: str) -> _Encoder:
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

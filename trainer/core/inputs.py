"""What a reward model or a policy sees of a step: some columns, and frames, which are decoded, scaled and cached."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import interpolate, pad

from data_cards.base.errors import PrefkitError
from data_cards.base.threads import in_threads
from data_cards.format.manifest import Manifest, TaskInfo
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset
from data_cards.store.scratch import Kept, Scratch
from trainer.core.devices import data_device
from trainer.core.loop import shared
from trainer.core.pretrained import episode_features, frame_features, require_encoder
from trainer.core.steps import Steps

_UPLOAD_FRAMES = 1024
_SHAPE_TOLERANCE = 0.03
Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class FrameLayout:
    """One frame of ``size``, with the views of ``cameras`` side by side, each scaled to its ``view_sizes``."""

    cameras: tuple[str | None, ...]
    size: Size
    view_sizes: tuple[Size, ...] = ()

    def frames(self, views: Sequence[Tensor]) -> Tensor:
        """(..., *size, 3) from each camera's uint8 frames (..., H, W, 3)."""
        if self.view_sizes or len(views) == 1:
            views = list(map(_scaled, views, self.view_sizes or [self.size]))
        if (given := tuple((frames := side_by_side(views)).shape[-3:-1])) != self.size:
            raise PrefkitError(
                f"This model sees a height and width of {self.size}, with its cameras side by side, not {given}. "
                "Scale the frames to the sizes that it was trained on, or train it again."
            )
        return frames


def _scaled(view: Tensor, size: Size) -> Tensor:
    height, width = view.shape[-3:-1]
    if (height, width) == size:
        return view
    if abs(height * size[1] - width * size[0]) > max(height, width, _SHAPE_TOLERANCE * height * size[1]):
        raise PrefkitError(
            f"This model sees frames in the shape of {size[1]}x{size[0]}, not of {width}x{height}. "
            "Give it those of the cameras that it was trained on, or crop them to that shape."
        )
    images = view.reshape(-1, height, width, 3).permute(0, 3, 1, 2).cpu()  # Only there can uint8 be interpolated.
    images = interpolate(images, size, mode="bilinear", antialias=True)
    return images.permute(0, 2, 3, 1).reshape(*view.shape[:-3], *size, 3).to(view.device)


def side_by_side(views: Sequence[Tensor]) -> Tensor:
    """Several cameras' frames (..., H, W, 3) as one camera's. The lower ones have black below them."""
    if len(views) == 1:
        return views[0]
    height = max(view.shape[-3] for view in views)
    return torch.cat([pad(view, (0, 0, 0, 0, 0, height - view.shape[-3])) for view in views], -2)


def videos_of(
    dataset: Dataset, split: str, camera: str | None, episodes: Collection[str]
) -> Iterator[tuple[str, bytes]]:
    """The id and MP4 of each of ``episodes``, in the dataset's order."""
    missing = set(episodes)
    for episode, video in dataset.iter_videos(split, camera):
        if episode in missing:
            missing.remove(episode)
            yield episode, video
        if not missing:
            return
    raise PrefkitError(f"Episode {min(missing)} of {dataset.root} has no video. Run pref-gen validate.")


class Frames:
    """The frame of each row of ``steps``. They are decoded whenever they are asked for, until :meth:`cache`."""

    def __init__(self, dataset: Dataset, split: str, steps: Steps, layout: FrameLayout) -> None:
        self._steps, self._layout, self._scratch = steps, layout, Scratch()
        self._first_rows = np.array([rows.start for rows in steps.rows.values()])
        self._cache: dict[str, dict[int, Kept]] | None = shared(layout)
        self._expected, self._keeping = np.zeros(0, int), threading.Lock()
        self._decoding = {episode: threading.Lock() for episode in steps.rows}
        self._videos: dict[str, list[Kept]] = {episode: [] for episode in steps.rows}
        for camera in layout.cameras:
            for episode, video in videos_of(dataset, split, camera, steps.rows):
                self._videos[episode].append(self._scratch.keep(np.frombuffer(video, np.uint8)))

    def cache(self, rows: Tensor) -> None:
        """Keep frames from now on. A video that is decoded gives at once all its frames among the sorted ``rows``."""
        self._expected = rows.numpy()
        if self._cache is None:
            self._cache = {}

    def __getitem__(self, rows: Tensor) -> Tensor:
        """(..., H, W, 3) uint8, on the CPU, for rows of any shape."""
        flat = rows.flatten().cpu().numpy()
        episodes = np.searchsorted(self._first_rows, flat, side="right") - 1
        frames = np.empty((len(flat), *self._layout.size, 3), np.uint8)
        places: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, (index, step) in enumerate(np.stack([episodes, flat - self._first_rows[episodes]], 1).tolist()):
            places[index][step].append(place)
        wanted = {self._steps.episodes[index].episode_id: steps for index, steps in places.items()}

        def fill(episode: str) -> None:
            for step, frame in self._at(episode, set(wanted[episode])):
                frames[wanted[episode][step]] = frame

        undecoded = wanted.keys() - (self._cache or {}).keys()
        list(in_threads(fill, wanted) if len(undecoded) > 1 else map(fill, wanted))
        return torch.from_numpy(frames).unflatten(0, rows.shape)

    def _at(self, episode: str, steps: set[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        if self._cache is None:
            return self._decode(episode, steps)
        kept, rows = self._cache.setdefault(episode, {}), self._steps.rows[episode]
        with self._decoding[episode]:
            if steps - kept.keys():
                expected = self._expected[slice(*np.searchsorted(self._expected, (rows.start, rows.stop)))] - rows.start
                for step, frame in self._decode(episode, {*steps, *expected.tolist()} - kept.keys()):
                    with self._keeping:
                        kept[step] = self._scratch.keep(frame.copy())
        return ((step, kept[step]()) for step in steps)

    def _decode(self, episode: str, steps: Collection[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        from data_cards.store.video import iter_frames  # A model of states needs no PyAV.

        ordered = sorted(steps)
        decoders = [iter_frames(video().tobytes(), ordered) for video in self._videos[episode]]
        for step, *views in zip(ordered, *decoders, strict=True):
            try:
                yield step, self._layout.frames([torch.from_numpy(view) for view in views]).numpy()
            except PrefkitError as error:
                raise PrefkitError(f"The video of episode {episode} does not fit. {error}") from None


class ResidentFrames:
    """The frames of the sorted ``rows`` alone, all decoded and on ``device``."""

    def __init__(self, frames: "Frames | ResidentFrames | Tensor", rows: Tensor, device: torch.device) -> None:
        self._rows, first = rows.to(device), frames[rows[:1]]
        self._frames = first.new_empty(len(rows), *first.shape[1:], device=device)
        for block, place in zip(rows.split(_UPLOAD_FRAMES), self._frames.split(_UPLOAD_FRAMES), strict=True):
            place.copy_(frames[block])

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._frames[torch.searchsorted(self._rows, rows)]


AnyFrames = Frames | ResidentFrames | Tensor


def held_frames(frames: AnyFrames, rows: Tensor, place: torch.device) -> AnyFrames:
    """For batches that hold only the sorted ``rows``: decoded ahead on a GPU, and cached on the host."""
    if place.type != "cpu":
        return ResidentFrames(frames, rows, place)
    if isinstance(frames, Frames):
        frames.cache(rows)
    return frames


@dataclass(frozen=True)
class Inputs:
    """What a network sees of each of ``steps``: ``numbers`` (N, I), in which ``widths`` names ranges, and frames."""

    steps: Steps
    numbers: Tensor
    widths: dict[str, int]
    frames: AnyFrames | None = None

    @property
    def names(self) -> list[str]:
        return [*self.widths] if self.frames is None else [*self.widths, "frames"]

    def __getitem__(self, rows: Tensor) -> dict[str, Tensor]:
        """Those of rows of any shape, by name."""
        parts = self.numbers[rows].split(list(self.widths.values()), -1)
        return dict(zip(self.names, parts if self.frames is None else (*parts, self.frames[rows]), strict=True))

    def for_training(self, device: torch.device, framed_rows: Callable[[], Tensor]) -> "Inputs":
        """On ``device`` if they fit there, and otherwise on the host. Of frames, batches hold only ``framed_rows``."""
        frames, size = self.frames, self.numbers.nbytes
        if frames is not None:
            rows = framed_rows()
            size += len(rows) * frames[rows[:1]].nbytes
        place = data_device(device, size)
        frames = None if frames is None else held_frames(frames, rows, place)
        return Inputs(Steps(self.steps.episodes, place), self.numbers.to(place), self.widths, frames)


class InputFields(BaseModel):
    """What a model sees of its first task."""

    observation_fields: list[str]
    action_fields: list[str]
    other_tasks: dict[str, dict[str, Any]] = {}
    """What differs for a task that has a network of its own, and other columns than the first."""
    discrete_actions: int | list[int] | None = None
    """How many there are, where they are discrete; or where they are multi-discrete, how many each part has."""
    unit_free: bool = False
    observation_columns: list[int] | None = None
    """The columns of an observation that the model sees, where that is not all of them."""
    cameras: list[str] | None = None
    """Those whose frames it sees. ``None`` is a dataset's first."""
    frame_size: tuple[int, int] | None = None
    """The height and width of a frame with all cameras side by side, where the model sees pixels."""
    view_sizes: list[tuple[int, int]] | None = None
    """Those to which each camera's frames are scaled. ``None`` in a run of 0.1.0."""
    image_encoder: str | None = None
    """The frozen model that turns its frames into ``image_features`` further columns of an observation."""
    image_encoder_digest: str | None = None
    image_features: int = 0

    @property
    def action_sizes(self) -> list[int] | None:
        """How many choices each column of an action has. A discrete action has one column."""
        return [self.discrete_actions] if isinstance(self.discrete_actions, int) else self.discrete_actions

    def of(self, task: str) -> Self:
        """As it is for ``task``."""
        return self.model_copy(update=self.other_tasks[task]) if task in self.other_tasks else self

    @property
    def sees_frames(self) -> bool:
        return bool(self.frame_size or self.image_encoder)

    @property
    def views(self) -> tuple[str | None, ...]:
        return tuple(self.cameras or [None])

    @property
    def layout(self) -> FrameLayout | None:
        return self.frame_size and FrameLayout(self.views, self.frame_size, tuple(self.view_sizes or ()))

    @property
    def columns(self) -> list[int]:
        every = list(range(len(self.observation_fields)))
        return every if self.observation_columns is None else self.observation_columns

    def video_configs(self, dataset: Dataset) -> list[str]:
        """The dataset's folders of the videos that it sees."""
        return [dataset.manifest.camera_configs().get(name or "", "videos") for name in self.views if self.sees_frames]

    def stored_features(
        self, dataset: Dataset, split: str, steps: Steps, device: torch.device | str
    ) -> list[Callable[[Episode], Floats]]:
        """For each camera, what gives the pretrained encoder's features of an episode."""
        if not (encoder := self.image_encoder):
            return []
        require_encoder(encoder, self.image_encoder_digest)
        videos = (videos_of(dataset, split, camera, steps.rows) for camera in self.views)
        return [episode_features(each, steps.rows, encoder, device) for each in videos]

    def observed(self, observations: Tensor, frames: Any, feature_stride: int = 1) -> dict[str, Tensor]:
        """A user's ``state`` and ``features`` or ``frames``, checked. Features are of every ``feature_stride``-th."""
        steps, width, columns = observations.shape[:-1], len(self.observation_fields), self.columns
        if observations.shape[-1:] == (width,) or (observations.ndim and not columns):
            observations = observations[..., columns]
        elif observations.shape[-1:] != (len(columns),):
            fewer = f", or the {len(columns)} of those columns that it reads" if len(columns) < width else ""
            raise PrefkitError(f"This model takes observations (..., {width}){fewer}, not {tuple(observations.shape)}.")
        named = {"state": observations}
        if self.image_encoder:
            require_encoder(self.image_encoder, self.image_encoder_digest)
            taken = [view.reshape(-1, *view.shape[-3:])[::feature_stride].cpu() for view in self._views(frames, steps)]
            features = torch.tensor(np.hstack([frame_features(view.numpy(), self.image_encoder) for view in taken]))
            held = features[torch.arange(steps.numel()) // feature_stride]
            named["features"] = held.view(*steps, -1).to(observations)
        if layout := self.layout:
            named["frames"] = layout.frames(self._views(frames, steps)).to(observations.device)
        return named

    def _views(self, frames: Any, steps: torch.Size) -> list[Tensor]:
        named = frames if isinstance(frames, Mapping) else {self.views[0]: frames}
        given = [view for camera in self.views if (view := named.get(camera)) is not None]
        views = [view if isinstance(view, Tensor) else torch.from_numpy(np.array(view)) for view in given]
        if len(views) < len(self.views) or any(
            view.dtype != torch.uint8 or view.shape[:-3] != steps or view.shape[-3:][2:] != (3,) for view in views
        ):
            shape = ", ".join(map(str, (*steps, "H", "W", 3)))
            each = f", in a dict with the keys {', '.join(self.cameras)}" if self.cameras else ""
            raise PrefkitError(f"This model sees pixels. Give it frames= as uint8 of shape ({shape}){each}.")
        return views


def model_fields(manifest: Manifest, own: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The arguments of :class:`InputFields` for the tasks of ``own``, which gives any further ones of each."""
    fields = {task: fields_of(manifest.tasks[task]) | more for task, more in own.items()}
    first, facts = next(iter(fields.values())), manifest.facts
    return first | {
        "other_tasks": {task: theirs for task, theirs in fields.items() if theirs != first},
        "discrete_actions": facts.discrete_actions or facts.action_sizes,
        "unit_free": not facts.known_units,
    }


def fields_of(info: TaskInfo) -> dict[str, Any]:
    return info.model_dump(include={"observation_fields", "action_fields"})

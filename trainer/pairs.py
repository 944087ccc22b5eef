"""A dataset's pairs, for a ``torch.utils.data.DataLoader``."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import data_cards
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings import known_tasks
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset, as_dataset, require_overall
from data_cards.store.scratch import held_episodes
from trainer.core.inputs import fields_of, videos_of
from trainer.core.steps import PairSampler, Steps
from trainer.policies.experience import unsquashed
from trainer.rewards.plan import choose_cameras, is_explained, observation_columns
from trainer.rewards.settings import RewardSettings
from trainer.runs.sources import copy_warnings, scored_pairs, with_lengths


class PairDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """The pairs of one split and label set. Batch them with :func:`collate_pairs`.

    An item is a dict. Its arrays are in the dataset's units, with segment a before b, and are padded with zeros to T,
    the steps of the longer one:

    - ``observations`` (2, T, D) and ``actions`` (2, T, A). A discrete action is a number for each of its A parts.
    - ``mask`` (2, T) is false in padding. ``weights`` (2, T) is 0 there, and makes a weighted sum over steps the
      segment's score: with ``lengths="mean"`` it scales both sides to their mean length, and with ``"sum"`` it does
      not. The default is that of training.
    - ``label`` () is the probability that a is preferred. ``explained`` () is whether there is a winner and a reason.
    - ``pair_id``, ``task``, ``instruction``, ``annotator`` and ``reason`` are strings. The last is empty unless
      ``explained``. It was written knowing the label, so give it to a loss and never to a prediction.
    - ``log_probs`` (2, T), where every episode has them, are those of ``samples`` (2, T, A): actions before clipping.
    - ``frames`` (2, T, H, W, 3) are uint8, where there are videos; for several ``cameras``, a dict of those by name.
      The default is the first camera, and ``cameras=[]`` decodes none.

    As in a reward model's training, observations lack the fields that give the label away, unless you
    ``keep_leaking``. ``observation_fields`` names those that are left. ``stride`` takes every so many steps, and
    weighs them to stand for all.

    Of a set that compares by aspect, name the ``aspects`` to take. An item's ``aspect`` is otherwise empty.

    Steps and compressed videos are held once, as tensors that a loader's workers share.
    """

    def __init__(
        self,
        data: Dataset | str | os.PathLike[str],
        split: str = "train",
        labels: str = DEFAULT_LABELS,
        *,
        tasks: str | Sequence[str] | None = None,
        aspects: str | Sequence[str] | None = None,
        cameras: str | Sequence[str] | None = None,
        stride: int = 1,
        lengths: Literal["mean", "sum"] | None = None,
        keep_leaking: bool = False,
    ) -> None:
        if not isinstance(stride, int) or stride < 1:
            raise PrefkitError(f"The stride should be a whole number from 1, not {stride!r}.")
        if lengths not in (None, "mean", "sum"):
            raise unknown_name("lengths", lengths, ["mean", "sum"])
        dataset = as_dataset(data)
        chosen = None if tasks is None else known_tasks(tasks, dataset.manifest.tasks)
        self.pairs: list[Pair] = scored_pairs(dataset, split, labels, chosen)
        """The stored rows, in the order of the items. In ``validation``, none shows a copy of a training episode."""
        if aspects is None:
            require_overall(dataset, labels, "Name one or several as aspects=.")
        elif unknown := (wanted := {aspects} if isinstance(aspects, str) else {*aspects}) - {*dataset.aspects(labels)}:
            raise unknown_name("aspect", min(unknown), dataset.aspects(labels))
        else:
            self.pairs = [pair for pair in self.pairs if pair.aspect in wanted]
        for warning in copy_warnings(dataset, labels, chosen) if split == "validation" else ():
            notice(f"warning: {warning}")
        if not self.pairs:
            raise PrefkitError(
                f"The label set {labels!r} has no pairs of these tasks in {split}. "
                f"Choose others, or another of the splits: {', '.join(dataset.splits)}."
            )
        infos = {pair.task: dataset.manifest.tasks[pair.task] for pair in self.pairs}
        first = next(iter(infos))
        if task := next((task for task in infos if fields_of(infos[task]) != fields_of(infos[first])), None):
            raise PrefkitError(f"{first} and {task} have different fields. Choose some that agree, as tasks={task!r}.")
        columns = observation_columns(dataset, first, ("state", "fingers") if keep_leaking else ("state",))
        self.observation_fields: list[str] = [infos[first].observation_fields[column] for column in columns]
        self.action_fields: list[str] = list(infos[first].action_fields)
        self._instructions, self._stride = {task: info.instruction for task, info in infos.items()}, stride
        given: dict[str, Any] = {"labels": labels, "lengths": lengths}
        summed = with_lengths(dataset, RewardSettings(**given), self.pairs).lengths == "sum"

        steps = Steps(_episodes(dataset, split, self.pairs), torch.device("cpu"))
        self._sampler = PairSampler(self.pairs, steps, summed=summed, by_pair=True)
        observations = steps.column("observations", lambda episode: episode.observations[:, columns])
        self._arrays = {"observations": observations, "actions": steps.column("actions")}
        if all(episode.log_probs is not None for episode in steps.episodes):
            self._arrays["log_probs"] = steps.column("log_probs")
            self._arrays["samples"] = steps.column(
                "actions", lambda e: e.actions if e.raw_actions is None else e.raw_actions
            )
        self._videos = {camera: _Videos(dataset, split, camera, steps) for camera in _cameras(dataset, cameras)}

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pair, taken = self.pairs[index], slice(0, max(self.pairs[index].lengths), self._stride)
        (rows,), (weights,) = self._sampler.rows(torch.tensor([index]))
        rows, mask = rows[:, taken], weights[:, taken] > 0
        item: dict[str, Any] = {name: array[rows] for name, array in self._arrays.items()}
        for values in item.values():
            values[~mask] = 0
        item |= {"mask": mask, "weights": mask * weights.sum(1, True) / mask.sum(1, True)}
        views = {
            camera: _padded([videos.frames(episode, range(at, at + n, self._stride)) for episode, at, n in pair.spans])
            for camera, videos in self._videos.items()
        }
        if views:
            item["frames"] = views if len(views) > 1 else next(iter(views.values()))
        return item | {
            "label": self._sampler.labels[index].float(),
            "explained": torch.tensor(is_explained(pair)),
            "pair_id": pair.pair_id,
            "task": pair.task,
            "instruction": self._instructions[pair.task],
            "reason": pair.reason if is_explained(pair) else "",
            "aspect": pair.aspect or "",
            "annotator": pair.annotator,
        }


def collate_pairs(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A batch of B items of a :class:`PairDataset`. Tensors become (B, ...), padded to one T, and strings lists."""
    batch = {}
    for key, first in items[0].items():
        values = [item[key] for item in items]
        if isinstance(first, Mapping):
            batch[key] = collate_pairs(values)
        elif isinstance(first, Tensor) and first.ndim > 1:
            batch[key] = _padded([side for value in values for side in value]).unflatten(0, (len(items), -1))
        else:
            batch[key] = default_collate(values)
    return batch


class _Videos:
    """One camera's MP4s, end to end."""

    def __init__(self, dataset: Dataset, split: str, camera: str, steps: Steps) -> None:
        content, self._places = bytearray(), dict[str, slice]()
        for episode, video in videos_of(dataset, split, camera, steps.rows):
            self._places[episode] = slice(len(content), len(content) + len(video))
            content += video
        self._content = torch.from_numpy(np.frombuffer(content, np.uint8))

    def frames(self, episode: str, steps: range) -> Tensor:
        return torch.from_numpy(data_cards.decode_video(self._content[self._places[episode]].numpy().tobytes(), steps))


def _episodes(dataset: Dataset, split: str, pairs: Sequence[Pair]) -> list[Episode]:
    named, tasks = {episode for pair in pairs for episode, _, _ in pair.spans}, {pair.task for pair in pairs}
    stored = dataset.iter_episodes(split, tasks=tasks, arrays=["observations", "raw_actions", "log_probs"])
    return held_episodes(unsquashed(each, dataset.manifest.facts) for each in stored if each.episode_id in named)


def _cameras(dataset: Dataset, given: str | Sequence[str] | None) -> Sequence[str]:
    if given is None:
        return dataset.cameras[:1]
    return choose_cameras(dataset, tuple(given.split(",") if isinstance(given, str) else given)) or ()


def _padded(segments: list[Tensor]) -> Tensor:
    return pad_sequence(segments, batch_first=True)

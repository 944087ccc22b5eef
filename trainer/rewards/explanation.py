"""``pref-train explain``: one episode's learned reward over time, and the part of it along each reason."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically
from data_cards.base.sheets import check_replaceable, write_sheet
from data_cards.card.plots import png
from data_cards.format.records import SOURCE_INDEX, Episode, Floats
from data_cards.store.catalog import catalog
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.video import iter_frames, scaled
from trainer.core.inputs import side_by_side, videos_of
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.report import drawing
from trainer.runs.folder import open_run, training_dataset

_MOST_REASONS, _STILLS, _STILL_SIZE = 8, 8, 256
_WIDTH, _PANEL = 11, 2.4
_HEADER = ("step", "along", "reward")


@dataclass(frozen=True)
class Explanation:
    episode_id: str
    task: str
    rewards: Floats
    """(T,)"""
    along: dict[str, Floats]
    """r∥ (T,) for the commonest training reasons, by key. Empty unless the model's loss read reasons."""
    shares: dict[str, float]
    """Each one's covariance with the reward, over the reward's variance. They overlap, so need not sum to 1."""
    files: list[Path]


def explain_episode(
    run: str | os.PathLike[str],
    episode: str | int,
    out: str | os.PathLike[str] | None = None,
    *,
    data: Dataset | str | os.PathLike[str] | None = None,
) -> Explanation:
    """``episode`` is an id, or an imported episode's number in its source. ``out`` is a folder for a plot and a CSV."""
    finished, model = open_run(run, "reward"), load_reward(run)
    dataset = as_dataset(data) if data else training_dataset(finished)
    split, found = _find(dataset, str(episode).strip().lower())
    files = [] if out is None else [Path(out).expanduser() / f"{found.episode_id}.{kind}" for kind in ("png", "csv")]
    if files:
        check_replaceable(files[1], _HEADER, "a table from pref-train explain")
    task, instruction = found.task, dataset.manifest.tasks[found.task].instruction
    given = model.read(dataset, split, task, [found.episode_id])[torch.arange(len(found))], task, instruction
    rewards, keys = model.input_rewards(*given), _reasons(model, dataset, task)
    along = {key: model.along_reason(key, task, instruction).input_rewards(*given) for key in keys}
    moves = rewards.astype(np.float64) - rewards.mean(dtype=np.float64)
    shares = {key: float(moves @ part / max(moves @ moves, 1e-30)) for key, part in along.items()}
    explanation = Explanation(found.episode_id, found.task, rewards, along, shares, files)
    if files:
        _write(explanation, dataset, split, found, model)
    return explanation


def _find(dataset: Dataset, name: str) -> tuple[str, Episode]:
    found = [entry for entry in catalog(dataset).values() if name in (entry.episode_id, str(entry.number))]
    if not found:
        raise PrefkitError(f"{dataset.root} has no episode {name!r}. pref-train score lists their ids and numbers.")
    if len(found) > 1:
        choices = " or ".join(f"--episode {entry.episode_id} for source {entry.source}" for entry in found)
        raise PrefkitError(f"{len(found)} sources of {dataset.root} have an episode {name}. Give {choices}.")
    episodes = dataset.iter_episodes(found[0].split, tasks=[found[0].task], arrays=["observations", "sim_states"])
    return found[0].split, next(episode for episode in episodes if episode.episode_id == found[0].episode_id)


def _reasons(model: RewardModel, dataset: Dataset, task: str) -> list[str]:
    """The commonest that the loss read, less the reward terms that only other tasks have."""
    spec, tasks = model.spec, dataset.manifest.tasks
    if not spec.loss_read_reasons or spec.reasons_shuffled:
        return []
    others = {term for info in tasks.values() for term in info.reward_terms or ()} - {*(tasks[task].reward_terms or ())}
    return [key for key in spec.reasons or () if key not in others][:_MOST_REASONS]


def _stills(dataset: Dataset, split: str, episode: Episode, camera: str | None, steps: list[int]) -> torch.Tensor:
    ((_, video),) = videos_of(dataset, split, camera, [episode.episode_id])
    return torch.from_numpy(np.stack([scaled(frame, _STILL_SIZE) for frame in iter_frames(video, steps)]))


def _write(found: Explanation, dataset: Dataset, split: str, episode: Episode, model: RewardModel) -> None:
    steps = sorted({round(place) for place in np.linspace(0, len(episode) - 1, _STILLS)})
    stills: NDArray[np.uint8] | None = None
    if dataset.cameras:
        stills = side_by_side([_stills(dataset, split, episode, camera, steps) for camera in model.spec.views]).numpy()
    else:
        try:
            with drawing(dataset) as draw:
                stills = draw(episode, steps)
        except PrefkitError as error:
            notice(f"The plot has no frames. {error}")
    title = f"{found.task}, episode {episode.attributes.get(SOURCE_INDEX, found.episode_id)}"
    curves = {f"{key[:50]}: {found.shares[key]:.0%}": part for key, part in found.along.items()}
    write_atomically(found.files[0], png(lambda: _figure(title, found.rewards, curves, steps, stills)))
    series = [("", found.rewards), *found.along.items()]
    write_sheet(found.files[1], _HEADER, ((t, key, r) for key, values in series for t, r in enumerate(values.tolist())))


def _figure(
    title: str, rewards: Floats, reasons: Mapping[str, Floats], steps: Sequence[int], stills: NDArray[np.uint8] | None
) -> Figure:
    """The frames of ``steps``, above the reward, above each reason's part of it."""
    strip = 0 if stills is None else min(_WIDTH / len(steps) * stills.shape[1] / stills.shape[2], _PANEL) + 0.35
    heights = [height for height in (strip, _PANEL * (2 if reasons else 1)) if height]
    figure = Figure((_WIDTH, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    *rows, last = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    if stills is not None:
        for axes, step, still in zip(rows[0].subplots(1, len(steps), squeeze=False).flat, steps, stills, strict=True):
            axes.imshow(still)
            axes.set(xticks=[], yticks=[], title=f"step {step}")
    panels = last.subplots(2 if reasons else 1, sharex=True, squeeze=False)[:, 0]
    panels[0].plot(rewards, color="black")
    panels[0].plot(steps, rewards[list(steps)], "o", color="black", markersize=4)
    panels[0].set_ylabel("learned reward")
    if reasons:
        lines = [panels[1].plot(part - part.mean())[0] for part in reasons.values()]
        legend = panels[1].legend(lines, reasons, title="share of the changes", loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
        panels[1].set_ylabel("along each reason, less its mean")
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure

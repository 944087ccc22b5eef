"""``pref-gen maniskill``: the colour-swap benchmark, from layouts to a finished dataset."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

import numpy as np
from matplotlib.figure import Figure

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.card.plots import png
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo
from data_cards.format.schema import EncodedFile, Shard
from data_cards.store.reader import Dataset
from data_cards.store.video import decode_video
from data_cards.store.writer import DatasetWriter
from datagen.cluster import Executor
from datagen.generate import Recipe, generate, new_manifest
from datagen.maniskill.scenes import Variant
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.shards import POLICY, RenderPlan, make_shard, plan_shards
from datagen.maniskill.simulator import ManiSkill
from datagen.maniskill.tasks import SEGMENT_LENGTH
from datagen.maniskill.vulkan import find_driver
from datagen.workers import Job, Pool

_USUAL_NOTE = (
    "The episode that handles the larger cube always wins. Both episodes of a pair succeed with their own "
    "cube, named by the attribute `target`; `rewards` always concern the larger one."
)
_LEAK_NOTE = (
    "The finger joints in `observations` measure a held cube, and `rewards` name the winner. A reward "
    "model that is given either can pass the colour swap without looking at the scene."
)
_TWINS_NOTE = (
    "This is one of two twin datasets, which differ in `--cause`. Outside the anchor tasks, their training and "
    "validation pairs differ only in their reasons, and their labels in `test_swapped` are opposite. In an anchor task "
    "a coin decides whether a pair goes by size or by colour. `rewards` always concern the larger cube."
)
_PLANNER = "mplib screw motions through waypoints that do not depend on a cube's size."
_SHAPE_NOTE = "A round block is drawn as a cylinder and simulated as a cube, so that a twin has the very same motion."
_FRAMES_NOTE = "The frames show ManiSkill's robot model, and ManiSkill puts its assets under CC BY-NC 4.0."


def generate_maniskill(
    settings: ManiSkillSettings,
    out: str | os.PathLike[str] = "data/maniskill",
    *,
    workers: int | None = None,
    overwrite: bool = False,
    fetch_driver: bool = True,
    executor: Executor = "local",
    address: str | None = None,
) -> Dataset:
    """Make a colour-swap dataset in ``out``, or finish one that was interrupted.

    Where no Vulkan driver works, lavapipe is fetched into the user's cache, unless ``fetch_driver`` is false.
    """
    recipe = _Recipe(settings, fetch_driver)
    return generate(recipe, out, workers=workers, overwrite=overwrite, executor=executor, address=address)


class _Recipe(Recipe):
    settings: ManiSkillSettings
    simulator: ManiSkill

    def __init__(self, settings: ManiSkillSettings, fetch_driver: bool) -> None:
        self.settings, self._variant, self._fetch_driver = settings, Variant.of(settings), fetch_driver
        self._camera: RenderPlan | None = None
        self.simulator = ManiSkill(**asdict(self._variant))

    def manifest(self, pool: Pool) -> Manifest:
        settings = self.settings
        if settings.obs == "rgb":
            self._camera = _camera(settings, pool, self._fetch_driver)
            settings = settings.model_copy(update={"robot_mesh": self._camera.mesh})
        manifest = new_manifest("maniskill", settings, self.simulator)
        manifest.notes = [_TWINS_NOTE if settings.cause else _USUAL_NOTE, _LEAK_NOTE]
        if settings.cue == "shape":
            manifest.notes.append(_SHAPE_NOTE)
        if self._camera is not None:
            manifest.versions["vulkan_device"] = self._camera.driver.device
            manifest.notes.append(_FRAMES_NOTE)
        manifest.policies[POLICY] = PolicyInfo(description=_PLANNER)
        manifest.tasks = {name: self.simulator.tasks()[name] for name in settings.all_tasks}
        return manifest

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        plans = plan_shards(self.settings, self._camera)
        return (Job(plan.name, make_shard, (plan,)) for plan in plans), len(plans)

    def finish(self, writer: DatasetWriter) -> None:
        dataset, variant = writer.dataset, self._variant
        info = LabelSetInfo(origin="teacher", annotator=variant.annotator, settings={"segment_length": SEGMENT_LENGTH})
        pairs = [(split, list(variant.pairs(dataset.iter_episodes(split, arrays=())))) for split in dataset.splits]
        writer.add_labels(DEFAULT_LABELS, info, pairs)
        if self._camera is not None:
            writer.add_file(EncodedFile("assets/pairs.png", png(lambda: _pair_figure(dataset))))


def _camera(settings: ManiSkillSettings, pool: Pool, fetch_driver: bool) -> RenderPlan:
    search = Job("the search for a Vulkan driver", find_driver, (fetch_driver,))
    try:
        driver = find_driver(fetch_driver) if pool.shares_disk else pool.map([search])[0]
    except PrefkitError as error:
        raise PrefkitError(f"{error} Or use --obs state, which needs no driver.") from error
    mesh = settings.robot_mesh
    if mesh == "auto":
        mesh = "simplified" if driver.software else "full"
    where = "in software" if driver.software else "on the GPU"
    notice(f"Rendering {where} with {driver.device}, and the {mesh} robot mesh.")
    return RenderPlan(driver, settings.image_size, mesh, on_cluster=not pool.shares_disk, fetch_driver=fetch_driver)


def _pair_figure(dataset: Dataset) -> Figure:
    """For the card: five stored frames of each episode of a validation pair, and of its twin if any has one."""
    splits = [split for split in ("validation", "test_swapped") if split in dataset.splits]
    figure = Figure(figsize=(9, 3.55 * len(splits) + 0.4), layout="constrained")
    first = dataset.pairs(splits[-1])[0]
    figure.suptitle(f'Task: "{first.instruction}"')
    rows = iter(figure.subplots(2 * len(splits), 1))
    for split in splits:
        pair = dataset.pairs(split, tasks=[first.task])[0]
        winner = pair.episode_a if pair.label > 0.5 else pair.episode_b
        both = zip(dataset.iter_episodes(split, arrays=()), dataset.iter_videos(split), strict=True)
        for episode, (_, video) in islice((each for each in both if each[0].task == first.task), 2):
            steps = np.linspace(0, len(episode), 5).round().astype(int).tolist()
            frames = np.pad(decode_video(video, steps), [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=255)
            axes = next(rows)
            axes.imshow(np.concatenate(frames, axis=1))
            verdict = "wins" if episode.episode_id == winner else "loses"
            cube = "larger" if episode.attributes["target"] == "large" else "smaller"
            axes.set(xticks=[], yticks=[], ylabel=f"{split}\n{verdict}: {cube} one", frame_on=False)
    return figure

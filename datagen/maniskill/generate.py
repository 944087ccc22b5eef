"""``pref-gen maniskill``: the colour-swap benchmark, from layouts to a finished dataset."""

import os
from contextlib import ExitStack
from pathlib import Path

from data_cards.console import notice
from data_cards.manifest import LabelSetInfo, Manifest, PolicyInfo, TaskInfo
from data_cards.names import DEFAULT_LABELS
from data_cards.reader import Dataset
from data_cards.shards import EncodedFile
from data_cards.writer import check_destination, create_dataset
from datagen.executors import Executor, choose_pool
from datagen.jobs import Job, Pool
from datagen.maniskill.observations import ACTION_FIELDS, OBSERVATION_FIELDS
from datagen.maniskill.pairs import ANNOTATOR, layout_pairs
from datagen.maniskill.picture import pair_picture
from datagen.maniskill.plan import POLICY, Camera, plan_shards, run_shard
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import MAX_REWARD, REWARD_TERMS, SEGMENT_LENGTH, TASKS
from datagen.maniskill.vulkan import find_driver
from datagen.pipeline import new_manifest, simulate

_PACKAGES = ("numpy", "pyarrow", "mani_skill", "sapien", "mplib", "av")
_NOTES = [
    "The episode that handles the larger cube always wins. Both episodes of a pair succeed with their own "
    "cube, named by the attribute `target`; `rewards` always concern the larger one.",
    "The finger joints in `observations` measure a held cube, and `rewards` name the winner. A reward "
    "model that is given either can pass the colour swap without looking at the scene.",
]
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
    require_maniskill()
    check_destination(Path(out))
    with ExitStack() as folder:
        with choose_pool(executor, address, workers, _PACKAGES) as pool:
            camera = _camera(settings, pool, fetch_driver) if settings.obs == "rgb" else None
            writer = folder.enter_context(create_dataset(Path(out), _manifest(settings, camera), overwrite=overwrite))
            if writer.complete:
                return writer.dataset
            plans = plan_shards(settings, camera)
            simulate(writer, pool, (Job(plan.name, run_shard, (plan,)) for plan in plans), len(plans))
        dataset = writer.dataset
        writer.add_labels(
            DEFAULT_LABELS,
            LabelSetInfo(origin="teacher", annotator=ANNOTATOR, settings={"segment_length": SEGMENT_LENGTH}),
            [(split, list(layout_pairs(dataset.iter_episodes(split, arrays=())))) for split in dataset.splits],
        )
        if camera is not None:
            writer.add_file(EncodedFile("assets/pairs.png", pair_picture(dataset)))
        return writer.commit()


def _camera(settings: ManiSkillSettings, pool: Pool, fetch_driver: bool) -> Camera:
    search = Job("the search for a Vulkan driver", find_driver, (fetch_driver,))
    driver = find_driver(fetch_driver) if pool.shares_disk else pool.map([search])[0]
    mesh = settings.robot_mesh
    if mesh == "auto":
        mesh = "simplified" if driver.software else "full"
    where = "in software" if driver.software else "on the GPU"
    notice(f"Rendering {where} with {driver.device}, and the {mesh} robot mesh.")
    return Camera(driver, settings.image_size, mesh, on_cluster=not pool.shares_disk, fetch_driver=fetch_driver)


def _manifest(settings: ManiSkillSettings, camera: Camera | None) -> Manifest:
    if camera is not None:
        settings = settings.model_copy(update={"robot_mesh": camera.mesh})
    manifest = new_manifest("maniskill", settings, _PACKAGES)
    manifest.notes = list(_NOTES)
    if camera is not None:
        manifest.versions["vulkan_device"] = camera.driver.device
        manifest.notes.append(_FRAMES_NOTE)
    manifest.policies[POLICY] = PolicyInfo(
        description="mplib screw motions through waypoints that do not depend on a cube's size."
    )
    for name in settings.tasks:
        manifest.tasks[name] = TaskInfo(
            instruction=TASKS[name].instruction,
            observation_fields=OBSERVATION_FIELDS,
            action_fields=ACTION_FIELDS,
            reward_terms=list(REWARD_TERMS),
            max_reward=MAX_REWARD,
        )
    return manifest

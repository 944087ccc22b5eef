"""``pref-gen metaworld``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import annotators
import data_cards
import datagen
from data_cards.base.commands import Address, ExecutorFlag, JsonFlag, Workers, with_settings
from data_cards.base.console import print_json
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import task_names
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.imports import ImportSettings
from data_cards.store.scratch import MEMORY_HELP, memory_budget
from datagen.cli.datasets import Folder, Out, Overwrite, print_summary
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.settings import ManiSkillSettings
from datagen.metaworld.settings import MetaWorldSettings
from datagen.settings import GymSettings, SimulateSettings


@with_settings(MetaWorldSettings)
def metaworld(
    settings: MetaWorldSettings,
    out: Out = Path("data/metaworld"),
    workers: Workers = None,
    overwrite: Overwrite = False,
    executor: ExecutorFlag = "local",
    address: Address = None,
    json: JsonFlag = False,
) -> None:
    """Roll out Meta-World tasks and label pairs of segments. Counts are per task."""
    dataset = datagen.generate_metaworld(
        settings, out, workers=workers, overwrite=overwrite, executor=executor, address=address
    )
    print_summary(dataset, json=json)


FetchDriver = Annotated[bool, typer.Option(help="Fetch a software Vulkan driver if none works.")]


@with_settings(ManiSkillSettings)
def maniskill(
    settings: ManiSkillSettings,
    out: Out = Path("data/maniskill"),
    workers: Workers = None,
    overwrite: Overwrite = False,
    fetch_driver: FetchDriver = True,
    executor: ExecutorFlag = "local",
    address: Address = None,
    json: JsonFlag = False,
) -> None:
    """Make colour-confounded pairs by motion planning in ManiSkill."""
    require_maniskill()  # Before pyarrow is imported, since a wrong version of it fails to load.
    dataset = datagen.generate_maniskill(
        settings,
        out,
        workers=workers,
        overwrite=overwrite,
        fetch_driver=fetch_driver,
        executor=executor,
        address=address,
    )
    print_summary(dataset, json=json)


_ENV_ID = f"{GymSettings.model_fields['env_id'].description} Needed, unless --config has env_id."


@with_settings(GymSettings)
def gym(
    *,
    env_id: Annotated[str | None, typer.Argument(metavar="ENV_ID", help=_ENV_ID)] = None,
    settings: GymSettings,
    out: Out = Path("data/gym"),
    workers: Workers = None,
    overwrite: Overwrite = False,
    executor: ExecutorFlag = "local",
    address: Address = None,
    json: JsonFlag = False,
) -> None:
    """Roll policies out in a Gymnasium environment and label pairs of segments."""
    place = {"workers": workers, "overwrite": overwrite, "executor": executor, "address": address}
    print_summary(datagen.generate_gym(settings, out, **place), json=json)  # type: ignore[arg-type]


@with_settings(SimulateSettings)
def simulate(
    settings: SimulateSettings,
    out: Out = Path("data/simulated"),
    workers: Workers = None,
    overwrite: Overwrite = False,
    executor: ExecutorFlag = "local",
    address: Address = None,
    json: JsonFlag = False,
) -> None:
    """Roll out a simulator of your own and label pairs of segments. Counts are per task."""
    dataset = datagen.simulate(settings, out, workers=workers, overwrite=overwrite, executor=executor, address=address)
    print_summary(dataset, json=json)


@with_settings(ImportSettings)
def import_file(
    file: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder, a file, or a LeRobot dataset's Hub id.")],
    settings: ImportSettings,
    out: Out = Path("data/imported"),
    overwrite: Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Import LeRobot, Minari, robomimic or ManiSkill recordings, or an .npz.

    LIBERO's, RoboCasa's and Isaac Lab's files import as robomimic's do. An .npz holds imitation's rollouts, CPL's
    segments (obs, action, reward), or labelled pairs (obs_1, obs_2, action_1, action_2, label) as in IPL and Preference
    Transformer. A second pair file adds a split or a task.
    """
    print_summary(data_cards.import_source(file, out, settings, overwrite=overwrite), json=json)


def export(
    folder: Folder,
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv or .npz file; with --unlabelled, a folder. [default: pairs.csv, or sheet]"),
    ] = None,
    labels: Annotated[str, typer.Option(help="The label set.")] = DEFAULT_LABELS,
    split: Annotated[str | None, typer.Option(help="The split. [default: all for .csv, train for .npz]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Tasks, separated by commas. An .npz holds one.")] = None,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Write a sheet.csv for someone to fill in.")] = False,
    without: Annotated[str | None, typer.Option(help="With that, leave out the pairs of this label set.")] = None,
    clips: Annotated[bool, typer.Option("--clips", help="With that, a side-by-side MP4 for each row.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    memory_gb: Annotated[float | None, typer.Option(help=MEMORY_HELP)] = None,
    json: JsonFlag = False,
) -> None:
    """Write pairs as a CSV table, as an .npz pair file, or as a sheet to fill in."""
    out = out or Path("sheet" if unlabelled else "pairs.csv")
    given: dict[str, Any] = {"labels": labels, "split": split, "overwrite": overwrite}
    given["tasks"] = None if tasks is None else task_names(tasks)
    if unlabelled:
        if memory_gb is not None:
            raise PrefkitError("--memory-gb has no effect with --unlabelled. Leave it out.")
        from datagen.simulators import redrawing_for_people

        dataset = data_cards.open_dataset(folder)
        render = redrawing_for_people(dataset) if clips else None
        count = annotators.export_sheet(dataset, out, without=without, clips=clips, render=render, **given)
    elif clips or without:
        raise PrefkitError("--clips and --without go with a sheet to fill in. Add --unlabelled.")
    else:
        with memory_budget(memory_gb):
            count = data_cards.export_pairs(folder, out, **given)
    if json:
        print_json({"path": str(out), "pairs": count})
    else:
        print(f"Wrote {count} pairs to {out}.")

"""The commands that import or simulate episodes."""

from pathlib import Path
from typing import Annotated, Any

import typer

import data_cards
import datagen
from data_cards.base.commands import Address, ExecutorFlag, JsonFlag, Workers, common, with_settings
from data_cards.exchange.settings import ImportSettings
from datagen.cli.datasets import print_dataset
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.settings import ManiSkillSettings
from datagen.metaworld.settings import MetaWorldSettings
from datagen.settings import GymSettings, SimulateSettings

Out = Annotated[Path, typer.Option(help="The dataset's folder.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in --out.")]
Append = Annotated[bool, typer.Option("--append", help="Add to the dataset in --out. Its ids, splits and labels stay.")]
_ENV_ID = f"{GymSettings.model_fields['env_id'].description} Needed, unless --config has env_id."


def _running(
    overwrite: Overwrite = False, workers: Workers = None, executor: ExecutorFlag = "local", address: Address = None
) -> None:
    """The flags that every generator passes on to its Python function."""


@common("task instruction cameras out append overwrite")
@with_settings(ImportSettings)
def import_source(
    file: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder, a file, or a LeRobot dataset's Hub id.")],
    settings: ImportSettings,
    out: Out = Path("data/imported"),
    append: Append = False,
    overwrite: Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Import LeRobot, Minari, robomimic or ManiSkill recordings, or an .npz.

    LIBERO's, RoboCasa's and Isaac Lab's files import as robomimic's do. An .npz holds imitation's rollouts, CPL's
    segments (obs, action, reward), or labelled pairs (obs_1, obs_2, action_1, action_2, label) as in IPL and Preference
    Transformer. A second pair file adds a split or a task.
    """
    dataset = data_cards.import_source(file, out, settings, overwrite=overwrite, append=append)
    print_dataset(dataset, json=json, new=not (append or dataset.manifest.appended))


@common("policy instruction episodes pairs obs seed out append overwrite")
@with_settings(GymSettings, _running)
def gym(
    *,
    env_id: Annotated[str | None, typer.Argument(metavar="ENV_ID", help=_ENV_ID)] = None,
    settings: GymSettings,
    out: Out = Path("data/gym"),
    append: Append = False,
    json: JsonFlag = False,
    **running: Any,
) -> None:
    """Roll out policies in a Gymnasium environment, and label pairs."""
    print_dataset(datagen.generate_gym(settings, out, append=append, **running), json=json)


@common("tasks behavior episodes pairs reasons obs seed out append overwrite")
@with_settings(MetaWorldSettings, _running)
def metaworld(
    settings: MetaWorldSettings,
    out: Out = Path("data/metaworld"),
    append: Append = False,
    json: JsonFlag = False,
    **running: Any,
) -> None:
    """Roll out Meta-World tasks, and label pairs. Counts are per task."""
    print_dataset(datagen.generate_metaworld(settings, out, append=append, **running), json=json)


@common("tasks swap_colors pairs obs seed out overwrite")
@with_settings(ManiSkillSettings, _running)
def maniskill(
    settings: ManiSkillSettings,
    out: Out = Path("data/maniskill"),
    fetch_driver: Annotated[bool, typer.Option(help="Fetch a software Vulkan driver if none works.")] = True,
    json: JsonFlag = False,
    **running: Any,
) -> None:
    """Make the colour-swap benchmark, by motion planning in ManiSkill."""
    require_maniskill()  # Before pyarrow is imported, since a wrong version of it fails to load.
    print_dataset(datagen.generate_maniskill(settings, out, fetch_driver=fetch_driver, **running), json=json)


@common("simulator tasks policy episodes pairs seed out append overwrite")
@with_settings(SimulateSettings, _running)
def simulate(
    settings: SimulateSettings,
    out: Out = Path("data/simulated"),
    append: Append = False,
    json: JsonFlag = False,
    **running: Any,
) -> None:
    """Roll out a simulator of your own, and label pairs. Counts are per task."""
    print_dataset(datagen.simulate(settings, out, append=append, **running), json=json)

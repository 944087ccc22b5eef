"""``pref-gen maniskill``."""

from pathlib import Path
from typing import Annotated

import typer

import datagen
from data_cards.base.commands import Address, ExecutorFlag, JsonFlag, Workers, with_settings
from datagen.cli.datasets import print_summary
from datagen.cli.options import Out, Overwrite
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.settings import ManiSkillSettings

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

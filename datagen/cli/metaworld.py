"""``pref-gen metaworld``."""

from pathlib import Path

import datagen
from data_cards.base.commands import Address, ExecutorFlag, JsonFlag, Workers, with_settings
from datagen.cli.datasets import print_summary
from datagen.cli.options import Out, Overwrite
from datagen.metaworld.settings import MetaWorldSettings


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

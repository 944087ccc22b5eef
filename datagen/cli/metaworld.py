"""``pref-gen metaworld``."""

from pathlib import Path

import datagen
from data_cards.commands import JsonFlag, with_settings
from datagen.cli.datasets import print_summary
from datagen.cli.options import Out, Overwrite, Workers
from datagen.metaworld.settings import MetaWorldSettings


@with_settings(MetaWorldSettings)
def metaworld(
    settings: MetaWorldSettings,
    out: Out = Path("data/metaworld"),
    workers: Workers = None,
    overwrite: Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Roll out Meta-World tasks and label pairs of segments. Counts are per task."""
    print_summary(datagen.generate_metaworld(settings, out, workers=workers, overwrite=overwrite), json=json)

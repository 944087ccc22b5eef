"""``pref-gen simulate``."""

from pathlib import Path

import datagen
from data_cards.base.commands import Address, ExecutorFlag, JsonFlag, Workers, with_settings
from datagen.cli.datasets import print_summary
from datagen.cli.options import Out, Overwrite
from datagen.settings import SimulateSettings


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

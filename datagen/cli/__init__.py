"""The ``pref-gen`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.base.commands import Command, run
from datagen.cli import (
    annotate,
    audit,
    datasets,
    doctor,
    exchange,
    gym,
    label,
    maniskill,
    metaworld,
    publishing,
    queries,
    simulate,
)

COMMANDS: dict[str, Command] = {
    "maniskill": maniskill.maniskill,
    "metaworld": metaworld.metaworld,
    "gym": gym.gym,
    "simulate": simulate.simulate,
    "propose": queries.propose,
    "annotate": annotate.annotate,
    "label": label.label,
    "merge": queries.merge,
    "inspect": datasets.inspect,
    "validate": datasets.validate,
    "repair": datasets.repair,
    "audit": audit.audit,
    "card": publishing.card,
    "push": publishing.push,
    "import": exchange.import_file,
    "export": exchange.export,
    "doctor": doctor.doctor,
}


def main() -> None:
    run("pref-gen", "Make, annotate and check robot preference datasets.", COMMANDS)

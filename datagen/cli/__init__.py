"""The ``pref-gen`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.base.commands import Command, run
from datagen.cli import datasets, episodes, labels

COMMANDS: dict[str, Command] = {
    "maniskill": episodes.maniskill,
    "metaworld": episodes.metaworld,
    "gym": episodes.gym,
    "simulate": episodes.simulate,
    "propose": labels.propose,
    "annotate": labels.annotate,
    "label": labels.label,
    "merge": labels.merge,
    "inspect": datasets.inspect,
    "validate": datasets.validate,
    "repair": datasets.repair,
    "audit": datasets.audit,
    "card": datasets.card,
    "push": datasets.push,
    "import": episodes.import_file,
    "export": episodes.export,
    "doctor": datasets.doctor,
}


def main() -> None:
    run("pref-gen", "Make, annotate and check robot preference datasets.", COMMANDS)

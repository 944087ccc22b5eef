"""The ``pref-gen`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.commands import Command, run
from datagen.cli import annotate, datasets, doctor, maniskill, metaworld

COMMANDS: dict[str, Command] = {
    "maniskill": maniskill.maniskill,
    "metaworld": metaworld.metaworld,
    "annotate": annotate.annotate,
    "inspect": datasets.inspect,
    "validate": datasets.validate,
    "doctor": doctor.doctor,
}


def main() -> None:
    run("pref-gen", "Make, annotate and check robot preference datasets.", COMMANDS)

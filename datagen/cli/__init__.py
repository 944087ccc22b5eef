"""The ``pref-gen`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.base.commands import Command, run
from datagen.cli import datasets, episodes, labels

JOBS: dict[str, dict[str, Command]] = {
    "Get episodes": {
        "import": episodes.import_source,
        "gym": episodes.gym,
        "metaworld": episodes.metaworld,
        "maniskill": episodes.maniskill,
        "simulate": episodes.simulate,
    },
    "Get labels": {
        "propose": labels.propose,
        "label": labels.label,
        "annotate": labels.annotate,
        "merge": labels.merge,
        "reasons": labels.reasons,
        "ranking": labels.ranking,
    },
    "Check a dataset": {
        "inspect": datasets.inspect,
        "validate": datasets.validate,
        "audit": datasets.audit,
        "repair": datasets.repair,
    },
    "Share it": {"export": datasets.export, "card": datasets.card, "push": datasets.push},
    "Check this machine": {"doctor": datasets.doctor},
}


def main() -> None:
    run("pref-gen", "Make, label and check robot preference datasets. Then learn from them with pref-train.", JOBS)

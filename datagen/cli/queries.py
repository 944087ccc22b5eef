"""``pref-gen propose`` and ``pref-gen merge``: what comes before people judge, and after."""

from collections import Counter
from typing import Annotated

import typer

import annotators
from annotators.settings import ProposeSettings
from data_cards.base.commands import JsonFlag, with_settings
from data_cards.base.console import print_json, print_table
from datagen.cli.annotate import print_label_set
from datagen.cli.options import Folder


@with_settings(ProposeSettings)
def propose(folder: Folder, settings: ProposeSettings, json: JsonFlag = False) -> None:
    """Draw pairs of segments for people or a teacher to judge."""
    from annotators.queries import proposed
    from data_cards.store.reader import judging_advice

    with proposed(folder, settings) as dataset:
        counts = Counter((split, query.task) for split in dataset.splits for query in dataset.queries(split))
        rows = [{"split": split, "task": task, "queries": count} for (split, task), count in counts.items()]
        if json:
            print_json({"path": str(dataset.root), "queries": rows})
        else:
            print_table("Queries", ["split", "task", "queries"], (list(row.values()) for row in rows))
            print(judging_advice(dataset))


def merge(
    folder: Folder,
    labels: Annotated[str, typer.Option(help="The label sets to join, separated by commas.")],
    name: Annotated[str, typer.Option(help="The new label set.")],
    final: Annotated[str | None, typer.Option(help="A set that overrules those wherever it has a label.")] = None,
    json: JsonFlag = False,
) -> None:
    """Join label sets into soft labels, and report how each labeller agrees with the others."""
    dataset = annotators.merge_labels(folder, name, labels, final=final)
    agreement = dataset.manifest.label_sets[name].settings["agreement"]
    if json:
        print_json({"path": str(dataset.root), "labels": name, "agreement": agreement})
        return
    rows = [(voter, *found.values()) for voter, found in agreement.items()]
    print_table(
        "Agreement with the others, where both name a winner", ["labels", "pairs", "compared", "agreement"], rows
    )
    print_label_set(dataset, name, json=False)

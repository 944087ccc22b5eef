"""What a card says of the vision-language models that gave labels or reasons."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from data_cards.audit.report import AuditReport
from data_cards.audit.tables import Table
from data_cards.format.manifest import Manifest

SHOWN_APART = ("model", "revision", "prompt", "calls", "unparsed", "unanswered", "earlier_runs")
"""The settings of a model's set that have a section of their own."""


class ModelRuns(NamedTuple):
    table: Table
    prompts: Mapping[str, list[str]]
    """Each prompt, and the label sets that it made."""


def model_runs(manifest: Manifest) -> ModelRuns:
    rows: list[tuple[Any, ...]] = []
    prompts: dict[str, list[str]] = {}
    for name, info in manifest.label_sets.items():
        for run in [*info.settings.get("earlier_runs", ()), info.settings] if info.asked_model else ():
            gave = "reasons" if run.get("reasons_only") else "labels and reasons"
            rows.append((name, gave, *map(run.get, ("model", "revision", "calls", "unparsed", "unanswered"))))
            if name not in (users := prompts.setdefault(str(run.get("prompt")), [])):
                users.append(name)
    header = ("label set", "asked for", "model", "revision", "calls", "replies unparsed", "pairs left without")
    return ModelRuns(Table("", header, rows), prompts)


def model_labelled(manifest: Manifest, audit: AuditReport) -> set[str]:
    """The label sets in which a model had a say in any label, also through a copy or a merge."""
    found = {trust.labels for trust in audit.models}
    for name, info in manifest.label_sets.items():
        taken = [*info.settings.get("merged", ()), *[info.settings.get("labels")] * info.keeps_labels]
        if info.origin == "model" or found.intersection(taken):
            found.add(name)
    return found

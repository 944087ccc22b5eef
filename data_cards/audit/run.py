"""``pref-gen audit``."""

import os
from collections.abc import Collection

from data_cards.audit import findings as words
from data_cards.audit.cues import PROBES
from data_cards.audit.design import design_of
from data_cards.audit.report import Agreement, AuditReport, Balance, Cue, Overlap
from data_cards.audit.task import TaskAudit
from data_cards.audit.trust import TrustCounter
from data_cards.base.errors import unknown_name
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.task_reader import TaskReader

_LEVELS = ("problem", "warning", "note")


def audit_dataset(source: Dataset | str | os.PathLike[str], *, intended: Collection[str] = ()) -> AuditReport:
    """Look for leaks, overlap between splits and side bias, in each task and label set.

    ``intended`` names attributes and probes that are meant to predict the label, and so are no leak.
    """
    return audit_changes(TaskReader(as_dataset(source)), [intended] if isinstance(intended, str) else intended)


def audit_changes(reader: TaskReader, intended: Collection[str] = ()) -> AuditReport:
    """The same report, for which only what the reader's memo lacks is measured."""
    dataset = reader.dataset
    design = design_of(dataset.manifest, intended)
    balance: list[Balance] = []
    cues: list[Cue] = []
    overlap: list[Overlap] = []
    agreement: list[Agreement] = []
    trust = TrustCounter(dataset.manifest.label_sets)
    names = set(PROBES)
    for task in (TaskAudit(reader, name, design) for name in reader.tasks):
        episodes = task.episodes()
        names.update(episodes.attributes)
        overlap += episodes.overlap
        for labels in task.label_sets():
            balance += labels.balance
            cues += labels.cues
        trust.add(task)
        agreement += task.agreement()
    for name in set(intended) - names:
        raise unknown_name("attribute or probe", name, names)
    balance.sort(key=lambda row: dataset.label_sets.index(row.labels))
    cues.sort(key=lambda cue: dataset.label_sets.index(cue.labels))
    models = list(trust.results())
    findings = [
        *words.cue_findings(cues),
        *words.overlap_findings(overlap, design),
        *words.side_findings(balance),
        *words.label_findings(balance, agreement),
        *words.model_findings(models),
    ]
    findings.sort(key=lambda finding: _LEVELS.index(finding.level))
    passed = all(finding.level != "problem" for finding in findings)
    return AuditReport(passed, words.verdict(findings, cues), findings, balance, cues, overlap, agreement, models)

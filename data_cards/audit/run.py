"""``pref-gen audit``."""

import itertools
import os
from collections.abc import Collection

from data_cards.audit import findings as words
from data_cards.audit.counts import count_agreement, count_balance, count_overlap
from data_cards.audit.cues import PROBES, measure_cues
from data_cards.audit.design import design_of
from data_cards.audit.evidence import gather
from data_cards.audit.report import Agreement, AuditReport, Balance, Cue, Overlap
from data_cards.audit.trust import TrustCounter
from data_cards.base.errors import unknown_name
from data_cards.store.reader import Dataset, as_dataset

_LEVELS = ("problem", "warning", "note")


def audit_dataset(source: Dataset | str | os.PathLike[str], *, intended: Collection[str] = ()) -> AuditReport:
    """Look for leaks, overlap between splits and side bias, in each task and label set.

    ``intended`` names attributes and probes that are meant to predict the label, and so are no leak.
    """
    dataset = as_dataset(source)
    intended = [intended] if isinstance(intended, str) else intended
    design = design_of(dataset.manifest, intended)
    balance: list[Balance] = []
    cues: list[Cue] = []
    overlap: list[Overlap] = []
    agreement: list[Agreement] = []
    trust = TrustCounter(dataset.manifest.label_sets)
    names = set(PROBES)
    for task in dataset.tasks():
        found = {s: gather(dataset, task, s, design) for s in dataset.splits if task in dataset.tasks(s)}
        names.update(name for part in found.values() for episode in part.episodes for name in episode.scene)
        if "train" in found:
            train = found["train"].episodes
            overlap += [count_overlap(task, s, part.episodes, train) for s, part in found.items() if s != "train"]
        outcomes = {}
        for labels in dataset.label_sets:
            by_split = {split: part.judged[labels] for split, part in found.items() if part.judged[labels]}
            balance += [count_balance(labels, task, split, judged) for split, judged in by_split.items()]
            cues += measure_cues(labels, task, dataset.manifest.tasks[task], by_split, design)
            outcomes[labels] = list(itertools.chain.from_iterable(by_split.values()))
        trust.add(outcomes)
        for one, other in itertools.combinations(outcomes, 2):
            agreement += filter(None, [count_agreement(task, one, other, outcomes[one], outcomes[other])])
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

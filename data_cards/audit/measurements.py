"""``pref-gen audit``. A task's measurements are taken again only when a shard that they rest on has changed."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from data_cards.audit.agreement import model_trust, set_agreement
from data_cards.audit.cues import PROBES, measure_cues
from data_cards.audit.evidence import EpisodeFacts, Evidence, Judged, gather, side
from data_cards.audit.report import AuditReport, Balance, Cue, Overlap, conclude
from data_cards.base.errors import unknown_name
from data_cards.format.facts import Facts
from data_cards.format.folders import label_config
from data_cards.format.manifest import TaskInfo
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.task_reader import TaskReader, key_of

_OfEpisodes = tuple[list[str], list[Overlap]]
"""The names of a task's attributes, and its overlap."""
_OfLabels = tuple[list[Balance], list[Cue]]


def audit_dataset(source: Dataset | str | os.PathLike[str], *, intended: Collection[str] = ()) -> AuditReport:
    """Look for leaks, overlap between splits and side bias, in each task and label set.

    ``intended`` names attributes and probes that are meant to predict the label, so they are not reported as leaks.
    """
    return audit_changes(TaskReader(as_dataset(source)), [intended] if isinstance(intended, str) else intended)


def audit_changes(reader: TaskReader, intended: Collection[str] = ()) -> AuditReport:
    """As :func:`audit_dataset`, but measurements that the reader's memo holds are reused."""
    manifest, label_sets = reader.dataset.manifest, reader.dataset.label_sets
    causes = sorted({*intended, *manifest.intended, *manifest.facts.causes})
    facts = manifest.facts.model_copy(update={"causes": causes})
    names, overlap, by_task = set(PROBES), list[Overlap](), []
    for task in reader.tasks:
        (attributes, shared), by_labels = _measure_task(reader, task, facts)
        names.update(attributes)
        overlap += shared
        by_task.append(by_labels)
    if unknown := set(intended) - names:
        raise unknown_name("attribute or probe", min(unknown), names)
    measured = [found[labels] for labels in label_sets for found in by_task]
    balance, cues = [row for rows, _ in measured for row in rows], [cue for _, rows in measured for cue in rows]
    agreement = [row for task in reader.tasks for row in set_agreement(reader, task)]
    return conclude(balance, cues, overlap, agreement, list(model_trust(reader)), facts.fresh_layouts)


def _measure_task(reader: TaskReader, task: str, facts: Facts) -> tuple[_OfEpisodes, dict[str, _OfLabels]]:
    memo, info = reader.memo, reader.dataset.manifest.tasks[task]
    key = key_of("task", facts.model_dump_json(), task, info.model_dump_json(), reader.checksums("episodes", task))
    keys = {name: key_of(key, name, reader.checksums(label_config(name), task)) for name in reader.dataset.label_sets}
    new_sets = [name for name in keys if not memo.has(keys[name])]
    # One pass over the episodes serves all that has to be measured.
    splits = reader.splits(task) if new_sets or not memo.has(key) else []
    found = {split: gather(reader, task, split, facts, new_sets, all_episodes=not memo.has(key)) for split in splits}
    by_labels = {
        name: memo.get(keys[name], _OfLabels, partial(_measure_labels, name, task, info, facts, found)) for name in keys
    }
    return memo.get(key, _OfEpisodes, partial(_measure_episodes, task, found)), by_labels


def _measure_episodes(task: str, found: Mapping[str, Evidence]) -> _OfEpisodes:
    names = sorted({name for part in found.values() for episode in part.episodes for name in episode.scene})
    others = [split for split in found if split != "train" and "train" in found]
    return names, [_overlap(task, split, found[split].episodes, found["train"].episodes) for split in others]


def _measure_labels(labels: str, task: str, info: TaskInfo, facts: Facts, found: Mapping[str, Evidence]) -> _OfLabels:
    """Each aspect is measured as a set of its own, ``labels/aspect``, since a pair's winners may differ."""
    sets: dict[str, dict[str, list[Judged]]] = {}
    for split, part in found.items():
        for item in part.judged[labels]:
            sets.setdefault(f"{labels}/{item.aspect}" if item.aspect else labels, {}).setdefault(split, []).append(item)
    balance = [_balance(name, task, split, judged) for name in sets for split, judged in sets[name].items()]
    return balance, [cue for name in sets for cue in measure_cues(name, task, info, sets[name], facts)]


def _overlap(task: str, split: str, episodes: Sequence[EpisodeFacts], train: Sequence[EpisodeFacts]) -> Overlap:
    ids, starts = {episode.episode_id for episode in train}, {episode.start for episode in train}
    seen = np.isin(np.concatenate([e.runs for e in episodes]), np.concatenate([e.runs for e in train]))
    parts = np.split(seen, np.cumsum([len(episode.runs) for episode in episodes])[:-1])
    shared = sum(bool(part.any()) or e.episode_id in ids for e, part in zip(episodes, parts, strict=True))
    return Overlap(task, split, len(episodes), shared, sum(episode.start in starts for episode in episodes))


def _balance(labels: str, task: str, split: str, judged: Sequence[Judged]) -> Balance:
    first_votes: dict[tuple[bytes, bytes], int] = {}
    contradictions = 0
    advantages = []
    for item in judged:
        a, b, vote = item.a.content, item.b.content, side(item.label)
        if a > b:  # So that it does not matter which segment was shown as a.
            a, b, vote = b, a, -vote
        contradictions += first_votes.setdefault((a, b), vote) * vote < 0
        if (key := item.reason_key or "") in item.a.amounts and item.label != 0.5:
            advantages.append((item.a.amounts[key] - item.b.amounts[key]) * (item.label - 0.5))
    return Balance(
        labels,
        task,
        split,
        pairs=len(judged),
        a_wins=sum(item.label > 0.5 for item in judged),
        b_wins=sum(item.label < 0.5 for item in judged),
        ties=sum(item.label == 0.5 for item in judged),
        duplicates=len(judged) - len(first_votes),
        contradictions=contradictions,
        reasons_checked=len(advantages),
        reasons_not_favoring=sum(advantage <= 0 for advantage in advantages),
    )

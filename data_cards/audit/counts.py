"""The audit's plain counts: sides, duplicates, reasons, overlap and agreement."""

from collections.abc import Iterator, Sequence

import numpy as np

from data_cards.audit.evidence import EpisodeFacts, Judged
from data_cards.audit.report import Agreement, Balance, Overlap

_Comparison = tuple[bytes, bytes]


def count_balance(labels: str, task: str, split: str, judged: Sequence[Judged]) -> Balance:
    first_votes: dict[_Comparison, int] = {}
    contradictions = 0
    advantages = []
    for item in judged:
        comparison, vote = _vote(item)
        contradictions += first_votes.setdefault(comparison, vote) * vote < 0
        if (key := item.pair.reason_key or "") in item.a.amounts and item.pair.label != 0.5:
            advantages.append((item.a.amounts[key] - item.b.amounts[key]) * (item.pair.label - 0.5))
    return Balance(
        labels,
        task,
        split,
        pairs=len(judged),
        a_wins=sum(item.pair.label > 0.5 for item in judged),
        b_wins=sum(item.pair.label < 0.5 for item in judged),
        ties=sum(item.pair.label == 0.5 for item in judged),
        duplicates=len(judged) - len(first_votes),
        contradictions=contradictions,
        reasons_checked=len(advantages),
        reasons_not_favoring=sum(advantage <= 0 for advantage in advantages),
    )


def count_overlap(task: str, split: str, episodes: Sequence[EpisodeFacts], train: Sequence[EpisodeFacts]) -> Overlap:
    ids, starts = {episode.episode_id for episode in train}, {episode.start for episode in train}
    seen = np.isin(np.concatenate([e.runs for e in episodes]), np.concatenate([e.runs for e in train]))
    parts = np.split(seen, np.cumsum([len(episode.runs) for episode in episodes])[:-1])
    shared = sum(bool(part.any()) or e.episode_id in ids for e, part in zip(episodes, parts, strict=True))
    return Overlap(task, split, len(episodes), shared, sum(episode.start in starts for episode in episodes))


def count_agreement(
    task: str, labels: str, other: str, ours: Sequence[Judged], theirs: Sequence[Judged]
) -> Agreement | None:
    if not (shared := list(shared_votes(ours, theirs))):
        return None
    x, y = np.array(shared).T
    decided = x * y != 0
    chance = sum(float((x == vote).mean() * (y == vote).mean()) for vote in (-1, 0, 1))
    agreement = float((x == y)[decided].mean()) if decided.any() else None
    kappa = (float((x == y).mean()) - chance) / (1 - chance) if chance < 1 else None
    return Agreement(labels, task, other, len(shared), int(decided.sum()), agreement, kappa)


def shared_votes(ours: Sequence[Judged], theirs: Sequence[Judged]) -> Iterator[tuple[int, int]]:
    """Two label columns joined on ``pair_id``, and then the other rows on their segments, turned to our sides."""
    by_id, known = {item.pair.pair_id: item for item in theirs}, {item.pair.pair_id for item in ours}
    others = {(item.a.content, item.b.content): item for item in theirs if item.pair.pair_id not in known}
    for item in ours:
        if match := by_id.get(item.pair.pair_id) or others.pop((item.a.content, item.b.content), None):
            yield _side(item), _side(match)
        elif match := others.pop((item.b.content, item.a.content), None):
            yield _side(item), -_side(match)


def _side(item: Judged) -> int:
    return (item.pair.label > 0.5) - (item.pair.label < 0.5)


def _vote(item: Judged) -> tuple[_Comparison, int]:
    """A comparison's outcome, in a form that does not depend on which segment was shown as a."""
    a, b = item.a.content, item.b.content
    return ((a, b), _side(item)) if a <= b else ((b, a), -_side(item))

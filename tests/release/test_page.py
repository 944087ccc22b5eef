"""The page, on a journal that the release began."""

import numpy as np

import annotators
import data_cards


def grey(segment):
    return np.full((segment.length + 1, 16, 16, 3), 128, np.uint8)


def answers():
    return {p.pair_id: (p.label, p.reason) for p in data_cards.open_dataset("imported").pairs(labels="ann")}


def test_a_persons_journal_is_published_whole(stored):
    journal, before = stored / "imported/journals/ann.jsonl", answers()
    more = b'{"pair_id":"p41d15cbff17666b2f20","choice":"b","left":"b","time":"2026-12-27T10:05:00.000+00:00"}\n'
    journal.write_bytes(begun := journal.read_bytes() + more)
    with annotators.labelling_page("imported", "ann", annotators.LabelSettings(port=0), render=grey):
        pass
    assert journal.read_bytes() == begun
    assert answers() == before | {"p41d15cbff17666b2f20": (0, None)}

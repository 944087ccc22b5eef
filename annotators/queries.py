"""``pref-gen propose``: pairs of segments that nobody has judged yet."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from annotators.label_sets import Source, edit_labels, only_once, open_folder
from annotators.pairs import all_segments, possible_pairs, random_queries
from annotators.segments import Segment
from annotators.settings import ProposeSettings
from annotators.teachers.teacher import unjudged
from data_cards import Dataset, Episode, PrefkitError, Query, TaskInfo
from data_cards.base.console import notice
from data_cards.base.seeds import random_stream
from data_cards.base.settings import known_tasks
from data_cards.format.folders import QUERIES
from data_cards.format.schema import encode_queries

_EVAL_SHARE = 4


def propose(source: Source, settings: ProposeSettings) -> Dataset:
    """Add queries, each within one task and split and from two episodes. Those that the dataset has are kept."""
    with proposed(source, settings) as dataset:
        return dataset


@contextmanager
def proposed(source: Source, settings: ProposeSettings) -> Iterator[Dataset]:
    """:func:`propose`, which counts as finished only when the block ends. Until then, a second call adds nothing."""
    dataset = open_folder(source)
    with only_once(dataset, QUERIES, settings.model_dump(mode="json")) as done:
        yield dataset if done else _add_queries(dataset, settings)


def _add_queries(dataset: Dataset, settings: ProposeSettings) -> Dataset:
    with edit_labels(dataset) as draft:
        dataset = draft.dataset
        tasks = known_tasks(settings.tasks or dataset.tasks(), dataset.tasks())
        queries = {split: dataset.queries(split) for split in dataset.splits}
        before = sum(map(len, queries.values()))
        if QUERIES in dataset.label_sets:
            raise PrefkitError(f"{dataset.root} has a label set called {QUERIES}, which would hide any queries.")
        for split in dataset.splits:
            episodes: dict[str, list[Episode]] = defaultdict(list)
            known: dict[str, list[Query]] = defaultdict(list)
            for episode in dataset.iter_episodes(split, tasks=tasks, arrays=()):
                episodes[episode.task].append(episode)
            for query in queries[split]:
                known[query.task].append(query)
            if lone := sum(len(group) < 2 for group in episodes.values()):
                notice(
                    f"warning: {lone} tasks have one {split} episode. Importing with --instruction makes them one task."
                )
            for task, group in episodes.items():
                if len(group) > 1:
                    queries[split] += _draw(group, dataset.manifest.tasks[task], split, known[task], settings)
        if sum(map(len, queries.values())) == before:
            raise PrefkitError(
                f"{dataset.root} has no new pair to ask about. A pair needs two episodes of one task and split, each "
                "as long as --segment-length. Try a lower one."
            )
        for path in draft.manifest.shards(QUERIES):  # They are written again, so that all have the same columns.
            draft.remove_file(path)
        for split, rows in queries.items():
            if rows:
                draft.add_file(encode_queries(split, draft.next_index(QUERIES, split), rows))
    return draft.dataset


def _draw(
    episodes: Sequence[Episode], info: TaskInfo, split: str, known: Sequence[Query], settings: ProposeSettings
) -> list[Query]:
    task = episodes[0].task
    if (length := settings.steps) is None:
        segments = [Segment(episode, info, 0, len(episode)) for episode in episodes]
    else:
        segments = all_segments(episodes, info, length, max(length // 4, 1))
        if short := sum(len(episode) < length for episode in episodes):
            notice(f"warning: {short} of {len(episodes)} {split} episodes of {task} are too short for a segment.")
    usual = settings.pairs if split == "train" else -(-settings.pairs // _EVAL_SHARE)
    wanted = usual if split == "train" or settings.eval_pairs is None else settings.eval_pairs
    rng, taken = random_stream(settings.seed, split, task, "queries", len(known)), {q.content_id() for q in known}
    drawn = random_queries(segments, min(wanted + len(known), possible_pairs(segments)), rng)
    queries = (unjudged(a, b, "") for a, b in drawn if not taken or unjudged(b, a, "").pair_id not in taken)
    new = list[Query](itertools.islice((query for query in queries if query.pair_id not in taken), wanted))
    if len(new) < wanted:
        notice(f"The {split} episodes of {task} make only {len(new)} new pairs, fewer than {wanted}.")
    return new

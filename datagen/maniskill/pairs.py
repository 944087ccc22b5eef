"""Pairs of the two episodes of each layout. The one that handles the larger cube wins."""

from collections.abc import Iterable, Iterator

from data_cards.base.seeding import random_stream
from data_cards.format.records import Episode, Pair
from datagen.maniskill.tasks import REASON, REASON_KEY, SEGMENT_LENGTH, TASKS

ANNOTATOR = "larger-cube"


def layout_pairs(episodes: Iterable[Episode]) -> Iterator[Pair]:
    """One pair for each layout. Sides and starts follow from its seed, so twins get the same ones."""
    stream = iter(episodes)
    for both in zip(stream, stream, strict=True):
        rng = random_stream("pair", both[0].seed or 0)
        a, b = both if rng.random() < 0.5 else both[::-1]
        start_a, start_b = (int(rng.integers(len(episode) - SEGMENT_LENGTH + 1)) for episode in (a, b))
        yield Pair(
            task=a.task,
            instruction=TASKS[a.task].instruction,
            episode_a=a.episode_id,
            start_a=start_a,
            episode_b=b.episode_id,
            start_b=start_b,
            length=SEGMENT_LENGTH,
            label=float(a.attributes["target"] == "large"),
            reason=REASON,
            reason_key=REASON_KEY,
            annotator=ANNOTATOR,
        )

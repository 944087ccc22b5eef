"""Pairs of the two episodes of each layout. The one that handles the larger cube wins, or in twins the red one."""

from collections.abc import Iterable, Iterator

from data_cards.base.seeding import random_stream
from data_cards.format.records import Episode, Pair
from datagen.maniskill.confounds import COLOR
from datagen.maniskill.tasks import REASON, REASON_KEY, SEGMENT_LENGTH, TASKS
from datagen.maniskill.variants import Variant

RED_KEY = "red"
REASON_ATTRIBUTES = {REASON_KEY: {"target": "large"}, RED_KEY: {COLOR.cue: "red"}}
"""What is true of the episode that each reason favours."""
_WORDINGS = {
    REASON_KEY: (
        REASON,
        "it handles the bigger cube",
        "it chose the large one",
        "its cube is the greater in size",
        "it goes for the big block",
        "the other cube is too small",
    ),
    RED_KEY: (
        "the cube is red",
        "it handles the red cube",
        "it chose the red one",
        "its cube is red in colour",
        "it goes for the red block",
        "the other cube is blue",
    ),
}


def annotator_of(variant: Variant) -> str:
    return "stated-cause" if variant.cause else "larger-cube"


def layout_pairs(episodes: Iterable[Episode], variant: Variant) -> Iterator[Pair]:
    """One pair for each layout. Sides and starts follow from its seed, so twins get the same ones."""
    stream = iter(episodes)
    for both in zip(stream, stream, strict=True):
        rng = random_stream("pair", both[0].seed or 0)
        a, b = both if rng.random() < 0.5 else both[::-1]
        start_a, start_b = (int(rng.integers(len(episode) - SEGMENT_LENGTH + 1)) for episode in (a, b))
        by_color = rng.random() < 0.5 if a.task in variant.anchors else variant.cause == "color"
        key = RED_KEY if by_color else REASON_KEY
        yield Pair(
            task=a.task,
            instruction=variant.instruction(TASKS[a.task]),
            episode_a=a.episode_id,
            start_a=start_a,
            episode_b=b.episode_id,
            start_b=start_b,
            length=SEGMENT_LENGTH,
            label=float(REASON_ATTRIBUTES[key].items() <= a.attributes.items()),
            reason=variant.worded(_WORDINGS[key][rng.integers(len(_WORDINGS[key])) if variant.cause else 0]),
            reason_key=key,
            annotator=annotator_of(variant),
        )

"""The benchmark's variants: which cue is tied to the larger cube, and what decides a pair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from data_cards.base.seeding import random_stream
from data_cards.format.records import Episode, Pair
from datagen.maniskill.scenes import COLOR, CONFOUNDS, Confound, Scene
from datagen.maniskill.tasks import (
    NEUTRAL_INSTRUCTIONS,
    REASON,
    REASON_KEY,
    SEGMENT_LENGTH,
    TASKS,
    Cause,
    Color,
    Cue,
    Task,
)

_TWINS_COLOR: Color = "red"


@dataclass(frozen=True)
class Variant:
    """With its defaults, the paper's benchmark."""

    cue: Cue = "color"
    cause: Cause | None = None
    """What decides the pairs of the tasks that are no anchors. Only their reasons say so."""
    anchors: tuple[str, ...] = ()

    @property
    def confound(self) -> Confound[Any]:
        return CONFOUNDS[self.cue]

    def usual(self, task: Task) -> str:
        """The larger cube's value of the cue, in a task's training and validation."""
        return _TWINS_COLOR if self.cause else self.confound.usual(task)

    def scene(self, value: Any, seed: int) -> Scene:
        """The one in which the larger cube has this ``value`` of the cue. A coin decides a colour that is no cue."""
        if self.cue == "color":
            return Scene(value)
        color = COLOR.values[random_stream("color", seed).integers(2)]
        return Scene(color, side=value) if self.cue == "position" else Scene(color, shape=value)

    def instruction(self, task: Task) -> str:
        return self.worded(NEUTRAL_INSTRUCTIONS[task.name] if self.cause else task.instruction)

    def worded(self, sentence: str) -> str:
        return sentence.replace("cube", "block") if self.cue == "shape" else sentence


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

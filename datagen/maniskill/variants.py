"""The benchmark's variants: which cue is tied to the larger cube, and what decides a pair."""

from dataclasses import dataclass, replace
from typing import Any

from data_cards.base.seeding import random_stream
from datagen.maniskill.confounds import COLOR, CONFOUNDS, POSITION, SHAPE, Confound
from datagen.maniskill.layouts import Layout
from datagen.maniskill.tasks import NEUTRAL_INSTRUCTIONS, Cause, Color, Cue, Shape, Side, Task

_TWINS_COLOR: Color = "red"


@dataclass(frozen=True)
class Scene:
    """What the larger cube is like. The smaller one is the opposite in each respect that is given."""

    color: Color
    side: Side | None = None
    shape: Shape | None = None

    @property
    def attributes(self) -> dict[str, Any]:
        values = {COLOR.attribute: self.color, POSITION.attribute: self.side, SHAPE.attribute: self.shape}
        return {name: value for name, value in values.items() if value}

    def arranged(self, layout: Layout) -> Layout:
        """``layout``, with its two places exchanged if that puts the larger cube on its side."""
        large, small = layout.places["large"], layout.places["small"]
        if self.side in (None, "left" if large.y > small.y else "right"):
            return layout
        return replace(layout, places={"large": small, "small": large})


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

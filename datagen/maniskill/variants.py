"""The benchmark's variants: which cue is tied to the larger cube, and what decides a pair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from data_cards.base.seeds import random_stream
from data_cards.format.records import Episode, Pair
from datagen.maniskill.scenes import Layout, Scene
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import SEGMENT_LENGTH, TASKS, Cause, Cue, Size, Task


@dataclass(frozen=True)
class Confound:
    """A property of which each cube has one of two ``values``. A swapped twin exchanges them."""

    attribute: str
    """The episode's attribute that holds the larger cube's value."""
    cue: str
    """The audit's name for the handled cube's value."""
    values: tuple[str, str]
    """The larger cube's usual value in the tasks in which it is usually red, and in the others."""
    description: str

    def swapped(self, value: str) -> str:
        return self.values[1 - self.values.index(value)]

    def of_cube(self, large: str, size: Size) -> str:
        return large if size == "large" else self.swapped(large)


COLOR = Confound("large_color", "target_color", ("red", "blue"), "the colour of the cube that an episode handles")
POSITION = Confound(
    "large_side", "target_side", ("left", "right"), "the side of the robot on which an episode's cube stands"
)
SHAPE = Confound("large_shape", "target_shape", ("round", "square"), "the shape of the block that an episode handles")

LARGER, RED = "larger", "red"
REASON_ATTRIBUTES = {LARGER: {"target": "large"}, RED: {COLOR.cue: "red"}}
"""What is true of the episode that each reason favours."""
_WORDINGS = {
    LARGER: (
        "the cube is larger",
        "it handles the bigger cube",
        "it chose the large one",
        "its cube is the greater in size",
        "it goes for the big block",
        "the other cube is too small",
    ),
    RED: (
        "the cube is red",
        "it handles the red cube",
        "it chose the red one",
        "its cube is red in colour",
        "it goes for the red block",
        "the other cube is blue",
    ),
}


@dataclass(frozen=True)
class Variant:
    """With its defaults, the paper's benchmark."""

    cue: Cue = "color"
    cause: Cause | None = None
    """What decides the pairs of the tasks that are no anchors. Only their reasons say so."""
    anchors: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: ManiSkillSettings) -> Self:
        return cls(settings.cue, settings.cause, settings.anchors or ())

    @property
    def confound(self) -> Confound:
        return {"color": COLOR, "position": POSITION, "shape": SHAPE}[self.cue]

    @property
    def annotator(self) -> str:
        return "stated-cause" if self.cause else "larger-cube"

    def usual(self, task: Task) -> str:
        """The larger cube's value of the cue, in a task's training and validation."""
        return "red" if self.cause else self.confound.values[COLOR.values.index(task.large_color)]

    def values(self, task: Task, pairs: int, share: float, seed: int) -> list[str]:
        """That value in each pair: the usual one in ``share`` of them. A lower share swaps more of the same pairs."""
        usual, count = self.usual(task), round((0.5 if task.name in self.anchors else share) * pairs)
        ranks = random_stream("confound", seed, task.name).permutation(pairs)
        return [usual if rank < count else self.confound.swapped(usual) for rank in ranks]

    def scene(self, layout: Layout, value: str, seed: int) -> Scene:
        """The one in which the larger cube has this ``value`` of the cue. A coin decides a colour that is no cue."""
        large, small = layout.places["large"], layout.places["small"]
        if self.cue == "position" and (value == "left") != (large.y > small.y):
            layout = replace(layout, places={"large": small, "small": large})
        coin = COLOR.values[random_stream("color", seed).integers(2)]
        return Scene(seed, layout, {COLOR.attribute: coin} | {self.confound.attribute: value})

    def instruction(self, task: Task) -> str:
        return self._worded(f"{task.verb} a cube" if self.cause else f"{task.verb} the larger cube")

    def pairs(self, episodes: Iterable[Episode]) -> Iterator[Pair]:
        """One pair of each layout's two episodes. Sides and starts follow from its seed, so twins get the same ones."""
        stream = iter(episodes)
        for both in zip(stream, stream, strict=True):
            rng = random_stream("pair", both[0].seed or 0)
            a, b = both if rng.random() < 0.5 else both[::-1]
            start_a, start_b = (int(rng.integers(len(episode) - SEGMENT_LENGTH + 1)) for episode in (a, b))
            by_color = rng.random() < 0.5 if a.task in self.anchors else self.cause == "color"
            key = RED if by_color else LARGER
            yield Pair(
                task=a.task,
                instruction=self.instruction(TASKS[a.task]),
                episode_a=a.episode_id,
                start_a=start_a,
                episode_b=b.episode_id,
                start_b=start_b,
                length=SEGMENT_LENGTH,
                label=float(REASON_ATTRIBUTES[key].items() <= a.attributes.items()),
                reason=self._worded(_WORDINGS[key][rng.integers(len(_WORDINGS[key])) if self.cause else 0]),
                reason_key=key,
                annotator=self.annotator,
            )

    def _worded(self, sentence: str) -> str:
        return sentence.replace("cube", "block") if self.cue == "shape" else sentence

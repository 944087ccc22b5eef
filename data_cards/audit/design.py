"""What a generator built into its data on purpose, which the audit must not mistake for a fault."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from data_cards.manifest import Manifest

_OTHER_COLOR = {"red": "blue", "blue": "red"}


@dataclass(frozen=True)
class Design:
    intended: frozenset[str]
    """Cues that are meant to predict the label."""
    color_swap: bool
    """Whether this is the colour-swap benchmark, whose paired episodes differ in nothing but the cube."""
    fresh_layouts: bool
    """Whether each split is promised start layouts of its own."""

    def is_confound(self, cue: str) -> bool:
        return self.color_swap and cue == "target_color"

    def scene(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """An episode's attributes, and in the colour-swap benchmark the colour of the cube that it handles."""
        color = attributes.get("large_color")
        if not self.color_swap or color not in _OTHER_COLOR:
            return attributes
        return {**attributes, "target_color": color if attributes.get("target") == "large" else _OTHER_COLOR[color]}

    def reason_amounts(self, attributes: Mapping[str, Any]) -> dict[str, float]:
        """How much an episode has of each reason that is no reward term."""
        return {"larger": float(attributes.get("target") == "large")} if self.color_swap else {}


def design_of(manifest: Manifest, intended: Collection[str]) -> Design:
    generator = manifest.generator
    color_swap = generator.name == "maniskill"
    declared = {*intended, *manifest.intended, *(["target"] if color_swap else [])}
    return Design(frozenset(declared), color_swap, fresh_layouts=generator.name in ("maniskill", "metaworld"))

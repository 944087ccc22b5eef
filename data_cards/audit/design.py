"""What a generator built into its data on purpose, which the audit must not mistake for a fault."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from data_cards.format.facts import Facts
from data_cards.format.manifest import Manifest


@dataclass(frozen=True)
class Design:
    intended: frozenset[str]
    """Cues that are meant to predict the label."""
    facts: Facts

    def is_confound(self, cue: str) -> bool:
        return self.facts.confound is not None and cue == self.facts.confound.cue

    def scene(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """An episode's attributes, with the confound that follows from them."""
        confound = self.facts.confound
        if confound is None or (value := confound.value(attributes)) is None:
            return attributes
        return {**attributes, confound.cue: value}

    def reason_amounts(self, attributes: Mapping[str, Any]) -> dict[str, float]:
        """How much an episode has of each reason that is no reward term."""
        return {key: float(true.items() <= attributes.items()) for key, true in self.facts.reason_attributes.items()}


def design_of(manifest: Manifest, intended: Collection[str]) -> Design:
    return Design(frozenset({*intended, *manifest.intended, *manifest.facts.causes}), manifest.facts)

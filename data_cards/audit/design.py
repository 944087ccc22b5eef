"""What a generator built into its data on purpose, which the audit must not mistake for a fault."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_cards.format.facts import Facts
from data_cards.format.manifest import Manifest
from data_cards.format.records import SOURCE_INDEX, Floats

_MAX_ACTIONS = 256


@dataclass(frozen=True)
class Design:
    intended: frozenset[str]
    """Cues that are meant to predict the label."""
    facts: Facts

    def is_confound(self, cue: str) -> bool:
        return self.facts.confound is not None and cue == self.facts.confound.cue

    def scene(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        """An episode's attributes, with the confound that follows from them. Its number in a source is no cue."""
        attributes = {name: value for name, value in attributes.items() if name != SOURCE_INDEX}
        confound = self.facts.confound
        if confound is None or (value := confound.value(attributes)) is None:
            return attributes
        return {**attributes, confound.cue: value}

    def action_names(self, fields: Sequence[str]) -> Sequence[str]:
        """The columns of ``action_values``."""
        return [f"{fields[column]} = {choice}" for column, choice in self._choices] or fields

    def action_values(self, actions: Floats) -> Floats:
        """Discrete actions become a column each, since their numbers have no order."""
        if not self._choices:
            return actions
        columns, choices = np.transpose(self._choices)
        return np.equal(actions[:, columns], choices).astype(np.float32)

    @property
    def _choices(self) -> list[tuple[int, int]]:
        sizes = enumerate(self.facts.action_sizes or ())
        return [(column, choice) for column, size in sizes for choice in range(min(size, _MAX_ACTIONS))]

    def reason_amounts(self, attributes: Mapping[str, Any]) -> dict[str, float]:
        """How much an episode has of each reason that is no reward term."""
        return {key: float(true.items() <= attributes.items()) for key, true in self.facts.reason_attributes.items()}


def design_of(manifest: Manifest, intended: Collection[str]) -> Design:
    return Design(frozenset({*intended, *manifest.intended, *manifest.facts.causes}), manifest.facts)

"""What a dataset says about itself, so that nothing that reads it has to know who made it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    # Keys added by a later release survive an update made by this one.
    model_config = ConfigDict(extra="allow")


class GeneratorInfo(Record):
    name: str
    """What made the episodes. It is for people: a program reads ``facts``."""
    command: str | None = None
    """The command that makes the same rows again."""
    settings: dict[str, Any] = Field(default_factory=dict)
    counts: dict[str, int] = Field(default_factory=dict)
    """Events tallied while simulating, such as failed plans."""


class SimulatorInfo(Record):
    """How to build the environment again."""

    name: str
    """That of a built-in simulator, or a user's own as ``module:Class``."""
    title: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    """What the class is called with."""


class ConfoundInfo(Record):
    """A cue that is tied to the winner on purpose, and that ``test_swapped`` unties."""

    cue: str
    """Its name in the audit."""
    description: str
    sources: list[str]
    """The attributes of an episode that it follows from."""
    values: dict[str, str]
    """Its value for each of theirs, joined by spaces."""

    def value(self, attributes: Mapping[str, Any]) -> str | None:
        return self.values.get(" ".join(str(attributes.get(name)) for name in self.sources))


class Facts(Record):
    simulator: SimulatorInfo | None = None
    """``None`` for recordings."""
    known_units: bool = False
    """Whether observations are in metres and radians, and actions range over about ±1."""
    fresh_layouts: bool = False
    """Whether each split is promised start layouts of its own."""
    failures_redrawn: bool = False
    """Whether an episode that failed was replaced, so that the stored success says nothing of the policy."""
    leaking_fields: list[str] = Field(default_factory=list)
    """Observation fields that give the label away. A reward model sees them only on request."""
    matched_pairs: bool = False
    """Whether the episodes of a pair should differ in nothing but the cause, so that any other cue is a leak."""
    causes: list[str] = Field(default_factory=list)
    """Attributes that decide the label by design."""
    reason_attributes: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For a ``reason_key`` that is no reward term, the attributes of an episode of which it is true."""
    confound: ConfoundInfo | None = None
    suggested: dict[str, Any] = Field(default_factory=dict)
    """Training settings that suit this data, by name. They replace a method's default, and a flag replaces them."""
    tags: list[str] = Field(default_factory=list)
    """For the Hub."""
    licenses: list[str] = Field(default_factory=list)
    """Sentences on the licences of what made the data."""
    frames_license: str | None = None
    """A warning that holds where there are videos."""
    citations: list[str] = Field(default_factory=list)

"""What a model's answers depend on, and the calls that a pair takes."""

from dataclasses import dataclass
from typing import Any, Self

from annotators.settings import AnnotateSettings
from annotators.teachers.saved import Asked
from annotators.teachers.vlm.chat import public_name
from annotators.teachers.vlm.pictures import Pictures
from annotators.teachers.vlm.prompt import read_prompt
from data_cards.format.records import Pair


@dataclass(frozen=True)
class Setup:
    """Answers under two of these are never mixed in one run."""

    model: str
    served: bool
    prompt: str
    pictures: Pictures
    max_tokens: int
    explaining: bool
    camera: str | None

    @classmethod
    def of(cls, settings: AnnotateSettings) -> Self:
        given = settings.for_model
        return cls(
            public_name(settings.model or ""),
            settings.endpoint is not None,
            read_prompt(settings.prompt, explaining=settings.reasons_only),
            Pictures(given["frames"], given["frame_size"], bool(settings.grid)),
            given["max_tokens"],
            settings.reasons_only,
            settings.camera and settings.camera.strip().lower(),
        )

    @property
    def record(self) -> dict[str, Any]:
        """By the names of the flags."""
        shown = {"prompt": self.prompt, **vars(self.pictures), "max_tokens": self.max_tokens}
        shown |= {"camera": self.camera} if self.camera else {}
        return {"model": self.model, "endpoint": self.served, "reasons_only": self.explaining, **shown}

    def calls(self, pair: Pair) -> tuple[Asked, ...]:
        if self.explaining:
            return ("why a",) if pair.label > 0.5 else ("why b",)
        return "a first", "b first"

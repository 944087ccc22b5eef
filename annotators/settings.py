"""The flags of ``pref-gen propose``, ``annotate`` and ``label``, and those that generators share with them."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from data_cards.base import limits
from data_cards.base.errors import unknown_name
from data_cards.base.plugins import callable_name
from data_cards.base.settings import Seed, Settings, TaskNames, flag
from data_cards.format.folders import DEFAULT_LABELS

EXACT_TEACHER_NAMES = ("oracle", "regret", "policy-regret", "advantage")
IMPERFECT_TEACHERS: dict[str, dict[str, float]] = {
    "noisy": {"beta": 1.0},
    "myopic": {"discount": 0.9},
    "mistake": {"mistake_rate": 0.1},
    "skip": {"skip_threshold": 0.1},
    "equal": {"equal_threshold": 0.1},
}
"""B-Pref's teachers. Each is the oracle with one flaw."""
TEACHER_NAMES = (*EXACT_TEACHER_NAMES, *IMPERFECT_TEACHERS, "success", "aspects", "vlm")
MODEL_DEFAULTS: dict[str, Any] = {
    "frames": 4,
    "frame_size": 512,
    "max_tokens": 256,
    "device": "auto",
    "concurrency": 4,
    "retries": 6,
    "timeout": 300,
}
"""The vision-language teacher's. As fields they are ``None``, so that no other teacher's set records them."""
_SERVER_FLAGS = ("concurrency", "retries", "timeout")
_FLAWS = [name for flaws in IMPERFECT_TEACHERS.values() for name in flaws]
_TEACHERS_OF_FLAG = {
    **dict.fromkeys(("model", "endpoint", "prompt", "grid", "camera", *MODEL_DEFAULTS), ("vlm",)),
    **dict.fromkeys(_FLAWS, tuple(IMPERFECT_TEACHERS)),
    "aspects": ("aspects",),
}
_MOST_ASPECTS = 10
USUAL_SPACING = 32
"""The steps between the states at which the expert's values are measured."""


@functools.cache
def value_spacing(length: int, wanted: int = USUAL_SPACING) -> int:
    """The divisor of a segment's ``length`` that is nearest to ``wanted``."""
    return min((n for n in range(1, length + 1) if length % n == 0), key=lambda n: abs(math.log(n / wanted)))


def _names(given: Any, wanted: str) -> tuple[str, ...]:
    """The distinct names in a list, or between commas."""
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"takes {wanted}")
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _parse_aspects(given: Any) -> tuple[str, ...]:
    if not (names := _names(given, "names, and an aspect of your own as module:name")):
        raise ValueError("should name at least one aspect")
    return tuple(dict.fromkeys(name if ":" in name else name.lower() for name in names))


def aspect_name(text: str) -> str:
    """As it is stored: one word, in lower case."""
    return "_".join(text.casefold().split())


def _parse_named_aspects(given: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(aspect_name, _names(given, "words, with commas between them"))))
    if not 1 <= len(names) <= _MOST_ASPECTS:
        raise ValueError(f"takes 1 to {_MOST_ASPECTS} aspects, as in smooth,fast")
    for name in names:
        if not (name[0].isalnum() and name.isprintable() and len(name) <= 100) or re.search("[,;，、]", name):
            raise ValueError(f"takes a few words for each aspect, with commas between aspects, and not {name!r:.60}")
    return names


def _parse_two_sets(given: Any) -> tuple[str, ...]:
    if len(names := _names(given, "the names of label sets")) != 2:
        raise ValueError("takes two different label sets, separated by a comma")
    return names


def _parse_length(given: Any) -> str:
    if not re.fullmatch(r"episode|[1-9]\d{0,8}", text := str(given).strip().lower()):
        raise ValueError("should be a number of steps, or episode")
    return text


class ReasonSettings(Settings):
    reasons: Literal["softmax", "argmax", "none"] = Field(
        default="none", description="How the reward term behind each preference is chosen."
    )
    reason_temperature: float = Field(default=1.0, gt=0, description="The temperature of --reasons softmax.")
    reason_fraction: float = Field(default=1.0, ge=0, le=1, description="The share of pairs that get a reason.")

    @model_validator(mode="after")
    def _reason_flags_have_an_effect(self) -> Self:
        if self.reasons != "softmax" and self.reason_temperature != 1:
            raise ValueError("--reason-temperature has no effect here. Leave it out, or use --reasons softmax.")
        if self.reasons == "none" and self.reason_fraction != 1:
            raise ValueError("--reason-fraction has no effect without reasons. Add --reasons softmax or argmax.")
        return self


class QuestionSettings(Settings):
    """Which pairs are asked about, and in what order."""

    labels: str = Field(
        default=DEFAULT_LABELS,
        description="The label set whose pairs are asked about, or queries. "
        "Where there is no set called pairs, queries are the default.",
    )
    split: str | None = Field(default=None, description="Ask only about this split.")
    tasks: TaskNames | None = Field(default=None, description="Ask only about these tasks, separated by commas.")
    order: Path | None = Field(
        default=None,
        description="A file of pair ids to ask about in turn, as from pref-train rank.",
    )
    budget: int | None = Field(
        default=None, ge=1, le=limits.BUDGET, description="The most questions to ask, over all tasks. Skips count."
    )
    reasons_only: bool = Field(default=False, description="Keep every pair's label, and ask only for reasons.")
    seed: Seed = Field(default=0, description="The same seed gives the same random draws.")

    def refuse_pair_flags(self, grader: str, *more: str) -> None:
        """For a ``grader`` of single episodes."""
        if unused := self.changed(["labels", "order", "reasons_only", *more]):
            raise ValueError(f"{flag(unused[0])} is about pairs, and {grader} takes whole episodes. Leave it out.")


class AnnotateSettings(QuestionSettings, ReasonSettings):
    """Who judges, and which pairs."""

    teacher: str | Callable[..., Any] | None = Field(
        default=None,
        description=f"{', '.join(TEACHER_NAMES)}, or your own as module:callable. "
        "Needed, unless there is --from or --reasons-only.",
    )
    reasons: Literal["softmax", "argmax", "keep", "each", "none"] = Field(  # type: ignore[assignment]
        default="none",
        description="How the reward term behind each preference is chosen; keep copies those of --labels. "
        "With each, the aspects teacher answers on every aspect, and not overall. [aspects: softmax]",
    )
    aspects: Annotated[tuple[str, ...], BeforeValidator(_parse_aspects)] | None = Field(
        default=None,
        description="What the aspects teacher weighs, separated by commas: progress, smooth, effort, speed, height, "
        "direct, a simulator's, or your own as module:name. [default: all that the dataset allows]",
    )
    beta: float | None = Field(default=None, ge=0, description="Rationality of the Bradley-Terry draw. [noisy: 1]")
    discount: float | None = Field(
        default=None, gt=0, le=1, description="Discount, back from the last step. [myopic: 0.9]"
    )
    mistake_rate: float | None = Field(
        default=None, ge=0, le=1, description="The chance of a flipped label. [mistake: 0.1]"
    )
    skip_threshold: float | None = Field(
        default=None, ge=0, description="Skip unless a return exceeds this share of an average segment's. [skip: 0.1]"
    )
    equal_threshold: float | None = Field(
        default=None,
        ge=0,
        description="Tie where returns differ by less than this share of an average segment's. [equal: 0.1]",
    )
    extend: str | None = Field(
        default=None, description="Copy this label set, and ask only about the pairs that it lacks."
    )
    model: str | None = Field(
        default=None, description="The model of --teacher vlm: its name on the Hub or the server, or its folder."
    )
    endpoint: str | None = Field(
        default=None,
        repr=False,
        exclude=True,  # It may hold a password.
        description="A server with OpenAI's chat API, as http://HOST:PORT/v1. Its key is read from $PREFKIT_API_KEY. "
        "Without it, the model runs in this process.",
    )
    prompt: Path | None = Field(
        default=None, description="A text file to ask the model with, holding {instruction}, {clip_a} and {clip_b}."
    )
    frames: int | None = Field(
        default=None, ge=1, le=limits.MODEL_FRAMES, description="The frames of a segment that the model sees. [vlm: 4]"
    )
    frame_size: int | None = Field(
        default=None, ge=16, le=limits.IMAGE_SIZE, description="A longer side is scaled down to this. [vlm: 512]"
    )
    camera: str | None = Field(default=None, description="The camera or view that the model sees. [vlm: the first]")
    grid: bool | None = Field(
        default=None, description="Send a segment's frames as one image, in rows. [vlm: on with --endpoint]"
    )
    max_tokens: int | None = Field(
        default=None, ge=1, le=limits.MODEL_TOKENS, description="The longest reply, with any thinking. [vlm: 256]"
    )
    device: Literal["auto", "cpu", "cuda"] | None = Field(
        default=None, description="Where a model in this process runs. [vlm: auto]"
    )
    concurrency: int | None = Field(
        default=None, ge=1, le=limits.CONCURRENCY, description="Calls to --endpoint at a time. [vlm: 4]"
    )
    retries: int | None = Field(
        default=None, ge=0, le=limits.RETRIES, description="How often to retry a call to --endpoint. [vlm: 6]"
    )
    timeout: float | None = Field(
        default=None, gt=0, le=limits.TIMEOUT, description="Seconds to wait for --endpoint. [vlm: 300]"
    )

    @model_validator(mode="before")
    @classmethod
    def _aspects_come_with_reasons(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"reasons": "softmax"} | given if given.get("teacher") == "aspects" else given

    def _other_defaults(self) -> tuple[str, ...]:
        return ("reasons",) if self.teacher == "aspects" else ()

    @property
    def teacher_name(self) -> str:
        """Empty where there is no teacher. That of a user's own has a colon."""
        return callable_name(self.teacher) if callable(self.teacher) else self.teacher or ""

    @field_serializer("teacher", when_used="json-unless-none")
    def _by_name(self, teacher: object) -> str:
        return self.teacher_name

    @property
    def flaws(self) -> dict[str, float]:
        """The teacher's parameters: its own, changed or joined by those given."""
        return IMPERFECT_TEACHERS.get(self.teacher_name, {}) | self._given(_FLAWS)

    @property
    def for_model(self) -> dict[str, Any]:
        """The vision-language teacher's defaults, changed by those given."""
        return MODEL_DEFAULTS | self._given(MODEL_DEFAULTS)

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @model_validator(mode="after")
    def _flags_fit_the_teacher(self) -> Self:
        if isinstance(self.teacher, str) and ":" not in self.teacher and self.teacher not in TEACHER_NAMES:
            raise ValueError(
                f"{unknown_name('teacher', self.teacher, TEACHER_NAMES)} Name your own as module:callable."
            )
        for name in self._given(_TEACHERS_OF_FLAG):
            if self.teacher not in (teachers := _TEACHERS_OF_FLAG[name]):
                raise ValueError(f"{flag(name)} is for --teacher {' or '.join(teachers)}. Leave it out.")
        if self.teacher == "aspects" and (self.reasons_only or self.reasons == "keep"):
            given = "--reasons-only" if self.reasons_only else "--reasons keep"
            raise ValueError(f"The aspects teacher explains its own labels, as it gives them. Leave out {given}.")
        if self.reasons == "each" and self.teacher != "aspects":
            raise ValueError("--reasons each is for --teacher aspects. Leave it out.")
        if self.teacher == "success":
            self.refuse_pair_flags("--teacher success", "reasons", "extend")
        elif self.teacher == "vlm":
            self._check_model()
        elif self.reasons_only and self.reasons == "none":
            raise ValueError("--reasons-only needs a rule for the reasons. Add --reasons softmax, argmax or keep.")
        return self

    def _check_model(self) -> None:
        if self.model is None or not self.model.strip():
            raise ValueError("--teacher vlm needs a --model: its name on the Hub or on a server, or its folder.")
        if "://" in self.model:
            raise ValueError("--model takes a model's name. A server's address goes in --endpoint.")
        if self.reasons != "none":
            raise ValueError("The vlm teacher gives its own reasons. Leave out --reasons.")
        if self.endpoint is None and (unused := self._given(_SERVER_FLAGS)):
            raise ValueError(f"{flag(min(unused))} is for a server, given with --endpoint. Leave it out.")
        if self.endpoint is not None and self.device:
            raise ValueError("--device is for a model in this process, and not for --endpoint. Leave it out.")


class ProposeSettings(Settings):
    """How many queries to draw, for each task, and of what."""

    pairs: int = Field(default=200, ge=1, le=limits.PAIRS, description="New training pairs for each task.")
    eval_pairs: int | None = Field(
        default=None,
        ge=0,
        le=limits.PAIRS,
        description="New pairs in each other split. [default: a quarter of --pairs]",
    )
    segment_length: Annotated[str, BeforeValidator(_parse_length)] = Field(
        default="episode", description="The steps in a segment, or episode to compare whole episodes."
    )
    tasks: TaskNames | None = Field(default=None, description="Draw only for these tasks, separated by commas.")
    seed: Seed = Field(default=0, description="The same seed gives the same pairs.")

    @property
    def steps(self) -> int | None:
        return None if self.segment_length == "episode" else int(self.segment_length)


class LabelSettings(QuestionSettings):
    """What the labelling page shows, and where it listens."""

    grade: bool = Field(default=False, description="Show one episode at a time, for a grade from 1 to 5.")
    aspects: Annotated[tuple[str, ...], BeforeValidator(_parse_named_aspects)] | None = Field(
        default=None, description="Compare each pair on each of these, as in smooth,fast, and not overall."
    )
    same_pairs: bool = Field(
        default=False, description="Do not choose pairs by the answers, so that everyone with one --seed gets the same."
    )
    split: str | None = Field(
        default=None, description="The split to show. [default: train of stored pairs, and otherwise every split]"
    )
    budget: int | None = Field(
        default=None,
        ge=1,
        le=limits.BUDGET,
        description="Stop at this many pairs or grades, earlier ones included.",
    )
    port: int | None = Field(
        default=None, ge=0, le=65535, description="The port. [default: the first free one from 8765]"
    )
    disagree: Annotated[tuple[str, str], BeforeValidator(_parse_two_sets)] | None = Field(
        default=None, description="Show only the pairs that two label sets judge differently, as in pairs,alice."
    )

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if self.grade:
            self.refuse_pair_flags("--grade", "disagree", "same_pairs", "aspects")
        if self.aspects and self.reasons_only:
            raise ValueError("An answer on an aspect takes no reason. Leave out --aspects or --reasons-only.")
        return self

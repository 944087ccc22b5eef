"""The calls that a pair takes, and the labels and reasons that come of the replies, each saved as it arrives."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from annotators.questions import Question, answered
from annotators.segments import Renderer, Segments
from annotators.settings import AnnotateSettings
from annotators.teachers.answers import (
    Asked,
    TeacherEntry,
    TeacherHeader,
    TeacherJournal,
    answers_so_far,
    call_key,
    name_digest,
    saved_answers,
)
from annotators.teachers.vlm.chat import Chat, Message, Reply, make_calls, public_name
from annotators.teachers.vlm.prompt import Pictures, fill, read_prompt
from annotators.teachers.vlm.replies import Shown, read_choice, read_reason
from data_cards.base import limits
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.manifest import MODEL_ANNOTATOR
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset

_VOTES = {"a": 1.0, "tie": 0.5, "b": 0.0}
_MIRRORED: dict[Shown, Shown] = {"a": "b", "b": "a", "tie": "tie"}
_UNFINISHED, _UNREADABLE = 3, 16
"""How many replies of each kind show that further calls would be paid for in vain."""
_Call = tuple[str, Asked]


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
        given, served = settings.for_model, settings.endpoint is not None
        # A server may drop what does not fit its context, and answer all the same. Two images fit.
        grid = served if settings.grid is None else settings.grid
        return cls(
            public_name(settings.model or ""),
            served,
            read_prompt(settings.prompt, explaining=settings.reasons_only),
            Pictures(given["frames"], given["frame_size"], grid),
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

    def missing(self, pair: Pair, answers: Mapping[str, TeacherEntry]) -> list[Asked]:
        """The calls that are still to be made."""

        def stands(answer: TeacherEntry | None) -> bool:
            if answer is None:
                return False
            # Release 0.1.0 saved Ollama's answers without checking that six images or more had arrived.
            unchecked = answer.prompt_tokens is None and (answer.revision or "").endswith("fp_ollama")
            return not unchecked or self.pictures.count(max(pair.lengths)) < 3

        return [asked for asked in self.calls(pair) if not stands(answers.get(call_key(pair.pair_id, asked)))]


@dataclass(frozen=True)
class CallCount:
    pairs: int
    calls: int
    """Those still to be made."""
    images: int
    """In those calls."""
    saved_calls: int
    """Those that an unfinished run has made already."""


class ModelTeacher:
    """Get one from :func:`model_teacher`."""

    def __init__(self, setup: Setup, chat: Chat, journal: TeacherJournal, concurrency: int) -> None:
        self._setup, self._chat, self._journal, self._concurrency = setup, chat, journal, concurrency
        self.annotator = MODEL_ANNOTATOR + setup.model
        self._warned = False

    def ask(
        self,
        questions: Sequence[Question],
        with_segments: Callable[[list[Question]], Iterable[tuple[Question, Segments]]],
        render: Renderer,
    ) -> dict[str, Question]:
        """The rows that the model labelled or explained. Only the calls that the journal lacks are made."""
        if camera := self._setup.camera:
            if camera not in (views := getattr(render, "views", ())):
                raise unknown_name("camera", camera, views)
            render = render.view(camera)  # type: ignore[attr-defined]
        todo = [question for question in questions if self._missing(question)]
        total = sum(len(self._setup.calls(question.pair)) for question in questions)
        with progress("Calls", total, total - sum(len(self._missing(question)) for question in todo)) as advance:

            def save(call: _Call, reply: Reply) -> None:
                self._save(*call, reply)
                advance(1)

            make_calls(self._chat, self._messages(with_segments(todo), render), save, self._concurrency)
        return {row.pair.pair_id: row for row in map(self._row, questions) if row}

    def record(self, questions: Sequence[Question]) -> dict[str, Any]:
        """For the label set's settings."""
        answers = [answer for question in questions for answer in self._answers(question)]
        revisions = Counter(answer.revision for answer in answers if answer.revision)
        if len(revisions) > 1:
            said = "; ".join(f"{count} calls by {revision}" for revision, count in revisions.items())
            notice(f"warning: the server named more than one model or version: {said}.")
        return self._setup.record | {
            "revision": "; ".join(revisions) or None,
            "calls": len(answers),
            "unparsed": sum(answer.choice == "skip" for answer in answers),
            "unanswered": sum(self._row(question) is None for question in questions),
        }

    def _missing(self, question: Question) -> list[Asked]:
        return self._setup.missing(question.pair, self._journal.answers)

    def _answers(self, question: Question) -> list[TeacherEntry]:
        pair = question.pair
        return [self._journal.answers[call_key(pair.pair_id, asked)] for asked in self._setup.calls(pair)]

    def _messages(
        self, queries: Iterable[tuple[Question, Segments]], render: Renderer
    ) -> Iterator[tuple[_Call, Message]]:
        for question, segments in queries:
            pair = question.pair
            longest = max(each.length for each in segments)
            a, b = (self._setup.pictures.of(render(each), each.length, longest) for each in segments)
            for asked in self._missing(question):
                first, second = (b, a) if asked == "b first" else (a, b)
                preferred = pair.choice.upper() if self._setup.explaining else ""
                yield (pair.pair_id, asked), fill(self._setup.prompt, pair.instruction, first, second, preferred)

    def _save(self, pair_id: str, asked: Asked, reply: Reply) -> None:
        choice: Shown | None
        if self._setup.explaining:
            preferred: Shown = "a" if asked == "why a" else "b"
            reason = read_reason(reply, preferred)
            choice = preferred if reason else None
        else:
            choice, reason = read_choice(reply)
        if asked == "b first":
            # No rewriting could turn every way of naming a side ("the former", "left"), so its reason is never used.
            choice, reason = choice and _MIRRORED[choice], None
        text = reply.refusal or reply.text
        said: dict[str, Any] = {"reply": text, "cut": reply.cut or None, "revision": reply.revision or None}
        said["prompt_tokens"] = reply.prompt_tokens
        self._journal.append(TeacherEntry(pair_id=pair_id, asked=asked, choice=choice or "skip", reason=reason, **said))
        if choice is None:
            self._check_waste(text)

    def _check_waste(self, text: str) -> None:
        """After the unreadable reply ``text``: stop a run whose calls give nothing."""
        answers = self._journal.answers.values()
        unread = [answer for answer in answers if answer.choice == "skip"]
        unfinished = sum(answer.cut or not (answer.reply or "").strip() for answer in unread)
        if unfinished >= _UNFINISHED and 2 * unfinished > len(answers):
            more = min(max(4096, 4 * self._setup.max_tokens), limits.MODEL_TOKENS)
            raise PrefkitError(
                f"{unfinished} of {len(answers)} replies were empty or ended before an answer. A model that thinks "
                f"first spends the {self._setup.max_tokens} tokens on that. Add --max-tokens {more} --overwrite, "
                "or choose a --model that does not think."
            )
        if len(unread) == len(answers) and len(answers) % _UNREADABLE == 0:
            raise PrefkitError(
                f"All {len(answers)} replies so far cannot be read, the last being {text!r:.200}. "
                "Try another --model or --prompt, or run the same command to go on."
            )
        if not self._warned:
            self._warned = True
            notice(f"warning: a reply cannot be read, and gives nothing to its pair: {text!r:.200}.")

    def _row(self, question: Question) -> Question | None:
        answers = self._answers(question)
        if any(answer.choice == "skip" for answer in answers):
            return None
        stored_order = answers[0]
        if self._setup.explaining:
            return Question(question.split, replace(question.pair, reason=stored_order.reason))
        votes = tuple(_VOTES[answer.choice] for answer in answers)
        pair = replace(answered(question, self.annotator, fmean(votes), None).pair, votes=votes)
        for_the_winner = pair.choice == stored_order.choice != "tie"
        return Question(question.split, replace(pair, reason=stored_order.reason if for_the_winner else None))


@contextmanager
def model_teacher(
    dataset: Dataset, name: str, settings: AnnotateSettings, *, overwrite: bool
) -> Iterator[ModelTeacher]:
    """The model of ``settings``, behind the journal of the label set ``name``."""
    setup, given, model = Setup.of(settings), settings.for_model, settings.model or ""
    chat: Chat
    if settings.endpoint is None:
        from annotators.teachers.vlm.local import LocalChat  # No other teacher should wait for the Hub's client.

        chat = LocalChat(model, given["device"], setup.max_tokens)
        begun, concurrency = setup.record | {"revision": chat.revision}, 1
    else:
        from annotators.teachers.vlm.server import Endpoint, ServerChat  # Nor for OpenAI's.

        patience = {"retries": given["retries"], "timeout": given["timeout"]}
        chat = ServerChat(Endpoint(settings.endpoint), model, max_tokens=setup.max_tokens, **patience)
        begun, concurrency = setup.record, given["concurrency"]
    run = TeacherHeader(teacher="vlm", overwrite=overwrite, setup=begun, model_digest=name_digest(model))
    with closing(chat), saved_answers(dataset, name, run) as journal:
        yield ModelTeacher(setup, chat, journal, concurrency)


def count(
    root: Path, name: str, settings: AnnotateSettings, questions: Sequence[Question], *, overwrite: bool
) -> CallCount:
    """What a run would send."""
    setup = Setup.of(settings)
    if settings.endpoint is not None:
        from annotators.teachers.vlm.server import Endpoint

        Endpoint(settings.endpoint)  # Refused here as it would be in the run.
    digest = name_digest(settings.model or "")
    run = TeacherHeader(teacher="vlm", overwrite=overwrite, setup=setup.record, model_digest=digest)
    answers, pairs = answers_so_far(root, name, run), [question.pair for question in questions]
    todo = [pair for pair in pairs for _ in setup.missing(pair, answers)]
    images = sum(2 * setup.pictures.count(max(pair.lengths)) for pair in todo)
    return CallCount(len(pairs), len(todo), images, sum(len(setup.calls(pair)) for pair in pairs) - len(todo))

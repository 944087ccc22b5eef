"""The vision-language teacher: the calls for each pair, and the labels and reasons made from the saved replies."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from annotators.questions import LABELS, Question, Rows, answered, with_segments
from annotators.segments import Renderer, as_shown, drawn, view_of
from annotators.settings import AnnotateSettings
from annotators.teachers.answers import Asked, TeacherEntry, TeacherHeader, call_key, reusable_answers, saved_answers
from annotators.teachers.vlm.chat import Chat, Message, Reply, make_calls, public_name
from annotators.teachers.vlm.messages import Pictures, Shown, fill, read_choice, read_prompt, read_reason
from data_cards import Dataset, PrefkitError
from data_cards.base import limits
from data_cards.base.console import notice, progress
from data_cards.format.manifest import MODEL_ANNOTATOR
from data_cards.format.records import Pair, choice_of

_MIRRORED: dict[Shown, Shown] = {"a": "b", "b": "a", "tie": "tie"}
_UNFINISHED, _UNREADABLE = 3, 16
"""A run stops after this many empty or unreadable replies, since further calls would waste money."""
_Call = tuple[str, Asked]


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
    """The model of ``settings``, for the label set ``name``. Nothing is loaded or sent until it is asked."""

    def __init__(self, dataset: Dataset, name: str, settings: AnnotateSettings, *, overwrite: bool) -> None:
        self._dataset, self._name, self._settings, self._given = dataset, name, settings, settings.for_model
        self._explaining, served = settings.reasons_only, settings.endpoint is not None
        self._prompt = read_prompt(settings.prompt, explaining=self._explaining)
        # A server may drop what does not fit its context, and answer all the same. Two images fit.
        grid = served if settings.grid is None else settings.grid
        self._pictures = Pictures(self._given["frames"], self._given["frame_size"], grid)
        self._setup: dict[str, Any] = {
            "model": public_name(settings.model or ""),
            "endpoint": served,
            "reasons_only": self._explaining,
            "prompt": self._prompt,
            **vars(self._pictures),
            "max_tokens": self._given["max_tokens"],
        }
        """By the names of the flags. Answers under two setups are never mixed in one run."""
        if settings.camera:
            self._setup["camera"] = settings.camera.strip().lower()
        digest = TeacherHeader.digest(settings.model or "")
        self._run = TeacherHeader(teacher="vlm", overwrite=overwrite, setup=self._setup, model_digest=digest)
        self._warned = False

    def count(self, questions: Sequence[Question]) -> CallCount:
        """What a run would send."""
        if self._settings.endpoint is not None:
            self._connect().close()  # A bad address is refused here, as it would be in the run.
        answers, pairs = reusable_answers(self._dataset.root, self._name, self._run), [q.pair for q in questions]
        todo = [pair for pair in pairs for _ in self._missing(pair, answers)]
        images = sum(2 * self._pictures.count(max(pair.lengths)) for pair in todo)
        return CallCount(len(pairs), len(todo), images, sum(len(self._calls(pair)) for pair in pairs) - len(todo))

    @contextmanager
    def journalled(self) -> Iterator[None]:
        """Connect, and save replies in the label set's journal until the block ends."""
        with (
            closing(self._connect()) as self._chat,
            saved_answers(self._dataset.root, self._name, self._run) as self._journal,
        ):
            yield

    def ask(self, questions: Sequence[Question], render: Renderer) -> Rows:
        """The rows that the model labelled or explained. Only the calls that the journal lacks are made."""
        if camera := self._setup.get("camera"):
            render = view_of(render, camera)
        missing = {q: calls for q in questions if (calls := self._missing(q.pair, self._journal.answers))}
        total = sum(len(self._calls(question.pair)) for question in questions)
        with progress("Calls", total, total - sum(map(len, missing.values()))) as advance:

            def save(call: _Call, reply: Reply) -> None:
                self._save(*call, reply)
                advance(1)

            concurrency = self._given["concurrency"] if self._setup["endpoint"] else 1
            make_calls(self._chat, self._messages(missing, render), save, concurrency)
        return {row.pair.pair_id: row for row in map(self._row, questions) if row}

    def record(self, questions: Sequence[Question]) -> dict[str, Any]:
        """For the label set's settings."""
        answers = [answer for question in questions for answer in self._answers(question.pair)]
        revisions = Counter(answer.revision for answer in answers if answer.revision)
        if len(revisions) > 1:
            said = "; ".join(f"{count} calls by {revision}" for revision, count in revisions.items())
            notice(f"warning: the server named more than one model or version: {said}.")
        return self._setup | {
            "revision": "; ".join(revisions) or None,
            "calls": len(answers),
            "unparsed": sum(answer.choice == "skip" for answer in answers),
            "unanswered": sum(self._row(question) is None for question in questions),
        }

    def _connect(self) -> Chat:
        """No other teacher should wait for the Hub's client or OpenAI's to be imported."""
        model, given = self._settings.model or "", self._given
        if self._settings.endpoint is None:
            from annotators.teachers.vlm.local import LocalChat

            local = LocalChat(model, given["device"], given["max_tokens"])
            self._run.setup = self._setup | {"revision": local.revision}
            return local
        from annotators.teachers.vlm.server import Endpoint, ServerChat

        endpoint = Endpoint(self._settings.endpoint)
        return ServerChat(endpoint, model, given["max_tokens"], given["retries"], given["timeout"])

    def _calls(self, pair: Pair) -> tuple[Asked, ...]:
        if self._explaining:
            return ("why a",) if pair.label > 0.5 else ("why b",)
        return "a first", "b first"

    def _missing(self, pair: Pair, answers: Mapping[str, TeacherEntry]) -> list[Asked]:
        """The calls that are still to be made."""
        saved = {asked: answers.get(call_key(pair.pair_id, asked)) for asked in self._calls(pair)}
        many_images = self._pictures.count(max(pair.lengths)) >= 3
        return [asked for asked, answer in saved.items() if answer is None or (many_images and answer.unchecked)]

    def _answers(self, pair: Pair) -> list[TeacherEntry]:
        return [self._journal.answers[call_key(pair.pair_id, asked)] for asked in self._calls(pair)]

    def _messages(self, missing: Mapping[Question, list[Asked]], render: Renderer) -> Iterator[tuple[_Call, Message]]:
        for _, _, questions, queries in with_segments(self._dataset, missing):
            for question, query in zip(questions, queries, strict=True):
                pair, shown = question.pair, [as_shown(segment, self._dataset.manifest.facts) for segment in query]
                longest = max(each.length for each in shown)
                a, b = (self._pictures.of(drawn(render, each), each.length, longest) for each in shown)
                for asked in missing[question]:
                    first, second = (b, a) if asked == "b first" else (a, b)
                    message = fill(self._prompt, pair.instruction, first, second, pair.choice.upper())
                    yield (pair.pair_id, asked), message

    def _save(self, pair_id: str, asked: Asked, reply: Reply) -> None:
        choice: Shown | None
        if self._explaining:
            preferred: Shown = "a" if asked == "why a" else "b"
            reason = read_reason(reply, preferred)
            choice = preferred if reason else None
        else:
            choice, reason = read_choice(reply)
        if asked == "b first":
            # Its reason may name the swapped sides in any words ("the former", "left"), so it is never used.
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
            more = min(max(4096, 4 * self._given["max_tokens"]), limits.MODEL_TOKENS)
            raise PrefkitError(
                f"{unfinished} of {len(answers)} replies were empty or ended before an answer. A model that thinks "
                f"before it answers can use all {self._given['max_tokens']} tokens on that. "
                f"Add --max-tokens {more} --overwrite, or choose a --model that does not think."
            )
        if len(unread) == len(answers) and len(answers) % _UNREADABLE == 0:
            raise PrefkitError(
                f"None of the {len(answers)} replies so far could be read. The last was {text!r:.200}. "
                "Try another --model or --prompt, or run the same command to continue."
            )
        if not self._warned:
            self._warned = True
            outcome = "gets no reason" if self._explaining else "is skipped"
            notice(f"warning: a reply could not be read, so its pair {outcome}: {text!r:.200}.")

    def _row(self, question: Question) -> Question | None:
        answers = self._answers(question.pair)
        if any(answer.choice == "skip" for answer in answers):
            return None
        stored_order = answers[0]
        if self._explaining:
            return question.changed(reason=stored_order.reason)
        votes = tuple(LABELS[answer.choice] for answer in answers)
        reason = stored_order.reason if choice_of(fmean(votes)) == stored_order.choice != "tie" else None
        return answered(question, MODEL_ANNOTATOR + self._setup["model"], fmean(votes), reason).changed(votes=votes)

"""``pref-gen label``: the page's routes, served on loopback alone for as long as a ``with`` block lasts."""

import errno
import os
import re
import shlex
import socket
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from annotators.label_sets import Source, open_folder
from annotators.page.agenda import Agenda, episode_agenda, needs_no_pairs, pair_agenda, shown_questions, with_source
from annotators.page.answers import Publisher, person_journal
from annotators.page.clips import Clips, open_clips
from annotators.page.live import LiveQueue
from annotators.page.modes import Browser, OutOfDateError, PageChoice, QueryQueue
from annotators.questions import Question, refuse_aspects
from annotators.segments import Renderer
from annotators.settings import LabelSettings
from data_cards import Dataset, PrefkitError, open_dataset
from data_cards.base.console import notice
from data_cards.base.hub_client import cached_hub_id
from data_cards.base.settings import flag
from data_cards.format.folders import QUERIES
from data_cards.store.video import frame_count

_Queue = TypeVar("_Queue", bound=QueryQueue)
_HOST = "127.0.0.1"
_USUAL_PORTS = range(8765, 8865)
# Any port, since a tunnel may show the page on another one.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@contextmanager
def labelling_page(
    source: Source, name: str, settings: LabelSettings | None = None, *, render: Renderer | None = None
) -> Iterator[str]:
    """Serve the page on which a person labels as ``name``, and yield its address.

    The dataset needs no pairs: the page then grades its episodes, or chooses pairs of them from the answers so far.
    Answers go to a journal at once, and to the label set ``name`` from time to time and on leaving the block.
    ``render`` draws a segment as RGB frames (T, H, W, 3); a dataset with videos needs none.
    """
    dataset, settings = open_folder(source), with_source(settings or LabelSettings())
    unpaired = needs_no_pairs(dataset, settings)
    agenda = episode_agenda(dataset, settings) if unpaired else _stored(dataset, name, settings)
    with _labelling(QueryQueue, dataset, name, settings, agenda, render) as (address, _, _):
        yield address


@contextmanager
def live_page(
    dataset: Dataset, name: str, questions: list[Question], port: int | None, render: Renderer | None
) -> Iterator[tuple[str, LiveQueue, Publisher]]:
    """As :func:`labelling_page`, for a run that adds to the queue, and publishes the answers when it needs them."""
    settings = LabelSettings(labels=QUERIES, port=port)
    with _labelling(LiveQueue, dataset, name, settings, Agenda(questions), render) as page:
        yield page


@contextmanager
def _labelling(
    kind: type[_Queue], dataset: Dataset, name: str, settings: LabelSettings, agenda: Agenda, render: Renderer | None
) -> Iterator[tuple[str, _Queue, Publisher]]:
    with ExitStack() as stack:
        journal = stack.enter_context(person_journal(dataset, name, settings))
        listener = stack.enter_context(_listen(settings.port))
        publisher = Publisher(dataset, name, settings, journal, agenda)
        agenda.resume(publisher.earlier.values())
        clips = stack.enter_context(open_clips(dataset, list(agenda.by_id.values()), render))
        queue = kind(name, settings, agenda, journal, clips)
        stack.enter_context(publisher.following(queue.snapshot, queue.finished))
        if first := queue.state()["question"]:  # If nothing can be drawn, say so now and not on the page.
            clips.get(clips.segments(queue.by_token[first["token"]])[0])
        yield stack.enter_context(_serve(queue, clips, listener)), queue, publisher


@contextmanager
def browsing_page(
    source: Source, settings: LabelSettings | None = None, *, render: Renderer | None = None
) -> Iterator[str]:
    """Serve a page that shows pairs with their labels, reasons and reward terms, and yield its address."""
    settings = with_source(settings or LabelSettings())
    if asking := settings.changed(["reasons_only", "grade", "aspects"]):
        raise PrefkitError(f"--browse asks for nothing, so {flag(asking[0])} does not go with it. Leave one out.")
    dataset = source if isinstance(source, Dataset) else open_dataset(source)
    questions = shown_questions(dataset, settings)[: settings.budget]
    with (
        _listen(settings.port) as listener,
        open_clips(dataset, questions, render, keep=not cached_hub_id(dataset.root)) as clips,
        _serve(Browser(dataset, settings, clips), clips, listener) as address,
    ):
        yield address


def _stored(dataset: Dataset, name: str, settings: LabelSettings) -> Agenda:
    """The agenda of the stored pairs that ``settings`` choose."""
    questions = shown_questions(dataset, settings)
    if not settings.aspects:
        refuse_aspects(dataset, settings.labels)
    if name in map(dataset.label_set, settings.disagree or ()):
        raise PrefkitError(f"{name!r} is one of the sets that disagree. Settle them under another --name.")
    explained = dataset.label_set(settings.labels) if settings.reasons_only else None
    if explained and not (questions := [question for question in questions if question.pair.label != 0.5]):
        raise PrefkitError(f"These pairs of {explained!r} are all ties, which have no reasons. Choose other --labels.")
    if not explained and not settings.disagree:
        _check_sides(dataset, [question for question in questions if not question.pair.aspect])
    return pair_agenda(dataset, [question.on(None) for question in questions], settings)


def _check_sides(dataset: Dataset, questions: list[Question]) -> None:
    """prefkit draws a pair's sides at random, but an imported file may list every winner first."""
    wins = Counter(question.pair.choice for question in questions)
    decided, lead = wins["a"] + wins["b"], abs(wins["a"] - wins["b"])
    if lead > max(3 * decided**0.5, 0.2 * decided):
        notice(
            f"warning: the stored labels prefer one side in {max(wins['a'], wins['b'])} of these {decided} pairs, "
            f"so the side gives the answer away. For pairs in random order, run pref-gen propose "
            f"{shlex.quote(str(dataset.root))}, and label them with --labels queries."
        )


def _listen(port: int | None) -> socket.socket:
    for candidate in _USUAL_PORTS if port is None else [port]:
        try:
            listener = socket.create_server((_HOST, candidate))
            # Connections inherit this. Without it, a reply's body waits 40 ms for its head to be acknowledged.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"is closed ({os.strerror(error.errno or 0)})"
    raise PrefkitError(f"Port {candidate} {cause}. Choose another --port, or --port 0 for any free one.")


@contextmanager
def _serve(page: QueryQueue | Browser, clips: Clips, listener: socket.socket) -> Iterator[str]:
    """The socket already listens, so a request that comes before the server's thread is up just waits."""
    config = uvicorn.Config(
        _make_app(page, clips), log_config=None, access_log=False, timeout_graceful_shutdown=5, ws="none"
    )
    server = uvicorn.Server(config)
    address = f"http://{_HOST}:{listener.getsockname()[1]}/"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield address
    finally:
        clips.stop()  # The server waits for its requests, and they may wait for clips.
        server.should_exit = True
        thread.join()


class _UndoRequest(BaseModel):
    token: str


class _AnswerRequest(_UndoRequest):
    choice: PageChoice
    reason: str = ""
    ask_why: bool = False


def _make_app(page: QueryQueue | Browser, clips: Clips) -> FastAPI:
    """The application. For browsing it has no route that writes."""
    app = FastAPI(openapi_url=None)
    app.middleware("http")(_guard)

    @app.exception_handler(PrefkitError)
    def refuse(request: Request, error: PrefkitError) -> Response:
        return _error(409 if isinstance(error, OutOfDateError) else 400, str(error))

    @app.exception_handler(RequestValidationError)
    def reject(request: Request, error: RequestValidationError) -> Response:
        return _error(400, f"The request cannot be read: {error.errors()[0]['msg']}.")

    @app.get("/api/state")
    def state(index: int = 0) -> dict[str, Any]:
        return page.state(index) if isinstance(page, Browser) else page.state()

    @app.get("/clips/{token}/{side}.mp4")
    def clip(token: str, side: Literal["left", "right"], view: str | None = None) -> Response:
        if (question := page.by_token.get(token)) is None:
            raise OutOfDateError("There is no such clip. Reload the page.")
        video = clips.get(clips.segments(question)[side == "right"], view)
        return Response(video, media_type="video/mp4", headers={"Frame-Count": str(frame_count(video))})

    if isinstance(page, QueryQueue):

        @app.post("/api/answer")
        def answer(body: _AnswerRequest) -> dict[str, Any]:
            return page.answer(body.token, body.choice, body.reason, ask_why=body.ask_why)

        @app.post("/api/undo")
        def undo(body: _UndoRequest) -> dict[str, Any]:
            return page.undo(body.token)

    if isinstance(page, LiveQueue):

        @app.post("/api/stop")
        def stop() -> dict[str, Any]:
            page.stopped.set()
            return page.state()

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Refuse a name that was pointed at loopback (DNS rebinding), and whatever another site's page sends."""
    headers = request.headers
    own = f"http://{headers.get('host')}"
    # A link may lead to the page, from a notebook for one. It may lead to nothing else.
    foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.url.path != "/"
    if not _LOOPBACK.fullmatch(headers.get("host", "").lower()):
        response = _error(403, "This page answers only as 127.0.0.1 or localhost.")
    elif foreign or headers.get("origin", own) != own:
        response = _error(403, "This page takes no requests from other sites.")
    elif request.method == "POST" and not headers.get("content-type", "").startswith("application/json"):
        response = _error(415, "Send JSON.")
    else:
        response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)

"""The page's HTTP routes, and the guard that keeps other sites away from them."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from annotators.page.asking import OutOfDateError, PageChoice, QueryQueue, Side
from annotators.page.browsing import Browser
from data_cards.base.errors import PrefkitError
from data_cards.store.video import frame_count

# Any port, since a tunnel may show the page on another one.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Undo(BaseModel):
    token: str


class _Answer(_Undo):
    choice: PageChoice
    reason: str = ""


def make_app(page: QueryQueue | Browser) -> FastAPI:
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
    def clip(token: str, side: Side, view: str | None = None) -> Response:
        video = page.clip(token, side, view)
        return Response(video, media_type="video/mp4", headers={"Frame-Count": str(frame_count(video))})

    if isinstance(page, QueryQueue):

        @app.post("/api/answer")
        def answer(body: _Answer) -> dict[str, Any]:
            return page.answer(body.token, body.choice, body.reason)

        @app.post("/api/undo")
        def undo(body: _Undo) -> dict[str, Any]:
            return page.undo(body.token)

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

"""A model behind a server that speaks OpenAI's chat API."""

import base64
import io
import math
import random
import threading
import time
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from annotators.teachers.vlm.chat import Message, Reply, public_name
from annotators.teachers.vlm.endpoint import KEY_VARIABLE, Endpoint
from data_cards.base import limits
from data_cards.base.console import notice, printable
from data_cards.base.documents import parse_json
from data_cards.base.errors import PrefkitError

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
"""Seconds before another try, where the server names none. They double from one to the other."""
_CONNECT_SECONDS = 10


class _PassingError(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class ServerChat:
    """``reply`` may be called from several threads. A wait that one of them is told holds for all."""

    def __init__(self, endpoint: Endpoint, model: str, *, max_tokens: int, retries: int, timeout: float) -> None:
        self._endpoint, self._model, self._retries = endpoint, model, retries
        self._server = f"The server at {endpoint.host}"
        self._options: dict[str, int] = {"temperature": 0, "max_tokens": max_tokens}
        self._client = httpx2.Client(
            headers=endpoint.headers,
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None),
            trust_env=not endpoint.is_local,  # A proxy cannot reach this machine's ports.
        )
        self._lock, self._stopped, self._not_before = threading.Lock(), threading.Event(), 0.0

    def reply(self, message: Message) -> Reply:
        request = {"model": self._model, "messages": [{"role": "user", "content": _content(message)}]}
        failures = 0
        while True:
            self._wait()
            try:
                if reply := self._try(request):
                    return reply
            except _PassingError as error:
                self._put_off(error, failures := failures + 1)

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._client.close()

    def _wait(self) -> None:
        while not self._stopped.is_set():
            if (left := self._not_before - time.monotonic()) <= 0:
                return
            self._stopped.wait(left)
        raise PrefkitError("The call was given up.")

    def _put_off(self, error: _PassingError, failures: int) -> None:
        cause = f"{self._server} {error}"
        if error.wait is not None and error.wait > limits.RETRY_AFTER:
            raise PrefkitError(f"{cause}, and asks for a wait of {error.wait:,.0f} s. Run the same command after that.")
        if failures > self._retries:
            tries = "its one try" if failures == 1 else f"the last of {failures} tries"
            raise PrefkitError(f"{cause}, on {tries}. Check it, and run the same command again.")
        backoff = min(FIRST_WAIT * 2 ** (failures - 1), LONGEST_WAIT) * random.SystemRandom().uniform(0.75, 1)
        wait = backoff if error.wait is None else error.wait
        with self._lock:
            if self._not_before <= (now := time.monotonic()):
                notice(f"{cause}. Trying again in {wait:.1f} s.")
            self._not_before = max(self._not_before, now + wait)

    def _try(self, request: dict[str, Any]) -> Reply | None:
        """``None`` where the request had to be changed for this server."""
        options = self._options
        response, content = self._post(request | options)
        try:
            body = parse_json(content)
        except ValueError:
            body = None
        if response.is_success and (reply := self._read(body)):
            return reply
        error = body.get("error", body) if isinstance(body, dict) else content.decode(errors="replace")
        fields, status = error if isinstance(error, dict) else {}, response.status_code
        if status == 400 and (refused := fields.get("param")) in tuple(options) and _is_unsupported(fields):
            self._do_without(refused)
            return None
        if status == 400 and fields.get("code") == "content_filter":  # Of this pair alone, so the run goes on.
            return Reply("", True, "")
        if status in (401, 403):  # Their text often quotes a part of the key.
            given = "the credentials" if self._endpoint.headers else "a call without a key"
            raise PrefkitError(f"{self._server} refused {given} ({status}). Set {KEY_VARIABLE} to a key that it takes.")
        cause = f"answered {status} ({self._quoted(fields.get('message', error)) or response.reason_phrase})"
        if status in (408, 429) or (status >= 500 and status != 501):
            raise _PassingError(cause, _asked_wait(response.headers))
        if status in (404, 405) or status < 400:
            fix = "Check --model, and that --endpoint is where the chat API is: most end in /v1."
        else:
            fix = "Check that --model takes several images, or send fewer with --frames or --grid."
        raise PrefkitError(f"{self._server} {cause}, which is no chat completion. {fix}")

    def _post(self, request: dict[str, Any]) -> tuple[httpx2.Response, bytes]:
        content = bytearray()
        try:
            with self._client.stream("POST", self._endpoint.url, json=request) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > limits.REPLY_MB * 1e6:
                        raise PrefkitError(
                            f"{self._server} sent more than the limit of {limits.REPLY_MB} MB. Check --endpoint."
                        )
        except httpx2.ReadTimeout:
            raise _PassingError("gave no answer within --timeout") from None
        except httpx2.RequestError as error:
            raise _PassingError(f"cannot be reached ({type(error).__name__}: {self._quoted(error)})") from None
        return response, bytes(content)

    def _read(self, body: Any) -> Reply | None:
        try:
            choice = body["choices"][0]
            text, refusal = choice["message"].get("content"), choice["message"].get("refusal")
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
        except (TypeError, LookupError, AttributeError):
            return None
        served = [public_name(str(body.get("model") or "")), str(body.get("system_fingerprint") or "")]
        revision = printable(self._endpoint.hidden(" ".join(filter(None, served))))[:200]
        cut = choice.get("finish_reason") in ("length", "content_filter")
        text = self._endpoint.hidden(str(text or "")).encode(errors="replace").decode()  # It may end in half an emoji.
        return Reply(text, cut, revision, printable(self._endpoint.hidden(str(refusal))) if refusal else None)

    def _do_without(self, option: str) -> None:
        """OpenAI's reasoning models take no temperature, and know the limit by a name that older servers do not."""
        with self._lock:
            if option in (options := dict(self._options)):
                value = options.pop(option)
                if option == "max_tokens":
                    options["max_completion_tokens"] = value
                else:
                    notice(f"warning: this model takes no {option}, so the server's default holds.")
                self._options = options

    def _quoted(self, said: object) -> str:
        return " ".join(printable(self._endpoint.hidden(str(said), short_ones=True)).split())[:300]


def _is_unsupported(error: dict[str, Any]) -> bool:
    return error.get("code") in ("unsupported_parameter", "unsupported_value")


def _content(message: Message) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in message:
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            part.copy().save(png := io.BytesIO(), "PNG")  # Saving writes to the image, which other threads share.
            url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def _asked_wait(headers: httpx2.Headers) -> float | None:
    """``Retry-After`` in seconds. It holds a number of them, or a date."""
    given = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(seconds, 0) if math.isfinite(seconds := float(given)) else None
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(given)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0)
    return None

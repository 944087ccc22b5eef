"""A model behind a server that speaks OpenAI's chat API, and its credentials, which are sent nowhere else."""

import base64
import io
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx2
import openai
from PIL import Image

from annotators.teachers.vlm.chat import Message, Reply, public_name
from data_cards import PrefkitError
from data_cards.base import limits
from data_cards.base.console import notice, printable

KEY_VARIABLE = "PREFKIT_API_KEY"
"""prefkit's own variable. Reading another program's would send that key to whichever server is named."""
_SHORTEST_SECRET = 8
"""A shorter key is a placeholder such as ``EMPTY`` or ``a``, and hiding it in replies would change their words."""
_TRIES = "x-stainless-retry-count"
_SENT_HEADERS = ("host", "accept", "content-type", "content-length", "user-agent", _TRIES)
"""The client adds others from ``OPENAI_*`` variables, which are meant for another service."""
_SURE_TO_FIT = 4096 - 256
"""The tokens of a message that Ollama's default context holds, beside a reply."""

# Services share no error codes, so these patterns search a failure's status and body.
_FILTERED = r"^40[03] .*(content_filter|content_policy|content filtering|was flagged|data_inspection_failed)"
_BAD_KEY = r"^40[13] |^400 .*api.?key"
_FIXES = {
    r"^402 |insufficient_quota|credit balance": "The account is out of credit or quota. Add some, and run this again.",
    r"^413 |^4.*(context.(length|size|window)|too long|request too large|number of tokens)": (
        "The request exceeds the server's token limit. Raise its context length, or lower --max-tokens or --frame-size."
    ),
    r"^400 .*(max_tokens|max_completion_tokens)": "The request exceeds the model's token limit. Lower --max-tokens.",
    r"^(400|422|500) .*(image|multimodal)": "Check that --model takes images: two with --grid, and more without.",
    r"^(3..|40[45]|501) ": "Check --model, and that --endpoint is where the chat API is: most end in /v1.",
}
"""Failures that a retry cannot fix, each with its advice."""


class Endpoint:
    """No message quotes the address, since any part of it may be a secret. ``host`` alone is shown."""

    def __init__(self, address: str) -> None:
        try:
            url = httpx2.URL(address.strip())
        except (httpx2.InvalidURL, UnicodeError):
            url = httpx2.URL()
        # With a raw slash in the password, the user's name would be taken for the host.
        stray = "@" in f"{url.raw_path.decode()}{url.fragment}"
        if url.scheme not in ("http", "https") or not url.host or stray or (url.port or 0) > 65535:
            raise PrefkitError(
                "--endpoint should be an address such as http://127.0.0.1:8080/v1, "
                "with any special characters of a password percent-encoded."
            )
        path = url.raw_path.decode().partition("?")[0].rstrip("/").removesuffix("/chat/completions")
        self.base, self.query = url.copy_with(userinfo=b"", path=path, query=None, fragment=None), dict(url.params)
        self.host = url.netloc.decode()
        self.is_local = url.host in ("localhost", "127.0.0.1", "::1")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not all("!" <= character <= "~" for character in key):
            raise PrefkitError(f"{KEY_VARIABLE} contains a space or another invalid character. Set it again.")
        if key and url.userinfo:
            raise PrefkitError(f"Both {KEY_VARIABLE} and --endpoint hold credentials. Keep one of them.")
        basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
        self.headers = {"Authorization": f"Basic {basic}" if basic else f"Bearer {key}"} if basic or key else {}
        secrets = {key, basic, url.password or url.username, *url.params.values()}
        secrets |= {part for part in path.split("/") if len(part) >= 2 * _SHORTEST_SECRET}
        self._secrets = sorted({form for s in secrets if s for form in (s, quote(s, safe=""))}, key=len, reverse=True)

    def hidden(self, text: str, *, short_ones: bool = False) -> str:
        """``text`` without the credentials, which a server may have echoed."""
        for secret in self._secrets:
            if short_ones or len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text


class ServerChat:
    """``reply`` may be called from several threads. If the server tells one to wait, all wait."""

    def __init__(self, endpoint: Endpoint, model: str, max_tokens: int, retries: int, timeout: float) -> None:
        self._endpoint, self._model, self._server = endpoint, model, f"The server at {endpoint.host}"
        self._options: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
        self._lock, self._stopped, self._not_before = threading.RLock(), threading.Event(), 0.0
        self._fits = _SURE_TO_FIT
        self._client = openai.OpenAI(
            base_url=endpoint.base,
            default_query=endpoint.query,
            api_key="unused",  # Or it would read OPENAI_API_KEY.
            max_retries=retries,
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            on_retry=lambda event: self._put_off(event.status_code, event.planned_delay),
            http_client=httpx2.Client(
                limits=httpx2.Limits(max_connections=None),
                trust_env=not endpoint.is_local,  # A proxy cannot reach this machine's ports.
                event_hooks={"request": [self._before], "response": [self._after]},
            ),
        )

    def reply(self, message: Message) -> Reply:
        reply = self._call(message)
        if reply.prompt_tokens and _size(message) > self._fits:
            self._check_whole(message, reply.prompt_tokens)
        return reply

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._client.close()

    def _check_whole(self, message: Message, tokens: int) -> None:
        """Ollama drops the front of a long message. Then more words at the front do not add to its count of tokens."""
        with self._lock:
            if _size(message) <= self._fits or not (more := self._call(["Look closely.\n", *message]).prompt_tokens):
                return
            if more <= tokens:
                raise PrefkitError(
                    f"{self._server} cut the request to {tokens:,} tokens to fit its context, so the model did not see "
                    "the task and both clips. That answer is not stored. Send two images with --grid, lower "
                    f"--frame-size, or raise the context length, as with OLLAMA_CONTEXT_LENGTH={2 * _size(message)}."
                )
            self._fits = _size(message)

    def _call(self, message: Message) -> Reply:
        options, content = self._options, list(map(_content, message))
        body = {"model": self._model, "messages": [{"role": "user", "content": content}], **options}
        try:
            response = self._client.post("/chat/completions", cast_to=httpx2.Response, body=body)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = f"cannot be reached ({type(error.__cause__).__name__}: {self._quoted(error.__cause__)})"
            if isinstance(error.__cause__, httpx2.ReadTimeout):
                cause = "gave no answer within --timeout"
            raise PrefkitError(f"{self._server} {cause}. Check it, and run the same command again.") from None
        if response.is_success and (reply := self._read(response)):
            return reply
        failure = _failure(response)
        if re.search(_FILTERED, failure):  # Of this pair alone, so the run goes on.
            return Reply("", False, "", f"Filtered: {self._said(response)}")
        if re.search(r"^400 .*higher max_tokens", failure):  # OpenAI's way to say that thinking used them all.
            return Reply("", True, "")
        if "temperature" in options and re.search(r"^4(00|22) .*temperature", failure):
            self._do_without("temperature")
        elif "max_tokens" in options and re.search(r"^400 .*(max_completion_tokens|unsupported_parameter)", failure):
            self._do_without("max_tokens")
        else:
            raise self._explained(response)
        return self._call(message)

    def _read(self, response: httpx2.Response) -> Reply | None:
        """``None`` unless it is a chat completion. Gemini leaves out the message, or the choice, that it filtered."""
        try:
            body = response.json()
            choice = (body.get("choices") or [{}])[0] if "usage" in body and "error" not in body else body["choices"][0]
            message, end = choice.get("message") or {}, str(choice.get("finish_reason")).lower()
            text, refusal = message.get("content") or "", message.get("refusal")
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            tokens = int((body.get("usage") or {}).get("prompt_tokens") or 0) or None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None
        filtered = re.search("filter|safety|prohibited|recitation|error", end)
        if not (text or refusal or end == "length") and (filtered or not message):
            refusal = f"No reply, with the finish_reason {end}"
        served = [public_name(str(body.get("model") or "")), str(body.get("system_fingerprint") or "")]
        revision = printable(self._endpoint.hidden(" ".join(filter(None, served))))[:200]
        if refusal:
            return Reply("", False, revision, printable(self._endpoint.hidden(str(refusal))), tokens)
        text = self._endpoint.hidden(str(text)).encode(errors="replace").decode()  # It may end in half an emoji.
        return Reply(text, end == "length" or bool(filtered), revision, None, tokens)

    def _explained(self, response: httpx2.Response) -> PrefkitError:
        status, failure = response.status_code, _failure(response)
        fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, failure)), None)
        if re.search(_BAD_KEY, failure):  # Its text often quotes a part of the key.
            given = "the credentials" if self._endpoint.headers else "a call without a key"
            return PrefkitError(
                f"{self._server} refused {given} ({status}). Set {KEY_VARIABLE} to a key that may use this model."
            )
        cause = f"{self._server} answered {status} ({self._said(response)})"
        if response.is_success:
            return PrefkitError(
                f"{cause}, which is not a chat completion. {fix or 'Check --endpoint: most end in /v1.'}"
            )
        if wait := response.headers.get("retry-after"):
            cause += f", with Retry-After: {self._quoted(wait)}"
        if status == 429:
            fix = fix or "Its rate limit was reached. Run the same command later, or lower --concurrency."
        return PrefkitError(f"{cause}. {fix or 'Check it, and run the same command again.'}")

    def _before(self, request: httpx2.Request) -> None:
        if self._stopped.wait(max(self._not_before - time.monotonic(), 0)):
            raise PrefkitError("The call was cancelled.")
        kept = {name: value for name, value in request.headers.items() if name in _SENT_HEADERS}
        request.headers = httpx2.Headers(kept | self._endpoint.headers)

    def _after(self, response: httpx2.Response) -> None:
        """Tell the client whether and when to try again."""
        response.stream = _Bounded(response.stream, self._server)
        response.read()
        if not response.is_success:
            if self._stopped.is_set() or any(re.search(pattern, _failure(response)) for pattern in _FIXES):
                response.headers["x-should-retry"] = "false"
            elif response.status_code == 429:  # Rates are by the minute, which the client's own waits do not reach.
                response.headers.setdefault("retry-after", str(min(2 ** int(response.request.headers[_TRIES]), 60)))

    def _put_off(self, status: int | None, wait: float) -> None:
        if self._not_before <= (now := time.monotonic()):
            notice(f"{self._server} {f'answered {status}' if status else 'did not answer'}. Waiting {wait:.1f} s.")
        self._not_before = max(self._not_before, now + wait)

    def _do_without(self, option: str) -> None:
        """Some models take no temperature, and OpenAI's know the limit by a name that older servers do not."""
        with self._lock:
            if option in (options := dict(self._options)):
                value = options.pop(option)
                if option == "max_tokens":
                    options["max_completion_tokens"] = value
                else:
                    notice(f"warning: this model does not accept a {option}, so the server's default is used.")
                self._options = options

    def _said(self, response: httpx2.Response) -> str:
        """An error's message, at whatever depth a service puts it."""
        said = response.text
        with suppress(ValueError):
            if found := re.search(r'"(?:message|error|detail)": ?(?=")', said):
                said, _ = json.JSONDecoder().raw_decode(said, found.end())
        return self._quoted(said or response.reason_phrase)

    def _quoted(self, said: object) -> str:
        return " ".join(printable(self._endpoint.hidden(str(said), short_ones=True)).split())[:300]


class _Bounded(httpx2.SyncByteStream):
    """A body that is refused once it passes the limit."""

    def __init__(self, stream: Any, server: str) -> None:
        self._stream, self._server = stream, server

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._stream:
            if (size := size + len(chunk)) > limits.REPLY_MB * 1e6:
                raise PrefkitError(
                    f"{self._server} exceeded the reply limit of {limits.REPLY_MB} MB. Check --endpoint."
                )
            yield chunk

    def close(self) -> None:
        self._stream.close()


def _failure(response: httpx2.Response) -> str:
    """The status and the start of the body, on one line in lower case. A server may echo the whole request after it."""
    return " ".join(f"{response.status_code} {response.text[:1000]} .".lower().split())


def _size(message: Message) -> int:
    """A high guess at the tokens. Ollama counts 768 for an image, and Qwen-VL one for each 28 by 28 pixels."""
    return sum(
        len(part.encode()) // 2 if isinstance(part, str) else max(768, part.width * part.height // 28**2)
        for part in message
    )


def _content(part: str | Image.Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    part.copy().save(png := io.BytesIO(), "PNG")  # Saving writes to the image, which other threads share.
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

"""A dataset in which the brighter clip is the better one, and a chat server whose model knows that."""

import base64
import io
import itertools
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from annotators import AnnotateSettings, annotate
from data_cards import Episode, Pair, encode_video, write_dataset


@dataclass
class Call:
    path: str
    headers: dict
    body: dict
    text: str
    """With a # for each image."""
    images: list

    @property
    def greys(self):
        return [round(float(np.asarray(image).mean())) for image in self.images]

    @property
    def brighter(self):
        return "A" if self.greys[0] > self.greys[len(self.images) // 2] else "B"


def sees(call):
    reason = f"Clip {call.brighter} is the brighter one."
    return reason if "was judged better" in call.text else f"Choice: {call.brighter}\nReason: {reason}"


class StandIn(ThreadingHTTPServer):
    """``POST /v1/chat/completions``, as OpenAI's reference has it.

    ``answer(call)`` gives a reply's text, or a status with a body and headers, or ``None`` to hang up.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls, self.answer, self.sees, self.lock = [], sees, sees, threading.Lock()

    def completion(self, content, finish_reason="stop", model="seer-2026", **message):
        message = {"role": "assistant", "content": content, "refusal": None, **message}
        choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": model}
        return 200, head | {"system_fingerprint": "fp_1", "choices": [choice]}, {}

    def error(self, status, message="no", param=None, code=None, **headers):
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        return status, {"error": error}, {name.replace("_", "-"): value for name, value in headers.items()}

    def handle_error(self, request, client_address):
        """A client that was killed is no fault."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ((role, content),) = ((message["role"], message["content"]) for message in body["messages"])
        urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
        images = [Image.open(io.BytesIO(base64.b64decode(u.removeprefix("data:image/png;base64,")))) for u in urls]
        text = "".join(part["text"] if part["type"] == "text" else "#" for part in content)
        call = Call(self.path, dict(self.headers), body, text, images)
        with self.server.lock:
            self.server.calls.append(call)
            call.number = len(self.server.calls)
        known = self.path.partition("?")[0] == "/v1/chat/completions" and role == "user"
        if (answer := self.server.answer(call) if known else self.server.error(404, "Invalid URL")) is None:
            return
        status, sent, headers = self.server.completion(answer) if isinstance(answer, str) else answer
        sent = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(sent), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("PREFKIT_API_KEY", raising=False)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.01)
    with StandIn() as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.01,), daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def write(tmp_path):
    """Frame t of episode i is grey, at the level 12 i + 8 t. The episode of the higher number wins."""

    def run(pairs=6, instruction="shine", name="data", videos=True):
        episodes = [
            Episode(
                task="t", policy="p", observations=np.full((7, 1), i), actions=np.zeros((6, 1)), rewards=np.full(6, i)
            )
            for i in range(15)
        ]
        ids, rows = [episode.episode_id for episode in episodes], []
        for number, sides in enumerate(list(itertools.combinations(range(15), 2))[:pairs]):
            a, b = sides[:: 1 if number % 2 else -1]
            spans = {"episode_a": ids[a], "start_a": 0, "episode_b": ids[b], "start_b": 0, "length": 6}
            rows.append(Pair(task="t", instruction=instruction, label=float(a > b), annotator="ann", **spans))
        greys = {name: (12 * i + 8 * np.arange(7)).astype(np.uint8) for i, name in enumerate(ids)}
        films = {name: encode_video(np.tile(g[:, None, None, None], (1, 32, 48, 3))) for name, g in greys.items()}
        return write_dataset(tmp_path / name, {"train": episodes}, rows, videos=films if videos else None)

    return run


@pytest.fixture
def data(write):
    return write()


@pytest.fixture
def ask(server):
    """Has the stand-in's model label a dataset, and gives the new set's pairs."""

    def run(dataset, name="seen", overwrite=False, **flags):
        settings = AnnotateSettings(**{"teacher": "vlm", "model": "seer", "endpoint": server.url} | flags)
        return annotate(dataset, name, settings, overwrite=overwrite).pairs("train", name)

    return run


@pytest.fixture
def journal():
    """The answers in a dataset's one journal."""

    def read(dataset):
        (path,) = dataset.root.glob("journals/*.teacher*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()[1:]]

    return read

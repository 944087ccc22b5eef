"""Servers that are slow, busy, dead or indiscreet, and runs that are cut short."""

import base64
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import pytest

from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError, open_dataset

KEY = "sk-0123456789abcdef"


def test_calls_overlap_up_to_the_concurrency_and_no_further(data, server, ask):
    together, flying, most = threading.Barrier(3, timeout=30), set(), []

    def answer(call):
        flying.add(call.number)
        together.wait()
        most.append(len(flying))
        time.sleep(0.02 * (call.number % 3))  # So that replies overtake each other.
        flying.remove(call.number)
        return server.sees(call)

    server.answer = answer
    assert [p.label for p in ask(data, concurrency=3)] == [p.label for p in data.pairs()]
    assert max(most) == 3


@pytest.mark.slow
@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)], ids=["s", "date"])
def test_retry_after_holds_every_call_back(data, server, ask, header):
    times, both = [], threading.Barrier(2, timeout=30)

    def answer(call):
        times.append(time.monotonic())
        if call.number <= 2:
            both.wait()
        time.sleep(0.4 * (call.number == 2))
        return server.error(429, Retry_After=header()) if call.number == 1 else server.sees(call)

    server.answer = answer
    assert (len(ask(data, concurrency=2)), len(server.calls)) == (6, 13)
    assert min(times[2:]) - times[0] >= 1


@pytest.mark.slow
def test_passing_failures_are_tried_again(write, server, ask):
    failures = [None, server.error(500), (502, b"<html>", {}), server.error(429, Retry_After="0.01"), "slow"]

    def answer(call):
        given = failures[call.number - 1] if call.number <= len(failures) else server.sees(call)
        return time.sleep(1.5) if given == "slow" else given

    server.answer = answer
    (pair,) = ask(write(1), concurrency=1, timeout=1)
    assert (pair.label, len(server.calls)) == (1, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "message", "tries"),
    [
        (lambda s: None, "cannot be reached", 3),
        (lambda s: s.error(429, "slow", Retry_After="0.01"), r"429 \(slow\).*rate limit", 3),
        (lambda s: s.error(429, Retry_After="3600"), "Retry-After: 3600", 1),
        (lambda s: s.error(400, "no images"), r"400 \(no images\).* takes images", 1),
        (lambda s: s.error(404, "no such model"), "Check --model", 1),
        (lambda s: s.error(401), "refused a call without a key .* PREFKIT_API_KEY", 1),
        (lambda s: (200, b"<html>", {}), "not a chat completion", 1),
        (lambda s: (200, {"choices": []}, {}), "not a chat completion", 1),
        (lambda s: (307, b"", {"Location": f"{s.url}/elsewhere"}), "answered 307", 1),
        (lambda s: (200, b" " * 2_100_000, {}), "limit of 2 MB", 1),
    ],
)
def test_a_lasting_failure_loses_no_answer(data, server, ask, journal, failure, message, tries):
    server.answer = lambda call: server.sees(call) if call.number <= 5 else failure(server)
    with pytest.raises(PrefkitError, match=f"{message}.*\n.*5 answers"):
        ask(data, concurrency=1, retries=2)
    assert (len(journal(data)), len(server.calls)) == (5, 5 + tries)
    server.answer, server.calls = server.sees, []
    assert [p.label for p in ask(data)] == [p.label for p in data.pairs()]
    assert len(server.calls) == 7


def test_a_server_that_has_gone_is_named(data, server, ask):
    server.shutdown()
    server.socket.shutdown(2)  # The port stays ours, and refuses.
    with pytest.raises(PrefkitError, match=f"127.0.0.1:{server.server_port}.*ConnectError"):
        ask(data, retries=1)
    assert not list(data.root.glob("journals/*"))


@pytest.mark.slow
def test_replies_on_their_way_are_saved_after_another_call_fails(data, server, ask, journal):
    together = threading.Barrier(4, timeout=30)

    def answer(call):
        together.wait()
        return server.error(400) if call.number == 1 else time.sleep(0.5) or server.sees(call)

    server.answer = answer
    with pytest.raises(PrefkitError, match=" 400 "):
        ask(data)
    assert (len(journal(data)), len(server.calls)) == (3, 4)


def test_a_model_that_knows_the_options_by_other_names_gets_those(data, server, ask):
    def answer(call):
        for name, code in (("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value")):
            if name in call.body:
                return server.error(400, param=name, code=code)
        return server.sees(call)

    server.answer = answer
    assert len(ask(data, max_tokens=99)) == 6
    assert (server.calls[0].body["temperature"], server.calls[-1].body["max_completion_tokens"]) == (0, 99)


def test_a_filtered_pair_does_not_stop_the_rest_and_a_changed_model_is_told(data, server, ask, capsys):
    odd = {1: server.error(400, code="content_filter"), 3: server.completion("tie", model="/opt/new.gguf")}
    server.answer = lambda call: odd.get(call.number) or server.sees(call)
    assert len(ask(data, concurrency=1)) == 5
    assert "10 calls by seer-2026 fp_1; 1 calls by new.gguf fp_1" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "other"}, "--model seer"),
        ({"frames": 2}, "--frames 4"),
        ({"grid": False}, "with --grid"),
        ({"max_tokens": 999}, "--max-tokens 256"),
        ({"model": "/other/seer"}, "another --model"),
        ({"reasons_only": True}, "without --reasons-only"),
        ({"prompt": "mine.txt"}, "another prompt"),
    ],
)
def test_answers_under_another_setup_are_never_mixed_in(data, server, ask, change, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").write_text("{clip_a} {clip_b}")
    server.answer = lambda call: server.error(400) if call.number == 4 else server.sees(call)
    with pytest.raises(PrefkitError):
        ask(data, concurrency=1)
    with pytest.raises(PrefkitError, match=f"3 answers .*{named}"):
        ask(data, **change)
    with pytest.raises(PrefkitError, match=r"3 answers .*--teacher vlm\."):
        annotate(data, "seen", AnnotateSettings(teacher=lambda a, b, rng: 1))
    ask(data, overwrite=True, **change)
    assert len(server.calls) == 4 + (6 if "reasons_only" in change else 12)
    assert len((data.root / "journals/seen.teacher-1.jsonl").read_text().splitlines()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("place", ["environment", "password", "query"])
def test_credentials_reach_the_server_and_nothing_else(data, server, cli, monkeypatch, place):
    basic = base64.b64encode(f"me:{KEY}".encode()).decode()
    url = {"password": server.url.replace("//", f"//me:{KEY}@"), "query": f"{server.url}?key={KEY}"}.get(place)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Key: of-another-program")
    if url is None:
        monkeypatch.setenv("PREFKIT_API_KEY", KEY)

    def echo(call):
        said = f"{KEY} {call.path} {call.headers.get('Authorization')}"
        odd = {1: said, 3: server.error(503, said), 5: server.error(400, "x" * 290 + said)}
        return odd.get(call.number) or server.completion(f"Choice: {call.brighter}\nReason: so {said}", model=said)

    server.answer = echo
    words = ["annotate", data.root, "--name", "seen", "--teacher", "vlm", "--model", "m", "--concurrency", 1]
    runs = [cli("pref-gen", *words, "--endpoint", url or server.url, fails=fails) for fails in (True, False)]
    assert "another-program" not in str([call.headers for call in server.calls])
    sent = {"environment": f"Bearer {KEY}", "password": f"Basic {basic}", "query": None}[place]
    assert {(call.headers.get("Authorization"), KEY in call.path) for call in server.calls} == {(sent, not sent)}
    written = [path.read_bytes() for path in data.root.rglob("*") if path.is_file()]
    written += [repr(open_dataset(data.root).pairs("train", "seen")).encode()]
    written += [(run.stdout + run.stderr).encode() for run in runs]
    assert not [text for text in written if KEY[:9].encode() in text or basic.encode() in text]
    assert "[hidden]" in runs[0].stderr and "model-labelled" in (data.root / "README.md").read_text()


@pytest.mark.parametrize("address", ["me:{key}@{host}", "http://me:{key}/x@{host}", "ftp://{key}@{host}", "http://"])
def test_a_faulty_address_is_not_quoted(data, server, ask, address):
    address = address.format(key=KEY, host=server.url.removeprefix("http://"))
    with pytest.raises(PrefkitError, match="--endpoint") as refusal:
        ask(data, endpoint=address)
    assert KEY not in str(refusal.value) + repr(AnnotateSettings(teacher="vlm", model="m", endpoint=address))


def test_a_refused_or_unsendable_key_is_not_quoted_even_in_part(data, server, ask, monkeypatch):
    server.answer = lambda call: server.error(401, f"Incorrect API key provided: {KEY[:6]}****{KEY[-4:]}")
    for key, message in ((KEY, "refused the credentials"), (f"{KEY}\n{KEY}", "invalid character")):
        monkeypatch.setenv("PREFKIT_API_KEY", key)
        with pytest.raises(PrefkitError, match=message) as refusal:
            ask(data)
        assert KEY[-4:] not in str(refusal.value)


def start(data, server):
    words = ["annotate", data.root, "--name", "seen", "--teacher", "vlm", "--model", "seer", "--endpoint", server.url]
    return subprocess.Popen(
        [Path(sys.executable).with_name("pref-gen"), *words],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    )


@pytest.mark.slow
def test_three_kills_in_a_hundred_pairs_repeat_only_the_calls_in_flight(write, server):
    data, held = write(100), []
    for answered in (31, 60, 45):
        limit, full, dead = len(server.calls) + answered, threading.Event(), threading.Event()

        def answer(call, limit=limit, full=full, dead=dead):
            if call.number <= limit:
                return server.sees(call)
            held.append(tuple(call.greys))
            if call.number == limit + 4:
                full.set()
            return dead.wait(120) and None

        server.answer = answer
        with start(data, server) as run:
            reached = full.wait(120)
            run.send_signal(signal.SIGKILL)
        dead.set()
        assert (reached, run.returncode) == (True, -signal.SIGKILL)
    server.answer = server.sees
    with start(data, server) as run:
        assert "136 answers" in run.communicate()[1]
    made = Counter(tuple(call.greys) for call in server.calls)
    assert (len(made), len(held)) == (200, 12) and made - Counter(set(made)) == Counter(held)
    assert [p.label for p in open_dataset(data.root).pairs("train", "seen")] == [p.label for p in data.pairs()]


@pytest.mark.slow
def test_ctrl_c_saves_the_replies_on_their_way(data, server, journal):
    together, heard = threading.Barrier(5, timeout=120), threading.Event()
    server.answer = lambda call: (together.wait(), heard.wait(120), server.sees(call))[-1]
    with start(data, server) as run:
        together.wait()
        run.send_signal(signal.SIGINT)
        assert "Ctrl-C" in run.stderr.readline()
        heard.set()
        assert " 4 answers" in run.stderr.read()
    assert (len(journal(data)), len(server.calls)) == (4, 4)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_silent_server(data, server):
    together, over = threading.Barrier(5, timeout=120), threading.Event()
    server.answer = lambda call: (together.wait(), over.wait(120), None)[-1]
    with start(data, server) as run:
        together.wait()
        run.send_signal(signal.SIGINT)
        assert "Another Ctrl-C" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        try:
            assert run.wait(20) != 0
        finally:
            over.set()

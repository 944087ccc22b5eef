"""The page's server, over real HTTP. Clips are flat colours that name their segment, to keep these tests quick."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

from annotators import AnnotateSettings, LabelSettings, annotate, browsing_page, labelling_page
from data_cards import PrefkitError, decode_video, encode_video, open_dataset, validate
from data_cards.card.dataset import edit_dataset
from data_cards.format.schema import encode_videos

pytestmark = pytest.mark.slow


class Client:
    def __init__(self, address):
        self.address = address

    def send(self, path, body=None, **headers):
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.address + path, data, {"Content-Type": "application/json"} | headers)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read()
        except HTTPError as error:
            return error.code, error.read()

    def state(self):
        return json.loads(self.send("api/state")[1])

    def answer(self, choice, reason=""):
        return self.send("api/answer", {"token": self.state()["question"]["token"], "choice": choice, "reason": reason})

    def undo(self):
        return self.send("api/undo", {"token": self.state()["undo"]})

    def shade(self, side):
        return decode_video(self.send(f"clips/{self.state()['question']['token']}/{side}.mp4")[1]).mean()


@pytest.fixture
def drawn():
    return []


@pytest.fixture
def page(metaworld_copy, metaworld_data, drawn):
    """Opens a page on which an episode's clips are brighter the later it is stored."""
    ids = [episode.episode_id for episode in metaworld_data.episodes()]

    def render(segment):
        drawn.append((segment.episode.episode_id, segment.start))
        return np.full((2, 16, 16, 3), 20 * ids.index(segment.episode.episode_id), np.uint8)

    @contextmanager
    def serve(name="ann", **settings):
        with labelling_page(metaworld_copy, name, LabelSettings(**{"port": 0} | settings), render=render) as address:
            yield Client(address)

    serve.pairs = lambda name="ann": open_dataset(metaworld_copy).pairs("train", name)
    serve.a_is_brighter = lambda pair: ids.index(pair.episode_a) > ids.index(pair.episode_b)
    serve.journal = metaworld_copy / "journals" / "ann.jsonl"
    return serve


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_people_label_at_once(page, metaworld_copy):
    with page("ann", budget=12) as ann, page("bob", budget=12) as bob:
        for client in [ann, bob] * 12:
            assert client.answer("left" if client.shade("left") > client.shade("right") else "right")[0] == 200
        assert (ann.state()["question"], ann.state()["done"]) == (None, 12)
        eventually(lambda: {"ann", "bob"} <= set(open_dataset(metaworld_copy).label_sets))
    for name in ("ann", "bob"):
        assert [pair.label == page.a_is_brighter(pair) for pair in page.pairs(name)] == [True] * 12
    assert validate(metaworld_copy) == []


def test_no_answer_is_taken_into_the_hubs_cache(metaworld_copy, tmp_path):
    (snapshots := tmp_path / "datasets--alice--toy" / "snapshots").mkdir(parents=True)
    cached = metaworld_copy.rename(snapshots / "0123abcd")
    with (
        pytest.raises(PrefkitError, match="hf download alice/toy"),
        labelling_page(cached, "ann", LabelSettings(port=0)),
    ):
        pass
    assert not (cached / "journals").exists()


def test_the_page_is_told_only_the_task(page):
    with page(budget=2) as client:
        state = client.state()
    assert set(state) == {
        "mode",
        "name",
        "done",
        "total",
        "question",
        "next",
        "undo",
        "reasons",
        "groups",
        "max_reason_length",
        "views",
    }
    assert (set(state["question"]), state["reasons"]) == ({"token", "instruction"}, [])
    assert not page.journal.exists()


def test_clips_are_drawn_ahead_and_once(page, drawn, metaworld_copy):
    with page(budget=3) as client:
        eventually(lambda: len(drawn) >= 4)
        for _ in range(3):
            client.shade("left"), client.shade("right"), client.answer("tie")
    count = len(drawn)
    with page("bob", budget=3) as client:
        client.shade("left"), client.shade("right")
    assert len(drawn) == len(set(drawn)) == count


def test_closing_turns_away_a_request_that_waits_for_a_clip(metaworld_copy):
    asked, answered = threading.Event(), threading.Event()

    class Slow:
        views = ("front", "side")

        def __call__(self, segment):
            return np.zeros((2, 16, 16, 3), np.uint8)

        def view(self, name):
            asked.set()
            answered.wait(60)
            return self

    settings = LabelSettings(port=0, budget=1)
    with ThreadPoolExecutor(1) as pool, browsing_page(metaworld_copy, settings, render=Slow()) as address:
        token = Client(address).state()["question"]["token"]
        reply = pool.submit(Client(address).send, f"clips/{token}/left.mp4?view=side")
        reply.add_done_callback(lambda _: answered.set())
        assert asked.wait(60)
    status, message = reply.result()
    assert (status, b"has been closed" in message) == (400, True)


def test_clips_are_drawn_and_closed_on_one_thread_and_a_failure_is_named(metaworld_copy):
    threads = []

    class Camera:
        views = ("front", "side")

        def __call__(self, segment):
            threads.append(threading.get_ident())
            return np.zeros((2, 16, 16, 3), np.uint8)

        def view(self, name):
            raise ValueError("the lens is cracked")

        def close(self):
            threads.extend([threading.get_ident(), "closed"])

    with browsing_page(metaworld_copy, LabelSettings(port=0, budget=3), render=Camera()) as address:
        client = Client(address)
        status, message = client.send(f"clips/{client.state()['question']['token']}/left.mp4?view=side")
        assert (status, b"the lens is cracked" in message, client.shade("left")) == (400, True, 0)
    assert (len(set(threads[:-1])), threads[-1]) == (1, "closed")


def test_an_answer_or_undo_sent_twice_counts_once(page, metaworld_copy):
    with page(budget=3) as client:
        client.answer("skip")
        body = {"token": client.state()["question"]["token"], "choice": "left"}
        assert [client.send("api/answer", body)[0] for _ in range(2)] == [200, 409]
    assert len(page.pairs()) == 1
    with page(budget=3) as client:
        assert [client.send("api/undo", body)[0] for _ in range(2)] == [200, 409]
        assert (client.send("api/answer", body)[0], client.state()["done"]) == (409, 1)
    assert "ann" not in open_dataset(metaworld_copy).label_sets
    assert validate(metaworld_copy) == []
    with pytest.raises(PrefkitError, match=r"'ann'.*--name"):
        annotate(metaworld_copy, "ann", AnnotateSettings(teacher="oracle"))


def test_a_journal_with_swapped_sides_goes_on_and_its_reasons_are_not_offered_for_other_sides(page, metaworld_data):
    ids = [pair.pair_id for pair in metaworld_data.pairs()[:2]]
    entries = [{"reason": "B is faster", "typed": "A is faster"}, {"reason": "first one is closer"}]
    lines = [{"pair_id": name, "choice": "b", "left": "b"} | entry for name, entry in zip(ids, entries, strict=True)]
    page.journal.parent.mkdir(exist_ok=True)
    page.journal.write_text("\n".join(map(json.dumps, [{"format_version": 1, "journal": "0f"}, *lines])) + "\n")
    with page() as client:
        assert client.state()["reasons"] == ["A is faster", "first one is closer"]
        assert [(pair.label, pair.reason) for pair in page.pairs()] == [(0, "B is faster"), (0, "first one is closer")]
        assert "draft" not in json.loads(client.undo()[1])["question"]
        client.answer("right", "second one is closer")
    assert [(pair.label, pair.reason) for pair in page.pairs()] == [(0, "B is faster"), (0, "second one is closer")]


def test_an_undone_reason_outlasts_a_restart(page):
    with page(budget=1) as client:
        client.answer("left", "it is calm")
        client.undo()
    with page(budget=1) as client:
        assert client.state()["question"]["draft"] == "it is calm"


def test_other_hosts_and_origins_are_refused(page):
    with page(budget=1) as client:
        port, body = urlsplit(client.address).port, {"token": client.state()["question"]["token"], "choice": "tie"}
        for headers in (
            {"Host": f"example.com:{port}"},
            {"Host": "localhost.example.com"},
            {"Origin": "http://example.com"},
            {"Origin": f"http://127.0.0.1:{port + 1}"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert client.send("api/state", **headers)[0] == client.send("api/answer", body, **headers)[0] == 403
        assert client.send("api/answer", body, **{"Content-Type": "text/plain"})[0] == 415
        status, message = client.answer("left", "x" * 501)
        assert (status, b"500" in message) == (400, True)
        assert client.answer("left", "\ud800")[0] == client.answer("explain", "x")[0] == 400
        assert client.state()["done"] == 0
        assert client.send("api/answer", body, Host="localhost:9", Origin="http://localhost:9")[0] == 200


def test_a_torn_line_is_dropped_and_other_damage_is_refused(page):
    with page(budget=3) as client:
        client.answer("left", "first")
    header, entry = page.journal.read_text().splitlines(keepends=True)
    page.journal.write_text(header + entry + entry[:30])
    with page(budget=3) as client:
        client.answer("right", "second")
    assert [pair.reason for pair in page.pairs()] == ["first", "second"]
    for content, message in ((header + "oops\n" + entry, "ann.jsonl, line 2"), (header + entry, "'ann'.*ann.jsonl")):
        page.journal.write_text(content)
        with pytest.raises(PrefkitError, match=message), page():
            pass
        assert page.journal.read_text() == content
    page.journal.unlink()
    with pytest.raises(PrefkitError, match=r"'ann'.*--name"), page():
        pass
    assert len(page.pairs()) == 2


def test_a_failed_write_is_not_acknowledged(page, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with page(budget=1) as client:
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full)
            status, message = client.answer("left")
        assert (status, b"No space left" in message, client.state()["done"]) == (400, True, 0)
        client.answer("tie")
    assert len(page.journal.read_text().splitlines()) == 2


def test_taken_names_and_ports_are_refused(page, metaworld_copy):
    with socket.create_server(("127.0.0.1", 0)) as taken, page(budget=1):
        for name, settings, message in (
            ("ann", {}, "'ann'.*--name"),
            ("regret", {}, "'regret'.*--name"),
            ("Ann Lee", {}, "Ann Lee"),
            ("bob", {"port": taken.getsockname()[1]}, "--port"),
        ):
            with pytest.raises(PrefkitError, match=message), page(name, **settings):
                pass
    with pytest.raises(PrefkitError, match="render="), labelling_page(metaworld_copy, "ann", LabelSettings(port=0)):
        pass
    assert not any(page.journal.parent.iterdir())


def test_reasons_alone_follow_the_order_and_keep_the_labels(page, metaworld_data, tmp_path):
    chosen = [pair for pair in metaworld_data.pairs() if pair.label != 0.5][:-7:-1]
    (tmp_path / "order.csv").write_text("\n".join(["pair_id", *(pair.pair_id for pair in chosen)]))
    with page(reasons_only=True, order=tmp_path / "order.csv", budget=5) as client:
        assert client.answer("explain")[0] == client.answer("left")[0] == 400
        for pair in chosen[:5]:
            brighter = "left" if client.shade("left") > client.shade("right") else "right"
            assert (client.state()["question"]["preferred"] == brighter) == (pair.label == page.a_is_brighter(pair))
            client.answer("explain", pair.pair_id)
    assert [pair.label for pair in page.pairs()] == [pair.label for pair in metaworld_data.pairs()]
    assert {p.pair_id: p.reason for p in page.pairs() if p.reason} == {p.pair_id: p.pair_id for p in chosen[:5]}
    with pytest.raises(PrefkitError, match="--reasons-only --labels pairs"), page():
        pass


def test_browsing_cuts_stored_videos_and_takes_no_answers(metaworld_copy, metaworld_data):
    ramp = encode_video(np.arange(0, 194, 2, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8))
    with edit_dataset(metaworld_copy) as draft:
        for split in metaworld_data.splits:
            draft.add_file(encode_videos(split, 0, {e.episode_id: ramp for e in metaworld_data.episodes(split)}))
    with browsing_page(metaworld_copy, LabelSettings(port=0, budget=1)) as address:
        client = Client(address)
        shown = client.state()["question"]
        pair = next(pair for pair in metaworld_data.pairs() if pair.pair_id == shown["token"])
        frames = decode_video(client.send(f"clips/{pair.pair_id}/right.mp4")[1])
        assert frames.mean(axis=(1, 2, 3)) == pytest.approx(2 * (pair.start_b + np.arange(33)), abs=5)
        assert client.answer("left")[0] == 405
        status, message = client.send(f"clips/{shown['token']}/left.mp4?view=mian")
        assert (status, b"main" in message) == (400, True)
    totals = [sum(value for _, value in segment["terms"]) for segment in shown["segments"]]
    assert totals == pytest.approx([pair.score_a, pair.score_b], abs=1e-3)
    judged = {row["labels"]: (row["label"], row["reason"]) for row in shown["judgments"]}
    assert (judged["pairs"], set(judged)) == ((pair.label, pair.reason), {"pairs", "regret", "policy-regret"})

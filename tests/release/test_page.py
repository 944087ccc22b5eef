"""The page's routes, on a journal that the release began."""

import json
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

import annotators
import data_cards

ANY_PORT = annotators.LabelSettings(port=0)


def send(address, path, **body):
    request = Request(address + path, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response) if path.startswith("api/") else response.read()


def grey(segment):
    return np.full((segment.length + 1, 16, 16, 3), 128, np.uint8)


def answers():
    return {p.pair_id: (p.label, p.reason) for p in data_cards.open_dataset("imported").pairs(labels="ann")}


def test_a_persons_journal_goes_on_where_it_stopped(stored, holds):
    journal, before = stored / "imported/journals/ann.jsonl", answers()
    begun = journal.read_bytes()
    with annotators.labelling_page("imported", "ann", ANY_PORT, render=grey) as address:
        state = send(address, "api/state")
        assert b"<html" in send(address, "")
        for side in ("left", "right"):
            clip = data_cards.decode_video(send(address, f"clips/{state['question']['token']}/{side}.mp4"))
            assert clip.mean() == pytest.approx(128, abs=3)
        answered = send(address, "api/answer", token=state["question"]["token"], choice="right", reason="a slip")
        undone = send(address, "api/undo", token=answered["undo"])
        assert (answered["done"], undone["done"], undone["draft"]) == (5, 4, "a slip")
        state = undone
        for choice in ("left", "right", "tie", "skip"):
            token = state["question"]["token"]
            state = send(address, "api/answer", token=token, choice=choice)
        with pytest.raises(HTTPError) as refusal:
            send(address, "api/answer", token=token, choice="left")
        assert (refusal.value.code, "error" in json.load(refusal.value)) == (409, True)
    assert journal.read_bytes().startswith(begun)
    assert before.items() < answers().items()
    shown = {key: state[key] for key in ("mode", "name", "done", "total", "question", "next", "reasons")}
    holds("labelling", {"state": shown, "answers": answers()})
    assert {"max_reason_length", "undo"} <= state.keys()


def test_reasons_alone_are_asked_for(stored):
    settings = annotators.LabelSettings(port=0, reasons_only=True, budget=1)
    with annotators.labelling_page("videos", "why", settings) as address:
        state = send(address, "api/state")
        assert (state["mode"], state["question"]["preferred"] in ("left", "right")) == ("reasons", True)
        send(address, "api/answer", token=state["question"]["token"], choice="explain", reason="it is larger")
    dataset = data_cards.open_dataset("videos")
    assert [(p.label, p.reason) for p in dataset.pairs(labels="why")] == [(dataset.pairs()[0].label, "it is larger")]


def test_browsing_shows_the_stored_labels(stored, holds):
    with annotators.browsing_page("imported", ANY_PORT, render=grey) as address:
        state = send(address, "api/state?index=1")
        assert data_cards.decode_video(send(address, f"clips/{state['question']['token']}/left.mp4")).ndim == 4
    holds("browsing", state)

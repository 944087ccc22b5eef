"""The page on episodes that have no pairs: grades, and pairs chosen from the answers so far."""

import json
from contextlib import contextmanager

import httpx2
import numpy as np
import pytest
from playwright.sync_api import expect

from annotators import LabelSettings, ProposeSettings, labelling_page, propose, rank_by_answers
from data_cards import Episode, PrefkitError, decode_video, encode_video, open_dataset, validate, write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path):
    """An episode's video is brighter the higher its number. The last three are in validation."""
    episodes = [
        Episode(
            task="lift",
            policy="p",
            observations=np.full((5 + n % 3, 1), n),
            actions=np.zeros((4 + n % 3, 1)),
            attributes={"source_index": n},
        )
        for n in range(11)
    ]
    shades = (np.full((len(e) + 1, 16, 16, 3), 20 * n + 20, np.uint8) for n, e in enumerate(episodes))
    videos = {e.episode_id: encode_video(frames) for e, frames in zip(episodes, shades, strict=True)}
    splits = {"train": episodes[:8], "validation": episodes[8:]}
    return write_dataset(tmp_path / "data", splits, tasks={"lift": "Lift it."}, videos=videos).root


class Person:
    def __init__(self, client):
        self.client, self.state = client, client.get("api/state").json()

    def sees(self, side="left"):
        video = self.client.get(f"clips/{self.state['question']['token']}/{side}.mp4").content
        return round(decode_video(video).mean() / 20) - 1

    def answer(self, choice):
        reply = self.client.post("api/answer", json={"token": self.state["question"]["token"], "choice": choice})
        self.state = reply.raise_for_status().json()

    def undo(self):
        self.state = self.client.post("api/undo", json={"token": self.state["undo"]}).json()

    def compare(self, better=lambda a, b: a > b):
        """Answers all that is asked, and gives the pairs."""
        seen = []
        while self.state["question"]:
            seen.append((self.sees(), self.sees("right")))
            announced = self.state["next"]
            self.answer("left" if better(*seen[-1]) else "right")
            assert (self.state["question"] or {}).get("token") == announced
        return seen


@contextmanager
def sitting(root, name="me", **settings):
    page = labelling_page(root, name, LabelSettings(port=0, **settings))
    with page as address, httpx2.Client(base_url=address, trust_env=False, timeout=120) as client:
        yield Person(client)


def test_chosen_pairs_are_never_repeated_over_sittings_and_sort_the_episodes(root):
    with sitting(root, budget=5) as me:
        seen = me.compare()
        me.undo()
        assert me.compare() == seen[-1:]
    assert len({number for pair in seen for number in pair}) == 10
    with sitting(root, budget=100) as me:
        assert (me.state["done"], me.state["total"]) == (5, 28 + 3)
        seen += me.compare()
    assert len(set(map(frozenset, seen))) == len(seen) == 31
    assert [row.source_index for row in rank_by_answers(root) if row.source_index < 8] == [7, 6, 5, 4, 3, 2, 1, 0]
    assert validate(root) == []


def test_answers_that_only_the_journal_has_come_back_after_a_crash(root):
    with sitting(root, budget=3) as me:
        me.compare()
    (root / "journals/again.jsonl").write_bytes((root / "journals/me.jsonl").read_bytes())
    stored = {p.pair_id: p.label for split in ("train", "validation") for p in open_dataset(root).pairs(split, "me")}
    manifest = json.loads((root / "manifest.json").read_text())
    manifest |= {"label_sets": {}, "files": {k: v for k, v in manifest["files"].items() if "pairs_me" not in k}}
    (root / "manifest.json").write_text(json.dumps(manifest))
    with sitting(root, "again", budget=3):
        dataset = open_dataset(root)
    assert {p.pair_id: p.label for split in dataset.splits for p in dataset.pairs(split, "again")} == stored


@pytest.mark.parametrize("proposed", [False, True])
def test_pairs_follow_the_answers_unless_all_are_to_get_the_same(root, proposed):
    if proposed:
        propose(root, ProposeSettings(pairs=24))

    def asked(name, modulus, **settings):
        with sitting(root, name, budget=14, **settings) as person:
            return person.compare(lambda a, b: 5 * a % modulus > 5 * b % modulus)

    assert asked("ann", 11) != asked("bob", 13)
    assert asked("cat", 11, same_pairs=True) == asked("dan", 13, same_pairs=True)
    if proposed:
        dataset = open_dataset(root)
        assert {pair.pair_id for pair in dataset.pairs("train", "ann")} < {query.pair_id for query in dataset.queries()}


def test_grading_goes_on_later_in_every_split(root):
    with sitting(root, grade=True, budget=1) as me:
        with pytest.raises(httpx2.HTTPStatusError):
            me.answer("left")
        me.answer(str(1 + me.sees() // 3))
    assert open_dataset(root).label_sets == []
    with sitting(root, grade=True) as me:
        assert (me.state["done"], me.state["total"]) == (1, 11)
        while me.state["question"]:
            me.answer(str(1 + me.sees() // 3))
    assert {row.source_index: row.grade for row in rank_by_answers(root)} == {n: 1 + n // 3 for n in range(11)}
    assert (len(open_dataset(root).pairs("validation", "me")), validate(root)) == (2, [])
    with pytest.raises(PrefkitError, match="with --grade"), sitting(root):
        pass


def test_grading_by_keys_in_the_browser(root, tab):
    def press(key, answered):
        expect(tab.get_by_role("button", name="Undo" if key == "Control+z" else "Skip")).to_be_enabled()
        tab.keyboard.press(key)
        expect(tab.locator("#count")).to_have_text(f"{answered} of 11 answered")

    with labelling_page(root, "me", LabelSettings(port=0, grade=True)) as address:
        tab.goto(address)
        press("2", 1)
        expect(tab.locator("video")).to_have_count(1)
        tab.keyboard.type("drops 2 cups\n")
        press("1", 2)
        press("Control+z", 1)
        expect(tab.locator("#reason")).to_have_value("drops 2 cups")
        press("3", 2)
        press("ArrowDown", 3)
        tab.get_by_role("button", name="Very good").click()
        expect(tab.locator("#count")).to_have_text("4 of 11 answered")
    given = {(grade.grade, grade.reason) for grade in open_dataset(root).grades("me")}
    assert given == {(2, None), (3, "drops 2 cups"), (5, None)}

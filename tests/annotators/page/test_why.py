"""A reason after the choice, and the buttons of earlier reasons."""

import subprocess
import sys
from urllib.parse import urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

from annotators import LabelSettings, labelling_page
from annotators.questions import reason_digest
from data_cards import open_dataset
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import ReasonGroup
from tests.annotators.page.labeller import HTML, write

pytestmark = pytest.mark.slow


def test_the_choice_is_saved_at_once_and_its_reason_follows(ann, tab):
    ann.open(budget=5)
    tab.get_by_label("Ask why").check()
    with ann.slow():
        tab.keyboard.press("ArrowRight")
        tab.keyboard.type("it li")
    expect(tab.locator("figure.preferred")).to_have_text("B")
    assert [entry["choice"] for entry in ann.journal()] == ["b"]
    tab.keyboard.type(f"fts  {HTML}\n")
    for answered, key, typed in (
        (1, "ArrowLeft", "\n"),
        (2, "ArrowUp", ""),
        (3, "ArrowLeft", "1\n"),
        (4, "ArrowLeft", ""),
    ):
        ann.sees(answered)
        tab.keyboard.press(key)
        if key != "ArrowUp":
            expect(ann.button("Go on")).to_be_enabled()
        tab.keyboard.type(typed)
    tab.locator("#earlier button").dblclick()
    expect(tab.locator("h1")).to_have_text("All done")
    assert (tab.title(), tab.locator("img, b").count()) == ("prefkit", 0)
    reason = f"it lifts  {HTML}"
    assert [(p.label, p.reason) for p in ann.pairs()] == [(0, reason), (1, None), (0.5, None), (1, reason), (1, reason)]


def test_a_choice_and_half_a_reason_outlast_the_server_the_tab_and_undo(ann, tab):
    ann.open()
    tab.get_by_label("Ask why").check()
    tab.keyboard.press("ArrowLeft")
    expect(ann.button("Go on")).to_be_enabled()
    tab.keyboard.type("it is ca")
    assert [(pair.label, pair.reason) for pair in ann.pairs()] == [(1, None)]
    tab.keyboard.press("Enter")
    expect(tab.locator("#message")).to_contain_text("does not answer")

    ann.stack.enter_context(labelling_page(ann.root, "ann", LabelSettings(port=urlsplit(tab.url).port, seed=5)))
    tab.evaluate("sessionStorage.clear()")
    tab.reload()
    expect(tab.locator("figure.preferred")).to_have_text("A")
    expect(ann.box).to_have_value("it is ca")
    ann.button("Undo").click()
    ann.sees(0)
    tab.keyboard.type("lm\n")
    tab.keyboard.press("ArrowRight")
    ann.sees(1)
    assert [(pair.label, pair.reason) for pair in ann.pairs()] == [(0, "it is calm")]
    assert tab.evaluate("Object.keys(localStorage)") == ["ask why"]


def test_a_second_choice_or_a_skip_cannot_replace_the_one_that_is_being_explained(ann):
    address = ann.stack.enter_context(labelling_page(ann.root, "ann", LabelSettings(port=0)))
    with httpx2.Client(base_url=address, trust_env=False) as page:
        body = {"token": page.get("api/state").json()["question"]["token"], "choice": "left", "ask_why": True}
        token = page.post("api/answer", json=body).json()["question"]["token"]
        tries = [body | {"choice": "right"}, {"token": token, "choice": "right"}, {"token": token, "choice": "skip"}]
        assert [page.post("api/answer", json=each).status_code for each in tries] == [409, 400, 400]
    assert [pair.label for pair in ann.pairs()] == [1]


def test_earlier_reasons_are_grouped_by_their_words_or_stored_aspects_with_no_model(tmp_path):
    root = write(tmp_path / "d", "push the puck")
    with edit_dataset(root) as draft:
        for text in ("no jerks", "it glides"):
            draft.manifest.reason_groups[reason_digest(text)] = ReasonGroup(aspects={"smoothness": 1}, by="corrected")
    reasons = [
        "it is Faster",
        "the puck is closer",
        "no jerks",
        "more fast",
        "it glides",
        "less jerky",
        "more on the puck",
    ]
    script = """import sys, annotators, httpx2
with annotators.labelling_page(sys.argv[1], "ann", annotators.LabelSettings(port=0)) as address:
    with httpx2.Client(base_url=address, trust_env=False) as page:
        state = page.get("api/state").json()
        for reason in sys.argv[2:]:
            body = {"token": state["question"]["token"], "choice": "left", "reason": reason}
            state = page.post("api/answer", json=body).json()
print([(group["name"], group["texts"]) for group in state["groups"]], "torch" in sys.modules)"""
    printed = subprocess.run([sys.executable, "-c", script, root, *reasons], capture_output=True, text=True, check=True)
    groups = [
        ("faster", ["it is Faster", "more fast"]),
        ("smoothness", ["no jerks", "it glides", "less jerky"]),
        ("", ["the puck is closer", "more on the puck"]),
    ]
    assert printed.stdout == f"{groups} False\n"
    assert [pair.reason for pair in open_dataset(root).pairs(labels="ann")] == reasons

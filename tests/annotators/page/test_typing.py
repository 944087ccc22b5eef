"""Typing reasons in Chromium: no letter is lost, or taken for a command."""

import pytest
from playwright.sync_api import expect

from tests.annotators.page.labeller import COLOURS, Labeller

SENTENCE = "that bus is faster, stub 1 puts the puck further"
REASONS = [
    "it goes from A to B, A LOT faster",
    "both miss, first one is closer; the right one is picked up",
    "à gauche\u00a0: plus doux",
    "左の方が速い\u3000Ａ",
    "اليسار أسرع من B",
    "\u095bयादा तेज़ cafe\u0301",
    "👈🏽 👨‍👩‍👧 10/10",
]


@pytest.mark.slow
def test_typing_is_never_a_command(ann, tab):
    ann.open()
    tab.keyboard.type(SENTENCE + "\n")
    expect(ann.box).to_have_value(SENTENCE)
    tab.keyboard.press("ArrowLeft")
    tab.keyboard.type(SENTENCE + " too\n")  # It begins while the answer is on its way.
    ann.sees(1)
    expect(ann.box).to_have_value(SENTENCE + " too")
    ann.box.blur()
    tab.keyboard.press("Control+z")
    ann.button("Undo").focus()
    tab.keyboard.type("but ")
    tab.keyboard.press("ArrowRight")
    ann.sees(1)
    assert [entry["reason"] for entry in ann.journal()] == [SENTENCE]


@pytest.mark.slow
def test_reasons_alone_are_typed_one_after_another(ann, tab):
    ann.open(reasons_only=True, budget=3)
    tab.keyboard.type("it is calm\nit pushes the puck further")
    ann.sees(1)
    tab.keyboard.down("Enter")
    ann.sees(2)
    ann.box.fill("1")
    tab.keyboard.down("Enter")  # It is still held.
    tab.keyboard.up("Enter")
    ann.sees(2)
    assert len(ann.journal()) == 2
    tab.wait_for_timeout(300)
    tab.keyboard.press("Enter")
    expect(tab.locator("h1")).to_have_text("All done")
    ann.button("Undo").focus()
    tab.keyboard.type(SENTENCE + "\n")
    ann.stack.close()
    assert [entry["reason"] for entry in ann.journal()] == ["it is calm", "it pushes the puck further", "it is calm"]


@pytest.mark.slow
def test_any_reason_is_stored_as_typed_with_a_on_the_left(ann, tab):
    ann.open(budget=len(REASONS))
    for answered, reason in enumerate(REASONS):
        ann.sees(answered)
        left, right = (colour[0] for colour in tab.evaluate(COLOURS))
        assert left < right
        tab.keyboard.type(reason + "\n")
        tab.keyboard.press("ArrowLeft")
    expect(tab.locator("h1")).to_have_text("All done")
    assert [(pair.label, pair.reason) for pair in ann.pairs()] == [(1, reason) for reason in REASONS]


@pytest.mark.slow
def test_what_is_typed_during_a_request_belongs_to_the_pair_that_follows(ann, tab):
    ann.open()
    tab.keyboard.type("it is calm")
    tab.keyboard.press("Home")
    tab.keyboard.press("Enter")
    with ann.slow():
        tab.keyboard.press("ArrowLeft")
        tab.keyboard.type("it li")
    tab.keyboard.type("fts the object\n")
    ann.sees(1)
    expect(ann.box).to_have_value("it lifts the object")

    with ann.slow(lost=True):
        tab.keyboard.press("ArrowRight")
        tab.keyboard.type("too early")
    expect(tab.locator("#message")).to_contain_text("does not answer")
    ann.sees(1)
    expect(ann.box).to_have_value("it lifts the object")
    tab.keyboard.press("ArrowRight")
    ann.sees(2)
    expect(ann.box).to_have_value("too early")

    with ann.slow():
        ann.button("Undo").click()
        tab.keyboard.type(", gent")
    tab.keyboard.type("ly")
    ann.sees(1)
    expect(ann.box).to_have_value("it lifts the object, gently")
    assert [entry.get("reason") for entry in ann.journal()] == ["it is calm", "it lifts the object", None]


@pytest.mark.slow
def test_input_methods_and_other_alphabets(ann, tab):
    method = tab.context.new_cdp_session(tab)

    def compose(text):
        method.send("Input.imeSetComposition", {"text": text, "selectionStart": len(text), "selectionEnd": len(text)})

    ann.open()
    with ann.slow():
        tab.keyboard.press("ArrowLeft")
        compose("ひだ")
    ann.sees(1)
    compose("ひだり")
    for key in ("ArrowDown", "PageDown", "Enter"):  # They choose among the candidates.
        ann.press(key, key, windowsVirtualKeyCode=229)
    method.send("Input.insertText", {"text": "左"})
    expect(ann.box).to_have_value("左")
    expect(tab.locator("#pause-text")).to_have_text("Pause")
    tab.keyboard.press("Enter")
    ann.press("لا", "KeyB")  # One key, two letters.
    tab.keyboard.insert_text("لا")
    ann.button("Tie").click()
    ann.sees(2)
    expect(ann.button("Undo")).to_be_enabled()
    ann.press("я", "KeyZ", modifiers=2)
    ann.sees(1)
    expect(ann.box).to_have_value("左لا")


@pytest.mark.slow
def test_with_reasons_alone_the_keys_work_and_a_number_is_no_reason(ann, tab):
    ann.open(reasons_only=True)
    tab.keyboard.type("it is calm\n")
    ann.sees(1)
    tab.keyboard.press("ArrowDown")
    for answered in (2, 1):
        ann.sees(answered)
        expect(ann.button("Undo")).to_be_enabled()
        tab.keyboard.press("Control+z")
    ann.sees(0)
    tab.keyboard.press("Enter")
    for number in ("7", "12", "٧"):
        ann.sees(1)
        ann.box.fill(number)
        tab.keyboard.press("Enter")
        expect(tab.locator("#message")).to_contain_text(f"number {number}")
        expect(ann.box).to_have_value(number)
    ann.sees(1)
    ann.box.fill("１")
    tab.keyboard.press("Enter")
    ann.sees(2)
    assert [entry["choice"] for entry in ann.journal()] == ["a", "skip", "undo", "undo", "a", "a"]
    assert {entry.get("reason") for entry in ann.journal()} == {"it is calm", None}


@pytest.mark.slow
def test_undo_in_a_stale_tab_brings_back_the_reason_that_was_saved(ann, tab, browser):
    ann.open()
    tab.keyboard.type("stale\n")
    with browser.new_page() as second:
        second.goto(tab.url)
        other = Labeller(second, ann.root, ann.stack)
        other.sees(0)
        other.box.fill("saved")
        other.button("Tie").click()
        other.sees(1)
    ann.button("A is better").click()
    ann.sees(1)
    expect(ann.box).to_have_value("")
    ann.button("Undo").click()
    ann.sees(0)
    expect(ann.box).to_have_value("saved")


@pytest.mark.slow
def test_a_reason_outlasts_undo_and_reload(ann, tab):
    ann.open()
    tab.keyboard.type("A smoother path\n")
    tab.reload()
    ann.sees(0)
    expect(ann.box).to_have_value("A smoother path")
    ann.button("A is better").click()
    ann.sees(1)
    tab.keyboard.type("half a thought")
    ann.button("Undo").click()
    ann.sees(0)
    tab.reload()
    ann.sees(0)
    expect(ann.box).to_have_value("A smoother path")
    ann.button("Skip").click()
    ann.sees(1)
    expect(ann.box).to_have_value("half a thought")
    assert [entry.get("reason") for entry in ann.journal()] == ["A smoother path", None, None]

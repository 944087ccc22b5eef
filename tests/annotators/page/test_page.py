"""The page in Chromium, as people slip on it. A frame's red is its episode, green its step, and blue its camera."""

import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

from annotators import AnnotateSettings, LabelSettings, annotate, browsing_page, labelling_page
from data_cards import Episode, Facts, Pair, PrefkitError, encode_video, open_dataset, write_dataset
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo

STEPS, FPS, CAMERAS = 9, 30, {"top": 40, "wrist": 120, "side": 200}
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
HTML = '<img src=x onerror="document.title=1"><b>tub</b>'
COLOURS = """() => [...document.querySelectorAll("video")].map((video) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(video, 0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
})"""
PRESS_AS_IT_APPEARS = """() => new MutationObserver((changes, observer) => {
    if (!document.querySelector("video")) return;
    observer.disconnect();
    for (const key of ["ArrowRight", "ArrowDown"]) {
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    }
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "z", ctrlKey: true, bubbles: true}));
}).observe(document.getElementById("clips"), {childList: true, subtree: true})"""
HOLD_A_REQUEST = """() => {
    const send = fetch;
    window.release = null;
    window.fetch = (path, options) => !options.method ? send(path, options) : new Promise((resolve, reject) => {
        window.fetch = send;
        window.release = (lost) => lost ? reject(new TypeError()) : resolve(send(path, options));
    });
}"""


def frames(episode, blue, steps=range(STEPS + 1)):
    return np.stack([np.full((16, 16, 3), (40 * episode.seed, 20 + 24 * t, blue), np.uint8) for t in steps])


def write(root, instruction="go far", length=STEPS, **facts):
    """Segment a has the lower seed, and so less red."""
    arrays = {"observations": np.zeros((STEPS + 1, 1)), "actions": np.zeros((STEPS, 1)), "success": True}
    episodes = [
        Episode(task="go", policy="p", seed=n, rewards=np.full(STEPS, n), attributes={"target": f"cube {n}"}, **arrays)
        for n in range(1, 6)
    ]
    same = {"task": "go", "instruction": instruction, "start_a": 0, "start_b": 0, "length": length, "annotator": "toy"}
    pairs = [
        Pair(**same, episode_a=a.episode_id, episode_b=b.episode_id, label=1) for a, b in combinations(episodes, 2)
    ]
    cameras = {name: {e.episode_id: encode_video(frames(e, blue)) for e in episodes} for name, blue in CAMERAS.items()}
    return write_dataset(root, {"train": episodes}, pairs, cameras=cameras, facts=Facts(fps=FPS, **facts)).root


class Drawing:
    """A renderer with two views, which draws every third step, and can be held up or broken."""

    views = ("top", "wrist")

    def __init__(self):
        self.free, self.broken = threading.Event(), False
        self.free.set()

    def __call__(self, segment):
        return frames(segment.episode, CAMERAS["top"], range(0, STEPS + 1, 3))

    def view(self, name):
        def draw(segment):
            self.free.wait()
            if self.broken:
                raise RuntimeError(HTML)
            return frames(segment.episode, CAMERAS[name], range(0, STEPS + 1, 3))

        return draw


class Labeller:
    def __init__(self, tab, root, stack):
        self.tab, self.root, self.stack, self.box = tab, root, stack, tab.locator("#reason")

    def open(self, render=None, **settings):
        page = labelling_page(self.root, "ann", LabelSettings(port=0, **settings), render=render)
        self.tab.goto(self.stack.enter_context(page))
        self.sees(0)

    def browse(self, **settings):
        self.tab.goto(self.stack.enter_context(browsing_page(self.root, LabelSettings(port=0, **settings))))

    def button(self, name):
        return self.tab.get_by_role("button", name=name)

    def sees(self, answered):
        """Wait until the pair after so many answers can be answered."""
        expect(self.tab.locator("#count")).to_contain_text(f"{answered} of ")
        expect(self.button("Skip")).to_be_enabled()

    def shows(self, channel, value):
        self.tab.wait_for_function(
            f"() => (shown => shown.length && shown.every(c => Math.abs(c[{channel}] - {value}) < 11))(({COLOURS})())"
        )

    @contextmanager
    def slow(self, *, lost=False):
        """The request that is made inside the block is sent, or lost, only at its end."""
        self.tab.evaluate(HOLD_A_REQUEST)
        yield
        self.tab.evaluate("(lost) => release(lost)", lost)

    def press(self, key, code, **more):
        """A key of another keyboard layout."""
        keyboard = self.tab.context.new_cdp_session(self.tab)
        for kind in ("keyDown", "keyUp"):
            keyboard.send("Input.dispatchKeyEvent", {"type": kind, "key": key, "code": code} | more)

    def journal(self):
        return [json.loads(line) for line in (self.root / "journals/ann.jsonl").read_bytes().splitlines()[1:]]

    def pairs(self):
        self.stack.close()
        return open_dataset(self.root).pairs(labels="ann")


@pytest.fixture
def ann(tab, tmp_path):
    with ExitStack() as stack:
        yield Labeller(tab, write(tmp_path / "d"), stack)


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
def test_a_held_key_and_a_double_click_count_once(ann, tab):
    ann.open()
    tab.keyboard.down("ArrowUp")
    ann.sees(1)
    for _ in range(5):
        tab.keyboard.down("ArrowUp")
    tab.keyboard.up("ArrowUp")
    for answered, name in ((2, "Tie"), (3, "Skip"), (2, "Undo")):
        ann.button(name).dblclick()
        ann.sees(answered)
        ann.button(name).hover()
        tab.mouse.down(click_count=2)  # However late the second click comes.
        tab.mouse.up(click_count=2)
    tab.keyboard.down("Control")
    tab.keyboard.down("z")
    ann.sees(1)
    expect(ann.button("Undo")).to_be_enabled()
    tab.keyboard.down("z")
    ann.sees(1)
    assert [entry["choice"] for entry in ann.journal()] == ["tie", "tie", "skip", "undo", "undo"]


@pytest.mark.slow
def test_a_pair_takes_no_answer_until_it_has_been_on_screen(ann, tab):
    ann.open(Drawing())
    tab.evaluate(PRESS_AS_IT_APPEARS)
    tab.keyboard.press("ArrowUp")
    ann.sees(1)
    expect(tab.locator("#message")).to_contain_text("Saved: a tie. Another press came too soon")

    tab.set_viewport_size({"width": 390, "height": 120})
    tab.evaluate("scrollTo(0, 1000)")
    ann.button("wrist").dispatch_event("click")
    ann.shows(2, CAMERAS["wrist"])
    tab.wait_for_timeout(1000)
    tab.keyboard.press("ArrowLeft")
    expect(ann.button("Skip")).to_be_disabled()
    assert len(ann.journal()) == 1


@pytest.mark.slow
def test_a_slow_clip_says_so_and_a_failed_one_can_be_tried_again(ann, tab):
    (render := Drawing()).free.clear()
    render.broken = True
    tab.add_init_script("sessionStorage.setItem('view', 'wrist')")
    tab.goto(ann.stack.enter_context(labelling_page(ann.root, "ann", LabelSettings(port=0), render=render)))
    ann.stack.callback(render.free.set)
    expect(tab.locator("#waiting")).to_contain_text("Drawing the clips")
    tab.wait_for_timeout(1000)
    for key in ("ArrowLeft", "ArrowDown"):
        tab.keyboard.press(key)
    render.free.set()
    expect(tab.locator("#waiting")).to_contain_text(HTML)
    ann.sees(0)
    expect(ann.button("Tie")).to_be_disabled()
    tab.keyboard.press("ArrowUp")
    tab.route("**/clips/**", lambda route: route.abort())
    ann.button("Try again").click()
    expect(tab.locator("#waiting")).to_contain_text("the server does not answer")
    tab.unroute("**/clips/**")
    render.broken = False
    ann.button("Try again").click()
    ann.shows(2, CAMERAS["wrist"])
    assert (ann.journal(), tab.locator("img, b").count()) == ([], 0)
    assert tab.evaluate("document.querySelector('video').duration") == pytest.approx(4 / (FPS / 3), abs=0.01)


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


@pytest.mark.slow
def test_frames_speed_and_every_camera(ann, tab):
    videos = "[...document.querySelectorAll('video')]"
    ann.open()
    assert tab.evaluate(f"{videos}.map(v => v.duration)") == pytest.approx([(STEPS + 1) / FPS] * 2, abs=0.01)
    tab.keyboard.press("Space")
    expect(tab.locator("#pause-text")).to_have_text("Play")
    tab.locator("#timeline").press("Home")
    tab.locator("#timeline").fill("0")
    for step, key in ((0, "PageUp"), (1, "PageDown"), (2, "ArrowRight"), (3, "PageDown"), (2, "PageUp")):
        tab.keyboard.press(key)
        expect(tab.locator("#frame")).to_have_text(f"{step} / {STEPS}")
        ann.shows(1, 20 + 24 * step)
    ann.button("Next frame").click()
    for camera, blue in reversed(CAMERAS.items()):
        ann.button(camera).click()
        ann.shows(2, blue)
        ann.shows(1, 20 + 24 * 3)
    ann.button("wrist").click()
    ann.button("0.25×").click()
    assert ann.journal() == []
    ann.button("Tie").click()
    ann.sees(1)
    expect(tab.locator("#pause-text")).to_have_text("Pause")
    ann.shows(2, CAMERAS["wrist"])
    assert tab.evaluate(f"{videos}.map(v => v.playbackRate)") == [0.25] * 2


@pytest.mark.slow
def test_any_text_stays_text_and_fits_a_phone(ann, tab, tmp_path):
    def fits():
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert (tab.title(), tab.locator("img, b").count()) == ("prefkit", 0)

    text = HTML + "w" * 300
    ann.root = write(tmp_path / "odd", text)
    tab.set_viewport_size({"width": 390, "height": 660})
    ann.open()
    ann.box.fill(text)
    ann.button("Tie").click()
    ann.sees(1)
    expect(tab.locator("h1")).to_have_text(text)
    expect(tab.locator("#earlier button")).to_have_text(f"1 {text}")
    for part in (tab.locator("#clips"), ann.button("Undo")):
        expect(part).to_be_in_viewport(ratio=1)
    fits()
    ann.stack.close()
    ann.browse(labels="ann")
    expect(tab.locator("#judgments")).to_contain_text(text)
    fits()


@pytest.mark.slow
def test_browsing_follows_the_labels_and_claims_no_empty_success(ann, tab, tmp_path):
    ann.root = write(tmp_path / "redrawn", failures_redrawn=True, causes=["target"])
    ann.browse()
    expect(tab.locator("#facts")).to_contain_text("targetcube")
    expect(tab.locator("#facts")).not_to_contain_text("succeeds")
    expect(tab.locator("#judgments tr")).to_have_count(2)
    annotate(ann.root, "later", AnnotateSettings(teacher="oracle"))
    tab.reload()
    expect(tab.locator("#judgments tr:last-child")).to_contain_text("laterB")


@pytest.mark.slow
def test_a_soft_label_names_the_side_that_is_outlined(ann, tab):
    rows = [replace(pair, label=1 / 3) for pair in open_dataset(ann.root).pairs()]
    with edit_dataset(ann.root) as draft:
        draft.add_labels("soft", LabelSetInfo(origin="import", annotator="soft"), [("train", rows)])
    ann.browse(labels="soft")
    expect(tab.locator("#judgments")).to_contain_text("softB 67%")
    expect(tab.locator("figure.preferred")).to_have_text("B")


@pytest.mark.slow
@pytest.mark.parametrize(("matched", "last"), [(False, 4), (True, STEPS)])
def test_a_clip_of_matched_successes_runs_to_the_goal(ann, tab, tmp_path, matched, last):
    ann.root = write(tmp_path / "short", length=4, matched_pairs=matched, failures_redrawn=True)
    ann.open()
    expect(tab.locator("#frame")).to_contain_text(f"/ {last}")
    tab.locator("#timeline").fill(str(last))
    ann.shows(1, 20 + 24 * last)


def test_pairs_that_list_the_winner_first_are_named_and_proposed_ones_are_fair(tmp_path, capsys, command):
    root = write(tmp_path / "d", length=4)
    with labelling_page(root, "ann", LabelSettings(port=0)):
        assert "10 of these 10" in capsys.readouterr().err
    command("pref-gen", "propose", root, "--segment-length", 4, "--pairs", 300)
    annotate(root, "oracle", AnnotateSettings(teacher="oracle", labels="queries"))
    assert np.mean([pair.label for pair in open_dataset(root).pairs(labels="oracle")]) == pytest.approx(0.5, abs=0.1)
    capsys.readouterr()
    with labelling_page(root, "ann", LabelSettings(port=0, labels="oracle")):
        assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_only_disputed_pairs_are_shown(ann, tab, command):
    pairs = open_dataset(ann.root).pairs()
    rows = [replace(pair, label=label) for pair, label in zip(pairs, (0, 0.5, 0.8, 1), strict=False)]
    with edit_dataset(ann.root) as draft:
        for name, own in (("model", rows), ("copy", pairs)):
            draft.add_labels(name, LabelSetInfo(origin="import", annotator=name), [("train", own)])
    ann.open(disagree="model, pairs")
    for answered in range(2):
        ann.sees(answered)
        ann.button("Tie").click()
    expect(tab.locator("h1")).to_have_text("All done")
    assert {pair.pair_id for pair in ann.pairs()} == {pair.pair_id for pair in pairs[:2]}
    assert open_dataset(ann.root).manifest.label_sets["ann"].settings["disagree"] == ["model", "pairs"]
    ann.browse(disagree=("pairs", "model"))
    expect(tab.locator("#count")).to_have_text("Pair 1 of 2")
    for name, sets, message in (
        ("bob", "pairs", "--disagree"),
        ("bob", "pairs,modle", "'model'"),
        ("bob", "pairs,copy", "10 pairs"),
        ("ann", "ann,pairs", "under another --name"),
    ):
        assert message in command("pref-gen", "label", ann.root, "--name", name, "--disagree", sets, fails=True)
    with pytest.raises(PrefkitError, match=r"--disagree.*two"):
        LabelSettings(disagree=["pairs", "pairs"])

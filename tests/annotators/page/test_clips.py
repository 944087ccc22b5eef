"""The clips in Chromium, and the answers that come too soon for them."""

import pytest
from playwright.sync_api import expect

from annotators import LabelSettings, labelling_page
from tests.annotators.page.labeller import CAMERAS, FPS, HTML, STEPS, Drawing, write

PRESS_AS_IT_APPEARS = """() => new MutationObserver((changes, observer) => {
    if (!document.querySelector("video")) return;
    observer.disconnect();
    for (const key of ["ArrowRight", "ArrowDown"]) {
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    }
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "z", ctrlKey: true, bubbles: true}));
}).observe(document.getElementById("clips"), {childList: true, subtree: true})"""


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
    tab.add_init_script("localStorage.setItem('view', 'wrist')")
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
@pytest.mark.parametrize(("matched", "last"), [(False, 4), (True, STEPS)])
def test_a_clip_of_matched_successes_runs_to_the_goal(ann, tab, tmp_path, matched, last):
    ann.root = write(tmp_path / "short", length=4, matched_pairs=matched, failures_redrawn=True)
    ann.open()
    expect(tab.locator("#frame")).to_contain_text(f"/ {last}")
    tab.locator("#timeline").fill(str(last))
    ann.shows(1, 20 + 24 * last)

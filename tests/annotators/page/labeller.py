"""A person at the page, and a toy dataset. A frame's red is its episode, green its step, and blue its camera."""

import json
import threading
from contextlib import contextmanager
from itertools import combinations

import numpy as np
from playwright.sync_api import expect

from annotators import LabelSettings, browsing_page, labelling_page
from data_cards import Episode, Facts, Pair, encode_video, open_dataset, write_dataset

STEPS, FPS, CAMERAS = 9, 30, {"top": 40, "wrist": 120, "side": 200}
HTML = '<img src=x onerror="document.title=1"><b>tub</b>'
COLOURS = """() => [...document.querySelectorAll("video")].map((video) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(video, 0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
})"""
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

"""The whole path in headless Chromium: real clips, real keys, a killed server, and training on the answers."""

import base64
import io
import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from annotators import Segment
from data_cards import open_dataset, validate
from datagen import MetaWorldRenderer

HTML = '<img src=x onerror="document.title=1"> & <b>tub</b>'
KEYS = {"a": "ArrowLeft", "b": "ArrowRight", "t": "ArrowUp", "s": "ArrowDown"}
SHOWN_FRAMES = """() => Promise.all([...document.querySelectorAll("video")].map(async (video) => {
    let frame;
    for (const deadline = performance.now() + 90000; !frame; await new Promise(requestAnimationFrame)) {
        try { frame = new VideoFrame(video); } catch (error) { if (performance.now() > deadline) throw error; }
    }
    const step = Math.round(80 * frame.timestamp / 1e6);
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    canvas.getContext("2d").drawImage(frame, 0, 0);
    frame.close();
    const bytes = new Uint8Array(await (await canvas.convertToBlob()).arrayBuffer());
    return [step, btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""))];
}))"""
"""Each frame comes with its own time, since on a busy machine neither a pause nor a seek fixes which one is shown."""
ONE_LOOP = """() => new Promise((resolve) => {
    const videos = [...document.querySelectorAll("video")], times = [];
    const sample = () => {
        times.push(videos.map((video) => video.currentTime));
        const restarts = times.filter((now, i) => i && now[0] < times[i - 1][0]).length;
        if (restarts < 1 || times.at(-1)[0] < 0.12) return requestAnimationFrame(sample);
        resolve({times, frames: videos.map((video) => video.getVideoPlaybackQuality().totalVideoFrames)});
    };
    setTimeout(() => resolve({times, frames: []}), 60000);
    sample();
})"""


def unclaimed_port():
    """A free port below those that the system hands out, so that it stays free while its server restarts."""
    for port in range(21000, 22000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("No port is free.")


@pytest.fixture
def serve(metaworld_copy):
    servers = []

    def start(*flags):
        command = [Path(sys.executable).with_name("pref-gen"), "label", metaworld_copy, *map(str, flags)]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return servers[-1], servers[-1].stdout.readline().strip()

    yield start
    for server in servers:
        server.kill()
        server.communicate()


@pytest.mark.slow
def test_answers_survive_a_kill_and_train_a_model(tab, serve, cli, metaworld_copy, tmp_path):
    requested, seen = [], []
    tab.on("request", lambda request: requested.append(request.url))

    def answer(key, *before):
        """Press keys once the clips play, and note what was on the screen."""
        expect(tab.get_by_role("button", name="Tie")).to_be_enabled()
        tab.keyboard.press("Space")
        shown = tab.evaluate(SHOWN_FRAMES)
        frames = [
            (step, np.array(Image.open(io.BytesIO(base64.b64decode(png))), float)[..., :3]) for step, png in shown
        ]
        for keys in before:
            tab.keyboard.type(keys)
        seen.append((key, frames, tab.locator("h1").inner_text()))
        tab.keyboard.press(KEYS[key])
        expect(tab.locator("#count")).to_have_text(f"{len(seen)} of 6 answered")

    server, address = serve("--name", "ann", "--budget", 6, "--port", unclaimed_port())
    tab.goto(address)
    expect(tab.get_by_role("button", name="Tie")).to_be_enabled()
    tab.get_by_role("button", name="0.25×").click()
    for _ in range(20):  # While the server draws the clips ahead, a small machine may starve the player.
        played = tab.evaluate(ONE_LOOP)
        times = np.array(played["times"])
        drift = np.median(abs(times[:, 0] - times[:, 1]))
        if drift < 0.025 and times.max(axis=0).min() > 0.4:
            break
    assert times.max(axis=0) == pytest.approx([33 / 80] * 2, abs=0.025)
    assert min(played["frames"]) >= 33
    assert drift < 0.025

    answer("a", HTML, "\n")
    expect(tab.locator("#earlier button")).to_have_text(f"1 {HTML}")
    answer("a", "it slips", "\n")
    tab.get_by_role("button", name="Undo").click()
    seen.pop()
    expect(tab.locator("#reason")).to_have_value("it slips")
    tab.locator("#earlier button").click()
    answer("b")
    answer("t")
    answer("s")
    expect(tab.get_by_role("button", name="Tie")).to_be_enabled()
    server.kill()
    server.wait()
    tab.keyboard.press(KEYS["s"])
    expect(tab.locator("#message")).to_contain_text("The server does not answer")
    expect(tab.locator("#count")).to_have_text("4 of 6 answered")

    server, _ = serve("--name", "ann", "--budget", 6, "--port", urlsplit(address).port)
    assert len(open_dataset(metaworld_copy).pairs("train", "ann")) == 3
    tab.reload()
    expect(tab.locator("#count")).to_have_text("4 of 6 answered")
    answer("b", "1\n")
    answer("a")
    expect(tab.locator("h1")).to_have_text("All done")
    assert (tab.title(), tab.locator("img, b").count()) == ("prefkit", 0)
    assert all(url.removeprefix("blob:").startswith(address) for url in requested)
    server.terminate()
    assert "--labels ann" in server.communicate(timeout=90)[0]
    assert server.returncode == 0

    dataset, render = open_dataset(metaworld_copy), MetaWorldRenderer()
    episodes = {episode.episode_id: episode for episode in dataset.episodes()}
    pairs, seen = dataset.pairs("train", "ann"), [shown for shown in seen if shown[0] != "s"]
    assert [pair.reason for pair in pairs] == [HTML, HTML, None, HTML, None]
    for pair, (key, frames, instruction) in zip(pairs, seen, strict=True):
        starts = (pair.episode_a, pair.start_a), (pair.episode_b, pair.start_b)
        error = np.empty((2, 2))
        for side, (step, frame) in enumerate(frames):
            stored = [render(Segment(episodes[name], None, start + step, 0))[0] for name, start in starts]
            error[side] = [((frame - drawn) ** 2).mean() for drawn in stored]
        assert list(error.argmin(axis=1)) == [0, 1]
        assert error.min(axis=1).max() < 60
        assert (pair.label, pair.instruction) == ({"a": 1, "b": 0, "t": 0.5}[key], instruction)
    render.close()
    assert validate(metaworld_copy) == []

    cli("pref-train", "recouple", "--data", metaworld_copy, "--labels", "ann", "--steps", 40, "--out", "run")
    from trainer import load_reward

    decided = [pair for pair in pairs if pair.label != 0.5]
    assert list(load_reward(tmp_path / "run").logits(dataset, decided) > 0) == [pair.label == 1 for pair in decided]
    assert json.loads((tmp_path / "run" / "config.json").read_text())["settings"]["labels"] == "ann"

    tab.goto(serve("--browse", "--labels", "ann", "--port", 0)[1])
    reasons = []
    for number in range(1, 6):
        expect(tab.locator("#count")).to_have_text(f"Pair {number} of 5")
        reasons.append(tab.locator("#judgments tr:last-child td:last-child").text_content())
        tab.keyboard.press("ArrowRight")
    assert (reasons.count(HTML), tab.title(), tab.locator("img, b").count()) == (3, "prefkit", 0)

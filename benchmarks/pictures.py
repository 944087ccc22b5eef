"""The README's two pictures: a plot of the table few-labels, and a film of the page and of a policy beside its clone.

    pref-gen metaworld --tasks door-open --behavior heterogeneous --no-values --out DATA
    pref-gen annotate DATA --name few --teacher oracle --split train --budget 200
    pref-train improve --data DATA --labels few --out RUN
    python benchmarks/pictures.py [DATA RUN]

Without arguments it draws only the plot. The film illustrates and does not measure: it has the clearest of the early
pairs, and the first start from which the clone fails and the policy succeeds.
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from io import BytesIO
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import sync_playwright

import data_cards
import datagen
import trainer

HERE = Path(__file__).resolve().parent
IMAGES = HERE.parent / "docs/images"
BARS = {
    "improve": ("200 answers", "improve"),
    "P-IQL": ("200 answers", "P-IQL"),
    "CPL": ("200 answers", "CPL"),
    "PPL": ("200 answers", "PPL"),
    "Behaviour cloning": ("200 answers", "Cloning"),
    "improve, on random answers": ("200 coin flips", "improve"),
}
PAIRS, MOVING, STILL = 2, 12, 4
"""The pairs in the film, and the frames in which each one plays and then rests."""
PAGE, CLIP, TITLE = (552, 360), (220, 165), 30
SEEKED = "() => [...document.querySelectorAll('video')].every((video) => !video.seeking && video.readyState >= 2)"


def plot() -> Figure:
    tasks = defaultdict(list)
    for cell in json.loads((HERE / "results/few-labels.json").read_text(encoding="utf-8"))["cells"]:
        tasks[cell["row"].split(":")[0], cell["column"]].append(cell["mean"])
    figure = Figure(figsize=(6.4, 2.5), layout="constrained")
    axes = figure.subplots()
    for place, cell in enumerate(BARS.values()):
        axes.barh(place, fmean(tasks[cell]), color="#56b4e9" if place == 0 else "#cccccc")
        axes.plot(tasks[cell], [place] * len(tasks[cell]), "o", color="#333333", markersize=3)
        axes.text(103, place, f"{fmean(tasks[cell]):.0f}%", va="center")
    axes.set_yticks(range(len(BARS)), list(BARS))
    axes.set(xlim=(0, 102), xlabel="Success in percent, from 200 answers. A dot is one task.")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def page_frames(source: str) -> list[Image.Image]:
    """Screenshots of a copy of the dataset being labelled as its oracle would."""
    early = [pair for pair in data_cards.open_dataset(source).pairs("train") if pair.start_a == pair.start_b == 32]
    pairs = sorted(early, key=lambda pair: -abs(pair.score_a - pair.score_b))[:PAIRS]
    frames = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        copy, order = shutil.copytree(source, Path(folder, "data")), Path(folder, "order.csv")
        order.write_text("\n".join(["pair_id", *(pair.pair_id for pair in pairs)]))
        flags = ["--name", "you", "--order", order, "--port", "0"]
        command = [Path(sys.executable).with_name("pref-gen"), "label", copy, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
                browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
                tab = browser.new_page(viewport={"width": 920, "height": 600})
                tab.set_default_timeout(120_000)
                tab.goto(server.stdout.readline().strip())
                for pair in pairs:
                    button = tab.wait_for_selector(f"[data-action={'left' if pair.label else 'right'}]:enabled")
                    for frame in range(MOVING):
                        tab.fill("#timeline", str(frame * pair.length // (MOVING - 1)))
                        tab.wait_for_function(SEEKED)
                        frames.append(tab.screenshot())
                    button.evaluate("(button) => (button.style.outline = '5px solid #0072b2')")
                    frames += [tab.screenshot()] * STILL
                    button.evaluate("(button) => (button.style.outline = '')")
                    if pair is not pairs[-1]:
                        button.click()
                        tab.wait_for_timeout(1500)
            finally:
                server.send_signal(signal.SIGINT)
    return [Image.open(BytesIO(frame)).convert("RGB").resize(PAGE, Image.Resampling.LANCZOS) for frame in frames]


def policy_frames(run: str, count: int) -> list[list[Image.Image]]:
    """The clone's frames and the policy's, from one start and at one speed."""
    policies = [trainer.load_policy(run, clone=clone) for clone in (True, False)]
    task = policies[0].spec.tasks[0]
    with closing(datagen.load_simulator("metaworld")) as simulator:
        seed = next(s for s in range(100) if [simulator.successes(task, p, [s])[0] for p in policies] == [False, True])
        films = [simulator.film(task, policy, seed)[0] for policy in policies]
    shown = [frame * len(films[1]) // (count - 10) for frame in range(count)]
    return [[Image.fromarray(film[min(at, len(film) - 1)]).resize(CLIP) for at in shown] for film in films]


def film(source: str, run: str) -> None:
    pages, frames = page_frames(source), []
    left, lower = PAGE[0] + 16, 2 * TITLE + CLIP[1]
    for page, before, after in zip(pages, *policy_frames(run, len(pages)), strict=True):
        frames.append(frame := Image.new("RGB", (left + CLIP[0], TITLE + PAGE[1]), "white"))
        for title, picture, x, y in [
            ("Say which clip is better", page, 0, TITLE),
            ("The policy before", before, left, TITLE),
            ("After 200 answers", after, left, lower),
        ]:
            frame.paste(picture, (x, y))
            ImageDraw.Draw(frame).text((x + 2, y - 24), title, "black", ImageFont.load_default(17))
    # With one palette and no dithering, a frame stores only what moved.
    palette = frames[MOVING].quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(IMAGES / "overview.gif", save_all=True, append_images=rest, duration=180, loop=0)


if __name__ == "__main__":
    plot().savefig(IMAGES / "results.png", dpi=110)
    if sys.argv[1:]:
        film(*sys.argv[1:])

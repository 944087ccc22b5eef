"""How long a labeller waits for the next pair, from the key press until both of its clips show a frame in Chromium.

python benchmarks/labelling_wait.py data/metaworld [PAIRS] [SECONDS A PAIR]

It labels a copy of the dataset, in which no clip is cached yet.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

TIME_THE_NEXT_PAIR = """() => {
    const videos = () => [...document.querySelectorAll("video")], old = videos();
    let pressed;
    addEventListener("keydown", (event) => (pressed = event.timeStamp), {once: true, capture: true});
    window.waited = (async () => {
        const fresh = () => videos().filter((video) => !old.includes(video) && video.readyState >= 2);
        while (fresh().length < 2) await new Promise(requestAnimationFrame);
        await new Promise(requestAnimationFrame);  // They have been painted by the next one.
        return performance.now() - pressed;
    })();
}"""


def waits(address: str, pairs: int, seconds: float) -> list[float]:
    """In milliseconds."""
    found = []
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
        tab = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"]).new_page()
        tab.goto(address)
        tab.wait_for_selector("video")
        for _ in range(pairs):
            due = time.monotonic() + seconds
            tab.wait_for_selector("[data-action=left]:enabled")
            tab.evaluate(TIME_THE_NEXT_PAIR)
            time.sleep(max(due - time.monotonic(), 0))
            tab.keyboard.press("ArrowLeft")
            found.append(tab.evaluate("window.waited"))
    return found


def main(source: str, pairs: str = "30", seconds: str = "3") -> None:
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(source, Path(folder, "data"), ignore=shutil.ignore_patterns(".prefkit"))
        command = [Path(sys.executable).with_name("pref-gen"), "label", copy, "--name", "benchmark", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (address := server.stdout.readline().strip()):
                    sys.exit("The page did not start.")
                found = waits(address, int(pairs), float(seconds))
            finally:
                server.kill()
    print("waits in ms:", *(f"{wait:.0f}" for wait in found))
    print(
        f"median {median(found):.0f} ms, longest {max(found):.0f} ms, {sum(wait <= 200 for wait in found)} of "
        f"{len(found)} within 200 ms, on {os.cpu_count()} cores with a load of {load:.1f} before"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

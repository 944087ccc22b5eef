"""``pref-train score --report``: one HTML file of the episodes from worst to best, with clips, rewards and labels."""

import base64
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from annotators import Segment
from annotators.grades import as_graded
from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, write_atomically
from data_cards.base.threads import in_threads
from data_cards.format.records import Episode, Floats
from data_cards.store.catalog import Entry, catalog
from data_cards.store.reader import Dataset
from data_cards.store.video import USUAL_FPS, encode_frames, iter_frames
from trainer.runs.folder import Run
from trainer.runs.verdict import beats_chance, verdict_sentence

_START = b'<!doctype html>\n<meta name="generator" content="prefkit score">'
_CLIP_SIZE, _CLIP_FPS, _CLIP_FRAMES, _CLIP_CRF = 320, 10, 200, 33
"""The longest side, the highest frame rate, the most frames and x264's quality: about 4 kB for a second."""
_DRAWN_EPISODES, _DRAWN_FRAMES = 8, 16
"""A simulator draws slowly, so only this many of the worst episodes, and of the best, get a clip of a few frames."""
_POINTS, _REASONS = 100, 3


def check_report(path: Path, scores: Path | None) -> None:
    """An earlier report is replaced, and nothing else."""
    ours = path.is_file() and path.read_bytes().startswith(_START)
    if (path.exists() and not ours) or (scores and scores.resolve() == path.resolve()):
        raise PrefkitError(f"{path} is taken by something other than a report. Choose another name for --report.")
    check_writable(path.parent)


def write_report(
    path: Path, runs: list[Run], dataset: Dataset, cards: list[dict[str, Any]], grades: dict[str, float], by: str | None
) -> None:
    """``cards`` are the rows of the scores' file, each with its episode's ``name`` and the first run's ``rewards``."""
    entries, labels = catalog(dataset), _labels(dataset, runs[0].config["settings"].get("labels"))
    counts = Counter(card["task"] for card in cards)
    worst_first = {card["episode_id"]: card for card in sorted(cards, key=lambda c: -c["rank"] / counts[c["task"]])}
    clips = _filmed(dataset, entries, worst_first) if dataset.cameras else _simulated(dataset, list(worst_first))
    numbered, sections = all(card["name"].isdigit() for card in cards), []
    for task in (task for task in dataset.manifest.tasks if task in counts):
        scores = as_graded({name: card["score"] for name, card in worst_first.items() if card["task"] == task}, grades)
        curves = {name: _thinned(worst_first[name]["rewards"]) for name in sorted(scores, key=scores.__getitem__)}
        low, high, shown = min(map(min, curves.values())), max(map(max, curves.values())), []
        for name, curve in curves.items():
            points = zip(np.linspace(0, 300, len(curve)), 95 - 90 * (curve - low) / (high - low or 1), strict=True)
            card = worst_first[name] | {"entry": entries[name], "labels": labels[name], "clip": clips.get(name)}
            shown.append(card | {"curve": " ".join(f"{x:.0f},{y:.0f}" for x, y in points)})
        sections.append({"title": dataset.manifest.tasks[task].instruction, "low": low, "high": high, "cards": shown})
    command = ["pref-train", "curate", str(runs[0].path.resolve())]
    if Path(runs[0].config["settings"]["data"]) != dataset.root.resolve():
        command += ["--data", str(dataset.root.resolve())]
    template = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        dataset=dataset.root.resolve().name,
        verdicts=[(run.path.resolve().name, beats_chance(run.metrics), verdict_sentence(run.metrics)) for run in runs],
        sections=sections,
        by=by,
        graded=bool(grades),
        fps=dataset.manifest.facts.fps,
        numbered=numbered,
        lerobot=numbered and any("the LeRobot dataset" in source for source in dataset.manifest.facts.citations),
        curate=shlex.join(command) if any(entry.number is not None for entry in entries.values()) else None,
    )
    write_atomically(path, _START + page.encode(errors="replace"))


def _thinned(rewards: Floats) -> Floats:
    """The means of up to ``_POINTS`` stretches, of which a line needs two."""
    parts = np.array_split(rewards.repeat(2), min(_POINTS, max(len(rewards), 2)))
    return np.array([part.mean(dtype=float) for part in parts])


def _labels(dataset: Dataset, trained_on: str | None) -> dict[str, list[str]]:
    """Lines about each episode, from the label set of the run and from all that no simulated teacher made."""
    lines: dict[str, list[str]] = defaultdict(list)
    for name, info in dataset.manifest.label_sets.items():
        if info.origin == "teacher" and name != trained_on:
            continue
        for grade in dataset.grades(name):
            reason = f", “{grade.reason}”" if grade.reason else ""
            lines[grade.episode_id].append(f"{name}: grade {grade.grade:g}{reason}")
        outcomes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        reasons: dict[str, Counter[str]] = defaultdict(Counter)
        for pair in (pair for split in dataset.splits for pair in dataset.pairs(split, name) if not pair.from_grades):
            for episode, side in ((pair.episode_a, "a"), (pair.episode_b, "b")):
                outcome = {side: "won", "tie": "tied"}.get(pair.choice, "lost")
                outcomes[episode, f"{name}, {pair.aspect}" if pair.aspect else name][outcome] += 1
                if pair.reason and not pair.aspect:  # It is about the winner.
                    reasons[episode][f"{'the other won' if outcome == 'lost' else outcome}: “{pair.reason}”"] += 1
        for (episode, title), counts in outcomes.items():
            lines[episode].append(f"{title}: {', '.join(f'{word} {n}' for word, n in sorted(counts.items())[::-1])}")
            lines[episode] += [reason for reason, _ in reasons[episode].most_common(_REASONS)]
    return lines


def _clip(frames: Iterable[NDArray[np.uint8]], count: int, steps: int, dataset: Dataset) -> str:
    """``count`` frames as an MP4 in base 64, which lasts as long as their episode of ``steps`` did."""
    fps = max((dataset.manifest.facts.fps or USUAL_FPS) * count / steps, 0.01)
    small = (np.asarray(Image.fromarray(each).reduce(math.ceil(max(each.shape) / _CLIP_SIZE))) for each in frames)
    return base64.b64encode(encode_frames(small, fps=fps, crf=_CLIP_CRF)).decode()


def _filmed(dataset: Dataset, entries: Mapping[str, Entry], wanted: Collection[str]) -> dict[str, str]:
    """Clips from the first camera."""

    def shrunk(stored: tuple[str, bytes]) -> tuple[str, str]:
        name, video = stored
        steps, fps = entries[name].steps, dataset.manifest.facts.fps or USUAL_FPS
        shown = range(0, steps, math.ceil(max(fps / _CLIP_FPS, steps / _CLIP_FRAMES)))
        return name, _clip(iter_frames(video, shown), len(shown), steps, dataset)

    clips = {}
    videos = (row for split in dataset.splits for row in dataset.iter_videos(split) if row[0] in wanted)
    with progress("Making clips", len(wanted)) as advance:
        for name, clip in in_threads(shrunk, videos):
            clips[name] = clip
            advance(1)
    return clips


def _simulated(dataset: Dataset, worst_first: Sequence[str]) -> dict[str, str]:
    """Clips of the worst and the best episodes, where the dataset's simulator can draw them here."""
    clips, wanted = {}, {*worst_first[:_DRAWN_EPISODES], *worst_first[-_DRAWN_EPISODES:]}
    try:
        with drawing(dataset) as draw, progress("Drawing the worst and best episodes", len(wanted)) as advance:
            for split in dataset.splits:
                for episode in dataset.iter_episodes(split, arrays=["observations", "sim_states"]):
                    if episode.episode_id in wanted:
                        steps = sorted({round(step) for step in np.linspace(0, len(episode) - 1, _DRAWN_FRAMES)})
                        clips[episode.episode_id] = _clip(draw(episode, steps), len(steps), len(episode), dataset)
                        advance(1)
    except PrefkitError as error:
        notice(f"The report has no clips. {error}")
    return clips


@contextmanager
def drawing(dataset: Dataset) -> Iterator[Callable[[Episode, Sequence[int]], NDArray[np.uint8]]]:
    """A function that gives the frames of some of an episode's steps, as the dataset's simulator draws them."""
    from datagen.registry import redrawing  # It loads a simulator.

    def frames(episode: Episode, steps: Sequence[int]) -> NDArray[np.uint8]:
        return np.stack([draw(Segment(episode, dataset.manifest.tasks[episode.task], step, 0))[0] for step in steps])

    if (found := redrawing(dataset)) is None:
        raise PrefkitError(f"{dataset.root} has no videos, and names no simulator.")
    with closing(found) as draw:
        yield frames

"""The card's pictures. Pillow draws them, because loading Matplotlib would add half a second to most commands."""

import io
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from data_cards.base.console import printable
from data_cards.card.statistics import PolicyRecord, Sample
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = {"winner": "#0072b2", "loser": "#e69f00", "a": "#009e73", "b": "#cc79a7"}
"""Of each segment of a sample pair. Those of a tie are called a and b."""
_WIDTH = 1800
"""Pillow does not smooth lines, so a plot is drawn at twice its size and then halved."""
_TASKS, _POLICIES, _DOTS = 4, 10, 150
_FRAMES, _FRAME_SIZE = 5, 176
_BODIES = ("hand", "object", "cube0", "cube1", "goal")


def png(draw: Callable[[], "Figure"]) -> bytes:
    """The bytes of another command's Matplotlib figure. They do not depend on the user's settings."""
    import matplotlib

    content = io.BytesIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"text.parse_math": False, "font.size": 9})
        matplotlib.rc("axes.spines", top=False, right=False)
        draw().savefig(content, format="png", dpi=100, metadata={"Software": None})
    return content.getvalue()


class _Canvas:
    def __init__(self, height: int) -> None:
        self.image = Image.new("RGB", (_WIDTH, height), "white")
        self.pen, self._font = ImageDraw.Draw(self.image), ImageFont.load_default(25)

    def write(self, x: float, y: float, text: str, anchor: str = "mm", color: str = "black") -> None:
        line = printable(text)
        self.pen.text((x, y), line if len(line) <= 28 else f"{line[:25]}...", color, self._font, anchor)

    def axes(self, box: tuple[int, int, int, int], points: Floats, *names: str) -> Callable[[Any], Floats]:
        """Draw axes that span ``points`` (N, 2), and return the function from such points to pixels.

        ``names`` are those of the horizontal axis and, if it has numbers, of the vertical one.
        """
        left, top, right, bottom = box
        low, high = points.min(axis=0).astype(float), points.max(axis=0).astype(float)
        self.pen.line([(left, top), (left, bottom), (right, bottom)], "gray", 2)
        for x, text in ((left + 20, f"{low[0]:.4g}"), ((left + right) / 2, names[0]), (right - 20, f"{high[0]:.4g}")):
            self.write(x, bottom + 24, text)
        if names[1:]:
            self.write(left, top - 20, names[1], "lm")
            self.write(left - 8, top + 20, f"{high[1]:.3g}", "rm")
            self.write(left - 8, bottom - 20, f"{low[1]:.3g}", "rm")
        scale = np.array([right - left - 40, top - bottom + 40]) / np.where(high > low, high - low, 1)
        return lambda given: (left + 20, bottom - 20) + (given - low) * scale


def returns_picture(policies: Sequence[PolicyRecord]) -> Image.Image:
    """A panel for each of the first tasks, with a row for each of its best policies."""
    tasks: dict[str, list[PolicyRecord]] = {}
    for record in sorted((each for each in policies if each.returns), key=lambda each: -np.mean(each.returns)):
        tasks.setdefault(record.task, []).append(record)
    shown = {task: tasks[task][:_POLICIES] for task in sorted(tasks)[:_TASKS]}
    columns, height = min(len(shown), 2), 140 + 44 * max(map(len, shown.values()))
    canvas, width = _Canvas(height * -(-len(shown) // columns)), _WIDTH // columns
    jitter = np.random.default_rng(0).uniform(-10, 10, _DOTS)
    for number, (task, records) in enumerate(shown.items()):
        left, top = number % columns * width + 340, number // columns * height + 60
        canvas.write(left, top - 25, task, "lm")
        points = np.array([(value, 0) for record in records for value in record.returns])
        pixels = canvas.axes((left, top, left + width - 380, top + 44 * len(records)), points, "return")
        for row, record in enumerate(records):
            y, places = top + 44 * row + 22, pixels(np.array(record.returns)[:, None])[:, 0]
            canvas.write(left - 12, y, record.policy.removeprefix(f"{task}/"), "rm")
            for x, offset in zip(places, jitter, strict=False):
                canvas.pen.circle((x, y + offset), 5, COLORS["winner"])
            canvas.pen.line([(places.mean(), y - 18), (places.mean(), y + 18)], "black", 3)
    return canvas.image.reduce(2)


def states_picture(dataset: Dataset, samples: Sequence[Sample]) -> Image.Image:
    """Two panels for each pair: the paths of a hand and its objects, or else the first and last column over time."""
    names = {name for sample in samples for name, _, _ in sample.segments.values()}
    stream = dataset.iter_episodes(samples[0].split, tasks={sample.task for sample in samples}, arrays=["observations"])
    episodes = {e.episode_id: e for e in itertools.islice((e for e in stream if e.episode_id in names), len(names))}
    canvas, width = _Canvas(1040), _WIDTH // len(samples)
    for number, sample in enumerate(samples):
        task, left, segments = dataset.manifest.tasks[sample.task], number * width + 120, {}
        canvas.write(left, 25, f"Pair {number + 1}", "lm")
        for place, (role, (name, start, length)) in enumerate(sample.segments.items()):
            canvas.write(left + 140 + 110 * place, 25, role, "lm", COLORS[role])
            values = np.hstack([episodes[name].observations[: len(episodes[name])], episodes[name].actions])
            fields = [*task.observation_fields, *task.action_fields]
            segments[role] = dict(zip(fields, values[start : start + length].T, strict=True))
        for top, (labels, curves) in zip((100, 590), _views(segments), strict=True):
            every = np.concatenate(list(curves.values()))
            pixels = canvas.axes((left, top, left + width - 160, top + 380), every, *labels)
            for (role, body), curve in curves.items():
                points = pixels(curve).tolist()
                canvas.pen.line(points, COLORS[role], 2 if body == "hand" else 4)
                if body:
                    canvas.pen.circle(points[-1], 6, COLORS[role])
                    (x, y), side = points[-1], 1 if role in ("winner", "a") else -1
                    below = {"hand": 24, "goal": -24}.get(body, 0)
                    canvas.write(x + 10 * side, y + below, body, "lm" if side > 0 else "rm", COLORS[role])
    return canvas.image.reduce(2)


def _views(segments: Mapping[str, Mapping[str, Floats]]) -> list[tuple[Sequence[str], dict[tuple[str, str], Floats]]]:
    """For each of two panels, the names of its axes, and the points (T, 2) of each segment's bodies."""
    fields, views = list(next(iter(segments.values()))), []
    if bodies := [body for body in _BODIES if {"hand_z", f"{body}_x", f"{body}_y", f"{body}_z"} <= set(fields)]:
        for x, y, side in (("x", "y", "above"), ("y", "z", "the side")):
            paths = {(r, b): np.c_[s[f"{b}_{x}"], s[f"{b}_{y}"]] for r, s in segments.items() for b in bodies}
            views.append(((f"{x} (m)", f"{y} (m), seen from {side}"), paths))
    else:
        for name in (fields[0], fields[-1]):
            signals = {(role, ""): np.c_[np.arange(len(s[name])), s[name]] for role, s in segments.items()}
            views.append((("step", name), signals))
    return list(views)


def frames_picture(dataset: Dataset, samples: Sequence[Sample]) -> Image.Image:
    """A row of evenly spaced frames for each segment, from the first camera."""
    from data_cards.store.video import decode_video, frame_count  # The other pictures need no PyAV.

    names = {name for sample in samples for name, _, _ in sample.segments.values()}
    videos = dict(itertools.islice((v for v in dataset.iter_videos(samples[0].split) if v[0] in names), len(names)))
    picture, top = Image.new("RGB", (_WIDTH // 2, 2 * len(samples) * (_FRAME_SIZE + 26)), "white"), 0
    for number, sample in enumerate(samples, 1):
        for role, (name, start, length) in sample.segments.items():
            title = f"Pair {number}: {role}" if role else f"Episode {number}"
            ImageDraw.Draw(picture).text((2, top + 4), title, "black", font_size=14)
            steps = np.linspace(start, min(start + length, frame_count(videos[name]) - 1), _FRAMES).round()
            for column, pixels in enumerate(decode_video(videos[name], steps.astype(int).tolist())):
                frame = ImageOps.contain(Image.fromarray(pixels), (_FRAME_SIZE, _FRAME_SIZE))
                picture.paste(frame, (2 + column * (_FRAME_SIZE + 4), top + 24))
            top += frame.height + 26
    return picture.crop((0, 0, picture.width, top))

"""The card's figures."""

import heapq
import io
import itertools
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from data_cards.base.console import printable
from data_cards.card.statistics import PolicyRecord
from data_cards.format.records import Episode, Floats, Pair
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import TaskReader

_BLUE, _ORANGE = "#0072b2", "#e69f00"
_DECIDED = {"winner": _BLUE, "loser": _ORANGE}
_TIED = {"a, in a tie": "#009e73", "b, in a tie": "#cc79a7"}
_PANELS, _ROWS, _DOTS, _SAMPLES = 4, 10, 150, 3
_FRAMES, _FRAME_SIZE = 5, 160
_REASON_WIDTH = 72
_BODIES = {"hand": ("-", 1.3), "object": (":", 2.6), "cube0": (":", 2.6), "cube1": (":", 2.6)}
_Span = tuple[str, int, int]
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def png(draw: Callable[[], Figure]) -> bytes:
    """A figure's bytes, which do not depend on the user's Matplotlib settings."""
    content = io.BytesIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        draw().savefig(content, format="png", dpi=100, metadata={"Software": None})
    return content.getvalue()


def returns_figure(policies: Sequence[PolicyRecord]) -> Figure:
    """Each policy's returns, best first."""
    tasks: dict[str, dict[str, list[float]]] = {}
    for record in sorted(policies, key=lambda record: -np.mean(record.returns or 0)):
        if record.returns:
            tasks.setdefault(record.task, {})[record.policy.removeprefix(f"{record.task}/")] = record.returns
    tasks = dict(sorted(tasks.items()))
    figure, panels = _panels({task: list(group) for task, group in tasks.items()}, "Episode return by behaviour policy")
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, _DOTS)
    for axes, group in zip(panels, tasks.values(), strict=False):
        shown = list(group.values())[:_ROWS]
        dots = [
            (value, row + dy) for row, returns in enumerate(shown) for value, dy in zip(returns, jitter, strict=False)
        ]
        axes.plot(*np.transpose(dots), ".", color=_BLUE, alpha=0.4, markersize=5)
        axes.plot([np.mean(returns) for returns in shown], range(len(shown)), "|", color="black", markersize=14)
    return figure


def reasons_figure(reasons: Mapping[str, Counter[str]], labels: str) -> Figure:
    """How often each reason is given, by task."""
    common = {task: dict(counts.most_common()) for task, counts in sorted(reasons.items())}
    rows = {task: list(counts) for task, counts in common.items()}
    figure, panels = _panels(rows, f"Reasons given in {labels}", sentences=True)
    for axes, counts in zip(panels, common.values(), strict=False):
        shown = list(counts.values())[:_ROWS]
        axes.barh(range(len(shown)), shown, color=_BLUE, height=0.6)
    return figure


def _panels(rows: Mapping[str, Sequence[str]], title: str, *, sentences: bool = False) -> tuple[Figure, list[Axes]]:
    """A panel for each of the first tasks, with its named rows. Margins are fixed, as fitting them is slow.

    With ``sentences``, long names are wrapped and not cut, and each panel then has the figure's whole width.
    """
    shown = dict(itertools.islice(rows.items(), _PANELS))
    wide = sentences and any(len(name) > 22 for names in shown.values() for name in names[:_ROWS])
    ticks = {
        task: [_wrapped(name, _REASON_WIDTH, 3) if wide else _short(name, 22) for name in names[:_ROWS]]
        for task, names in shown.items()
    }
    columns, margin = (1, 0.62) if wide else (min(len(shown), 2), 0.19)
    row = 0.22 + 0.14 * max(tick.count("\n") for column in ticks.values() for tick in column)
    lines, height = -(-len(shown) // columns), 0.3 + row * max(map(len, ticks.values()))
    figure = Figure(figsize=(9, total := lines * (height + 0.65) + 0.4))
    more = f" (the first {len(shown)} of {len(rows)} tasks)" if len(rows) > len(shown) else ""
    figure.suptitle(_short(title, 70) + more, y=1 - 0.08 / total, fontsize=11)
    panels = []
    for number, (task, names) in enumerate(shown.items()):
        line, column = divmod(number, columns)
        bottom = (0.35 + (lines - 1 - line) * (height + 0.65)) / total
        axes = figure.add_axes((column / columns + margin, bottom, 1 / columns - margin - 0.02, height / total))
        axes.set_yticks(range(len(ticks[task])), ticks[task])
        axes.set_ylim(len(names[:_ROWS]) - 0.4, -0.6)
        axes.set_title(_short(task, 26) + (f" (top {_ROWS} of {len(names)})" if len(names) > _ROWS else ""), y=1)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        panels.append(axes)
    return figure, panels


def samples_figure(dataset: Dataset, labels: str) -> Figure:
    """The first pairs that have a winner: paths where the observations name a hand, and otherwise signals."""
    split, pairs = _first_pairs(dataset, labels)
    names = {name for pair in pairs for name in (pair.episode_a, pair.episode_b)}
    stream = dataset.iter_episodes(split, tasks={pair.task for pair in pairs}, arrays=["observations"])
    episodes = {e.episode_id: e for e in itertools.islice((e for e in stream if e.episode_id in names), len(names))}
    figure = Figure(figsize=(9, 6.4))
    figure.subplots_adjust(left=0.09, right=0.98, top=0.8, bottom=0.14, wspace=0.38, hspace=0.3)
    legend = {role: Line2D([], [], color=color) for pair in pairs for role, color in _roles(pair).items()}
    for pair, column in zip(pairs, figure.subplots(2, len(pairs), squeeze=False).T, strict=True):
        segments = [_columns(dataset, episodes[name], start, length) for name, start, length in _ranked(pair)]
        colors = list(_roles(pair).values())
        if all(f"hand_{axis}" in segments[0] for axis in "xyz"):
            legend |= _draw_paths(column, segments, colors)
        else:
            _draw_signals(column, segments, colors)
        column[0].set_title("\n".join(_caption(pair, 36)), y=1.03, fontsize=9)
        for axis in (axis for axes in column for axis in (axes.xaxis, axes.yaxis)):
            axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    figure.suptitle(f"Sample pairs from {split}", fontsize=11)
    figure.legend(legend.values(), legend, loc="lower center", ncols=min(len(legend), 5), frameon=False)
    return figure


def frames_figure(dataset: Dataset, labels: str | None) -> Figure:
    """Frames from the first camera: of the first pairs of ``labels``, or with none, of the first episodes."""
    groups: list[tuple[str, dict[str, _Span]]]
    if labels is None:
        split, kind = dataset.splits[0], "episodes"
        episodes = itertools.islice(dataset.iter_episodes(split, arrays=()), _SAMPLES)
        groups = [(_short(e.task, 100), {"": (e.episode_id, 0, len(e))}) for e in episodes]
    else:
        (split, pairs), kind = _first_pairs(dataset, labels), "pairs"
        groups = [
            (" · ".join(_caption(pair, 100)), dict(zip(_roles(pair), _ranked(pair), strict=True))) for pair in pairs[:2]
        ]
    names = {name for _, spans in groups for name, _, _ in spans.values()}
    videos = dict(itertools.islice((video for video in dataset.iter_videos(split) if video[0] in names), len(names)))
    strips = [
        (_wrapped(title, 110, 3) if row == 0 else "", role, _strip(videos[name], start, length))
        for title, spans in groups
        for row, (role, (name, start, length)) in enumerate(spans.items())
    ]
    height = sum(min(8.5 * len(strip) / strip.shape[1], 2.2) + (0.5 if title else 0.1) for title, _, strip in strips)
    figure = Figure(figsize=(9, height + 0.4), layout="constrained")
    for axes, (title, role, strip) in zip(figure.subplots(len(strips), squeeze=False)[:, 0], strips, strict=True):
        axes.imshow(strip)
        axes.set(xticks=[], yticks=[], ylabel=role, frame_on=False)
        axes.set_title(title, fontsize=9)
    figure.suptitle(f"Sample {kind} from {split}, first frame to last", fontsize=11)
    return figure


def _strip(video: bytes, start: int, length: int) -> NDArray[np.uint8]:
    """Evenly spaced frames of a segment, side by side."""
    from data_cards.store.video import decode_video, frame_count, scaled  # Other figures need no PyAV.

    steps = np.linspace(start, min(start + length, frame_count(video) - 1), _FRAMES).round().astype(int).tolist()
    frames = [scaled(frame, _FRAME_SIZE) for frame in decode_video(video, steps)]
    return np.concatenate([np.pad(frame, [(0, 0), (1, 1), (0, 0)], constant_values=255) for frame in frames], axis=1)


def _roles(pair: Pair) -> dict[str, str]:
    """What each of the :func:`_ranked` segments is called, and its colour."""
    return _TIED if pair.label == 0.5 else _DECIDED


def _ranked(pair: Pair) -> Sequence[_Span]:
    return pair.spans if pair.label >= 0.5 else pair.spans[::-1]


def _caption(pair: Pair, width: int) -> list[str]:
    lines = [_short(pair.task, width)]
    if pair.score_a is not None and pair.score_b is not None:
        scores = (pair.score_a, pair.score_b) if pair.label >= 0.5 else (pair.score_b, pair.score_a)
        lines.append("score {:.4g} against {:.4g}".format(*scores))
    if pair.label not in (0, 0.5, 1):
        lines.append(f"wins with probability {max(pair.label, 1 - pair.label):.3g}")
    verdict = "a tie" if pair.label == 0.5 else f'"{pair.reason}"' if pair.reason else ""
    if pair.aspect:
        verdict = f"{'a tie ' if pair.label == 0.5 else ''}on the aspect {pair.aspect}"
    return [*lines, _wrapped(verdict, width, 3)] if verdict else lines


def _first_pairs(dataset: Dataset, labels: str) -> tuple[str, list[Pair]]:
    """The first split that has pairs, and some of each of its first tasks, with ties last."""
    reader = TaskReader(dataset)

    def of(split: str) -> list[Pair]:
        groups = (reader.pairs(labels, split, task) for task in reader.tasks)
        best = filter(None, (heapq.nsmallest(_SAMPLES, group, key=lambda pair: pair.label == 0.5) for group in groups))
        return [pair for turn in itertools.zip_longest(*itertools.islice(best, _SAMPLES)) for pair in turn if pair]

    return next((split, pairs[:_SAMPLES]) for split in dataset.splits if (pairs := of(split)))


def _columns(dataset: Dataset, episode: Episode, start: int, length: int) -> dict[str, Floats]:
    """A segment's observation columns, and then its action columns, by name."""
    task, span = dataset.manifest.tasks[episode.task], slice(start, start + length)
    values = [*episode.observations[span].T, *episode.actions[span].T]
    return dict(zip([*task.observation_fields, *task.action_fields], values, strict=True))


def _draw_paths(
    column: Sequence[Axes], segments: Sequence[Mapping[str, Floats]], colors: Sequence[str]
) -> dict[str, Line2D]:
    """The view from above and from the side. Returns entries for the legend."""
    along = max("xy", key=lambda axis: np.ptp(np.concatenate([segment[f"hand_{axis}"] for segment in segments])))
    legend = {}
    for axes, (across, up) in zip(column, (("x", "y"), (along, "z")), strict=True):
        axes.set(xlabel=f"{across} (m)", ylabel=f"{up} (m)")
        for segment, color in zip(segments, colors, strict=True):
            for body, (line, width) in _BODIES.items():
                if f"{body}_{across}" in segment and f"{body}_{up}" in segment:
                    style = {"linestyle": line, "linewidth": width, "marker": "o" if body == "hand" else "s"}
                    x, y = segment[f"{body}_{across}"], segment[f"{body}_{up}"]
                    axes.plot(x, y, color=color, markevery=[len(x) - 1], **style)  # type: ignore[arg-type]
                    name = f"{body.rstrip('01')}, and where it ends"
                    legend[name] = Line2D([], [], color="gray", **style)  # type: ignore[arg-type]
            if f"goal_{across}" in segment and f"goal_{up}" in segment:
                axes.plot(segment[f"goal_{across}"][-1], segment[f"goal_{up}"][-1], "*", color=color, markersize=11)
                legend["goal"] = Line2D([], [], color="gray", marker="*", linestyle="", markersize=11)
    return legend


def _draw_signals(column: Sequence[Axes], segments: Sequence[Mapping[str, Floats]], colors: Sequence[str]) -> None:
    """The first and the last column over time."""
    names = list(segments[0])
    for axes, name in zip(column, (names[0], names[-1]), strict=True):
        axes.set(xlabel="step", ylabel=_short(name, 24))
        for segment, color in zip(segments, colors, strict=True):
            axes.plot(segment[name], color=color, linewidth=1)


def _wrapped(text: str, width: int, lines: int) -> str:
    wrapped = textwrap.wrap(_short(text, width * (lines + 1)), width)
    return "\n".join(wrapped[:lines]) + ("…" if len(wrapped) > lines else "")


def _short(name: str, width: int) -> str:
    line = printable(name)
    return line if len(line) <= width else f"{line[: width - 1]}…"

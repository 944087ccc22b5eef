"""The picture that ``pref-train explain`` draws."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from data_cards.format.records import Floats

_WIDTH, _PANEL = 11, 2.4


def explanation_figure(
    title: str, rewards: Floats, reasons: Mapping[str, Floats], steps: Sequence[int], stills: NDArray[np.uint8] | None
) -> Figure:
    """The frames of ``steps``, above the reward, above each reason's part of it."""
    strip = 0 if stills is None else min(_WIDTH / len(steps) * stills.shape[1] / stills.shape[2], _PANEL) + 0.35
    heights = [strip] * (stills is not None) + [_PANEL * (1 + bool(reasons))]
    figure = Figure((_WIDTH, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    *rows, last = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    if stills is not None:
        for axes, step, still in zip(rows[0].subplots(1, len(steps), squeeze=False).flat, steps, stills, strict=True):
            axes.imshow(still)
            axes.set(xticks=[], yticks=[], title=f"step {step}")
    panels = last.subplots(1 + bool(reasons), sharex=True, squeeze=False)[:, 0]
    panels[0].plot(rewards, color="black")
    panels[0].plot(steps, rewards[list(steps)], "o", color="black", markersize=4)
    panels[0].set_ylabel("learned reward")
    if reasons:
        lines = [panels[1].plot(part - part.mean())[0] for part in reasons.values()]
        legend = panels[1].legend(lines, reasons, title="share of the changes", loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
        panels[1].set_ylabel("along each reason, less its mean")
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure

"""What the card's figures show."""

import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from data_cards import encode_video
from data_cards.card.plots import frames_figure, reasons_figure, samples_figure

REASON = "it lifts the cube clear of the table before it moves it, and so never drags it into the wall on the way"


def videos_of(episodes):
    """A frame's red is its episode, and its green its step."""
    return {
        episode.episode_id: encode_video(
            np.stack([np.full((16, 16, 3), (60 * n, 20 * t, 0), np.uint8) for t in range(12)])
        )
        for n, episode in enumerate(episodes)
    }


def test_frames_are_those_of_the_pair_with_the_winner_first(toy, no_plots):
    episodes = toy.episodes(4)
    pairs = [toy.pair(*episodes[:2], label=0, start_b=4, length=4, reason=REASON), toy.pair(*episodes[2:], label=0.5)]
    panels = frames_figure(toy.write({"train": episodes}, pairs, videos=videos_of(episodes)), "pairs").axes
    assert [axes.get_ylabel() for axes in panels] == ["winner", "loser", "a, in a tie", "b, in a tie"]
    colours = np.array([axes.images[0].get_array()[8, 9::18] for axes in panels], float)
    assert colours[:, 0, 0] == pytest.approx([60, 0, 120, 180], abs=8)
    assert colours[0, :, 1] == pytest.approx([80, 100, 120, 140, 160], abs=8)
    assert REASON in panels[0].get_title().replace("\n", " ")


def test_a_card_of_videos_without_labels_shows_frames(toy):
    episodes = toy.episodes(4)
    root = toy.write({"train": episodes}, [], tasks={"reach": "reach"}, videos=videos_of(episodes)).root
    (path,) = re.findall(r"\((assets/card-pairs.*)\)", (root / "README.md").read_text())
    assert (abs(np.asarray(Image.open(root / path), float)[..., :3] - (120, 220, 0)).max(axis=2) < 10).mean() > 0.02


def test_a_tie_has_no_winner_and_no_loser(toy, no_plots):
    episodes = toy.episodes(4)
    tie, won = toy.pair(*episodes[:2], label=0.5), toy.pair(*episodes[2:])
    legend = samples_figure(toy.write({"train": episodes}, [tie]), "pairs").legends[0]
    assert [text.get_text() for text in legend.texts] == ["a, in a tie", "b, in a tie"]
    decided, tied = samples_figure(toy.write({"train": episodes}, [tie, won], name="both"), "pairs").axes[:2]
    assert not {line.get_color() for line in decided.lines} & {line.get_color() for line in tied.lines}


def test_reasons_are_written_out():
    (axes,) = reasons_figure({"pick": Counter({REASON: 3, "it is calm": 1})}, "ann").axes
    assert [tick.get_text().replace("\n", " ") for tick in axes.get_yticklabels()] == [REASON, "it is calm"]

"""What the card's figures show."""

import re

import numpy as np
import pytest
from PIL import Image, ImageColor

from data_cards import encode_video
from data_cards.card.plots import COLORS

REASON = "it lifts the cube clear of the table before it moves it, and so never drags it into the wall on the way"


def videos_of(episodes):
    """A frame's red is its episode, and its green its step."""
    return {
        episode.episode_id: encode_video(
            np.stack([np.full((16, 16, 3), (60 * n, 20 * t, 0), np.uint8) for t in range(12)])
        )
        for n, episode in enumerate(episodes)
    }


def shown(dataset):
    """The card's text, and its picture of samples."""
    text = (dataset.root / "README.md").read_text()
    (path,) = re.findall(r"\((assets/card-pairs.*)\)", text)
    return text, np.asarray(Image.open(dataset.root / path), float)


def test_frames_are_those_of_the_pair_with_the_winner_first(toy):
    episodes = toy.episodes(4)
    pairs = [toy.pair(*episodes[:2], label=0, start_b=4, length=4, reason=REASON), toy.pair(*episodes[2:], label=0.5)]
    text, picture = shown(toy.write({"train": episodes}, pairs, videos=videos_of(episodes)))
    centres = picture[len(picture) // 8 :: len(picture) // 4, 90::180]
    assert centres[:, 0, 0] == pytest.approx([60, 0, 120, 180], abs=8)
    assert centres[0, :, 1] == pytest.approx([80, 100, 120, 140, 160], abs=8)
    assert re.search(f"^1\\. .*{REASON}.*\n2\\. .*It is a tie", text, re.MULTILINE)


def test_a_card_of_videos_without_labels_shows_frames(toy):
    episodes = toy.episodes(4)
    _, picture = shown(toy.write({"train": episodes}, [], tasks={"reach": "reach"}, videos=videos_of(episodes)))
    assert (abs(picture - (120, 220, 0)).max(axis=2) < 10).mean() > 0.02


@pytest.mark.parametrize(("label", "roles"), [(0.5, {"a", "b"}), (1, {"winner", "loser"})])
def test_a_tie_has_no_winner_and_no_loser(toy, label, roles):
    episodes = toy.episodes(2)
    _, picture = shown(toy.write({"train": episodes}, [toy.pair(*episodes, label=label)]))
    assert {role for role, color in COLORS.items() if (picture == ImageColor.getrgb(color)).all(2).any()} == roles


def test_reasons_are_written_out_with_their_counts(toy):
    episodes = toy.episodes(6)
    pairs = [toy.pair(episodes[0], other, reason=REASON, reason_key=None) for other in episodes[1:4]]
    text, _ = shown(toy.write({"train": episodes}, pairs))
    assert f"| reach | {REASON} | 3 |" in text

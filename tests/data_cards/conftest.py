"""A toy robot whose data a test can shape, to plant a fault or to leave it clean."""

import re
import resource
import shlex
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from data_cards import Episode, Pair, write_dataset


class Toy:
    """Episodes of noise, of which the one with the higher return wins. Nothing else predicts that."""

    def __init__(self, folder):
        self.folder = folder

    def episodes(self, count, seed=0, steps=12):
        rng = np.random.default_rng(seed)
        found = []
        for _ in range(count):
            terms = rng.normal(size=(steps, 2)).astype(np.float32)
            episode = Episode(
                task="reach",
                policy=str(rng.choice(["left", "right"])),
                observations=rng.normal(size=(steps + 1, 5)).astype(np.float32),
                actions=rng.normal(size=(steps, 2)).astype(np.float32),
                rewards=terms.sum(axis=1),
                reward_terms=terms,
                success=bool(rng.random() < 0.5),
                attributes={"table": str(rng.choice(["oak", "pine"])), "light": rng.random(2).tolist()},
            )
            found.append(episode)
        return found

    def change(self, episode, **fields):
        return replace(episode, **fields, episode_id="")

    def pair(self, a, b, **fields):
        label = float(a.rewards.sum() > b.rewards.sum())
        usual = {"instruction": "reach the goal", "start_a": 0, "start_b": 0, "length": 12, "label": label}
        return Pair(task=a.task, episode_a=a.episode_id, episode_b=b.episode_id, annotator="toy", **usual | fields)

    def pairs(self, episodes):
        return [self.pair(a, b) for a, b in zip(episodes[::2], episodes[1::2], strict=True)]

    def write(self, splits=None, pairs=None, name="toy", seed=0, **options):
        splits = splits or {"train": self.episodes(12, seed), "validation": self.episodes(4, seed + 1000)}
        if pairs is None:
            pairs = [pair for episodes in splits.values() for pair in self.pairs(episodes)]
        return write_dataset(self.folder / name, splits, pairs, **options)


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


@pytest.fixture
def no_plots(monkeypatch):
    """Spares a test that never looks at a card the time that its figures take."""
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


@pytest.fixture
def full_disk():
    """``with full_disk(room):`` has the kernel fail any write that takes a file past ``room`` bytes."""

    @contextmanager
    def limited(room=0):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture
def paste(command):
    """Runs the ``pref-gen`` commands, joined by ``&&``, that end a message."""

    def run(message):
        for line in re.search(r": (pref-gen .+)$", message, re.MULTILINE)[1].split(" && "):
            command(*shlex.split(line))

    return run

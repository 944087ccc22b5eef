"""A toy robot whose data a test can shape, to plant a fault or to leave it clean."""

import hashlib
import json
import re
import resource
import shlex
import struct
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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


class Foreign:
    """Another tool's dataset, written from docs/format.md with pyarrow and json alone.

    It leaves out what is optional, and has a column, a folder, fields and an origin of its own.
    """

    def __init__(self, root):
        self.root, self.files = root, {}
        self.episodes = [self.episode(steps) for steps in (3, 5, 4)]
        a, b, c = (episode["episode_id"] for episode in self.episodes)
        judged = {"annotator": "panel", "seconds": 1.5}
        self.pairs = [
            self.query(a, b, 3, 5) | judged | {"label": 0.25, "votes": [0.0, 0.5]},
            self.query(b, c, 2, 2) | judged | {"label": 1.0, "votes": None},
        ]
        self.queries = [self.query(c, a, 4, 3)]
        matrix = pa.list_(pa.list_(pa.float32()))
        numbers = dict.fromkeys(("start_a", "start_b", "length", "length_b"), pa.int32())
        self.write("episodes", self.episodes, {"observations": matrix, "actions": matrix})
        self.write("pairs", self.pairs, numbers)
        self.write("queries", self.queries, numbers)
        self.write("depth", [{"episode_id": a, "metres": 2.0}], {})
        task = {"instruction": "wipe it", "observation_fields": ["x"], "action_fields": ["dx"], "robot": "arm"}
        manifest = {
            "format_version": 2,
            "generator": {"name": "another tool"},
            "facts": {"fps": 10, "action_space": {"kind": "box", "low": [None], "high": [9]}, "gravity": 9.8},
            "tasks": {"wipe": task},
            "label_sets": {"pairs": {"origin": "<b>jury</b>", "annotator": "panel", "fee": 3}},
            "files": self.files,
            "funding": {"grant": 7},
        }
        (root / "manifest.json").write_text(json.dumps(manifest))

    @staticmethod
    def unknown(manifest):
        labels, file = manifest["label_sets"]["pairs"], manifest["files"]["depth/train-00000.parquet"]
        task = manifest["tasks"]["wipe"]
        return (
            manifest["funding"],
            manifest["facts"]["gravity"],
            task["robot"],
            labels["origin"],
            labels["fee"],
            file["by"],
        )

    def episode(self, steps):
        observations, actions = [[steps + t / 2] for t in range(steps + 1)], [[t / 4] for t in range(steps)]
        content = b'["wipe", "t\\u00e9l\\u00e9op", null, {"a": [1, 2.5], "b": true}]'
        content += b"".join(struct.pack("<f", value) for (value,) in observations + actions)
        return {
            "episode_id": hashlib.sha256(content).hexdigest()[:20],
            "task": "wipe",
            "policy": "téléop",
            "observations": observations,
            "actions": actions,
            "attributes": '{"b":true,"a":[1,2.5]}',
            "rewards": None,
            "operator": "kim",
        }

    def query(self, a, b, length, length_b):
        text = f"{a}:0|{b}:0|{length}" + (f"|{length_b}" if length_b != length else "")
        row = {
            "pair_id": "p" + hashlib.sha256(text.encode()).hexdigest()[:19],
            "task": "wipe",
            "instruction": "wipe it",
        }
        return row | {
            "episode_a": a,
            "start_a": 0,
            "episode_b": b,
            "start_b": 0,
            "length": length,
            "length_b": length_b,
        }

    def write(self, folder, rows, types):
        (path := self.root / folder / "train-00000.parquet").parent.mkdir(parents=True)
        pq.write_table(
            pa.table({name: pa.array([row[name] for row in rows], types.get(name)) for name in rows[0]}), path
        )
        content = path.read_bytes()
        entry = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "rows": len(rows)}
        self.files[f"{folder}/{path.name}"] = entry | {"tasks": ["wipe"], "by": "tool"}


@pytest.fixture
def foreign(tmp_path):
    return Foreign(tmp_path / "foreign")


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

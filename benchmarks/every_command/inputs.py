"""What some commands need besides a dataset: a simulator, a loss, and sheets of answers."""

import csv
import itertools
from pathlib import Path

import gymnasium

import datagen


class Pendulum(datagen.Simulator):
    horizon = 200

    def tasks(self):
        return {"swing": "swing the pole up"}

    def make_env(self, task):
        return _Upright(gymnasium.make("Pendulum-v1"))


class _Upright(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest, _ = self.env.step(action)
        return observation, *rest, {"success": bool(observation[0] > 0.99)}


def hinge(batch):
    rewards = batch.along(batch.task)
    return (1 - (2 * batch.label - 1) * (rewards[:, 0] - rewards[:, 1])).relu().mean()


def write_grades() -> None:
    """Arbitrary grades of every episode. They take as long to learn from as real ones."""
    from data_cards import open_dataset

    dataset = open_dataset("video")
    names = [episode.episode_id for split in dataset.splits for episode in dataset.iter_episodes(split, arrays=())]
    Path("grades.csv").write_text("episode_id,grade\n" + "".join(f"{e},{n % 5 + 1}\n" for n, e in enumerate(names)))


def write_choices(count: int) -> None:
    """The oracle's choices, with ``count`` different reasons in free text."""
    from data_cards import open_dataset

    lines = (Path(__file__).parents[1] / "sentences" / "held-out.txt").read_text().splitlines()
    reasons = [text for line in lines if line.startswith("reasons") for text in line.partition(": ")[2].split(" | ")]
    pairs = [pair for pair in open_dataset("sim").pairs("train") if pair.label != 0.5]
    with Path("choices.csv").open("w", newline="") as file:
        rows = ((pair.pair_id, pair.choice, text) for pair, text in zip(pairs, itertools.cycle(reasons[:count])))
        csv.writer(file).writerows([("pair_id", "choice", "reason"), *rows])

"""Several runs as one score with an uncertainty."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import trainer
from data_cards import PrefkitError
from trainer.rewards.scores import pooled


@given(st.integers(0, 1000))
def test_no_members_offset_or_size_counts(seed):
    rng = np.random.default_rng(seed)
    scores, sizes, offsets = rng.normal(size=(3, 9)), rng.uniform(0.01, 100, (3, 1)), rng.normal(0, 100, (3, 1))
    common = [(row - np.median(row[:6])) / stats.iqr(row[:6]) for row in scores]
    moved = sizes * scores + offsets
    np.testing.assert_allclose(pooled(moved, moved[:, :6], "t"), [np.mean(common, 0), stats.tstd(common)], atol=1e-8)
    for reference in (scores[:, :3], scores * [[1], [0], [1]]):
        with pytest.raises(PrefkitError, match="4 or more episodes whose scores differ"):
            pooled(scores, reference, "t")


@pytest.mark.slow
def test_uncertainty_is_larger_off_the_data_and_where_the_score_is_wrong(robot, command, tmp_path):
    def stray(arrays, split, number):
        arrays["observations"] *= 1 + 3 * (number % 2)
        arrays["rewards"] = -np.square(arrays["actions"] - robot.best(arrays["observations"][:-1])).sum(1)

    home, away = robot.write(), robot.write("away", change=stray)
    small = {"data": home.root, "steps": 100, "hidden_size": 32, "batch_size": 32}
    runs = [trainer.train(trainer.BTSettings(seed=seed, **small), tmp_path / str(seed)) for seed in range(3)]
    usual = {each.episode_id: each for each in trainer.score_episodes(runs)}
    scored = {each.episode_id: each for each in trainer.score_episodes(runs, data=away)}
    episodes = away.episodes("validation")
    for episode in episodes[::2]:  # Unchanged ones are on the scale of the training data, whatever is beside them.
        assert scored[episode.episode_id].score == pytest.approx(usual[episode.episode_id].score, abs=1e-4)
    doubt = np.array([scored[episode.episode_id].uncertainty for episode in episodes])
    assert np.median(doubt[1::2]) > 3 * np.median(doubt[::2])
    trained = [episode.rewards.mean() for episode in home.episodes()]
    errors = [
        abs(scored[e.episode_id].score - (e.rewards.mean() - np.median(trained)) / stats.iqr(trained)) for e in episodes
    ]
    assert stats.spearmanr(doubt, errors)[0] > 0.5

    def written(*members):
        command("pref-train", "score", *members)
        with (tmp_path / "scores.csv").open() as file:
            return list(csv.DictReader(file))

    assert list(written(runs[0])[0]) == ["episode_id", "task", "score", "rank", "split", "source_index"]
    for row in written(*runs, "--memory-gb", 0):
        assert float(row["uncertainty"]) == pytest.approx(usual[row["episode_id"]].uncertainty, rel=1e-4)
    assert "uncertainty" not in written(runs[0])[0]
    twin = shutil.copytree(runs[0].path, tmp_path / "twin")
    assert "same weights" in command("pref-train", "score", runs[0], twin, fails=True)
    shutil.rmtree(home.root)
    command("pref-train", "score", *runs, "--data", away.root)
    assert "takes its scale from" in command.notices

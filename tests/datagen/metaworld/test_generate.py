import numpy as np
import pytest
from scipy import stats

from data_cards import PrefkitError, open_dataset, validate
from datagen import MetaWorldSettings, generate_metaworld

TINY = {"tasks": "reach", "episodes": 3, "eval_episodes": 2, "pairs": 3, "eval_pairs": 1}
TINY |= {"segment_length": 16, "episode_length": 16}


def checksums(dataset):
    return {path: file.sha256 for path, file in dataset.manifest.files.items() if path.endswith(".parquet")}


def flags(settings):
    return MetaWorldSettings(**settings).command("metaworld").split()


@pytest.mark.slow
def test_the_same_seed_gives_the_same_rows_with_one_and_two_workers(metaworld_data, metaworld_settings, tmp_path):
    assert checksums(generate_metaworld(metaworld_settings, tmp_path / "two", workers=2)) == checksums(metaworld_data)


@pytest.mark.slow
def test_workers_that_share_a_calibration_find_the_policy_that_one_does(tmp_path):
    settings = MetaWorldSettings(**TINY | {"episodes": 11, "episode_length": 64}, behavior="homogeneous", values=False)
    one, two = (generate_metaworld(settings, tmp_path / str(workers), workers=workers) for workers in (1, 2))
    assert one.manifest.policies == two.manifest.policies and checksums(one) == checksums(two)


@pytest.mark.slow
def test_another_seed_gives_other_rows(tmp_path):
    first, second = (
        generate_metaworld(MetaWorldSettings(**TINY, seed=s), tmp_path / str(s), workers=1) for s in (0, 1)
    )
    starts = [{e.observations[0].tobytes() for e in dataset.episodes()} for dataset in (first, second)]
    assert not starts[0] & starts[1]
    assert not {pair.pair_id for pair in first.pairs()} & {pair.pair_id for pair in second.pairs()}


@pytest.mark.slow
def test_splits_and_counts(metaworld_data):
    assert validate(metaworld_data) == []
    assert metaworld_data.tasks("train") == metaworld_data.tasks("validation") == ["pick-place", "push-wall"]
    assert metaworld_data.tasks("test_heldout") == ["push"]
    assert [len(metaworld_data.pairs(split)) for split in metaworld_data.splits] == [120, 32, 16]
    starts = [e.observations[0].tobytes() for split in metaworld_data.splits for e in metaworld_data.episodes(split)]
    assert len(set(starts)) == len(starts) == 24


@pytest.mark.slow
def test_labels_and_reasons_follow_from_the_stored_episodes(metaworld_data):
    episodes = {episode.episode_id: episode for episode in metaworld_data.episodes()}
    for pair in metaworld_data.pairs():
        a = sum(map(float, episodes[pair.episode_a].rewards[pair.start_a : pair.start_a + 32]))
        b = sum(map(float, episodes[pair.episode_b].rewards[pair.start_b : pair.start_b + 32]))
        assert (pair.score_a, pair.score_b) == pytest.approx((a, b))
        assert pair.label == (1 if a > b else 0 if a < b else 0.5)
        assert pair.reason_key in ([None] if a == b else metaworld_data.manifest.tasks[pair.task].reward_terms)
    assert 0.35 < np.mean([pair.label for pair in metaworld_data.pairs()]) < 0.65


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["regret", "policy-regret"])
def test_regret_labels_are_on_the_same_pairs(metaworld_data, labels):
    returns, regret = metaworld_data.pairs(), metaworld_data.pairs(labels=labels)
    assert [pair.pair_id for pair in returns] == [pair.pair_id for pair in regret]
    assert [pair.label for pair in returns] != [pair.label for pair in regret]


@pytest.mark.slow
def test_calibrated_sparse_data(tmp_path):
    sizes = {"episodes": 24, "pairs": 20, "eval_episodes": 2, "eval_pairs": 1, "segment_length": 32}
    settings = MetaWorldSettings(
        tasks="reach", behavior="heterogeneous", noise="0.4,0.2", comparisons="sparse", episode_length=64, **sizes
    )
    dataset = generate_metaworld(settings, tmp_path / "data", workers=1)
    for target, noise in ((20, 0.4), (50, 0.2)):
        episodes = [e for e in dataset.episodes() if e.policy == f"reach/success-{target}"]
        assert abs(np.mean([episode.success for episode in episodes]) - target / 100) <= 0.1
        assert all(np.allclose(episode.policy_stds, noise) for episode in episodes)
    segments = [s for p in dataset.pairs() for s in ((p.episode_a, p.start_a), (p.episode_b, p.start_b))]
    assert len(set(segments)) == len(segments) == 40
    assert not dataset.manifest.label_sets["regret"].dense


@pytest.mark.slow
def test_a_users_policy_is_stored_with_exact_log_probs(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def act(observation, task):\n    return observation[:4], [0.1, 0.2, 0.3, len(task)]"
    )
    cli("pref-gen", *flags(TINY), "--policy", "mine:act", "--workers", "1", "--out", "data")
    episodes = open_dataset(tmp_path / "data").episodes()
    assert {episode.policy for episode in episodes} == {"mine:act"}
    for episode in episodes:
        expected = stats.norm.logpdf(episode.raw_actions, episode.observations[:-1, :4], [0.1, 0.2, 0.3, 5]).sum(1)
        np.testing.assert_allclose(episode.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("shape", "return o[:3], 0.1", r"shapes \(3,\)"),
        ("nan", "return o[:4] * float('nan'), 0.1", "NaN"),
        ("std", "return o[:4], 0", "std of 0"),
        ("single", "return o[:4]", "two arrays"),
        ("raises", "raise KeyError('boom')", "KeyError"),
        ("syntax", "return (", "bad_syntax:act"),
    ],
)
def test_a_bad_policy_is_refused_before_anything_is_written(tmp_path, monkeypatch, name, body, message):
    (tmp_path / f"bad_{name}.py").write_text(f"def act(o):\n    {body}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PrefkitError, match=message):
        generate_metaworld(MetaWorldSettings(**TINY, policy=[f"bad_{name}:act"]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks pick-plase", "'pick-place'"),
        ("--tasks ,", "--tasks"),
        ("--pairs 0", "--pairs"),
        ("--episodes -4", "--episodes"),
        ("--workers 0", "--workers"),
        ("--segment-length 251", "--episode-length 251"),
        ("--tasks push,reach --holdout Push_v3", "--holdout"),
        ("--episodes 3", "--episodes 16"),
        ("--reason-fraction 0.5", "--reasons"),
        ("--reasons softmax --reason-temperature nan", "--reason-temperature"),
        ("--noise 0.2", "--behavior"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(command, tmp_path, arguments, message):
    assert message in command("pref-gen", "metaworld", *arguments.split(), fails=True)
    assert not list(tmp_path.iterdir())


def test_default_settings_make_the_papers_split():
    settings = MetaWorldSettings()
    assert (settings.train_tasks, settings.heldout_tasks) == (("pick-place", "pick-place-wall", "push-wall"), ("push",))
    assert (settings.pair_count("train"), settings.pair_count("validation")) == (4000, 500)
    named = MetaWorldSettings(tasks=" Pick_Place-v3 , push")
    assert (named.train_tasks, named.heldout_tasks) == (("pick-place", "push"), ())

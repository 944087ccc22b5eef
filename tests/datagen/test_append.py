"""``--append`` on the generators: a dataset grows, and what it held stays as it was."""

import shutil
from pathlib import Path

import pytest

import annotators
import datagen
from data_cards import PrefkitError, open_dataset, validate
from data_cards.store.writer import DatasetWriter
from datagen.workers import ThisWorker

pytestmark = pytest.mark.slow
SIZES = {"episodes": 4, "eval_episodes": 2, "pairs": 8, "eval_pairs": 2, "segment_length": 4}
POLICY = "def act(observation):\n    return observation[:WIDTH] / 2, 0.2\n"
SWING = """
import gymnasium, datagen

class Told(gymnasium.Wrapper):
    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"success": False}

class Swing(datagen.Simulator):
    horizon = 12

    def tasks(self):
        return {"swing": "swing up"}

    def make_env(self, task):
        return Told(gymnasium.make("Pendulum-v1"))
"""
GENERATORS = {
    "gym": (datagen.generate_gym, datagen.GymSettings, {"env_id": "Pendulum-v1", "episode_length": 12}),
    "simulate": (datagen.simulate, datagen.SimulateSettings, {"simulator": "swinging:Swing"}),
    "metaworld": (
        datagen.generate_metaworld,
        datagen.MetaWorldSettings,
        {"tasks": "reach", "episode_length": 12, "values": False},
    ),
}


@pytest.fixture
def grow(command, tmp_path, monkeypatch):
    """Appends to ``data``, in this process."""
    monkeypatch.setattr("datagen.generate.choose_pool", lambda *_: ThisWorker())
    monkeypatch.setattr("datagen.values.evaluation_pool", lambda *_: ThisWorker())
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda *_: {})
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "swinging.py").write_text(SWING)
    for width in (1, 4):
        (tmp_path / f"halving_{width}.py").write_text(POLICY.replace("WIDTH", str(width)))

    def run(generator, out="data", **changes):
        generate, settings, usual = GENERATORS[generator]
        return generate(settings(**SIZES | usual | changes), out, append=True)

    return run


def homes(dataset):
    return {episode.episode_id: split for split in dataset.splits for episode in dataset.episodes(split)}


def labels(dataset, name="pairs"):
    return {pair for split in dataset.splits for pair in dataset.pairs(split, name)}


def judged(pairs):
    return {episode for pair in pairs for episode in (pair.episode_a, pair.episode_b)}


@pytest.mark.parametrize("generator", GENERATORS)
def test_only_new_episodes_are_added_and_they_get_labels(generator, grow):
    small = grow(generator)
    first, answers = homes(small), labels(small)
    grown = grow(generator, episodes=6, eval_episodes=3, pairs=12, eval_pairs=6)
    assert homes(grown) == homes(grow(generator, "at once", episodes=6, eval_episodes=3))
    assert first.items() < homes(grown).items()
    assert answers < labels(grown)
    assert judged(labels(grown)) == homes(grown).keys()
    assert len(homes(grow(generator, seed=1))) == 9 + 6
    own = f"halving_{4 if generator == 'metaworld' else 1}:act"
    last = grow(generator, policy=[own])
    assert len(homes(last)) == 9 + 6 + 6
    assert grow(generator, policy=[own]).manifest == grow(generator).manifest == last.manifest
    assert (last.label_sets, validate(last)) == (["pairs"], [])
    train, validation = ({e.observations[0].tobytes() for e in last.episodes(s)} for s in ("train", "validation"))
    assert train.isdisjoint(validation)


def test_a_killed_append_leaves_the_dataset_and_is_finished_by_running_it_again(grow, monkeypatch, capsys):
    before, add = grow("gym").manifest, DatasetWriter.add_shard

    def once(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DatasetWriter, "add_shard", once)
        grow("gym", seed=1)
    assert open_dataset("data").manifest == before
    assert len(grow("gym", seed=1).episodes()) == 8
    assert "1 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("generator", "change", "cause"),
    [
        ("gym", {"env_id": "CartPole-v1"}, "CartPole"),
        ("gym", {"segment_length": 5}, "segment_length"),
        ("metaworld", {"values": True}, "values"),
        ("metaworld", {"disturbance": 0.5}, "disturbance"),
        ("metaworld", {"tasks": "push", "holdout": "reach"}, "reach"),
    ],
)
def test_other_settings_are_refused_before_any_simulation(generator, change, cause, grow, monkeypatch):
    before = grow(generator).manifest
    monkeypatch.setattr("datagen.generate._simulate", None)
    with pytest.raises(PrefkitError, match=cause):
        grow(generator, seed=1, **change)
    assert open_dataset("data").manifest == before


def test_the_flag_with_the_datasets_own_settings(grow, command):
    grow("metaworld")
    flags = "--config", "data", "--out", "data", "--episodes", 5, "--append"
    assert "--overwrite" in command("pref-gen", "metaworld", *flags, "--overwrite", fails=True)
    command("pref-gen", "metaworld", *flags)
    assert len(open_dataset("data").episodes()) == 5


def test_calibrated_policies_stay_and_every_teacher_labels_the_new_pairs(grow):
    same = {"behavior": "heterogeneous", "values": True, "value_retries": 0, "segment_length": 32, "episode_length": 64}
    policies = grow("metaworld", **same, pairs=4).manifest.policies
    grown = grow("metaworld", **same, episodes=8)
    assert (grown.manifest.policies, len(grown.episodes())) == (policies, 8)
    assert [judged(labels(grown, name)) for name in grown.label_sets] == [homes(grown).keys()] * 3


def test_a_sparse_segment_stays_in_one_pair(grow):
    grow("metaworld", comparisons="sparse", pairs=4)
    pairs = grow("metaworld", comparisons="sparse", episodes=8, pairs=10).pairs()
    spans = [span for pair in pairs for span in pair.spans]
    assert len(set(spans)) == len(spans) > 16


def test_values_are_measured_later_for_old_and_new_episodes(grow):
    def regret(dataset):
        settings = annotators.AnnotateSettings(teacher="regret")
        return annotators.annotate(dataset, "regret", settings, overwrite=True, values=datagen.values_of(dataset))

    first = labels(regret(grow("metaworld")), "regret")
    grown = regret(grow("metaworld", seed=1))
    assert first < labels(grown, "regret")
    assert judged(labels(grown, "regret")) == homes(grown).keys()


def test_equal_episodes_of_a_deterministic_environment_stay_in_one_split(grow):
    for seed in (0, 1):
        dataset = grow("gym", env_id="FrozenLake-v1", episodes=40, eval_episodes=40, seed=seed)
    train, validation = ({e.steps_id() for e in dataset.episodes(split)} for split in ("train", "validation"))
    assert train.isdisjoint(validation)
    assert validate(dataset) == []


def test_a_dataset_of_an_earlier_release_grows(grow, tmp_path):
    old = open_dataset(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/jumping", tmp_path / "data"))
    first, answers = homes(old), labels(old, "ann")
    with pytest.raises(PrefkitError, match="window-open"):
        datagen.generate_metaworld(datagen.MetaWorldSettings.from_file("data", seed=5), "data", append=True)
    grown = datagen.generate_metaworld(datagen.MetaWorldSettings.from_file("data", tasks="reach"), "data", append=True)
    assert first.items() < homes(grown).items()
    assert labels(grown, "ann") == answers

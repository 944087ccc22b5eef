"""A dataset holds the episodes of one version of a user's policy."""

import sys

import numpy as np
import pytest

from data_cards import PrefkitError, open_dataset
from data_cards.store.writer import DatasetWriter
from datagen import MetaWorldSettings, generate, generate_metaworld

pytestmark = pytest.mark.slow

TINY = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "segment_length": 2, "episode_length": 4}
SETTINGS = MetaWorldSettings(tasks="reach", policy=["steady:act"], **TINY)
SAME = [*SETTINGS.command("pref-gen metaworld").split(), "--workers", "1", "--out", "my data"]


@pytest.fixture
def write_policy(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(std):
        (tmp_path / "steady.py").write_text(f"def act(observation):\n    return observation[:4], {std}\n")

    write(0.5)
    yield write
    sys.modules.pop("steady", None)


def stds(folder):
    dataset = open_dataset(folder)
    return {float(std) for split in dataset.splits for e in dataset.episodes(split) for std in np.unique(e.policy_stds)}


def interrupt(monkeypatch):
    add_shard = DatasetWriter.add_shard

    def once(*arguments):
        add_shard(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DatasetWriter, "add_shard", once)
        generate_metaworld(SETTINGS, "my data", workers=1)


@pytest.mark.parametrize("finished", [False, True])
def test_an_edited_policy_is_neither_mixed_in_nor_passed_off(
    finished, write_policy, command, follow, monkeypatch, tmp_path
):
    command(*SAME) if finished else interrupt(monkeypatch)
    write_policy(0.25)
    message = command(*SAME, fails=True)
    assert "steady:act" in message
    follow(message, more="--workers 1")
    assert stds(tmp_path / "my data") == {0.25}
    command(*SAME)
    assert "already holds this dataset" in command.notices


def test_a_policy_edited_before_a_worker_loads_it_is_refused(write_policy, monkeypatch):
    simulate = generate._simulate
    monkeypatch.setattr(generate, "_simulate", lambda *arguments: (write_policy(0.25), simulate(*arguments)))
    with pytest.raises(PrefkitError, match="steady:act"):
        generate_metaworld(SETTINGS, "my data", workers=1)


def test_a_dataset_that_records_no_code_is_not_taken_on_trust(write_policy, command):
    dataset = generate_metaworld(SETTINGS, "my data", workers=1)
    del dataset.manifest.versions["steady:act"]
    dataset.manifest.save(dataset.root)
    assert "steady:act" in command(*SAME, fails=True)

"""Settings that a run takes from its dataset and its folder."""

from dataclasses import replace

import pytest
from huggingface_hub import snapshot_download

import trainer
from data_cards import write_dataset

pytestmark = pytest.mark.slow


def test_a_relative_text_encoder_is_found_from_another_folder(robot, tmp_path, monkeypatch):
    data = robot.write().root
    monkeypatch.chdir(tmp_path)
    trainer.embed_sentences(["go"], "google-t5/t5-small")
    files = ["*.json", "*.safetensors", "*.model"]
    (tmp_path / "t5").symlink_to(snapshot_download("google-t5/t5-small", allow_patterns=files, local_files_only=True))
    run = trainer.train(trainer.BTMultiSettings(data=data, steps=1, language_model="./t5"), tmp_path / "run")
    monkeypatch.chdir(data)
    episode = robot.arrays(0)
    rewards = trainer.load_reward(run).rewards(episode["observations"], episode["actions"], "new", instruction="wave")
    assert rewards.shape == (12,)


@pytest.mark.parametrize(
    ("suggested", "repeats", "expected"), [(0.9, 2, 0.1), (0.9, 1, 0.1), (0.5, 2, 0.1), (None, 2, 0.1)]
)
def test_without_rollouts_the_loser_weight_is_low_whatever_the_data(suggested, repeats, expected, robot, tmp_path):
    toy = robot.write()
    pairs = [*toy.pairs(), *(replace(pair, length=6, pair_id="") for pair in toy.pairs())][: 780 * repeats]
    dataset = write_dataset(tmp_path / "more", {"train": toy.episodes()}, pairs)
    dataset.manifest.facts.suggested["lambda_loser"] = suggested
    assert trainer.CPLSettings(labels="pairs").suited_to(dataset).lambda_loser == expected

"""Settings that a run takes from its dataset and its folder."""

import pytest
from huggingface_hub import snapshot_download

import datagen
import trainer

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


def test_bin_picking_is_not_given_the_loser_weight_at_which_its_grasp_fails(tmp_path):
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "episode_length": 8, "segment_length": 2}
    settings = datagen.MetaWorldSettings(tasks="bin-picking", behavior="homogeneous", values=False, **sizes)
    data = datagen.generate_metaworld(settings, tmp_path / "data", workers=1)
    small = {"steps": 1, "cloning_steps": 1, "eval_episodes": 0, "labels": "pairs"}
    run = trainer.train(trainer.CPLSettings(data=data.root, objective="published", **small), tmp_path / "run")
    assert run.config["settings"]["lambda_loser"] == 0.5

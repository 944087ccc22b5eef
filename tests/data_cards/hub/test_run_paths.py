"""A pushed run holds no folder of the machine that made it."""

import json
import shutil
from pathlib import Path

import pytest

import trainer

STORED = Path(__file__).parents[2] / "fixtures" / "format-1"
HOME = "/home/jo smith/secret"


def edit(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def pushed(hub, run):
    local = {name: (run / name).read_bytes() for name in ("config.json", "metrics.json")}
    trainer.push_run(run, "alice/model")
    assert local == {name: (run / name).read_bytes() for name in local}
    files = hub.repo("alice/model", "models").files
    assert [name for name, content in files.items() if b"smith" in content or b"secret" in content] == []
    return files


def test_a_stored_policy_loses_the_folders_of_its_simulators_files(hub, tmp_path):
    def change(config):
        config["settings"] |= {"data": f"{HOME}/data/arm", "policy_labels": "estimated"}
        config["model"]["simulator_settings"] = {"env_id": "ALE/Pong-v5", "kwargs": {"xml": [f"{HOME}/arm.xml"]}}
        config["model"]["observation_fields"][0] = "/joint_states/position"

    run = shutil.copytree(STORED / "policy", tmp_path / "run")
    edit(run / "config.json", change)
    (run / "curves.png").write_bytes(f"A panel's title: estimating sb3:{HOME}/sac.zip".encode())
    model = json.loads(pushed(hub, run)["config.json"])["model"]
    assert model["simulator_settings"] == {"env_id": "ALE/Pong-v5", "kwargs": {"xml": ["arm.xml"]}}
    assert model["observation_fields"][0] == "/joint_states/position"


@pytest.mark.parametrize("encoder", [f"{HOME}/t5", "../secret/t5", "~/secret/t5", "models/secret/t5"])
def test_a_stored_reward_loses_the_folders_of_its_encoder_and_judge(hub, tmp_path, encoder):
    def change(config):
        config["settings"]["language_model"] = config["model"]["language_model"] = encoder

    groups = [{"name": name, "accuracy": 1.0, "pairs": 5} for name in (f"vlm/{HOME}/qwen", "vlm/org/model")]
    run = shutil.copytree(STORED / "reward", tmp_path / "run")
    edit(run / "config.json", change)
    edit(run / "metrics.json", lambda metrics: metrics.update(accuracy_by_annotator={"train": {"groups": groups}}))
    files = pushed(hub, run)
    assert json.loads(files["config.json"])["model"]["language_model"] == "./t5"
    assert b"vlm/qwen" in files["metrics.json"] and b"vlm/org/model" in files["metrics.json"]
    assert b"Accuracy against the label set 'pairs'" in files["README.md"].replace(b"\\", b"")

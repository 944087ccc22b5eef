"""From a generated folder to a published model, through the real clients."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, constants

from data_cards import PrefkitError, open_dataset

LOAD_EVERYTHING = """
import json, sys, datasets
datasets.config.USE_PARQUET_EXPORT = False  # That service is another host, which the stand-in does not play.
name = sys.argv[1]
loaded = {config: datasets.load_dataset(name, config) for config in datasets.get_dataset_config_names(name)}
ids = {c: {s: list(rows[rows.column_names[0]]) for s, rows in splits.items()} for c, splits in loaded.items()}
print(json.dumps(ids))
"""


@pytest.fixture
def language_model(tmp_path):
    """Puts the real T5 into the empty cache that the stand-in Hub's clients get."""
    from trainer.core.pretrained import embed_sentences
    from trainer.methods.rewards import BTMultiSettings

    name = BTMultiSettings().language_model
    embed_sentences(["fetch the model"], name)
    folder = f"models--{name.replace('/', '--')}"
    (tmp_path / "hf" / "hub").mkdir(parents=True)
    (tmp_path / "hf" / "hub" / folder).symlink_to(Path(constants.HF_HUB_CACHE, folder))


@pytest.mark.slow
def test_push_loads_trains_and_publishes(metaworld_data, language_model, hub, cli, tmp_path):
    import trainer

    dataset, name = metaworld_data, "alice/metaworld"
    assert "hf_alice" not in str(cli("pref-gen", "push", dataset.root, name))
    assert set(hub.stored()) == {file.sha256 for path, file in dataset.manifest.files.items() if ".json" not in path}

    loaded = subprocess.run([sys.executable, "-c", LOAD_EVERYTHING, name], capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    expected = {"episodes": {s: [episode.episode_id for episode in dataset.episodes(s)] for s in dataset.splits}}
    for config in ("pairs", "pairs_regret", "pairs_policy-regret"):
        expected[config] = {s: [pair.pair_id for pair in dataset.pairs(s, config)] for s in dataset.splits}
    assert json.loads(loaded.stdout) == expected

    trained = cli("pref-train", "bt-multi", "--data", name, "--steps", 5, "--out", "run", "--json")
    accuracy = json.loads(trained.stdout)["accuracy"]["validation"]["pick-place"]
    cli("pref-train", "push", "run", "alice/reward", "--license", "mit")
    repo = hub.repo("alice/reward", "models")
    assert repo.private
    assert set(repo.files) - {".gitattributes"} == {
        *("README.md", "config.json", "curves.png", "metrics.json", "model.safetensors")
    }
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.license, card.data.datasets) == ("mit", [name])
    assert f"| validation | pick-place | {accuracy:.3f} |" in card.text
    assert json.loads(trained.stdout)["verdict"] in card.text
    pairs, source = dataset.pairs(), open_dataset(name)
    fetched, local = (trainer.load_reward(run) for run in (HfApi().snapshot_download("alice/reward"), tmp_path / "run"))
    assert (fetched.logits(source, pairs) == local.logits(dataset, pairs)).all()


@pytest.mark.slow
def test_a_policys_card_and_config_name_no_local_path(metaworld_data, hub, tmp_path):
    import trainer

    settings = trainer.SFTSettings(
        data=metaworld_data.root, tasks="pick-place", steps=2, cloning_steps=2, eval_episodes=0
    )
    run = trainer.train(settings, tmp_path / "run").path
    (run / "README.md").write_text(typed := "---\n# Ours.\nversion: 1.10\n---\nOur notes.\n")
    trainer.push_run(run, "alice/policy")
    repo = hub.repo("alice/policy", "models")
    assert b"# Ours.\nversion: 1.10\n" in repo.files["README.md"] and (run / "README.edited-1.md").read_text() == typed
    assert not any(str(metaworld_data.root).encode() in content for content in repo.files.values())
    assert b"trainer.load_policy(" in repo.files["README.md"]
    assert trainer.push_run(run, "alice/policy").uploaded == []
    repo.commit({"config.json": b'{"model_type": "t5"}'})
    with pytest.raises(PrefkitError, match="something other than a prefkit run"):
        trainer.push_run(run, "alice/policy")
    (run / "model.safetensors").write_bytes(b"")
    with pytest.raises(PrefkitError, match="missing or damaged"):
        trainer.push_run(run, "alice/other")


@pytest.mark.slow
def test_a_local_text_encoder_is_published_by_name_alone(metaworld_data, language_model, hub, tmp_path):
    import trainer

    encoder = next((tmp_path / "hf" / "hub").glob("models--*/snapshots/*/tokenizer.json")).parent
    settings = trainer.BTMultiSettings(data=metaworld_data.root, steps=1, hidden_size=8, language_model=str(encoder))
    trainer.push_run(trainer.train(settings, tmp_path / "run").path, "alice/reward")
    files = hub.repo("alice/reward", "models").files
    assert [name for name, content in files.items() if str(tmp_path).encode() in content] == []
    assert json.loads(files["config.json"])["model"]["language_model"] == f"./{encoder.name}"
    fetched, local = (trainer.load_reward(run) for run in (HfApi().snapshot_download("alice/reward"), tmp_path / "run"))
    pairs = metaworld_data.pairs()
    assert (fetched.logits(metaworld_data, pairs) == local.logits(metaworld_data, pairs)).all()


def test_a_pixel_models_command_spells_out_a_state_models_defaults():
    from trainer import BTSettings
    from trainer.hub import _described

    for inputs, spelled in (("pixels", True), ("state", False)):
        settings = BTSettings(inputs=inputs).model_dump(mode="json")
        command = _described({"method": "bt", "settings": settings})[0]
        assert f"--steps {settings['steps']}" in command
        assert (f"--batch-size {settings['batch_size']}" in command) == spelled


@pytest.mark.slow
def test_an_online_runs_card_tells_its_budget_and_its_command(hub, no_plots, tmp_path):
    import trainer

    flags = {"queries": 2, "rounds": 1, "round_episodes": 2, "round_steps": 1, "episode_length": 64}
    settings = trainer.PPLSettings(online=True, tasks="reach", teacher="oracle", eval_episodes=1, **flags)
    trainer.push_run(trainer.train(settings, tmp_path / "run").path, "alice/online")
    files = hub.repo("alice/online", "models").files
    text = ModelCard(files["README.md"].decode()).text
    assert "from 2 queries to the judge **oracle** and 128 environment steps" in text
    assert "dataset" not in text
    assert re.findall(r"!\[.*\]\((.*)\)", text) == sorted(name for name in files if name.endswith(".png"))
    assert "success.png" in files
    assert shlex.split(re.search(r"```sh\n(.*)", text)[1]) == shlex.split(
        "pref-train ppl --tasks reach --eval-episodes 1 --rounds 1 --round-episodes 2 --episode-length 64 "
        "--queries 2 --round-steps 1 --online"
    )


@pytest.mark.slow
def test_a_lerobot_dataset_imports_by_its_hub_id(recordings, hub, cli, tmp_path):
    folder, api = recordings.lerobot(tmp_path / "source", "v3.0", count=3), HfApi(hub.url)
    api.create_repo("alice/cups", repo_type="dataset")
    assert "not a LeRobot dataset" in cli("pref-gen", "import", "alice/cups", fails=True).stderr
    api.upload_folder(repo_id="alice/cups", repo_type="dataset", folder_path=folder)
    cli("pref-gen", "import", "alice/cups", "--out", "wrist", "--cameras", "wrist-cam")
    assert not list(tmp_path.glob("hf/hub/*/snapshots/*/videos"))
    cli("pref-gen", "import", "alice/cups", "--out", "cups")
    assert list(tmp_path.glob("hf/hub/*/snapshots/*/videos"))
    dataset = open_dataset(tmp_path / "cups")
    assert sorted(map(len, dataset.episodes())) == [6, 8, 10]
    assert f"alice/cups@{hub.repo('alice/cups').head}" in dataset.manifest.facts.citations[0]


@pytest.mark.slow
def test_a_dataset_from_the_hub_is_curated_at_the_commit_that_was_imported(recordings, hub, cli, command, tmp_path):
    api = HfApi(hub.url)
    api.create_repo("alice/cups", repo_type="dataset")
    api.upload_folder(repo_id="alice/cups", repo_type="dataset", folder_path=recordings.lerobot(tmp_path / "a", "v3.0"))
    cli("pref-gen", "import", "alice/cups", "--out", "cups", "--cameras", "wrist-cam", "--instruction", "lift")
    later = recordings.lerobot(tmp_path / "b", "v3.0", count=5)
    api.upload_folder(repo_id="alice/cups", repo_type="dataset", folder_path=later)
    (tmp_path / "grades.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(12)))
    command("pref-gen", "annotate", "cups", "--name", "me", "--from", "grades.csv")
    command("pref-train", "bt", "--data", "cups", "--labels", "me", "--inputs", "state", "--steps", 1, "--out", "run")
    assert "of 12 episodes" in cli("pref-train", "curate", "run", "--anyway").stdout
    videos = list(tmp_path.glob("curated/videos/*/*/*.mp4"))
    assert len(videos) == 2 and not any(video.is_symlink() for video in videos)

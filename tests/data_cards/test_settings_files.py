"""``--config``: a YAML file, or the settings that a run or a dataset stored."""

import json
import shutil
from collections import ChainMap
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import datagen.cli
import trainer.cli
from annotators import AnnotateSettings
from data_cards import ImportSettings, PrefkitError, open_dataset
from datagen import GymSettings, ManiSkillSettings, MetaWorldSettings
from trainer import PIQLSettings, PPLSettings, ReCouPLeSettings
from trainer.methods import METHODS

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "exp.yaml"

    def read(kind, text, encoding="utf-8", **overrides):
        path.write_bytes(text.encode(encoding))
        return kind.from_file(path, **overrides)

    return read


@pytest.mark.parametrize(
    ("kind", "text", "meant"),
    [
        (
            ReCouPLeSettings,
            "learning_rate: 1e-3\nsteps: 1e4\nseed: 010",
            {"learning_rate": 0.001, "steps": 10000, "seed": 10},
        ),
        (
            ReCouPLeSettings,
            "labels: no\neval_labels: 1.10\nprinted_ic: no",
            {"labels": "no", "eval_labels": "1.10", "printed_ic": False},
        ),
        (
            ReCouPLeSettings,
            "--batch-size: 1_024\nShuffle-Reasons: On\nvariant: EC",
            {"batch_size": 1024, "shuffle_reasons": True, "variant": "ec"},
        ),
        (
            ReCouPLeSettings,
            "tasks: [push, reach]\ninputs: state, actions",
            {"tasks": "push,reach", "inputs": "state,actions"},
        ),
        (ReCouPLeSettings, "---\ntasks:\n  - 2024-01-02\n  - 12:30\n---\n", {"tasks": "2024-01-02,12:30"}),
        (ReCouPLeSettings, "steps: null\ndata: None\nlabels: 'null'", {"labels": "null"}),
        (ReCouPLeSettings, '{"steps": 5, "data": null}', {"steps": 5}),
        (PPLSettings, "policy_labels: True", {"policy_labels": "true"}),
        (PIQLSettings, "reward:\N{NO-BREAK SPACE}true", {"reward": "true"}),
        (
            AnnotateSettings,
            "teacher: aspects\nreasons: None\norder: ~/a.csv",
            {"teacher": "aspects", "reasons": "none", "order": Path.home() / "a.csv"},
        ),
        (MetaWorldSettings, "behavior: sac\nnoise: .3\nobs: rgb", {"behavior": "sac", "noise": [0.3], "obs": "rgb"}),
        (
            ImportSettings,
            "task: 007\nlabel_codes: 1, 2, 3\ninstruction: >\n  lift\n  it\n",
            {"task": "007", "label_codes": [1, 2, 3], "instruction": "lift it"},
        ),
        (
            GymSettings,
            "env_id: A-v0\npolicy: sb3:a.zip,a.pkl, random",
            {"env_id": "A-v0", "policy": ["sb3:a.zip,a.pkl", "random"]},
        ),
        (
            GymSettings,
            "env_id: A-v0\nenv_kwargs: {g: 1e-3, n: 010, icy: no, map: 4x4, name: '1', at: [1.5, ~]}",
            {
                "env_id": "A-v0",
                "env_kwargs": '{"g": 0.001, "n": 10, "icy": false, "map": "4x4", "name": "1", "at": [1.5, null]}',
            },
        ),
    ],
)
def test_a_value_means_what_its_setting_takes(read, kind, text, meant):
    found = read(kind, text)
    assert (found, found.model_fields_set) == (kind(**meant), set(meant))


@pytest.mark.parametrize("path", [r"C:\new\table", r"C:\Users\me", r"D:\x64", "D:\\data\\", r"\\host\runs", r"data\no"])
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_windows_file_with_a_windows_path(read, path, quote):
    for encoding in ("utf-8-sig", "utf-16"):
        text = f"data: {quote}{path}{quote}\r\nlanguage_model: {quote}{path}{quote}  # é\r\n"
        assert read(ReCouPLeSettings, text, encoding) == ReCouPLeSettings(data=path, language_model=path)


@pytest.mark.slow
@given(st.text(st.sampled_from('ab nt\\/:"#,-é漢[]'), min_size=1))
def test_what_a_program_wrote_is_read_back(read, text):
    for dump in (json.dumps, yaml.safe_dump):
        assert read(ReCouPLeSettings, dump({"data": text})).data == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "# mine\nseed: 1\nlearning_rat: 1",
            r"exp.yaml, line 3.*'learning_rat'.*'learning_rate'",
        ),
        ("batch_size: 1\n\nbatch-size: 2", "line 3.*batch_size.*line 1"),
        ("seed: 1\nout: runs/a", "line 2.*--out"),
        ("seed: [0, 1]", "line 1.*seed.*list"),
        ("labels: #1", "line 1.*labels"),
        ("seed: 1\nsteps: 1.5", r"--steps.*integer.*exp.yaml.*line 2"),
        ("steps: 1,000", "--steps.*integer"),
        ("steps: 1e999", "--steps.*integer"),
        ("seed: 1\ninputs: [stat]", "'state'.*line 2"),
        ("seed: 1\n  steps: 2", "not YAML .*line 2"),
        ("seed: 1\n---\nseed: 2", "second document .* line 3"),
        ("seed: *other", "undefined alias"),
        ("seed = 1", "holds no settings"),
        ("", "holds no settings"),
        ("tasks: " + "[" * 5000, "100 levels"),
        ('{"format_version": 2, "generator": []}', "exp.yaml.*damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_refused_with_its_line(read, text, message):
    with pytest.raises(PrefkitError, match=message):
        read(ReCouPLeSettings, text)


def test_every_command_with_settings_takes_a_file(command):
    programs = {"pref-gen": ChainMap(*datagen.cli.JOBS.values()), "pref-train": ChainMap(*trainer.cli.JOBS.values())}
    taking = {name for p, names in programs.items() for name in names if "--config" in command(p, name, "--help")}
    assert taking >= {*METHODS, "metaworld", "maniskill", "gym", "simulate", "propose", "annotate", "label", "import"}
    assert "none.yaml" in command("pref-train", "bt", "--config", "none.yaml", fails=True)
    assert "neither a run nor" in command("pref-train", "bt", "--config", ".", fails=True)
    assert "ENV_ID" in command("pref-gen", "gym", fails=True)


def rows(folder):
    dataset = open_dataset(folder)
    episodes = [
        (e.episode_id, e.rewards is None or e.rewards.tolist()) for s in dataset.splits for e in dataset.episodes(s)
    ]
    return episodes, [dataset.pairs(split, labels) for split in dataset.splits for labels in dataset.label_sets]


@pytest.mark.slow
def test_flags_override_a_file_and_a_dataset_is_made_again(command):
    Path("exp.yaml").write_text(
        "env_id: Pendulum-v1\nenv_kwargs:\n  g: 2\nepisodes: 3\neval_episodes: 2\npairs: 9\neval_pairs: 2\n"
        "episode_length: 8\nsegment_length: 4\nseed: 5\n"
    )
    command("pref-gen", "gym", "--config", "exp.yaml", "--pairs", 4, "--seed", 0, "--out", "a", "--workers", 1)
    settings = open_dataset("a").manifest.generator.settings
    assert (settings["pairs"], settings["seed"], settings["episodes"], settings["env_kwargs"]) == (4, 0, 3, '{"g": 2}')
    command("pref-gen", "gym", "--config", "a/manifest.json", "--out", "b", "--workers", 1)
    assert rows("a") == rows("b")


@pytest.mark.slow
def test_a_format_1_dataset_is_made_again(command, follow):
    shutil.copytree(FORMAT_1 / "dataset", "old")
    message = command("pref-gen", "maniskill", "--config", "old", fails=True)
    follow(message, more="--out new --workers 1")
    assert open_dataset("new").manifest.generator.command.endswith("--value-retries 0")
    (episodes, pairs), (old_episodes, old_pairs) = rows("new"), rows("old")
    assert [name for name, _ in episodes] == [name for name, _ in old_episodes]
    for new, old in zip(pairs, old_pairs, strict=True):
        assert [(p.pair_id, p.label, p.reason) for p in new] == [(p.pair_id, p.label, p.reason) for p in old]
        np.testing.assert_allclose([p.score_a for p in new], [p.score_a for p in old], atol=1e-4)
    command("pref-gen", "import", FORMAT_1 / "pairs.npz", "--config", FORMAT_1 / "imported", "--out", "imported")
    assert open_dataset("imported").pairs() == open_dataset(FORMAT_1 / "imported").pairs()


def test_stored_settings_are_those_of_their_time(tmp_path, capsys):
    assert ManiSkillSettings.from_file(FORMAT_1 / "videos") == ManiSkillSettings(
        tasks="pick", pairs=1, eval_pairs=1, image_size=32, robot_mesh="simplified"
    )
    for path in FORMAT_1.glob("*/config.json"):
        config = json.loads(path.read_text())
        settings = METHODS[config["method"]].from_file(path).resolved()
        assert config["settings"].items() <= settings.model_dump(mode="json").items()
        assert getattr(settings, "objective", "published") == "published"
    with pytest.raises(PrefkitError, match=r"published.*lambda_loser"):
        PPLSettings.from_file(FORMAT_1 / "policy", objective="centred")
    with pytest.raises(PrefkitError, match="online"):
        MetaWorldSettings.from_file(FORMAT_1 / "online/data")
    with pytest.raises(PrefkitError, match="recordings"):
        ImportSettings.from_file(FORMAT_1.with_name("format-2") / "dataset")
    config = json.loads((FORMAT_1 / "reward/config.json").read_text()) | {"versions": {"torch": "0.4", "a b": "1"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ReCouPLeSettings.from_file(tmp_path)
    assert "torch 0.4" in capsys.readouterr().err


def test_the_manuals_file(read):
    text = (Path(__file__).parents[2] / "docs/experiments.md").read_text().partition("```yaml")[2].partition("```")[0]
    settings = read(ReCouPLeSettings, text, seed=1)
    assert (settings.tasks, settings.learning_rate, settings.seed) == (("pick-place", "push-wall"), 0.001, 1)

"""What would give a meaningless or stale result is refused, and each fix that is suggested works as printed."""

import errno
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError, encode_video, write_dataset
from trainer.core import loop

REWARD = ["--steps", 2, "--hidden-size", 4]
POLICY = [*REWARD, "--cloning-steps", 2, "--eval-episodes", 0]
SMALL_DATA = (
    "--episodes 4 --eval-episodes 2 --pairs 20 --eval-pairs 2 --episode-length 8 --segment-length 4 --workers 1"
)
CHINESE = {"open": ("打开抽屉", 3), "close": ("关上窗户", 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "data"),
    [
        ("bt-multi", {"tasks": CHINESE}),
        ("rfp", {"reasons": ["더 빠르다", "움직임이 훨씬 더 부드럽다"]}),
        ("recouple", {"reasons": ["it is 👍", "it is 👎"]}),
    ],
)
def test_sentences_that_the_encoder_cannot_tell_apart(method, data, robot, command, follow, tmp_path):
    robot.write(**data)
    message = command("pref-train", method, *REWARD, "--language-model", "google-t5/t5-small", fails=True)
    assert re.search("t5-small cannot (tell|read)", message)
    assert not (tmp_path / "runs").exists()
    follow(message, "--language-model", "pref-train", method, *REWARD)
    if "tasks" in data:
        assert torch.cosine_similarity(*trainer.load_reward(f"runs/{method}").task_embeddings, dim=0) < 0.9


@pytest.mark.slow
def test_sentences_that_need_no_telling_apart_pass(robot, command):
    robot.write("two", tasks=CHINESE)
    command("pref-train", "bt", *REWARD)
    robot.write("one", tasks={"open": CHINESE["open"]}, reasons=["It is faster 👍", "it is  faster 👍", "café au lait"])
    command("pref-train", "rfp", *REWARD)
    assert "cannot read '打开抽屉'" in command.notices
    with pytest.raises(PrefkitError, match="cannot read '关上窗户'"):
        trainer.load_reward("runs/rfp").rewards(np.zeros((1, 3)), np.zeros((1, 2)), "close", instruction="关上窗户")


@pytest.mark.slow
def test_labels_without_a_winner(robot, command, follow):
    data = robot.write(label={"train": 0.5, "validation": 0.5})
    assert "Every training pair of follow in 'pairs' is a tie" in command("pref-train", "bt", *REWARD, fails=True)
    assert "is a tie" in json.loads(command("pref-train", "cpl", *POLICY, "--json"))["warnings"][0]
    annotate(data, "oracle", AnnotateSettings(teacher="oracle"))
    words = ["pref-train", "bt", "--labels", "oracle", *REWARD]
    message = command(*words, fails=True)
    assert "no accuracy to measure" in message
    assert "validation" in follow(message, "--eval-labels", *words)
    assert "no accuracy" in command("pref-train", "eval", "runs/bt", "--eval-labels", "pairs", fails=True)


def test_a_figure_that_is_missing_or_means_nothing_says_so(robot, command):
    def blind(arrays, split, number):
        arrays["observations"][:] = 0

    robot.write(label={"validation": 0.5}, change=blind)
    command("pref-train", "bt", "--inputs", "state", *REWARD)
    for words in ("no difference within any train pair", "Every validation pair of follow", "Only the train split"):
        assert words in command.notices
        assert words in " ".join(trainer.open_run("runs/bt").metrics["warnings"])
    command("pref-train", "rank", "runs/bt")
    assert "their order means nothing" in command.notices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["custom", *REWARD, "--loss"], "def own(b):\n    return WEIGHT * b.bradley_terry(b.along(b.task)).mean()"),
        (["ppl", *POLICY, "--score"], "def own(log_policy, log_behavior):\n    return WEIGHT * log_policy"),
    ],
)
def test_an_edited_plug_in_is_not_resumed(words, code, robot, command, follow, tmp_path, monkeypatch):
    robot.write()
    module, out = f"plug_{words[0]}", "my runs/one"
    monkeypatch.delitem(sys.modules, module, raising=False)
    (source := tmp_path / f"{module}.py").write_text(f"WEIGHT = 1\n{code}")
    command("pref-train", *words, f"{module}:own", "--out", out)
    source.write_text(f"WEIGHT = 2\n{code}")
    resume = ["pref-train", words[0], "--out", out, "--resume"]
    assert "has changed since" in command(*resume, fails=True)
    (tmp_path / out / "metrics.json").unlink()
    assert "since this process loaded it" in command(*resume, fails=True)
    del sys.modules[module]
    assert f"has changed since {out} was started" in command(*resume, fails=True)
    source.write_text(f"WEIGHT = 1\n{code}")
    del sys.modules[module]
    follow(command("pref-train", "eval", out, fails=True))
    assert trainer.open_run(out).config["method"] == words[0]


@pytest.mark.slow
def test_a_finished_policy_does_not_pass_for_that_of_a_new_reward(robot, command):
    robot.write()
    words = ["pref-train", "piql", "--reward", "runs/bt", *POLICY, "--out", "runs/piql", "--resume"]
    command("pref-train", "bt", *REWARD)
    command(*words)
    command(*words)
    shutil.rmtree("runs/bt")
    command("pref-train", "bt", *REWARD, "--seed", 1)
    assert "was trained anew" in command(*words, fails=True)


@pytest.mark.slow
def test_tasks_with_models_of_their_own_may_differ_in_width(robot, command, follow):
    data = robot.write(tasks={"narrow": ("follow", 3), "wide": ("follow more", 5)})
    scores = json.loads(command("pref-train", "bt", "--steps", 400, "--hidden-size", 32, "--json"))["accuracy"]
    assert min(scores["validation"][task] for task in ("narrow", "wide")) > 0.8
    command("pref-train", "cpl", *POLICY)
    for episode in data.episodes()[::40]:
        rewards = trainer.load_reward("runs/bt").rewards(episode.observations, episode.actions, episode.task)
        actions = trainer.load_policy("runs/cpl")(episode.observations, episode.task)
        assert (rewards.shape, actions.shape) == ((12,), (13, 2))
    assert "or train bt." in command("pref-train", "bt-multi", *REWARD, fails=True)


@pytest.mark.parametrize("words", ["sft", "cpl", "piql --reward-steps 2", "ppl --policy-labels estimated"])
def test_a_method_that_reads_no_log_probs_takes_a_dataset_without(words, robot, command):
    robot.write(without=["log_probs"])
    command("pref-train", *words.split(), *POLICY)
    assert "Training on data/toy." in command.notices


@pytest.mark.slow
@pytest.mark.parametrize(("method", "sizes"), [("ppl", POLICY), ("recouple", REWARD)])
def test_the_command_that_makes_a_missing_dataset(method, sizes, robot, command, follow):
    robot.write("metaworld", without=["log_probs"])
    follow(command("pref-train", method, *sizes, fails=True), more=SMALL_DATA)
    command("pref-train", method, *sizes)
    assert "Training on data/metaworld-2." in command.notices


@pytest.mark.slow
def test_the_ways_to_reasons(metaworld_copy, robot, command, follow):
    words = ["pref-train", "recouple", "--data", metaworld_copy, *REWARD]
    follow(command(*words, "--labels", "regret", fails=True), "--labels", *words)

    def split_reward(arrays, split, number):
        arrays["reward_terms"] = np.c_[arrays["rewards"], arrays["rewards"]] / 2

    words[3] = robot.write("with terms", change=split_reward).root
    follow(message := command(*words, fails=True))
    follow(message.partition(" after")[0], "--labels", *words)
    words[3] = robot.write("without").root
    assert command(*words, fails=True).endswith("Train bt-multi instead, which reads none.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "wrong", "flag"),
    [
        (["bt", "--data", "data/toy", *REWARD], "--inputs pixels", "--inputs"),
        (["bt", *REWARD], "--device cuda:63", "--device"),
        (["bt", "--labels", "some", *REWARD], "--tasks one,two", "--tasks"),
        (["rfp", *REWARD], "--shuffle-reasons", "--random-reasons"),
        (["recouple", "--printed-ic", *REWARD], "--variant ec", "--variant"),
        (["cpl", *POLICY], "--comparisons dense", "--comparisons"),
        (["ppl", "--data", "data/toy", *POLICY], "--policy-labels true", "--policy-labels"),
    ],
)
def test_the_flag_that_a_refusal_suggests(words, wrong, flag, robot, command, follow, tmp_path):
    data = robot.write(tasks={"one": ("one", 3), "two": ("two", 3)}, reasons=["it is nearer"], without=["log_probs"])
    annotate(data, "some", AnnotateSettings(teacher="oracle", tasks="one"))
    follow(command("pref-train", *words, *wrong.split(), fails=True), flag, "pref-train", *words)
    assert (tmp_path / "runs" / words[0] / "metrics.json").exists()


@pytest.mark.slow
def test_the_flags_suggested_for_a_finished_run(robot, command, follow):
    robot.write()
    for words, wrong, flag in [
        (["bt", *REWARD, "--out", "run"], [], "--resume"),
        (["relabel", "run"], [], "--overwrite"),
        (["rank", "run"], ["--by", "disagreement"], "--by"),
    ]:
        command("pref-train", *words)
        follow(command("pref-train", *words, *wrong, fails=True), flag, "pref-train", *words)
    assert Path("order.csv").exists()


@pytest.mark.slow
def test_the_flags_suggested_without_a_simulator_or_a_task(maniskill_data, command, follow, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    words = ["pref-train", "sft", "--data", maniskill_data.root, *REWARD, "--cloning-steps", 2]
    assert "not evaluated" in follow(command(*words, fails=True), "--eval-episodes", *words)
    online = "--rounds 1 --round-episodes 2 --round-steps 1 --queries 1 --episode-length 32 --eval-episodes 0"
    follow(
        command("pref-train", "ppl", "--online", fails=True), "--tasks", "pref-train", "ppl", "--online", more=online
    )
    assert trainer.open_run("runs/ppl").metrics["queries"] == 1


def test_frames_too_small_for_a_pixel_model(robot, command, follow, tmp_path):
    plain = robot.write()
    episodes, video = plain.episodes(), encode_video(np.zeros((13, 16, 16, 3), np.uint8))
    write_dataset("data/tiny", {"train": episodes}, plain.pairs(), videos={e.episode_id: video for e in episodes})
    follow(command("pref-train", "bt", *REWARD, fails=True), "--inputs", "pref-train", "bt", *REWARD)
    assert trainer.open_run("runs/bt").config["settings"]["data"].endswith("tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "named"),
    [
        (f"bt --batch-size {10**12}", "--batch-size has a limit of 1,048,576"),
        (f"ppl --hidden-size {10**7}", "--hidden-size has a limit of 16,384"),
        (f"piql --seed {2**63}", "--seed has a limit of 4,294,967,295"),
        (f"sft --steps {10**30}", "--steps has a limit"),
        (f"cpl --eval-episodes {10**12}", "--eval-episodes has a limit"),
        ("pebble --tasks reach --rounds 1000000 --queries 1000000", "--rounds times --round-episodes has a limit"),
        ("cpl --batch-size 1000000", "past the limit of .* Lower --batch-size"),
        ("bt --batch-size 1000000 --hidden-size 16000 --segment-samples 0", "past the limit .* Lower --batch-size"),
        (f"reproduce ppl --seeds {10**9}", "--seeds has a limit"),
    ],
)
def test_past_a_limit(words, named, metaworld_copy, capped, tmp_path):
    assert re.search(named, capped("pref-train", *words.split()))
    assert not (tmp_path / "runs").exists()


def test_a_damaged_or_unfetched_run(robot, command):
    robot.write()
    command("pref-train", "sft", *POLICY)
    assert "--episodes has a limit" in command("pref-train", "eval", "runs/sft", "--episodes", 10**12, fails=True)
    Path("runs/sft/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "lfs pull" in command("pref-train", "eval", "runs/sft", fails=True)
    Path("runs/sft/config.json").write_text('{"a":' * 9000 + "1" + "}" * 9000)
    assert "nested past the limit" in command("pref-train", "eval", "runs/sft", fails=True)


def test_a_full_disk_and_a_full_memory(robot, tmp_path, monkeypatch, command, follow):
    settings = trainer.SFTSettings(data=robot.write().root, steps=2, cloning_steps=2)
    opening = Path.open

    def full(path, *arguments, **options):
        if "tfevents" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return opening(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(PrefkitError, match="No space left") as full_disk:
        patch.setattr(Path, "open", full)
        trainer.train(settings, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(PrefkitError, match=r"Memory ran out.*--batch-size"):
        patch.setattr(loop, "train_step", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
        trainer.train(settings, tmp_path / "run", resume=True)
    follow(str(full_disk.value))
    assert trainer.open_run(tmp_path / "run").config["method"] == "sft"
    assert "--memory-gb" in command("pref-train", "eval", tmp_path / "run", "--memory-gb", 1, fails=True)

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import trainer
from data_cards import Episode, Pair, PrefkitError, open_dataset
from data_cards.card.dataset import create_dataset
from data_cards.format.facts import GeneratorInfo
from data_cards.format.manifest import LabelSetInfo, Manifest, TaskInfo
from data_cards.format.schema import encode_episodes
from data_cards.store.video import decode_video
from datagen import MetaWorldEnv
from trainer.policies.evaluation import start_seeds, wilson_interval
from trainer.policies.experience import Experience


def toy_episodes(labelled=True):
    """Two policies that act around −0.5 and +0.5, with observations that tell nothing. Acting higher is better."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(40):
        means, stds = np.full((16, 1), number % 2 - 0.5), np.full((16, 1), 0.2 + 0.1 * (number % 2))
        actions = rng.normal(means, stds)
        log_probs = stats.norm.logpdf(actions, means, stds)[:, 0]
        gaussian = {"raw_actions": actions, "policy_means": means, "policy_stds": stds, "log_probs": log_probs}
        steps = {"observations": rng.normal(size=(17, 1)), "actions": actions, "rewards": actions[:, 0]}
        episodes.append(Episode(task="toy", policy=f"p{number % 2}", **steps, **(gaussian if labelled else {})))
    return episodes


def toy_dataset(root, labelled=True):
    episodes, pairs = toy_episodes(labelled), []
    for a, b in itertools.pairwise(episodes):
        ids = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 16}
        label = float(a.rewards.sum() > b.rewards.sum())
        pairs.append(Pair(task="toy", instruction="act high", **ids, label=label, annotator="rule"))
    task = TaskInfo(instruction="act high", observation_fields=["x"], action_fields=["u"])
    with create_dataset(root, Manifest(generator=GeneratorInfo(name="toy"), tasks={"toy": task})) as writer:
        writer.add_file(encode_episodes("train", 0, episodes))
        writer.add_labels("pairs", LabelSetInfo(origin="teacher", annotator="rule"), [("train", pairs)])
        return writer.commit().root


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return toy_dataset(tmp_path_factory.mktemp("toy"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (trainer.PPLSettings, {}),
        (trainer.PPLSettings, {"policy_labels": "estimated", "likelihood": "squared"}),
        (trainer.CPLSettings, {}),
        (trainer.SFTSettings, {}),
        (trainer.ImproveSettings, {"rounds": 2, "critic_steps": 60, "reward_steps": 100, "fall_back": False}),
        (trainer.PIQLSettings, {"reward_steps": 100, "discount": 0.5, "temperature": 0.05}),
    ],
)
def test_every_method_moves_toward_the_preferred_behaviour(kind, extra, toy, tmp_path):
    sizes = {"steps": 300, "cloning_steps": 100, "hidden_size": 16, "learning_rate": 0.01}
    run = trainer.train(kind(data=toy, **sizes, **extra), tmp_path / "run")
    assert trainer.load_policy(run.path)(np.linspace(-1, 1, 9)[:, None]).mean() > 0.3  # Cloning gives 0.
    assert run.metrics["success"] == {}


def test_estimated_log_probs_are_near_the_true_ones(toy, learner_of):
    dataset = open_dataset(toy)
    learner, seen = learner_of(dataset.episodes(), dataset.pairs()), {}
    for kind in ("estimated", "true"):
        phases = trainer.PPLSettings(policy_labels=kind, lambda_loser=0.5).phases(learner, dataset)
        for clone, mean in zip(learner.policy_labels.clones, (-0.5, 0.5), strict=True):
            torch.nn.init.zeros_(clone.output.weight)
            torch.nn.init.constant_(clone.output.bias, mean)
        *_, last = phases
        torch.manual_seed(0)
        _, _, seen[kind], *_ = last.draw()
    assert 0 < (seen["estimated"] - seen["true"]).abs().mean() < 0.1


def test_data_without_log_probs_gets_pseudo_labels_and_says_so(tmp_path, capsys):
    sizes = {"data": toy_dataset(tmp_path / "data", labelled=False), "steps": 1, "cloning_steps": 1}
    with pytest.raises(PrefkitError, match="estimated or deterministic"):
        trainer.train(trainer.PPLSettings(policy_labels="true", **sizes), tmp_path / "run")
    run = trainer.train(trainer.PPLSettings(**sizes), tmp_path / "run")
    assert run.config["settings"]["policy_labels"] == "deterministic"
    assert "has no log-probs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("log_probs", "message"), [(np.full(16, np.inf), "NaN or infinity"), (np.zeros(15), "15 log_probs")]
)
def test_damaged_log_probs_are_refused(log_probs, message):
    experience = Experience([replace(toy_episodes()[0], log_probs=log_probs)], torch.device("cpu"))
    with pytest.raises(PrefkitError, match=f"{message}.*--policy-labels estimated"):
        trainer.PPLSettings(policy_labels="true").stored_log_probs(experience)


@pytest.mark.parametrize(("wins", "trials"), [(0, 10), (7, 10), (200, 200), (31, 97)])
def test_the_intervals_ends_are_196_standard_errors_from_the_share(wins, trials):
    low, high = wilson_interval(wins, trials)
    assert low < high
    for end in (low, high):
        assert abs(end - wins / trials) == pytest.approx(1.959964 * np.sqrt(end * (1 - end) / trials), abs=1e-6)


@pytest.mark.slow
def test_success_is_counted_on_new_starts_and_can_be_filmed(cli, tmp_path):
    sizes = "--episodes 6 --eval-episodes 2 --pairs 4 --eval-pairs 1 --episode-length 64 --workers 1"
    (tmp_path / "good.py").write_text(
        "from datagen.metaworld.behavior import expert\ndef act(o):\n    return expert('reach')(o), 0.2"
    )
    cli("pref-gen", "metaworld", "--tasks", "reach", "--policy", "good:act", *sizes.split())
    flags = "--steps 1 --cloning-steps 300 --eval-episodes 12 --select-episodes 2"
    printed = cli("pref-train", "sft", *flags.split()).stdout
    assert "plain cloning" in printed
    run, env = trainer.open_run(tmp_path / "runs/sft"), MetaWorldEnv("reach")
    policy, wins = trainer.load_policy(run.path), []
    for seed in start_seeds(policy, "run", 0, 12)["reach"]:
        observation, reached = env.reset(seed=seed)[0], False
        for _ in range(250):
            observation, _, _, _, info = env.step(policy(observation))
            reached |= bool(info["success"])
        wins.append(reached)
    assert run.metrics["success"] == {"reach": np.mean(wins)}
    assert any(wins)

    result = json.loads(cli("pref-train", "eval", "runs/sft", "--episodes", 1, "--video", "--json").stdout)
    red, green, _ = decode_video((run.path / "video.mp4").read_bytes())[-1, 0, 0].tolist()
    assert (green > red) == (result["success"]["reach"] == 1)


def test_shuffled_log_probs_are_those_of_other_whole_episodes():
    experience = Experience(toy_episodes(), torch.device("cpu"))
    true, shuffled = (
        trainer.PPLSettings(policy_labels=kind).stored_log_probs(experience).view(-1, 16).tolist()
        for kind in ("true", "shuffled")
    )
    assert sorted(true) == sorted(shuffled)
    sources = [experience.steps.episodes[true.index(row)] for row in shuffled]
    crossed = [own.policy != source.policy for own, source in zip(experience.steps.episodes, sources, strict=True)]
    assert 0.25 < np.mean(crossed) < 0.75

import json

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from gymnasium.utils.env_checker import check_env

import trainer
from data_cards import PrefkitError, open_dataset
from datagen import MetaWorldEnv
from trainer.core.pretrained import _language_model, embed_sentences
from trainer.rewards.plan import shuffle_reasons

pytestmark = pytest.mark.slow

T5 = "google-t5/t5-small"


@pytest.fixture(scope="module")
def run(metaworld_data, tmp_path_factory):
    settings = trainer.ReCouPLeSettings(data=metaworld_data.root, steps=200, batch_size=32, hidden_size=64)
    return trainer.train(settings, tmp_path_factory.mktemp("run"))


def test_the_reward_is_learned_and_accuracy_is_that_of_the_saved_model(run, metaworld_data):
    model = trainer.load_reward(run.path)
    assert min(run.metrics["accuracy"]["train"].values()) > 0.9
    assert list(run.metrics["accuracy"]["test_heldout"]) == ["push"]
    for split, accuracies in run.metrics["accuracy"].items():
        rewards = {
            e.episode_id: model.rewards(e.observations, e.actions, e.task) for e in metaworld_data.episodes(split)
        }
        for task, reported in accuracies.items():
            pairs = metaworld_data.pairs(split, tasks=[task])
            right = [
                (rewards[p.episode_a][p.start_a :][:32].sum() > rewards[p.episode_b][p.start_b :][:32].sum()) == p.label
                for p in pairs
                if p.label != 0.5
            ]
            assert reported == pytest.approx(np.mean(right))
            assert run.metrics["ties"][split][task] == len(pairs) - len(right)
    assert trainer.evaluate_reward(run) == run.metrics


def test_a_reason_never_reaches_a_prediction(run, metaworld_data):
    model, pairs = trainer.load_reward(run.path), metaworld_data.pairs()
    shuffled = shuffle_reasons(pairs, seed=0)
    assert shuffled != pairs
    assert sorted((p.task, str(p.reason)) for p in shuffled) == sorted((p.task, str(p.reason)) for p in pairs)
    np.testing.assert_array_equal(model.logits(metaworld_data, shuffled), model.logits(metaworld_data, pairs))


def test_single_task_bt_scores_only_its_own_tasks(cli, metaworld_copy, tmp_path):
    result = json.loads(cli("pref-train", "bt", "--steps", 5, "--labels", "regret", "--json").stdout)
    assert {split: list(tasks) for split, tasks in result["accuracy"].items()} == {
        split: ["pick-place", "push-wall"] for split in ("train", "validation")
    }
    assert trainer.evaluate_reward(tmp_path / result["run"], eval_labels="pairs")["accuracy"] == result["accuracy"]
    with pytest.raises(PrefkitError, match="train bt-multi"):
        trainer.load_reward(tmp_path / result["run"]).step_rewards(
            open_dataset(metaworld_copy), "push", split="test_heldout"
        )


def test_a_users_loss_takes_one_file(metaworld_data, tmp_path, monkeypatch):
    (tmp_path / "contrary.py").write_text("def loss(b):\n    return b.bradley_terry(-b.along(b.task)).mean()")
    monkeypatch.syspath_prepend(tmp_path)
    settings = trainer.CustomRewardSettings(loss="contrary:loss", data=metaworld_data.root, steps=100, hidden_size=32)
    assert max(trainer.train(settings, tmp_path / "run").metrics["accuracy"]["train"].values()) < 0.2


def test_embeddings_are_t5s_mean_states_and_each_sentence_is_embedded_once():
    sentences = ["it lifts the object off the table", "go", "go", "it lifts the object off the table"]
    seen = []
    hook = _language_model(T5)[1].register_forward_hook(lambda module, inputs, output: seen.append(len(output[0])))
    embedded = embed_sentences(sentences, T5)
    hook.remove()
    assert seen == [2]
    tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(T5), transformers.T5EncoderModel.from_pretrained(T5)
    for sentence, ours in zip(sentences, embedded, strict=True):
        alone = encoder(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(0)
        torch.testing.assert_close(ours, alone.detach(), atol=1e-5, rtol=0)


def test_a_large_batch_in_blocks_gives_the_sums_of_each_steps_embedding(run):
    encoder = trainer.load_reward(run.path).encoders[0]
    torch.manual_seed(0)
    inputs, weights = (
        {"state": torch.randn(50, 2, 64, 39) / 10, "actions": torch.rand(50, 2, 64, 4)},
        torch.rand(50, 2, 64),
    )
    plain = (encoder.head(encoder(inputs)) * weights[..., None]).sum(2) / 16
    torch.testing.assert_close(encoder.segments(inputs, weights), plain, atol=1e-3, rtol=1e-3)


def test_the_wrapper_and_relabel_give_the_same_rewards(run, metaworld_data, tmp_path):
    rows = pq.read_table(trainer.relabel(run.path, tmp_path / "rewards.parquet")).to_pylist()
    assert len(rows) == 24
    with pytest.raises(PrefkitError, match="--overwrite"):
        trainer.relabel(run.path, tmp_path / "rewards.parquet")
    episode = metaworld_data.episodes("test_heldout")[0]
    env = trainer.LearnedReward(MetaWorldEnv("push"), run.path, "push")
    env.reset(seed=episode.seed)
    steps = [env.step(action) for action in episode.raw_actions]
    written = next(row["rewards"] for row in rows if row["episode_id"] == episode.episode_id)
    np.testing.assert_allclose([step[1] for step in steps], written, atol=1e-4)
    np.testing.assert_allclose([step[4]["true_reward"] for step in steps], episode.rewards, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_the_wrapped_environment_keeps_gymnasiums_contract(run):
    check_env(
        trainer.LearnedReward(MetaWorldEnv("reach"), run.path, "reach", instruction="reach"), skip_render_check=True
    )


@pytest.mark.parametrize("loaded", [False, True])
def test_the_wrapped_environment_is_made_again_from_its_spec(run, loaded):
    env = trainer.LearnedReward(MetaWorldEnv("push", horizon=2), trainer.load_reward(run) if loaded else run, "push")
    again = gymnasium.make(env.spec if loaded else type(env.spec).from_json(env.spec.to_json()))
    ours, theirs = (
        [each.reset(seed=3), *(each.step(np.ones(4, "f"))[1:4] for _ in range(2))][1:] for each in (env, again)
    )
    assert ours == theirs
    assert ours[-1][2], "the horizon was lost"


def test_other_observations_are_refused(run, metaworld_data):
    with pytest.raises(PrefkitError, match="observations of 39 fields"):
        trainer.LearnedReward(gymnasium.make("Pendulum-v1"), run.path, "push")
    other = open_dataset(metaworld_data.root)
    other.manifest.tasks["push"].observation_fields[0] = "elbow"
    with pytest.raises(PrefkitError, match="same simulator"):
        trainer.load_reward(run.path).step_rewards(other, "push", split="test_heldout")


def test_a_policy_for_a_task_without_preferences(run, metaworld_data, tmp_path):
    sizes = {"steps": 10, "cloning_steps": 10, "eval_episodes": 0, "data": metaworld_data.root, "tasks": "push"}
    learned, true = (
        trainer.load_policy(trainer.train(trainer.PIQLSettings(reward=str(reward), **sizes), tmp_path / name).path)
        for name, reward in (("learned", run.path), ("true", "true"))
    )
    observations = metaworld_data.episodes("test_heldout")[0].observations
    assert learned(observations).shape == (97, 4)
    assert not np.allclose(learned(observations), true(observations))

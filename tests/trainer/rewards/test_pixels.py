"""Pixel reward models, on a small dataset from the real planner and renderer."""

import itertools
import json
import shutil
import tracemalloc
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import trainer
from data_cards import memory_budget
from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import random_stream
from data_cards.store.video import decode_video
from datagen.maniskill.planner import plan_actions
from datagen.maniskill.scenes import draw_layout
from datagen.maniskill.tasks import TASKS
from trainer.core.inputs import FrameLayout, Frames
from trainer.core.networks import random_shifts
from trainer.core.steps import Steps
from trainer.policies.evaluation import simulator_pool, start_seeds, success
from trainer.rewards.reasons import random_directions

QUICK = {"steps": 2, "batch_size": 2, "hidden_size": 32, "tasks": "pick"}


@pytest.fixture(scope="module")
def run(maniskill_data, tmp_path_factory):
    settings = trainer.ReCouPLeSettings(data=maniskill_data.root, inputs="pixels", steps=100, batch_size=4)
    return trainer.train(settings, tmp_path_factory.mktemp("pixels") / "run")


@pytest.mark.slow
def test_pixels_alone_fit_the_training_pairs(run):
    assert run.metrics["accuracy"]["train"] == {"pick": 1, "push": 1}
    assert set(run.metrics["accuracy"]) == {"train", "validation", "test_swapped"}
    assert (run.config["settings"]["variant"], run.config["settings"]["segment_samples"]) == ("ec", 2)
    assert any(path.startswith("videos/") for path in run.config["files"])


@pytest.mark.slow
def test_a_pairs_logit_follows_from_the_rewards_of_its_decoded_frames(run, maniskill_data):
    model, videos = trainer.load_reward(run.path), dict(maniskill_data.iter_videos("validation"))
    episodes = {episode.episode_id: episode for episode in maniskill_data.episodes("validation")}
    pair = maniskill_data.pairs("validation", tasks=["push"])[1]
    totals = []
    for name, start in ((pair.episode_a, pair.start_a), (pair.episode_b, pair.start_b)):
        episode = episodes[name]
        rewards = model.rewards(episode.observations, episode.actions, "push", frames=decode_video(videos[name]))
        np.testing.assert_allclose(
            model.step_rewards(maniskill_data, "push", split="validation")[name], rewards, atol=1e-5
        )
        totals.append(8 * rewards[start + 4 : start + 64 : 8].sum())
    assert model.logits(maniskill_data, [pair], split="validation")[0] == pytest.approx(totals[0] - totals[1], abs=1e-3)
    with pytest.raises(PrefkitError, match="sees pixels"):
        model.rewards(episode.observations, episode.actions, "push")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        trainer.BTSettings,
        trainer.BTMultiSettings,
        trainer.RFPSettings,
        lambda **given: trainer.ReCouPLeSettings(variant="ic", pooling="flatten", **given),
    ],
)
def test_every_method_defaults_to_pixels_and_actions(maniskill_data, tmp_path, settings):
    run = trainer.train(settings(data=maniskill_data.root, **QUICK), tmp_path / "run")
    assert run.config["settings"]["inputs"] == ["pixels", "actions"]
    assert trainer.load_reward(run.path).spec.frame_size == (64, 64)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "sees_fingers"), [("state,actions", False), (" Fingers, state", True)])
def test_fingers_are_seen_only_when_asked_for(maniskill_data, tmp_path, inputs, sees_fingers):
    run = trainer.train(trainer.BTSettings(data=maniskill_data.root, inputs=inputs, **QUICK), tmp_path / "run")
    model, episode = trainer.load_reward(run.path), maniskill_data.episodes()[0]
    changed = episode.observations.copy()
    changed[:, [7, 8]] += 0.01
    before, after = (model.rewards(seen, episode.actions, "pick") for seen in (episode.observations, changed))
    assert (before != after).any() == sees_fingers


@pytest.mark.slow
def test_the_cache_changes_no_weight_and_random_reasons_do(maniskill_data, tmp_path):
    def weights(name, **extra):
        run = trainer.train(trainer.ReCouPLeSettings(data=maniskill_data.root, **QUICK, **extra), tmp_path / name)
        return (run.path / "model.safetensors").read_bytes()

    usual = weights("usual")
    assert weights("random", random_reasons=True) != usual
    assert weights("on disk", memory_gb=0) == usual


@pytest.mark.slow
def test_frames_are_the_videos_and_the_cache_keeps_to_its_size(maniskill_data):
    steps = Steps(maniskill_data.episodes(), torch.device("cpu"))
    videos = dict(maniskill_data.iter_videos())
    expected = np.concatenate([decode_video(videos[episode.episode_id])[:-1] for episode in steps.episodes])
    rows = torch.randint(len(expected), (10, 3), generator=torch.Generator().manual_seed(0))
    with memory_budget(0.0003):
        frames = Frames(maniskill_data, "train", steps, FrameLayout((None,), (64, 64)))
        np.testing.assert_array_equal(frames[rows], expected[rows])
        frames.cache(rows.unique())
        tracemalloc.start()
        np.testing.assert_array_equal(frames[rows], expected[rows])
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held <= 300_000 < len(rows.unique()) * 64 * 64 * 3
    with mock.patch("data_cards.store.video.iter_frames", side_effect=AssertionError("decoded twice")):
        np.testing.assert_array_equal(frames[rows], expected[rows])


def test_a_shift_is_a_crop_of_the_padded_frame():
    torch.manual_seed(0)
    frames = torch.randint(256, (100, 2, 10, 12, 3), dtype=torch.uint8)
    offsets = set()
    for frame, shifted in zip(frames.flatten(0, 1).numpy(), random_shifts(frames).flatten(0, 1).numpy(), strict=True):
        padded = np.pad(frame, [(4, 4), (4, 4), (0, 0)], mode="edge")
        (offset,) = [(y, x) for y, x in np.ndindex(9, 9) if (padded[y : y + 10, x : x + 12] == shifted).all()]
        offsets.add(offset)
    assert {y for y, _ in offsets} == {x for _, x in offsets} == set(range(9))


def test_a_random_reason_keeps_its_length_and_loses_its_direction():
    embeddings = torch.ones(2, 512)
    random = random_directions(embeddings, ["one", "two"], seed=0)
    np.testing.assert_allclose(random.norm(dim=1), embeddings.norm(dim=1), rtol=1e-5)
    assert torch.cosine_similarity(random, embeddings).abs().max() < 0.2
    assert not torch.equal(random[0], random[1])


@pytest.mark.slow
def test_inputs_that_the_data_lacks_are_refused_before_any_work(run, maniskill_data, tmp_path):
    state_only = shutil.copytree(maniskill_data.root, tmp_path / "state")
    manifest = json.loads((state_only / "manifest.json").read_text())
    manifest["files"] = {path: info for path, info in manifest["files"].items() if not path.startswith("videos/")}
    (state_only / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(PrefkitError, match=r"needs videos.*--inputs state,actions"):
        trainer.train(trainer.BTSettings(data=state_only, inputs="pixels"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(PrefkitError, match="Did you mean 'pixels'"):
        trainer.BTSettings(inputs="pixel")


@pytest.mark.slow
def test_shuffling_a_single_reason_is_refused(maniskill_data, tmp_path):
    with pytest.raises(PrefkitError, match="--random-reasons"):
        trainer.train(trainer.ReCouPLeSettings(data=maniskill_data.root, shuffle_reasons=True), tmp_path / "run")


@pytest.mark.slow
def test_ppl_on_planner_data_uses_pseudo_labels(maniskill_data, tmp_path, capsys):
    sizes = {"steps": 2, "cloning_steps": 2, "eval_episodes": 0}
    run = trainer.train(trainer.PPLSettings(data=maniskill_data.root, tasks="pick", **sizes), tmp_path / "run")
    assert "has no log-probs" in capsys.readouterr().err
    assert run.config["settings"]["policy_labels"] == "deterministic"


@pytest.mark.slow
def test_the_simulator_scores_a_plan_for_the_larger_cube_and_not_one_for_the_smaller(maniskill_data, tmp_path):
    sizes = {"steps": 1, "cloning_steps": 1, "eval_episodes": 0}
    run = trainer.train(trainer.SFTSettings(data=maniskill_data.root, tasks="pick", **sizes), tmp_path / "run")
    policy = trainer.load_policy(run)
    (seed,) = start_seeds(policy, "run", 0, 1)["pick"]
    layout = draw_layout(TASKS["pick"], random_stream("evaluation", seed))
    for size, expected in (("large", 1), ("small", 0)):
        plan = plan_actions(TASKS["pick"], layout, layout.places[size]).tolist()
        # Called with an observation, this gives the plan's next action, and then its last for good.
        policy.actors["pick"] = partial(next, itertools.chain(plan, itertools.repeat(plan[-1])))
        with simulator_pool(policy.spec) as pool:
            assert success(policy, 1, 0, pool)["success"] == {"pick": expected}


@pytest.mark.slow
def test_a_pixel_model_cannot_wrap_an_environment(run):
    with pytest.raises(PrefkitError, match="Train one with --inputs state,actions"):
        trainer.LearnedReward(gymnasium.make("Pendulum-v1"), run, "pick")

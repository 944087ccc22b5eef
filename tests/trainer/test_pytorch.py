"""Plain PyTorch: the dataset of pairs, loaded models as modules, and the losses."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch.utils.data import DataLoader

import data_cards
import trainer
from data_cards import Episode, Facts, Pair, PrefkitError, decode_video, encode_video

STORED = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"


class Ragged(data_cards.EpisodeSource):
    """Unequal lengths, two tasks, two cameras of different heights, discrete actions, and a field that leaks."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.episodes = [
            Episode(
                task="ab"[n % 2],
                policy="p",
                observations=rng.normal(size=(5 + n, 3)),
                actions=rng.integers(3, size=(4 + n, 1)),
                log_probs=-rng.random(4 + n),
            )
            for n in range(8)
        ]

    def tasks(self):
        fields = {"observation_fields": ["x", "grip", "y"], "action_fields": ["choice"]}
        return {task: data_cards.TaskInfo(instruction=f"do {task}", **fields) for task in "ab"}

    def facts(self):
        space = data_cards.ActionSpace(kind="discrete", n=3)
        return Facts(cameras=["top", "wrist"], leaking_fields=["grip"], action_space=space, log_prob_kind="categorical")

    def recordings(self):
        for n, episode in enumerate(self.episodes):
            light = (20 * np.arange(len(episode)) + 3 * n).astype(np.uint8)[:, None, None, None]
            videos = {c: encode_video(light + np.zeros((h, 32, 3), np.uint8)) for c, h in (("top", 32), ("wrist", 40))}
            yield data_cards.Recording(episode, "train", videos)

    def pairs(self):
        same = ((a, b) for a, b in itertools.combinations(self.episodes, 2) if a.task == b.task)
        for (a, b), label, reason in zip(same, itertools.cycle([1, 0, 0.5, 0.8]), itertools.cycle(["why", None, "so"])):
            spans = {"episode_a": a.episode_id, "start_a": 1, "length": len(a) - 1}
            spans |= {"episode_b": b.episode_id, "start_b": 2, "length_b": len(b) - 2}
            yield Pair(task=a.task, instruction=f"do {a.task}", **spans, label=label, reason=reason, annotator="x")


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
        return data_cards.import_episodes(Ragged, tmp_path_factory.mktemp("ragged") / "data")


def everything(pairs):
    return trainer.collate_pairs(list(pairs))


@pytest.mark.parametrize("stride", [1, 3])
def test_a_batch_holds_the_stored_steps_and_then_zeros(ragged, stride):
    pairs = trainer.PairDataset(ragged, cameras="top,wrist", stride=stride)
    batch, episodes = everything(pairs), {episode.episode_id: episode for episode in ragged.episodes()}
    assert (pairs.observation_fields, pairs.pairs) == (["x", "y"], ragged.pairs())
    wrist = {name: decode_video(video) for name, video in ragged.iter_videos("train", "wrist")}
    for row, pair in enumerate(ragged.pairs()):
        for side, (name, start, length) in enumerate(pair.spans):
            episode, steps = episodes[name], slice(start, start + length, stride)
            for given, stored in (
                (batch["observations"], episode.observations[:, [0, 2]]),
                (batch["actions"], episode.actions),
                (batch["log_probs"], episode.log_probs),
                (batch["frames"]["wrist"], wrist[name]),
            ):
                inside = batch["mask"][row, side]
                np.testing.assert_array_equal(given[row, side, inside], stored[steps])
                assert not given[row, side, ~inside].any()
        assert batch["weights"][row].sum(1).tolist() == pytest.approx([np.mean(pair.lengths)] * 2)
        assert batch["label"][row] == pytest.approx(pair.label)
        assert batch["reason"][row] == (pair.reason if pair.reason and pair.label != 0.5 else "")
    assert batch["explained"].tolist() == list(map(bool, batch["reason"]))
    assert not batch["weights"][~batch["mask"]].any()
    whole = trainer.PairDataset(ragged, cameras=[], stride=stride, lengths="sum", keep_leaking=True)[0]
    assert ("frames" in whole, whole["observations"].shape[-1]) == (False, 3)
    assert whole["weights"].sum(1).tolist() == pytest.approx(ragged.pairs()[0].lengths)


def test_log_probs_are_those_of_the_samples():
    dataset = data_cards.open_dataset(STORED / "dataset")
    item, pair = trainer.PairDataset(dataset)[0], dataset.pairs()[0]
    episode = next(each for each in dataset.episodes() if each.episode_id == pair.episode_b)
    steps = slice(pair.start_b, pair.start_b + pair.length)
    behaviour = torch.distributions.Normal(
        *map(torch.tensor, (episode.policy_means[steps], episode.policy_stds[steps]))
    )
    torch.testing.assert_close(behaviour.log_prob(item["samples"][1]).sum(-1), item["log_probs"][1], atol=1e-3, rtol=0)
    assert "log_probs" not in trainer.PairDataset(STORED / "imported")[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_batches_of_the_main_process(ragged, start, workers):
    pairs, sizes = trainer.PairDataset(ragged), {"batch_size": 5, "collate_fn": trainer.collate_pairs}
    with data_cards.memory_budget(0):
        mapped = trainer.PairDataset(ragged)
    loaded = list(DataLoader(mapped, num_workers=workers, multiprocessing_context=start, **sizes))
    for theirs, ours in zip(loaded, DataLoader(pairs, **sizes), strict=True):
        assert theirs.keys() == ours.keys() > {"frames", "log_probs", "reason"}
        assert all(np.array_equal(theirs[key], ours[key]) for key in ours)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stride": 0}, "stride"),
        ({"lengths": "total"}, "mean"),
        ({"cameras": "side"}, "wrist"),
        ({"split": "validation"}, "train"),
        ({"labels": "mine"}, "pairs"),
        ({"tasks": "c"}, "task"),
    ],
)
def test_a_wrong_choice_is_refused_by_name(ragged, given, message):
    with pytest.raises(PrefkitError, match=message):
        trainer.PairDataset(ragged, **given)


@pytest.mark.parametrize(
    "settings",
    [
        trainer.BTSettings(inputs="state,actions", lengths="sum"),
        trainer.BTMultiSettings(inputs="pixels,state,actions", cameras="top,wrist"),
    ],
    ids=["a-model-for-each-task", "two-cameras"],
)
def test_a_reward_gives_a_mixed_batch_what_it_gives_each_episode(ragged, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.runs.curves.plot", lambda *arguments: None)
    small = type(settings)(**settings.model_dump(exclude_unset=True), data=ragged.root, steps=2, hidden_size=8)
    model = trainer.load_reward(trainer.train(small, tmp_path / "run"))
    batch = everything(trainer.PairDataset(ragged, cameras=["top", "wrist"], lengths=settings.lengths))
    rewards = model(batch["observations"], batch["actions"], batch["task"], frames=batch["frames"]).detach()
    stored = model.step_rewards(ragged, "a") | model.step_rewards(ragged, "b")
    for row, pair in enumerate(ragged.pairs()):
        for side, (name, start, length) in enumerate(pair.spans):
            np.testing.assert_allclose(rewards[row, side, :length], stored[name][start : start + length], atol=1e-5)
    if not model.spec.sees_frames:
        a, b = (rewards * batch["weights"]).sum(-1).T
        np.testing.assert_allclose(a - b, model.logits(ragged, ragged.pairs()), atol=1e-5)
        one = model(batch["observations"][0, 0, 0], batch["actions"][0, 0, 0, 0].long(), batch["task"][0])
        assert one.item() == pytest.approx(rewards[0, 0, 0].item(), abs=1e-5)
        return
    for frames in (None, batch["frames"]["top"], {camera: view / 255 for camera, view in batch["frames"].items()}):
        with pytest.raises(PrefkitError, match=r"uint8 of shape \(12, 2, 9, H, W, 3\), in a dict .* top, wrist"):
            model(batch["observations"], batch["actions"], "a", frames=frames)
    with pytest.raises(PrefkitError, match=r"32x40, not of 32x32"):
        model(
            batch["observations"], batch["actions"], "a", frames=dict.fromkeys(ragged.cameras, batch["frames"]["top"])
        )


def test_a_rewards_gradient_is_that_of_finite_differences():
    model, batch = trainer.load_reward(STORED / "reward").double(), everything(trainer.PairDataset(STORED / "dataset"))
    given = [batch[key][:2, 0, 1].double().requires_grad_() for key in ("observations", "actions")]
    assert torch.autograd.gradcheck(lambda *steps: model(*steps, batch["task"][:2]), given)
    model(*given, "push").sum().backward()
    assert all(each.grad.any() for each in (*given, *model.parameters()))
    for wrong, message in (
        ((given[0][:, 1:], given[1], "push"), r"observations \(\.\.\., 39\), not \(2, 38\)"),
        ((given[0], given[1][:1], "push"), r"as \(2, 4\), not \(1, 4\)"),
        ((given[0], None, "push"), "not None"),
        ((*given, ["push"] * 3), "3 tasks"),
    ):
        with pytest.raises(PrefkitError, match=message):
            model(*wrong)


def test_models_compute_on_the_device_that_they_were_moved_to():
    """Meta tensors stand in for a GPU's: they refuse to mix with the host's, or to be read."""
    batch = everything(trainer.PairDataset(STORED / "dataset"))
    observations, actions = batch["observations"].to("meta"), batch["actions"].to("meta")
    reward, policy = trainer.load_reward(STORED / "reward"), trainer.load_policy(STORED / "policy")
    steered = reward.along(torch.ones(reward.spec.embedding_size), task_weight=1).to("meta")
    for result in (steered(observations, actions, batch["task"]), policy.network().to("meta")(observations)[..., 0]):
        assert (result.device.type, result.shape, result.requires_grad) == ("meta", batch["mask"].shape, True)
    with pytest.raises(PrefkitError, match=r"policy\.network\(\)"):
        policy(observations)
    seen = everything(trainer.PairDataset(STORED / "videos", stride=32))
    pixels = trainer.load_reward(STORED / "pixels").to("meta")
    assert pixels(seen["observations"], seen["actions"], seen["task"], frames=seen["frames"]).is_meta


@pytest.mark.parametrize("run", ["policy", "online", "pebble"])
def test_a_policys_network_acts_as_the_policy_and_is_a_copy(run):
    policy, observations = trainer.load_policy(STORED / run), np.random.default_rng(0).normal(size=(3, 2, 39))
    state, network, before = torch.get_rng_state(), policy.network(), policy(observations)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(network(torch.tensor(observations)).detach(), before, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(network(observations[0, 0]).detach(), before[0, 0], atol=1e-4, rtol=1e-4)
    torch.nn.init.zeros_(network.output.weight)
    np.testing.assert_array_equal(policy(observations), before)
    with pytest.raises(PrefkitError, match="39 fields"):
        network(torch.zeros(38))


def test_the_losses_are_their_formulas():
    rng = np.random.default_rng(0)
    scores, label = rng.normal(size=(6, 2)), np.array([0, 1, 0.5, 0.3, 1, 0])
    p = expit(scores[:, 0] - scores[:, 1])
    expected = -label * np.log(p) - (1 - label) * np.log(1 - p)
    given = torch.tensor(scores), torch.tensor(label)
    np.testing.assert_allclose(trainer.losses.bradley_terry(*given), expected)
    np.testing.assert_allclose(trainer.losses.preference_loss(*given[0].T, given[1], lambda_loser=1), expected)
    anchor, mean, actions = rng.normal(size=(3, 6, 2, 5, 4))
    totals, cost = trainer.losses.centred_terms(
        *map(torch.tensor, (mean - anchor, actions - anchor, np.ones((6, 2, 5)))),
        alpha=0.1,
        move_penalty=0.3,
        score=trainer.losses.cpl_score,
    )
    change = np.square(actions - anchor) - np.square(actions - mean) + np.square(mean - anchor)
    np.testing.assert_allclose(totals, 0.1 * change.sum((2, 3)))
    assert cost == pytest.approx(0.3 * np.square(mean - anchor).sum(-1).mean())

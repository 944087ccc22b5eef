"""Policies that see cameras and the robot's own state, and plan chunks of actions."""

import itertools

import numpy as np
import pytest
import torch

import data_cards
import trainer
from data_cards import ActionSpace, Episode, Facts, Pair, PrefkitError, TaskInfo, encode_video
from trainer.core import loop

pytestmark = pytest.mark.slow

STEPS, RAMP = 8, np.array([1, 0.5, 0, -0.5] * 2)[:, None]
SEEING = {"inputs": "pixels,robot", "chunk": 4, "hidden_size": 32, "device": "cpu"}
TINY = SEEING | {"encoder_steps": 2, "cloning_steps": 3, "steps": 3}
METHODS = {
    "improve": (trainer.ImproveSettings, {"rounds": 2, "critic_steps": 3, "reward_steps": 3, "fall_back": False}),
    "ppl": (trainer.PPLSettings, {"policy_labels": "estimated", "fall_back": False}),
    "cpl": (trainer.CPLSettings, {"objective": "centred", "fall_back": False}),
    "sft": (trainer.SFTSettings, {}),
    "piql": (trainer.PIQLSettings, {"reward_steps": 3}),
}


def views(place):
    """Each camera shows one coordinate, as the side on which its picture is white."""
    frames = {"top": np.zeros((32, 32, 3), np.uint8), "wrist": np.zeros((32, 48, 3), np.uint8)}
    for frame, side in zip(frames.values(), place, strict=True):
        frame[:, slice(8) if side < 0 else slice(-8, None)] = 255
    return frames


class Reaching(data_cards.EpisodeSource):
    """Actions point at an object, by an amount that repeats every four steps. Higher ones win."""

    def __init__(self, edit=lambda states: states, **facts):
        rng, self.episodes, self.given = np.random.default_rng(0), [], {"robot_fields": ["joint"]} | facts
        self.places = list(itertools.product([-1, 1], repeat=2)) * 4
        for seed, place in enumerate(self.places):
            states = np.array([[step % 4 + seed / 1000, *place] for step in range(STEPS + 1)], float)
            actions = RAMP * place + rng.normal(0, 0.05, (STEPS, 2))
            actions = (actions > 0).astype(float) if "action_space" in facts else actions
            self.episodes.append(Episode(task="t", policy="p", seed=seed, observations=edit(states), actions=actions))

    def tasks(self):
        fields = ["joint", "object_x", "object_y"]
        return {"t": TaskInfo(instruction="t", observation_fields=fields, action_fields=["x", "y"])}

    def facts(self):
        return Facts(cameras=["top", "wrist"], fps=80, **self.given)

    def recordings(self):
        for episode, place in zip(self.episodes, self.places, strict=True):
            videos = {name: encode_video(np.stack([frame] * STEPS)) for name, frame in views(place).items()}
            yield data_cards.Recording(episode, "train" if episode.seed < 12 else "validation", videos)

    def pairs(self):
        for a, b in [*itertools.pairwise(self.episodes[:12]), *itertools.pairwise(self.episodes[12:])]:
            sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
            label = float(a.actions.sum() > b.actions.sum())
            yield Pair(task="t", instruction="t", **sides, length=STEPS, label=label, annotator="rule")


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    def make(**given):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
            return data_cards.import_episodes(Reaching(**given), tmp_path_factory.mktemp("filmed") / "data").root

    return make


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("trainer.runs.curves.plot", lambda *given: None)


@pytest.fixture(scope="module")
def data(filmed):
    return filmed()


@pytest.fixture(scope="module")
def scrambled(filmed):
    rng = np.random.default_rng(1)
    return filmed(edit=lambda states: np.hstack([states[:, :1], rng.normal(0, 100, (len(states), 2))]))


@pytest.fixture(scope="module")
def cloned(data, tmp_path_factory):
    settings = trainer.SFTSettings(data=data, **SEEING, encoder_steps=15, cloning_steps=200, steps=1)
    return trainer.load_policy(trainer.train(settings, tmp_path_factory.mktemp("cloned") / "run"), clone=True)


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", METHODS)
def test_nothing_in_a_run_reads_the_objects_state(method, data, scrambled, tmp_path):
    kind, more = METHODS[method]
    plain, other = (trainer.train(kind(data=d, **TINY, **more), tmp_path / d.parent.name) for d in (data, scrambled))
    assert (weights(plain), plain.metrics) == (weights(other), other.metrics)
    assert weights(plain) != (plain.path / "clone.safetensors").read_bytes()


def test_a_run_of_the_whole_state_does_read_it(data, scrambled, tmp_path):
    settings = [trainer.SFTSettings(data=each, **TINY | {"inputs": "pixels,state"}) for each in (data, scrambled)]
    assert len({weights(trainer.train(each, tmp_path / str(n))) for n, each in enumerate(settings)}) == 2


def test_a_run_says_so_if_its_given_reward_reads_the_objects_state(data, tmp_path):
    for inputs, warned in (("state", True), ("robot", False)):
        reward = trainer.train(trainer.BTSettings(data=data, inputs=inputs, steps=1, folds=0), tmp_path / inputs)
        run = trainer.train(trainer.PIQLSettings(data=data, **TINY, reward=reward), tmp_path / f"{inputs}-policy")
        assert ("object_x" in str(run.metrics.get("warnings"))) == warned
        assert str(tmp_path) not in str(run.metrics)


@pytest.mark.parametrize("place", [(-1, -1), (-1, 1), (1, -1), (1, 1)])
def test_a_policy_reads_both_cameras_once_for_each_chunk(place, cloned):
    looks = []
    cloned.reset()
    actions = [cloned([step % 4], frames=lambda: looks.append(1) or views(place)) for step in range(STEPS)]
    np.testing.assert_allclose(actions, RAMP * place, atol=0.35)
    assert len(looks) == 2


def test_a_chunk_is_handed_out_only_to_the_batch_that_it_was_planned_for(cloned):
    cloned.reset()
    cloned([[0]], frames={name: frame[None] for name, frame in views((1, 1)).items()})
    with pytest.raises(PrefkitError, match="reset"):
        cloned([0], frames=views((1, 1)))
    with pytest.raises(PrefkitError, match="--chunk 1"):
        cloned.gaussian([0], frames=views((1, 1)))


class Normed(torch.nn.Module):
    def __init__(self, history=1):
        super().__init__()
        self.history, self.norm, self.head = history, torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 8)
        self.norm.requires_grad_(False)

    def act(self, inputs):
        return self.head(self.norm(inputs["state"][:, -1])).view(-1, 4, 2)

    def loss(self, inputs, actions):
        return (self.act(inputs) - actions).square().mean((1, 2))


def test_a_module_that_came_trained_keeps_its_statistics_and_its_frozen_weights(data, tmp_path):
    given = {"data": data, "inputs": "robot", "chunk": 4, "steps": 3, "network": Normed()}
    with pytest.raises(PrefkitError, match=r"untrained.*cloning_steps"):
        trainer.train(trainer.SFTSettings(**given), tmp_path / "run")
    run = trainer.train(trainer.SFTSettings(**given, cloning_steps=0), tmp_path / "run")
    tuned = trainer.load_policy(run, network=Normed()).network()
    assert (tuned.norm.running_mean.item(), tuned.norm.weight.requires_grad) == (0, False)
    assert tuned.head.weight.requires_grad and not tuned.head.weight.equal(given["network"].head.weight)


def test_a_history_of_held_frames_is_refused(filmed, tmp_path):
    with pytest.raises(PrefkitError, match="--frame-stride"):
        trainer.train(trainer.SFTSettings(data=filmed(frame_stride=4), **TINY, network=Normed(2)), tmp_path / "run")


def test_frames_are_scaled_and_other_columns_are_ignored(cloned):
    frames = views((1, -1))
    cloned.reset()
    first = cloned([0], frames=frames)
    cloned.reset()
    larger = {name: frame.repeat(2, 0).repeat(2, 1) for name, frame in frames.items()}
    np.testing.assert_allclose(cloned([0, np.nan, 7], frames=larger), first, atol=0.1)
    batch = {name: torch.from_numpy(frame)[None] for name, frame in frames.items()}
    np.testing.assert_allclose(cloned.network()(torch.zeros(1, 1), batch).detach()[0], first, atol=1e-5)


@pytest.mark.parametrize(
    ("state", "edit", "named"),
    [
        ([0], lambda frames: None, "top, wrist"),
        ([0], lambda frames: {"top": frames["top"], "front": frames["wrist"]}, "top, wrist"),
        ([0], lambda frames: frames | {"wrist": frames["top"]}, "48x32"),
        ([0], lambda frames: frames | {"top": frames["top"] / 255}, "uint8"),
        ([0, 0], lambda frames: frames, r"3\), or the 1"),
    ],
)
def test_a_policy_says_what_it_expects(state, edit, named, cloned):
    cloned.reset()
    with pytest.raises(PrefkitError, match=named):
        cloned(state, frames=edit(views((1, 1))))


def test_a_dataset_that_does_not_name_the_robots_fields_asks_for_them(filmed, data, command, follow, tmp_path):
    flags = [word for name, value in TINY.items() for word in ("--" + name.replace("_", "-"), value)]
    refused = "pref-train", "sft", "--data", filmed(robot_fields=None), *flags
    message = command(*refused, fails=True)
    assert "joint, object_x" in message
    assert "joint" in command(*refused, "--robot-fields", "jiont", fails=True)
    assert not (tmp_path / "runs").exists()
    command(*refused, "--robot-fields", "J*", "--out", "named")
    assert weights(trainer.open_run("named")) == weights(trainer.train(trainer.SFTSettings(data=data, **TINY), "said"))
    follow(message, "--robot-fields", *refused)
    assert trainer.load_policy("runs/sft").spec.columns == [0, 1, 2]


@pytest.mark.parametrize(
    "given",
    [{"cameras": "top"}, {"image_size": 48}, {"encoder_steps": 5}, {"freeze": False}, {"robot_fields": "joint"}],
)
def test_a_flag_that_would_do_nothing_is_refused(given, data, tmp_path):
    with pytest.raises(PrefkitError, match=f"{next(iter(given)).replace('_', '-')} has no effect"):
        trainer.train(trainer.SFTSettings(data=data, **given), tmp_path / "run")


def test_discrete_actions_from_one_camera_alone(filmed, tmp_path):
    root = filmed(action_space=ActionSpace(kind="multi_discrete", sizes=[2, 2]))
    sizes = {"inputs": "pixels", "cameras": "wrist", "encoder_steps": 15, "cloning_steps": 60, "chunk": 2}
    kind, more = METHODS["improve"]
    policy = trainer.load_policy(trainer.train(kind(data=root, **TINY | sizes, **more), tmp_path / "run"))
    for side in (-1, 1):
        policy.reset()
        assert policy([], frames=views((0, side))["wrist"])[1] == (side > 0)


@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize("phase", ["t encoder", "t critic 2"])
def test_an_interrupted_run_resumes_to_the_same_weights(phase, freeze, data, tmp_path, monkeypatch):
    kind, more = METHODS["improve"]
    settings, schedule = kind(data=data, **TINY, **more, freeze=freeze, cameras="top"), loop._schedule
    whole = trainer.train(settings, tmp_path / "whole")

    def interrupted(current, optimizer, step):
        if current.name == phase:
            raise KeyboardInterrupt
        schedule(current, optimizer, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr(loop, "_schedule", interrupted)
        trainer.train(settings, tmp_path / "cut")
    assert weights(trainer.train(settings, tmp_path / "cut", resume=True)) == weights(whole)
    ours, clone = (trainer.load_policy(whole, clone=each).network().encoder for each in (False, True))
    assert all(map(torch.equal, ours.parameters(), clone.parameters())) == freeze


def test_runs_share_an_encoder_only_where_they_see_the_same(data, tmp_path):
    settings = [trainer.SFTSettings(data=data, **TINY | own) for own in ({}, {"cameras": "wrist,top"}, {"steps": 4})]
    with loop.sharing("the data"):
        shared = [weights(trainer.train(each, tmp_path / f"shared-{n}")) for n, each in enumerate(settings)]
    assert shared[1:] == [weights(trainer.train(each, tmp_path / str(n))) for n, each in enumerate(settings[1:])]


def test_a_pretrained_encoder_serves_a_policy_and_a_reward_from_one_cache(data, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.ResNetModel(config).save_pretrained(encoder := tmp_path / "encoder")
    (encoder / "preprocessor_config.json").write_text('{"size": 32, "image_mean": [0,0,0], "image_std": [1,1,1]}')
    shared = {"data": data, "inputs": "pixels,robot", "cameras": "top,wrist", "image_encoder": encoder}
    reward = trainer.train(trainer.BTSettings(**shared, steps=2, folds=0), tmp_path / "reward")
    assert trainer.load_reward(reward).spec.columns == [0]
    cached = sorted((tmp_path / "cache").rglob("*.npy"))
    sizes = TINY | shared | {"encoder_steps": 30, "cloning_steps": 200, "steps": 1}
    policy = trainer.load_policy(trainer.train(trainer.PIQLSettings(**sizes, reward=reward), tmp_path / "run"))
    assert sorted((tmp_path / "cache").rglob("*.npy")) == cached != []
    np.testing.assert_allclose(policy([0], frames=views((-1, 1))), [-1, 1], atol=0.3)

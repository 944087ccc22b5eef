"""Image observations become cameras, and CNN checkpoints act on them as Stable-Baselines3 has them act."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import datagen
from data_cards import PrefkitError, decode_video, validate
from datagen.evaluation import Trial, film
from datagen.workers import ThisWorker

COLOUR = np.array([220, 120, 20], np.uint8)
FORMS = {
    "colour": lambda picture: picture,
    "first": lambda picture: picture.transpose(2, 0, 1),
    "grey": lambda picture: picture[..., 0],
    "channel": lambda picture: picture[..., :1],
    "floats": lambda picture: picture.transpose(2, 0, 1).astype(np.float32) / 255,
    "four": lambda picture: picture[..., [0, 1, 2, 0]],
    "grid": lambda picture: picture[::6, ::6],
    "both": lambda picture: {
        "Wrist Cam": picture,
        "joints": np.float32([picture[0, :, 0].argmax() / 9, 1]),
        "top": picture[::-1],
    },
}


def picture(place):
    """An orange bar at the top, 36 by 40."""
    drawn = np.zeros((36, 40, 3), np.uint8)
    drawn[:20, place : place + 8] = COLOUR
    return drawn


def space_of(value):
    if isinstance(value, dict):
        return spaces.Dict({key: space_of(part) for key, part in value.items()})
    return spaces.Box(0, 255 if value.dtype == np.uint8 else 1 if value.ndim > 1 else 9, value.shape, value.dtype)


class Bar(gymnasium.Env):
    """The reward is the bar's place."""

    action_space = spaces.Discrete(2)

    def __init__(self, form):
        self.form, self.observation_space = FORMS[form], space_of(FORMS[form](picture(0)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(32))
        return self.form(picture(self.place)), {}

    def step(self, action):
        self.place = (self.place + 11 + 6 * int(action)) % 32
        return self.form(picture(self.place)), self.place, False, False, {}


def bar(form, stack=0):
    return FrameStackObservation(Bar(form), stack, padding_type="zero") if stack else Bar(form)


@pytest.fixture
def generated(made):
    gymnasium.register("Bar-v0", bar, max_episode_steps=6)
    yield lambda form, stack, *policies: made("Bar-v0", *policies, env_kwargs=f'{{"form": "{form}", "stack": {stack}}}')
    del gymnasium.registry["Bar-v0"]


@pytest.mark.parametrize("stack", [0, 3])
@pytest.mark.parametrize("form", ["colour", "first", "grey", "channel", "floats"])
def test_a_video_shows_the_newest_frame_in_its_own_colours(generated, form, stack):
    dataset = generated(form, stack)
    assert (dataset.cameras, dataset.manifest.facts.robot_fields) == (["observation"], ["no_state"])
    episode = dataset.episodes()[0]
    shown = decode_video(dict(dataset.iter_videos())[episode.episode_id])[1:]
    true = np.array([picture(int(place)) for place in episode.rewards])
    assert np.abs(shown - (true[..., :1] if form in ("grey", "channel") else true).astype(float)).mean() < 4


def test_a_dictionary_gives_a_camera_for_each_image_and_a_state_of_the_rest(generated):
    dataset = generated("both", 0)
    assert (dataset.cameras, validate(dataset)) == (["wrist-cam", "top"], [])
    assert dataset.manifest.tasks["bar"].observation_fields == ["joints_0", "joints_1"]
    episode = dataset.episodes()[0]
    np.testing.assert_allclose(9 * episode.observations[1:, 0], episode.rewards, atol=1e-4)
    top = decode_video(dict(dataset.iter_videos("train", "top"))[episode.episode_id])[1]
    assert np.abs(top - picture(int(episode.rewards[0]))[::-1].astype(float)).mean() < 4


def test_unknown_channels_are_all_kept(generated):
    dataset = generated("four", 0)
    assert decode_video(next(dataset.iter_videos())[1]).shape == (7, 36, 4 * 40, 3)


def test_a_small_grid_is_kept_as_numbers(generated):
    dataset = generated("grid", 0)
    assert (dataset.cameras, set(dataset.episodes()[0].observations[0])) == ([], {0, *COLOUR})


def test_a_policy_is_shown_the_observed_image_and_filmed_by_it(generated):
    seen = []

    def act(observation, frames):
        seen.append(frames()["observation"])
        return np.zeros(1)

    act.cameras = {"observation": (36, 40)}
    arguments = generated("first", 2).manifest.facts.simulator.arguments
    movie = decode_video(film([Trial("gym", "bar", act, [0], arguments)], ThisWorker()))
    start = int(np.random.default_rng(0).integers(32))
    np.testing.assert_array_equal(seen, [picture((start + 11 * step) % 32) for step in range(6)])
    assert movie.shape == (7 + 10, 216, 240, 3)
    assert datagen.load_simulator("gym", arguments).views == ["observation", "main"]


def stacked(count, order=None):
    return lambda env: VecFrameStack(env, count, order)


def joints_normalised(env):
    return VecNormalize(env, norm_obs_keys=["joints"])


def trained(folder, form, wrappers, stack=0, kind=PPO):
    """An agent that depends much on what it sees, its wrapped environment, and its ``--policy``."""
    env, policy = DummyVecEnv([lambda: bar(form, stack)]), f"sb3:{folder}/agent.zip"
    for wrapper in wrappers:
        env = wrapper(env)
    network = {"cnn_output_dim": 8} if form == "both" else {"features_dim": 8}
    floats = form != "both" and env.observation_space.dtype != np.uint8
    settings = {"features_extractor_kwargs": network | ({"normalized_image": True} if floats else {})}
    more = {"n_steps": 8, "batch_size": 8, "n_epochs": 1} if kind is PPO else {"buffer_size": 10}
    name = {"both": "MultiInputPolicy", "grid": "MlpPolicy"}.get(form, "CnnPolicy")
    agent = kind(name, env, seed=0, device="cpu", policy_kwargs=None if form == "grid" else settings, **more).learn(8)
    with torch.no_grad():
        for weight in agent.policy.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    agent.save(folder / "agent.zip")
    if normaliser := agent.get_vec_normalize_env():
        normaliser.training = False
        normaliser.save(folder / "stats.pkl")
        policy += f",{folder}/stats.pkl"
    return agent, policy


def replayed(agent, episode):
    """What the agent sees of the episode, through its own wrappers."""
    env = agent.get_env()
    env.seed(episode.seed)
    seen = env.reset()
    for action in episode.actions[:, 0].astype(int):
        yield agent.policy.obs_to_tensor(seen)[0], torch.tensor([action])
        seen = env.step([action])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "wrappers", "trained_stack", "stack"),
    [
        ("colour", [], 0, 0),
        ("first", [stacked(2)], 0, 0),
        ("colour", [stacked(4)], 0, 0),
        ("colour", [VecTransposeImage, stacked(4)], 0, 0),
        ("colour", [stacked(2)], 0, 2),
        ("channel", [stacked(4)], 0, 0),
        ("channel", [stacked(3)], 0, 3),
        ("grey", [], 4, 4),
        ("floats", [stacked(2, "first")], 0, 0),
        ("first", [VecNormalize], 0, 0),
        ("grid", [], 0, 0),
        ("both", [], 0, 0),
        ("both", [joints_normalised, stacked(2)], 0, 0),
        ("both", [stacked(2), joints_normalised], 0, 0),
        ("both", [stacked(2), VecTransposeImage, joints_normalised], 0, 0),
    ],
)
def test_a_cnns_log_probs_are_its_own(generated, tmp_path, form, wrappers, trained_stack, stack):
    agent, policy = trained(tmp_path, form, wrappers, trained_stack)
    for episode in generated(form, stack, policy).episodes()[:2]:
        theirs = [agent.policy.evaluate_actions(*step)[1].item() for step in replayed(agent, episode)]
        np.testing.assert_allclose(episode.log_probs, theirs, atol=1e-4, rtol=0)
        assert len(set(np.round(theirs, 5))) > 2


@pytest.mark.slow
def test_an_off_policy_cnn_needs_no_word_on_statistics(generated, tmp_path):
    agent, policy = trained(tmp_path, "channel", [stacked(4)], kind=DQN)
    episode = generated("channel", 0, policy).episodes()[0]
    best = [(agent.policy._predict(seen) == action).item() for seen, action in replayed(agent, episode)]
    rate = agent.exploration_rate
    np.testing.assert_allclose(np.exp(episode.log_probs), rate / 2 + (1 - rate) * np.array(best), rtol=1e-5)


@pytest.mark.slow
def test_a_checkpoint_of_colour_is_not_given_three_grey_frames(generated, tmp_path):
    with pytest.raises(PrefkitError, match="observation space"):
        generated("channel", 0, trained(tmp_path, "colour", [])[1])

"""A Stable-Baselines3 agent, acting as it did in its training. One that is not known to do so is refused.

Its files are pickles, which may be from under another NumPy or the old ``gym``.
"""

import base64
import io
import itertools
import json
import math
import pickle
import zipfile
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.base.plugins import import_module
from data_cards.format.records import Floats
from datagen.gym.simulator import FlatEnv
from datagen.gym.vec_wrappers import Change, same_space, vec_wrappers
from datagen.policies import Distribution


class Archive:
    """A checkpoint. Only what is asked for is unpickled, since the rest seldom loads under another Python."""

    def __init__(self, content: bytes) -> None:
        if not zipfile.is_zipfile(io.BytesIO(content)):
            raise ValueError("it is no zip file")
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        self.entries: dict[str, Any] = json.loads(self._zip.read("data"))
        """Plain values are as they were, and any other is a dict that holds its pickle."""

    def __getitem__(self, key: str) -> Any:
        entry = self.entries[key]
        if isinstance(entry, dict) and ":serialized:" in entry:
            return unpickled(base64.b64decode(entry[":serialized:"]))
        return entry

    def tensors(self, name: str) -> Any:
        import torch

        return torch.load(io.BytesIO(self._zip.read(name)), map_location="cpu", weights_only=True)

    def was_optimized(self) -> bool:
        """True also of weights that ``set_parameters`` took from a trained agent."""
        return any(self.tensors(name)["state"] for name in self._zip.namelist() if name.endswith("optimizer.pth"))


def unpickled(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding")):
            return _Unused
        if module.startswith("gym.spaces"):
            module = module.replace("gym", "gymnasium", 1)
        if np.__version__.startswith("1."):
            module = module.replace("numpy._core", "numpy.core")
        import_module(module, f"{module}:{name}")  # A user's own may be in the current folder.
        return super().find_class(module, name)


class _Unused:
    """Stands for a space's random generator, which each NumPy pickles in its own way."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """A CNN measures its output on a sample of its space."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.random.default_rng(0), name)


_NOISE = 0.1
"""What a deterministic actor is given, in halves of the action range."""
_LEAST_EXPLORATION = 0.01
_MANNERS = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "stochastic",  # PPO, A2C and TRPO
    "stable_baselines3.sac.policies.SACPolicy": "squashed",
    "stable_baselines3.td3.policies.TD3Policy": "deterministic",  # And DDPG
    "stable_baselines3.dqn.policies.DQNPolicy": "greedy",
    "sb3_contrib.common.maskable.policies.MaskableActorCriticPolicy": "masked",
    "sb3_contrib.tqc.policies.TQCPolicy": "squashed",
    "sb3_contrib.crossq.policies.CrossQPolicy": "squashed",
    "sb3_contrib.qrdqn.policies.QRDQNPolicy": "greedy",
}
"""By the class that defines how a policy acts."""
_ACTING = {"forward", "_predict", "predict"}
DESCRIPTIONS = {
    "stochastic": "drawn from as in its training",
    "squashed": "drawn from as in its training",
    "masked": "drawn from as in its training, under the environment's action masks",
    "deterministic": f"with Gaussian noise of {_NOISE:g} halves of the action range",
    "greedy": "ε-greedy at its last rate of exploration",
}


class Agent:
    def __init__(self, model: bytes, statistics: bytes | None) -> None:
        import torch
        from stable_baselines3.common.vec_env import VecNormalize

        saved = self.saved = Archive(model)
        kind, arguments = saved["policy_class"], saved["policy_kwargs"]
        self.manner = _MANNERS.get(_acting_class(kind), "")
        if not self.manner:
            raise NotImplementedError(kind.__name__)
        arguments.pop("device", None)
        if isinstance(layers := arguments.get("net_arch"), list) and layers and isinstance(layers[0], dict):
            arguments["net_arch"] = layers[0]  # As it was written before version 1.8.
        if self.manner == "stochastic":
            arguments["use_sde"] = saved["use_sde"]
        with torch.random.fork_rng(devices=[]):
            self.policy = kind(saved["observation_space"], saved["action_space"], lambda _: 0.0, **arguments)
        self.policy.load_state_dict(saved.tensors("policy.pth"))
        self.policy.set_training_mode(False)
        self._actor = self.policy.actor if self.manner == "squashed" else self.policy
        self.squashes = self.manner in ("squashed", "stochastic") and self.policy.squash_output
        if self.manner in ("squashed", "stochastic") and not _is_plain(self._actor, squashes=self.squashes):
            raise NotImplementedError(f"{kind.__name__} with a {type(self._actor.action_dist).__name__}")
        self.normaliser = unpickled(statistics) if statistics is not None else None
        if statistics is not None and not isinstance(self.normaliser, VecNormalize):
            raise ValueError(f"its statistics are a {type(self.normaliser).__name__}, not a VecNormalize")

    def frames(self, env: FlatEnv) -> int:
        """How many observations ``VecFrameStack`` joined into each of ``env``'s, where bounds or statistics show it."""
        theirs, ours = self.policy.observation_space, env.observation_space
        if env.images or not isinstance(theirs, spaces.Box) or theirs.shape != ours.shape:
            return 1
        width = ours.low.size
        measured = spaces.flatdim(self.normaliser.observation_space) if self.normaliser else width
        for count in [width // measured] if measured < width else range(1, width + 1):
            if width % count:
                continue
            # Its values come frame by frame, but it repeats each bound in place.
            low, high = (bound.reshape(count, -1).T.ravel() for bound in (ours.low, ours.high))
            if same_space(theirs, spaces.Box(low, high, dtype=ours.dtype)) and _repeats(ours, count):
                return count
        return 1

    def wrappers(self, env: FlatEnv) -> list[Change] | None:
        """For one episode. ``None`` if no wrappers make ``env`` give what it saw."""
        return vec_wrappers(env.env.observation_space, self.policy.observation_space, self.normaliser)

    def start(self, env: FlatEnv, rng: np.random.Generator) -> Distribution:
        import torch

        frames, steps, weights = self.frames(env), itertools.count(), np.empty(0)
        changes = self.wrappers(env) or []
        period = self._noise_period() if self.saved.entries.get("use_sde") else None

        @torch.no_grad()
        def distribution(flat: Floats) -> Any:
            nonlocal weights
            step = next(steps)
            seen = env.nested(flat) if frames == 1 else self._stack(flat, frames, max(frames - 1 - step, 0))
            for change in changes if frames == 1 else ():
                seen = change(seen)
            given = self._distribution(env, self.policy.obs_to_tensor(seen)[0])
            if period is None:
                return given
            gsde = self._actor.action_dist  # Its noise is a random linear function of the features, kept for a while.
            if step % period == 0:
                stds = gsde.get_std(self._actor.log_std).numpy()
                weights = stds * rng.standard_normal(stds.shape, dtype=np.float32)
            return *given, gsde._latent_sde[0].numpy() @ weights / given[1]

        return distribution

    def _noise_period(self) -> float:
        """gSDE draws anew for each rollout, and within one as ``sde_sample_freq`` says."""
        if self.manner == "stochastic":
            rollout = self.saved["n_steps"]
        else:
            rollout, unit = self.saved["train_freq"]
            rollout = rollout if unit.value == "step" else math.inf
        return float(min(rollout, every) if (every := self.saved["sde_sample_freq"]) > 0 else rollout)

    def _stack(self, flat: Floats, frames: int, unfilled: int) -> Any:
        """A flat stack after the wrappers of its training. It begins with ``unfilled`` frames of zeros."""
        normalised = self.normaliser.normalize_obs if self.normaliser else lambda observation: observation
        stack, filled = flat.reshape(frames, -1), np.arange(frames)[:, None] >= unfilled
        if self.normaliser and self.normaliser.observation_space.shape != flat.shape:
            return (normalised(stack) * filled).ravel()
        return normalised((stack * filled).ravel())

    def _distribution(self, env: FlatEnv, seen: Any) -> Any:
        import torch

        if self.manner == "greedy":
            rate = max(self.saved["exploration_rate"], _LEAST_EXPLORATION)
            best = np.arange(self.policy.action_space.n) == int(self.policy._predict(seen, deterministic=True))
            return [rate / len(best) + (1 - rate) * best]
        if self.manner == "deterministic":
            half = (env.action_space.high - env.action_space.low) / 2
            return env.action_space.low + half * (self.policy._predict(seen)[0].numpy() + 1), _NOISE * half
        if self.manner == "squashed":
            *parameters, more = self._actor.get_action_dist_params(seen)
            made = self._actor.action_dist.proba_distribution(*parameters, **more).distribution
        elif self.manner == "masked":
            masked = self.policy.get_distribution(seen, np.asarray(env.get_wrapper_attr("action_masks")()))
            made = getattr(masked, "distributions", None) or masked.distribution
        else:
            made = self.policy.get_distribution(seen).distribution
        if isinstance(made, torch.distributions.Normal):
            return made.mean[0].numpy(), made.stddev[0].numpy()
        if isinstance(made, torch.distributions.Bernoulli):
            return torch.stack([-made.logits[0], made.logits[0]], 1).sigmoid().numpy()
        return [part.probs[0].numpy() for part in (made if isinstance(made, list) else [made])]


def _repeats(box: spaces.Box, count: int) -> bool:
    bounds = np.array([box.low, box.high]).reshape(2, count, -1)
    return bool((bounds == bounds[:, :1]).all())


def _acting_class(kind: type) -> str:
    """The full name of the nearest class that says how ``kind`` acts. A subclass that only adds layers does not."""
    acting = next((each for each in kind.__mro__ if _ACTING & vars(each).keys()), kind)
    return f"{acting.__module__}.{acting.__name__}"


def _is_plain(actor: Any, *, squashes: bool) -> bool:
    """Whether it draws from one of the library's own distributions, in the library's own way."""
    made = actor.action_dist
    tanh = type(made).__name__.startswith("Squashed") or getattr(made, "bijector", None) is not None
    own = _acting_class(type(actor)).startswith(("stable_baselines3.", "sb3_contrib."))
    return own and type(made).__module__ == "stable_baselines3.common.distributions" and tanh == squashes

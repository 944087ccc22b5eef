"""A Stable-Baselines3 checkpoint as a behaviour policy. Loading one unpickles it, as that library does."""

import functools
import hashlib
import io
import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError, brief
from data_cards.base.lfs import refuse_lfs_pointer
from data_cards.format.records import Floats
from datagen.gym.policies import Distribution
from datagen.gym.settings import SB3
from datagen.gym.spaces import FlatEnv

_UNNORMALISED = "none"
_NOISE = 0.1
"""What a deterministic actor is given, in halves of the action range."""
_LEAST_EXPLORATION = 0.01
_UNREAD = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "exploration_schedule", "action_noise"))
"""Parts of a checkpoint that only training needs, and that seldom load under another Python."""
_DESCRIPTIONS = {
    "stochastic": "drawn from as in its training",
    "squashed": "drawn from as in its training",
    "deterministic": f"with Gaussian noise of {_NOISE:g} halves of the action range",
    "greedy": "ε-greedy at its last rate of exploration",
}


@dataclass(frozen=True)
class Checkpoint:
    """It holds its files' bytes, for a worker that shares no disk."""

    name: str
    model: bytes = field(repr=False)
    statistics: bytes | None = field(repr=False)

    @classmethod
    def read(cls, name: str, env: FlatEnv, env_id: str) -> Self:
        """From ``sb3:FILE.zip`` or ``sb3:FILE.zip,STATS.pkl``. Whatever does not fit ``env`` is refused."""
        given = name.removeprefix(SB3)
        file, statistics = given, ""
        if not Path(given).expanduser().is_file() and (both := re.fullmatch(r"(.+), *(.+)", given)):
            file, statistics = both.groups()
        path = Path(file).expanduser()
        path = path if path.is_file() or path.suffix == ".zip" else Path(f"{path}.zip")  # As SB3's own load does.
        made = cls(name, _content(path), None if statistics in ("", _UNNORMALISED) else _content(Path(statistics)))
        loaded = _load(made)
        for kind in ("observation_space", "action_space"):
            if (theirs := getattr(loaded.policy, kind)) != (ours := getattr(env.env, kind)):
                raise PrefkitError(
                    f"{path} is for another environment: its {kind.replace('_', ' ')} is {theirs}, and that of "
                    f"{env_id} is {ours}. Name the environment, with the wrappers, that it was trained in."
                )
        if loaded.normaliser and loaded.normaliser.observation_space != env.env.observation_space:
            raise PrefkitError(f"{statistics} is for another environment than {env_id}. Name that of {path}.")
        if not statistics and (loaded.was_normalised or _statistics_near(path)):
            raise PrefkitError(
                f"{path} seems to have been trained with VecNormalize. Name its statistics, as --policy "
                f"{SB3}{path},{_statistics_near(path) or 'STATS.pkl'}, or say that it had none: "
                f"{SB3}{path},{_UNNORMALISED}"
            )
        return made

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model + (self.statistics or b"")).hexdigest()[:16]

    @property
    def kind(self) -> str:
        loaded = _load(self)
        if isinstance(loaded.policy.action_space, spaces.Discrete):
            return "categorical"
        return "squashed" if loaded.manner == "squashed" else "gaussian"

    @property
    def description(self) -> str:
        loaded = _load(self)
        steps = f" after {loaded.steps:,} steps" if loaded.steps is not None else ""
        return f"A Stable-Baselines3 {type(loaded.policy).__name__}{steps}, {_DESCRIPTIONS[loaded.manner]}."

    def start(self, env: FlatEnv) -> Distribution:
        return functools.partial(_load(self).distribution, env)


class _Loaded:
    def __init__(self, checkpoint: Checkpoint) -> None:
        import torch
        from stable_baselines3.common.policies import ActorCriticPolicy
        from stable_baselines3.common.save_util import load_from_zip_file

        saved: Any = load_from_zip_file(io.BytesIO(checkpoint.model), custom_objects=_UNREAD, device="cpu")
        data, weights, _ = saved
        kind, arguments = data["policy_class"], data["policy_kwargs"]
        on_policy = issubclass(kind, ActorCriticPolicy)
        arguments |= {"use_sde": data["use_sde"]} if on_policy else {}
        with torch.random.fork_rng(devices=[]):
            self.policy = kind(data["observation_space"], data["action_space"], lambda _: 0.0, **arguments)
        self.policy.load_state_dict(weights["policy"])
        self.policy.set_training_mode(False)
        if hasattr(self.policy, "lstm_actor"):
            raise ValueError("a recurrent policy's action does not follow from one observation")
        if on_policy:
            self.manner = "squashed" if self.policy.squash_output else "stochastic"
        elif hasattr(self.policy, "actor"):
            self.manner = "squashed" if hasattr(self.policy.actor, "action_dist") else "deterministic"
        else:
            self.manner = "greedy"
        self._on_policy, self._exploration = on_policy, max(data.get("exploration_rate", 0), _LEAST_EXPLORATION)
        self.steps = data.get("num_timesteps")
        self.was_normalised = on_policy and data.get("_last_original_obs") is not None
        self.normaliser = checkpoint.statistics and pickle.loads(checkpoint.statistics)
        if self.normaliser and not hasattr(type(self.normaliser), "normalize_obs"):
            raise ValueError(f"its statistics are a {type(self.normaliser).__name__}, not a VecNormalize")

    def distribution(self, env: FlatEnv, flat: Floats) -> Any:
        import torch

        observation = spaces.unflatten(env.env.observation_space, flat)
        seen, _ = self.policy.obs_to_tensor(
            self.normaliser.normalize_obs(observation) if self.normaliser else observation
        )
        with torch.no_grad():
            if self.manner == "greedy":
                best = np.arange(env.choices or 0) == int(self.policy._predict(seen, deterministic=True))
                return self._exploration / len(best) + (1 - self._exploration) * best
            if self.manner == "deterministic":
                half = (env.action_space.high - env.action_space.low) / 2
                return env.action_space.low + half * (self.policy.actor(seen)[0].numpy() + 1), _NOISE * half
            if self._on_policy:
                made = self.policy.get_distribution(seen).distribution
            else:
                *parameters, more = self.policy.actor.get_action_dist_params(seen)
                made = self.policy.actor.action_dist.proba_distribution(*parameters, **more).distribution
        return made.probs[0].numpy() if env.choices else (made.mean[0].numpy(), made.stddev[0].numpy())


@functools.lru_cache(maxsize=32)
def _load(checkpoint: Checkpoint) -> _Loaded:
    try:
        if not zipfile.is_zipfile(io.BytesIO(checkpoint.model)):
            raise ValueError("it is no zip file")
        with warnings.catch_warnings(action="ignore"):
            return _Loaded(checkpoint)
    except Exception as error:  # Unpickling may raise anything.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise PrefkitError(f"Cannot load {checkpoint.name} as a Stable-Baselines3 policy: {cause}.") from None


def _content(path: Path) -> bytes:
    if not (path := path.expanduser()).is_file():
        raise PrefkitError(f"There is no file {path}. Check the path in --policy.")
    refuse_lfs_pointer(path)
    return path.read_bytes()


def _statistics_near(path: Path) -> Path | None:
    """Where SB3's ``CheckpointCallback``, its zoo, its manual and the Hub's models put them."""
    names = [
        re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1", path.stem, count=1) + ".pkl",
        f"{path.stem}/vecnormalize.pkl",
        "vecnormalize.pkl",
        "vec_normalize.pkl",
    ]
    return next((path.parent / name for name in names if (path.parent / name).is_file()), None)

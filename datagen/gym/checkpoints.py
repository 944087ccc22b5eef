"""A Stable-Baselines3 checkpoint as a behaviour policy. Loading one unpickles it, as that library does."""

import functools
import hashlib
import re
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError, brief
from data_cards.base.files import refuse_lfs_pointer
from data_cards.base.seeds import random_stream
from data_cards.format.spaces import leaves
from datagen.gym.agent import DESCRIPTIONS, Agent
from datagen.gym.simulator import FlatEnv
from datagen.gym.vec_wrappers import same_space, vec_wrappers
from datagen.policies import BehaviorPolicy, Distribution
from datagen.settings import SB3

_UNNORMALISED = "none"


@dataclass(frozen=True)
class Checkpoint(BehaviorPolicy):
    """Its name has no folders. It holds its files' bytes, for a worker that shares no disk."""

    model: bytes = field(repr=False)
    statistics: bytes | None = field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model + (self.statistics or b"")).hexdigest()[:16]

    @property
    def kind(self) -> str:
        if not isinstance(self.agent.policy.action_space, spaces.Box):
            return "categorical"
        return "squashed" if self.agent.squashes else "gaussian"

    @property
    def description(self) -> str:
        agent = self.agent
        return (
            f"A Stable-Baselines3 {type(agent.policy).__name__} after {agent.saved['num_timesteps']:,} steps, "
            f"{DESCRIPTIONS[agent.manner]}, {'with' if agent.normaliser else 'without'} VecNormalize statistics."
        )

    @property
    def agent(self) -> Agent:
        return _load(self)

    def start(self, task: str, env: Any, seed: int) -> Distribution:
        return self.agent.start(env, random_stream(seed, "noise"))


def read_checkpoints(given: Sequence[str], env: FlatEnv, env_id: str) -> dict[str, Checkpoint]:
    """Each ``sb3:FILE.zip[,STATS.pkl]``. Files that differ and have one name get a part of their digest in it."""
    read = {text: _read(text.removeprefix(SB3), env, env_id) for text in given}
    named = dict(read)
    for text, one in read.items():
        if any(other.name == one.name and other != one for other in read.values()):
            named[text] = replace(one, name=_marked(one.name, one.digest[:8]))
    return named


def _marked(name: str, mark: str) -> str:
    files = map(Path, name.split(","))
    return ",".join(file.name if file.name == _UNNORMALISED else f"{file.stem}-{mark}{file.suffix}" for file in files)


def _read(given: str, env: FlatEnv, env_id: str) -> Checkpoint:
    file, statistics = given, ""
    if not Path(given).expanduser().is_file() and (both := re.fullmatch(r"(.+), *(.+)", given)):
        file, statistics = both.groups()
    path = Path(file).expanduser()
    path = path if path.is_file() or path.suffix == ".zip" else Path(f"{path}.zip")  # As SB3's own load does.
    name = SB3 + ",".join(Path(part).name for part in (file, statistics) if part)
    made = Checkpoint(name, _content(path), None if statistics in ("", _UNNORMALISED) else _content(Path(statistics)))
    if problem := _misfit(made.agent, env):
        raise PrefkitError(
            f"{path} is for another environment: {problem}. "
            f"In place of {env_id}, name the environment, with the wrappers, that it was trained in."
        )
    if not statistics and _may_need_statistics(made.agent, near := _statistics_near(path)):
        normalised, plain = (shlex.quote(f"{SB3}{path},{last}") for last in (near or "STATS.pkl", _UNNORMALISED))
        raise PrefkitError(
            f"{path} may have been trained with VecNormalize, and would then act badly without its statistics. "
            f"Name them, as --policy {normalised}, or say that it had none: --policy {plain}"
        )
    return made


def _misfit(agent: Agent, env: FlatEnv) -> str | None:
    seen, own, frames = agent.policy.observation_space, env.env.observation_space, agent.frames(env)
    if frames == 1 and agent.wrappers(env) is None and vec_wrappers(own, seen, None) is None:
        statistics = " (if it had VecNormalize, name its statistics: FILE.zip,STATS.pkl)" if env.images else ""
        return f"its observation space is {seen}, not {own}{statistics}"
    acted = agent.policy.action_space
    taken: Any = env.env.action_space
    if np.any(getattr(acted, "start", 0)):
        return f"Stable-Baselines3 ignores the start of its action space, {acted}, so train it on actions from 0"
    if np.any(getattr(taken, "start", 0)):  # It was trained with that taken off.
        taken = spaces.Discrete(taken.n) if isinstance(taken, spaces.Discrete) else spaces.MultiDiscrete(taken.nvec)
    if not same_space(acted, taken):
        return f"its action space is {acted}, not {env.env.action_space}"
    if agent.manner == "masked" and not env.has_wrapper_attr("action_masks"):
        return "MaskablePPO needs the environment's action_masks method"
    if agent.normaliser:
        measured, fits = agent.normaliser.observation_space, agent.wrappers(env) is not None
        if frames > 1:
            single = spaces.Box(seen.low[::frames], seen.high[::frames], dtype=seen.dtype)
            fits = same_space(measured, seen) or same_space(measured, single)
        if not fits:
            return f"its statistics are of {measured}"
    return None


def _may_need_statistics(agent: Agent, near: Path | None) -> bool:
    """An on-policy agent keeps ``_last_original_obs`` only under VecNormalize. An off-policy one always keeps it."""
    boxes = [leaf for _, leaf in leaves(agent.policy.observation_space) if isinstance(leaf, spaces.Box)]
    if all(box.dtype == np.uint8 and len(box.shape) == 3 for box in boxes):
        return False  # Nothing else can be normalised, and a normalised image's space is of floats.
    if agent.saved.entries.get("_last_original_obs", "left out") is not None:
        return True
    return not agent.saved["num_timesteps"] and (near is not None or agent.saved.was_optimized())


@functools.lru_cache(maxsize=32)
def _load(checkpoint: Checkpoint) -> Agent:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Agent(checkpoint.model, checkpoint.statistics)
    except NotImplementedError as error:
        raise PrefkitError(
            f"{checkpoint.name} holds a {error}, whose way of acting prefkit does not know. It runs PPO, A2C, SAC, "
            "TD3, DDPG, DQN, MaskablePPO, TRPO, TQC, CrossQ and QR-DQN. Give any other as --policy module:callable, "
            "or record its episodes yourself, for pref-gen import."
        ) from None
    except Exception as error:  # Unpickling may raise anything.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error).removesuffix(".")
        cause += ". Check the file, or use the Python and the modules that it was saved with."
        if "No module named 'sb3_contrib'" in str(error):
            cause = "its algorithm is not installed. Run: pip install sb3-contrib"
        raise PrefkitError(f"Cannot load {checkpoint.name} as a Stable-Baselines3 policy: {cause}") from None


def _content(path: Path) -> bytes:
    if not (path := path.expanduser()).is_file():
        raise PrefkitError(f"There is no file {path}. Give its path in --policy.")
    refuse_lfs_pointer(path)
    return path.read_bytes()


def _statistics_near(path: Path) -> Path | None:
    """Where SB3's ``CheckpointCallback``, its manual, the Hub's models and RL Zoo put them."""
    own = re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1", path.stem, count=1) + ".pkl"
    places = [
        path.parent / name for name in (own, f"{path.stem}/vecnormalize.pkl", "vecnormalize.pkl", "vec_normalize.pkl")
    ]
    if len(zoo := list(path.parent.glob("*/vecnormalize.pkl"))) == 1:
        places += zoo
    return next((place for place in places if place.is_file()), None)

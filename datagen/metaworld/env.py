"""One Meta-World task as a Gymnasium environment that honours its seed and can branch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import known_tasks
from data_cards.format.records import Floats
from data_cards.store.validation import STALE_RESET_TASKS
from datagen.metaworld.shortcuts import apply_shortcuts
from datagen.metaworld.tasks import ACTION_FIELDS, HORIZON, INSTRUCTIONS, OBSERVATION_FIELDS

StepResult = tuple[Floats, float, dict[str, Any]]
"""An observation, a reward and Meta-World's ``info``."""
_HAND_ORIENTATION = np.array([1.0, 0, 1, 0])
_LIMITS = np.full(4, -1, np.float32), np.full(4, 1, np.float32)
_POSITIONS_DONE = int(mujoco.mjtStage.mjSTAGE_POS)


def in_range(action: Floats) -> Floats:
    """``action.clip(-1, 1)``, without the checks that it makes in Python."""
    return np.minimum(np.maximum(action, _LIMITS[0]), _LIMITS[1])


class _Stepper:
    """Meta-World's step, less the work whose result nothing reads. The physics is the same to the last bit."""

    def __init__(self, sim: Any) -> None:
        self._sim, self._model, self._data = sim, sim.model, sim.data
        self._target, self._orientation, self._grip = sim.data.mocap_pos[0], sim.data.mocap_quat[0], sim.data.ctrl
        self._bounds = sim.sawyer_observation_space.low, sim.sawyer_observation_space.high

    def __call__(self, action: Floats, *, untouched: bool = False) -> StepResult:
        """``untouched`` promises that no body has been moved since the last step, whose contacts then still hold."""
        sim, model, data, target = self._sim, self._model, self._data, self._target
        action = in_range(np.asarray(action, dtype=np.float32))
        np.minimum(np.maximum(target + action[:3] * sim.action_scale, sim.mocap_low), sim.mocap_high, out=target)
        self._orientation[:] = _HAND_ORIENTATION
        self._grip[0], self._grip[1] = (grip := action.item(3)), -grip
        if untouched:  # One mj_step, in which only the hand's target is new.
            mujoco.mj_kinematics(model, data)
            mujoco.mj_makeConstraint(model, data)
            mujoco.mj_forwardSkip(model, data, _POSITIONS_DONE, 0)
            mujoco.mj_Euler(model, data)
        mujoco.mj_step(model, data, sim.frame_skip - untouched)
        mujoco.mj_forward(model, data)
        sim.curr_path_length += 1
        frame = sim._get_curr_obs_combined_no_goal()
        observation, sim._prev_obs = np.concatenate((frame, sim._prev_obs, sim._target_pos)), frame
        observation = np.minimum(np.maximum(observation, self._bounds[0]), self._bounds[1])
        reward, info = sim.evaluate_state(observation, action)
        del info["grasp_success"]
        return observation, float(reward), info


_HAND_SPREAD = np.array([0.1, 0.05, 0.05])
"""How far, in metres, the hand may start from the task's usual place."""
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


@dataclass(frozen=True)
class Snapshot:
    """All that ``restore`` needs. Valid until the next reset, which moves bodies in the model."""

    physics: Floats
    previous_frame: Floats
    step: int


class MetaWorldEnv(gymnasium.Env[Floats, Floats]):
    """A task with its goal visible, and a layout and hand start that follow from ``reset(seed=...)``.

    ``disturbance`` is the standard deviation of a random push added to each step's movement, in action units.
    ``info`` holds ``success``, and Meta-World's grasp and placement scores.
    """

    def __init__(self, task: str, *, horizon: int = HORIZON, disturbance: float = 0.0) -> None:
        (self.task,) = known_tasks([task], INSTRUCTIONS)
        self.horizon = horizon
        self.disturbance = disturbance
        arguments = {"task": self.task, "horizon": horizon, "disturbance": disturbance}
        self.spec = EnvSpec(f"prefkit/{self.task}", "datagen:MetaWorldEnv", kwargs=arguments)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(OBSERVATION_FIELDS),), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (len(ACTION_FIELDS),), np.float32)
        self.sim: Any = ALL_V3_ENVIRONMENTS[f"{self.task}-v3"]()
        """Meta-World's own environment."""
        self.sim._set_task_called = True
        self.sim.seeded_rand_vec = True
        self.sim._freeze_rand_vec = False
        self.sim._partially_observable = False
        del self.sim.sawyer_observation_space  # Cached with bounds that would clip the goal to zero.
        self.sim.max_path_length = np.inf
        apply_shortcuts(self.sim, self.task)
        self._step, self._has_contacts = _Stepper(self.sim), False
        self._usual_hand = np.array(self.sim.hand_init_pos, dtype=float)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        layout_seed = int(self.np_random.integers(2**53))
        hand = self._usual_hand + self.np_random.uniform(-_HAND_SPREAD, _HAND_SPREAD)
        self.sim.hand_init_pos = np.clip(hand, self.sim.mocap_low, self.sim.mocap_high)
        self.sim.seed(layout_seed)  # Meta-World ignores the seed given to its reset.
        self._has_contacts = False
        # Meta-World lays the scene out twice, and throws the first pass's hand away.
        self.sim._reset_hand = self._leave_hand
        observation, _ = self.sim.reset()
        if self.task in STALE_RESET_TASKS:
            observation = self._reset_in_place()
        return observation, {"layout_seed": layout_seed, "hand_start": self.sim.hand_init_pos.tolist()}

    def _leave_hand(self) -> None:
        del self.sim._reset_hand
        self.sim._reset_hand(0)

    def _reset_in_place(self) -> Floats:
        """Reset again into the layout that was just drawn, and return the first observation.

        Meta-World's reset lays the scene out twice, and counts on the first pass to have put the furniture where the
        second reads it. That holds for its own fixed layouts. With drawn ones, each pass has another, so the
        observation and the rewards' starting positions would be those of the layout that was thrown away.
        """
        sim = self.sim
        mujoco.mj_resetData(sim.model, sim.data)
        sim._freeze_rand_vec = True
        try:
            sim.reset_model()
        finally:
            sim._freeze_rand_vec = False
        mujoco.mj_kinematics(sim.model, sim.data)  # window-close slides its window open last of all.
        sim._prev_obs = sim._get_curr_obs_combined_no_goal()
        return sim._get_obs()

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        self._has_contacts = False
        observation, reward, info = self.advance(action)
        return observation, reward, False, self.sim.curr_path_length >= self.horizon, info

    def advance(self, action: Floats) -> StepResult:
        """A quicker ``step``, for a caller who changes nothing in ``sim`` between steps."""
        if np.shape(action) != (len(ACTION_FIELDS),):
            raise PrefkitError(f"An action has {len(ACTION_FIELDS)} numbers, not the shape {np.shape(action)}.")
        if self.disturbance:
            # Not added to the action, where clipping would keep only the half that slows a saturated one.
            self.sim.data.mocap_pos[0] += self.np_random.normal(0, self.disturbance * self.sim.action_scale, 3)
        untouched, self._has_contacts = self._has_contacts, True
        return self._step(action, untouched=untouched)

    def snapshot(self) -> Snapshot:
        physics = np.empty(mujoco.mj_stateSize(self.sim.model, _STATE))
        mujoco.mj_getState(self.sim.model, self.sim.data, physics, _STATE)
        return Snapshot(physics, self.sim._prev_obs.copy(), self.sim.curr_path_length)

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, bit for bit. Meta-World's own ``set_env_state`` leaves out the mocap body."""
        mujoco.mj_setState(self.sim.model, self.sim.data, snapshot.physics, _STATE)
        mujoco.mj_forward(self.sim.model, self.sim.data)
        # mj_forward has overwritten the solver's warm start.
        mujoco.mj_setState(self.sim.model, self.sim.data, snapshot.physics, _STATE)
        self.sim._prev_obs = snapshot.previous_frame.copy()
        self.sim.curr_path_length = snapshot.step
        self._has_contacts = True


def succeeds(env: MetaWorldEnv, act: Callable[[Floats], Floats], seed: int, steps: int = HORIZON) -> bool:
    """Whether ``act`` succeeds at any step. It is quicker than a recorder, as it keeps nothing."""
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, _, info = env.advance(act(observation))
        if info["success"]:
            return True
    return False


@functools.lru_cache(maxsize=2)
def shared_env(task: str, disturbance: float = 0.0) -> MetaWorldEnv:
    """This process's environment for ``task``. Building one costs as much as a whole episode."""
    return MetaWorldEnv(task, horizon=limits.EPISODE_LENGTH, disturbance=disturbance)

"""Meta-World's step, less the work whose result nothing reads. The physics is the same to the last bit."""

from typing import Any

import mujoco
import numpy as np

from data_cards.format.records import Floats

Outcome = tuple[Floats, float, dict[str, Any]]
"""An observation, a reward and Meta-World's ``info``."""
_HAND_ORIENTATION = np.array([1.0, 0, 1, 0])
_LIMITS = np.full(4, -1, np.float32), np.full(4, 1, np.float32)
_POSITIONS_DONE = int(mujoco.mjtStage.mjSTAGE_POS)


def in_range(action: Floats) -> Floats:
    """``action.clip(-1, 1)``, without the checks that it makes in Python."""
    return np.minimum(np.maximum(action, _LIMITS[0]), _LIMITS[1])


class Stepper:
    def __init__(self, sim: Any) -> None:
        self._sim, self._model, self._data = sim, sim.model, sim.data
        self._target, self._orientation, self._grip = sim.data.mocap_pos[0], sim.data.mocap_quat[0], sim.data.ctrl
        self._bounds = sim.sawyer_observation_space.low, sim.sawyer_observation_space.high

    def __call__(self, action: Floats, *, untouched: bool = False) -> Outcome:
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

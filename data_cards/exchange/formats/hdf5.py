"""Demonstrations in one HDF5 file: robomimic's ``data/demo_N``, and ManiSkill's ``traj_N``.

MimicGen, LIBERO, RoboCasa and Isaac Lab write robomimic's layout. In robomimic and MimicGen, row t of ``obs`` comes
before action t and row t of ``rewards`` after it. The others differ.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from data_cards.base.files import read_json
from data_cards.exchange.formats.archive import ArrayArchive, Clip, Take, leaves, numbered, reading

_LIBERO = ("bddl_file_name", "macros_image_convention", "problem_info")
"""Attributes that LIBERO's ``create_dataset.py`` writes, and OpenVLA's script for regenerating it does not."""
_LATE_OBSERVATIONS = "The source stores the observation after each action, so each episode's first action is left out."
_EARLY_REWARDS = "The source stores the reward before each action, so each episode's last action is left out."


class HDF5Archive(ArrayArchive):
    """A simulator's recordings, whose large matrices are point clouds and other rendered pictures."""

    largest_matrix = 2048

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self.root = h5py.File(path, "r", locking=False)

    def close(self) -> None:
        self.root.close()


class Robomimic(HDF5Archive):
    title = "robomimic"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        data = self.root["data"]
        arguments, problem = _attribute(data, "env_args"), _attribute(data, "problem_info")
        self.environment = arguments.get("env_name")
        self.facts.fps = arguments.get("env_kwargs", {}).get("control_freq")
        if "decimation" in (timing := arguments.get("sim_args", {})):  # Isaac Lab
            self.facts.fps = round(1 / (timing["dt"] * timing["decimation"]), 6)
        sentence = "".join(problem.get("language_instruction") or "").strip('"')
        demos = {number: data[f"demo_{number}"] for number in numbered(data, "demo")}
        self.sentences = {n: _attribute(demo, "ep_meta").get("lang") or sentence for n, demo in demos.items()}
        self._has_actions = any("actions" in demo for demo in demos.values())
        if "mask/valid" in self.root:
            self.validation = set(numbered(map(_text, self.root["mask/valid"]), "demo"))
        first: Any = next(iter(demos.values()), {})
        self.upside_down = _text(data.attrs.get("macros_image_convention")) == "opengl"
        if "obs/agentview_rgb" in first and "macros_image_convention" not in data.attrs:
            self.upside_down = None
        # Observations that were recorded together with their next ones are in line, whoever wrote them.
        plain = self._has_actions and "obs" in first and "next_obs" not in first
        libero = any(name in data.attrs for name in _LIBERO) or str(self.environment).lower().startswith("libero")
        self._late_observations = plain and self._follows_actions(first, libero)
        self._early_rewards = plain and "rewards" in first and _is_robocasas(first)
        if self._late_observations:
            self.notes.append(_LATE_OBSERVATIONS)
        elif self._early_rewards:
            self.notes.append(_EARLY_REWARDS)

    def take(self, number: int) -> Take:
        group = self.root[f"data/demo_{number}"]
        self.pass_over(group, seen := "obs" if "obs" in group else "states", "next_obs", "actions", "rewards")
        states, cameras = self.observed(leaves(group[seen], "state"))
        if self._has_actions:
            actions = self.joined_actions(leaves(group["actions"], "action"))
        else:
            actions = self.no_actions(min([*map(len, states.values()), *(clip.count for clip in cameras.values())]))
        if "next_obs" in group:
            last, last_frames = self.observed(leaves(group["next_obs"], "state"), rows=slice(-1, None))
            if states.keys() <= last.keys() and cameras.keys() <= last_frames.keys():
                states = {name: np.concatenate([rows, last[name]]) for name, rows in states.items()}
                cameras = {
                    name: Clip(clip.count + 1, partial(_chained, clip, last_frames[name]), self.file)
                    for name, clip in cameras.items()
                }
        elif seen == "states" and "initial_state" in group:  # Isaac Lab records each of its states after the action.
            start, _ = self.observed(leaves(group["initial_state"], "state"), rows=slice(-1, None))
            states = {name: np.concatenate([start[name], rows]) for name, rows in states.items()}
            self.unread.discard("initial_state")
        success, seed = group.attrs.get("success"), group.attrs.get("seed")
        take = Take(
            self.file,
            actions,
            states,
            cameras,
            self.optional(group, "rewards"),
            success=bool(success) if isinstance(success, np.bool_ | np.number) else None,
            seed=int(seed) if isinstance(seed, np.integer) else None,
        )
        if self._late_observations or self._early_rewards:
            rewards = None if take.rewards is None else take.rewards[1:]
            return replace(take, actions=actions[1:] if self._late_observations else actions[:-1], rewards=rewards)
        return take

    def _follows_actions(self, demo: Any, marked_as_libero: bool) -> bool:
        """Whether row t of ``obs`` comes after action t, as in LIBERO's own files and not in regenerated ones.

        Scripts copy and drop attributes, so the simulator's states are asked first. Row t of those always comes before
        action t, and holds the time and then the arm's joints.
        """
        joints, states = self.optional(demo, "obs/joint_states"), demo.get("states")
        if joints is None or joints.ndim != 2 or getattr(states, "ndim", 0) != 2:
            return marked_as_libero
        positions = self.array(states)[:, 1 : 1 + joints.shape[1]]
        if positions.shape != joints.shape:
            return marked_as_libero
        before, after = (np.abs(joints[:-1] - rows).sum() for rows in (positions[:-1], positions[1:]))
        return bool(after < before) if 3 * min(before, after) < max(before, after) else marked_as_libero


def _is_robocasas(demo: Any) -> bool:
    """RoboCasa's script for observations adds ``cam_configs``, and robomimic's own adds ``camera_info``."""
    return "cam_configs" in _attribute(demo, "ep_meta") and "camera_info" not in demo.attrs


def _attribute(group: Any, name: str) -> Any:
    with reading(f"{name} of {group.name} in {group.file.filename}"):
        return json.loads(group.attrs.get(name) or "{}") or {}


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _chained(*clips: Clip) -> Iterator[NDArray[np.uint8]]:
    for clip in clips:
        yield from clip.frames()


_CONTROL_HZ = 20
"""ManiSkill's default."""
_ABSOLUTE_MODES = ("pd_joint_pos", "pd_ee_pose")


class ManiSkillTrajectories(HDF5Archive):
    """ManiSkill 2 and 3, with a ``.json`` of the same name beside the file that lists the trajectories."""

    title = "ManiSkill"

    def __init__(self, path: Path, max_gb: float) -> None:
        metadata = read_json(
            path.with_suffix(".json"), f"ManiSkill writes it beside {path.name}. Keep the two together."
        )
        super().__init__(path, max_gb)
        self.environment, arguments = metadata["env_info"]["env_id"], metadata["env_info"].get("env_kwargs") or {}
        timing = arguments.get("sim_config") or arguments.get("sim_cfg") or arguments  # By release, newest first.
        self.facts.fps = timing.get("control_freq", _CONTROL_HZ)
        episodes = [episode for episode in metadata["episodes"] if episode.get("elapsed_steps") != 0]
        self.facts.absolute_actions = all(episode.get("control_mode") in _ABSOLUTE_MODES for episode in episodes)
        self._seeds = {episode["episode_id"]: episode.get("episode_seed") for episode in episodes}
        self.sentences = dict.fromkeys(sorted(self._seeds))
        self.unread.update(set(self.root) - {f"traj_{number}" for number in self.sentences})

    def take(self, number: int) -> Take:
        group, read = self.root[f"traj_{number}"], ["obs", "actions", "rewards", "success", "terminated", "truncated"]
        states, cameras = self.observed(leaves(group["obs"], "observation") if "obs" in group else {})
        if not (states or cameras) and "env_states" in group:  # Its demonstrations are published with no observations.
            states, _ = self.observed(leaves(group["env_states"], "state"))
            read.append("env_states")
        self.pass_over(group, *read)
        terminated, seed = self.optional(group, "terminated"), self._seeds[number]
        if isinstance(seed, list):  # One for each parallel environment, and the file does not say which this was.
            seed = seed[0] if len(set(seed)) == 1 else None
        return Take(
            self.file,
            self.joined_actions(leaves(group["actions"], "action")),
            states,
            {name.removesuffix("/rgb"): clip for name, clip in cameras.items()},
            self.optional(group, "rewards"),
            self.optional(group, "success"),
            None if terminated is None else bool(terminated[-1:].any()),
            seed,
        )

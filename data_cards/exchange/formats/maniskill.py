"""ManiSkill's trajectory files: ``traj_N`` in an ``.h5``, with a ``.json`` of the same name beside it."""

from pathlib import Path

from data_cards.base.documents import read_json
from data_cards.exchange.formats.archive import Take
from data_cards.exchange.formats.hdf5 import HDF5Archive

_CONTROL_HZ = 20
"""ManiSkill's default."""


class ManiSkillTrajectories(HDF5Archive):
    title = "ManiSkill"

    def __init__(self, path: Path, max_gb: float) -> None:
        metadata = read_json(
            path.with_suffix(".json"), f"ManiSkill writes it beside {path.name}. Keep the two together."
        )
        super().__init__(path, path, max_gb)
        self.environment, arguments = metadata["env_info"]["env_id"], metadata["env_info"].get("env_kwargs", {})
        self.facts.fps = (arguments.get("sim_config") or {}).get("control_freq", _CONTROL_HZ)
        self.facts.absolute_actions = {e.get("control_mode") for e in metadata["episodes"]} <= {
            "pd_joint_pos",
            "pd_ee_pose",
        }
        self._seeds = {episode["episode_id"]: episode.get("episode_seed") for episode in metadata["episodes"]}
        self.sentences = dict.fromkeys(self.numbers(self.root, "traj"))

    def take(self, number: int) -> Take:
        group = self.root[f"traj_{number}"]
        states, cameras = self.observed(group["obs"], "observation") if "obs" in group else ({}, {})
        blind = not (states or cameras)  # Its demonstrations are published with no observations.
        self.pass_over(group, "env_states" * blind, "obs", "actions", "rewards", "success", "terminated", "truncated")
        if blind:
            states, _ = self.observed(group["env_states"], "state")
        return Take(
            self.file,
            self.array(group["actions"]),
            states,
            {name.removesuffix("/rgb"): clip for name, clip in cameras.items()},
            self.optional(group, "rewards"),
            self.optional(group, "success"),
            bool(self.array(group["terminated"])[-1:].any()),
            self._seeds.get(number),
        )

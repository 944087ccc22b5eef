"""ManiSkill 2 and 3: ``traj_N`` in an ``.h5``, with a ``.json`` of the same name beside it that lists them."""

from pathlib import Path

from data_cards.base.documents import read_json
from data_cards.exchange.formats.archive import Take
from data_cards.exchange.formats.arrays import HDF5Archive, leaves

_CONTROL_HZ = 20
"""ManiSkill's default."""
_ABSOLUTE_MODES = ("pd_joint_pos", "pd_ee_pose")


class ManiSkillTrajectories(HDF5Archive):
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

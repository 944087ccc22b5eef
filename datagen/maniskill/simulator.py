"""The colour-swap benchmark as a :class:`Simulator`. Importing this module does not load ManiSkill."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from annotators.frames import Frames
from annotators.segments import Segment
from data_cards.base.errors import PrefkitError
from data_cards.format.facts import ActionSpace, ConfoundInfo, Facts, SimulatorInfo
from data_cards.format.manifest import TaskInfo
from datagen.maniskill.confounds import COLOR
from datagen.maniskill.observations import ACTION_FIELDS, OBSERVATION_FIELDS
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.tasks import CONTROL_HZ, MAX_REWARD, MAX_STEPS, REASON_KEY, REWARD_TERMS, SIZES, TASKS
from datagen.simulator import Controller, Env, Simulator


class ManiSkill(Simulator):
    horizon = MAX_STEPS
    shares_process = False
    packages = ("mani_skill", "sapien", "mplib", "av")

    def tasks(self) -> Mapping[str, TaskInfo]:
        fields: dict[str, Any] = {"observation_fields": OBSERVATION_FIELDS, "action_fields": ACTION_FIELDS}
        return {
            name: TaskInfo(
                instruction=task.instruction, **fields, reward_terms=list(REWARD_TERMS), max_reward=MAX_REWARD
            )
            for name, task in TASKS.items()
        }

    def make_env(self, task: str) -> Env:
        """It takes the stored actions. Its observations are ManiSkill's own, and not the stored ones."""
        return gymnasium.make(
            f"datagen.maniskill.envs:{TASKS[task].env_id}", control_mode="pd_joint_pos", render_backend="none"
        )

    def facts(self) -> Facts:
        handled: dict[str, str] = {f"{cue} {size}": COLOR.of_cube(cue, size) for cue in COLOR.values for size in SIZES}
        return Facts(
            simulator=SimulatorInfo(name="maniskill", title="ManiSkill"),
            fps=CONTROL_HZ,
            action_space=ActionSpace(  # The Panda's joint limits, and then its gripper.
                kind="box",
                low=[-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973, -1],
                high=[2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973, 1],
            ),
            known_units=True,
            fresh_layouts=True,
            failures_redrawn=True,
            leaking_fields=[name for name in OBSERVATION_FIELDS if name.startswith("finger_")],
            matched_pairs=True,
            causes=["target"],
            reason_attributes={REASON_KEY: {"target": "large"}},
            confound=ConfoundInfo(
                cue=COLOR.cue, description=COLOR.description, sources=[COLOR.attribute, "target"], values=handled
            ),
            suggested={"variant": "ec"},
            tags=["maniskill"],
            licenses=["ManiSkill's code is under Apache-2.0, and its assets under CC BY-NC 4.0."],
            frames_license="The videos and pictures show those assets, whose licence allows no commercial use.",
            citations=[
                "Simulator: Tao et al., ManiSkill3: GPU Parallelized Robotics Simulation and Rendering for "
                "Generalizable Embodied AI, RSS 2025.",
                "The colour swap and its reasons: Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026.",
            ],
        )

    def require(self) -> None:
        require_maniskill()

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        from datagen.maniskill.evaluation import controller_successes

        return controller_successes(task, act, seeds)

    def film(self, task: str, act: Controller, seed: int) -> tuple[Frames, bool]:
        raise PrefkitError("A ManiSkill policy cannot be filmed. Leave out --video.")

    def draw(self, segment: Segment) -> Frames:
        raise PrefkitError("This dataset has no videos, and nothing to draw clips with. Generate it with --obs rgb.")

"""What is known about format-1 datasets from the generator that made them."""

from collections.abc import Iterable, Mapping
from typing import Any

from data_cards.format.facts import ActionSpace, ConfoundInfo, Facts, GeneratorInfo, SimulatorInfo

GENERATOR_TAGS = ("maniskill", "metaworld")
"""Tags that a card may have kept from the dataset that its folder held before, and that are no user's."""
RESET_VERSION = "metaworld_reset"
"""The entry of a manifest's ``versions`` that says that its episodes of ``STALE_RESET_TASKS`` start rightly."""
STALE_RESET_TASKS = ("dial-turn", "drawer-open", "faucet-open", "lever-pull", "window-close", "window-open")
"""Meta-World's reset of these reads the object's position before it has worked out where the object was moved to."""
GRASP_TASK, GRASP_VERSION = "stick-push", "metaworld_stick_push"
"""Its success needs a grasp, which was never seen in a dataset whose ``versions`` lack this entry."""


def implied_facts(generator: str, settings: Mapping[str, Any]) -> Facts:
    """The facts of a dataset whose manifest has none. They are history, and do not follow later generators."""
    if generator == "maniskill":
        return _colour_swap_facts()
    if generator != "metaworld":
        return Facts()
    behavior = settings.get("behavior") or ("own" if settings.get("policy") else "mixed")
    loser_weight = 0.1 if behavior == "mixed" and not settings.get("online") else 0.9
    return Facts(
        simulator=SimulatorInfo(name=generator, title="Meta-World", arguments=_subset(settings, "disturbance")),
        fps=80,
        action_space=ActionSpace(kind="box", low=[-1] * 4, high=[1] * 4),
        log_prob_kind="gaussian",
        known_units=True,
        fresh_layouts=True,
        suggested={} if behavior == "own" else {"lambda_loser": loser_weight},
        tags=[generator],
        licenses=["Meta-World and its assets are under the MIT licence, and MuJoCo under Apache-2.0."],
        citations=["Simulator: McLean et al., Meta-World+: An Improved, Standardized, RL Benchmark, NeurIPS 2025."],
    )


def _subset(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {name: settings[name]} if name in settings else {}


def _colour_swap_facts() -> Facts:
    return Facts(
        simulator=SimulatorInfo(name="maniskill", title="ManiSkill"),
        fps=20,
        action_space=ActionSpace(
            kind="box",
            low=[-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973, -1],
            high=[2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973, 1],
        ),
        known_units=True,
        absolute_actions=True,
        fresh_layouts=True,
        failures_redrawn=True,
        leaking_fields=["finger_left", "finger_right"],
        matched_pairs=True,
        causes=["target"],
        reason_attributes={"larger": {"target": "large"}},
        confound=ConfoundInfo(
            cue="target_color",
            description="the colour of the cube that an episode handles",
            sources=["large_color", "target"],
            values={"red large": "red", "red small": "blue", "blue large": "blue", "blue small": "red"},
        ),
        suggested={"variant": "ec"},
        tags=["maniskill"],
        licenses=["ManiSkill's code is under Apache-2.0, and its assets under CC BY-NC 4.0."],
        frames_license="The videos and pictures show those assets, whose licence allows no commercial use.",
        citations=[
            "Simulator: Tao et al., ManiSkill3: GPU Parallelized Robotics Simulation and Rendering for Generalizable "
            "Embodied AI, RSS 2025.",
            "The colour swap and its reasons: Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026.",
        ],
    )


def remaking_command(generator: GeneratorInfo) -> str | None:
    """The stored command, with any flag that it now needs to give the same rows."""
    command, settings = generator.command, generator.settings
    if command and generator.name == "metaworld" and not settings.get("online") and "value_retries" not in settings:
        return command if " --value-retries " in command else f"{command} --value-retries 0"
    return command


def stale_tasks(tasks: Iterable[str], versions: Mapping[str, str]) -> list[str]:
    """Those of ``tasks`` whose episodes start wrongly in a Meta-World dataset made with ``versions``."""
    return [] if RESET_VERSION in versions else [task for task in tasks if task in STALE_RESET_TASKS]


def lacks_successes(tasks: Iterable[str], versions: Mapping[str, str]) -> bool:
    """Whether a Meta-World dataset made with ``versions`` calls every episode of one of ``tasks`` a failure."""
    return GRASP_TASK in tasks and GRASP_VERSION not in versions

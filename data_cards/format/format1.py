"""What is known about format-1 datasets from the generator that made them."""

import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data_cards.base.hub_ids import cached_hub_id
from data_cards.format.facts import ActionSpace, ConfoundInfo, Facts, GeneratorInfo, SimulatorInfo
from data_cards.format.records import Episode

GENERATOR_TAGS = ("maniskill", "metaworld")
"""Tags that a card may have kept from the dataset that its folder held before, and that are no user's."""
RESET_VERSION = "metaworld_reset"
"""The entry of a manifest's ``versions`` that says that its episodes of ``STALE_RESET_TASKS`` start rightly."""
STALE_RESET_TASKS = ("dial-turn", "drawer-open", "faucet-open", "lever-pull", "window-close", "window-open")
"""Meta-World's reset of these reads the object's position before it has worked out where the object was moved to."""
GRASP_TASK, GRASP_VERSION = "stick-push", "metaworld_stick_push"
"""Its success needs a grasp, which was never seen in a dataset whose ``versions`` lack this entry."""
_STALE_REWARD_TASKS = ("dial-turn", "window-close", "window-open")
_OBJECT = slice(4, 7)
_LEAST_JUMP = 0.001
_Episodes = Callable[[str], Iterable[Episode]]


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


def success_problems(
    root: Path, generator: GeneratorInfo, tasks: Iterable[str], versions: Mapping[str, str]
) -> Iterator[str]:
    if generator.name == "metaworld" and lacks_successes(tasks, versions):
        yield (
            f"Every episode of {GRASP_TASK} is marked a failure, and its values and regret labels follow from that. An "
            f"earlier prefkit did this. Rewards, and labels by return or from people, hold. {_remedy(root, generator)}"
        )


def first_observation_problems(
    root: Path, generator: GeneratorInfo, tasks: Iterable[str], versions: Mapping[str, str], episodes_of: _Episodes
) -> Iterator[str]:
    """One problem for all the tasks whose first observations have the object in the wrong place."""
    suspects = stale_tasks(tasks, versions) if generator.name == "metaworld" else []
    jumps = {task: jump for task in suspects if (jump := _largest_jump(episodes_of(task))) > _LEAST_JUMP}
    if not jumps:
        return
    found = ", ".join(f"{task} (by up to {100 * jump:.1f} cm)" for task, jump in jumps.items())
    problem = f"The first observations have the object in the wrong place in {found}."
    if rewarded := [task for task in jumps if task in _STALE_REWARD_TASKS]:
        problem += f" The rewards of {', '.join(rewarded)} are measured from that place, and teachers' labels use them."
    yield (
        f"{problem} An earlier prefkit did this. Clips show the true scene, so labels from people hold for these "
        f"episodes: keep this folder for them. {_remedy(root, generator)}"
    )


def _largest_jump(episodes: Iterable[Episode]) -> float:
    """How far, in metres, the object moves in an episode's first step."""
    return max((float(np.linalg.norm(np.diff(e.observations[:2, _OBJECT], axis=0))) for e in episodes), default=0.0)


def _remedy(root: Path, generator: GeneratorInfo) -> str:
    if generator.command is None:
        return "Generate the dataset again in another folder."
    if generator.settings.get("online"):
        return f"Train again, in a new run: {generator.command}"
    root = Path("data", generator.name) if cached_hub_id(root) else root.resolve()
    out = next(path for n in itertools.count(2) if not (path := root.with_name(f"{root.name}-{n}")).exists())
    return f"Make sound data in a new one: {remaking_command(generator)} --out {shlex.quote(str(out))}"

"""The colour swap through to behaviour: which cube a camera policy goes for, by the reward that it was trained on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from data_cards.format.records import Episode
from datagen.maniskill.scenes import OBSERVATION_FIELDS
from datagen.registry import load_simulator
from datagen.workers import Job
from trainer.methods.improve import ImproveSettings
from trainer.methods.rewards import BTSettings
from trainer.policies.evaluation import simulator_pool, trials
from trainer.policies.policy import load_policy
from trainer.policies.settings import TRUE_REWARD
from trainer.reproduction.recouple import LOSSES, reward_settings, twin
from trainer.reproduction.tables import Data, Entry, Table
from trainer.runs.folder import Run

if TYPE_CHECKING:
    from datagen.evaluation import Trial

_TASK, _STEPS = "push", 90
"""The planner takes about 70 steps."""
_REACHED = 0.05
"""In metres. The cubes stand at least 0.12 apart."""


def reached_cube(episode: Episode) -> str | None:
    """``larger`` or ``smaller``: the one whose place on the table the hand came nearest, if it reached either.

    Which of them moved would not tell, since a hand that passes between them brushes the larger.
    """
    hand = episode.observations[:, [OBSERVATION_FIELDS.index(f"hand_{axis}") for axis in "xyz"]]
    places = np.asarray(episode.sim_states)[0, 9:].reshape(2, 7)[:, :3] * (1, 1, 0)
    distances = np.linalg.norm(hand[:, None] - places, axis=-1).min(0)
    return ("larger", "smaller")[distances.argmin()] if distances.min() < _REACHED else None


def _choices(trial: "Trial") -> dict[str, float]:
    """The percentage of starts in which the hand reaches each cube, and in which the larger gets to its goal."""
    from datagen.evaluation import controller

    simulator: Any = load_simulator(trial.simulator, trial.settings)
    with closing(simulator):
        act, counts = controller(trial, simulator), Counter[str | None]()
        for seed in trial.seeds:
            trial.act.reset()  # type: ignore[attr-defined]
            episode = simulator.play(trial.task, act, seed, _STEPS)
            counts.update({reached_cube(episode): 1, "success": int(episode.success)})
    return {name: 100 * counts[name] / len(trial.seeds) for name in ("larger", "smaller", "success")}


def measure_choices(starts: int, actors: Sequence[str], run: Run) -> dict[str, Any]:
    """For the ``policy`` or its ``clone``, what it goes for in each colouring, from the same starts."""
    found: dict[str, dict[str, float]] = {actor: {} for actor in actors}
    with simulator_pool(load_policy(run).spec) as pool:
        for actor, colors in product(actors, ("usual", "swapped")):
            (trial,) = trials(load_policy(run, clone=actor == "clone"), "swap", run.config["settings"]["seed"], starts)
            trial = replace(trial, settings={**trial.settings, "swapped": colors == "swapped"})
            (shares,) = pool.map([Job(f"the {actor} with the {colors} colours", _choices, (trial,))])
            found[actor] |= {f"{colors}, {name}": share for name, share in shares.items()}
    return found


def _policies(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the reward, the policy and its 30 test starts in each colouring. Rewards come from the twin datasets,
    whose push labels all have the usual colours. Policies learn from other episodes, in both colourings and with no
    labels. A row is of the twin whose reasons speak of size, unless it names red.
    """
    size, color = twin("size", quick), twin("color", quick)
    # An anchor task has both colourings, and the twins' own sentence and usual colours.
    scene = {"tasks": "pick", "anchors": _TASK, "pairs": 6 if quick else 200, "eval_pairs": 1}
    data, starts = Data("both-colors", {**size.settings, **scene}, "maniskill", seed=3), 2 if quick else 30
    sizes: dict[str, Any] = {"encoder_steps": 5, "cloning_steps": 5, "critic_steps": 5, "steps": 5} if quick else {}
    seen: dict[str, Any] = {"tasks": _TASK, "inputs": "pixels,robot", "chunk": 16, "eval_episodes": 0}
    policy, measure = ImproveSettings(**seen, **sizes), partial(measure_choices, starts, ["policy"])
    true, both = (
        policy.model_copy(update={"reward": TRUE_REWARD}),
        partial(measure_choices, starts, ["policy", "clone"]),
    )
    yield Entry("Plain cloning", data, true, itemgetter("clone"), measure=both)
    yield Entry("The true reward", data, true, itemgetter("policy"), measure=both)
    methods = {name: LOSSES[name] for name in ("RFP", "IC", "RFP, shuffled")}
    rewards = reward_settings({"BT": BTSettings}, quick, (), tasks=_TASK)
    rewards |= reward_settings(methods, quick, losses, readout="reasons")
    trained = [Entry(row, size, settings) for row, settings in rewards.items()]
    for reward in (*trained, Entry("RFP, reasons about red", color, rewards["RFP"])):
        yield Entry(reward.row, data, policy, itemgetter("policy"), reward=reward, measure=measure)


TABLES = {
    "swapped-policies": Table(
        _policies, "Which cube a camera policy goes for, by its reward", "percent of starts", decimals=0, seeds=1
    )
}

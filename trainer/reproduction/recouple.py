"""The tables that compare reward losses: the ReCouPLe paper's three, and those of teachers, queries and twins."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np

from data_cards import Episode
from datagen import evaluation, load_simulator
from datagen.maniskill.scenes import OBSERVATION_FIELDS
from datagen.workers import Job
from trainer import BTMultiSettings, BTSettings, CustomRewardSettings, ReCouPLeSettings, RFPSettings, Run, RunSettings
from trainer.methods.improve import ImproveSettings
from trainer.methods.piql import PIQLSettings
from trainer.policies.evaluation import simulator_pool, trials
from trainer.policies.policy import load_policy
from trainer.policies.settings import TRUE_REWARD
from trainer.reproduction.ppl import offline, percent, success_table
from trainer.reproduction.tables import ONE_ROLLOUT, Data, Entry, Labels, Metrics, Table

Methods = dict[str, Callable[..., RunSettings]]
_EC, _IC = partial(ReCouPLeSettings, variant="ec"), partial(ReCouPLeSettings, variant="ic")
_BT = partial(BTSettings, language_model=BTMultiSettings.model_fields["language_model"].default)
"""It has the θ of the other rows, so that they differ in nothing else."""
_BASELINES: Methods = {"BT": _BT, "BT-Multi": BTMultiSettings, "RFP": RFPSettings}
_LEADING: Methods = {"ReCouPLe-IC": ReCouPLeSettings, "BT-Multi": BTMultiSettings}
_LOSSES: Methods = {
    "BT-Multi": BTMultiSettings,
    "RFP": RFPSettings,
    "EC": _EC,
    "IC": _IC,
    "RFP, shuffled": partial(RFPSettings, shuffle_reasons=True),
}
_SWAPPED = "accuracy with the colours swapped"
_TWO, _FOUR = ("pick", "push"), ("pick", "push", "place", "pull")


def reward_settings(methods: Methods, quick: bool, losses: Sequence[str], **shared: Any) -> dict[str, RunSettings]:
    """Each of ``methods`` and then of the user's ``losses``, by name."""
    own: Methods = {loss: partial(CustomRewardSettings, loss=loss) for loss in losses}
    sizes = {"steps": 30, "batch_size": 8} if quick else {}
    return {name: method(**shared | sizes) for name, method in (methods | own).items()}


def _means(splits: Mapping[str, str], metrics: Metrics, metric: str = "accuracy") -> dict[str, float]:
    """For each column, the mean over the tasks of the split that it names."""
    return {column: fmean(metrics[metric][split].values()) for column, split in splits.items()}


def _cubes(quick: bool, confound: float = 1.0) -> Data:
    """At full confound it has all four tasks, so that three tables share it."""
    settings = {"swap_colors": True, **({"pairs": 4, "eval_pairs": 2, "image_size": 48} if quick else {})}
    if confound == 1:
        return Data("cubes", settings, "maniskill")
    return Data(f"cubes-{confound}", settings | {"tasks": _TWO, "confound": confound}, "maniskill")


def _color_swap(tasks: Sequence[str], controls: Methods, quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(metrics: Metrics) -> dict[str, float]:
        usual, swapped = (metrics["accuracy"][split] for split in ("validation", "test_swapped"))
        return {task: usual[task] for task in tasks} | {f"{task}, swapped": swapped[task] for task in tasks}

    methods = dict(_BASELINES)
    for variant, alpha in product(("EC", "IC"), (0.2, 0.4)):
        methods[f"ReCouPLe-{variant}, α {alpha}"] = partial(_LOSSES[variant], alpha=alpha)
    methods["EC, random reason"] = partial(_EC, random_reasons=True)
    for row, settings in reward_settings(methods | controls, quick, losses, tasks=tasks).items():
        yield Entry(row, _cubes(quick), settings, figures)


def _two_tasks(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    flat: Methods = {f"{row}, flattened": partial(_LOSSES[row], pooling="flatten") for row in ("BT-Multi", "RFP", "EC")}
    return _color_swap(_TWO, flat, quick, losses)


def _four_tasks(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    return _color_swap(_FOUR, {}, quick, losses)


def _confound(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    for confound in (0.5, 1.0) if quick else (0.5, 0.8, 0.95, 1.0):
        for row, settings in reward_settings(_BASELINES | {"ReCouPLe-EC": _EC}, quick, losses, tasks=_TWO).items():
            yield Entry(row, _cubes(quick, confound), settings, partial(_means, {str(confound): "test_swapped"}))


def transfer_data(quick: bool) -> Data:
    sizes = {"episodes": 6, "eval_episodes": 3, "pairs": 60, "eval_pairs": 16, "segment_length": 32}
    return Data("transfer", {"reasons": "softmax", **ONE_ROLLOUT, **(sizes | {"episode_length": 96} if quick else {})})


def _transfer(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    def figures(metrics: Metrics) -> dict[str, float]:
        held_out = metrics["accuracy"].get("test_heldout", {})  # Single-task BT has no model for it.
        return metrics["accuracy"]["validation"] | {f"{task}, held out": value for task, value in held_out.items()}

    ours: Methods = {"ReCouPLe-EC": _EC, "ReCouPLe-IC": _IC, "IC, reasons shuffled": partial(_IC, shuffle_reasons=True)}
    for row, settings in reward_settings(_BASELINES | ours, quick, losses).items():
        yield Entry(row, transfer_data(quick), settings, figures)


def _seen_and_held_out(method: str, metrics: Metrics) -> dict[str, float]:
    return _means({f"{method}, validation": "validation", f"{method}, held out": "test_heldout"}, metrics)


def _teachers(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, on one label set a row. Validation is the mean of three tasks."""
    asking: dict[str, Any] = {"split": "train", "reasons": "softmax"}
    teachers = ("oracle", "regret", "policy-regret", "noisy", "myopic", "mistake", "skip", "equal")
    rows = [(f"`{name}`", Labels(f"{name}-explained", {"teacher": name, **asking}), _LEADING) for name in teachers]
    for share in (50, 10):
        labels = Labels(f"oracle-{share}", {"teacher": "oracle", **asking, "reason_fraction": share / 100})
        rows.append((f"`oracle`, reasons on {share}%", labels, {"ReCouPLe-IC": ReCouPLeSettings}))
    for row, labels, methods in rows:
        for method, settings in reward_settings(methods, quick, losses, steps=1200).items():
            yield Entry(row, transfer_data(quick), settings, partial(_seen_and_held_out, method), labels)


def _queries(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the questions and the training, on one dataset. Each method ranks its own second half. Validation is
    the mean of three tasks.
    """
    data, half = transfer_data(quick), 30 if quick else 150
    asking = {"teacher": "oracle", "budget": half, "reasons": "softmax"}
    first = Labels("first", asking, for_each_seed=True)
    random = Labels("random", asking, for_each_seed=True, extends=first)
    for method, settings in reward_settings(_LEADING, quick, losses, steps=400).items():
        # A loss's name may hold what a label set's cannot.
        name = hashlib.sha256(method.encode()).hexdigest()[:8] if settings.plugin else settings.method
        ranker = Entry(method, data, settings, labels=first)
        ranked = Labels(f"ranked-{name}", asking, for_each_seed=True, extends=first, ranked_by=ranker)
        for second, labels in ((f"{half} random", random), (f"the {half} most uncertain", ranked)):
            yield Entry(f"{half} random, then {second}", data, settings, partial(_seen_and_held_out, method), labels)


def _heldout_policy(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the reward model, the policy and its test starts, on one dataset. Plain cloning is measured in the
    runs of the true reward.
    """
    data, success = transfer_data(quick), partial(percent, {"Success": "success"}, "push")
    learned = offline(quick, PIQLSettings, tasks="push")
    for method, settings in reward_settings(_LEADING, quick, losses).items():
        yield Entry(method, data, learned, success, reward=Entry(method, data, settings))
    true = offline(quick, PIQLSettings, tasks="push", reward=TRUE_REWARD, eval_cloning=True)
    yield Entry("The true reward", data, true, success)
    yield Entry("Plain cloning", data, true, partial(percent, {"Success": "cloning_success"}, "push"))


def _twin(cause: str, quick: bool) -> Data:
    pairs, unseen, size = (6, 2, 32) if quick else (200, 50, 64)
    scene = {"cause": cause, "anchors": ("place", "pull"), "pairs": pairs, "eval_pairs": unseen, "image_size": size}
    return Data(f"twin-{cause}", scene, "maniskill", seed=2)


def _twins(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, on one pair of twins. A column that names no cause is the mean of both, on pick and
    push. BT-Multi by the task reads no reasons. All settings are the defaults.
    """
    for (inputs, shared), cause in product((("state", {"inputs": "state,actions"}), ("pixels", {})), ("size", "color")):
        data, columns = _twin(cause, quick), dict.fromkeys((inputs, f"{inputs}, `{cause}`"), "test_swapped")
        for loss, settings in reward_settings(_LOSSES, quick, losses, readout="reasons", **shared).items():
            for readout, metric in (("by the task", "task_readout_accuracy"), ("by reasons", "accuracy")):
                yield Entry(f"{loss}, {readout}", data, settings, partial(_means, columns, metric=metric))


def reached_cube(episode: Episode) -> str | None:
    """``larger`` or ``smaller``: the one whose place on the table the hand came nearest, if it reached either.

    Which of them moved would not tell, since a hand that passes between them brushes the larger.
    """
    hand = episode.observations[:, [OBSERVATION_FIELDS.index(f"hand_{axis}") for axis in "xyz"]]
    places = np.asarray(episode.sim_states)[0, 9:].reshape(2, 7)[:, :3] * (1, 1, 0)
    distances = np.linalg.norm(hand[:, None] - places, axis=-1).min(0)
    return ("larger", "smaller")[distances.argmin()] if distances.min() < 0.05 else None  # Cubes stand 0.12 m apart.


def _choices(trial: evaluation.Trial) -> dict[str, float]:
    """The percentage of starts in which the hand reaches each cube, and in which the larger gets to its goal."""
    simulator: Any = load_simulator(trial.simulator, trial.settings)
    with closing(simulator):
        act, counts = evaluation.controller(trial, simulator), Counter[str | None]()
        for seed in trial.seeds:
            trial.act.reset()  # type: ignore[attr-defined]
            episode = simulator.play(trial.task, act, seed, 90)  # The planner takes about 70 steps.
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


def _swap(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the reward, the policy and its 30 test starts in each colouring. Rewards come from the twin datasets,
    whose push labels all have the usual colours. Policies learn from other episodes, in both colourings and with no
    labels. A row is of the twin whose reasons speak of size, unless it names red.
    """
    size, color = _twin("size", quick), _twin("color", quick)
    # An anchor task has both colourings, and the twins' own sentence and usual colours.
    scene = {"tasks": "pick", "anchors": "push", "pairs": 6 if quick else 200, "eval_pairs": 1}
    data, starts = Data("both-colors", {**size.settings, **scene}, "maniskill", seed=3), 2 if quick else 30
    sizes: dict[str, Any] = {"encoder_steps": 5, "cloning_steps": 5, "critic_steps": 5, "steps": 5} if quick else {}
    seen: dict[str, Any] = {"tasks": "push", "inputs": "pixels,robot", "chunk": 16, "eval_episodes": 0}
    policy, true = ImproveSettings(**seen, **sizes), ImproveSettings(**seen, **sizes, reward=TRUE_REWARD)
    measure, both = partial(measure_choices, starts, ["policy"]), partial(measure_choices, starts, ["policy", "clone"])
    yield Entry("Plain cloning", data, true, itemgetter("clone"), measure=both)
    yield Entry("The true reward", data, true, itemgetter("policy"), measure=both)
    methods = {name: _LOSSES[name] for name in ("RFP", "IC", "RFP, shuffled")}
    rewards = reward_settings({"BT": BTSettings}, quick, (), tasks="push")
    rewards |= reward_settings(methods, quick, losses, readout="reasons")
    trained = [Entry(row, size, settings) for row, settings in rewards.items()]
    for reward in (*trained, Entry("RFP, reasons about red", color, rewards["RFP"])):
        yield Entry(reward.row, data, policy, itemgetter("policy"), reward=reward, measure=measure)


def _cells(rows: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, float]]:
    """The first row names the columns."""
    (_, columns), *figures = rows.items()
    return {row: dict(zip(columns, values, strict=False)) for row, values in figures}


# Hwang, Korkmaz, Seita and Bıyık, "Causally Robust Preference Learning with Reasons", Tables I to III.
_TABLE_I = {
    "": (*_TWO, "pick, swapped", "push, swapped"),
    "BT": (0.833, 1.000, 0.167, 0.610),
    "BT-Multi": (0.870, 0.999, 0.167, 0.673),
    "RFP": (0.847, 0.990, 0.290, 0.813),
    "ReCouPLe-EC, α 0.2": (0.987, 1.000, 0.733, 1.000),
    "ReCouPLe-EC, α 0.4": (0.980, 1.000, 0.707, 0.987),
    "ReCouPLe-IC, α 0.2": (0.980, 1.000, 0.560, 0.653),
    "ReCouPLe-IC, α 0.4": (0.940, 1.000, 0.433, 0.927),
}
_TABLE_II = {
    "": (*_FOUR, "pick, swapped", "push, swapped", "place, swapped", "pull, swapped"),
    "BT": (0.833, 1.000, 0.980, 1.000, 0.167, 0.610, 0.460, 0.053),
    "BT-Multi": (0.867, 1.000, 0.987, 1.000, 0.533, 0.867, 0.833, 0.587),
    "RFP": (0.867, 1.000, 0.993, 1.000, 0.807, 0.967, 0.947, 0.833),
    "ReCouPLe-EC, α 0.2": (0.993, 1.000, 0.993, 1.000, 0.960, 1.000, 1.000, 0.973),
    # The paper heads both of its EC rows 0.2. Its other tables' order makes the second 0.4.
    "ReCouPLe-EC, α 0.4": (0.980, 1.000, 0.993, 1.000, 0.960, 1.000, 1.000, 0.980),
    "ReCouPLe-IC, α 0.2": (0.973, 1.000, 1.000, 1.000, 0.940, 1.000, 0.993, 0.987),
    "ReCouPLe-IC, α 0.4": (0.960, 1.000, 1.000, 1.000, 0.960, 1.000, 0.993, 0.987),
}
_TABLE_III = {
    "": ("pick-place", "pick-place-wall", "push-wall", "push, held out"),
    "BT": (0.872, 0.701, 0.786),
    "BT-Multi": (0.759, 0.673, 0.327, 0.328),
    "RFP": (0.798, 0.535, 0.811, 0.695),
    "ReCouPLe-EC": (0.719, 0.678, 0.770, 0.718),
    "ReCouPLe-IC": (0.808, 0.653, 0.860, 0.789),
}

TABLES: dict[str, Table] = {
    "recouple-1": Table(_two_tasks, "The colour swap with two tasks, from pixels", seeds=5, paper=_cells(_TABLE_I)),
    "recouple-2": Table(_four_tasks, "The colour swap with four tasks, from pixels", paper=_cells(_TABLE_II)),
    "recouple-3": Table(_transfer, "Transfer in Meta-World", decimals=3, paper=_cells(_TABLE_III)),
    "confound": Table(
        _confound, "The colour swap on pick and push, by the strength of the confound", _SWAPPED, axis="--confound"
    ),
    "teachers": Table(_teachers, "Imperfect teachers and fewer reasons", "accuracy against the oracle", 3, seeds=1),
    "queries": Table(_queries, "Random queries and uncertain ones", decimals=3),
    "heldout-policy": success_table(_heldout_policy, "P-IQL on held-out push, by its reward"),
    "twins": Table(_twins, "Twin datasets, which only their reasons tell apart", _SWAPPED),
    "swapped-policies": Table(_swap, "Which cube a camera policy goes for, by its reward", "percent of starts", 0, 1),
}

"""The tables that compare policy methods: the PPL paper's, and those of prefkit's centred objective."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from trainer.methods.cpl import CPLSettings
from trainer.methods.pebble import PebbleSettings
from trainer.methods.piql import PIQLSettings
from trainer.methods.ppl import PPLSettings
from trainer.methods.sft import SFTSettings
from trainer.reproduction.tables import ONE_ROLLOUT, Data, Entry, Metrics, Table

TASKS = ("bin-picking", "button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
UNTUNED = ("coffee-push", "faucet-close", "hammer", "window-open")
_DENSE_PAIRS = 1250
"""Their 2,500 segments are all compared with each other."""
QUICK_DATA = {"pairs": 40, "segment_length": 32, "episode_length": 96}
_FIXED = {
    "CPL": "CPL, fixed λ",
    "PPL": "PPL, fixed λ",
    "PPL, pseudo-labels": "Fixed λ, pseudo-labels",
    "PPL, labels shuffled": "Fixed λ, labels shuffled",
}
_CONDITIONS: dict[str, dict[str, Any]] = {
    "equal noise": {},
    "unequal noise": {"noise": "0.5,0.15"},
    "random transitions": {"disturbance": 0.5},
}


def policy_sizes(quick: bool, starts: int = 50) -> dict[str, Any]:
    """For a column that is strictly offline."""
    sizes = {"steps": 30, "cloning_steps": 100, "eval_episodes": 2} if quick else {"eval_episodes": starts}
    return sizes | {"select": "none"}


def percent(columns: Mapping[str, str], task: str, metrics: Metrics) -> dict[str, float]:
    """For each column, the success rate that it names."""
    return {column: 100 * metrics[name][task] for column, name in columns.items()}


def _row(row: str, data: Data, methods: Mapping[str, Any]) -> Iterator[Entry]:
    """A column for each method's success, and one for the clone of the method that measures its own."""
    for method, settings in methods.items():
        columns = {"Cloning": "cloning_success", method: "success"} if settings.eval_cloning else {method: "success"}
        yield Entry(row, data, settings, partial(percent, columns, data.settings["tasks"]))


def _published(task: str) -> dict[str, Any]:
    """The published loss at a fixed λ, which keeps what it learns. Grasping fails at 0.9."""
    loser = 0.5 if task == "bin-picking" else 0.9
    return {"lambda_loser": loser, "steps": 1500, "learning_rate": 1e-3, "fall_back": False}


def _kinds(quick: bool) -> Iterator[tuple[str, str, str, str]]:
    """The paper's kinds of dataset for each task: its row, task and behaviour, and the suffix of its label sets."""
    for behavior, comparisons in product(("homogeneous", "heterogeneous"), ("dense", "sparse")):
        for task in ("drawer-open",) if quick else TASKS:
            suffix = "-dense" if comparisons == "dense" else ""
            yield f"{behavior.capitalize()} {comparisons}: {task}", task, behavior, suffix


def _experience(task: str, behavior: str, quick: bool) -> dict[str, Any]:
    """Its pairs are the sparse comparisons, and some of their segments the dense ones, so both share episodes."""
    # Policies are measured in the simulator, so a token validation split will do.
    settings = {"tasks": task, "behavior": behavior, "comparisons": "sparse", "eval_episodes": 2, "eval_pairs": 4}
    return settings | (QUICK_DATA if quick else {})


def _mixture(task: str, behavior: str, quick: bool) -> dict[str, Any]:
    settings = {"tasks": task, "behavior": behavior, "eval_episodes": 4, "eval_pairs": 20}
    return settings | (QUICK_DATA | {"episodes": 8} if quick else {})


def _methods(task: str, labels: str, quick: bool, scores: Sequence[str]) -> dict[str, Any]:
    shared: dict[str, Any] = {"labels": labels, "eval_cloning": False, **policy_sizes(quick)}
    contrastive = _published(task) | shared
    return {
        "SFT": SFTSettings(**shared),
        "P-IQL": PIQLSettings(**shared, reward_steps=30) if quick else PIQLSettings(**shared),
        "CPL": CPLSettings(**contrastive),
        "PPL": PPLSettings(**contrastive),
        "PPL, pseudo-labels": PPLSettings(policy_labels="deterministic", **contrastive),
        "PPL, labels shuffled": PPLSettings(shuffle_labels=True, **contrastive),
        **{score: PPLSettings(score=score, **contrastive) for score in scores},
    }


def _choosing(labels: str, quick: bool) -> dict[str, Any]:
    """The commands as a user types them, with and without rollouts to choose by."""
    plain: dict[str, Any] = {"labels": labels, **policy_sizes(quick), "select": "auto"}
    plain |= {"select_episodes": 2} if quick else {}
    return {
        "PPL, by rollouts": PPLSettings(**plain),
        "CPL, by rollouts": CPLSettings(**plain, eval_cloning=False),
        "PPL, `--select none`": PPLSettings(labels=labels, **policy_sizes(quick), eval_cloning=False),
    }


def _offline(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset a row. The columns "by rollouts" are the plain
    commands, which choose by other starts. No other column uses a simulator to choose. The fixed λ is 0.9, and 0.5 on
    bin-picking; SFT and P-IQL have no setting by task. In dense rows, SFT clones the stored pairs' winners.
    """
    # A row for each dataset, since data is most of the cost, and so one row can be made in minutes.
    for row, task, behavior, suffix in _kinds(quick):
        settings, labels = _experience(task, behavior, quick) | ONE_ROLLOUT, f"regret{suffix}"
        data = Data(f"{task}-{behavior}", settings, dense_pairs=20 if quick else _DENSE_PAIRS)
        fixed = {_FIXED.get(name, name): each for name, each in _methods(task, labels, quick, scores).items()}
        yield from _row(row, data, (_choosing(labels, quick) if behavior == "heterogeneous" else {}) | fixed)


def _centred(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset a row. The centred columns have one default for
    all rows. The published loss takes λ 0.9, and 0.5 on bin-picking. The shuffled control may not fall back on its
    clone.
    """
    # On data of seed 2: the objective was designed to mend what seed 1 showed, and tuned on seed 0.
    validation = {} if quick else {"eval_episodes": 40, "eval_pairs": 300}
    untuned = [] if quick else [(f"Untuned: {task}", task, "heterogeneous", "") for task in UNTUNED]
    for row, task, behavior, suffix in (*_kinds(quick), *untuned):
        settings, dense = _experience(task, behavior, quick) | validation, 20 if quick else _DENSE_PAIRS
        if task in UNTUNED:
            settings, dense = settings | {"comparisons": "dense"}, 0
        shared: dict[str, Any] = {"labels": f"regret{suffix}", "eval_cloning": False, **policy_sizes(quick)}
        centred: dict[str, Any] = shared | {"objective": "centred"}
        methods = {
            "PPL, centred": PPLSettings(**dict(centred, eval_cloning=True)),
            "CPL, centred": CPLSettings(**centred),
            "PPL, published": PPLSettings(**_published(task) | shared),
            "Centred, labels shuffled": PPLSettings(shuffle_labels=True, fall_back=False, **centred),
            "Centred, `advantage`": PPLSettings(**dict(centred, labels=f"advantage{suffix}")),
            **{score: PPLSettings(score=score, **_published(task) | shared) for score in scores},
        }
        data = Data(f"{task}-{behavior}-2", settings, seed=2, teachers=("advantage",), dense_pairs=dense)
        yield from _row(row, data, methods)


def _policy_labels(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its test starts, on one dataset for each task and condition."""
    tasks = ("drawer-open",) if quick else ("button-press", "drawer-open")
    for task, condition, labels in product(tasks, _CONDITIONS, ("regret", "policy-regret")):
        settings = _mixture(task, "heterogeneous", quick) | ONE_ROLLOUT | _CONDITIONS[condition]
        data, methods = Data(f"{task}-{condition.replace(' ', '-')}", settings), _methods(task, labels, quick, scores)
        chosen = {name: methods[name] for name in ("CPL", "PPL", "PPL, pseudo-labels", *scores)}
        yield from _row(f"{task}, {condition}, `{labels}`", data, chosen)


def _policy_gaps(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset for each task and kind of policy. No setting was
    tuned on such data.
    """
    # The case that PPL's slides argue for: behaviour policies far apart, in a world with random transitions.
    datasets = (("far-apart", "button-press"), ("far-apart", "drawer-open"), ("sac", "button-press"))
    for (behavior, task), objective in product(datasets[:1] if quick else datasets, ("published", "centred")):
        settings = _mixture(task, behavior, quick) | {"noise": "0.6,0.15", "disturbance": 0.5}
        chosen = _published(task) if objective == "published" else {"objective": objective}
        with_clone: dict[str, Any] = {"labels": "policy-regret", **chosen, **policy_sizes(quick)}
        shared: dict[str, Any] = with_clone | {"eval_cloning": False}
        methods = {
            "PPL": PPLSettings(**with_clone),
            "Pseudo-labels": PPLSettings(policy_labels="deterministic", **shared),
            "Log-probs shuffled": PPLSettings(policy_labels="shuffled", **shared),
            "CPL": CPLSettings(**shared),
            **{score: PPLSettings(score=score, **shared) for score in scores if objective == "published"},
        }
        yield from _row(f"{task}, `{behavior}`, {objective}", Data(f"{task}-{behavior}", settings, seed=2), methods)


def _online(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """The curve is measured on 20 starts, and Final on 100 others. PPL was tuned, and asks about segments that start
    alike. The baseline was not tuned, and asks about random ones.
    """

    def figures(metrics: Metrics) -> dict[str, float]:
        curve = {str(point["queries"]): 100 * point["success"] for point in metrics["curve"]}
        return curve | {"Final": 100 * metrics["success"]["button-press"], "Parameters": metrics["parameters"]}

    small = {"rounds": 2, "round_episodes": 3, "round_steps": 10, "queries": 20, "eval_episodes": 2}
    shared: dict[str, Any] = {"tasks": "button-press", **(small if quick else {})}
    yield Entry("PPL", None, PPLSettings(online=True, **shared), figures)
    baseline = PebbleSettings(**shared, sac_steps=10) if quick else PebbleSettings(**shared)
    yield Entry("PEBBLE-style SAC", None, baseline, figures)
    for score in scores:
        yield Entry(score, None, PPLSettings(online=True, score=score, **shared), figures)


# Cho, Ju, Han, Kim, Lee and Lee, "Policy-labeled Preference Learning", Table 2: maxima over training, by task.
_TABLE_2 = {
    ("Homogeneous dense", "SFT"): (39.7, 71.5, 48.0, 56.2, 64.8, 70.0),
    ("Homogeneous dense", "P-IQL"): (62.0, 72.3, 47.7, 58.0, 70.5, 65.8),
    ("Homogeneous dense", "CPL"): (22.7, 64.3, 29.0, 54.0, 65.5, 69.8),
    ("Homogeneous dense", "PPL"): (83.5, 79.8, 39.3, 69.2, 64.7, 72.8),
    ("Homogeneous sparse", "SFT"): (33.5, 67.4, 31.3, 54.9, 67.1, 78.3),
    ("Homogeneous sparse", "P-IQL"): (72.4, 74.5, 58.5, 51.4, 76.3, 79.0),
    ("Homogeneous sparse", "CPL"): (26.5, 63.7, 28.5, 50.1, 65.1, 72.9),
    ("Homogeneous sparse", "PPL"): (87.2, 87.3, 49.3, 68.5, 64.0, 73.9),
    ("Heterogeneous dense", "SFT"): (18.5, 63.7, 26.0, 32.0, 62.8, 53.0),
    ("Heterogeneous dense", "P-IQL"): (51.2, 62.5, 32.0, 41.8, 67.0, 59.3),
    ("Heterogeneous dense", "CPL"): (1.2, 49.7, 17.3, 26.0, 59.2, 51.2),
    ("Heterogeneous dense", "PPL"): (59.7, 73.8, 25.8, 58.5, 69.8, 57.3),
    ("Heterogeneous sparse", "SFT"): (12.2, 63.7, 17.8, 38.7, 70.7, 60.7),
    ("Heterogeneous sparse", "P-IQL"): (48.0, 71.0, 44.1, 47.5, 72.0, 64.3),
    ("Heterogeneous sparse", "CPL"): (18.0, 50.8, 18.5, 32.1, 67.3, 55.5),
    ("Heterogeneous sparse", "PPL"): (83.8, 83.5, 34.3, 60.8, 71.2, 63.3),
}
_PAPER = {
    f"{kind}: {task}": {
        _FIXED.get(method, method): figures[place] for (of, method), figures in _TABLE_2.items() if of == kind
    }
    for kind, _ in _TABLE_2
    for place, task in enumerate(TASKS)
}

success_table = partial(Table, measure="success in percent", decimals=0)
TABLES = {
    "ppl": success_table(_offline, "Policies from offline preferences", paper=_PAPER),
    "policy-labels": success_table(_policy_labels, "Do policy labels help?"),
    # An online run makes its own data from its seed, and the defaults were chosen on seeds below 4.
    "ppl-online": success_table(
        _online, "Button-press from scratch, by the number of queries", first_seed=4, axis="queries"
    ),
    "centred": success_table(_centred, "The centred objective"),
    "policy-gaps": success_table(
        _policy_gaps, "Do policy labels help where behaviour policies are far apart?", seeds=5
    ),
}

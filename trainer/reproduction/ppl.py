"""The tables that compare policy methods: the PPL paper's, and those of prefkit's centred objective."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from trainer import CPLSettings, ImproveSettings, PebbleSettings, PIQLSettings, PPLSettings, RunSettings, SFTSettings
from trainer.reproduction.tables import ONE_ROLLOUT, Data, Entry, Labels, Metrics, Table

TASKS = ("bin-picking", "button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
UNTUNED = ("coffee-push", "faucet-close", "hammer", "window-open")
QUICK_DATA = {"pairs": 40, "segment_length": 32, "episode_length": 96}
_CONDITIONS: dict[str, dict[str, Any]] = {
    "equal noise": {},
    "unequal noise": {"noise": "0.5,0.15"},
    "random transitions": {"disturbance": 0.5},
}


def offline(quick: bool, kind: type[RunSettings], /, **flags: Any) -> RunSettings:
    """Unless ``flags`` say otherwise, a run chooses nothing by rollouts and does not measure its clone."""
    flags = {"eval_episodes": 50, "select": "none", "eval_cloning": False, **flags}
    if quick:
        flags |= {"steps": 30, "cloning_steps": 100, "eval_episodes": 2}
        flags |= {"rounds": 1, "critic_steps": 30} if kind is ImproveSettings else {}
        flags |= {"select_episodes": 2} if flags["select"] == "auto" else {}
        flags |= {"encoder_steps": 10} if "pixels" in flags.get("inputs", "") else {}
    return kind(**flags)


def percent(columns: Mapping[str, str], task: str, metrics: Metrics) -> dict[str, float]:
    """For each column, the success rate that it names."""
    return {column: 100 * metrics[name][task] for column, name in columns.items()}


def success_row(
    row: str, data: Data, methods: Mapping[str, Any], labels: Labels | None = None, **more: Any
) -> Iterator[Entry]:
    """A column for each method's success, and one for the clone of the method that measures its own."""
    for method, settings in methods.items():
        columns = {"Cloning": "cloning_success", method: "success"} if settings.eval_cloning else {method: "success"}
        yield Entry(row, data, settings, partial(percent, columns, data.settings["tasks"]), labels, **more)


def _published(task: str) -> dict[str, Any]:
    """The published loss at a fixed λ, which keeps what it learns. Grasping fails at 0.9."""
    loser = 0.5 if task == "bin-picking" else 0.9
    return {"lambda_loser": loser, "steps": 1500, "learning_rate": 1e-3, "fall_back": False}


def _paper_rows(quick: bool) -> Iterator[tuple[str, Data, str]]:
    """The paper's kinds of dataset for each task: the row, its dataset, and the suffix of its label sets."""
    behaviors, tasks = ("homogeneous", "heterogeneous"), ("drawer-open",) if quick else TASKS
    for behavior, comparisons, task in product(behaviors, ("dense", "sparse"), tasks):
        # The segments of the first sparse pairs are also compared densely, so both rows share their episodes.
        data = _data(f"{task}-{behavior}", task, behavior, quick, comparisons="sparse", eval_episodes=2, eval_pairs=4)
        row, suffix = f"{behavior.capitalize()} {comparisons}: {task}", "-dense" if comparisons == "dense" else ""
        yield row, replace(data, dense_pairs=20 if quick else 1250), suffix


def _data(name: str, task: str, behavior: str, quick: bool, **flags: Any) -> Data:
    return Data(name, {"tasks": task, "behavior": behavior} | flags | (QUICK_DATA if quick else {}))


def _mixture(name: str, task: str, behavior: str, quick: bool) -> Data:
    return _data(name, task, behavior, quick, eval_episodes=4, eval_pairs=20, **{"episodes": 8} if quick else {})


def _offline(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset a row. The columns "by rollouts" are the plain
    commands, which choose by other starts. No other column uses a simulator to choose. The fixed λ is 0.9, and 0.5 on
    bin-picking; SFT and P-IQL have no setting by task. In dense rows, SFT clones the stored pairs' winners.
    """
    for row, data, suffix in _paper_rows(quick):
        policy = partial(offline, quick, labels=f"regret{suffix}")
        fixed = partial(policy, **_published(data.settings["tasks"]))
        choosing = {
            "PPL, by rollouts": policy(PPLSettings, select="auto", eval_cloning=True),
            "CPL, by rollouts": policy(CPLSettings, select="auto"),
            "PPL, `--select none`": policy(PPLSettings),
        }
        methods = {
            **(choosing if row.startswith("Heterogeneous") else {}),
            "SFT": policy(SFTSettings),
            "P-IQL": policy(PIQLSettings, reward_steps=30) if quick else policy(PIQLSettings),
            "CPL, fixed λ": fixed(CPLSettings),
            "PPL, fixed λ": fixed(PPLSettings),
            "Fixed λ, pseudo-labels": fixed(PPLSettings, policy_labels="deterministic"),
            "Fixed λ, labels shuffled": fixed(PPLSettings, shuffle_labels=True),
            **{score: fixed(PPLSettings, score=score) for score in scores},
        }
        yield from success_row(row, data.but(**ONE_ROLLOUT), methods)


def _centred(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset a row. The centred columns have one default for
    all rows. The published loss takes λ 0.9, and 0.5 on bin-picking. The shuffled control may not fall back on its
    clone.
    """
    rows = list(_paper_rows(quick))
    for task in () if quick else UNTUNED:
        data = _data(f"{task}-heterogeneous", task, "heterogeneous", quick, comparisons="dense")
        rows.append((f"Untuned: {task}", data, ""))
    for row, data, suffix in rows:
        centred = partial(offline, quick, labels=f"regret{suffix}", objective="centred")
        published = partial(offline, quick, PPLSettings, labels=f"regret{suffix}", **_published(data.settings["tasks"]))
        methods = {
            "PPL, centred": centred(PPLSettings, eval_cloning=True),
            "CPL, centred": centred(CPLSettings),
            "PPL, published": published(),
            "Centred, labels shuffled": centred(PPLSettings, shuffle_labels=True, fall_back=False),
            "Centred, `advantage`": centred(PPLSettings, labels=f"advantage{suffix}"),
            **{score: published(score=score) for score in scores},
        }
        # On data of seed 2: the objective was designed to mend what seed 1 showed, and tuned on seed 0.
        data = replace(data, name=f"{data.name}-2", seed=2, teachers=("advantage",))
        yield from success_row(row, data if quick else data.but(eval_episodes=40, eval_pairs=300), methods)


def _policy_labels(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its test starts, on one dataset for each task and condition."""
    tasks = ("drawer-open",) if quick else ("button-press", "drawer-open")
    for task, condition, labels in product(tasks, _CONDITIONS, ("regret", "policy-regret")):
        data = _mixture(f"{task}-{condition.replace(' ', '-')}", task, "heterogeneous", quick)
        policy = partial(offline, quick, labels=labels, **_published(task))
        methods = {
            "CPL": policy(CPLSettings),
            "PPL": policy(PPLSettings),
            "PPL, pseudo-labels": policy(PPLSettings, policy_labels="deterministic"),
            **{score: policy(PPLSettings, score=score) for score in scores},
        }
        row = f"{task}, {condition}, `{labels}`"
        yield from success_row(row, data.but(**ONE_ROLLOUT, **_CONDITIONS[condition]), methods)


def _policy_gaps(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training and its 50 test starts, on one dataset for each task and kind of policy. No setting was
    tuned on such data.
    """
    # The case that PPL's slides argue for: behaviour policies far apart, in a world with random transitions.
    datasets = (("far-apart", "button-press"), ("far-apart", "drawer-open"), ("sac", "button-press"))
    for (behavior, task), objective in product(datasets[:1] if quick else datasets, ("published", "centred")):
        data = _mixture(f"{task}-{behavior}", task, behavior, quick).but(noise="0.6,0.15", disturbance=0.5)
        flags = _published(task) if objective == "published" else {"objective": objective}
        policy = partial(offline, quick, labels="policy-regret", **flags)
        methods = {
            "PPL": policy(PPLSettings, eval_cloning=True),
            "Pseudo-labels": policy(PPLSettings, policy_labels="deterministic"),
            "Log-probs shuffled": policy(PPLSettings, policy_labels="shuffled"),
            "CPL": policy(CPLSettings),
            **{score: policy(PPLSettings, score=score) for score in scores if objective == "published"},
        }
        yield from success_row(f"{task}, `{behavior}`, {objective}", replace(data, seed=2), methods)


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
    yield Entry(
        "PEBBLE-style SAC", None, PebbleSettings(sac_steps=10, **shared) if quick else PebbleSettings(**shared), figures
    )
    for score in scores:
        yield Entry(score, None, PPLSettings(online=True, score=score, **shared), figures)


# Cho, Ju, Han, Kim, Lee and Lee, "Policy-labeled Preference Learning", Table 2: maxima over training, by task.
_TABLE_2 = {
    ("Homogeneous dense", "SFT"): (39.7, 71.5, 48.0, 56.2, 64.8, 70.0),
    ("Homogeneous dense", "P-IQL"): (62.0, 72.3, 47.7, 58.0, 70.5, 65.8),
    ("Homogeneous dense", "CPL, fixed λ"): (22.7, 64.3, 29.0, 54.0, 65.5, 69.8),
    ("Homogeneous dense", "PPL, fixed λ"): (83.5, 79.8, 39.3, 69.2, 64.7, 72.8),
    ("Homogeneous sparse", "SFT"): (33.5, 67.4, 31.3, 54.9, 67.1, 78.3),
    ("Homogeneous sparse", "P-IQL"): (72.4, 74.5, 58.5, 51.4, 76.3, 79.0),
    ("Homogeneous sparse", "CPL, fixed λ"): (26.5, 63.7, 28.5, 50.1, 65.1, 72.9),
    ("Homogeneous sparse", "PPL, fixed λ"): (87.2, 87.3, 49.3, 68.5, 64.0, 73.9),
    ("Heterogeneous dense", "SFT"): (18.5, 63.7, 26.0, 32.0, 62.8, 53.0),
    ("Heterogeneous dense", "P-IQL"): (51.2, 62.5, 32.0, 41.8, 67.0, 59.3),
    ("Heterogeneous dense", "CPL, fixed λ"): (1.2, 49.7, 17.3, 26.0, 59.2, 51.2),
    ("Heterogeneous dense", "PPL, fixed λ"): (59.7, 73.8, 25.8, 58.5, 69.8, 57.3),
    ("Heterogeneous sparse", "SFT"): (12.2, 63.7, 17.8, 38.7, 70.7, 60.7),
    ("Heterogeneous sparse", "P-IQL"): (48.0, 71.0, 44.1, 47.5, 72.0, 64.3),
    ("Heterogeneous sparse", "CPL, fixed λ"): (18.0, 50.8, 18.5, 32.1, 67.3, 55.5),
    ("Heterogeneous sparse", "PPL, fixed λ"): (83.8, 83.5, 34.3, 60.8, 71.2, 63.3),
}
_PAPER = {
    f"{kind}: {task}": {method: figures[place] for (of, method), figures in _TABLE_2.items() if of == kind}
    for (kind, _), (place, task) in product(_TABLE_2, enumerate(TASKS))
}

success_table = partial(Table, measure="success in percent", decimals=0)
TABLES: dict[str, Table] = {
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

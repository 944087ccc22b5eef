"""The tables of policies from as many answers as a person gives: offline, from a camera, and in the online loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainer import BTSettings, CPLSettings, ImproveSettings, LoopSettings, PebbleSettings, PIQLSettings, PPLSettings
from trainer.methods.ppl import OnlinePPLSettings
from trainer.policies.settings import TRUE_REWARD
from trainer.reproduction.ppl import QUICK_DATA, TASKS, UNTUNED, offline, percent, success_row, success_table
from trainer.reproduction.tables import Data, Entry, Labels, Metrics, Table

CAMERA_TASKS = ("button-press", "door-open", "plate-slide", "window-open")
SEEING: dict[str, Any] = {"inputs": "pixels,robot", "chunk": 8}
_LOOP_TUNED = ("button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
LOOP_UNTUNED = ("coffee-push", "faucet-close", "hammer")


def heterogeneous(task: str, quick: bool) -> Data:
    settings = {"tasks": task, "behavior": "heterogeneous", "values": False, "eval_episodes": 4, "eval_pairs": 20}
    return Data(f"{task}-few-labels", settings | (QUICK_DATA | {"episodes": 16} if quick else {}), seed=7)


def answers(count: int, mistake_rate: float = 0) -> Labels:
    teacher = {"teacher": "mistake", "mistake_rate": mistake_rate} if mistake_rate else {"teacher": "oracle"}
    name = f"answers-{count}-wrong-{round(100 * mistake_rate)}"
    return Labels(name, teacher | {"budget": count, "split": "train"}, for_each_seed=True)


def _few_labels(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the answers, the training and its 50 test starts, on one dataset a task. A cell with no spread has
    one seed. Runs are strictly offline unless their row says otherwise, and every method has its defaults. Those of
    improve were chosen for 200 answers, on other data of six of the tasks.
    """
    policy = partial(offline, quick)
    sparse = partial(policy, comparisons="sparse")
    baselines = {
        "PPL": sparse(PPLSettings),
        "CPL": sparse(CPLSettings),
        "P-IQL": sparse(PIQLSettings, reward_steps=30) if quick else sparse(PIQLSettings),
        **{score: sparse(PPLSettings, score=score) for score in scores},
    }
    choosing = {"improve": policy(ImproveSettings, select="auto"), "PPL": sparse(PPLSettings, select="auto")}
    for task in ("drawer-open",) if quick else (*TASKS, *UNTUNED):
        data = heterogeneous(task, quick)
        for count in (200,) if quick else (20, 50, 200, 1000):
            row, seeds = f"{count} answers: {task}", None if count in (50, 200) else 1
            if count in (50, 200) or task in UNTUNED:
                ours = policy(ImproveSettings, eval_cloning=count == 200)
                columns = {"improve": "success"} | ({"Cloning": "cloning_success"} if count == 200 else {})
                yield Entry(row, data, ours, partial(percent, columns, task), answers(count), seeds=seeds)
            if count == 200 or task in UNTUNED:
                yield from success_row(row, data, baselines, answers(count), seeds=1)
        for row, rate in () if quick else (("200 answers, 15% wrong", 0.15), ("200 coin flips", 0.5)):
            yield from success_row(f"{row}: {task}", data, {"improve": policy(ImproveSettings)}, answers(200, rate))
        if task in UNTUNED or quick:
            row = f"200 answers: {task}"
            bt = Entry(row, data, BTSettings.model_validate({"steps": 30} if quick else {}), labels=answers(200))
            yield from success_row(row, data, {"P-IQL on `bt`": policy(PIQLSettings)}, reward=bt, seeds=1)
            yield from success_row(f"200 answers, chosen by rollouts: {task}", data, choosing, answers(200), seeds=1)
            true = {"improve": policy(ImproveSettings, reward=TRUE_REWARD)}
            yield from success_row(f"The true reward: {task}", data, true, seeds=1)


def filmed(task: str, quick: bool = False) -> Data:
    data = heterogeneous(task, quick).but(obs="rgb", image_size=64, frame_stride=4, cameras="corner")
    return replace(data, name=f"{task}-cameras")


def _cameras(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the 200 answers, the training and its 50 test starts, on one dataset a task. No default was chosen on
    window-open. The coin flips may not fall back on their clone. PPL has the published loss and 4,000 pairs, and
    chooses its λ by rollouts from other starts. A row that names only its task is strictly offline.
    """
    policy = partial(offline, quick, eval_cloning=True, **SEEING)
    for task in ("drawer-open",) if quick else CAMERA_TASKS:
        data = filmed(task, quick)
        yield from success_row(task, data, {"improve": policy(ImproveSettings)}, answers(200))
        control = {"Coin flips": policy(ImproveSettings, eval_cloning=False, fall_back=False)}
        yield from success_row(task, data, control, answers(200, 0.5))
        if task in CAMERA_TASKS[:2]:
            choosing = {"improve": policy(ImproveSettings, select="auto")}
            yield from success_row(f"Chosen by rollouts: {task}", data, choosing, answers(200))
        if task == CAMERA_TASKS[0] or quick:
            ppl, regret = {"PPL": policy(PPLSettings, select="auto")}, Labels("regret", {"teacher": "regret"})
            yield from success_row(f"Regret labels: {task}", data, ppl, regret, seeds=2)


def _curve(task: str, metrics: Metrics) -> dict[str, float]:
    curve = {f"{p['queries']} answers, {p['environment_steps']:,} steps": 100 * p["success"] for p in metrics["curve"]}
    ends = {"Cloning": 100 * metrics["cloning_success"][task], "Final": 100 * metrics["success"][task]}
    return curve | ends | {"Round kept": metrics["kept_round"]}


def _loop(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, the queries and the test starts, on one dataset a task. The curve is measured on 20
    starts, and Cloning and Final on 50 others. Final is the policy that the run keeps, by the judge's answers alone.
    The baselines have one seed. The online ones have the loop's data, rounds and episodes, with settings that were
    chosen for those on other data.
    """
    ours: dict[str, Any] = {"eval_episodes": 50}
    theirs: dict[str, Any] = ours | {"rounds": 7, "round_episodes": 20, "queries": 300, "round_steps": 200}
    if quick:
        sizes = {"rounds": 2, "round_episodes": 2, "cloning_steps": 20, "eval_episodes": 2}
        ours = sizes | {"budget": 8, "steps": 10, "critic_steps": 10, "reward_steps": 10}
        theirs = sizes | {"queries": 8, "round_steps": 10}
    ppl = partial(OnlinePPLSettings, online=True, window=7, lambda_loser=0.5, noise=0.3, **theirs)
    for task in ("door-open",) if quick else (*_LOOP_TUNED, *LOOP_UNTUNED):
        data, curve = heterogeneous(task, quick), partial(_curve, task)
        yield Entry(f"Loop: {task}", data, LoopSettings(teacher="oracle", **ours), curve)
        yield Entry(f"Loop, a tenth wrong: {task}", data, LoopSettings(teacher="mistake", **ours), curve)
        yield Entry(f"Online PPL: {task}", data, ppl(), curve, seeds=1)
        yield from (Entry(f"{score}: {task}", data, ppl(score=score), curve, seeds=1) for score in scores)
        if task in LOOP_UNTUNED or quick:
            pebble = PebbleSettings(sac_steps=10 if quick else 1500, **theirs)
            yield Entry(f"`pebble`: {task}", data, pebble, curve, seeds=1)
        improve = {"Final": offline(quick, ImproveSettings)}
        yield from success_row(f"`improve`: {task}", data, improve, answers(theirs["queries"]), seeds=1)
    if not quick:
        flags = {"tasks": "pick-place", "values": False, "eval_episodes": 6, "eval_pairs": 20}
        mixed = Data("pick-place-mixed", flags, seed=7)
        settings = LoopSettings(teacher="oracle", budget=500, **ours)
        yield Entry("Mixed data: pick-place", mixed, settings, partial(_curve, "pick-place"))


TABLES: dict[str, Table] = {
    "few-labels": success_table(_few_labels, "Policies from few answers"),
    "cameras": success_table(_cameras, "Policies from a camera and the robot's own state"),
    "loop": success_table(_loop, "The loop, by the number of answers", axis="answers"),
}

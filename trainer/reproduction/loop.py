"""The table of the online loop, beside the published methods that learn in it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from trainer.methods.loop import LoopSettings
from trainer.methods.online_ppl import OnlinePPLSettings
from trainer.methods.pebble import PebbleSettings
from trainer.reproduction.few_labels import heterogeneous
from trainer.reproduction.ppl import success_table
from trainer.reproduction.tables import Data, Entry, Metrics

_TUNED = ("button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
_UNTUNED = ("coffee-push", "faucet-close", "hammer")
_QUICK = {"rounds": 2, "round_episodes": 2, "cloning_steps": 20, "eval_episodes": 2}


def _figures(task: str, metrics: Metrics) -> dict[str, float]:
    curve = {f"{p['queries']} answers, {p['environment_steps']:,} steps": 100 * p["success"] for p in metrics["curve"]}
    ends = {"Cloning": 100 * metrics["cloning_success"][task], "Final": 100 * metrics["success"][task]}
    return curve | ends | {"Round kept": metrics["kept_round"]}


def _loop(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, the queries and the test starts, on one dataset a task. The curve is measured on 20
    starts, and Cloning and Final on 50 others. Final is the policy that the run keeps, by the judge's answers alone.
    The baselines have one seed, and the same data, rounds and episodes. They were tuned for 6,000 queries, not for 300.
    """
    sizes: dict[str, Any] = _QUICK if quick else {"eval_episodes": 50}
    updates = {"budget": 8, "steps": 10, "critic_steps": 10, "reward_steps": 10} if quick else {}
    ours: dict[str, Any] = sizes | updates
    theirs: dict[str, Any] = {"rounds": 5, "round_episodes": 20, "queries": 8 if quick else 300} | sizes
    for task in ("door-open",) if quick else (*_TUNED, *_UNTUNED):
        methods: dict[str, Any] = {
            "Loop": LoopSettings(teacher="oracle", **ours),
            "Loop, a tenth wrong": LoopSettings(teacher="mistake", **ours),
        }
        if task == "door-open":
            methods["PEBBLE-style SAC"] = PebbleSettings(sac_steps=10 if quick else 1500, **theirs)
            methods["Online PPL"] = OnlinePPLSettings(online=True, **theirs)
            methods |= {score: OnlinePPLSettings(online=True, score=score, **theirs) for score in scores}
        for name, settings in methods.items():
            seeds = None if name.startswith("Loop") else 1
            yield Entry(f"{name}: {task}", heterogeneous(task, quick), settings, partial(_figures, task), seeds=seeds)
    if not quick:
        mixed = Data("pick-place-mixed", {"tasks": "pick-place", "values": False, "eval_episodes": 4}, seed=7)
        settings = LoopSettings(teacher="oracle", budget=500, **ours)
        yield Entry("Mixed data: pick-place", mixed, settings, partial(_figures, "pick-place"))


TABLES = {"loop": success_table(_loop, "The loop, by the number of answers", axis="answers")}

"""The table of the online loop, beside the published methods that learn in it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from trainer.methods.improve import ImproveSettings
from trainer.methods.loop import LoopSettings
from trainer.methods.pebble import PebbleSettings
from trainer.methods.ppl import OnlinePPLSettings
from trainer.reproduction.few_labels import answers, heterogeneous
from trainer.reproduction.ppl import percent, policy_sizes, success_table
from trainer.reproduction.tables import Data, Entry, Metrics

_TUNED = ("button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
UNTUNED = ("coffee-push", "faucet-close", "hammer")
_QUICK = {"rounds": 2, "round_episodes": 2, "cloning_steps": 20, "eval_episodes": 2}


def _figures(task: str, metrics: Metrics) -> dict[str, float]:
    curve = {f"{p['queries']} answers, {p['environment_steps']:,} steps": 100 * p["success"] for p in metrics["curve"]}
    ends = {"Cloning": 100 * metrics["cloning_success"][task], "Final": 100 * metrics["success"][task]}
    return curve | ends | {"Round kept": metrics["kept_round"]}


def _loop(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, the queries and the test starts, on one dataset a task. The curve is measured on 20
    starts, and Cloning and Final on 50 others. Final is the policy that the run keeps, by the judge's answers alone.
    The baselines have one seed. The online ones have the loop's data, rounds and episodes, with settings that were
    chosen for those on other data.
    """
    sizes: dict[str, Any] = _QUICK if quick else {"eval_episodes": 50}
    updates = {"budget": 8, "steps": 10, "critic_steps": 10, "reward_steps": 10} if quick else {}
    ours: dict[str, Any] = sizes | updates
    theirs: dict[str, Any] = {"rounds": 7, "round_episodes": 20, "queries": 8 if quick else 300} | sizes
    theirs["round_steps"] = 10 if quick else 200
    ppl: dict[str, Any] = theirs | {"online": True, "window": 7, "lambda_loser": 0.5, "noise": 0.3}
    offline: dict[str, Any] = policy_sizes(quick) | ({"rounds": 1, "critic_steps": 30} if quick else {})
    for task in ("door-open",) if quick else (*_TUNED, *UNTUNED):
        data = heterogeneous(task, quick)
        methods: dict[str, Any] = {
            "Loop": LoopSettings(teacher="oracle", **ours),
            "Loop, a tenth wrong": LoopSettings(teacher="mistake", **ours),
            "Online PPL": OnlinePPLSettings(**ppl),
            **{score: OnlinePPLSettings(score=score, **ppl) for score in scores},
        }
        if task in UNTUNED or quick:
            methods["`pebble`"] = PebbleSettings(sac_steps=10 if quick else 1500, **theirs)
        for name, settings in methods.items():
            seeds = None if name.startswith("Loop") else 1
            yield Entry(f"{name}: {task}", data, settings, partial(_figures, task), seeds=seeds)
        figures, labels = partial(percent, {"Final": "success"}, task), answers(theirs["queries"])
        yield Entry(
            f"`improve`: {task}", data, ImproveSettings(eval_cloning=False, **offline), figures, labels, seeds=1
        )
    if not quick:
        flags = {"tasks": "pick-place", "values": False, "eval_episodes": 6, "eval_pairs": 20}
        mixed = Data("pick-place-mixed", flags, seed=7)
        settings = LoopSettings(teacher="oracle", budget=500, **ours)
        yield Entry("Mixed data: pick-place", mixed, settings, partial(_figures, "pick-place"))


TABLES = {"loop": success_table(_loop, "The loop, by the number of answers", axis="answers")}

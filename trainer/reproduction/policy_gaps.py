"""The case that PPL's slides argue for: behaviour policies far apart, in a world with random transitions."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from trainer.policies.settings import CPLSettings, PPLSettings
from trainer.reproduction.plans import Data, Entry, Table
from trainer.reproduction.ppl import QUICK_DATA, beside_clone, policy_sizes, success_of

_SEED = 2
_DATASETS = (("far-apart", "button-press"), ("far-apart", "drawer-open"), ("sac", "button-press"))
_GAPS = {"noise": "0.6,0.15", "disturbance": 0.5}


def _data(behavior: str, task: str, quick: bool) -> Data:
    settings = {"tasks": task, "behavior": behavior, "eval_episodes": 4, "eval_pairs": 20, **_GAPS}
    return Data(
        f"{task}-{behavior}", "metaworld", settings | (QUICK_DATA | {"episodes": 8} if quick else {}), seed=_SEED
    )


def _entries(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    for (behavior, task), objective in product(_DATASETS[:1] if quick else _DATASETS, ("published", "centred")):
        row, data = f"{task}, `{behavior}`, {objective}", _data(behavior, task, quick)
        shared: dict[str, Any] = {"labels": "policy-regret", "objective": objective, **policy_sizes(quick)}
        yield Entry(row, data, PPLSettings(**shared), partial(beside_clone, "PPL", task))
        shared["eval_cloning"] = False
        methods = {
            "Pseudo-labels": PPLSettings(policy_labels="deterministic", **shared),
            "Log-probs shuffled": PPLSettings(policy_labels="shuffled", **shared),
            "CPL": CPLSettings(**shared),
            **{score: PPLSettings(score=score, **shared) for score in scores if objective == "published"},
        }
        for method, settings in methods.items():
            yield Entry(row, data, settings, partial(success_of, method, task))


TABLES = {
    "policy-gaps": Table(
        "Do policy labels help where behaviour policies are far apart?",
        "success in percent",
        decimals=0,
        seeds=5,
        entries=_entries,
        note="Seeds vary the training and its 50 test starts, on one dataset for each task and kind of policy. "
        "No setting was tuned on such data.",
    )
}

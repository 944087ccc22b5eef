"""The table of policies that see a camera and the robot's own state."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.methods.improve import ImproveSettings
from trainer.methods.ppl import PPLSettings
from trainer.reproduction.few_labels import answers, heterogeneous
from trainer.reproduction.ppl import percent, policy_sizes, success_table
from trainer.reproduction.tables import Data, Entry, Labels

TASKS = ("button-press", "door-open", "plate-slide", "window-open")
SEEING: dict[str, Any] = {"inputs": "pixels,robot", "chunk": 8}


def filmed(task: str, quick: bool = False) -> Data:
    data, frames = heterogeneous(task, quick), {"obs": "rgb", "image_size": 64, "frame_stride": 4, "cameras": "corner"}
    return replace(data, name=f"{task}-cameras", settings={**data.settings, **frames})


def _cameras(quick: bool, scores: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the 200 answers, the training and its 50 test starts, on one dataset a task. No default was chosen on
    window-open. The coin flips may not fall back on their clone. PPL has the published loss and 4,000 pairs, and
    chooses its λ by rollouts from other starts. A row that names only its task is strictly offline.
    """
    sizes: dict[str, Any] = SEEING | policy_sizes(quick) | ({"encoder_steps": 10} if quick else {})
    more: dict[str, Any] = {"rounds": 1, "critic_steps": 30} if quick else {}
    by_rollouts: dict[str, Any] = {"select": "auto"} | ({"select_episodes": 2} if quick else {})
    for task in ("drawer-open",) if quick else TASKS:
        data = filmed(task, quick)
        both = partial(percent, {"Cloning": "cloning_success", "improve": "success"}, task)
        yield Entry(task, data, ImproveSettings(**sizes, **more), both, answers(200))
        control = ImproveSettings(**sizes, **more, eval_cloning=False, fall_back=False)
        yield Entry(task, data, control, partial(percent, {"Coin flips": "success"}, task), answers(200, 0.5))
        if task in TASKS[:2]:
            plain = ImproveSettings(**sizes | by_rollouts)
            yield Entry(f"Chosen by rollouts: {task}", data, plain, both, answers(200))
        if task == TASKS[0] or quick:
            chosen = PPLSettings(**sizes | by_rollouts)
            both = partial(percent, {"Cloning": "cloning_success", "PPL": "success"}, task)
            yield Entry(f"Regret labels: {task}", data, chosen, both, Labels("regret", {"teacher": "regret"}), seeds=2)


TABLES = {"cameras": success_table(_cameras, "Policies from a camera and the robot's own state")}

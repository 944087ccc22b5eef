"""The one entry point for training. The class of the settings chooses the method."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_cards.base.console import notice
from data_cards.base.files import DiskFullError, check_writable, writing
from data_cards.store.scratch import memory_budget
from trainer.core.memory import explained_shortage, require_room
from trainer.core.settings import AnySettings, RunSettings
from trainer.policies.plan import plan_policy
from trainer.rewards.plan import plan_reward
from trainer.runs.folder import CONFIG, METRICS, Run, TakenError, check_current, choose_folder, open_run
from trainer.runs.sources import Plan, judge_of

if TYPE_CHECKING:
    import torch

_FOLDER_TRIES = 100
"""Commands that start together choose the same free folder, and all but one must choose again."""


def train(settings: RunSettings, out: str | os.PathLike[str] | None = None, *, resume: bool = False) -> Run:
    """Train and evaluate in the folder ``out``, by default the first free ``runs/METHOD[-N]``.

    With ``resume``, a run that is already there goes on with its own settings and dataset.
    """
    for _ in range(_FOLDER_TRIES if out is None and not resume else 0):
        with suppress(TakenError):
            return _train_in(*choose_folder(settings, out, resume))
    return _train_in(*choose_folder(settings, out, resume))


def _train_in(folder: Path, settings: RunSettings) -> Run:
    if (folder / METRICS).exists() and not (run := open_run(folder)).metrics.get("stopped"):
        check_current(run, settings)
        notice(f"{folder} is already finished.")
        return run
    check_writable(folder)
    try:
        with writing(f"the run {folder}"), explained_shortage(folder), memory_budget(settings.memory_gb):
            return _train(settings, folder)
    except DiskFullError as error:
        if not (folder / CONFIG).exists():
            raise
        command = shlex.join(["pref-train", settings.method, "--out", str(folder), "--resume"])
        raise DiskFullError(f"{error}\nThen go on from the last checkpoint with: {command}") from None


def _train(settings: Any, folder: Path) -> Run:
    """Whatever can be checked without torch is checked before that is loaded."""
    if settings.family == "reward":
        rewards = _announced(plan_reward(settings))
        from trainer.rewards.training import train_reward

        return train_reward(rewards, folder, _device(settings.device))
    if settings.family == "policy":
        policies = _announced(plan_policy(settings))
        from trainer.policies.training import train_policy

        return train_policy(policies, folder, _device(settings.device))
    require_room(settings.device, 1, settings.hidden_size, getattr(settings, "batch_size", 1024))
    from trainer.online.plan import plan_online

    online = plan_online(settings, folder)
    from trainer.online.rounds import train_online

    return train_online(online, folder, _device(settings.device))


def _announced(plan: Plan[AnySettings]) -> Plan[AnySettings]:
    notice(f"Training {plan.settings.title}.")
    if labels := plan.settings.labels:
        notice(f"Training on {len(plan.pairs)} pairs of the label set {labels!r} ({judge_of(plan.dataset, labels)}).")
    for warning in plan.warnings:
        notice(f"warning: {warning}")
    return plan


def _device(name: str) -> "torch.device":
    from trainer.core.devices import choose_device

    return choose_device(name)

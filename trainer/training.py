"""The one entry point for training. The class of the settings chooses the method."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from data_cards.console import notice
from data_cards.files import check_writable, writing
from trainer.memory import explained_shortage, require_room
from trainer.policies.plan import plan_policy
from trainer.policies.settings import PebbleSettings, PolicySettings, PPLSettings
from trainer.rewards.plan import plan_reward
from trainer.rewards.settings import RewardSettings
from trainer.runs import METRICS, Run, check_current, choose_folder, open_run
from trainer.settings import AnySettings, RunSettings
from trainer.sources import Plan

if TYPE_CHECKING:
    import torch

_PEBBLE_NETWORKS = 9


def train(settings: RunSettings, out: str | os.PathLike[str] | None = None, *, resume: bool = False) -> Run:
    """Train and evaluate in the folder ``out``, by default the first free ``runs/METHOD[-N]``.

    With ``resume``, a run that is already there goes on with its own settings and dataset.
    """
    folder, settings = choose_folder(settings, out, resume)
    if (folder / METRICS).exists():
        run = open_run(folder)
        check_current(run, settings)
        notice(f"{folder} is already finished.")
        return run
    check_writable(folder)
    with writing(f"the run {folder}"), explained_shortage():
        return _train(settings, folder)


def _train(settings: RunSettings, folder: Path) -> Run:
    """Each branch checks what it can before it loads torch."""
    if isinstance(settings, RewardSettings):
        rewards = _announced(plan_reward(settings))
        from trainer.rewards.train import train_reward

        return train_reward(rewards, folder, _device(settings))
    if isinstance(settings, PebbleSettings):
        require_room(settings.device, _PEBBLE_NETWORKS, settings.hidden_size, settings.batch_size)
        from trainer.online.pebble import train_pebble

        return train_pebble(settings, folder, _device(settings))
    if isinstance(settings, PPLSettings) and settings.score:
        from trainer.plugins import own_score

        own_score(settings.score)  # Refused now, and not after cloning.
    if isinstance(settings, PPLSettings) and settings.online:
        require_room(settings.device, 1, settings.hidden_size, 2 * settings.batch_size * settings.segment_length)
        from trainer.online.ppl import train_online_ppl

        return train_online_ppl(settings, folder, _device(settings))
    if isinstance(settings, PolicySettings):
        policies = _announced(plan_policy(settings))
        from trainer.policies.train import train_policy

        return train_policy(policies, folder, _device(settings))
    raise TypeError(f"{type(settings).__name__} is not the settings of a training method")


def _announced(plan: Plan[AnySettings]) -> Plan[AnySettings]:
    for warning in plan.warnings:
        notice(f"warning: {warning}")
    return plan


def _device(settings: RunSettings) -> "torch.device":
    from trainer.devices import choose_device

    return choose_device(settings.device)

"""The one entry point for training. The class of the settings chooses the method."""

import os
from pathlib import Path

from data_cards.console import notice
from data_cards.files import check_writable, writing
from trainer.devices import choose_device
from trainer.memory import explained_shortage
from trainer.plugins import own_score
from trainer.policies.settings import PebbleSettings, PolicySettings, PPLSettings
from trainer.rewards.settings import RewardSettings
from trainer.runs import METRICS, Run, check_current, choose_folder, open_run
from trainer.settings import RunSettings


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
    device = choose_device(settings.device)
    if isinstance(settings, PPLSettings) and settings.score:
        own_score(settings.score)  # Refused now, and not after cloning.
    if isinstance(settings, RewardSettings):
        from trainer.rewards.train import train_reward

        return train_reward(settings, folder, device)
    if isinstance(settings, PebbleSettings):
        from trainer.online.pebble import train_pebble

        return train_pebble(settings, folder, device)
    if isinstance(settings, PPLSettings) and settings.online:
        from trainer.online.ppl import train_online_ppl

        return train_online_ppl(settings, folder, device)
    if isinstance(settings, PolicySettings):
        from trainer.policies.train import train_policy

        return train_policy(settings, folder, device)
    raise TypeError(f"{type(settings).__name__} is not the settings of a training method")

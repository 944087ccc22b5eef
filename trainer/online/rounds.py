"""What the online methods share: the budget, the rounds, and the curve of success against queries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
from trainer import simulation
from trainer.core.columns import fields_of
from trainer.core.networks import Standardize
from trainer.policies.evaluation import start_seeds, success
from trainer.policies.model import Policy, PolicySpec
from trainer.policies.settings import OnlineSettings
from trainer.runs.curves import plot
from trainer.runs.folder import PROGRESS

_CURVE_POINTS = 10
_CURVE_EPISODES = 20
_INPUT_SCALE = 0.1
"""Metres. Early rollouts leave the object where it is, so their spread says nothing of its range."""


class Rounds(nn.Module):
    """The plan of an online run. It is a module so that its curve is kept in the checkpoint."""

    curve: Tensor

    def __init__(self, settings: OnlineSettings, eval_episodes: int) -> None:
        super().__init__()
        if settings.data or settings.labels:
            raise PrefkitError("An online run gathers its own data. Leave out --data and --labels.")
        self.online_task = simulation.online_task(
            settings.tasks, settings.teacher, settings.segment_length, settings.episode_length, settings.seed
        )
        self.task, self.info = self.online_task.task, self.online_task.info
        self._settings, self._eval_episodes = settings, eval_episodes
        self.register_buffer("curve", torch.full((settings.rounds,), torch.nan, dtype=torch.float64))

    def spec(self) -> PolicySpec:
        return PolicySpec(tasks=[self.task], simulator=self.online_task.simulator, **fields_of(self.info))

    def queries(self, number: int) -> int:
        """The share of the budget that round ``number`` spends."""
        return self._asked(number + 1) - self._asked(number)

    def measure(self, number: int, policy: Policy, simulator: simulation.Rollouts) -> None:
        """After some of the rounds, add a point to the curve. Its starts are not those of the final evaluation."""
        rounds, episodes = self._settings.rounds, min(_CURVE_EPISODES, self._eval_episodes)
        due = (number + 1) * _CURVE_POINTS // rounds > number * _CURVE_POINTS // rounds
        if due and episodes and self.curve[number].isnan():
            starts = start_seeds(policy, "curve", self._settings.seed, episodes)
            outcomes = simulator.outcomes(policy.actors, starts, quiet=True)[self.task]
            self.curve[number] = rate = sum(bool(won) for won, _ in outcomes) / episodes
            notice(f"Round {number + 1}/{rounds}: {self._asked(number + 1)} queries, success {rate:.2f}")

    def metrics(self, folder: Path, policy: Policy, trained: Sequence[nn.Module]) -> dict[str, Any]:
        """Plot the curve, and evaluate the final policy."""
        settings = self._settings
        points = [(self._asked(n + 1), rate) for n, rate in enumerate(self.curve.tolist()) if rate == rate]
        if points:
            plot(folder / PROGRESS, {f"{settings.method} on {self.task}": points}, "queries", "success")
        return success(policy, self._eval_episodes, settings.seed) | {
            "queries": settings.queries,
            "environment_steps": settings.rounds * settings.round_episodes * settings.episode_length,
            "parameters": sum(parameter.numel() for module in trained for parameter in module.parameters()),
            "curve": [{"queries": queries, "success": rate} for queries, rate in points],
        }

    def _asked(self, rounds: int) -> int:
        return self._settings.queries * rounds // self._settings.rounds


def centre_on(standardize: Standardize, observation: Floats) -> None:
    """Standardise around a first observation. Inputs past it, the actions, are left as they are."""
    standardize.mean[: len(observation)] = torch.tensor(observation)
    standardize.scale[: len(observation)] = _INPUT_SCALE

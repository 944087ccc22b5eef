"""Learning from scratch: the one loop that rolls a policy out, asks a teacher and updates, round after round."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from data_cards.base.console import notice
from data_cards.format.records import Episode, Pair
from datagen.online import SIMULATOR, OnlineDataset, OnlineTask, RecordedEnv, one_task, open_online_dataset
from trainer.core.columns import fields_of
from trainer.core.loop import Phase, save_tensors, seeded
from trainer.online.settings import OnlineSettings
from trainer.policies.actors import PolicySpec, new_actor
from trainer.policies.evaluation import outcomes, simulator_pool, success
from trainer.policies.policy import as_policy
from trainer.runs.curves import open_loop, plot
from trainer.runs.folder import CHECKPOINT, PROGRESS, WEIGHTS, Run, claim_folder, finish

GATHERED = "data"
_CURVE_POINTS, _CURVE_EPISODES = 10, 20
_INPUT_SCALE = 0.1
"""Metres. Early rollouts leave the object where it is, so their spread says nothing of its range."""
Network = TypeVar("Network", bound=nn.Module)


def train_online(settings: OnlineSettings, folder: Path, device: torch.device) -> Run:
    with seeded(settings.seed, device), ExitStack() as held:
        rounds = Rounds(settings, folder, device, held)
        settings.learn(rounds)
        return rounds.finish()


class Rounds:
    """The loop and its stages. A learner calls them in ``each`` round, and leaves its policy in ``actor``."""

    def __init__(self, settings: OnlineSettings, folder: Path, device: torch.device, held: ExitStack) -> None:
        self._settings, self._folder, self.device, self._held = settings, folder, device, held
        shared = settings.model_dump(include={"teacher", "segment_length", "episode_length", "seed"})
        self._task = task = OnlineTask(one_task(settings.tasks), **shared)
        self.env = RecordedEnv(task)
        """For a learner that steps the simulator itself."""
        self._first = torch.tensor(self.env.reset()[0])
        fields, size = fields_of(task.info), settings.hidden_size
        # Squashed, since a mean far outside the action range would clip every sample alike and stop exploration.
        self._spec = PolicySpec(tasks=[task.task], simulator=SIMULATOR, hidden_size=size, squashed=True, **fields)
        self.actor = self.centred(new_actor(self._spec))
        self.stds: list[float] = []
        """The spread of the policy's actions, which the learner says."""
        self.answers: list[Pair] = []
        self._curve = nn.Module()
        self._curve.register_buffer("curve", torch.full((settings.rounds,), torch.nan, dtype=torch.float64))

    def centred(self, network: Network) -> Network:
        """``network``, standardised around a first observation. Inputs past that, the actions, are left as they are."""
        network.get_buffer("standardize.mean")[: len(self._first)] = self._first
        network.get_buffer("standardize.scale")[: len(self._first)] = _INPUT_SCALE
        return network

    def each(self, *trained: nn.Module, resume: bool = True) -> Iterator[int]:
        """Claim the folder, and give each round's number. The networks ``trained`` and the curve are checkpointed."""
        settings, folder = self._settings, self._folder
        self._held.enter_context(claim_folder(folder, settings, "policy", self._spec.model_dump(), {}))
        self._pool = self._held.enter_context(simulator_pool(self._spec))
        if not resume:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        self._model = nn.ModuleList([*trained, self._curve])
        self._loop = open_loop(folder, self._model, settings.seed, self.device)
        for number in range(settings.rounds):
            self._number = number
            yield number
            self._measure()
        self._loop.close()

    def roll_out(self, noise: float) -> list[Episode]:
        """The round's episodes of ``actor`` with Gaussian noise, which are added to the run's dataset."""
        act = as_policy(self._spec, [self.actor]).actors[self._task.task]
        return self._gathered.roll_out(self._number, act, noise, self._settings.round_episodes)

    def ask(self, episodes: Sequence[Episode], *, alike: bool = False) -> list[Pair]:
        """Spend the round's share of the budget on segments of ``episodes``: random ones, or ones that start alike."""
        pairs = self._task.ask(episodes, self._asked(self._number + 1) - self._asked(self._number), self._number, alike)
        self.answers += pairs
        return pairs

    def fit(self, phase: Phase) -> None:
        self._loop.fit(phase, repeat=self._number)

    def finish(self) -> Run:
        """Save the policy and what was gathered, plot the curve, and evaluate the policy."""
        settings, spec = self._settings, self._spec.with_stds([self.stds])
        save_tensors(self._folder / WEIGHTS, nn.ModuleList([self.actor]).state_dict())
        if "_gathered" in vars(self):
            self._gathered.commit(self.answers)
        rates = self._curve.get_buffer("curve").tolist()
        if points := [(self._asked(number + 1), rate) for number, rate in enumerate(rates) if not math.isnan(rate)]:
            plot(self._folder / PROGRESS, {f"{settings.method} on {self._task.task}": points}, "queries", "success")
        metrics = success(as_policy(spec, [self.actor]), settings.eval_episodes, settings.seed) | {
            "queries": settings.queries,
            "environment_steps": settings.rounds * settings.round_episodes * settings.episode_length,
            "parameters": sum(parameter.numel() for parameter in self._model.parameters()),
            "curve": [{"queries": queries, "success": rate} for queries, rate in points],
        }
        return finish(self._folder, metrics, spec.model_dump())

    @cached_property
    def _gathered(self) -> OnlineDataset:
        command = self._settings.command(f"pref-train {self._settings.method}")
        return self._held.enter_context(open_online_dataset(self._folder / GATHERED, self._task, command, self._pool))

    def _measure(self) -> None:
        """After some of the rounds, add a point to the curve. Its starts are not those of the final evaluation."""
        settings, number, curve = self._settings, self._number, self._curve.get_buffer("curve")
        due = (number + 1) * _CURVE_POINTS // settings.rounds > number * _CURVE_POINTS // settings.rounds
        if due and (episodes := min(_CURVE_EPISODES, settings.eval_episodes)) and curve[number].isnan():
            policy = as_policy(self._spec, [self.actor])
            (played,) = outcomes(policy, self._pool, "curve", settings.seed, episodes, quiet=True).values()
            curve[number] = rate = sum(bool(won) for won, _ in played) / episodes
            notice(f"Round {number + 1}/{settings.rounds}: {self._asked(number + 1)} queries, success {rate:.2f}")

    def _asked(self, rounds: int) -> int:
        return self._settings.queries * rounds // self._settings.rounds

"""The loop. Each round rolls the policy out, stores the episodes and some queries, asks the judge, and learns.

Every stage leaves its result on disk before the next begins, so a resumed run goes on where it was.
"""

import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

from annotators.segments import Segment
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import read_json, write_atomically, write_json
from data_cards.base.seeds import derive_seed, random_stream
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import open_local
from data_cards.store.scratch import held_episodes
from datagen.online import ExploringPolicy, add_round, growing, roll_out
from datagen.policies import RandomPolicy
from datagen.workers import Pool
from trainer.core.inputs import model_fields
from trainer.core.loop import save_tensors, seeded
from trainer.core.steps import PairSampler
from trainer.online.feedback import History, Judge, Person, Proposer, Round
from trainer.online.plan import GATHERED, OnlinePlan
from trainer.online.settings import PERSON, Lesson
from trainer.policies.actors import PolicySpec
from trainer.policies.evaluation import outcomes, simulator_pool, success
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner, rounded
from trainer.policies.policy import Policy
from trainer.runs.curves import open_loop
from trainer.runs.folder import CHECKPOINT, CLONE, METRICS, PROGRESS, WEIGHTS, Run, claim_folder, finish
from trainer.runs.sources import with_lengths

_ROUNDS = "rounds"
"""The folder of each round's record, and of the policy that acts in it."""
_SEEN = ["observations", "raw_actions", "policy_means", "policy_stds", "log_probs", "value_steps"]
_CURVE_POINTS, _CURVE_EPISODES = 10, 20
_DUELS = 12
_INPUT_SCALE = 0.1
"""Metres. From scratch, early rollouts leave the object where it is, so their spread says nothing of its range."""
_LEAST_STD = 1e-6


def train_online(plan: OnlinePlan, folder: Path, device: torch.device) -> Run:
    settings, simulator = plan.settings, plan.source.manifest.facts.simulator or plan.simulator
    fields = model_fields(plan.source.manifest, {plan.task: {}})
    spec = PolicySpec(
        tasks=[plan.task],
        **fields,
        hidden_size=settings.hidden_size,
        squashed=settings.squashed and not fields["discrete_actions"],
        simulator=simulator.name,
        simulator_settings=simulator.arguments,
    )
    pool = simulator_pool(spec)
    (folder / METRICS).unlink(missing_ok=True)  # A run that stopped early goes on.
    with (
        pool,
        claim_folder(folder, settings, "policy", spec.model_dump() | {"answers": plan.name}, plan.files),
        seeded(settings.seed, device),
    ):
        with growing(folder / GATHERED, plan.source, settings.method, plan.name), ExitStack() as held:
            rounds = _Rounds(plan, spec, folder, device, pool, held)
            stopped = rounds.play()
        return rounds.finish(stopped)


def _unrewarded(episode: Episode) -> Episode:
    """Without anything that the simulator says of how well it went."""
    hidden: dict[str, Any] = dict.fromkeys(
        ("rewards", "reward_terms", "values", "success", "success_step", "sim_states")
    )
    return replace(episode, **hidden, attributes={})


def _unscored(pairs: Iterable[Pair]) -> list[Pair]:
    """A simulated teacher's scores are true returns. Zeros in their place still tell that a formula judged."""
    return [
        replace(pair, score_a=0, score_b=0) if (pair.score_a, pair.score_b) != (None, None) else pair for pair in pairs
    ]


class _Rounds:
    """The first round's policy is the data's clone, or from scratch pure noise. The last round only checks."""

    def __init__(
        self, plan: OnlinePlan, spec: PolicySpec, folder: Path, device: torch.device, pool: Pool, held: ExitStack
    ) -> None:
        self._plan, self._spec, self._folder, self._device, self._pool = plan, spec, folder, device, pool
        self._settings, self._root = (settings := plan.settings), folder / GATHERED
        dataset = open_local(self._root)
        self._judge = (Person if settings.teacher == PERSON else Judge)(self._root, plan.name, settings, pool, held)
        self._given = dataset.pairs("train", settings.labels, tasks=[plan.task]) if settings.labels else []
        stored = dataset.iter_episodes(tasks=[plan.task], arrays=_SEEN) if dataset.splits else ()
        self._episodes = list(map(_unrewarded, held_episodes(stored)))
        self._history = History([], self._judge.answers(), 1 + settings.steers)
        while self._name(number := len(self._history.rounds) + 1) in dataset.manifest.policies:
            self._history.rounds.append(Round(**read_json(self._path(number, "json"), "Restore it.")))
        own = set(map(self._name, range(1, number)))
        self._data = [episode for episode in self._episodes if episode.policy not in own]
        self._learner = self._new_learner()
        self._loop = open_loop(folder, self._learner, settings.seed, device)

    def play(self) -> str | None:
        """Go through the rounds that are left. If they end early, this says why."""
        settings, done = self._settings, sum(each.outcome is not None for each in self._history.rounds)
        for phase in self._learner.phases(settings.cloning_steps, ()) if self._data else ():
            self._loop.fit(phase)
        if not self._path(1).exists():
            settings.exploration(self._learner)  # Whatever it measures around the clone belongs in the checkpoint.
            self._loop.save()
            self._save_policy(1)
        try:
            for number in range(done + 1, settings.rounds + 1):
                with seeded(derive_seed(settings.seed, "round", number), self._device):
                    if stopped := self._round(number):
                        return stopped
                if number < settings.rounds and (stopped := self._judge.gave_up(self._history)):
                    return stopped
        except KeyboardInterrupt:
            if settings.teacher != PERSON:
                raise
            return Person.STOPPED
        self._loop.close()
        return None

    def finish(self, stopped: str | None) -> Run:
        """Save and evaluate the policy that is kept, and plot the rounds."""
        settings, history, folder = self._settings, self._history, self._folder
        history.answers = self._judge.answers()
        write_atomically(folder / WEIGHTS, self._path(kept := self._kept()).read_bytes())
        if clone := self._policy(1) if self._data else None:
            write_atomically(folder / CLONE, self._path(1).read_bytes())
        history.plot(folder / PROGRESS, f"{settings.method} on {self._plan.task}")
        metrics = success(self._policy(kept), settings.eval_episodes, settings.seed, self._pool, clone)
        trained = (each for name, each in self._learner.named_parameters() if not name.startswith("clone."))
        metrics |= history.metrics() | {"kept_round": kept, "parameters": sum(each.numel() for each in trained)}
        if all(pair.label == 0.5 for pair in (*self._given, *history.answers.values())):
            metrics["warnings"] = ["No answer preferred one side to the other, so nothing was learned."]
        elif verdict := history.verdict():
            metrics["warnings"] = [verdict]
        if history.answers:
            metrics["answer_set"] = self._plan.name
        if stopped:
            notice(stopped)
            metrics["stopped"] = True
        spec = self._spec.with_stds([[0] if self._spec.action_sizes else self._stds()])
        return finish(folder, metrics, spec.model_dump() | {"answers": self._plan.name})

    def _round(self, number: int) -> str | None:
        history, teaches = self._history, number < self._settings.rounds or number == 1
        if len(history.rounds) < number:
            self._gather(number)
        stopped = self._judge.ask(history, self._episodes[-1])
        history.answers = self._judge.answers()
        if stopped and not (teaches and history.answers_to(history.rounds[-1])):
            return stopped
        before = (self._folder / CHECKPOINT).read_bytes()
        self._test(number)
        if teaches:
            self._learn(number)
        if stopped:  # If the run is resumed, the round is learned again with the rest of its answers.
            write_atomically(self._folder / CHECKPOINT, before)
            return stopped
        self._loop.save()
        history.rounds[-1].outcome = self._measure(number)
        self._note()
        notice(f"Round {number}/{self._settings.rounds}: {history.summary()}")
        return None

    def _gather(self, number: int) -> None:
        """Roll out, partly from the rival's starts, and store the episodes with the queries about them."""
        settings, plan, rival = self._settings, self._plan, self._history.standing()[0]
        count, episodes = settings.asked_by(number) - settings.asked_by(number - 1), settings.round_episodes
        duels, shared = min(-(-count // 3), _DUELS), episodes // 2
        if number == settings.rounds:
            duels, shared = count, episodes
        rivals = [each for each in reversed(self._episodes) if each.policy == self._name(rival)][: min(duels, shared)]
        seeds = [episode.seed or 0 for episode in rivals]
        seeds += [derive_seed(settings.seed, "online", plan.name, number, n) for n in range(len(seeds), episodes)]
        stds = None if self._spec.action_sizes else [max(std, _LEAST_STD) for std in self._stds()]
        policy = ExploringPolicy(self._name(number), self._policy(number).actors[plan.task], stds)
        made = roll_out(plan.simulator, plan.task, policy, seeds, settings.episode_length, self._pool)
        self._episodes += (newest := list(map(_unrewarded, made)))
        rng = random_stream(settings.seed, "queries", number)
        proposer = Proposer(plan.source.manifest.tasks[plan.task], settings.segment_length, rng)
        proposer.add_duels(newest, rivals, duels)
        if settings.partners == "alike":
            proposer.fill_alike(newest, count)
        elif settings.partners == "close" and number > 1 and duels < count and self._show_all():
            proposer.fill_close(newest, [self._data, self._episodes[: -len(newest)]], count, self._segment_score())
        proposer.fill(newest if number > 1 else self._episodes, self._episodes, count)
        if not (queries := proposer.queries):
            raise PrefkitError(f"The episodes of {plan.task} are too short. Start again with a lower --segment-length.")
        ids = [query.pair_id for query in queries]
        self._history.rounds.append(Round(ids, proposer.duels, rival, sum(map(len, made))))
        self._note()
        add_round(self._root, policy, made, queries)

    def _test(self, number: int) -> None:
        """See how many of the round's answers the old reward predicts."""
        learner, record = self._learner, self._history.rounds[-1]
        if record.test is not None:
            return
        decided = [pair for pair in self._history.answers_to(record) if pair.label != 0.5 and number > 1]
        record.test = {"accuracy": None, "decided": len(decided)}
        if shown := {name for pair in decided for name in (pair.episode_a, pair.episode_b)}:
            episodes = [episode for episode in self._episodes if episode.episode_id in shown]
            learner.experience = self._experience(episodes, trained=learner.experience)
            learner.pairs = pairs = self._sampler(decided)
            a, b = (pairs.sums(self._settings.step_scores(learner)) * pairs.scales.cpu()).unbind(1)
            record.test["accuracy"] = float(((a - b).sign() * (pairs.labels.cpu() - 0.5).sign()).mean() + 1) / 2
        self._note()

    def _learn(self, number: int) -> None:
        if answers := self._show_all():
            source = shlex.join(["--data", str(self._root), "--labels", self._plan.name])
            lesson = Lesson(number, answers, len(self._given), open_local(self._root), source, self._loop.fit)
            self._settings.learn(self._learner, lesson)
        self._save_policy(number + 1)

    def _show_all(self) -> list[list[Pair]] | None:
        """Give the learner every episode and answer, unless all are ties. The answers are returned by round."""
        first, *later = map(self._history.answers_to, self._history.rounds)
        answers = [_unscored(group) for group in (self._given + first, *later)]
        if all(pair.label == 0.5 for group in answers for pair in group):
            return None
        self._learner.experience = self._experience(self._episodes, trained=self._learner.experience)
        self._learner.pairs = self._sampler([pair for group in answers for pair in group])
        return answers

    def _segment_score(self) -> Callable[[Segment], float]:
        scores, rows = self._settings.step_scores(self._learner).cpu().numpy(), self._learner.experience.steps.rows
        total = np.sum if self._learner.pairs.summed else np.mean
        return lambda segment: float(total(scores[rows[segment.episode.episode_id][segment.start : segment.stop]]))

    def _measure(self, number: int) -> dict[str, float]:
        """A point of the curve, after some rounds. It decides nothing, and has starts of its own."""
        settings = self._settings
        due = number * _CURVE_POINTS // settings.rounds > (number - 1) * _CURVE_POINTS // settings.rounds
        if not (due and (episodes := min(_CURVE_EPISODES, settings.eval_episodes))):
            return {}
        shown = self._kept() if number == settings.rounds else number + 1
        if shown > 1 and (known := self._history.rounds[shown - 2].outcome):
            return known
        (played,) = outcomes(self._policy(shown), self._pool, "curve", settings.seed, episodes, quiet=True).values()
        columns = zip(("success", "return"), zip(*played, strict=True), strict=True)
        return {name: fmean(value or 0 for value in values) for name, values in columns if set(values) != {None}}

    def _kept(self) -> int:
        """The newest policy, unless the judge prefers an earlier one."""
        latest = len(self._history.rounds)
        if found := self._history.preferred():
            return found[0]
        return latest + 1 if self._path(latest + 1).exists() else latest

    def _sampler(self, pairs: Sequence[Pair]) -> PairSampler:
        if self._settings.lengths is None and any(pair.length_b for pair in pairs):
            dataset = open_local(self._root)
            labels = self._plan.name if self._plan.name in dataset.label_sets else self._settings.labels
            lengths = with_lengths(dataset, self._settings.model_copy(update={"labels": labels}), pairs).lengths
            self._settings = self._settings.model_copy(update={"lengths": lengths})
        return PairSampler(pairs, self._learner.experience.steps, summed=self._settings.lengths == "sum")

    def _experience(self, episodes: Sequence[Episode], trained: Experience | None = None) -> Experience:
        facts = open_local(self._root).manifest.facts
        return Experience(episodes, self._device, facts, unit_free=self._spec.unit_free, trained=trained)

    def _new_learner(self) -> Learner:
        """From scratch, its inputs are centred on a first observation, and its first round is pure noise."""
        plan, space = self._plan, self._plan.source.manifest.facts.action_space
        first = self._data or roll_out(plan.simulator, plan.task, RandomPolicy("random"), [0], 1, self._pool)
        experience = self._experience(first)
        if self._spec.squashed and space and space.low and space.high and None not in (*space.low, *space.high):
            low, high = experience.origin.new_tensor([space.low, space.high])
            experience.origin, experience.unit = (high + low) / 2, ((high - low) / 2).clamp(min=_LEAST_STD)
            experience = self._experience(first, trained=experience)
        learner = Learner(plan.task, self._spec, experience)
        if not self._data:
            learner.actor.get_buffer("standardize.scale").fill_(_INPUT_SCALE)
            for parameter in learner.actor.get_submodule("output").parameters():
                parameter.data.zero_()
        self._settings.begin(learner)
        return learner.to(self._device)

    def _stds(self) -> list[float]:
        return rounded(self._settings.exploration(self._learner) * self._learner.experience.stored_unit)

    def _name(self, number: int) -> str:
        return f"{self._plan.name if self._settings.data else 'round'}-{number:03d}"

    def _path(self, number: int, suffix: str = "safetensors") -> Path:
        return self._folder / _ROUNDS / f"{number:03d}.{suffix}"

    def _note(self) -> None:
        write_json(self._path(len(self._history.rounds), "json"), asdict(self._history.rounds[-1]))

    def _save_policy(self, number: int) -> None:
        save_tensors(self._path(number), nn.ModuleList([self._learner.export(self._learner.actor)]).state_dict())

    def _policy(self, number: int) -> Policy:
        return Policy(self._spec, load_file(self._path(number)))

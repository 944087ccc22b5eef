"""Steering by a sentence: ranking by wordings that were never trained on, and policies that follow one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from annotators.segments import Segment
from annotators.teachers.aspects import Aspect, choose_aspects
from data_cards.store.reader import Dataset
from datagen.registry import aspects_of, load_simulator
from trainer.core.networks import predict
from trainer.core.pretrained import embed_sentences
from trainer.core.steps import Steps
from trainer.methods.piql import PREFER_DEFAULTS, PIQLSettings
from trainer.policies.evaluation import start_seeds
from trainer.policies.policy import load_policy
from trainer.reproduction.ppl import policy_sizes
from trainer.reproduction.recouple import LOSSES, reward_settings
from trainer.reproduction.tables import Data, Entry, Labels, Metrics, Table
from trainer.rewards.model import RewardModel, load_reward
from trainer.runs.folder import Run, training_dataset

_TASKS = ("button-press", "drawer-open", "window-open")
_TASTES = Labels("tastes", {"teacher": "aspects", "aspects": "progress,smooth,effort,speed,height,direct"})
_UNTUNED = ("faucet-open", "plate-slide")
_MANNERS = Labels(_TASTES.name, {"teacher": "aspects", "aspects": "progress,speed,height"})
"""For policies. Smoothness and effort both favour keeping still, which the task's own reward should not."""
_SENTENCES = {"fast": "it goes at a faster pace", "slow": "it goes at a slower pace"}
"""Both are among the wordings that are kept from training, and among those that are read rightly."""
_ROLLOUTS, _RIDGE = 20, 0.5


def _data(quick: bool) -> Data:
    sizes = {"episodes": 250, "eval_episodes": 50, "pairs": 8000, "eval_pairs": 300, "episode_length": 160}
    sizes |= {"episodes": 8, "eval_episodes": 4, "pairs": 80, "eval_pairs": 10, "episode_length": 64} if quick else {}
    fixed = {"tasks": _TASKS[: 1 if quick else None], "behavior": "styles", "segment_length": 32, "values": False}
    return Data("styles", fixed | sizes)


def _aspects(dataset: Dataset, names: Sequence[str]) -> list[Aspect]:
    return choose_aspects(dataset, dataset.tasks(), names, aspects_of(dataset))


class _Validation:
    """One task's validation episodes and pairs, as a state model sees them and as the aspects measure them."""

    def __init__(self, model: RewardModel, dataset: Dataset, task: str, aspects: Sequence[Aspect]) -> None:
        episodes = dataset.episodes("validation", tasks=[task])
        by_id, steps = {episode.episode_id: episode for episode in episodes}, Steps(episodes, torch.device("cpu"))
        encoder: Any = model.encoders[0]
        features = predict(encoder.body, model.spec.inputs(steps).numbers)
        spans = [span for pair in dataset.pairs("validation", _TASTES.name, tasks=[task]) for span in pair.spans]
        self._sides = len(spans)
        spans += [(episode.episode_id, 0, len(episode)) for episode in episodes]
        means = [features[steps.rows[name][start] :][:length].mean(0) for name, start, length in spans]
        self._embeddings = encoder.head(torch.stack(means)).detach()
        segments = [Segment(by_id[name], dataset.manifest.tasks[task], *span) for name, *span in spans]
        self._amounts = {aspect.name: np.array([aspect(segment) for segment in segments]) for aspect in aspects}

    def agreement(self, direction: Tensor, aspect: str, sign: int) -> tuple[float, float]:
        """Accuracy on the pairs that differ in the aspect, and the rank correlation over whole episodes."""
        scores, amounts, sides = (self._embeddings @ direction).numpy(), sign * self._amounts[aspect], self._sides
        ours, true = (np.sign(values[:sides:2] - values[1:sides:2]) for values in (scores, amounts))
        return float((ours * true + 1)[true != 0].mean() / 2), float(spearmanr(scores[sides:], amounts[sides:])[0])


def nearest_class(classes: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """From an embedding, the mean of the class (N, E) that a ridge classifier picks for it."""
    centre = (rows := torch.cat(list(classes))).mean(0)
    seen, targets = normalize(rows - centre), one_hot(torch.tensor([n for n, c in enumerate(classes) for _ in c]))
    weights = seen.T @ (seen @ seen.T + _RIDGE * torch.eye(len(seen))).inverse() @ targets.float()
    return lambda embedding: classes[int(((embedding - centre) @ weights).argmax())].mean(0)


def measure_wordings(run: Run) -> dict[str, Any]:
    """For each way of reading a sentence, the means over tasks, aspects and wordings."""
    model, dataset = load_reward(run), training_dataset(run)
    known, encoder = model.spec.reasons or {}, model.spec.language_model
    keyed = [embed_sentences(reason.sentences, encoder) for reason in known.values()]
    readers = {"read": nearest_class(keyed), "read without keys": nearest_class(torch.cat(keyed).split(1))}
    aspects = _aspects(dataset, _TASTES.settings["aspects"].split(","))
    tasks = [_Validation(model, dataset, task, aspects) for task in dataset.tasks("validation")]
    measures: dict[str, Any] = {}
    for readout, direction_of in (readers | {"embedded": torch.clone}).items():
        found: dict[str, list[float]] = defaultdict(list)
        for aspect, seen in product(aspects, (True, False)):
            every = 4 if seen else 1  # Of the wordings that were trained on, a quarter are enough.
            worded = [(s, text) for s in aspect.signs for text in aspect.wordings(s, training=seen)[::every]]
            directions = [(sign, direction_of(embed_sentences([text], encoder)[0])) for sign, text in worded]
            accuracy, rank = np.mean([t.agreement(d, aspect.name, s) for s, d in directions for t in tasks], axis=0)
            found["Seen wordings" if seen else "Unseen wordings"].append(accuracy)
            if not seen:
                found["Unseen, rank correlation"].append(rank)
                found[aspect.name].append(accuracy)
        measures[readout] = {column: fmean(values) for column, values in found.items()}
    return measures


def measure_speed(run: Run) -> dict[str, Any]:
    """The policy's speed until it succeeds, in standard deviations above the mean of its training episodes."""
    dataset, policy = training_dataset(run), load_policy(run)
    (task,), (speed,) = policy.spec.tasks, _aspects(dataset, ["speed"])
    stored, info = dataset.episodes(tasks=[task]), dataset.manifest.tasks[task]
    seeds = start_seeds(policy, "speed", run.config["settings"]["seed"], min(run.metrics["episodes"], _ROLLOUTS))[task]
    actor, steps = policy.actors[task], max(map(len, stored))
    with closing(load_simulator(policy.spec.simulator, policy.spec.simulator_settings)) as simulator:
        played = [simulator.recorder(task, seed).play(actor, steps).episode("learned") for seed in seeds]
    usual, own = ([speed(Segment(e, info, 0, e.success_step or len(e))) for e in each] for each in (stored, played))
    return {"speed": (fmean(own) - fmean(usual)) / pstdev(usual)}


def _wordings(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the training, on one dataset. Read takes the reason that a classifier picks, and embedded the
    sentence's own embedding. An aspect's column is for unseen wordings. BT-Multi's loss reads no reasons.
    """

    # BT-Multi has the readout only to keep a record of the reasons, which its loss never reads.
    methods = LOSSES | {"BT-Multi": partial(LOSSES["BT-Multi"], readout="reasons")}
    for loss, settings in reward_settings(methods, quick, losses).items():
        for readout in ("read", "embedded", "read without keys") if loss == "RFP" else ("read", "embedded"):
            row = f"{loss}, {readout}"
            yield Entry(row, _data(quick), settings, itemgetter(readout), _TASTES, measure=measure_wordings)


def _policies(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """Seeds vary the reward model, the policy and its test starts, on one dataset. Speed is the hand's until success,
    less the data's mean.
    """

    def figures(task: str, metrics: Metrics) -> dict[str, float]:
        return {f"{task}, speed": metrics["speed"], f"{task}, success": metrics["success"][task]}

    data = _data(quick)
    more = {} if quick else {"tasks": (*_TASKS, *_UNTUNED), "pairs": 5000}
    data = replace(data, name="styles-2", settings={**data.settings, **more}, seed=2)  # Seed 1 changed the design.
    methods = {name: LOSSES[name] for name in ("RFP", "RFP, shuffled")}
    rewards = reward_settings(methods, quick, losses, steps=2000)
    rows: list[tuple[str, str, str | None]] = [("No sentence", "RFP", None)]
    for loss in ("RFP", "RFP, shuffled", *losses):
        rows += [(f"{loss}: {name}", loss, sentence) for name, sentence in _SENTENCES.items()]
    for task, (row, loss, sentence) in product(data.settings["tasks"], rows):
        settings = PIQLSettings(tasks=(task,), eval_cloning=False, **PREFER_DEFAULTS | policy_sizes(quick, 30))
        settings = settings.model_copy(update={"prefer": sentence})  # It is checked once its reward is named.
        reward = Entry(loss, data, rewards[loss], labels=_MANNERS)
        yield Entry(row, data, settings, partial(figures, task), reward=reward, measure=measure_speed)


_SPEED = "speed, in the data's standard deviations, and success"
TABLES = {
    "steering": Table(_wordings, "Ranking by a sentence", "accuracy on the aspect that is named"),
    "steered-policies": Table(_policies, "P-IQL, told to be fast or slow", _SPEED),
}

"""What reasons are worth where judges care about several things, and policies that follow a sentence."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import product
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from annotators import Segment
from annotators.teachers.aspects import choose_aspects
from data_cards import PrefkitError
from datagen import load_simulator
from trainer import BTSettings, ImproveSettings, RFPSettings, Run, RunSettings, load_policy, load_reward
from trainer.policies.evaluation import start_seeds
from trainer.reproduction.ppl import offline
from trainer.reproduction.recouple import reward_settings
from trainer.reproduction.tables import Data, Entry, Labels, Metrics, Table
from trainer.runs.folder import training_dataset

_TASKS = ("window-open", "drawer-open", "button-press", "faucet-open", "plate-slide")
_ASPECTS = ("progress", "smooth", "speed", "height")
_KINDS = {"bare labels": "none", "reasons": "softmax", "by aspect": "each"}
_SENTENCES = {"speed": "move slowly", "height": "keep the hand high"}
_ROLLOUTS, _SPAN = 10, 32


def _styles(task: str, quick: bool) -> Data:
    sizes = {"episodes": 120, "eval_episodes": 20, "pairs": 1000, "eval_pairs": 20, "episode_length": 160}
    sizes |= {"episodes": 16, "eval_episodes": 4, "pairs": 300, "episode_length": 64} if quick else {}
    fixed = {"tasks": task, "behavior": "styles", "segment_length": _SPAN, "values": False}
    return Data(f"{task}-styles", fixed | sizes, seed=7)


def _answers(count: int, reasons: str) -> Labels:
    """By aspect, a pair costs one answer for each."""
    pairs = count // len(_ASPECTS) if reasons == "each" else count
    judges = {"teacher": "aspects", "aspects": ",".join(_ASPECTS), "reasons": reasons}
    return Labels(f"tastes-{count}-{reasons}", judges | {"budget": pairs, "split": "train"}, for_each_seed=True)


def measure_aspects(run: Run) -> dict[str, Any]:
    """How often two stretches of the validation episodes are ordered as each aspect orders them."""
    model, dataset, found = load_reward(run), training_dataset(run), {}
    (task,), episodes = dataset.tasks(), dataset.episodes("validation")
    info = dataset.manifest.tasks[task]
    segments = [Segment(e, info, start, _SPAN) for e in episodes for start in range(0, len(e) - _SPAN + 1, _SPAN)]
    for aspect in choose_aspects(dataset, [task], _ASPECTS, None):
        keys = (f"+{aspect.name}", f"+more_{aspect.name}", f"-less_{aspect.name}")
        # Where no reason spoke of the aspect, there is only the task's reward.
        more = " ".join(key for key in keys if key[1:] in (model.spec.reasons or {}))
        steps = (model.by(more) if more else model).step_rewards(dataset, task, split="validation")
        scores = [steps[each.episode.episode_id][each.start : each.stop].mean() for each in segments]
        ours, true = (np.sign(np.subtract.outer(each, each)) for each in (scores, list(map(aspect, segments))))
        found[aspect.name] = 100 * float((ours * true + 1)[true != 0].mean() / 2)
    return found


def measure_manner(run: Run) -> dict[str, Any]:
    """The policy's speed and height until it succeeds, in standard deviations above those of its training episodes."""
    dataset, policy, found = training_dataset(run), load_policy(run), {}
    (task,), count = policy.spec.tasks, min(run.metrics["episodes"], _ROLLOUTS)
    stored, info = dataset.episodes(tasks=[task]), dataset.manifest.tasks[task]
    seeds = start_seeds(policy, "manner", run.config["settings"]["seed"], count)[task]
    actor, steps = policy.actors[task], max(map(len, stored))
    with closing(load_simulator(policy.spec.simulator, policy.spec.simulator_settings)) as simulator:
        played = [simulator.recorder(task, seed).play(actor, steps).episode("learned") for seed in seeds]
    for aspect in choose_aspects(dataset, [task], list(_SENTENCES), None):
        usual, own = ([aspect(Segment(e, info, 0, e.success_step or len(e))) for e in it] for it in (stored, played))
        found[aspect.name] = (fmean(own) - fmean(usual)) / pstdev(usual)
    return found


def _accuracies(metrics: Metrics) -> dict[str, float]:
    return {name: metrics[name] for name in _ASPECTS}


def _policy(row: str, task: str, labels: Labels, sentence: str | None, aspects: Sequence[str], quick: bool) -> Entry:
    def figures(metrics: Metrics) -> dict[str, float]:
        return {f"policy's {name}": metrics[name] for name in aspects} | {"success": 100 * metrics["success"][task]}

    settings = offline(quick, ImproveSettings, prefer=sentence, fall_back=False, eval_episodes=30)
    return Entry(f"{row}: {task}", _styles(task, quick), settings, figures, labels, measure=measure_manner)


def _worth(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """An answer is one choice. With reasons, each also costs a sentence. By aspect, one viewing of a pair gives four.
    Bare labels train bt, whose one reward stands for every aspect, and the others rfp. The policy is that of improve,
    told to move slowly wherever its labels allow a sentence. By aspect, that must ask for progress too.
    """
    sizes: dict[str, Any] = {"folds": 0} | ({"steps": 30} if quick else {})
    for count, (kind, reasons) in product((200,) if quick else (50, 200, 1000), _KINDS.items()):
        row, labels, bare = f"{count} answers, {kind}", _answers(count, reasons), reasons == "none"
        methods: dict[str, RunSettings] = {row: (BTSettings if bare else RFPSettings)(**sizes)}
        methods |= {f"{row}, {k}": v for k, v in reward_settings({}, quick, () if bare else losses, folds=0).items()}
        for task, (name, settings) in product(_TASKS[: 1 if quick else 2], methods.items()):
            yield Entry(f"{name}: {task}", _styles(task, quick), settings, _accuracies, labels, measure=measure_aspects)
        sentence = {"none": None, "softmax": _SENTENCES["speed"], "each": "+progress -speed"}[reasons]
        yield from (_policy(row, task, labels, sentence, ["speed"], quick) for task in _TASKS[: 1 if quick else 2])


def _policies(quick: bool, losses: Sequence[str]) -> Iterator[Entry]:
    """The judges weigh progress, smoothness, speed and height, and give reasons. Speed and height are the hand's until
    success, in standard deviations above the data's mean.
    """
    if losses:
        raise PrefkitError("This table compares no losses. Leave out --loss.")
    for sentence, task in product((None, *_SENTENCES.values()), _TASKS[: 1 if quick else None]):
        yield _policy(sentence or "No sentence", task, _answers(300, "softmax"), sentence, list(_SENTENCES), quick)


TABLES: dict[str, Table] = {
    "reasons-worth": Table(_worth, "What reasons are worth", "accuracy on each aspect, and a slow policy", 1, 1),
    "steered-policies": Table(_policies, "improve --prefer from 300 answers", "manner and success", 1, 1),
}

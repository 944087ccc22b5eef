"""Training a reward model: its batches, its cross-validation, and what is measured at the end."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from annotators.grouping.remarks import has_foreign_letters
from data_cards.base.console import progress
from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import derive_seed
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.records import Floats, Pair
from data_cards.store.reader import Dataset
from trainer.core.devices import Batch
from trainer.core.inputs import Inputs, model_fields
from trainer.core.loop import Adam, Phase, save_tensors, seeded, stepper
from trainer.core.networks import random_shifts, report_strays
from trainer.core.pretrained import check_readable, embed_sentences, remembering_sentences
from trainer.core.steps import PairSampler, Segments
from trainer.rewards.endings import comparisons, ending_worths
from trainer.rewards.losses import BoundedBatch, RewardBatch
from trainer.rewards.metrics import Scorer, accuracy, log_loss, readable_tasks, reward_metrics
from trainer.rewards.model import RewardModel
from trainer.rewards.network import KnownReason, Named, RewardNetwork, RewardSpec
from trainer.rewards.plan import camera_fields, count_answers, is_explained, measured_tasks, observation_columns
from trainer.rewards.reasons import (
    direction_of,
    embed_reasons,
    known_reasons,
    random_directions,
    reason_directions,
)
from trainer.rewards.settings import RewardSettings
from trainer.runs.curves import ACCURACY, LOSS, open_loop, validation_pairs
from trainer.runs.folder import CONFIG, WEIGHTS, Run, claim_folder, finish, read_config
from trainer.runs.sources import Plan, file_hashes, scored_pairs
from trainer.runs.verdict import FEWEST_PAIRS, episode_folds, hits, judge_tasks

_CURVE_SAMPLE, _PIXEL_CURVE_SAMPLE = (512, 16), (64, 8)
"""The validation pairs, and the steps of each segment, that curves are measured on."""
_FIXED_SIZE, _FIXED_VALUE = 512, 0.07
"""A θ that needs no language model. Its size and sum are those of T5's, so that a learning rate means the same."""
_SPREAD_PAIRS = 512
_PIXEL_EPISODES = 16
"""Those from which the range of a pixel model's rewards is taken."""


class Batches:
    """Of ``pairs``, whose episodes are in ``inputs``. ``reasons`` has the embedding of each reason."""

    def __init__(
        self,
        model: RewardModel,
        inputs: Inputs,
        pairs: Sequence[Pair],
        reasons: Mapping[str, Tensor],
        settings: RewardSettings,
    ) -> None:
        self.inputs, self.pairs, self.reasons, self.settings = inputs, pairs, reasons, settings
        self.tasks, thetas = list(dict.fromkeys(pair.task for pair in pairs)), model.task_embeddings
        self.name = f"{settings.method} {self.tasks[0]}" if model.spec.separate_tasks else settings.method
        self._held = inputs.for_training(thetas.device, lambda: Segments(pairs, inputs.steps).framed_rows())
        self._sampler = PairSampler(pairs, self._held.steps, summed=settings.lengths == "sum", by_pair=True)
        self._place = place = self._held.steps.device
        self._embeddings = torch.stack([*thetas.to(place), *(each.to(place) for each in reasons.values())])
        task_rows = {name: row for row, name in enumerate(model.spec.instructions)}
        reason_rows = {reason: row for row, reason in enumerate(reasons, len(thetas))}
        # Where there is no reason the task stands in, so that the unused branch of a loss stays finite.
        rows = [(task_rows[pair.task], reason_rows.get(pair.reason or "", task_rows[pair.task])) for pair in pairs]
        # An answer by aspect says nothing of the task.
        rows = [(own if pair.aspect else task, own) for pair, (task, own) in zip(pairs, rows, strict=True)]
        self._sentences = torch.tensor(rows, device=place)
        self._explained = torch.tensor(list(map(is_explained, pairs)), device=place)

    def phase(self, network: RewardNetwork, places: Tensor | None = None) -> Phase:
        """Fit ``network`` to all pairs, or to those at ``places``."""
        settings, loss = self.settings, self.settings.reward_loss()
        among = (torch.arange(len(self.pairs)) if places is None else places).to(self._place)

        def draw() -> Batch:
            chosen = among[torch.randint(len(among), (settings.batch_size,), device=self._place)]
            rows, weights = self._sampler.rows(chosen, settings.segment_samples, framed=self._held.frames is not None)
            given = self._embeddings[self._sentences[chosen]], self._explained[chosen], self._sampler.labels[chosen]
            return *given, weights, *self._held[rows].values()

        def batch_loss(
            directions: Tensor, explained: Tensor, labels: Tensor, weights: Tensor, *steps: Tensor
        ) -> Tensor:
            named = dict(zip(self._held.names, steps, strict=True))
            if "frames" in named:
                named["frames"] = random_shifts(named["frames"])
            given = directions[:, 0], directions[:, 1], explained, labels
            if settings.bounded:
                scores = partial(network.bounded_scores, network(named), weights)
                return loss(BoundedBatch(labels.new_zeros(len(labels), 2, 0), *given, scores))
            return loss(RewardBatch(network.segments(named, weights), *given))

        schedule = settings.steps, settings.learning_rate, settings.weight_decay
        return Phase(self.name, network, draw, batch_loss, *schedule, calls_plugin=bool(settings.plugin))


def train_reward(plan: Plan[RewardSettings], folder: Path, device: torch.device) -> Run:
    dataset, settings, pairs = plan.dataset, plan.settings, plan.pairs
    tasks, labels = settings.tasks or (), settings.labels or DEFAULT_LABELS
    settings.reward_loss()  # A user's loss is refused before any model is loaded.
    with remembering_sentences(folder) as save_sentences:
        thetas, reasons, known = _embeddings(plan, folder)
        spec = _spec(plan, thetas.shape[1], known)
        with seeded(settings.seed, device):
            model = RewardModel(spec, settings.reward_network).to(device)
        model.task_embeddings.copy_(thetas)
        networks = _batches(model, plan, reasons)
        networks = itertools.chain([next(networks)], networks)  # Damaged data is refused before the folder is made.
        read = ["episodes", label_config(labels), label_config(settings.eval_labels), *spec.video_configs(dataset)]
        with claim_folder(folder, settings, "reward", spec.model_dump(), file_hashes(dataset, read)):
            save_sentences()
            if settings.reason_use.readout:
                thetas = reason_directions(list(spec.instructions), pairs, reasons)
            loop = open_loop(folder, model, settings.seed, device)
            held, logits = list[Pair](), list[float]()
            for batches in networks:
                phase = batches.phase(model.network(batches.tasks[0]))
                loop.fit(replace(phase, measure=_curves(model, dataset, settings, batches.tasks, thetas, reasons)))
                if settings.folds:
                    loop.save()
                    unseen, key = out_of_fold_logits(model, dataset, batches), batches.tasks[0]
                    temperature = fit_temperature(unseen, np.array([pair.label for pair in batches.pairs]))
                    spec.temperatures[key if spec.separate_tasks else ""] = temperature
                    held, logits = [*held, *batches.pairs], [*logits, *unseen]
            loop.close()
            measured, control = readable_tasks(model.eval(), dataset, tasks), {}
            if settings.reason_use.readout:
                by_task = accuracy(Scorer(model, dataset), settings.eval_labels, measured)
                control["task_readout_accuracy"] = by_task["accuracy"]
                model.task_embeddings.copy_(thetas)
            if spec.reasons:
                _measure_spreads(model, phase, tasks, reasons)
            spec.ending_worths = {task: _settle_endings(model, dataset, task, pairs) for task in tasks}
            save_tensors(folder / WEIGHTS, model.state_dict())
            scorer = Scorer(model, dataset)
            metrics = reward_metrics(scorer, labels, settings.eval_labels, measured, plan.warnings)
            if not settings.folds:
                held = scored_pairs(dataset, "validation", labels, tasks)
                logits = scorer.logits("validation", held).tolist()
            metrics |= judge_tasks(held, logits, cross_validated=bool(settings.folds))
            return finish(folder, metrics | control, spec.model_dump())


def _known_reasons(plan: Plan[RewardSettings], folder: Path) -> dict[str, KnownReason]:
    """A run that is resumed keeps the groups with which it began."""
    if (folder / CONFIG).exists() and (begun := read_config(folder)["model"].get("reasons")):
        return {key: KnownReason(**reason) for key, reason in begun.items()}
    return {} if plan.settings.reason_use.random else known_reasons(plan.dataset, plan.pairs)


def _embeddings(plan: Plan[RewardSettings], folder: Path) -> tuple[Tensor, dict[str, Tensor], dict[str, KnownReason]]:
    """θ (tasks, E) of all the dataset's tasks, and ψ by reason. They are embedded apart, so reasons cannot move θ."""
    settings, infos = plan.settings, plan.dataset.manifest.tasks
    if not settings.language_model:
        return torch.full((len(infos), _FIXED_SIZE), _FIXED_VALUE), {}, {}
    reasons = sorted({pair.reason or "" for pair in plan.pairs if is_explained(pair)})
    if not settings.model_for_each_task:  # A task that has a model of its own needs no sentence to tell it apart.
        tasks = sorted(measured_tasks(plan.dataset, settings.tasks or ()))
        check_readable([infos[task].instruction for task in tasks], settings.language_model)
    thetas = embed_sentences([info.instruction for info in infos.values()], settings.language_model)
    if not reasons:
        return thetas, {}, {}
    known = _known_reasons(plan, folder)
    aspects = {name: reason.sentences for name, reason in known.items() if reason.signs}
    foreign = {text for texts in aspects.values() for text in texts if has_foreign_letters(text)}  # Read already.
    check_readable([*aspects, *(text for text in reasons if text not in foreign)], settings.language_model)
    embedded = embed_reasons(reasons, known, settings.language_model)
    if settings.reason_use.random:
        embedded = random_directions(embedded, reasons, settings.seed)
    by_reason = dict(zip(reasons, embedded, strict=True))
    if any(pair.aspect for pair in plan.pairs):  # No answer is about the task. This only sets the aspects' unit.
        thetas = reason_directions(list(infos), plan.pairs, by_reason)
    return thetas, by_reason, known


def _spec(plan: Plan[RewardSettings], embedding_size: int, known: dict[str, KnownReason]) -> RewardSpec:
    dataset, settings, use = plan.dataset, plan.settings, plan.settings.reason_use
    tasks, inputs, infos = settings.tasks or (), settings.inputs or (), dataset.manifest.tasks
    columns = {task: observation_columns(dataset, task, inputs, settings.robot_fields) for task in tasks}
    shape = model_fields(dataset.manifest, {task: {"observation_columns": own} for task, own in columns.items()})
    if shape["other_tasks"] and not settings.model_for_each_task:
        raise PrefkitError(
            f"{tasks[0]} and {next(iter(shape['other_tasks']))} have different fields, and {settings.method} fits one "
            "model to all tasks. Choose tasks that agree with --tasks, or train bt."
        )
    return RewardSpec(
        **shape,
        **camera_fields(dataset, settings),
        **settings.model_dump(include={"hidden_size", "bounded", "pooling"}),
        language_model=settings.language_model or "",
        context=settings.context or 0,
        embedding_size=embedding_size,
        instructions={task: info.instruction for task, info in infos.items()},
        separate_tasks=list(tasks) if settings.model_for_each_task else None,
        sees_actions="actions" in inputs,
        counted_tasks=sorted({pair.task for pair in plan.pairs if pair.length_b and settings.lengths == "sum"}),
        readout="reasons" if use.readout else "task",
        reasons=known,
        loss_read_reasons=use.loss,
        reasons_shuffled=use.shuffled,
        by_aspect=any(pair.aspect for pair in plan.pairs),
    )


def _batches(model: RewardModel, plan: Plan[RewardSettings], reasons: Mapping[str, Tensor]) -> Iterator[Batches]:
    """Those of each network, whose scaling is fitted here. Its data is read only once it is asked for."""
    separate = model.spec.separate_tasks
    for tasks in [[task] for task in separate] if separate else [list(plan.settings.tasks or ())]:
        spec = model.spec.of(tasks[0])
        inputs = spec.read(plan.dataset, "train", tasks, device=model.task_embeddings.device)
        if names := list(itertools.chain(*spec.input_fields.values())):
            model.network(tasks[0]).standardize.fit(inputs.numbers)
        if spec.unit_free:
            own = sum(width for name, width in spec.widths.items() if name != "context")
            report_strays(inputs.numbers[:, :own].numpy(), names[:own], tasks[0] if separate else "the training data")
        yield Batches(model, inputs, [pair for pair in plan.pairs if pair.task in tasks], reasons, plan.settings)


def _on_device(network: RewardNetwork, inputs: Named, weights: Tensor) -> tuple[Named, Tensor]:
    device = network.head.weight.device
    return {name: values.to(device) for name, values in inputs.items()}, weights.to(device)


def _differences(network: RewardNetwork, inputs: Named, weights: Tensor) -> Tensor:
    """(B, E) φ of segment a minus that of b, on the host."""
    segments = network.segments(*_on_device(network, inputs, weights))
    return (segments[:, 0] - segments[:, 1]).cpu().double()


def _curves(
    model: RewardModel,
    dataset: Dataset,
    settings: RewardSettings,
    tasks: Sequence[str],
    thetas: Tensor,
    reasons: Mapping[str, Tensor],
) -> Callable[[], dict[str, float]] | None:
    """Measures BT(Δr) and accuracy along ``thetas``, on a sample that is the same every time and in every run."""
    spec, framed = model.spec.of(tasks[0]), model.spec.frame_size is not None
    count, samples = _PIXEL_CURVE_SAMPLE if framed else _CURVE_SAMPLE
    if not (pairs := validation_pairs(dataset, settings.eval_labels, tasks, count)):
        return None
    labels = np.array([pair.label for pair in pairs])
    by_task = dict(zip(spec.instructions, thetas, strict=True))
    along = torch.stack([reasons.get(pair.aspect or "", by_task[pair.task]) for pair in pairs])

    @functools.cache
    def sample() -> tuple[Named, Tensor]:
        named = {episode for pair in pairs for episode, _, _ in pair.spans}
        inputs = spec.read(dataset, "validation", tasks, named, model.task_embeddings.device)
        segments = Segments(pairs, inputs.steps, summed=any(map(model.counts_length, tasks)), by_pair=True)
        with seeded(0, torch.device("cpu")):
            rows, weights = segments.rows(samples=samples, framed=framed)
        return inputs[rows], weights

    def measure() -> dict[str, float]:
        network = model.network(tasks[0])
        if spec.bounded:
            inputs, weights = _on_device(network, *sample())
            scores = network.bounded_scores(network(inputs), weights, along.to(weights))
            logits = (scores[:, 0] - scores[:, 1]).cpu().numpy()
        else:
            logits = (_differences(network, *sample()) * along).sum(-1).numpy()
        right = hits(logits, labels)
        return {LOSS: log_loss(logits, labels)} | ({ACCURACY: float(right.mean())} if len(right) else {})

    return measure


@torch.no_grad()
def _measure_spreads(model: RewardModel, phase: Phase, tasks: Sequence[str], reasons: Mapping[str, Tensor]) -> None:
    """Fill in the ``spread`` of each of the model's reasons, on batches of its training."""
    blocks, names = list[Tensor](), [*model.spec.widths, "frames"]
    with seeded(0, model.task_embeddings.device):
        while sum(map(len, blocks)) < _SPREAD_PAIRS:
            _, _, _, weights, *steps = phase.draw()
            blocks.append(_differences(model.network(tasks[0]), dict(zip(names, steps, strict=False)), weights))
    differences = torch.cat(blocks)

    def spread(directions: Tensor) -> float:
        return max(float((differences @ directions.cpu().double().T).square().mean().sqrt()), 1e-30)

    unit = spread(model.task_embeddings[[list(model.spec.instructions).index(task) for task in tasks]])
    for key, reason in (known := model.spec.reasons or {}).items():
        own = torch.stack([reasons[text] for text in reason.sentences]).mean(0)
        reason.spread = (
            spread((direction_of(key, known, model.spec.language_model) if reason.signs else own)[None]) / unit
        )


def _settle_endings(model: RewardModel, dataset: Dataset, task: str, pairs: Sequence[Pair]) -> dict[str, float]:
    """What the task's endings are worth. Where there is one kind, the reward is offset so that it is worth 0."""
    episodes, summed = dataset.episodes("train", tasks=[task], arrays=()), model.counts_length(task)
    if model.spec.by_aspect or not (summed or any(episode.terminated for episode in episodes)):
        return {}
    pairs, scored = comparisons([pair for pair in pairs if pair.task == task], episodes, summed=summed), None
    if model.spec.frame_size:
        scored = {episode.episode_id for episode in episodes[:: max(len(episodes) // _PIXEL_EPISODES, 1)]}
        scored |= {name for pair in pairs for name, _, _ in pair.spans}
    worths = ending_worths(pairs, episodes, model.step_rewards(dataset, task, episodes=scored), summed=summed)
    if len(worths) != 1:
        return worths
    model.spec.offsets[task] = -sum(worths.values())
    return dict.fromkeys(worths, 0)


_ENOUGH_ANSWERS = 300
"""Once the folds so far hold out this many, the rest are not trained."""
_TEMPERATURES = 0.1, 1000.0


def out_of_fold_logits(model: RewardModel, dataset: Dataset, batches: Batches) -> Floats:
    """(N,) for each pair, from a new network that trained on neither of its episodes. NaN where none did."""
    settings, pairs, device = batches.settings, batches.pairs, model.task_embeddings.device
    task, logits = batches.tasks[0], np.full(len(pairs), np.nan)
    folds = episode_folds(pairs, settings.folds) if settings.folds else []
    folds = folds[: math.ceil(len(folds) * _ENOUGH_ANSWERS / count_answers(pairs))]
    spec = model.spec.model_copy(update={"separate_tasks": model.spec.separate_tasks and [task], "temperatures": {}})
    with progress(f"Cross-validating {batches.name}", len(folds), quiet=not folds) as advance:
        for number, fold in enumerate(folds):
            with seeded(derive_seed(settings.seed, "fold", number), device):
                trial = RewardModel(spec, settings.reward_network).to(device)
                trial.network(task).standardize.load_state_dict(model.network(task).standardize.state_dict())
                phase = batches.phase(trial.network(task), torch.from_numpy(fold.trained))
                take = stepper(phase, Adam(phase), device)
                for step in range(phase.steps):
                    take(step)
            thetas = model.task_embeddings
            if settings.reason_use.readout:
                thetas = reason_directions(list(spec.instructions), [pairs[n] for n in fold.trained], batches.reasons)
            trial.task_embeddings.copy_(thetas)
            logits[fold.held] = trial.eval().logits(dataset, [pairs[n] for n in fold.held], read=batches.inputs)
            advance(1)
    return logits


def fit_temperature(logits: Floats, labels: Floats) -> float:
    """What held-out ``logits`` are best divided by. It is 1 where too few are known.

    As in Platt scaling, labels are drawn a little toward a half, so that a run of hits does not claim certainty.
    """
    known = ~np.isnan(logits)
    if (count := int(known.sum())) < FEWEST_PAIRS:
        return 1
    from scipy.optimize import minimize_scalar  # Slow to import, and many labels need no temperature.

    targets = (count * labels[known] + 2) / (count + 4)
    found = minimize_scalar(lambda log: log_loss(logits[known] / math.exp(log), targets), bounds=np.log(_TEMPERATURES))
    return math.exp(found.x)

"""Choosing what a reward model trains on."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import random_stream
from data_cards.base.settings import flag
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from trainer.core.memory import require_room
from trainer.rewards.inputs import choose_cameras, choose_inputs
from trainer.rewards.settings import (
    ASPECTS_ENCODER,
    PIXEL_DEFAULTS,
    ReadoutSettings,
    ReasonedSettings,
    ReCouPLeSettings,
    RewardSettings,
)
from trainer.runs.labels import training_labels
from trainer.runs.sources import (
    Plan,
    choose_dataset,
    lasting_name,
    suggested,
    tie_warnings,
    training_pairs,
    training_tasks,
    with_lengths,
)


def plan_reward(settings: RewardSettings) -> Plan[RewardSettings]:
    dataset, settings = _resolve(settings)
    tasks, pairs = settings.tasks or (), _pairs(dataset, settings)
    warnings = tie_warnings(pairs, settings.labels or DEFAULT_LABELS)
    if all(pair.label == 0.5 for pair in pairs):
        raise PrefkitError(f"{warnings[0]} Choose other --labels, or add a label set that has winners.")
    require_decided(dataset, settings.eval_labels, set(dataset.tasks("train")) - set(tasks))
    longest = max(max(pair.lengths) for pair in pairs)
    steps = 1 if "pixels" in (settings.inputs or ()) else min(settings.segment_samples or longest, longest)
    networks = len(tasks) if settings.model_for_each_task else 1
    require_room(settings.device, networks, settings.hidden_size, 2 * settings.batch_size * steps)
    return Plan(dataset, with_lengths(dataset, settings, pairs), pairs, warnings)


def require_decided(dataset: Dataset, labels: str, skip: Collection[str] = ()) -> None:
    """Refuse labels against which there would be no accuracy at all."""

    def decides(name: str) -> bool:
        return any(p.label != 0.5 and p.task not in skip for s in dataset.splits for p in dataset.pairs(s, name))

    if not decides(labels):
        other = next(filter(decides, dataset.label_sets), None)
        raise PrefkitError(
            f"No pair of these tasks has a winner in the label set {labels!r}, so there is no accuracy to measure. "
            + (f"Use --eval-labels {other}." if other else "Add a label set that has winners.")
        )


def is_explained(pair: Pair) -> bool:
    return bool(pair.reason) and pair.label != 0.5


def reads_out_reasons(settings: RewardSettings) -> bool:
    return isinstance(settings, ReadoutSettings) and settings.readout == "reasons"


def shuffle_reasons(pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """The same pairs, with the reasons of each task dealt out again among the pairs that had one."""
    shuffled = list(pairs)
    for task in dict.fromkeys(pair.task for pair in pairs):
        places = [index for index, pair in enumerate(pairs) if pair.task == task and is_explained(pair)]
        for place, source in zip(places, random_stream(seed, task, "shuffle").permutation(places), strict=True):
            shuffled[place] = replace(pairs[place], reason=pairs[source].reason, reason_key=pairs[source].reason_key)
    return shuffled


def _resolve(settings: RewardSettings) -> tuple[Dataset, RewardSettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    try:
        dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    except PrefkitError as error:
        if not reads_out_reasons(settings):
            raise
        raise PrefkitError(str(error).replace("bt-multi instead", "bt-multi without --readout reasons")) from None
    labels = training_labels(settings.needs, dataset, settings.tasks)
    inputs = choose_inputs(dataset, settings.inputs)
    scored_on_own = settings.eval_labels == DEFAULT_LABELS and DEFAULT_LABELS not in dataset.label_sets
    chosen: dict[str, object] = {
        "inputs": inputs,
        "data": source,
        "labels": dataset.label_set(labels),
        "eval_labels": dataset.label_set(labels if scored_on_own else settings.eval_labels),
        "tasks": training_tasks(dataset, settings.tasks, labels),
    }
    weighs_aspects = "aspects" in dataset.manifest.label_sets[dataset.label_set(labels)].settings
    if weighs_aspects and "language_model" not in settings.model_fields_set:
        chosen["language_model"] = ASPECTS_ENCODER
    elif (folder := lasting_name(settings.language_model)) != settings.language_model:
        chosen["language_model"] = folder
    if "pixels" in inputs:
        chosen["image_encoder"] = settings.image_encoder and lasting_name(settings.image_encoder)
        chosen["cameras"] = choose_cameras(dataset, settings.cameras)
    elif unused := settings.changed(["image_size", "pooling", "cameras", "image_encoder"]):
        raise PrefkitError(f"{flag(unused[0])} has no effect without pixels. Leave it out, or add pixels to --inputs.")
    if settings.image_encoder and (unused := settings.changed(["image_size", "pooling"])):
        raise PrefkitError(f"{flag(unused[0])} has no effect with --image-encoder. Leave it out.")
    if "pixels" in inputs and not settings.image_encoder:
        chosen |= {name: value for name, value in PIXEL_DEFAULTS.items() if name not in settings.model_fields_set}
    if isinstance(settings, ReCouPLeSettings):
        chosen["variant"] = settings.variant or suggested(dataset, ReCouPLeSettings, "variant", "ic")
        if settings.printed_ic and chosen["variant"] != "ic":
            raise PrefkitError("--printed-ic has no effect on the ec variant. Add --variant ic.")
    return dataset, settings.model_copy(update=chosen)


def _pairs(dataset: Dataset, settings: RewardSettings) -> list[Pair]:
    pairs = training_pairs(dataset, settings.labels or DEFAULT_LABELS, settings.tasks or ())
    # θ is the manifest's sentence for the task, in training as in every prediction.
    pairs = [replace(pair, instruction=dataset.manifest.tasks[pair.task].instruction) for pair in pairs]
    if not isinstance(settings, ReasonedSettings):
        return pairs if reads_out_reasons(settings) else [replace(pair, reason=None) for pair in pairs]
    if not settings.shuffle_reasons:
        return pairs
    explained = {(pair.task, pair.reason) for pair in pairs if is_explained(pair)}
    if len(explained) == len({task for task, _ in explained}):
        raise PrefkitError(
            "--shuffle-reasons would change nothing, as no task has two reasons. In its place, use --random-reasons."
        )
    return shuffle_reasons(pairs, settings.seed)

"""What a policy trains on."""

import math
from pathlib import Path
from typing import Any

import annotators
import datagen
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import locked
from data_cards.base.settings import known_tasks
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import NO_STATE
from data_cards.store.reader import Dataset, open_dataset
from data_cards.store.writer import check_editable
from trainer.core.memory import require_room
from trainer.policies.settings import TRUE_REWARD, PolicySettings
from trainer.rewards.plan import checked_inputs, observation_columns
from trainer.runs.folder import open_run
from trainer.runs.sources import (
    Plan,
    choose_dataset,
    copy_warnings,
    lasting_name,
    tie_warnings,
    training_labels,
    training_pairs,
    training_tasks,
    with_lengths,
)


def plan_policy(settings: PolicySettings) -> Plan[PolicySettings]:
    dataset, settings = _resolve(settings)
    settings = settings.resolved().suited_to(dataset)
    tasks, pairs, warnings = settings.tasks or (), [], []
    if labels := settings.labels:
        pairs = training_pairs(dataset, labels, tasks)
        warnings = tie_warnings(pairs, labels) + copy_warnings(dataset, labels, tasks)
    networks, *batch = settings.footprint(max((max(pair.lengths) for pair in pairs), default=0))
    require_room(settings.device, len(tasks) * networks, settings.hidden_size, *batch)
    if dataset.cameras and not settings.inputs:
        ignored = f"The policy reads only the state, and ignores the dataset's cameras ({', '.join(dataset.cameras)})."
        warnings.append(f"{ignored} To use them, add --inputs pixels,robot.")
    if (reward := settings.given_reward) and reward != TRUE_REWARD and "state" not in (settings.inputs or ["state"]):
        model, own = open_run(reward, "reward").config["model"], policy_columns(dataset, tasks[0], settings) or []
        fields, read = model["observation_fields"], model.get("observation_columns")
        if more := [name for at, name in enumerate(fields) if (read is None or at in read) and at not in own]:
            warnings.append(f"The given reward model reads fields that the policy does not, such as {more[0]}.")
    return Plan(dataset, with_lengths(dataset, settings, pairs), pairs, warnings)


def policy_columns(dataset: Dataset, task: str, settings: PolicySettings) -> list[int] | None:
    """Those of an observation that a run reads, fingers included. ``None`` where it reads the state, and no more."""
    if (inputs := settings.inputs or ("state",)) == ("state",):
        return None
    read = inputs if inputs == ("pixels",) else (*inputs, "fingers")
    return observation_columns(dataset, task, read, settings.robot_fields)


def _resolve(settings: PolicySettings) -> tuple[Dataset, PolicySettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    stateless = any(info.observation_fields == [NO_STATE] for info in dataset.manifest.tasks.values())
    inputs = settings.inputs or (("pixels",) if stateless and dataset.cameras else ())
    if stateless and dataset.cameras and "pixels" not in inputs:
        raise PrefkitError(f"{dataset.root} has no states. Use --inputs pixels.")
    chosen: dict[str, Any] = checked_inputs(settings, dataset, inputs, settings.cameras or tuple(dataset.cameras))
    chosen |= {"data": source, "inputs": inputs or None}
    if reward := settings.given_reward:
        if settings.labels or settings.shuffle_labels or settings.comparisons or settings.changed(["lengths"]):
            raise PrefkitError("With --reward no preferences are read. Leave out the flags that choose them.")
        chosen["reward"] = reward if reward == TRUE_REWARD else lasting_name(reward)
        # A given reward needs no preferences, so a held-out task will do.
        chosen["tasks"] = known_tasks(settings.tasks or training_tasks(dataset, None), dataset.tasks())
        return dataset, settings.model_copy(update=chosen)
    labels = chosen["labels"] = training_labels(settings.needs, dataset, settings.tasks)
    if labels not in dataset.label_sets:
        training_tasks(dataset, settings.tasks)  # Refused now, and not after minutes of simulation.
        dataset = _with_labels(dataset.root, labels)
    chosen["tasks"] = training_tasks(dataset, settings.tasks, labels)
    dense = dataset.manifest.label_sets[labels].dense
    if settings.comparisons == "dense" and not dense:
        raise PrefkitError(
            f"The label set {labels!r} has no scores that compare across pairs. Use --comparisons sparse."
        )
    chosen["comparisons"] = settings.comparisons or ("dense" if dense else "sparse")
    return dataset, settings.model_copy(update=chosen)


def add_teacher_labels(folder: Path, name: str, settings: dict[str, Any]) -> Dataset:
    """Give a dataset the label set ``name``, in place of any that a teacher has made under that name."""
    dataset = open_dataset(folder)
    return annotators.annotate(
        dataset,
        name,
        annotators.AnnotateSettings(**settings),
        overwrite=True,
        experts=datagen.experts_of(dataset),
        more_aspects=datagen.aspects_of(dataset),
        values=datagen.values_of(dataset),
    )


def _with_labels(root: Path, teacher: str) -> Dataset:
    """Runs that start together take turns, as the second would replace the shards that the first is reading."""
    try:
        check_editable(root)
        with locked(root, "policy-labels.lock", wait=math.inf):
            if teacher in (dataset := open_dataset(root)).label_sets:
                return dataset
            notice(f"Adding the label set {teacher!r} to {root}. To train on another, name it with --labels.")
            return add_teacher_labels(root, teacher, {"teacher": teacher})
    except PrefkitError as error:
        raise PrefkitError(
            f"The label set {teacher!r} could not be added. {error}\n"
            f"Or train on the labels that the dataset has: add --labels {DEFAULT_LABELS}."
        ) from None

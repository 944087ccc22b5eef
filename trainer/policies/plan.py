"""Choosing what a policy trains on."""

import math
from typing import Any

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import locked
from data_cards.base.settings import known_tasks
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Pair
from data_cards.store.draft import check_editable
from data_cards.store.reader import Dataset, open_dataset
from trainer import simulation
from trainer.core.memory import require_room
from trainer.policies.settings import TRUE_REWARD, CPLSettings, PIQLSettings, PolicySettings, PPLSettings
from trainer.runs.labels import copy_warnings, training_labels
from trainer.runs.sources import (
    Plan,
    choose_dataset,
    has_column,
    lasting_name,
    suggested,
    tie_warnings,
    training_pairs,
    training_tasks,
    with_lengths,
)

_CPL_LAMBDA = 0.5
"""That of CPL's code."""


def plan_policy(settings: PolicySettings) -> Plan[PolicySettings]:
    dataset, settings = _resolve(settings)
    pairs = training_pairs(dataset, settings.labels, settings.tasks or ()) if settings.labels else []
    _require_room(settings, pairs)
    warnings = tie_warnings(pairs, settings.labels or "")
    if settings.labels:
        warnings += copy_warnings(dataset, settings.labels, settings.tasks or ())
    if dataset.cameras:
        warnings.append(
            f"The policy reads the state alone, and not the dataset's cameras ({', '.join(dataset.cameras)}). "
            "It cannot react to anything that only they show."
        )
    return Plan(dataset, with_lengths(dataset, settings, pairs), pairs, warnings)


def _resolve(settings: PolicySettings) -> tuple[Dataset, PolicySettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    dataset, source = choose_dataset(settings.data, settings.needs, settings.tasks)
    chosen: dict[str, Any] = {"data": source}
    if reward := settings.given_reward:
        if settings.labels or settings.shuffle_labels or settings.comparisons or settings.changed(["lengths"]):
            raise PrefkitError("With --reward no preferences are read. Leave out the flags that choose them.")
        chosen["reward"] = reward if reward == TRUE_REWARD else lasting_name(reward)
        # A given reward needs no preferences, so a held-out task will do.
        chosen["tasks"] = known_tasks(settings.tasks or training_tasks(dataset, None), dataset.tasks())
        return dataset, settings.resolved().model_copy(update=chosen)
    chosen["labels"] = training_labels(settings.needs, dataset, settings.tasks)
    if chosen["labels"] not in dataset.label_sets:
        training_tasks(dataset, settings.tasks)  # Refused now, and not after minutes of simulation.
        dataset = _with_labels(dataset, chosen["labels"])
    chosen["tasks"] = training_tasks(dataset, settings.tasks, chosen["labels"])
    dense = dataset.manifest.label_sets[chosen["labels"]].dense
    if settings.comparisons == "dense" and not dense:
        raise PrefkitError(
            f"The label set {chosen['labels']!r} holds for its own pairs only. Use --comparisons sparse."
        )
    chosen["comparisons"] = settings.comparisons or ("dense" if dense else "sparse")
    if isinstance(settings, CPLSettings):
        settings = settings.resolved()
        if settings.likelihood == "squared" and dataset.manifest.facts.action_sizes:
            raise PrefkitError(f"{dataset.root} has discrete actions, which have no squared error. Drop --likelihood.")
        if not settings.is_centred and settings.lambda_loser is None:
            chosen["lambda_loser"] = suggested(dataset, CPLSettings, "lambda_loser", _CPL_LAMBDA)
    if isinstance(settings, PPLSettings) and settings.policy_labels is None:
        chosen["policy_labels"] = "true" if has_column(dataset, "log_probs", chosen["tasks"]) else "deterministic"
        if chosen["policy_labels"] == "deterministic":
            notice(
                f"{dataset.root} has no log-probs, so PPL uses deterministic pseudo-labels. "
                "--policy-labels estimated would clone each behaviour policy instead."
            )
    return dataset, settings.model_copy(update=chosen)


def _with_labels(dataset: Dataset, teacher: str) -> Dataset:
    """Runs that start together take turns, as the second would replace the shards that the first is reading."""
    try:
        check_editable(root := dataset.root)
        with locked(root, "policy-labels.lock", wait=math.inf):
            if teacher in (dataset := open_dataset(root)).label_sets:
                return dataset
            notice(f"Adding the label set {teacher!r} to {root}. To train on another, name it with --labels.")
            return simulation.annotate(root, teacher, {"teacher": teacher})
    except PrefkitError as error:
        raise PrefkitError(
            f"The label set {teacher!r} could not be added. {error}\n"
            f"Or train on the labels that the dataset has: add --labels {DEFAULT_LABELS}."
        ) from None


def _require_room(settings: PolicySettings, pairs: list[Pair]) -> None:
    rows, comparisons = getattr(settings, "batch_size", 0), 0
    if isinstance(settings, CPLSettings):
        comparisons = 2 * rows**2 if settings.comparisons == "dense" else 0
        rows *= 2 * max(max(pair.lengths) for pair in pairs)
    networks = len(settings.tasks or ()) * (8 if isinstance(settings, PIQLSettings) else 3)
    require_room(settings.device, networks, settings.hidden_size, rows, comparisons)

"""Choosing what a policy trains on."""

from typing import Any

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.names import DEFAULT_LABELS, known_tasks
from data_cards.reader import Dataset
from data_cards.records import Pair
from trainer.memory import require_room
from trainer.needs import Needs, choose_dataset, has_column
from trainer.policies.settings import CPLSettings, PIQLSettings, PolicySettings, PPLSettings
from trainer.sources import Plan, lasting_name, tie_warnings, training_pairs, training_tasks

TRUE_REWARD = "true"


def plan_policy(settings: PolicySettings) -> Plan[PolicySettings]:
    dataset, settings = _resolve(settings)
    pairs = training_pairs(dataset, settings.labels, settings.tasks or ()) if settings.labels else []
    _require_room(settings, pairs)
    return Plan(dataset, settings, pairs, tie_warnings(pairs, settings.labels or ""))


def given_reward(settings: PolicySettings) -> str | None:
    return settings.reward if isinstance(settings, PIQLSettings) else None


def _needs(settings: PolicySettings) -> Needs:
    if reward := given_reward(settings):
        return Needs(rewards=reward == TRUE_REWARD)
    labels = (settings.labels,) if settings.labels else ("regret", DEFAULT_LABELS)
    # PPL takes a named dataset that has no log-probs, but does not choose one.
    wanted = ("true",) if settings.data else ("true", None)
    return Needs(labels, log_probs=isinstance(settings, PPLSettings) and settings.policy_labels in wanted)


def _resolve(settings: PolicySettings) -> tuple[Dataset, PolicySettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    needs = _needs(settings)
    dataset, source = choose_dataset(settings.data, needs, settings.tasks)
    chosen: dict[str, Any] = {"data": source}
    if reward := given_reward(settings):
        if settings.labels or settings.shuffle_labels or settings.comparisons:
            raise PrefkitError("With --reward no preferences are read. Leave out the flags that choose them.")
        chosen["reward"] = reward if reward == TRUE_REWARD else lasting_name(reward)
        # A given reward needs no preferences, so a held-out task will do.
        chosen["tasks"] = known_tasks(settings.tasks or training_tasks(dataset, None), dataset.tasks())
        return dataset, settings.model_copy(update=chosen)
    chosen["labels"] = needs.label_set(dataset)
    chosen["tasks"] = training_tasks(dataset, settings.tasks, chosen["labels"])
    dense = dataset.manifest.label_sets[chosen["labels"]].dense
    if settings.comparisons == "dense" and not dense:
        raise PrefkitError(
            f"The label set {chosen['labels']!r} holds for its own pairs only. Use --comparisons sparse."
        )
    chosen["comparisons"] = settings.comparisons or ("dense" if dense else "sparse")
    if isinstance(settings, CPLSettings) and settings.lambda_loser is None:
        chosen["lambda_loser"] = _usual_lambda(dataset)
    if isinstance(settings, PPLSettings) and settings.policy_labels is None:
        chosen["policy_labels"] = "true" if has_column(dataset, "log_probs", chosen["tasks"]) else "deterministic"
        if chosen["policy_labels"] == "deterministic":
            notice(
                f"{dataset.root} has no log-probs, so PPL uses deterministic pseudo-labels. "
                "--policy-labels estimated would clone each behaviour policy instead."
            )
    return dataset, settings.model_copy(update=chosen)


def _require_room(settings: PolicySettings, pairs: list[Pair]) -> None:
    rows, comparisons = getattr(settings, "batch_size", 0), 0
    if isinstance(settings, CPLSettings):
        comparisons = 2 * rows**2 if settings.comparisons == "dense" else 0
        rows *= 2 * max(pair.length for pair in pairs)
    networks = len(settings.tasks or ()) * (8 if isinstance(settings, PIQLSettings) else 2)
    require_room(settings.device, networks, settings.hidden_size, rows, comparisons)


def _usual_lambda(dataset: Dataset) -> float:
    """A high λ pushes the policy past the winners, away from the losers.

    That helps where even the winners are biased, and harms where they are already experts.
    """
    generator = dataset.manifest.generator
    behavior = generator.settings.get("behavior") or ("own" if generator.settings.get("policy") else "mixed")
    if generator.name != "metaworld" or behavior == "own":
        return 0.5
    return 0.1 if behavior == "mixed" and not generator.settings.get("online") else 0.9

"""From what a method needs: the choice of a default dataset, and every refusal of one that lacks something."""

import itertools
import shlex
from collections.abc import Collection
from pathlib import Path

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import cached_hub_id
from data_cards.format.facts import ACTION_KINDS, LOG_PROB_KINDS
from data_cards.format.manifest import MANIFEST
from data_cards.format.records import NO_ACTION, NO_STATE
from data_cards.store.reader import Dataset, missing_labels, open_dataset
from trainer import simulation
from trainer.core.needs import Needs
from trainer.runs.labels import has_reasons, possible_labels
from trainer.runs.sources import lasting_name

DATA_FOLDER = Path("data")


def _lack(needs: Needs, dataset: Dataset, tasks: Collection[str] | None = None) -> str | None:
    """The first thing that ``dataset`` lacks for ``tasks``, and what to do about it."""
    root = dataset.root
    if "train" not in dataset.splits and (needs.labels or tasks is None):
        return f"{root} has no train split. Add one, or choose another dataset."
    labels = next(iter(possible_labels(needs, dataset, tasks)), None)
    if needs.labels and labels is None:
        return str(missing_labels(dataset, needs.labels[-1]))
    if sum(dataset.manifest.facts.action_sizes or ()) > limits.DISCRETE_ACTIONS:
        return f"{root} has more discrete actions than the limit of {limits.DISCRETE_ACTIONS:,}."
    if needs.control and (lack := _uncontrollable(dataset, tasks)):
        return f"{root} has {lack}, so no policy can be fitted to it. A reward model, such as bt, can."
    if needs.videos and not dataset.manifest.shards("videos"):
        return f"A pixel model needs videos, and {root} has none. Train with --inputs state,actions."
    pairs = dataset.pairs("train", labels, tasks=tasks) if needs.reasons and labels else []
    if labels and pairs and not any(pair.reason and pair.label != 0.5 for pair in pairs):
        fix = _reasons_fix(dataset, labels, tasks)
        return f"This method needs reasons, and the label set {labels!r} of {root} has none. {fix}"
    if needs.rewards and not has_column(dataset, "rewards", tasks):
        return f"{root} has episodes without rewards. Leave out --reward, to fit one to the preferences."
    if needs.log_probs and not has_column(dataset, "log_probs", tasks):
        return f"{root} has episodes without log-probs. Use --policy-labels estimated or deterministic."
    return None


def _uncontrollable(dataset: Dataset, tasks: Collection[str] | None) -> str | None:
    facts = dataset.manifest.facts
    for info in (info for task, info in dataset.manifest.tasks.items() if tasks is None or task in tasks):
        if info.observation_fields == [NO_STATE] or info.action_fields == [NO_ACTION]:
            return "no actions" if info.action_fields == [NO_ACTION] else "no states"
    if facts.action_space and facts.action_space.kind not in ACTION_KINDS:
        return f"{facts.action_space.kind} actions"
    return None if facts.log_prob_kind in (None, *LOG_PROB_KINDS) else f"{facts.log_prob_kind} log-probs"


def has_column(dataset: Dataset, column: str, tasks: Collection[str] | None = None) -> bool:
    """Whether every episode of ``tasks`` has the array ``column``; by default, every training episode."""
    splits = ["train"] if tasks is None else [split for split in ("train", "test_heldout") if split in dataset.splits]
    episodes = (e for split in splits for e in dataset.iter_episodes(split, tasks=tasks, arrays=[column]))
    return all(getattr(episode, column) is not None for episode in episodes)


def choose_dataset(source: str | None, needs: Needs, tasks: Collection[str] | None = None) -> tuple[Dataset, str]:
    """The dataset that ``--data`` names, or else the newest under ``data/`` that meets ``needs``.

    Also returns a name that opens it again from any folder.
    """
    if source is None:
        source = str(_newest(needs))
    dataset = open_dataset(source)
    if lack := _lack(needs, dataset, tasks):
        raise PrefkitError(lack)
    return dataset, cached_hub_id(dataset.root) or lasting_name(source)


def _newest(needs: Needs) -> Path:
    manifests = sorted(DATA_FOLDER.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime, reverse=True)
    folders = [manifest.parent for manifest in manifests]
    # A damaged dataset is an error here. Passing over it would train on other data than the user expects.
    chosen = next((folder for folder in folders if not _lack(needs, open_dataset(folder))), None)
    others = ", ".join(str(folder) for folder in folders if folder != chosen)
    if chosen is None:
        found = f" (only {others})" if others else ""
        raise PrefkitError(f"There is no dataset with {needs} under data/{found}. Name one with --data{_maker(needs)}")
    notice(f"Training on {chosen}." + (f" Also here, for --data: {others}." if others else ""))
    return chosen


def _maker(needs: Needs) -> str:
    """The end of a sentence, with a command that generates such a dataset, if one does."""
    labels = needs.labels[-1] if needs.labels else None
    if not (example := simulation.example_command(labels, reasons=needs.reasons, videos=needs.videos)):
        return "."
    generator, flags = example
    name = _free_name(generator, [path.name for path in DATA_FOLDER.glob("*")])
    return f", or run: pref-gen {generator}{flags}" + (f" --out {DATA_FOLDER / name}" if name != generator else "")


def _reasons_fix(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> str:
    if other := next((name for name in dataset.label_sets if has_reasons(dataset, name, tasks)), None):
        return f"Train bt-multi instead, or use --labels {other}."
    if cached_hub_id(dataset.root) or not all(info.reward_terms for info in dataset.manifest.tasks.values()):
        return "Train bt-multi instead, which reads none."
    name = _free_name("explained", dataset.label_sets)
    return (
        f"Train bt-multi instead, or train with --labels {name} after: pref-gen annotate "
        f"{shlex.quote(str(dataset.root))} --name {name} --labels {labels} --reasons-only --reasons softmax"
    )


def _free_name(name: str, taken: Collection[str]) -> str:
    return next(n for n in itertools.chain([name], (f"{name}-{i}" for i in itertools.count(2))) if n not in taken)

"""What a run reads: its dataset, chosen and checked by what the method needs, and its label set, tasks and pairs."""

import functools
import itertools
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import cached_hub_id
from data_cards.base.settings import known_tasks
from data_cards.format.facts import ACTION_KINDS, LOG_PROB_KINDS, POLICY_TEACHER
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.manifest import MANIFEST
from data_cards.format.records import NO_ACTION, NO_STATE, Pair
from data_cards.store.reader import Dataset, missing_labels, open_dataset
from data_cards.store.validation import copied_episodes
from trainer.core.settings import AnySettings, Needs, RunSettings

_JUDGES = {
    "teacher": "the simulated teacher {}",
    "model": "the model {}",
    "people": "labelled by {}",
    "import": "imported",
    "merge": "merged from {}",
}
_copies = functools.lru_cache(maxsize=1)(copied_episodes)


def judge_of(dataset: Dataset, labels: str) -> str:
    """Where a label set's answers came from, in a few words."""
    info = dataset.manifest.label_sets[dataset.label_set(labels)]
    return _JUDGES.get(info.origin, "{}").format(info.annotator)


def is_simulated(dataset: Dataset, labels: str) -> bool:
    info = dataset.manifest.label_sets.get(labels)
    if info and info.origin == "merge":
        return all(is_simulated(dataset, name) for name in info.voters if name != labels)
    return info is None or info.origin == "teacher"


def has_reasons(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> bool:
    return any(pair.reason and pair.label != 0.5 for pair in dataset.pairs("train", labels, tasks=tasks))


def possible_labels(needs: Needs, dataset: Dataset, tasks: Collection[str] | None) -> list[str]:
    """The label sets that may be meant: the named or usual one, and without ``--labels`` any other that would do.

    A simulated set does not compete with the usual one. For a policy, that one may be still to be made.
    """
    sets = dataset.manifest.label_sets
    known = [*sets, needs.control and dataset.manifest.facts.suggested.get(POLICY_TEACHER)]
    usual = [name for given in needs.labels if (name := given.removeprefix("pairs_")) in known][:1]
    if needs.labels_named or not needs.labels:
        return usual

    def would_do(name: str) -> bool:
        if needs.reasons:
            return has_reasons(dataset, name, tasks)
        repeats_usual = sets[name].keeps_labels and sets[name].settings.get("labels") in usual
        return not repeats_usual and bool(dataset.pairs("train", name, tasks=tasks))

    rivals = [name for name in sets if name not in usual and not (usual and is_simulated(dataset, name))]
    if others := list(filter(would_do, rivals)):
        return [name for name in usual if not needs.reasons or would_do(name)] + others
    return usual or rivals[:1]


def training_labels(needs: Needs, dataset: Dataset, tasks: Collection[str] | None) -> str:
    """The one label set that can be meant, in a dataset that meets ``needs``."""
    first, *others = possible_labels(needs, dataset, tasks)
    if others:
        names = [name for name in (first, *others) if name in dataset.label_sets]
        listed = ", ".join(f"{name} ({judge_of(dataset, name)})" for name in names)
        raise PrefkitError(
            f"{dataset.root} has more than one label set that could be meant. It has {listed}. "
            f"Say which to train on, such as --labels {first} or --labels {others[-1]}."
        )
    return first


def scored_pairs(dataset: Dataset, split: str, labels: str, tasks: Collection[str] | None) -> list[Pair]:
    """The pairs that a figure is measured on. In ``validation``, none shows a copy of a training episode."""
    pairs = dataset.pairs(split, labels, tasks=tasks) if split in dataset.splits else []
    copies = _copies(dataset) if pairs and split == "validation" else ()
    return [pair for pair in pairs if pair.episode_a not in copies and pair.episode_b not in copies]


def copy_warnings(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> list[str]:
    """A sentence on the pairs that :func:`scored_pairs` leaves out, if there are any."""
    if not _copies(dataset):
        return []
    stored = len(dataset.pairs("validation", labels, tasks=tasks))
    if not (left_out := stored - len(scored_pairs(dataset, "validation", labels, tasks))):
        return []
    counted = f"{left_out} of the {stored} validation pairs in {labels!r}"
    return [f"{counted} show a copy of a training episode, so they are left out of every figure."]


DATA_FOLDER = Path("data")
_LENGTH_NOTICES = {
    "mean": "so their mean reward per step is compared. If length mattered to the judges, add --lengths sum.",
    "sum": "and their sums are compared. If length did not matter to the judges, add --lengths mean.",
}


def _lack(needs: Needs, dataset: Dataset, tasks: Collection[str] | None = None) -> str | None:
    """The first thing that ``dataset`` lacks for ``tasks``, and what to do about it."""
    root = dataset.root
    if "train" not in dataset.splits and (needs.labels or tasks is None):
        return f"{root} has no train split. Add one, or choose another dataset."
    labels = next(iter(possible_labels(needs, dataset, tasks)), None)
    if needs.labels and labels is None:
        return str(missing_labels(dataset, needs.labels[-1]))
    if labels in dataset.label_sets and not needs.reasons and (aspects := dataset.aspects(labels)):
        return (
            f"{labels!r} compares its pairs on {', '.join(aspects)}, and this needs one overall preference. "
            f"Train rfp, and score with --by {shlex.quote(aspects[0])}; or use improve --prefer."
        )
    if sum(dataset.manifest.facts.action_sizes or ()) > limits.DISCRETE_ACTIONS:
        return f"{root} has more discrete actions than the limit of {limits.DISCRETE_ACTIONS:,}."
    if needs.control and (lack := _uncontrollable(dataset, tasks)):
        return f"{root} has {lack}, so no policy can be fitted to it. A reward model, such as bt, can."
    if needs.videos and not dataset.manifest.shards("videos"):
        states = "state" if needs.control else "state,actions"
        return f"A pixel model needs videos, and {root} has none. Train with --inputs {states}."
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
        if info.action_fields == [NO_ACTION]:
            return "no actions"
        if info.observation_fields == [NO_STATE] and not dataset.cameras:
            return "no states"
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
    source = str(_newest(needs)) if source is None else source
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
    made = ["pairs"] if needs.reasons or needs.videos else ["pairs", "regret", "policy-regret"]
    if needs.labels and needs.labels[-1] not in made:
        return "."
    generator, flags = "metaworld", " --reasons softmax" if needs.reasons else ""
    if needs.videos:
        generator, flags = "maniskill", " --tasks pick,push --swap-colors"
    if needs.videos and needs.control:
        generator, flags = "metaworld", " --obs rgb --image-size 64"
    name = free_name(generator, [path.name for path in DATA_FOLDER.glob("*")])
    return f", or run: pref-gen {generator}{flags}" + (f" --out {DATA_FOLDER / name}" if name != generator else "")


def _reasons_fix(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> str:
    if other := next((name for name in dataset.label_sets if has_reasons(dataset, name, tasks)), None):
        return f"Train bt-multi instead, or use --labels {other}."
    if cached_hub_id(dataset.root) or not all(info.reward_terms for info in dataset.manifest.tasks.values()):
        return "Train bt-multi instead, which reads none."
    name = free_name("explained", dataset.label_sets)
    return (
        f"Train bt-multi instead, or train with --labels {name} after: pref-gen annotate "
        f"{shlex.quote(str(dataset.root))} --name {name} --labels {labels} --reasons-only --reasons softmax"
    )


def free_name(name: str, taken: Collection[str]) -> str:
    """The first of ``name``, ``name-2`` and so on that is not ``taken``."""
    return next(n for n in itertools.chain([name], (f"{name}-{i}" for i in itertools.count(2))) if n not in taken)


@dataclass(frozen=True)
class Plan(Generic[AnySettings]):
    """What a run will train on. Making one loads no torch, so most mistakes are refused at once."""

    dataset: Dataset
    settings: AnySettings
    """With every choice that depends on the dataset made."""
    pairs: list[Pair]
    warnings: list[str]


def lasting_name(source: str) -> str:
    """A folder's absolute path; a Hub id as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def training_tasks(dataset: Dataset, names: Sequence[str] | None, labels: str | None = None) -> tuple[str, ...]:
    """The tasks that ``--tasks`` names; by default, those of the train split that ``labels`` has pairs for."""
    available = dataset.tasks("train")
    if names is None and labels is not None:
        shards = dataset.manifest.shards(label_config(dataset.label_set(labels)), "train")
        covered = {task for path in shards for task in dataset.manifest.files[path].tasks or available}
        if covered and (bare := [task for task in available if task not in covered]):
            notice(f"The label set {labels!r} has no training pairs for {', '.join(bare)}; training on the rest.")
            names = [task for task in available if task in covered]
    tasks = tuple(available) if names is None else known_tasks(names, dataset.manifest.tasks)
    if held := next((task for task in tasks if task not in available), None):
        raise PrefkitError(f"{held} is held out of training in {dataset.root}. Choose from: {', '.join(available)}.")
    return tasks


def file_hashes(dataset: Dataset, configs: Collection[str]) -> dict[str, str]:
    """The checksum of each file in the dataset's folders ``configs``."""
    manifest = dataset.manifest
    return {path: manifest.files[path].sha256 for config in configs for path in manifest.shards(config)}


def training_pairs(dataset: Dataset, labels: str, tasks: Sequence[str]) -> list[Pair]:
    pairs = dataset.pairs("train", labels, tasks=tasks)
    covered = {pair.task for pair in pairs}
    if missing := [task for task in tasks if task not in covered]:
        rest = shlex.quote(",".join(task for task in tasks if task in covered))
        fix = f"Use --tasks {rest}" if covered else "Choose other --labels"
        raise PrefkitError(f"The label set {labels!r} has no training pairs for {', '.join(missing)}. {fix}.")
    return pairs


def tie_warnings(pairs: Sequence[Pair], labels: str) -> list[str]:
    """A sentence on the tasks whose training ``pairs`` are all ties, if there are any."""
    decided = {pair.task for pair in pairs if pair.label != 0.5}
    if not (tied := ", ".join(dict.fromkeys(pair.task for pair in pairs if pair.task not in decided))):
        return []
    return [f"Every training pair of {tied} in {labels!r} is a tie, so no preference can be learned there."]


def with_lengths(dataset: Dataset, settings: AnySettings, pairs: Sequence[Pair]) -> AnySettings:
    """With ``--lengths`` chosen, where the method has it and some of ``pairs`` need it."""
    if not (hasattr(settings, "lengths") and any(pair.length_b for pair in pairs)):
        return settings
    if (lengths := settings.lengths) is None:
        name, usual = dataset.label_set(settings.labels or DEFAULT_LABELS), "mean"
        if "unknown" in (rules := dataset.manifest.compared_lengths(dataset.manifest.label_sets[name])):
            usual = suggested(dataset, type(settings), "lengths", usual)
        lengths, *others = {usual if rule == "unknown" else rule for rule in rules}
        if others:
            raise PrefkitError(
                f"Segments differ in length, and only some of the judges behind {name!r} are known to have compared "
                "sums. Add --lengths sum if length counted, or --lengths mean if it did not."
            )
        notice(f"Segments differ in length, {_LENGTH_NOTICES[lengths]}")
    return settings.model_copy(update={"lengths": lengths})


def suggested(dataset: Dataset, kind: type[RunSettings], name: str, otherwise: Any) -> Any:
    """The value of a setting that the dataset suggests, checked as a flag would be."""
    if (value := dataset.manifest.facts.suggested.get(name)) is None:
        return otherwise
    try:
        return getattr(kind(**{name: value}), name)
    except PrefkitError as error:
        raise PrefkitError(f"The manifest of {dataset.root} suggests a bad setting: {error} Give that flag.") from None

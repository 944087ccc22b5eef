"""``--append``: a whole dataset is made in a staging folder, and then joins an existing one in a single commit."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from data_cards.base.console import notice
from data_cards.base.files import STATE_FOLDER, locked, writing
from data_cards.format import schema
from data_cards.format.folders import QUERIES, label_config
from data_cards.format.manifest import MANIFEST, PLAN, Addition, LabelSetInfo, Manifest
from data_cards.format.records import Episode, Pair
from data_cards.store.copies import Home, contents, copy_episodes, moved_rows
from data_cards.store.draft import Cards, Draft, finish_interrupted, interrupted, open_draft
from data_cards.store.fit import MisfitError, check_fit, check_rows, merge_descriptions
from data_cards.store.reader import Dataset, open_local
from data_cards.store.shards import Shard
from data_cards.store.writer import DatasetWriter, journal_path, open_writer

_STAGE = f"{STATE_FOLDER}/append"


class _NothingNewError(Exception):
    """Leaves a draft without a commit."""


class Appender(DatasetWriter):
    """A new dataset in the staging folder of ``target``. It never gets a manifest of its own."""

    def __init__(self, target: Dataset, manifest: Manifest, cards: Cards) -> None:
        super().__init__(target.root / _STAGE, manifest, cards)
        self._target = target

    def add_shard(self, name: str, shard: Shard) -> None:
        first = not self.manifest.files
        super().add_shard(name, shard)
        if first:
            check_rows(self._target, self.dataset)

    def commit(self) -> Dataset:
        root = self._target.root
        with suppress(_NothingNewError), open_draft(root, self._cards) as draft:
            _join(self.dataset, draft)
        _remove_stage(root)
        return open_local(root)


@contextmanager
def open_appender(root: Path, manifest: Manifest, cards: Cards) -> Iterator[DatasetWriter]:
    """As :func:`open_writer`, for episodes that join the dataset in ``root``. People may label it meanwhile."""
    if not ((root := root.expanduser()) / MANIFEST).exists():
        with open_writer(root, manifest, cards) as writer:
            yield writer
        return
    check_fit(target := open_local(root), manifest)
    with locked(root, "append.lock"):
        if _was_run(manifest, target.manifest):
            if interrupted(root):
                with locked(root):
                    finish_interrupted(open_local(root), cards)
            _remove_stage(root)
            notice(f"{root} already holds these episodes, so nothing was added.")
            yield DatasetWriter(root, open_local(root).manifest, cards, complete=True)
            return
        if not (root / _STAGE / PLAN).exists():
            _remove_stage(root)
        try:
            with open_writer(root / _STAGE, manifest, cards, overwrite=True):  # It resumes only the same command.
                yield Appender(target, manifest, cards)
        except MisfitError:
            _remove_stage(root)
            raise


def _was_run(new: Manifest, old: Manifest) -> bool:
    settings = new.generator.model_dump(mode="json")["settings"]
    runs = [(part.generator.name, part.generator.settings, part.versions) for part in old.parts]
    return (new.generator.name, settings, new.versions) in runs


def _remove_stage(root: Path) -> None:
    """The plan goes first, so that what a kill leaves is never resumed."""
    with writing(f"to {root}"):
        (root / _STAGE / PLAN).unlink(missing_ok=True)
    shutil.rmtree(root / _STAGE, ignore_errors=True)


def _join(new: Dataset, draft: Draft) -> None:
    """Add to the draft whatever ``new`` has and it lacks. No stored row changes."""
    manifest, old = draft.manifest, Dataset(draft.root, draft.manifest.model_copy(deep=True))
    check_fit(old, new.manifest)
    check_rows(old, new)
    policies = merge_descriptions(manifest, new.manifest)
    stored, given = contents(old), contents(new)
    copies = {content.whole: content.home for content in stored.values()}
    splits = {content.steps: content.home.split for content in stored.values()}
    homes = {}
    for name, content in given.items():
        if name in stored and stored[name].whole == content.whole:
            homes[name] = stored[name].home
        elif content.whole in copies:
            homes[name] = copies[content.whole]
    used = set()

    def place(episode: Episode, split: str) -> tuple[Episode, str] | None:
        if episode.episode_id in homes:
            return None
        content, attributes = given[episode.episode_id], episode.attributes
        terms = episode.reward_terms if manifest.tasks[episode.task].reward_terms else None
        episode = replace(episode, policy=policies[episode.policy], reward_terms=terms, episode_id="")
        if episode.episode_id in stored:  # Only its frames tell it from that one.
            episode = replace(episode, attributes=attributes | {"frames": content.whole[-20:]}, episode_id="")
        used.add(episode.policy)
        return episode, splits.get(content.steps, split)

    added = copy_episodes(new, draft, place)
    manifest.policies = {name: p for name, p in manifest.policies.items() if name in {*old.manifest.policies, *used}}
    _add_pairs(new, draft, homes | added)
    if manifest.files == old.manifest.files:
        notice(f"{draft.root} already holds these episodes, so nothing was added.")
        raise _NothingNewError
    tasks = [task for task in manifest.tasks if task not in old.manifest.tasks]
    addition = Addition(
        generator=new.manifest.generator,
        versions=new.manifest.versions,
        episodes=len(added),
        splits=Counter(home.split for home in added.values()),
        tasks=tasks,
        policies={name: stored_as for name, stored_as in policies.items() if stored_as in used},
    )
    manifest.appended.append(addition)
    for name, stored_as in addition.policies.items():
        if name != stored_as:
            notice(f"{draft.root} has another policy called {name}, so this one is stored as {stored_as}.")
    notice(f"Adding {len(added)} episodes to the {len(stored)} of {draft.root}.")
    if tasks:
        notice(f"New tasks: {', '.join(tasks)}.")


def _add_pairs(new: Dataset, draft: Draft, homes: Mapping[str, Home]) -> None:
    for split in new.splits:
        if queries := moved_rows(new.queries(split), split, homes):
            asked = {query.pair_id for query in draft.dataset.queries(split)}
            if fresh := {query.pair_id: query for query in queries if query.pair_id not in asked}:
                draft.add_table(QUERIES, split, schema.pairs_to_table(list(fresh.values()), schema.QUERIES))
        for name, info in new.manifest.label_sets.items():
            pairs = moved_rows(given := new.pairs(split, name), split, homes)
            if len(pairs) < len(given):
                notice(
                    f"{len(given) - len(pairs)} of the {len(given)} pairs for {split} in {name!r} are left out. Each "
                    "has an episode that is already in another split, and would make accuracy a measure of memory."
                )
            _add_labels(draft, name, info, split, pairs)


def _add_labels(draft: Draft, name: str, info: LabelSetInfo, split: str, pairs: list[Pair]) -> None:
    """Add to the set ``name``. Where another judge has that name, or a pair has another label, ``NAME-2`` is next."""
    sets = draft.manifest.label_sets
    for own in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
        if not pairs:
            return
        if journal_path(draft.root, own).exists() or (own in sets and not sets[own].takes(info)):
            continue
        labels = {pair.pair_id: pair.label for pair in draft.dataset.pairs(split, own)} if own in sets else {}
        fresh = {pair.pair_id: pair for pair in pairs if pair.pair_id not in labels}
        if fresh:
            stored = sets.setdefault(own, info.model_copy())
            stored.annotator = ", ".join(dict.fromkeys(f"{stored.annotator}, {info.annotator}".split(", ")))
            stored.dense = stored.dense and info.dense
            draft.add_table(label_config(own), split, schema.pairs_to_table(list(fresh.values())))
            if own != name:
                notice(f"{name!r} holds other labels, so {len(fresh)} pairs for {split} are stored in {own!r}.")
        labels |= {pair_id: pair.label for pair_id, pair in fresh.items()}
        pairs = [pair for pair in pairs if labels[pair.pair_id] != pair.label]

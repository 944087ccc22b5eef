"""``pref-gen repair``: a copy of a dataset without those faults of earlier releases that its own rows can mend."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from data_cards.base.errors import PrefkitError
from data_cards.base.text import without_paths
from data_cards.card.dataset import create_dataset
from data_cards.format.manifest import MANIFEST, Manifest
from data_cards.format.records import Episode, Pair
from data_cards.format.schema import encode_queries
from data_cards.store.append import copy_episodes, moved_rows
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.validation import copied_episodes, swapped_reasons


def repair_dataset(source: Dataset | str | os.PathLike[str], out: str | os.PathLike[str]) -> Dataset:
    """Copy a dataset to ``out``, mending what :func:`validate` says can be mended. The source is not changed.

    Local paths are cut to their last names. An episode's id follows from its policy's name, so ids may change, and
    every label moves with its episodes. Validation episodes that are copies of training episodes are left out, with
    their pairs, and so are reasons that may be about the other clip.
    """
    old, root = as_dataset(source), Path(out).expanduser()
    if (root / MANIFEST).exists():
        raise PrefkitError(f"{root} already holds a dataset. Choose another --out.")
    names, fields = _policy_names(old.manifest), old.manifest.model_dump(mode="json", exclude={"files"})
    fields["policies"] = {names[policy]: info for policy, info in fields["policies"].items()}
    fields = without_paths(fields) | {"tasks": fields["tasks"], "notes": fields["notes"], "label_sets": {}}
    doubtful = {reason for name in old.label_sets for reason in swapped_reasons(old, name)}
    copies = copied_episodes(old)

    def place(episode: Episode, split: str) -> tuple[Episode, str] | None:
        renamed = replace(episode, policy=names.get(episode.policy, episode.policy), episode_id="")
        return None if episode.episode_id in copies else (renamed, split)

    with create_dataset(root, Manifest.model_validate(fields)) as writer:
        homes = copy_episodes(old, writer, place)
        for split in old.splits:
            if queries := moved_rows(old.queries(split), split, homes):
                writer.add_file(encode_queries(split, 0, queries))
        for name, info in old.manifest.label_sets.items():
            batches = [(s, moved_rows(_mended(old.pairs(s, name), doubtful), s, homes)) for s in old.splits]
            if any(pairs for _, pairs in batches):
                kept = (grade for grade in old.grades(name) if grade.episode_id in homes)
                grades = [replace(grade, episode_id=homes[grade.episode_id].episode_id) for grade in kept]
                writer.add_labels(name, info.model_validate(without_paths(info.model_dump())), batches, grades)
        return writer.commit()


def _policy_names(manifest: Manifest) -> dict[str, str]:
    """Each policy's name without its path. Two files of one name stay two policies."""
    names: dict[str, str] = {}
    for policy in manifest.policies:
        numbered = (f"{without_paths(policy)} ({number})" for number in itertools.count(2))
        names[policy] = next(n for n in itertools.chain([without_paths(policy)], numbered) if n not in names.values())
    return names


def _mended(pairs: Iterable[Pair], doubtful: set[tuple[str, str]]) -> Iterator[Pair]:
    for pair in pairs:
        reason = None if (pair.pair_id, pair.reason) in doubtful else pair.reason
        yield replace(pair, annotator=without_paths(pair.annotator), reason=reason)

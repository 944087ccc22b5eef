"""``pref-gen repair``: a copy of a dataset without those faults of earlier releases that its own rows can mend."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from data_cards.base.errors import PrefkitError
from data_cards.base.text import without_paths
from data_cards.card.dataset import create_dataset
from data_cards.exchange.storing import query_files
from data_cards.format import schema
from data_cards.format.folders import label_config
from data_cards.format.manifest import MANIFEST, Manifest
from data_cards.format.records import Pair, Query
from data_cards.store.faults import copied_episodes, swapped_reasons
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.shards import encode_episodes, encode_videos
from data_cards.store.writer import DatasetWriter

_Row = TypeVar("_Row", bound=Query)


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
    with create_dataset(root, Manifest.model_validate(fields)) as writer:
        ids = _copy_episodes(old, writer, names)
        for file in query_files({split: list(_moved(old.queries(split), ids)) for split in old.splits}):
            writer.add_file(file)
        for name, info in old.manifest.label_sets.items():
            batches = [
                (split, list(_moved(_mended(schema.table_to_pairs(old.read_table(path)), doubtful), ids)))
                for split in old.splits
                for path in old.manifest.shards(label_config(name), split)
            ]
            if any(pairs for _, pairs in batches):
                writer.add_labels(name, info.model_validate(without_paths(info.model_dump())), batches)
        return writer.commit()


def _policy_names(manifest: Manifest) -> dict[str, str]:
    """Each policy's name without its path. Two files of one name stay two policies."""
    names: dict[str, str] = {}
    for policy in manifest.policies:
        numbered = (f"{without_paths(policy)} ({number})" for number in itertools.count(2))
        names[policy] = next(n for n in itertools.chain([without_paths(policy)], numbered) if n not in names.values())
    return names


def _copy_episodes(old: Dataset, writer: DatasetWriter, names: dict[str, str]) -> dict[str, str]:
    """Write the episodes and their videos, and return the new id of each that is kept."""
    copies, ids = copied_episodes(old), dict[str, str]()
    for split in old.splits:
        for index, path in enumerate(old.manifest.shards("episodes", split)):
            kept = [e for e in schema.table_to_episodes(old.read_table(path)) if e.episode_id not in copies]
            if renamed := [replace(e, policy=names.get(e.policy, e.policy), episode_id="") for e in kept]:
                ids |= {before.episode_id: after.episode_id for before, after in zip(kept, renamed, strict=True)}
                writer.add_file(encode_episodes(split, index, renamed, old.manifest.facts))
        for config in old.manifest.camera_configs().values():
            for index, path in enumerate(old.manifest.shards(config, split)):
                rows = (row for row in old.read_table(path).to_pylist() if row["episode_id"] in ids)
                if videos := {ids[row["episode_id"]]: row["video"]["bytes"] for row in rows}:
                    writer.add_file(encode_videos(split, index, videos, config))
    return ids


def _mended(pairs: Iterable[Pair], doubtful: set[tuple[str, str]]) -> Iterator[Pair]:
    for pair in pairs:
        reason = None if (pair.pair_id, pair.reason) in doubtful else pair.reason
        yield replace(pair, annotator=without_paths(pair.annotator), reason=reason)


def _moved(rows: Iterable[_Row], ids: dict[str, str]) -> Iterator[_Row]:
    for row in rows:
        if row.episode_a in ids and row.episode_b in ids:
            yield replace(row, episode_a=ids[row.episode_a], episode_b=ids[row.episode_b], pair_id="")

"""``pref-gen push``: a dataset's folder becomes a repository, without losing what only the Hub has."""

import os
import shlex
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically, writing
from data_cards.card.dataset import CARDS, configs, next_card
from data_cards.card.user_text import UserText, read_user_text
from data_cards.format.folders import CARD, DEFAULT_LABELS, SPLITS, grade_config, label_config
from data_cards.format.manifest import MANIFEST, LabelSetInfo, Manifest, read_manifest
from data_cards.hub.repository import PushResult, Repository, check_name
from data_cards.store.reader import Dataset, open_local
from data_cards.store.validation import validate
from data_cards.store.writer import Draft, held_still, journal_marks, journal_path


def push_dataset(
    source: Dataset | str | os.PathLike[str], repo_id: str, *, public: bool = False, dry_run: bool = False
) -> PushResult:
    """Validate a dataset and upload its card, its manifest and the files that the manifest lists, as one commit.

    Files of an earlier push that the dataset no longer has are deleted. A label set that only the Hub has stays,
    in the manifest and the card too. After a failure, calling this again sends only what has not arrived.
    """
    check_name(repo_id)  # Validation can take minutes.
    with held_still(open_local(source).root) as dataset:
        return _push(dataset, repo_id, public=public, dry_run=dry_run)


def _push(dataset: Dataset, repo_id: str, *, public: bool, dry_run: bool) -> PushResult:
    if problems := validate(dataset):
        raise PrefkitError(f"{dataset.root} is not valid, so nothing was pushed. {problems[0]}")
    repository = Repository(repo_id, "dataset", public=public, dry_run=dry_run)
    if MANIFEST not in repository.files and not repository.is_blank:
        raise PrefkitError(f"{repo_id} holds something other than a prefkit dataset. Push to another name.")
    manifest = dataset.manifest.model_copy(deep=True)
    files = {path: dataset.root / path for path in (*manifest.files, MANIFEST, CARD)}
    stale: Collection[str] = ()
    if MANIFEST in repository.files:
        root = repository.download(MANIFEST).parent
        remote = Dataset(root, read_manifest(root))  # Only the files that are downloaded can be read.
        stale = remote.manifest.files
        files |= _keep_label_sets(repository, remote, dataset, manifest)
    local, kept = read_user_text(dataset.root / CARD), repository.user_text(dataset.root / CARD)
    with ExitStack() as stack:
        if kept != local or local.metadata.get("configs") != configs(manifest):
            with writing("to the temporary folder"):
                files = _restage(Draft(Path(stack.enter_context(TemporaryDirectory())), manifest, CARDS), files, kept)
        if public and not manifest.license and "license" not in kept.metadata:
            command = f"pref-gen card {shlex.quote(str(dataset.root))} --license cc-by-4.0"
            notice(f"warning: the card names no licence. Choose one, for example: {command}")
        return repository.push(files, stale)


def _keep_label_sets(repository: Repository, remote: Dataset, local: Dataset, manifest: Manifest) -> dict[str, Path]:
    """Add to ``manifest`` the label sets that only the Hub has, and return their files."""
    files: dict[str, Path] = {}
    for name, info in remote.manifest.label_sets.items():
        config = label_config(name)
        paths, grades = (
            [path for path in remote.manifest.shards(folder) if path in repository.files]
            for folder in (config, grade_config(name))
        )
        changed = [path for path in paths + grades if local.manifest.files.get(path) != remote.manifest.files[path]]
        if not changed or (name in local.label_sets and _may_replace(name, info, local)):
            continue
        downloaded = {path: repository.download(path) for path in paths + grades}
        fix = f"Push to another name, or first delete {config}/ on the Hub."
        if name in local.label_sets:
            here = _rows(local, local.manifest.shards(config), "pair_id", "label", "reason")
            here |= {(pair_id, label, None) for pair_id, label, _ in here}
            lost = _rows(remote, paths, "pair_id", "label", "reason") - here
            graded = _rows(local, local.manifest.shards(grade_config(name)), "episode_id", "grade", "reason")
            if lost := lost | (_rows(remote, grades, "episode_id", "grade", "reason") - graded):
                raise PrefkitError(f"{name!r} on the Hub has {len(lost)} answers that this folder lacks. {fix}")
            continue
        for split in SPLITS:
            shards = [path for path in remote.manifest.shards(config, split) if path in downloaded]
            used = _rows(remote, shards, "episode_a") | _rows(remote, shards, "episode_b")
            used |= _rows(remote, [path for path in grades if f"/{split}-" in path], "episode_id")
            if used and used - _rows(local, local.manifest.shards("episodes", split), "episode_id"):
                raise PrefkitError(
                    f"Only the Hub has the label set {name!r}, and this push would delete its episodes. {fix}"
                )
        notice(f"Keeping the label set {name!r}, which only the Hub has.")
        manifest.label_sets[name] = info
        manifest.files |= {path: remote.manifest.files[path] for path in downloaded}
        files |= downloaded
    return files


def _may_replace(name: str, hub: LabelSetInfo, local: Dataset) -> bool:
    """Whether the Hub's labels came with its episodes, can be made again, or are an earlier state of the local ones."""
    if name == DEFAULT_LABELS or hub.remakeable:
        return True
    published = local.manifest.label_sets[name].settings.get("journal_entries", 0)
    return hub.settings.get("last_entry") in journal_marks(journal_path(local.root, name))[:published]


def _rows(dataset: Dataset, paths: list[str], *columns: str) -> set[tuple[object, ...]]:
    tables = (dataset.read_table(path, list(columns)).to_pydict() for path in paths)
    return {row for table in tables for row in zip(*table.values(), strict=True)}


def _restage(draft: Draft, files: Mapping[str, Path], kept: UserText) -> dict[str, Path]:
    """Write a new card and manifest in the draft's own folder, leaving the user's as it is."""
    for path in draft.manifest.files:
        (link := draft.root / path).parent.mkdir(exist_ok=True)
        try:
            link.symlink_to(files[path].resolve())
        except OSError:
            shutil.copyfile(files[path], link)
    write_atomically(draft.root / CARD, card := next_card(draft, kept))
    if reason := kept.lost_in(card.decode()):
        notice(f"The card {reason}. It has to be written again for this push, so those edits are not uploaded.")
    draft.manifest.save(draft.root)
    return {path: draft.root / path for path in (*draft.manifest.files, MANIFEST, CARD)}

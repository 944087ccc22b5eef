"""``--append``: a whole dataset is made in a staging folder, and then joins an existing one in a single commit."""

import hashlib
import itertools
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, locked, writing
from data_cards.format import schema
from data_cards.format.folders import QUERIES, label_config, video_configs
from data_cards.format.manifest import MANIFEST, PAIR_FILES, PLAN, Addition, LabelSetInfo, Manifest
from data_cards.format.records import COPY, Episode, Pair, Query
from data_cards.format.schema import Shard
from data_cards.store.reader import Dataset, open_local
from data_cards.store.writer import (
    Cards,
    DatasetWriter,
    Draft,
    finish_interrupted,
    interrupted,
    journal_path,
    open_draft,
    open_writer,
)

_SHARED_FACTS = {
    "simulator": "simulator",
    "fps": "frame rate (fps)",
    "action_space": "action space",
    "absolute_actions": "absolute_actions",
}
_FIELDS = {"observation_fields": "observation columns", "action_fields": "action columns"}
_TASK_FACTS = _FIELDS | {name: name for name in ("instruction", "reward_terms", "max_reward", "value_discount")}
_SHARED_ARRAYS = ("rewards", "values")


class MisfitError(PrefkitError):
    """New episodes differ from a dataset's in something that all must share."""


def check_fit(dataset: Dataset, new: Manifest) -> None:
    """Refuse episodes by what their manifest says of them."""
    old = dataset.manifest
    for name, title in _SHARED_FACTS.items():
        _require_equal(dataset, title, getattr(old.facts, name), getattr(new.facts, name))
    _require_equal(dataset, "cameras", sorted(dataset.cameras), sorted(new.facts.cameras))
    simulator = str(new.facts.simulator)
    for part, name in itertools.product(old.parts, new.versions):
        comparable = part.versions.get("prefkit") == new.versions.get("prefkit")  # Releases hash differently.
        if comparable and ":" in name and name in simulator and name in part.versions:
            _require_equal(dataset, f"code of the simulator {name}", part.versions[name][:12], new.versions[name][:12])
    for task, info in new.tasks.items():
        if task in old.tasks:
            if old.facts.simulator and not old.tasks[task].reward_terms:  # It knows more terms now. They are left out.
                info = info.model_copy(update={"reward_terms": None})
            for name, title in _TASK_FACTS.items():
                _require_equal(dataset, f"{title} of {task}", getattr(old.tasks[task], name), getattr(info, name))
        elif not _are_pair_files(old, new):
            for name, title in _FIELDS.items():
                if getattr(info, name) not in (known := [getattr(other, name) for other in old.tasks.values()]):
                    _require_equal(dataset, title, known[0], getattr(info, name))


def check_rows(dataset: Dataset, new: Dataset) -> None:
    """Refuse a dataset by its first episode, and by the tasks that it holds out."""
    episode = next(new.iter_episodes(split := new.splits[0], arrays=_SHARED_ARRAYS))
    check_sample(dataset, new.manifest, episode, {name: next(new.iter_videos(split, name))[1] for name in new.cameras})
    for one, other in itertools.permutations((dataset, new)):
        if dataset.manifest.facts.fresh_layouts and (both := {*one.tasks("train")} & {*other.tasks("test_heldout")}):
            raise MisfitError(f"{min(both)} would be both trained on and held out in {dataset.root}. Leave it out.")


def check_sample(dataset: Dataset, new: Manifest, episode: Episode, videos: Mapping[str, bytes]) -> None:
    """Refuse episodes by one of them, with its video from each camera."""
    from data_cards.store.video import frame_size

    for camera, video in videos.items():
        _, stored = next(dataset.iter_videos(dataset.splits[0], camera))
        _require_equal(dataset, f"frame size of the camera {camera}", frame_size(stored), frame_size(video))
    if _are_pair_files(dataset.manifest, new):
        return
    for name in _SHARED_ARRAYS:
        episodes = (other for split in dataset.splits for other in dataset.iter_episodes(split, arrays=[name]))
        lacking = getattr(episode, name) is None
        if all((getattr(other, name) is None) != lacking for other in episodes):
            _require_equal(dataset, f"column {name}", *(("one", None) if lacking else (None, "one")))


def _are_pair_files(old: Manifest, new: Manifest) -> bool:
    """Each of those may be of another robot, and may lack rewards."""
    return old.generator.name == new.generator.name == PAIR_FILES


def _require_equal(dataset: Dataset, what: str, old: Any, new: Any) -> None:
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) + len(new) > 12:
        place = next(n for n, (a, b) in enumerate(itertools.zip_longest(old, new)) if a != b)
        old, new = (f"{len(names)} names, with {names[place : place + 1]} at {place}" for names in (old, new))
    old, new = ("none" if value in (None, []) else value for value in (old, new))
    raise MisfitError(
        f"These episodes cannot join {dataset.root}, as they differ in the {what}: it has {old}, and they have {new}. "
        "Nothing was changed. Make them agree, or choose another --out."
    )


def merge_descriptions(manifest: Manifest, new: Manifest) -> dict[str, str]:
    """Add what ``new`` says to ``manifest``, and return the name under which each of its policies is stored."""
    facts = manifest.facts
    kinds, names = {name: facts.distribution_of(name) for name in manifest.policies}, {}
    for name, info in new.policies.items():
        numbered = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        names[name] = next(own for own in numbered if own not in kinds or _is_same_policy(manifest, own, new, name))
        manifest.policies.setdefault(names[name], info)
        kinds[names[name]] = new.facts.distribution_of(name)
    if facts.log_prob_kind or new.facts.log_prob_kind:
        facts.log_prob_kind = min(kinds.values())
        squashed = [name for name, kind in kinds.items() if kind == "squashed"]
        facts.squashed_policies = [] if facts.log_prob_kind == "squashed" else squashed
    for name in ("leaking_fields", "causes", "tags", "licenses", "citations"):
        setattr(facts, name, list(dict.fromkeys(getattr(facts, name) + getattr(new.facts, name))))
    facts.frames_license = facts.frames_license or new.facts.frames_license
    manifest.notes = list(dict.fromkeys(manifest.notes + new.notes))
    manifest.intended = list(dict.fromkeys(manifest.intended + new.intended))
    manifest.tasks |= {task: info for task, info in new.tasks.items() if task not in manifest.tasks}
    return names


def _is_same_policy(old: Manifest, own: str, new: Manifest, name: str) -> bool:
    """By description, settings, distribution and the hash of its file. What only one of them records is passed over."""
    a, b = old.policies[own], new.policies[name]
    digests = [
        part.versions.get(given) for part in old.parts for given, stored in part.policies.items() if stored == own
    ]
    return (
        (a.description == b.description or not (a.description and b.description))
        and a.settings == b.model_dump(mode="json")["settings"]
        and old.facts.distribution_of(own) == new.facts.distribution_of(name)
        and len({*digests, new.versions.get(name)} - {None}) < 2
    )


_Row = TypeVar("_Row", bound=Query)


class Home(NamedTuple):
    """Where an episode is stored."""

    episode_id: str
    split: str


@dataclass
class Content:
    home: Home
    steps: str
    """Equal episodes share it, and belong in one split."""
    whole: str
    """See :func:`whole_id`. Where the observations never change, the videos count too."""


def contents(dataset: Dataset) -> dict[str, Content]:
    """By episode id."""
    found = {}
    for split in dataset.splits:
        stateless, filmed = set(), set()
        for episode in dataset.iter_episodes(split, arrays=["observations", "rewards"]):
            name = episode.episode_id
            found[name] = Content(Home(name, split), episode.steps_id(), whole_id(episode))
            if episode.told_by_frames(split):
                filmed.add(name)
            elif (episode.observations == episode.observations[0]).all():
                stateless.add(name)
        if not (filmed or stateless):
            continue
        for camera in sorted(dataset.cameras):
            for name, video in dataset.iter_videos(split, camera):
                frames = hashlib.sha256(video).hexdigest()
                if name in filmed:
                    found[name].steps += frames
                if name in filmed or name in stateless:
                    found[name].whole += frames
    return found


def whole_id(episode: Episode) -> str:
    """A hash of the steps and rewards. An episode that shares it with a stored one is that one, under another id."""
    copy = {COPY: episode.attributes.get(COPY)}
    return replace(episode, policy="", seed=None, attributes=copy).content_id()


def copy_episodes(
    source: Dataset, draft: Draft, place: Callable[[Episode, str], tuple[Episode, str] | None]
) -> dict[str, Home]:
    """Copy episodes with their videos, a shard at a time, and return the new home of each by its old id.

    ``place`` takes an episode and its split, and gives them as they are to be stored, or ``None`` to leave it out.
    """
    homes, folders = {}, video_configs(draft.manifest.facts.cameras or source.cameras)
    for given in source.splits:
        for path in source.manifest.shards("episodes", given):
            episodes = defaultdict(list)
            for episode in source.read_episodes(path):
                if placed := place(episode, given):
                    episodes[placed[1]].append(placed[0])
                    homes[episode.episode_id] = Home(placed[0].episode_id, placed[1])
            for split, group in episodes.items():
                draft.add_table("episodes", split, schema.episodes_to_table(group))
    for camera, config in source.manifest.camera_configs().items():
        for path in source.manifest.shards(config):
            videos: dict[str, dict[str, bytes]] = defaultdict(dict)
            for row in source.read_table(path).to_pylist():
                if home := homes.get(row["episode_id"]):
                    videos[home.split][home.episode_id] = row["video"]["bytes"]
            for split, clips in videos.items():
                draft.add_table(folders[camera], split, schema.videos_to_table(clips))
    return homes


def moved_rows(rows: Iterable[_Row], split: str, homes: Mapping[str, Home]) -> list[_Row]:
    """The pairs whose episodes both have their homes in ``split``, with those episodes' ids."""
    moved = []
    for row in rows:
        a, b = homes.get(row.episode_a), homes.get(row.episode_b)
        if a and b and a.split == b.split == split:
            moved.append(replace(row, episode_a=a.episode_id, episode_b=b.episode_id, pair_id=""))
    return moved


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

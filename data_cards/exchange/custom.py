"""Writing a dataset from a user's own episodes, whatever simulator or robot made them."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.card.dataset import create_dataset
from data_cards.exchange import checks
from data_cards.exchange.source import Recording
from data_cards.exchange.storing import content_hash, episode_files, given_labels, pair_files, query_files
from data_cards.format.facts import Facts, GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS, SPLITS, video_configs
from data_cards.format.manifest import Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Pair, Query
from data_cards.store.reader import Dataset
from data_cards.store.writer import check_destination


def write_dataset(
    out: str | os.PathLike[str],
    episodes: Mapping[str, Iterable[Episode]],
    pairs: Iterable[Pair] = (),
    *,
    queries: Iterable[Query] = (),
    tasks: Mapping[str, str | TaskInfo] | None = None,
    policies: Mapping[str, str] | None = None,
    videos: Mapping[str, bytes] | None = None,
    cameras: Mapping[str, Mapping[str, bytes]] | None = None,
    facts: Facts | None = None,
    notes: Sequence[str] = (),
    intended: Sequence[str] = (),
    overwrite: bool = False,
) -> Dataset:
    """Write your own data as a dataset, with its card. All of it is checked before anything is written.

    Args:
        episodes: The episodes of each split. One that equals an episode of ``train`` is stored there.
        pairs: The default label set. Each pair goes into the split of its episodes.
        queries: Pairs that nobody has judged yet.
        tasks: Each task's instruction, or a ``TaskInfo`` that also names its columns. By default the instruction
            is that of the task's pairs or queries.
        policies: A sentence on each behaviour policy, for the card.
        videos: An MP4 for every episode, by id, whose frame t is observation t.
        cameras: In place of ``videos``, such a mapping for each named camera. The first is the default one.
        facts: What the rows do not say, such as the frame rate and the action space.
        notes: Where the data came from and its limits, as sentences for the card.
        intended: Attributes and probes that are meant to predict the label, so that the audit calls them no leak.
    """
    if not isinstance(episodes, Mapping):
        raise PrefkitError('episodes should map each split to its episodes, as in {"train": episodes}.')
    check_destination(Path(out).expanduser())  # The episodes may be rolled out only as they are asked for.
    facts = _checked_facts(facts, videos, cameras)
    given = {split: list(group) for split, group in episodes.items()}
    if unknown := set(given) - set(SPLITS):
        raise unknown_name("split", min(unknown), SPLITS)
    places = [
        (checks.storable(item, split, facts, f"{number} of {split}"), split, f"{number} of {split}")
        for split in SPLITS  # Train is first, so that copies of its episodes join it.
        for number, item in enumerate(given.get(split, ()))
    ]
    if not (stored := {episode.episode_id: episode for episode, _, _ in places}):
        raise PrefkitError("There are no episodes to write. Give at least one.")
    folders = {} if videos is None else {"videos": videos}
    folders |= {config: (cameras or {})[camera] for camera, config in video_configs(list(cameras or ())).items()}
    for config, clips in folders.items():
        _check_videos(config, clips, stored)
    splits, recordings = checks.Splits(), []
    for episode, split, place in places:
        own = {config: clips[episode.episode_id] for config, clips in folders.items()}
        recordings.append(Recording(episode, splits.add(episode, split, own.values(), place), own))
    labelled = {split: list(map(checks.plain, group)) for split, group in checks.by_split(pairs, Pair, splits).items()}
    unjudged = checks.by_split(queries, Query, splits)
    manifest = Manifest(generator=GeneratorInfo(name="custom"), versions=package_versions(["numpy", "pyarrow"]))
    manifest.facts = facts
    manifest.notes = [notes] if isinstance(notes, str) else list(notes)
    manifest.intended = [intended] if isinstance(intended, str) else list(intended)
    rows: list[Query] = [*itertools.chain(*labelled.values(), *unjudged.values())]
    described = {**{pair.task: pair.instruction for pair in rows}, **(tasks or {})}
    for episode in stored.values():
        checks.add_task(manifest.tasks, episode, described)
        manifest.policies[episode.policy] = PolicyInfo(description=(policies or {}).get(episode.policy, ""))
    if unknown := set(described) - set(manifest.tasks):
        raise unknown_name("task", min(unknown), manifest.tasks)
    checks.check_instructions(rows, manifest.tasks)
    if unknown := set(policies or ()) - set(manifest.policies):
        raise unknown_name("policy", min(unknown), manifest.policies)
    checks.warn_of_rounding(itertools.chain(*given.values()))
    splits.report()
    files = [*episode_files(recordings, facts=facts), *pair_files(labelled), *query_files(unjudged)]
    if labelled:
        manifest.label_sets[DEFAULT_LABELS] = given_labels(itertools.chain(*labelled.values()))
    manifest.generator.settings = {"content": content_hash(manifest, [file.info() for file in files])}
    with create_dataset(Path(out), manifest, overwrite=overwrite) as writer:
        if writer.complete:
            return writer.dataset
        for file in files:
            writer.add_file(file)
        return writer.commit()


def _checked_facts(given: Facts | None, videos: object, cameras: Mapping[str, object] | None) -> Facts:
    if cameras is not None and (videos is not None or not isinstance(cameras, Mapping)):
        raise PrefkitError('cameras should map each name to its videos, as in {"wrist": videos}, in place of videos.')
    given = Facts() if given is None else given
    named = given.cameras if isinstance(given, Facts) else []
    facts = checks.known_facts(given, list(cameras or named[: videos is not None]))
    if named not in ([], facts.cameras):
        raise PrefkitError(f"facts names the cameras {named}. Give their videos as cameras=, in that order.")
    return facts


def _check_videos(config: str, videos: Mapping[str, bytes], episodes: Mapping[str, Episode]) -> None:
    if not isinstance(videos, Mapping):
        raise PrefkitError(f"{config} should map each episode id to an MP4, and is a {type(videos).__name__}.")
    if odd := set(videos) ^ set(episodes):
        raise PrefkitError(f"{config} should have one MP4 for each episode id, and no others; {min(odd)} breaks that.")
    for name, video in videos.items():
        checks.check_video(config, video, episodes[name])

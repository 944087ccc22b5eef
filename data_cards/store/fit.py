"""Whether new episodes can join a dataset, and what its manifest says once they have."""

import itertools
from collections.abc import Mapping
from typing import Any

from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import PAIR_FILES, Manifest
from data_cards.format.records import Episode
from data_cards.store.reader import Dataset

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

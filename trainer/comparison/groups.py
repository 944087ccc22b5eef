"""What runs were trained under. Those that differ in their seed alone are a group."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from data_cards import PrefkitError
from data_cards.format.folders import label_config
from trainer.methods import method_of
from trainer.runs.folder import WEIGHTS, Run, weights_digest
from trainer.runs.measures import unscored

_LONGEST_NAME = 48


def full_settings(run: Run) -> dict[str, Any]:
    """With those that were added since it was stored, and without those that say where it and its data were."""
    settings = run.config["settings"]
    if method := method_of(run.config["method"], settings):
        known = method(**method.implied | {k: v for k, v in settings.items() if k in method.model_fields}).resolved()
        settings = known.model_dump(mode="json", exclude=known.unused_fields) | settings
    return {name: value for name, value in settings.items() if name not in ("data", "device")}


def circumstances(run: Run) -> dict[str, Any]:
    """What decides its results beside its settings, each under a plural noun for a message."""
    config, files = run.config, run.config["files"]

    def digests(prefix: str) -> list[str]:
        return [digest for path, digest in sorted(files.items()) if path.startswith(prefix)]

    labels, scored = (config["settings"].get(name) for name in ("labels", "eval_labels"))
    # An argument of 0 is one that an online run leaves out.
    arguments = {name: value for name, value in config["model"].get("simulator_settings", {}).items() if value}
    found = {
        "episodes": digests("episodes/"),
        "videos": digests("videos"),
        "training labels": labels and digests(f"{label_config(labels)}/train-"),
        "evaluation labels": scored and digests(f"{label_config(scored)}/"),
        "reward models": files.get("reward"),
        "functions of your own": sorted(config.get("plugins", {}).values()),
        "rules for scaling inputs": "own units" if config["model"].get("unit_free") else "known units",
        "simulators": run.metrics.get("episodes") and [config["model"]["simulator"], arguments],
    }
    return {name: value for name, value in found.items() if value}


@dataclass(frozen=True)
class Group:
    name: str
    settings: dict[str, Any]
    """Those that set it apart from the other groups."""
    runs: dict[int, Run]
    """By seed."""

    @property
    def eval_labels(self) -> str | None:
        """The label set that its accuracy is against."""
        settings = self.first.config["settings"]
        return settings.get("eval_labels") or settings.get("labels")

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))


def group_runs(runs: Sequence[Run]) -> tuple[list[Group], list[str]]:
    """The groups, in the order of their first runs, and what a reader must know before comparing them."""
    if other := next((run for run in runs if run.config["kind"] != runs[0].config["kind"]), None):
        raise PrefkitError(
            f"{runs[0]} holds a {runs[0].config['kind']} and {other} a {other.config['kind']}, which share no metric. "
            "Compare reward models and policies separately."
        )
    seeded: dict[str, dict[int, Run]] = defaultdict(dict)
    notes = []
    for run in runs:
        key = json.dumps([_settings(run), circumstances(run)], sort_keys=True)
        if not (kept := seeded[key].setdefault(run.config["settings"]["seed"], run)).path.samefile(run.path):
            notes.append(f"{run} is left out, since it has the settings, data and seed of {kept}.")
    firsts = [next(iter(members.values())) for members in seeded.values()]
    every = [_settings(run) for run in firsts]
    if len(_parties(firsts, [circumstances(run).get("episodes") for run in firsts])) > 1:
        every = [own | {"data": run.config["settings"]["data"]} for own, run in zip(every, firsts, strict=True)]
    groups = [
        Group(name, _apart(own, every), dict(sorted(members.items())))
        for name, own, members in zip(_names(firsts, every), every, seeded.values(), strict=True)
    ]
    return groups, [*_unlike(groups), *notes, *_cautions(groups)]


def as_words(settings: Mapping[str, Any]) -> str:
    words = {name: ",".join(map(str, v)) if isinstance(v, list) else str(v) for name, v in settings.items()}
    return " ".join(f"{name}={shlex.quote(word)}" for name, word in words.items())


def accuracy_caption(groups: Sequence[Group]) -> str:
    """A sentence that names the label sets that accuracy is against."""
    if len({group.eval_labels for group in groups}) == 1:
        return f"Accuracy is against the label set {groups[0].eval_labels!r}."
    return f"Accuracy is against {', '.join(f'{g.eval_labels!r} for {g.name}' for g in groups if g.eval_labels)}."


def _settings(run: Run) -> dict[str, Any]:
    return {"method": run.config["method"]} | {k: v for k, v in full_settings(run).items() if k != "seed"}


def _apart(own: Mapping[str, Any], every: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A setting that another group has at another value, or lacks while this one has changed it."""
    fields = method.model_fields if (method := method_of(own["method"], own)) else {}
    usual = {name: field.default for name, field in fields.items()}
    return {
        name: value
        for name, value in own.items()
        if value is not None and any(other.get(name, usual.get(name)) != value for other in every)
    }


def _names(firsts: Sequence[Run], every: Sequence[Mapping[str, Any]]) -> list[str]:
    """The method, with what sets a group apart from its other groups. Failing that, the group's first folder."""
    names = []
    for own in every:
        apart = _apart(own, [other for other in every if other["method"] == own["method"]])
        names.append(f"{own['method']} {as_words(apart)}".strip())
    counts = Counter(names)
    return [n if counts[n] == 1 and len(n) <= _LONGEST_NAME else str(run) for n, run in zip(names, firsts, strict=True)]


def _parties(members: Sequence[object], values: Sequence[Any]) -> list[str]:
    """The ``members`` that have each value, leaving out those with none."""
    parties = defaultdict(list)
    for member, value in zip(members, values, strict=True):
        if value:
            parties[json.dumps(value, sort_keys=True)].append(str(member))
    return [", ".join(party) for party in parties.values()]


def _unlike(groups: Sequence[Group]) -> Iterator[str]:
    found = [circumstances(group.first) for group in groups]
    subjects = defaultdict(list)
    for name in dict.fromkeys(name for own in found for name in own):
        if len(parties := _parties([group.name for group in groups], [own.get(name) for own in found])) > 1:
            subjects[" versus ".join(parties)].append(name)
    for between, (*names, last) in subjects.items():
        yield f"Different {' and '.join(filter(None, [', '.join(names), last]))}: {between}."


def _cautions(groups: Sequence[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs.values()]
    for package in runs[0].config["versions"]:
        if len(versions := {str(run.config["versions"].get(package)) for run in runs}) > 1:
            yield f"The runs were made with different versions of {package}: {', '.join(sorted(versions))}."
    for group in groups:
        if sentence := unscored(group.first.metrics):
            yield f"{group.name}: {sentence}"
    if cloned := [run for run in runs if any(d["fell_back"] for d in run.metrics.get("diagnostics", {}).values())]:
        yield f"These runs fell back on plain cloning for at least one task: {', '.join(map(str, cloned))}."


def repeat_verdict(old: Run, new: Run) -> str | None:
    """Whether ``new`` has the weights of ``old``, and if not, why. Nothing is said where a setting was changed."""
    if full_settings(old) != full_settings(new) or not (old.path / WEIGHTS).exists() or old.path.samefile(new.path):
        return None
    if weights_digest(old) == weights_digest(new):
        return f"{new} has the same weights as {old}."
    then, now = (
        circumstances(run) | {f"versions of {name}": version for name, version in run.config["versions"].items()}
        for run in (old, new)
    )
    if causes := [name for name in then if now.get(name) != then[name]]:
        because = f"They have different {' and '.join(causes)}."
    else:
        because = "The cause may be a GPU, another processor or number of threads, or a change to prefkit."
    return f"warning: {new} has the same settings as {old}, but different weights. {because}"

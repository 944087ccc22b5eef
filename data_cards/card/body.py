"""The text of a dataset's card: the tables and pictures that fill ``dataset.md.j2``."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
from PIL.Image import Image

from data_cards.audit.measurements import audit_changes
from data_cards.audit.report import AuditReport, Table, audit_tables, model_tables, percent, reasons_against
from data_cards.base.console import number
from data_cards.base.errors import PrefkitError
from data_cards.card import plots, statistics
from data_cards.card.markdown import render
from data_cards.card.statistics import RegretRow, Sample, Statistics
from data_cards.format.folders import DEFAULT_LABELS, grade_config, label_config
from data_cards.format.manifest import LabelSetInfo, Manifest, TaskInfo
from data_cards.format.records import REMAINDER, VALUE_HORIZON
from data_cards.format.schema import EncodedFile
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import Memo, TaskReader, folder_key, key_of
from data_cards.store.writer import Draft

_SPLITS = {
    "train": "For training.",
    "validation": "Other episodes of the training tasks.",
    "test_swapped": "The validation pairs again, with only the misleading cue swapped.",
    "test_heldout": "Tasks that are not in train.",
}
_ORIGINS = {
    "teacher": "a simulated teacher",
    "model": "model-labelled",
    "people": "the labelling page",
    "import": "imported",
    "merge": "the mean of these sets",
}
_MODEL_SETTINGS = ("model", "revision", "calls", "unparsed", "unanswered")
_PICTURES = "assets/card-"
_DRAWING = "3"
"""Part of each picture's name. Change it when the drawing code changes, so that old pictures are replaced."""


def dataset_body(draft: Draft) -> str:
    """The card below its YAML. Its pictures are added to the draft, as are its counts, for the next card."""
    dataset, manifest = draft.dataset, draft.manifest
    reader = TaskReader(dataset, memo := Memo.load(dataset))
    audit, episodes = audit_changes(reader), folder_key(manifest, "episodes")
    counted = memo.get(key_of("episodes", episodes), Statistics, partial(statistics.episode_statistics, dataset))
    label_sets = sorted(dataset.label_sets, key=lambda name: name != DEFAULT_LABELS)
    keys = {name: folder_key(manifest, label_config(name)) for name in label_sets}
    first = next(iter(label_sets), "")
    shown = key_of("samples", keys.get(first, episodes))
    samples = memo.get(shown, list[Sample], partial(statistics.choose_samples, reader, first))
    drawings = {}
    if samples and "assets/pairs.png" not in manifest.files and (first or manifest.shards("videos")):
        draw = plots.frames_picture if manifest.shards("videos") else plots.states_picture
        drawings["pairs"] = (shown + folder_key(manifest, "videos"), partial(draw, dataset, samples))
    if any(record.returns for record in counted.policies):
        drawings["returns"] = (episodes, partial(plots.returns_picture, counted.policies))
    runs = [
        (name, run)
        for name, info in manifest.label_sets.items()
        if info.asked_model
        for run in [*info.settings.get("earlier_runs", ()), info.settings]
    ]
    versions = dict.fromkeys(version for part in manifest.parts for version in part.versions.items())
    body = render(
        resources.files(__package__).joinpath("dataset.md.j2").read_text(encoding="utf-8"),
        manifest=manifest,
        tasks=reader.tasks,
        episodes=_rows(manifest, "episodes"),
        megabytes=sum(f.size for path, f in manifest.files.items() if path.endswith(".parquet")) / 1e6,
        teachers={info.annotator for info in manifest.label_sets.values() if info.origin == "teacher"},
        graded=any(manifest.shards(grade_config(name)) for name in label_sets),
        pictures=add_pictures(draft, drawings),
        samples=samples,
        audit=audit,
        audit_tables=audit_tables(audit),
        splits=_splits(dataset),
        recording=_recording(manifest),
        task_table=_tasks(reader),
        label_sets=_label_sets(manifest, audit),
        reasons=_reasons(reader, keys),
        model_runs=_model_runs(runs),
        prompts=[{"labels": name, "text": str(run.get("prompt"))} for name, run in runs],
        model_tables=model_tables(audit),
        policies=_policies(manifest, counted),
        experts=_experts(counted),
        regret_noise=_regret_noise(reader, counted, keys),
        expert_steps=VALUE_HORIZON,
        commands=[command for info in manifest.label_sets.values() if (command := info.settings.get("command"))],
        counts=Table("Events counted while simulating", ("event", "count"), list(manifest.generator.counts.items())),
        versions=Table("", ("package", "version"), list(versions)),
        settings=[json.dumps(part.generator.settings, indent=2, ensure_ascii=False) for part in manifest.parts],
    )
    for task in reader.tasks:
        reader.episode_ids(task)  # So that the next label set finds its episodes without a search.
    memo.save(draft)
    return body


def add_pictures(draft: Draft, drawings: Mapping[str, tuple[str, Callable[[], Image]]]) -> dict[str, str]:
    """Return each picture's path. It holds a hash of the data shown, so a committed picture is never overwritten."""
    paths = {name: f"{_PICTURES}{name}-{key_of(_DRAWING, key)[:8]}.png" for name, (key, _) in drawings.items()}
    for name, (_, draw) in drawings.items():
        try:
            draft.dataset.read_file(paths[name])
        except (KeyError, PrefkitError):
            draw().save(content := io.BytesIO(), "PNG", compress_level=3)
            draft.add_file(EncodedFile(paths[name], content.getvalue()))
    for path in [path for path in draft.manifest.files if path.startswith(_PICTURES) and path not in paths.values()]:
        draft.remove_file(path)
    return paths


def _rows(manifest: Manifest, config: str, split: str | None = None) -> int:
    return sum(manifest.files[path].rows or 0 for path in manifest.shards(config, split))


def _splits(dataset: Dataset) -> Table:
    names = dataset.manifest.configs()
    rows = [(s, _SPLITS[s], *(f"{_rows(dataset.manifest, n, s):,}" for n in names)) for s in dataset.splits]
    return Table("", ("split", "purpose", *names), rows)


def _recording(manifest: Manifest) -> Table:
    facts, cameras, space = manifest.facts, manifest.camera_configs(), manifest.facts.action_space
    actions = space and space.kind
    if space and space.kind == "box":
        actions = f"continuous, from {_bounds(space.low, '-inf')} to {_bounds(space.high, 'inf')}"
    elif facts.action_sizes:
        actions = f"discrete, from 0 to {', '.join(str(size - 1) for size in facts.action_sizes)}"
    rows = {
        "steps in a second": facts.fps and f"{facts.fps:g}",
        "cameras": facts.cameras and ", ".join(f"{name} in `{config}`" for name, config in cameras.items()),
        "actions": actions,
        "`log_probs`": facts.log_prob_kind,
        "policies whose `log_probs` are after squashing": ", ".join(facts.squashed_policies),
    }
    return Table("", ("property", "value"), [row for row in rows.items() if row[1]])


def _bounds(bounds: list[float | None] | None, unbounded: str) -> str:
    shown = [unbounded if bound is None else f"{bound:g}" for bound in bounds or ()]
    return shown[0] if len(set(shown)) == 1 else f"({', '.join(shown)})"


def _tasks(reader: TaskReader) -> Table:
    manifest = reader.dataset.manifest
    rows = [
        (
            *(task, info.instruction, ", ".join(reader.splits(task))),
            *(len(info.observation_fields), len(info.action_fields), _terms(info, manifest)),
        )
        for task, info in manifest.tasks.items()
    ]
    return Table("", ("task", "instruction", "splits", "observation size", "action size", "reasons refer to"), rows)


def _terms(info: TaskInfo, manifest: Manifest) -> str | None:
    if manifest.facts.reason_attributes:
        return f"attributes: {', '.join(manifest.facts.reason_attributes)}"
    if not (names := info.reward_terms):
        return None
    return f"stages: {', '.join(names[:-1])}" if names[-1] == REMAINDER else f"reward terms: {', '.join(names)}"


def _label_sets(manifest: Manifest, audit: AuditReport) -> Table:
    rows, by_model = [], {trust.labels for trust in audit.models}
    for name, info in manifest.label_sets.items():
        source, counts = _source(info), [row for row in audit.balance if row.labels.partition("/")[0] == name]
        # A model's labels stay a model's in a copy or a merge.
        if info.origin == "model" or by_model.intersection([name, *info.voters]):
            by_model.add(name)
            if "model-labelled" not in source:
                source += "; model-labelled" if info.origin == "model" else "; partly model-labelled"
        if grades := _rows(manifest, grade_config(name)):
            source += f"; derived from {grades:,} grades of whole episodes, so the pairs are not independent"
        ties = sum(row.ties for row in counts) / max(sum(row.pairs for row in counts), 1)
        rows.append((name, source, _settings(info), percent(ties), reasons_against(counts)))
    return Table("", ("label set", "labelled by", "settings", "ties", "reasons that do not fit the winner"), rows)


def _source(info: LabelSetInfo) -> str:
    """Who labelled a set. Its labels, its reasons and its first rows may each come from someone else."""
    own = info.origin == "teacher" and ":" in info.annotator
    origin = "the author's own teacher" if own else _ORIGINS.get(info.origin, info.origin)
    settings, who = info.settings, f"{info.annotator} ({origin})"
    if info.keeps_labels:
        explainer = who if "journal" in settings else f"the rule {settings.get('reasons')}"
        explainer = f"the model {settings.get('model')} (model-written)" if info.asked_model else explainer
        who = f"labels from the set {settings.get('labels')}, reasons by {explainer}"
    return f"{who}, added to the rows of the set {settings['extend']}" if settings.get("extend") else who


def _settings(info: LabelSetInfo) -> str:
    apart = ("command", "prompt", "earlier_runs", *_MODEL_SETTINGS) if info.asked_model else ("command",)
    shown = {key: value for key, value in info.settings.items() if key not in apart and value not in (None, [], ())}
    return ", ".join(f"{key}: {value}" for key, value in shown.items())


def _reasons(reader: TaskReader, keys: Mapping[str, str]) -> Table | None:
    """Those of the first label set that has any."""
    for name, key in keys.items():
        count = partial(statistics.common_reasons, reader.dataset, name)
        if rows := reader.memo.get(key_of("common reasons", key), list[tuple[str, str, int]], count):
            return Table(f"The commonest reasons in the label set {name}", ("task", "reason", "pairs"), rows)
    return None


def _model_runs(runs: Sequence[tuple[str, dict[str, Any]]]) -> Table:
    rows = [
        (name, "reasons" if run.get("reasons_only") else "labels and reasons", *map(run.get, _MODEL_SETTINGS))
        for name, run in runs
    ]
    header = ("label set", "asked for", "model", "revision", "calls", "unreadable replies", "unanswered pairs")
    return Table("", header, rows)


def _policies(manifest: Manifest, counted: Statistics) -> Table:
    rows = [
        (
            *(record.task, record.policy.removeprefix(f"{record.task}/"), record.episodes),
            percent(float(np.mean(record.successes)) if record.successes else None),
            number(float(np.mean(record.returns)), 1) if record.returns else None,
            manifest.policies[record.policy].description if record.policy in manifest.policies else None,
        )
        for record in counted.policies
    ]
    header = ("task", "policy", "episodes", "success", "mean return", "description")
    return Table("Each policy's success and return", header, rows)


def _experts(counted: Statistics) -> Table:
    rows = [
        (task, f"{states:,}", f"{counts['failed'] / states:.1%}", f"{counts['below_half'] / states:.1%}")
        for task, counts in counted.experts.items()
        if (states := counts["states"])
    ]
    return Table("", ("task", "unsolved states measured", "expert surely failed", "low value"), rows)


def _regret_noise(reader: TaskReader, counted: Statistics, keys: Mapping[str, str]) -> Table:
    rows, manifest = [], reader.dataset.manifest
    for name, info in manifest.label_sets.items():
        if info.origin == "teacher" and info.annotator in ("regret", "policy-regret"):
            key = key_of("regret noise", name, info.annotator, [folder_key(manifest, "episodes"), keys.get(name)])
            count = partial(statistics.regret_noise, reader.dataset, name, info.annotator, counted.measured_twice)
            rows += reader.memo.get(key, list[RegretRow], count)
    return Table("", ("label set", "task", "scores above 0", "segments measured twice", "labels reversed"), rows)

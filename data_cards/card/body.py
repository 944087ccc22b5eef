"""The text of a dataset's card: ``dataset.md.j2``, filled with what its rows say."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from statistics import fmean
from typing import Any

import pyarrow as pa

from data_cards.audit.measurements import audit_changes
from data_cards.audit.report import AuditReport, Table, audit_tables, model_tables, percent, reasons_against
from data_cards.base.console import number
from data_cards.base.errors import PrefkitError
from data_cards.card.markdown import render
from data_cards.card.statistics import RegretRow, Statistics, count_reasons, gather_statistics, regret_noise
from data_cards.format import schema
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, grade_config, label_config
from data_cards.format.manifest import LabelSetInfo, Manifest, TaskInfo
from data_cards.format.records import REMAINDER, VALUE_HORIZON
from data_cards.format.schema import EncodedFile
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import Memo, TaskReader, folder_key, key_of
from data_cards.store.writer import Draft

_SPLITS = {
    "train": "For fitting.",
    "validation": "Other episodes of the training tasks.",
    "test_swapped": "Validation's pairs, with the confounding cue exchanged and nothing else.",
    "test_heldout": "Tasks that train does not have.",
}
_PAIR_COLUMNS = {
    "pair_id": "Derived from the two segments in order and any `aspect`, so it is the same in every label set.",
    "task": "The task's name.",
    "instruction": "The task as a sentence.",
    "episode_a": "The `episode_id` of segment a.",
    "start_a": "Segment a's first step.",
    "episode_b": "The `episode_id` of segment b.",
    "start_b": "Segment b's first step.",
    "length": "The steps in segment a, and in b unless `length_b` says otherwise.",
    "label": "The probability that a is preferred, from 0 to 1. A tie is 0.5. A skipped pair has no row.",
    "score_a": "The teacher's score of a, or null.",
    "score_b": "The teacher's score of b, or null.",
    "reason": "Why the winner won, or null. It was written knowing the label, so never give it to a predictor.",
    "reason_key": "A short name for what the reason says, such as a reward term; or null.",
    "annotator": "Who or what gave the label.",
    "length_b": "The steps in segment b, where they differ; otherwise null. Left out where no row has one.",
    "votes": "The labels that were merged into `label`, or null. A model's two are with a shown first, and with b. "
    "Left out where no row has any.",
    "aspect": "Where not null, `label` says which segment this word fits better, and a pair has a row for each aspect.",
}
_EPISODE_COLUMNS = {
    "episode_id": "Derived from the content.",
    "task": "The task's name.",
    "policy": "The behaviour policy that acted.",
    "seed": "The seed of the start layout.",
    "success": "Whether the episode reached success.",
    "success_step": "The first step whose action reached success.",
    "terminated": "False where the episode was cut off.",
    "observations": "(T + 1, D), or (T, D) where the final observation is unknown. The manifest names the D columns.",
    "actions": "(T, A). Action t is taken in observation t and earns reward t. A discrete action is its number.",
    "rewards": "(T)",
    "reward_terms": "(T, K) weighted terms that sum to `rewards`. The manifest names them for each task. "
    "Where the last is `reward_minus_stages`, the others are stages of the task, and no part of its reward.",
    "raw_actions": "(T, A) the policy's Gaussian samples, before clipping or squashing.",
    "policy_means": "(T, A) the means of those samples.",
    "policy_stds": "(T, A) their standard deviations.",
    "log_probs": "(T) the log-probability of each action. A Gaussian one is the log-density of `raw_actions`.",
    "value_steps": "The steps at which the expert's value was measured.",
    "values": "The expert's discounted return from the state at each of `value_steps`.",
    "sim_states": "(T + 1, S) the poses or joint positions that a renderer needs.",
    "attributes": "Facts of the scene, as JSON text.",
}
_GRADE_COLUMNS = {
    "episode_id": "The episode that was graded. It has a row for each grader.",
    "task": "The task's name.",
    "grade": "From 1 to 5, or a success flag as 0 or 1. Higher is better.",
    "reason": "What the grader wrote of the episode, or null.",
    "annotator": "Who or what gave the grade.",
}
_VIDEO_COLUMNS = {
    "episode_id": "The episode shown.",
    "video": "An MP4 as `bytes` and `path`. Frame t is observation t.",
}


_ORIGINS = {
    "teacher": "a simulated teacher",
    "model": "model-labelled",
    "people": "the labelling page",
    "import": "imported",
    "merge": "the mean of these sets",
}
_TEACHERS = {
    "oracle": "The higher return wins.",
    "regret": "The lower regret against the expert's value wins.",
    "policy-regret": "The lower regret of the policy that acted wins.",
    "advantage": "The segment whose actions are nearer the expert's wins. No real judge could know this.",
    "noisy": "A Bradley-Terry draw on the returns.",
    "myopic": "The higher return wins, with late steps weighing most.",
    "mistake": "The higher return wins, but some labels are flipped.",
    "skip": "The higher return wins; pairs with two low returns are left out.",
    "equal": "The higher return wins; close returns tie.",
    "success": "An episode that succeeded beats one that failed.",
    "aspects": "Each pair is judged under a random taste in the aspects. Its reason is one in which the winner is "
    "ahead, in model-written words, of which a quarter never occur in train.",
    "larger-cube": "The episode that handles the larger cube wins.",
    "stated-cause": "The episode that handles the larger cube wins, or the red one, as the pair's reason says.",
}
_MODEL_SETTINGS = ("model", "revision", "calls", "unparsed", "unanswered")
_GENERATORS_PICTURE, _PICTURES = "assets/pairs.png", "assets/card-"
_DRAWING = "2"
"""Part of each picture's name. Change it with the way they are drawn, so that older ones are drawn again."""


def dataset_body(draft: Draft) -> str:
    """The card below its YAML. Its pictures are added to the draft."""
    dataset, manifest = draft.dataset, draft.manifest
    reader = TaskReader(dataset, memo := Memo.load(dataset))
    audit, counted = audit_changes(reader), gather_statistics(dataset, memo)
    versions = dict.fromkeys(version for part in manifest.parts for version in part.versions.items())
    body = render(
        resources.files(__package__).joinpath("dataset.md.j2").read_text(encoding="utf-8"),
        manifest=manifest,
        command="\n".join(manifest.commands()),
        tasks=reader.tasks,
        episodes=_rows(manifest, "episodes"),
        megabytes=sum(f.size for path, f in manifest.files.items() if path.endswith(".parquet")) / 1e6,
        configs=manifest.configs(),
        teachers={info.annotator for info in manifest.label_sets.values() if info.origin == "teacher"},
        pictures=add_pictures(draft, counted),
        audit=audit,
        audit_tables=audit_tables(audit),
        splits=_splits(dataset),
        recording=_recording(dataset),
        task_table=_tasks(reader),
        label_sets=_label_sets(manifest, audit),
        model_runs=_model_runs(manifest),
        prompts=[{"labels": name, "text": str(run.get("prompt"))} for name, run in _runs(manifest)],
        model_tables=model_tables(audit),
        policies=_policies(manifest, counted),
        experts=_experts(counted),
        regret_noise=_regret_noise(dataset, counted, memo),
        expert_steps=VALUE_HORIZON,
        commands=[command for info in manifest.label_sets.values() if (command := info.settings.get("command"))],
        counts=Table("", ("event", "count"), list(manifest.generator.counts.items())),
        versions=Table("", ("package", "version"), list(versions)),
        settings=[json.dumps(part.generator.settings, indent=2, ensure_ascii=False) for part in manifest.parts],
        columns=list(_columns(manifest)),
    )
    for task in reader.tasks:
        reader.episode_ids(task)  # So that the next label set finds its episodes without a search.
    memo.save(draft)
    return body


def _rows(manifest: Manifest, config: str, split: str | None = None) -> int:
    return sum(manifest.files[path].rows or 0 for path in manifest.shards(config, split))


def _splits(dataset: Dataset) -> Table:
    names = dataset.manifest.configs()
    rows = [(s, _SPLITS[s], *(f"{_rows(dataset.manifest, n, s):,}" for n in names)) for s in dataset.splits]
    return Table("", ("split", "purpose", *names), rows)


def _recording(dataset: Dataset) -> Table:
    facts, cameras = dataset.manifest.facts, dataset.manifest.camera_configs()
    space = facts.action_space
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
        "`log_probs` that are squashed": ", ".join(facts.squashed_policies),
    }
    return Table("", ("fact", "value"), [row for row in rows.items() if row[1]])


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
    return Table("", ("task", "instruction", "splits", "observation width", "action width", "reasons can name"), rows)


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
            source += f"; {grades:,} grades of whole episodes, whose pairs are not independent answers"
        ties = sum(row.ties for row in counts) / max(sum(row.pairs for row in counts), 1)
        rows.append((name, source, _rule(info), percent(ties), reasons_against(counts)))
    return Table("", ("label set", "labelled by", "rule and settings", "ties", "reasons not for the winner"), rows)


def _source(info: LabelSetInfo) -> str:
    """Who judged, where the labels, the reasons and the rows of an earlier set may each be someone else's."""
    own = info.origin == "teacher" and ":" in info.annotator
    origin = "the author's own teacher" if own else _ORIGINS.get(info.origin, info.origin)
    settings, who = info.settings, f"{info.annotator} ({origin})"
    if info.keeps_labels:
        explainer = who if "journal" in settings else f"the rule {settings.get('reasons')}"
        explainer = f"the model {settings.get('model')} (model-written)" if info.asked_model else explainer
        who = f"labels from the set {settings.get('labels')}, reasons by {explainer}"
    return f"{who}, added to the rows of the set {settings['extend']}" if settings.get("extend") else who


def _rule(info: LabelSetInfo) -> str | None:
    apart = ("command", "prompt", "earlier_runs", *_MODEL_SETTINGS) if info.asked_model else ("command",)
    shown = {key: value for key, value in info.settings.items() if key not in apart and value not in (None, [], ())}
    settings = ", ".join(f"{key}: {value}" for key, value in shown.items())
    rule = _TEACHERS.get(info.annotator, "") if info.origin == "teacher" else ""
    return f"{rule} {settings}".strip() or None


def _runs(manifest: Manifest) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label set and the settings of each run that asked a vision-language model."""
    for name, info in manifest.label_sets.items():
        if info.asked_model:
            yield from ((name, run) for run in [*info.settings.get("earlier_runs", ()), info.settings])


def _model_runs(manifest: Manifest) -> Table:
    rows = [
        (name, "reasons" if run.get("reasons_only") else "labels and reasons", *map(run.get, _MODEL_SETTINGS))
        for name, run in _runs(manifest)
    ]
    header = ("label set", "asked for", "model", "revision", "calls", "replies unparsed", "pairs left without")
    return Table("", header, rows)


def _policies(manifest: Manifest, counted: Statistics) -> Table:
    rows = [
        (
            *(record.task, record.policy.removeprefix(f"{record.task}/"), record.episodes),
            percent(fmean(record.successes) if record.successes else None),
            number(fmean(record.returns), 1) if record.returns else None,
            manifest.policies[record.policy].description if record.policy in manifest.policies else None,
        )
        for record in counted.policies
    ]
    return Table("", ("task", "policy", "episodes", "success", "mean return", "description"), rows)


def _experts(counted: Statistics) -> Table:
    rows = [
        (task, f"{states:,}", f"{counts['failed'] / states:.1%}", f"{counts['below_half'] / states:.1%}")
        for task, counts in counted.experts.items()
        if (states := counts["states"])
    ]
    return Table("", ("task", "unsolved states measured", "expert failed, at least", "value under half"), rows)


def _regret_noise(dataset: Dataset, counted: Statistics, memo: Memo) -> Table:
    rows = []
    for name, info in dataset.manifest.label_sets.items():
        if info.origin == "teacher" and info.annotator in ("regret", "policy-regret"):
            shards = [folder_key(dataset.manifest, config) for config in ("episodes", label_config(name))]
            count = partial(regret_noise, dataset, name, info.annotator, counted.measured_twice)
            rows += memo.get(key_of("regret noise", name, info.annotator, shards), list[RegretRow], count)
    return Table("", ("label set", "task", "impossible scores", "segments measured twice", "labels reversed"), rows)


def _columns(manifest: Manifest) -> Iterator[Table]:
    parts: list[tuple[str, pa.Schema, Mapping[str, str]]] = []
    if manifest.label_sets:
        parts.append(("pairs, and every other label set", schema.PAIRS, _PAIR_COLUMNS))
    if any(manifest.shards(grade_config(name)) for name in manifest.label_sets):
        parts.append(("grades, behind the label set of the same name", schema.GRADES, _GRADE_COLUMNS))
    if manifest.shards(QUERIES):
        parts.append(("queries, which are pairs without a judgment", schema.QUERIES, _PAIR_COLUMNS))
    parts.append(("episodes, where what was not recorded is null", schema.EPISODES, _EPISODE_COLUMNS))
    if manifest.shards("videos"):
        parts.append(("videos", schema.VIDEOS, _VIDEO_COLUMNS))
    for title, stored, meanings in parts:
        rows = [(f"`{column.name}`", _type(column.type), meanings.get(column.name)) for column in stored]
        yield Table(title, ("column", "type", "meaning"), rows)


def _type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"list of {_type(kind.value_type)}"
    return "Video" if pa.types.is_struct(kind) else {"float": "float32", "double": "float64"}.get(str(kind), str(kind))


def add_pictures(draft: Draft, counted: Statistics) -> dict[str, str]:
    """Bring the draft's pictures up to date, and return the paths of ``pairs``, ``returns`` and ``reasons``."""
    dataset, manifest = draft.dataset, draft.manifest
    label_sets = sorted(dataset.label_sets, key=lambda name: name != DEFAULT_LABELS)
    first, first_folder = next(iter(label_sets), None), [label_config(name) for name in label_sets[:1]]
    paths = {}

    def add(name: str, folders: Sequence[str], draw: Callable[[Any], Any]) -> None:
        """A picture is named after the shards that it shows, so a new one never overwrites a committed one."""
        shards = "".join(path + manifest.files[path].sha256 for folder in folders for path in manifest.shards(folder))
        paths[name] = f"{_PICTURES}{name}-{hashlib.sha256((_DRAWING + shards).encode()).hexdigest()[:8]}.png"
        try:
            dataset.read_file(paths[name])
        except (KeyError, PrefkitError):
            from data_cards.card import plots  # Matplotlib is slow to load.

            draft.add_file(EncodedFile(paths[name], plots.png(lambda: draw(plots))))

    if _GENERATORS_PICTURE in manifest.files:
        paths["pairs"] = _GENERATORS_PICTURE
    elif manifest.shards("videos"):
        add("pairs", ["videos", *first_folder], lambda plots: plots.frames_figure(dataset, first))
    elif first:
        add("pairs", first_folder, lambda plots: plots.samples_figure(dataset, first))
    if any(record.returns for record in counted.policies):
        add("returns", ["episodes"], lambda plots: plots.returns_figure(counted.policies))
    if name := next((name for name in label_sets if name in counted.explained), None):
        add("reasons", [label_config(name)], lambda plots: plots.reasons_figure(count_reasons(dataset, name), name))
    for path in [path for path in manifest.files if path.startswith(_PICTURES) and path not in paths.values()]:
        draft.remove_file(path)
    return paths

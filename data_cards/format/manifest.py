"""``manifest.json``: how a dataset was made, and the checksum of each of its files."""

import re
import shlex
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, json_bytes, parse_json, read_json, write_atomically
from data_cards.format.facts import Facts, GeneratorInfo, Record, implied_facts, implied_robot_fields
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, SPLITS, label_config, video_configs
from data_cards.format.records import NO_STATE, Episode

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
PLAN = f"{STATE_FOLDER}/plan.json"
"""The settings of a dataset that has been begun, and has no manifest yet."""
PAIR_FILES = "import"
"""The name of the generator of imported ``.npz`` pair files."""
MODEL_ANNOTATOR = "vlm/"
"""With the model's name after it, the ``annotator`` of a pair that a vision-language model labelled."""
CORRECTED = "corrected"
SAFE_PATH = re.compile(r"[\w-]+/\w[\w.-]*", re.ASCII)
_SUMMING_TEACHERS = ("oracle", "noisy", "myopic", "mistake", "skip", "equal", "regret", "advantage")
TEACHERS_LENGTHS = dict.fromkeys(_SUMMING_TEACHERS, "sum") | dict.fromkeys(("aspects", "policy-regret"), "mean")


class TaskInfo(Record):
    instruction: str
    observation_fields: list[str]
    """One name for each column of ``observations``."""
    action_fields: list[str]
    reward_terms: list[str] | None = None
    max_reward: float | None = None
    """What each step is worth once the task is solved, in ``values`` and in regret."""
    value_discount: float | None = None
    """The discount of ``values``."""


class PolicyInfo(Record):
    description: str
    settings: dict[str, Any] = Field(default_factory=dict)


class LabelSetInfo(Record):
    origin: str
    """``teacher``, ``model``, ``people``, ``import`` or ``merge``. Any other is kept, and is never remakeable."""
    annotator: str
    settings: dict[str, Any] = Field(default_factory=dict)
    dense: bool = False
    """Whether any two segments of a task may be compared by their scores, beyond the stored pairs."""

    @property
    def remakeable(self) -> bool:
        """Only a simulated teacher's labels are. A model, or a user's ``module:callable``, may be gone, or cost money.

        A set that took rows from another is remakeable only if that one was. Where this was not recorded, the other
        may have been replaced since, unless it is the default set.
        """
        assumed = set(self.sources) <= {"pairs"}
        own = ":" in f"{self.annotator} {self.settings.get('aspects')}" or self.asked_model
        return self.origin == "teacher" and not own and self.settings.get("from_remakeable", assumed)

    def takes(self, new: "LabelSetInfo") -> bool:
        """Whether the labels that came with appended episodes are of the same judge, and so belong in this set."""
        if self.origin != new.origin or self.voters:
            return False
        return self.annotator == new.annotator if self.origin == "teacher" else not self.settings

    @property
    def asked_model(self) -> bool:
        """Whether a vision-language model was asked for this set: for its labels, or only for its reasons."""
        return self.settings.get("teacher") == "vlm"

    @property
    def keeps_labels(self) -> bool:
        """Whether its labels are those of the set ``settings["labels"]``, and only its reasons are new."""
        return bool(self.settings.get("reasons_only")) and (self.asked_model or not self.settings.get("teacher"))

    @property
    def sources(self) -> list[str]:
        """The label sets whose labels or reasons were copied into this one."""
        settings = self.settings
        copied = settings.get("reasons") == "keep" or self.keeps_labels
        return [name for name in (settings.get("extend"), copied and settings.get("labels")) if name]

    @property
    def voters(self) -> list[str]:
        """The label sets whose labels were copied or merged into this one."""
        settings = self.settings
        names = (*settings.get("merged", ()), settings.get("extend"), self.keeps_labels and settings.get("labels"))
        return [name.removeprefix("pairs_") for name in names if name]


class ReasonGroup(Record):
    aspects: dict[str, Literal[1, -1]]
    """Those of which a reason says that the winner had more, or less."""
    by: str
    """The model that said so, or ``CORRECTED``."""


class FileInfo(Record):
    sha256: str
    size: int
    rows: int | None = None
    tasks: list[str] | None = None
    """The tasks that have rows in the file, where known."""


class Addition(Record):
    """What one command added to a dataset."""

    generator: GeneratorInfo
    versions: dict[str, str] = Field(default_factory=dict)
    episodes: int | None = None
    splits: dict[str, int] = Field(default_factory=dict)
    """How many of them went to the end of each split."""
    tasks: list[str] = Field(default_factory=list)
    """Those that the dataset did not have before."""
    policies: dict[str, str] = Field(default_factory=dict)
    """The name under which each of its policies is stored."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    generator: GeneratorInfo
    facts: Facts = Field(default_factory=Facts)
    versions: dict[str, str] = Field(default_factory=dict)
    license: str | None = None
    notes: list[str] = Field(default_factory=list)
    """Limits and upstream licences that the card must state, as plain sentences."""
    intended: list[str] = Field(default_factory=list)
    """Attributes and probes that are meant to predict the label, which the audit calls no leak."""
    tasks: dict[str, TaskInfo] = Field(default_factory=dict)
    policies: dict[str, PolicyInfo] = Field(default_factory=dict)
    label_sets: dict[str, LabelSetInfo] = Field(default_factory=dict)
    reason_groups: dict[str, ReasonGroup] = Field(default_factory=dict, exclude_if=lambda groups: not groups)
    """What ``pref-gen reasons`` made of each free-text reason, by the start of the text's SHA-256."""
    files: dict[str, FileInfo] = Field(default_factory=dict)
    appended: list[Addition] = Field(default_factory=list)
    """What ``--append`` has added since. ``generator`` and ``versions`` stay those of the first episodes."""

    @field_validator("files")
    @classmethod
    def _paths_stay_inside(cls, files: dict[str, FileInfo]) -> dict[str, FileInfo]:
        for path in files:
            if not SAFE_PATH.fullmatch(path):
                raise ValueError(f"the path {path!r} is not a FOLDER/FILE inside the dataset")
        return files

    @property
    def parts(self) -> list[Addition]:
        """What made the first episodes, and then each addition."""
        later = {task for addition in self.appended for task in addition.tasks}
        tasks, policies = [task for task in self.tasks if task not in later], {name: name for name in self.policies}
        first = Addition(generator=self.generator, versions=self.versions, tasks=tasks, policies=policies)
        return [first, *self.appended]

    def commands(self) -> list[str]:
        """The lines of a script that makes the episodes again. What was done from Python is a comment."""
        if not self.appended:
            return [self.generator.command] if self.generator.command else []
        lines = [self.generator.command or "# The first episodes were written from Python."]
        for addition in self.appended:
            command, name = addition.generator.command, addition.generator.name
            who = name if re.fullmatch(r"pref-train \w+", name) else "Python"
            lines.append(f"{command} --append" if command else f"# {who} then added {addition.episodes} episodes.")
        return lines

    def remaking(self, out: Path, *first_flags: str) -> str | None:
        """One shell line that makes the episodes again in ``out``. ``None`` unless ``pref-gen`` made them all."""
        commands: list[str] = []
        for line in " && ".join(self.commands()).replace(" --out DIR", "").split(" && "):
            try:
                words = shlex.split(line)  # Quoted anew, since the manifest may be anyone's.
            except ValueError:
                return None
            if words[:1] != ["pref-gen"] or words[1:2] not in (["import"], *([p.generator.name] for p in self.parts)):
                return None
            commands.append(shlex.join([*words, "--out", str(out), *(() if commands else first_flags)]))
        return " && ".join(commands)

    def shards(self, config: str, split: str | None = None) -> list[str]:
        """The Parquet files of one folder, such as ``episodes``, in row order."""
        prefix = f"{config}/" if split is None else f"{config}/{split}-"
        return sorted(path for path in self.files if path.startswith(prefix) and path.endswith(".parquet"))

    def camera_configs(self) -> dict[str, str]:
        """Each camera's folder. Where the facts name none, that of ``videos/`` is called ``main``."""
        return video_configs(self.facts.cameras or ["main"]) if self.shards("videos") else {}

    def configs(self) -> list[str]:
        """The folders that have shards, with any that this release does not know last."""
        known = [*map(label_config, self.label_sets), QUERIES, "episodes", *self.camera_configs().values()]
        names = dict.fromkeys([*known, *sorted(path.partition("/")[0] for path in self.files)])
        return [name for name in names if any(self.shards(name, split) for split in SPLITS)]

    def default_config(self) -> str:
        names = [DEFAULT_LABELS, *map(label_config, self.label_sets)]
        return next((name for name in names if self.shards(name)), "episodes")

    def compared_lengths(self, info: LabelSetInfo, seen: tuple[str, ...] = ()) -> set[str]:
        """How the judges behind a label set compared unequal lengths: by ``sum``, by ``mean``, or ``unknown``.

        A set that took labels from others has their judges too, unless it records them as ``lengths``.
        """
        settings, found = info.settings, set()
        if "lengths" in settings:
            return set(settings["lengths"])
        if not (info.keeps_labels or "merged" in settings):
            found.add(TEACHERS_LENGTHS.get(info.annotator, "unknown") if info.origin == "teacher" else "unknown")
        for name in info.voters:
            if name in self.label_sets and name not in seen:
                found |= self.compared_lengths(self.label_sets[name], (*seen, name))
        return found or {"unknown"}

    def save(self, root: Path) -> None:
        """Write it in the present format, with the facts that an older one left unsaid."""
        self.format_version = FORMAT_VERSION
        self.files = dict(sorted(self.files.items()))
        try:
            parse_json(content := json_bytes(self.model_dump(mode="json")))
        except ValueError as error:
            raise PrefkitError(f"The manifest of {root} could not be read again: {error}. Split the dataset.") from None
        write_atomically(root / MANIFEST, content)


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    fix = "Restore it from a copy, or make the dataset again in another folder."
    raw = read_json(path, fix)
    version = raw.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise PrefkitError(f"{path} is not a prefkit manifest: it has no format_version. Choose another folder.")
    if version > FORMAT_VERSION:
        raise PrefkitError(
            f"{root} has format_version {version}, and this prefkit reads up to {FORMAT_VERSION}. "
            f"Install a newer prefkit, one that reads format {version}, from its source."
        )
    try:
        manifest = Manifest.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise PrefkitError(f"{path} is damaged at {where}: {first['msg']}. {fix}") from None
    except PrefkitError as error:
        raise PrefkitError(f"{path} is damaged at {error} {fix}") from None
    if version == 1 and "facts" not in raw:
        manifest.facts = implied_facts(manifest.generator.name, manifest.generator.settings)
    _complete_facts(manifest)
    return manifest


def _complete_facts(manifest: Manifest) -> None:
    """Add what a policy with cameras needs to know, where it goes without saying or was not yet recorded."""
    facts = manifest.facts
    fields = list(dict.fromkeys(name for info in manifest.tasks.values() for name in info.observation_fields))
    if fields == [NO_STATE]:
        facts.robot_fields = fields
    if facts.robot_fields is None and manifest.versions.get("prefkit") == "0.1.0":
        facts.robot_fields = implied_robot_fields(facts, fields)
    if facts.simulator and manifest.generator.settings.get("robot_mesh") == "full":
        facts.simulator.arguments["mesh"] = "full"


def package_versions(packages: Iterable[str]) -> dict[str, str]:
    """The installed versions of prefkit and ``packages``."""
    return {name: metadata.version(name) for name in ("prefkit", *packages)}


def numbered_task(instruction: str, episode: Episode) -> TaskInfo:
    """A task whose columns, as wide as ``episode``'s, have numbers for names."""
    terms = episode.reward_terms
    return TaskInfo(
        instruction=instruction,
        observation_fields=[f"observation_{i}" for i in range(episode.observations.shape[1])],
        action_fields=[f"action_{i}" for i in range(episode.actions.shape[1])],
        reward_terms=None if terms is None else [f"term_{i}" for i in range(terms.shape[1])],
    )

"""``pref-train push``: a finished run goes to the Hub, with a model card."""

import copy
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_cards.audit.report import Table
from data_cards.base.errors import PrefkitError
from data_cards.base.files import locked, write_atomically, write_json
from data_cards.base.text import without_paths
from data_cards.card.dataset import license_id
from data_cards.card.markdown import render
from data_cards.card.user_text import UserText, compose, set_aside
from data_cards.format.folders import CARD
from data_cards.hub.repository import PushResult, Repository
from trainer.methods import method_of
from trainer.runs.folder import CLONE, CONFIG, CURVES, METRICS, PROGRESS, WEIGHTS, Run, open_run, read_weights
from trainer.runs.measures import policy_findings, policy_tables, reward_tables, unscored, with_labels
from trainer.runs.verdict import verdict_sentence

_PICTURES = {CURVES: "Training curves", PROGRESS: "Success against the number of queries"}
_MODEL_ID = r"\w[\w.-]*(/[\w.-]+)?"


def push_run(
    run: str | os.PathLike[str],
    repo_id: str,
    *,
    license: str | None = None,
    public: bool = False,
    dry_run: bool = False,
) -> PushResult:
    """Upload a run's weights, config, metrics and curves with a model card, as one commit.

    The card is also written to the run's folder, even in a dry run, and keeps the section that you write there.
    A local dataset, encoder or other file is given by its name alone, so no path of your machine is published.
    """
    finished = open_run(run)
    read_weights(finished)
    chosen = None if license is None else license_id(license)
    repository = Repository(repo_id, "model", public=public, dry_run=dry_run)
    if not repository.is_blank and not _holds_a_run(repository):
        raise PrefkitError(f"{repo_id} holds something other than a prefkit run. Push to another name.")
    shown = _public(finished)
    pictures = {name: title for name, title in _PICTURES.items() if (finished.path / name).is_file()}
    if finished.config["settings"].get("policy_labels") == "estimated":
        pictures = {}  # Its curves are titled by behaviour policies, which an older dataset names by their paths.
    with locked(finished.path), TemporaryDirectory() as staging:
        kept = repository.user_text(card := finished.path / CARD)
        set_aside(card, content := _model_card(shown, pictures, repo_id, kept, chosen))
        write_atomically(card, content)
        files = {name: file for name in (CARD, WEIGHTS, CLONE, *pictures) if (file := finished.path / name).is_file()}
        for name, document in ((CONFIG, shown.config), (METRICS, shown.metrics)):
            files[name] = Path(staging, name)
            write_json(files[name], document)
        return repository.push(files, stale=(CLONE, *_PICTURES))


def _holds_a_run(repository: Repository) -> bool:
    try:
        config = json.loads(repository.download(CONFIG).read_bytes()) if CONFIG in repository.files else {}
        return "prefkit" in config["versions"]
    except (ValueError, KeyError, TypeError):
        return False


def _public(run: Run) -> Run:
    """Without the folders of any local path. Sentences and the names of fields stay as they are."""
    config, metrics = copy.deepcopy((run.config, run.metrics))
    for part in (config["settings"], config["model"], metrics, metrics.get("training_labels", {})):
        for name, value in part.items():
            if name in ("simulator_settings", "judge", "accuracy_by_annotator", "model", "prompt"):
                part[name] = without_paths(value)
            elif name in ("data", "reward") and value and Path(value).is_absolute():
                part[name] = Path(value).name
            elif name in ("language_model", "image_encoder") and value and not re.fullmatch(_MODEL_ID, value):
                part[name] = f"./{Path(value).name}"  # A bare name would fetch an encoder from the Hub.
    return Run(run.path, config, metrics)


def _described(config: dict[str, Any]) -> tuple[str | None, str | None]:
    """The command that trains the run again, and its method's paper. A method of a later release has neither."""
    if (method := method_of(config["method"], config["settings"])) is None:
        return None, None
    unsaid = "device", *method.without_flags
    stored = method.implied | config["settings"]
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k not in unsaid}
    command = method.model_construct(None, **values).command(f"pref-train {config['method']}")
    if values.get("objective") == "centred":
        return command, f"prefkit's centred objective, which is not the published loss. It adapts {method.paper}"
    return command, method.paper


def _model_card(run: Run, pictures: Mapping[str, str], repo_id: str, kept: UserText, license: str | None) -> bytes:
    config, metrics, data = run.config, with_labels(run), run.config["settings"]["data"] or ""
    metadata = {"library_name": "prefkit", "pipeline_tag": "robotics", **kept.metadata}
    metadata["tags"] = metadata.get("tags") or ["prefkit", "preference-learning"]
    if "/" in data:
        metadata["datasets"] = [data.partition("@")[0]]
    if license:
        metadata["license"] = license
    tables = reward_tables(metrics, bins=True) if "accuracy" in metrics else policy_tables(metrics, "the policy")
    command, paper = _described(config)
    body = render(
        Path(__file__).with_name("model_card.md.j2").read_text(encoding="utf-8"),
        config=config,
        settings=config["settings"],
        settings_json=json.dumps(config["settings"], indent=2, ensure_ascii=False),
        repo_id=repo_id,
        tables=[Table(title, header, [list(map(_cell, row)) for row in rows]) for title, header, rows in tables],
        unscored=unscored(metrics),
        findings=[verdict_sentence(metrics)] if "accuracy" in metrics else list(policy_findings(metrics)),
        versions=Table("", ("package", "version"), list(config["versions"].items())),
        pictures=pictures,
        metrics=metrics,
        command=command,
        license=metadata.get("license"),
        paper=paper,
    )
    return compose(metadata, body, kept)


def _cell(value: object) -> object:
    return f"{value:.3f}" if isinstance(value, float) else value

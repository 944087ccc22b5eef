"""``pref-train push``: a finished run goes to the Hub, with a model card."""

import json
import os
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_cards.audit.tables import Table
from data_cards.card.header import license_id
from data_cards.card.kept import CARD, Kept, compose, read_kept, set_aside
from data_cards.card.markdown import render
from data_cards.errors import PrefkitError
from data_cards.files import locked, write_atomically, write_json
from data_cards.hub.kept import hub_kept
from data_cards.hub.repository import PushResult, Repository
from trainer.policies import settings as policies
from trainer.rewards import settings as rewards
from trainer.runs import CONFIG, CURVES, METRICS, PROGRESS, WEIGHTS, Run, open_run, read_weights
from trainer.settings import RunSettings

_PICTURES = {CURVES: "Training curves", PROGRESS: "Success against the number of queries"}
_PAPERS = {
    "recouple": "Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026.",
    "ppl": "Cho et al., *Policy-labeled Preference Learning: Is Preference Enough for RLHF?*, ICML 2025.",
    "cpl": "Hejna et al., CPL, ICLR 2024.",
}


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
    A local dataset or text encoder is named by its folder's name alone, so no path of your machine is published.
    """
    finished = open_run(run)
    read_weights(finished)
    chosen = None if license is None else license_id(license)
    repository = Repository(repo_id, "model", public=public, dry_run=dry_run)
    if not repository.is_blank and not _holds_a_run(repository):
        raise PrefkitError(f"{repo_id} holds something other than a prefkit run. Push to another name.")
    config = _public(finished.config)
    with locked(finished.path), TemporaryDirectory() as staging:
        kept = read_kept(card := finished.path / CARD)
        if CARD in repository.files:
            kept = kept.or_else(hub_kept(repository, card))
        set_aside(card, content := _model_card(finished, config, repo_id, kept, chosen))
        write_atomically(card, content)
        write_json(Path(staging, CONFIG), config)
        files = {
            name: file for name in (CARD, WEIGHTS, METRICS, *_PICTURES) if (file := finished.path / name).is_file()
        }
        return repository.push(files | {CONFIG: Path(staging, CONFIG)}, stale=_PICTURES)


def _holds_a_run(repository: Repository) -> bool:
    try:
        return (
            CONFIG in repository.files and "prefkit" in json.loads(repository.download(CONFIG).read_bytes())["versions"]
        )
    except (ValueError, KeyError, TypeError):
        return False


def _public(config: dict[str, Any]) -> dict[str, Any]:
    return config | {
        part: {k: _without_folder(k, v) for k, v in config[part].items()} for part in ("settings", "model")
    }


def _without_folder(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and Path(value).is_absolute()):
        return value
    # A bare name would fetch whichever encoder has that name on the Hub.
    return f"./{Path(value).name}" if name == "language_model" else Path(value).name


def _command(config: dict[str, Any]) -> str | None:
    """``None`` for a method of a later release."""
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in config["settings"].items() if k != "device"}
    for kind in (*vars(policies).values(), *vars(rewards).values()):
        if isinstance(kind, type) and issubclass(kind, RunSettings) and vars(kind).get("method") == config["method"]:
            return kind.model_construct(None, **values).command(f"pref-train {kind.method}")
    return None


def _model_card(run: Run, config: dict[str, Any], repo_id: str, kept: Kept, license: str | None) -> bytes:
    data = config["settings"]["data"] or ""
    metadata = {"library_name": "prefkit", "pipeline_tag": "robotics", **kept.own_metadata}
    metadata["tags"] = metadata.get("tags") or ["prefkit", "preference-learning"]
    if "/" in data:
        metadata["datasets"] = [data.partition("@")[0]]
    if license:
        metadata["license"] = license
    body = render(
        resources.files("trainer").joinpath("model_card.md.j2").read_text(encoding="utf-8"),
        config=config,
        settings=config["settings"],
        settings_json=json.dumps(config["settings"], indent=2, ensure_ascii=False),
        repo_id=repo_id,
        results=_results(run.metrics),
        versions=Table("", ("package", "version"), list(config["versions"].items())),
        pictures={name: title for name, title in _PICTURES.items() if (run.path / name).is_file()},
        metrics=run.metrics,
        command=_command(config),
        license=metadata.get("license"),
        paper=_PAPERS.get(config["method"]),
    )
    return compose(metadata, body, kept)


def _results(metrics: dict[str, Any]) -> Table:
    if "accuracy" in metrics:
        scores = [
            (split, task, f"{accuracy:.3f}", metrics["pairs"][split][task], metrics["ties"][split][task])
            for split, tasks in metrics["accuracy"].items()
            for task, accuracy in tasks.items()
        ]
        return Table("", ("split", "task", "accuracy", "pairs", "ties left out"), scores)
    rates = [
        (task, f"{success:.3f}", "{:.2f}-{:.2f}".format(*metrics["interval"][task]), metrics["episodes"])
        for task, success in metrics["success"].items()
    ]
    return Table("", ("task", "success", "95% interval", "new starts"), rates)

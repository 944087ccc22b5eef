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
from data_cards.hub.repository import PushResult, Repository
from trainer.runs import CONFIG, CURVES, METRICS, WEIGHTS, Run, open_run, read_weights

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
    A local dataset is named by its folder's name alone, so no path of your machine is published.
    """
    finished = open_run(run)
    read_weights(finished)
    chosen = None if license is None else license_id(license)
    repository = Repository(repo_id, "model", public=public, dry_run=dry_run)
    if not repository.is_blank and not _holds_a_run(repository):
        raise PrefkitError(f"{repo_id} holds something other than a prefkit run. Push to another name.")
    settings = {name: _without_folder(value) for name, value in finished.config["settings"].items()}
    config = finished.config | {"settings": settings}
    with locked(finished.path), TemporaryDirectory() as staging:
        kept = read_kept(card := finished.path / CARD)
        if kept.edited:
            set_aside(card)
        if CARD in repository.files:
            kept = kept.or_else(read_kept(repository.download(CARD)))
        write_atomically(card, _model_card(finished, config, repo_id, kept, chosen))
        write_json(Path(staging, CONFIG), config)
        files = {name: file for name in (CARD, WEIGHTS, METRICS, CURVES) if (file := finished.path / name).is_file()}
        return repository.push(files | {CONFIG: Path(staging, CONFIG)}, stale=[CURVES])


def _holds_a_run(repository: Repository) -> bool:
    try:
        return (
            CONFIG in repository.files and "prefkit" in json.loads(repository.download(CONFIG).read_bytes())["versions"]
        )
    except (ValueError, KeyError, TypeError):
        return False


def _without_folder(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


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
        curves=CURVES if (run.path / CURVES).is_file() else None,
        license=metadata.get("license"),
        paper=_PAPERS.get(config["method"]),
    )
    return compose(metadata, body, kept.section)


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

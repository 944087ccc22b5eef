"""A run's model card."""

import json
from collections.abc import Collection
from importlib import resources
from typing import Any

from data_cards.audit.report import Table
from data_cards.card.markdown import render
from data_cards.card.user_text import Kept, compose
from trainer.runs.folder import CURVES, PROGRESS, Run
from trainer.runs.measures import accuracy_tables, measures, reward_details, unscored, with_labels

PICTURES = {CURVES: "Training curves", PROGRESS: "Success against the number of queries"}


def model_card(
    run: Run,
    pictures: Collection[str],
    repo_id: str,
    kept: Kept,
    license: str | None,
    command: str | None,
    paper: str | None,
) -> bytes:
    config, data = run.config, run.config["settings"]["data"] or ""
    metadata = {"library_name": "prefkit", "pipeline_tag": "robotics", **kept.user_metadata}
    metadata["tags"] = metadata.get("tags") or ["prefkit", "preference-learning"]
    if "/" in data:
        metadata["datasets"] = [data.partition("@")[0]]
    if license:
        metadata["license"] = license
    body = render(
        resources.files(__package__).joinpath("model_card.md.j2").read_text(encoding="utf-8"),
        config=config,
        settings=config["settings"],
        settings_json=json.dumps(config["settings"], indent=2, ensure_ascii=False),
        repo_id=repo_id,
        tables=_tables(with_labels(run)),
        unscored=unscored(run.metrics),
        versions=Table("", ("package", "version"), list(config["versions"].items())),
        pictures={name: title for name, title in PICTURES.items() if name in pictures},
        metrics=run.metrics,
        command=command,
        license=metadata.get("license"),
        paper=paper,
    )
    return compose(metadata, body, kept)


def _tables(metrics: dict[str, Any]) -> list[Table]:
    found = [*accuracy_tables(metrics), *reward_details(metrics, bins=True)] if "accuracy" in metrics else []
    for name, rows in measures(metrics):
        header = "task", name, "95% interval", "new starts"
        found.append((name.capitalize(), header, [(*row[:3], metrics["episodes"]) for row in rows]))
    return [
        Table(title, tuple(header), [[f"{x:.3f}" if isinstance(x, float) else x for x in row] for row in rows])
        for title, header, rows in found
    ]

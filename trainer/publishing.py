"""``pref-train push``: a finished run goes to the Hub, with a model card."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_cards.base.errors import PrefkitError
from data_cards.base.files import locked, write_atomically, write_json
from data_cards.card.header import license_id
from data_cards.card.kept import read_kept, set_aside
from data_cards.format.folders import CARD
from data_cards.hub.kept import hub_kept
from data_cards.hub.repository import PushResult, Repository
from trainer.methods import METHODS
from trainer.runs.card import PICTURES, model_card
from trainer.runs.folder import CLONE, CONFIG, METRICS, WEIGHTS, open_run, read_weights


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
    A local dataset or encoder is named by its folder's name alone, so no path of your machine is published.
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
        set_aside(card, content := model_card(finished, config, repo_id, kept, chosen, *_described(config)))
        write_atomically(card, content)
        write_json(Path(staging, CONFIG), config)
        names = CARD, WEIGHTS, CLONE, METRICS, *PICTURES
        files = {name: file for name in names if (file := finished.path / name).is_file()}
        return repository.push(files | {CONFIG: Path(staging, CONFIG)}, stale=(CLONE, *PICTURES))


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
    return f"./{Path(value).name}" if name in ("language_model", "image_encoder") else Path(value).name


def _described(config: dict[str, Any]) -> tuple[str | None, str | None]:
    """The command that trains the run again, and its method's paper. A method of a later release has neither."""
    if (method := METHODS.get(config["method"])) is None:
        return None, None
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in config["settings"].items() if k != "device"}
    command = method.settings.model_construct(None, **values).command(f"pref-train {config['method']}")
    if values.get("objective") == "centred":
        return command, f"prefkit's centred objective, which is not the published loss. It adapts {method.paper}"
    return command, method.paper

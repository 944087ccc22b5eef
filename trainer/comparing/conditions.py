"""What a run was trained under: its settings, and what decides its results beside them."""

from typing import Any

from data_cards.format.folders import label_config
from trainer.methods import METHODS
from trainer.runs.folder import Run


def full_settings(run: Run) -> dict[str, Any]:
    """With those that were added since it was stored, and without those that say where it and its data were."""
    settings = run.config["settings"]
    if method := METHODS.get(run.config["method"]):
        known = method(**{k: v for k, v in settings.items() if k in method.model_fields}).resolved()
        settings = known.model_dump(mode="json", exclude=known.unused_fields) | settings
    return {name: value for name, value in settings.items() if name not in ("data", "device")}


def circumstances(run: Run) -> dict[str, Any]:
    """Each under a plural noun, for a message. One that the run does not have is left out."""
    config, files = run.config, run.config["files"]

    def digests(prefix: str) -> list[str]:
        return [digest for path, digest in sorted(files.items()) if path.startswith(prefix)]

    labels, scored = (config["settings"].get(name) for name in ("labels", "eval_labels"))
    found = {
        "episodes": digests("episodes/"),
        "videos": digests("videos"),
        "training labels": labels and digests(f"{label_config(labels)}/train-"),
        "evaluation labels": scored and digests(f"{label_config(scored)}/"),
        "reward models": files.get("reward"),
        "functions of your own": sorted(config.get("plugins", {}).values()),
        "rules for scaling inputs": "own units" if config["model"].get("unit_free") else "known units",
    }
    return {name: value for name, value in found.items() if value}

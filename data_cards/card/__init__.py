"""The data card: ``README.md``, whose YAML lets plain ``load_dataset`` open the folder."""

import hashlib
from typing import Any

import yaml

from data_cards.draft import Draft
from data_cards.files import write_atomically
from data_cards.manifest import Manifest
from data_cards.names import DEFAULT_LABELS, SPLITS, label_config


def write_card(draft: Draft) -> None:
    """Write the card of a dataset whose manifest is about to be committed."""
    manifest = draft.manifest
    header = yaml.safe_dump({"tags": ["prefkit"], "configs": _configs(manifest)}, sort_keys=False)
    body = f"# Preferences from {manifest.generator.name}\n\n    {manifest.generator.command}\n"
    write_atomically(draft.root / "README.md", f"---\n{header}---\n\n{body}".encode())


def _configs(manifest: Manifest) -> list[dict[str, Any]]:
    configs = []
    for name in (*map(label_config, manifest.label_sets), "episodes", "videos"):
        if paths := manifest.shards(name):
            # `load_dataset` caches by this YAML, so a hash of the content keeps it from serving stale rows.
            digest = hashlib.sha256(
                "".join(manifest.files[path].sha256 for path in paths).encode()
            ).hexdigest()
            files = [{"split": s, "path": found} for s in SPLITS if (found := manifest.shards(name, s))]
            config = {"config_name": name, "description": f"content {digest[:16]}", "data_files": files}
            configs.append(config | ({"default": True} if name == DEFAULT_LABELS else {}))
    return configs

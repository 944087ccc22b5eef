"""A card's YAML, which lets plain ``load_dataset`` open the folder and lets the Hub list it."""

import hashlib
from typing import Any

from data_cards.base.errors import unknown_name
from data_cards.card.kept import Kept
from data_cards.format.facts import GENERATOR_TAGS
from data_cards.format.folders import SPLITS
from data_cards.format.manifest import Manifest

LICENSES = (
    *("cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nd-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("cdla-permissive-2.0", "cdla-sharing-1.0", "odc-by", "odbl", "pddl", "openrail"),
    *("mit", "apache-2.0", "bsd-2-clause", "bsd-3-clause", "mpl-2.0", "gpl-3.0", "lgpl-3.0", "agpl-3.0", "unlicense"),
    "other",
)
_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M")


def license_id(name: str) -> str:
    """The Hub's id of a licence: ``"CC BY 4.0"`` gives ``"cc-by-4.0"``."""
    if (spelled := "-".join(name.lower().split())) not in LICENSES:
        raise unknown_name("licence", name, LICENSES)
    return spelled


def metadata(manifest: Manifest, kept: Kept) -> dict[str, Any]:
    """Keys and tags that the user added stay."""
    own = kept.user_metadata
    tags = ["prefkit", "preference-learning", "rlhf", *manifest.facts.tags]
    if isinstance(own.get("tags"), list):
        typed = [tag for tag in own["tags"] if tag in tags or tag not in GENERATOR_TAGS]
        tags = [tag for tag in tags if tag not in typed] + typed
    rows = sum(manifest.files[path].rows or 0 for path in manifest.shards(manifest.default_config()))
    return {
        "task_categories": ["robotics", "reinforcement-learning"],
        **own,
        **({"license": manifest.license} if manifest.license else {}),
        "tags": tags,
        "size_categories": [_SIZES[min(max(len(str(rows)) - 3, 0), len(_SIZES) - 1)]],
        "configs": configs(manifest),
    }


def configs(manifest: Manifest) -> list[dict[str, Any]]:
    """Files are listed by name, so that one which the manifest does not list is never loaded."""
    found, default = [], manifest.default_config()
    for name in manifest.configs():
        # `load_dataset` caches by this YAML, so a hash of the content keeps it from serving stale rows.
        digest = hashlib.sha256("".join(manifest.files[path].sha256 for path in manifest.shards(name)).encode())
        files = [{"split": s, "path": shards} for s in SPLITS if (shards := manifest.shards(name, s))]
        config = {"config_name": name, "description": f"content {digest.hexdigest()[:16]}", "data_files": files}
        found.append(config | ({"default": True} if name == default else {}))
    return found

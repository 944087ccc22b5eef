"""The names of a dataset's splits, label sets and folders."""

import re
from collections.abc import Sequence

from data_cards.base.errors import PrefkitError

SPLITS = ("train", "validation", "test_swapped", "test_heldout")
DEFAULT_LABELS = "pairs"
CARD = "README.md"
QUERIES = "queries"
PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
"""Safe in a folder's name on every file system."""


def label_config(labels: str) -> str:
    """The folder, and ``load_dataset`` config, that holds a label set."""
    return DEFAULT_LABELS if labels == DEFAULT_LABELS else f"pairs_{labels}"


def grade_config(labels: str) -> str:
    """The folder, and ``load_dataset`` config, that holds the grades behind a label set, if it has any."""
    return f"grades_{labels}"


def video_configs(cameras: Sequence[str]) -> dict[str, str]:
    """The folder, and ``load_dataset`` config, that holds each camera's videos."""
    return {camera: f"videos_{camera}" if number else "videos" for number, camera in enumerate(cameras)}


def check_label_name(labels: str) -> None:
    """Refuse a name that would not be a safe folder name on every file system."""
    if not PLAIN_NAME.fullmatch(labels) or labels.startswith("pairs_"):
        raise PrefkitError(
            f"{labels!r} cannot name a label set. Use up to 64 lower-case letters, digits, '-' and '_', "
            "starting with a letter or digit, and leave off the 'pairs_' prefix."
        )

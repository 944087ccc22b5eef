"""The names of a dataset's splits, label sets and folders."""

import re

from data_cards.base.errors import PrefkitError

SPLITS = ("train", "validation", "test_swapped", "test_heldout")
DEFAULT_LABELS = "pairs"
CARD = "README.md"


def label_config(labels: str) -> str:
    """The folder, and ``load_dataset`` config, that holds a label set."""
    return DEFAULT_LABELS if labels == DEFAULT_LABELS else f"pairs_{labels}"


def check_label_name(labels: str) -> None:
    """Refuse a name that would not be a safe folder name on every file system."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", labels) or labels.startswith("pairs_"):
        raise PrefkitError(
            f"{labels!r} cannot name a label set. Use up to 64 lower-case letters, digits, '-' and '_', "
            "starting with a letter or digit, and leave off the 'pairs_' prefix."
        )

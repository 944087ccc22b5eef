"""Fetching a dataset into the Hub's cache."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import explained, warn_unless_newest
from data_cards.format.manifest import MANIFEST, read_manifest


def download_dataset(repo_id: str, revision: str | None) -> Path:
    """The folder that holds one commit's manifest and the files that it lists. A cached one opens offline."""
    root = fetch(repo_id, revision, [MANIFEST])
    if not (root / MANIFEST).is_file():
        raise PrefkitError(f"{repo_id} on the Hub is not a prefkit dataset: it has no {MANIFEST}. Check the name.")
    if missing := {path: file.size for path, file in read_manifest(root).files.items() if not (root / path).exists()}:
        notice(f"Fetching {sum(missing.values()) / 1e6:.1f} MB of {repo_id} from the Hub.")
        # The client tries every pattern on every file, so there is one for each folder.
        patterns = {f"{Path(path).parent}/*{Path(path).suffix}" for path in missing}
        fetch(repo_id, root.name, sorted(patterns))  # The folder is named after the commit.
    return root


def fetch(repo_id: str, revision: str | None, paths: list[str]) -> Path:
    action = f"open {repo_id}, which is no folder here"
    with explained(action, "Check the name and the connection, and try again."), disable_progress_bars():
        root = Path(HfApi().snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=paths))
    warn_unless_newest(repo_id, "dataset", revision, root.name)
    return root

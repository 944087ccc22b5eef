"""``pref-gen import``: someone's recordings, or a pair file, told apart by their content."""

import os
from contextlib import closing
from pathlib import Path

from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import parse_hub_id
from data_cards.base.settings import flag
from data_cards.exchange.conversion import Conversion
from data_cards.exchange.formats.archive import reading
from data_cards.exchange.formats.lerobot import INFO, LeRobot
from data_cards.exchange.formats.opening import open_archive
from data_cards.exchange.importing import import_npz
from data_cards.exchange.streaming import import_episodes
from data_cards.format.imports import PAIRS_ONLY, ImportSettings
from data_cards.store.download import fetch
from data_cards.store.reader import Dataset
from data_cards.store.writer import check_destination

_FILE_SUFFIXES = (".npz", ".h5", ".hdf5")


def import_source(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: ImportSettings | None = None,
    *,
    overwrite: bool = False,
) -> Dataset:
    """Import a LeRobot dataset (a folder or a Hub id), a Minari, robomimic or ManiSkill one, or an ``.npz``.

    ``out`` changes only once every episode has been read, and the source never does.
    """
    settings, root, path = settings or ImportSettings(), Path(out).expanduser(), Path(source).expanduser()
    check_destination(root)
    if hub_id := isinstance(source, str) and path.suffix.lower() not in _FILE_SUFFIXES and parse_hub_id(source):
        path = _download(*hub_id, settings)
    if path.is_dir() and root.resolve().is_relative_to(path.resolve()):
        raise PrefkitError(f"{root} is inside the source, which is never changed. Choose another --out.")
    with reading(str(path)):
        archive = open_archive(path, settings.max_gb)
    if archive is None:
        return import_npz(path, out, settings, overwrite=overwrite)
    with closing(archive):
        if given := settings.changed(PAIRS_ONLY):
            raise PrefkitError(f"{flag(given[0])} is for labelled pairs, and {source} has none. Leave it out.")
        if hub_id:
            archive.name = f"{hub_id[0]}@{path.name}"
        conversion = Conversion(archive, settings)
        if archive.unread:
            notice(f"These parts of {source} are not imported: {printable(', '.join(sorted(archive.unread)))}.")
        for note in archive.notes:
            notice(note)
        return import_episodes(conversion, root, notes=archive.notes, overwrite=overwrite)


def _download(repo_id: str, revision: str | None, settings: ImportSettings) -> Path:
    if not ((root := fetch(repo_id, revision, [INFO])) / INFO).is_file():
        raise PrefkitError(f"{repo_id} on the Hub is not a LeRobot dataset: it has no {INFO}. Check the name.")
    notice(f"Fetching {repo_id} from the Hub.")
    fetch(repo_id, root.name, ["README.md", "meta/*", "data/*"])  # The folder is named after the commit.
    with reading(repo_id):
        videos = LeRobot(root, settings.max_gb).video_patterns(settings.cameras)
    return fetch(repo_id, root.name, [INFO, *videos])

"""Telling a source's format by its content."""

import zipfile
from pathlib import Path

import h5py

from data_cards.base.documents import refuse_lfs_pointer
from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats import lerobot, minari, rollouts
from data_cards.exchange.formats.archive import Archive
from data_cards.exchange.formats.maniskill import ManiSkillTrajectories
from data_cards.exchange.formats.robomimic import Robomimic


def open_archive(path: Path, max_gb: float) -> Archive | None:
    """``None`` for a file that is none of these, and so may be a pair file."""
    if path.is_dir():
        if (path / lerobot.INFO).is_file():
            return lerobot.LeRobot(path, max_gb)
        for folder in (path / "data", path):
            if (folder / minari.METADATA).is_file() or (folder / minari.MAIN).is_file():
                return minari.Minari(path, folder, max_gb)
        raise PrefkitError(
            f"{path} is a folder with neither LeRobot's {lerobot.INFO} nor Minari's data/{minari.METADATA}. "
            "Name the dataset's own folder, or an .hdf5, .h5 or .npz file."
        )
    if not path.is_file():
        return None
    refuse_lfs_pointer(path)
    if h5py.is_hdf5(path):
        return _hdf5(path, max_gb)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            keys = {name.removesuffix(".npy") for name in archive.namelist()}
        if {"obs", "action"} <= keys and "obs_1" not in keys:
            return rollouts.Segments(path, max_gb)
        if {"obs", "acts", "indices"} <= keys:
            return rollouts.Rollouts(path, max_gb)
    return None


def _hdf5(path: Path, max_gb: float) -> Archive:
    with h5py.File(path, "r", locking=False) as file:
        kinds = {name.partition("_")[0] for name in file}
    if "traj" in kinds:
        return ManiSkillTrajectories(path, max_gb)
    if "data" in kinds:
        return Robomimic(path, max_gb)
    if "episode" in kinds and path.name == minari.MAIN:
        return minari.Minari(path, path.parent, max_gb)
    raise PrefkitError(
        f"{path} has neither robomimic's data/demo_N nor ManiSkill's traj_N, and is not Minari's {minari.MAIN}. "
        "For a layout of your own, subclass data_cards.EpisodeSource."
    )

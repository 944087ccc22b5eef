"""Minari's HDF5 storage: ``data/metadata.json``, and a group for each episode in ``data/main_data.hdf5``."""

from pathlib import Path

import numpy as np

from data_cards.base.documents import parse_json, read_json
from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import Take
from data_cards.exchange.formats.hdf5 import HDF5Archive
from data_cards.format.facts import ActionSpace

METADATA = "metadata.json"


class Minari(HDF5Archive):
    title = "Minari"

    def __init__(self, path: Path, max_gb: float) -> None:
        """``path`` is the folder that holds the two files."""
        metadata = read_json(path / METADATA, "Fetch the dataset again.")
        if (storage := metadata.get("data_format", "hdf5")) != "hdf5":
            raise PrefkitError(f"{path} is in Minari's {storage} storage. Save it with data_format='hdf5'.")
        space = parse_json(metadata["action_space"])
        if space["type"] not in ("Box", "Discrete") or space.get("start", 0) != 0:
            raise PrefkitError(
                f"{path / METADATA} has a {space['type']} action space. Only a Box, or a Discrete from 0, imports."
            )
        super().__init__(path, path / "main_data.hdf5", max_gb)
        if space["type"] == "Box":
            low, high = (np.ravel(space[side]).tolist() for side in ("low", "high"))
            self.facts.action_space = ActionSpace(kind="box", low=low, high=high)
        else:
            self.facts.action_space = ActionSpace(kind="discrete", n=space["n"])
        self.name = metadata.get("dataset_id") or path.resolve().parent.name
        self.environment = parse_json(metadata.get("env_spec") or "{}").get("id")
        self.sentences = dict.fromkeys(self.numbers(self.root, "episode"))

    def take(self, number: int) -> Take:
        group = self.root[f"episode_{number}"]
        success = "success" if "infos/success" in group else "is_success"
        self.pass_over(group.get("infos", ()), success, prefix="infos/")
        actions, successes = self.array(group["actions"]), self.optional(group, f"infos/{success}")
        seed = group.attrs.get("seed")
        return Take(
            self.file,
            actions,
            *self.observed(group["observations"], "observation"),
            rewards=self.array(group["rewards"]),
            successes=None if successes is None else successes[-len(actions) :],  # The first may be the reset's.
            terminated=bool(self.array(group["terminations"])[-1:].any()),
            seed=int(seed) if isinstance(seed, np.integer) and seed < 2**63 else None,
        )

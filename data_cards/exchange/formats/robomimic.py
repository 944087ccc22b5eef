"""robomimic's files: ``data/demo_N``, whose last state is only in ``next_obs``."""

from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from data_cards.base.documents import parse_json
from data_cards.exchange.formats.archive import Clip, Take
from data_cards.exchange.formats.hdf5 import HDF5Archive


class Robomimic(HDF5Archive):
    title = "robomimic"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, path, max_gb)
        attributes = self.root["data"].attrs
        arguments = parse_json(attributes.get("env_args", "{}"))
        self.bottom_up = attributes.get("macros_image_convention") == "opengl"  # As in LIBERO.
        sentence = parse_json(attributes.get("problem_info", "{}")).get("language_instruction")
        self.environment = arguments.get("env_name")
        self.facts.fps = arguments.get("env_kwargs", {}).get("control_freq")
        self.sentences = dict.fromkeys(self.numbers(self.root["data"], "demo"), sentence)
        self._has_actions = any(f"data/demo_{number}/actions" in self.root for number in self.sentences)
        if "mask/valid" in self.root:
            self.validation = set(self.numbers(self.root["mask/valid"].asstr()[:], "demo"))

    def take(self, number: int) -> Take:
        group = self.root[f"data/demo_{number}"]
        self.pass_over(group, seen := "obs" if "obs" in group else "states", "next_obs", "actions", "rewards")
        states, cameras = self.observed(group[seen], "state")
        if self._has_actions:
            actions = self.array(group["actions"])
        else:
            actions = self.no_actions(min([*map(len, states.values()), *(clip.count for clip in cameras.values())]))
        later, later_cameras = self.observed(group["next_obs"], "state") if "next_obs" in group else ({}, {})
        if states.keys() <= later.keys() and cameras.keys() <= later_cameras.keys():
            states = {name: np.concatenate([rows, later[name][-1:]]) for name, rows in states.items()}
            cameras = {
                name: Clip(clip.count + 1, partial(_with_last, clip, later_cameras[name]), self.file)
                for name, clip in cameras.items()
            }
        return Take(self.file, actions, states, cameras, self.optional(group, "rewards"))


def _with_last(clip: Clip, later: Clip) -> Any:
    return chain(clip.frames(), islice(later.frames(), later.count - 1, None))

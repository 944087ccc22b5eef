"""The files that Stable-Baselines3 saves, also from under another NumPy or the old ``gym``. They are pickles."""

import base64
import io
import json
import pickle
import zipfile
from typing import Any

import numpy as np

from data_cards.base.plugins import import_module


class Archive:
    """A checkpoint. Only what is asked for is unpickled, since the rest seldom loads under another Python."""

    def __init__(self, content: bytes) -> None:
        if not zipfile.is_zipfile(io.BytesIO(content)):
            raise ValueError("it is no zip file")
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        self.entries: dict[str, Any] = json.loads(self._zip.read("data"))
        """Plain values are as they were, and any other is a dict that holds its pickle."""

    def __getitem__(self, key: str) -> Any:
        entry = self.entries[key]
        if isinstance(entry, dict) and ":serialized:" in entry:
            return unpickled(base64.b64decode(entry[":serialized:"]))
        return entry

    def tensors(self, name: str) -> Any:
        import torch

        return torch.load(io.BytesIO(self._zip.read(name)), map_location="cpu", weights_only=True)

    def was_optimized(self) -> bool:
        """True also of weights that ``set_parameters`` took from a trained agent."""
        return any(self.tensors(name)["state"] for name in self._zip.namelist() if name.endswith("optimizer.pth"))


def unpickled(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding")):
            return _Unused
        if module.startswith("gym.spaces"):
            module = module.replace("gym", "gymnasium", 1)
        if np.__version__.startswith("1."):
            module = module.replace("numpy._core", "numpy.core")
        import_module(module, f"{module}:{name}")  # A user's own may be in the current folder.
        return super().find_class(module, name)


class _Unused:
    """Stands for a space's random generator, which each NumPy pickles in its own way."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

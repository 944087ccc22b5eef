"""Independent random streams, each named by what it is for, so that none depends on the order of work."""

import hashlib
import json

import numpy as np


def derive_seed(*key: int | str) -> int:
    """A 53-bit seed, which JSON and JavaScript hold exactly."""
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8], "big") >> 11


def random_stream(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))

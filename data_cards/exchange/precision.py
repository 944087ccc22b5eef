"""Noticing a column whose changes float32 cannot hold, as it cannot those of a clock in nanoseconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_cards.base.console import notice

_SAMPLE = 2_000_000
"""The numbers looked at, in episodes spread over the data."""
_LEVELS = 16
"""Changes are lost where float32 has fewer values than this to span them."""
_NOISE = 1e-13
"""Relative changes below this are float64's own rounding."""


def warn_of_lost_columns(name: str, episodes: Sequence[NDArray[Any]] | NDArray[Any]) -> None:
    """``episodes`` are finite arrays of (steps, width) or (steps,), as they were given."""
    stride = 1 + len(episodes) * episodes[0].size // _SAMPLE
    given = [episode.reshape(len(episode), -1) for episode in episodes[::stride]]
    if all(np.can_cast(episode.dtype, np.float32) for episode in given):
        return
    sample = [episode.astype(np.float64) for episode in given]
    rows = np.concatenate(sample)
    middle = np.median(rows, axis=0)
    overall = np.quantile(np.abs(rows - middle), 0.95, axis=0, method="lower") * 2
    overall = np.where(overall > 0, overall, np.ptp(rows, axis=0))
    # A clock may differ by days between episodes, and still stand still within each.
    rising = np.all([(np.diff(episode, axis=0) > 0).all(axis=0) for episode in sample if len(episode) > 1], axis=0)
    within = np.median([np.ptp(episode, axis=0) for episode in sample], axis=0)
    change = np.where(rising & (within > 0), within, overall)
    coarse = change < _LEVELS * np.spacing(np.abs(middle).astype(np.float32))
    lost = coarse & (change > _NOISE * np.abs(middle)) & (rows != rows.astype(np.float32)).any(axis=0)
    if (columns := np.flatnonzero(lost)).size:
        first, others = columns[0], ", ".join(map(str, columns[1:8])) + ", ..." * (columns.size > 8)
        notice(
            f"warning: column {first} of {name} changes by about {change[first]:.2g} around {middle[first]:.6g}, "
            f"which is lost in the float32 that is stored{f', as in columns {others}' if others else ''}. "
            "If the changes matter, first subtract the column's starting value."
        )

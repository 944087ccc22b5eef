"""Taking units, offsets and stray values out of a dataset's columns.

Where a simulator states its units, a column is standardised by its plain mean and spread. Anywhere else the scaling
is *unit-free*: no constant in it has a unit, so a column in other units or from another origin gives the same model.
"""

from collections.abc import Sequence

import numpy as np

from data_cards.console import notice, printable
from data_cards.records import Floats

KNOWN_UNITS_FLOOR = 0.01
"""In metres or radians. It keeps a field that barely moves in the data from being magnified."""
IGNORED = float(np.finfo(np.float32).max)
"""The scale of a column that never varied, of which nothing can have been learned."""
_TAIL = 1000
_FAR = 10


def input_limit(unit_free: bool) -> float:
    """Where standardised inputs are clipped. In known units that only keeps a network from overflowing."""
    return 10.0 if unit_free else 1e6


def usual_range(column: Floats) -> tuple[float, float]:
    """The range outside which a value is a stray one: ten times as far from the median as all but a thousandth are.

    Values at the median are not counted, so a flag that is set twice or more has no strays.
    """
    median = float(np.quantile(column, 0.5, method="lower"))
    distances = np.abs(column[column != median].astype(np.float64) - median)
    if (rank := len(distances) - 1 - max(len(distances) // _TAIL, 1)) < 0:
        return median, median
    reach = _FAR * float(np.partition(distances, rank)[rank])
    return median - reach, median + reach


def without_strays(columns: Floats) -> Floats:
    """(N,) or (N, D), with each stray value moved to the nearest of the others in its column."""
    lows, highs = np.array([(c.min(), c.max()) for c in map(_usual, columns.reshape(len(columns), -1).T)]).T
    return columns.clip(lows.astype(columns.dtype), highs.astype(columns.dtype))


def unit_free_scaling(columns: Floats) -> tuple[Floats, Floats]:
    """The mean and spread (D,) of ``columns`` (N, D), strays left out."""
    means, spreads = np.array([(c.mean(), np.ptp(c) and c.std()) for c in map(_usual, columns.T)]).T
    return means.astype(np.float32), np.where(spreads.astype(np.float32) > 0, spreads, IGNORED).astype(np.float32)


def report_strays(columns: Floats, names: Sequence[str], task: str) -> None:
    counts = {name: len(column) - len(_usual(column)) for name, column in zip(names, columns.T, strict=True)}
    if found := [f"{count} in {printable(name)}" for name, count in counts.items() if count]:
        listed = ", ".join(found[:5]) + ", ..." * (len(found) > 5)
        notice(f"Some values of {task} lie far from all the others, and are clipped: {listed}.")


def _usual(column: Floats) -> Floats:
    wide = column.astype(np.float64)
    low, high = usual_range(wide)
    return wide[(wide >= low) & (wide <= high)]

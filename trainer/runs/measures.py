"""A policy's measured success and return, as rows of a table."""

from collections.abc import Iterator, Mapping
from typing import Any

_INTERVALS = {"success": ("interval", "{:.2f}-{:.2f}"), "return": ("return_interval", "{:.4g} to {:.4g}")}
Row = tuple[str, float, str | None, float | None]
"""A task, its policy's mean, the 95% interval of that, and its clone's mean."""


def measures(metrics: Mapping[str, Any]) -> Iterator[tuple[str, list[Row]]]:
    """``success`` and ``return``, of those that were measured."""
    for name, (key, form) in _INTERVALS.items():
        intervals, cloning = metrics.get(key, {}), metrics.get(f"cloning_{name}", {})
        if means := metrics.get(name):
            yield name, [(t, v, intervals[t] and form.format(*intervals[t]), cloning.get(t)) for t, v in means.items()]

"""Where jobs run: in this machine's worker processes, or on a Ray cluster."""

from collections.abc import Iterable
from typing import Literal, get_args

from data_cards.base.errors import PrefkitError, unknown_name
from datagen.execution.jobs import Pool
from datagen.execution.workers import WorkerPool

Executor = Literal["local", "ray"]


def choose_pool(executor: Executor, address: str | None, workers: int | None, packages: Iterable[str] = ()) -> Pool:
    """A pool that starts when it is entered. On a cluster, every node must have our versions of ``packages``."""
    if executor not in get_args(Executor):
        raise unknown_name("executor", executor, get_args(Executor))
    if executor == "local":
        if address is not None:
            raise PrefkitError("--address names a Ray cluster. Add --executor ray.")
        return WorkerPool(workers)
    from datagen.execution.cluster import RayPool

    return RayPool(address, workers, packages)

"""Running jobs on an existing Ray cluster. Arguments and results travel through Ray, so no disk is shared."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any, Self
from urllib.parse import urlsplit

from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import package_versions
from datagen.execution.jobs import Job, Pool, Reply, Result, attempt, result_of
from datagen.execution.workers import worker_count

RETRIES = 3
"""Further tries of a job whose process or node dies. A job that raises is not tried again."""
_CONNECT_SECONDS = 10


class RayPool(Pool):
    """Runs each job on one of the cluster's cores, and at most ``workers`` at a time."""

    shares_disk = False

    def __init__(self, address: str | None, workers: int | None, packages: Iterable[str] = ()) -> None:
        try:
            import ray
        except ImportError:
            raise PrefkitError("--executor ray needs Ray. In prefkit's source, run: pip install '.[ray]'") from None
        self._ray, self._connected = ray, False
        self._address = address or os.environ.get("RAY_ADDRESS")
        self._workers = None if workers is None else worker_count(workers)
        self._versions = package_versions(packages)
        if not ray.is_initialized():
            _check_reachable(self._address)

    def __enter__(self) -> Self:
        if not self._ray.is_initialized():  # A connection of the caller's own is used, and left open.
            try:
                self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:  # Ray raises many unrelated types.
                raise PrefkitError(f"Cannot join the Ray cluster at {self._address}: {error}") from None
            self._connected = True
        return self

    def __exit__(self, *exception: object) -> None:
        if self._connected:
            self._ray.shutdown()
            self._connected = False

    def share(self, value: Any) -> Any:
        return self._ray.put(value)

    def run(self, jobs: Sequence[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        ray = self._ray
        needs = {job.gpus for job in jobs}
        if max(needs, default=0) > ray.cluster_resources().get("GPU", 0):
            raise PrefkitError("The Ray cluster has no GPU. Add a node that has one, or use --device cpu.")
        remote = {gpus: ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES)(_work) for gpus in needs}
        waiting = list(reversed(jobs))
        busy: dict[Any, Job[Result]] = {}
        try:
            while waiting or busy:
                # Results wait in the nodes' memory, so few jobs are out at once. The cluster may grow meanwhile.
                room = self._workers or 1 + int(ray.cluster_resources().get("CPU", 0))
                while waiting and len(busy) < room:
                    job = waiting.pop()
                    busy[remote[job.gpus].remote(self._versions, job.function, *job.arguments)] = job
                (ready,), _ = ray.wait(list(busy))
                job = busy.pop(ready)
                yield job, result_of(job, self._reply(job, ready))
        finally:
            for reference in busy if ray.is_initialized() else ():
                ray.cancel(reference, force=True)

    def _reply(self, job: Job[Any], reference: Any) -> Reply:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = (str(error).strip().splitlines() or [""])[-1]
            raise PrefkitError(
                f"The Ray cluster could not run {job.name} ({type(error).__name__}: {cause}). Finished work is kept: "
                "check that every node has prefkit and enough memory, and run the command again."
            ) from None


def _check_reachable(address: str | None) -> None:
    """Ray itself would wait minutes for a head that is not there."""
    if address is None:
        raise PrefkitError("--executor ray needs a running cluster. Give its head as --address HOST:PORT.")
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise PrefkitError(f"--address should be HOST:PORT or auto, not {address!r}.") from None
    except OSError as error:
        raise PrefkitError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). "
            "Check the address, or start one with: ray start --head"
        ) from None


def _work(versions: Mapping[str, str], function: Callable[..., Any], *arguments: Any) -> Reply:
    def checked() -> Any:
        for name, wanted in versions.items():
            try:
                found = metadata.version(name)
            except metadata.PackageNotFoundError:
                found = "missing"
            if found != wanted:
                raise PrefkitError(
                    f"On the node {socket.gethostname()}, {name} is {found}, and here it is {wanted}. "
                    "Results would differ between nodes: install the same versions on all."
                )
        return function(*arguments)

    return attempt(checked)

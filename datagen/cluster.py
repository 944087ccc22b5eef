"""Running jobs on an existing Ray cluster. Arguments and results travel through Ray, so no disk is shared."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from typing import Any, Literal, Self, get_args
from urllib.parse import urlsplit

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.manifest import package_versions
from datagen.workers import Job, Pool, Result, WorkerPool, attempt, result_of, worker_count

Executor = Literal["local", "ray"]
RETRIES = 3
"""Further tries of a job whose process or node dies. A job that raises is not tried again."""
PATIENCE_SECONDS = 300.0
"""How long a cluster may be without a node that can run the jobs. An autoscaler needs minutes to add one."""
_LOOK_SECONDS = 1.0


def choose_pool(executor: Executor, address: str | None, workers: int | None, packages: Iterable[str] = ()) -> Pool:
    """A pool that starts when it is entered. On a cluster, every node must have our versions of ``packages``."""
    if executor not in get_args(Executor):
        raise unknown_name("executor", executor, get_args(Executor))
    if executor == "local":
        if address is not None:
            raise PrefkitError("--address names a Ray cluster. Add --executor ray.")
        return WorkerPool(workers)
    return RayPool(address, workers, packages)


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
                if "node to connect to" in str(error.__cause__):
                    raise PrefkitError(
                        f"This machine is not a node of the Ray cluster at {self._address}. Run the command on one, "
                        f"or first join as a node that takes no jobs: ray start --address {self._address} "
                        "--num-cpus 0 --num-gpus 0"
                    ) from None
                raise PrefkitError(f"Cannot join the Ray cluster at {self._address}: {error}") from None
            self._connected = True
        return self

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()
            self._connected = False

    def share(self, value: Any) -> Any:
        try:
            return self._ray.put(value)
        except self._ray.exceptions.RayError as error:
            raise _failure("take the jobs' data", error) from None

    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        """All of ``jobs`` need as many GPUs as the first."""
        waiting = iter(jobs)
        if not (first := next(waiting, None)):
            return
        ray, gpus = self._ray, first.gpus
        due = [(first, 0)]  # Jobs that go before the waiting ones, each with how often it has died.
        # Ray tries nothing again, since it would for ever try a job that it killed for its memory.
        task = ray.remote(num_cpus=1, max_retries=0)(_work)
        gpu_worker = ray.remote(num_cpus=1, num_gpus=gpus)(_GpuWorker)
        capacity = _Capacity(ray, gpus)
        busy: dict[Any, tuple[Job[Result], int, Any]] = {}

        def assign(free: Any = None) -> None:
            # Results wait in the nodes' memory, so few jobs are out at once. One more lets the cluster grow.
            slots = capacity.slots()
            while len(busy) < (self._workers or slots + 1):
                job, deaths = due.pop() if due else (next(waiting, None), 0)
                if job is None:
                    break
                worker, free = free, None
                if gpus and worker is None:
                    worker = gpu_worker.remote()
                reference = (worker.work if worker else task).remote(self._versions, job.function, *job.arguments)
                busy[reference] = job, deaths, worker
            if free:
                ray.kill(free)  # A job that is out may be waiting for its GPU.

        try:
            while due or busy:
                assign()
                for reference in ray.wait(list(busy), timeout=_LOOK_SECONDS)[0]:
                    job, deaths, worker = busy.pop(reference)
                    try:
                        reply = ray.get(reference)
                    except ray.exceptions.RayError as error:
                        if worker:
                            ray.kill(worker)
                        if deaths == RETRIES:
                            raise _failure(f"run {job.name}", error) from None
                        due.append((job, deaths + 1))
                    else:
                        assign(worker)
                        yield job, result_of(job, reply)
        except ray.exceptions.RayError as error:
            raise _failure("take the jobs", error) from None
        finally:
            if not ray.is_initialized():
                busy.clear()
            for reference, (_, _, worker) in busy.items():
                if worker:
                    ray.kill(worker)
                else:
                    ray.cancel(reference, force=True)


def _failure(doing: str, error: Exception) -> PrefkitError:
    kind, cause = type(error).__name__, str(error).strip().rpartition("\n")[2]
    return PrefkitError(
        f"The Ray cluster could not {doing} ({kind}: {cause}). Finished work is kept: see that every node is up and "
        "has prefkit, use fewer --workers if memory is short, and run the command again."
    )


class _Capacity:
    """Watches the cluster's size. With no node left for a job, Ray itself would wait for ever, and say nothing."""

    def __init__(self, ray: Any, gpus: int) -> None:
        self._ray, self._gpus = ray, gpus
        self._slots, self._next_look = 0, 0.0
        self._deadline: float | None = None

    def slots(self) -> int:
        """How many jobs the cluster has room for."""
        if (now := time.monotonic()) < self._next_look:
            return self._slots
        found = self._ray.cluster_resources()
        self._slots = int(found.get("GPU", 0) // self._gpus if self._gpus else found.get("CPU", 0))
        self._next_look = now + _LOOK_SECONDS
        lack = f"The Ray cluster has no node with a {'GPU' if self._gpus else 'core'} for jobs"
        if self._slots:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = now + PATIENCE_SECONDS
            notice(f"warning: {lack}. Waiting up to {PATIENCE_SECONDS:.0f} seconds for one to join.")
        elif now > self._deadline:
            other = "use --device cpu" if self._gpus else "leave out --executor and --address"
            raise PrefkitError(f"{lack}. Finished work is kept: add a node or {other}, and run the command again.")
        return self._slots


class _GpuWorker:
    """Keeps its process and its GPU from job to job, and with them the imports and whatever runs share.

    Ray would end a task's process after each call. Told not to, it could give a process that has started CUDA on one
    GPU a job for another.
    """

    def work(self, *arguments: Any) -> Any:
        return _work(*arguments)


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
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise PrefkitError(f"--address should be HOST:PORT or auto, not {address!r}.") from None
    except OSError as error:
        fix = "Check the address, or start one with: ray start --head"
        raise PrefkitError(f"No Ray cluster answers at {address} ({error.strerror or error}). {fix}") from None


def _work(versions: Mapping[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    for name, wanted in versions.items():
        found = next((each.version for each in metadata.distributions(name=name)), "missing")
        if found.partition("+")[0] != wanted.partition("+")[0]:  # torch's +cpu and +cu128 are builds of one version.
            return PrefkitError(
                f"On the node {socket.gethostname()}, {name} is {found}, and here it is {wanted}. "
                "Results would differ between nodes: install the same versions on all."
            )
    return attempt(function, *arguments)

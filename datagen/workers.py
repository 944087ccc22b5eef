"""Jobs, and the worker processes that run them on this machine.

Simulators crash in native code, so work always runs in a child process, where a crash can be named.
Children are fresh interpreters rather than ``multiprocessing`` ones: a user's script then needs no
``__main__`` guard, and a child inherits neither the folder's lock nor a graphics context.
"""

import os
import signal
import subprocess
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, Self, TypeVar

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import check_range

Result = TypeVar("Result")
PROBE_SECONDS = 120
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SERVING = threading.Event()


@dataclass(frozen=True)
class Job(Generic[Result]):
    """A named call of a module-level function, whose result depends on its arguments alone."""

    name: str
    function: Callable[..., Result]
    arguments: tuple[Any, ...]
    gpus: int = 0
    """How many a cluster reserves for it."""


class Pool(ABC):
    """Runs jobs in other processes. Leaving its ``with`` block stops them."""

    shares_disk = True
    size = 1
    """How many jobs it is known to run at once."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        """Stop the processes."""

    @abstractmethod
    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        """Each job with its result, as they finish. A job is taken from ``jobs`` only when a worker is free."""

    def map(self, jobs: Sequence[Job[Result]]) -> list[Result]:
        """The results of ``jobs``, in their order."""
        results = {id(job): result for job, result in self.run(jobs)}
        return [results[id(job)] for job in jobs]

    def share(self, value: Any) -> Any:
        """What to put among many jobs' arguments for each to receive a large ``value``."""
        return value


class WorkerPool(Pool):
    """Runs jobs in up to ``workers`` children, which are started on demand."""

    def __init__(self, workers: int | None = None) -> None:
        self.size = min(worker_count(workers), limits.WORKERS_PER_CORE * worker_count(None))
        self._children: dict[Connection, subprocess.Popen[bytes]] = {}

    def close(self) -> None:
        for connection, child in self._children.items():
            child.kill()
            child.communicate()
            connection.close()
        self._children.clear()

    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        waiting, idle = iter(jobs), list(self._children)
        busy: dict[Connection, Job[Result]] = {}

        def assign() -> None:
            # Sending a large job waits for its worker, so all workers are started first.
            new = {idle.pop(0) if idle else self._start(): job for job in islice(waiting, self.size - len(busy))}
            busy.update(new)
            for connection, job in new.items():
                with suppress(OSError):  # A dead child is noticed when its reply is awaited.
                    connection.send(job)

        try:
            assign()
            while busy:
                ready = wait(list(busy))
                connection = next(connection for connection in busy if connection in ready)
                job = busy.pop(connection)
                value = result_of(job, self._reply(connection, job))
                idle.append(connection)
                assign()
                yield job, value
        except BaseException:
            self.close()  # A child may be dead, or about to answer the next call with this one's result.
            raise

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        search_path = {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
        self._children[ours] = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from datagen.workers import serve; serve({theirs.fileno()})"],
            stdin=subprocess.PIPE,
            stdout=2,  # Whatever a simulator prints must stay out of --json output.
            pass_fds=[theirs.fileno()],
            env=os.environ | _ONE_THREAD | search_path,
            process_group=0,  # Ctrl-C reaches the parent alone, which then stops its children.
        )
        theirs.close()
        return ours

    def _reply(self, connection: Connection, job: Job[Any]) -> Any:
        with suppress(EOFError, OSError):
            return connection.recv()
        child = self._children[connection]
        code = child.wait()
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        raise PrefkitError(
            f"Worker {list(self._children).index(connection) + 1} (pid {child.pid}) {cause} on {job.name}. "
            "Finished work is kept: run the command again. If memory is short, free some, or use fewer workers."
        )


class ThisWorker(Pool):
    """Runs jobs in turn in a process that is itself a worker, whose parent would name a crash."""

    @staticmethod
    def exists() -> bool:
        return _SERVING.is_set()

    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        return ((job, job.function(*job.arguments)) for job in jobs)


def worker_count(workers: int | None) -> int:
    """``workers``, checked; by default every core that this process may use."""
    if workers is None:
        return limits.cores()
    check_range("--workers", workers, 1, limits.WORKERS)
    return workers


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """A worker's side: the function's result, or an exception of a kind that always reaches the parent."""
    try:
        return function(*arguments)
    except PrefkitError as error:
        return PrefkitError(str(error))
    except Exception:
        return RuntimeError(traceback.format_exc())


def result_of(job: Job[Result], reply: Any) -> Result:
    """The parent's side: the result, or the worker's error raised again."""
    if isinstance(reply, Exception):
        raise reply if isinstance(reply, PrefkitError) else RuntimeError(f"A worker failed on {job.name}:\n{reply}")
    return reply


def serve(descriptor: int) -> None:
    """A child's life: answer jobs until the parent goes away, however it goes."""

    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    def answer() -> Any:
        job = connection.recv()
        return job.function(*job.arguments)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    _SERVING.set()
    with suppress(OSError):
        while True:
            connection.send(attempt(answer))
    os._exit(0)


def probe(code: str, environment: Mapping[str, str] | None = None) -> str | None:
    """What a new interpreter that runs ``code`` prints, or ``None`` if it fails, crashes or hangs."""
    command, variables = [sys.executable, "-P", "-c", code], {**os.environ, **(environment or {})}
    with suppress(subprocess.SubprocessError):
        printed = subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL, timeout=PROBE_SECONDS)
        return printed.decode(errors="replace").strip()
    return None

"""Worker processes on this machine.

Simulators crash in native code, so work always runs in a child process, where a crash can be named.
Children are fresh interpreters rather than ``multiprocessing`` ones: a user's script then needs no
``__main__`` guard, and a child inherits neither the folder's lock nor a graphics context.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from datagen.execution.jobs import Job, Pool, Result, attempt, result_of

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SERVING = threading.Event()


def worker_count(workers: int | None) -> int:
    """``workers``, checked; by default every core that this process may use."""
    if workers is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if workers < 1:
        raise PrefkitError(f"--workers should be at least 1, not {workers}.")
    if workers > limits.WORKERS:
        raise PrefkitError(f"--workers has a limit of {limits.WORKERS:,}, not {workers}.")
    return workers


class WorkerPool(Pool):
    """Runs jobs in up to ``workers`` children, which are started on demand."""

    shares_disk = True

    def __init__(self, workers: int | None = None) -> None:
        self._size = min(worker_count(workers), limits.WORKERS_PER_CORE * worker_count(None))
        self._children: dict[Connection, subprocess.Popen[bytes]] = {}

    def __exit__(self, *exception: object) -> None:
        for connection, child in self._children.items():
            child.kill()
            child.communicate()
            connection.close()
        self._children.clear()

    def run(self, jobs: Sequence[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        while len(self._children) < min(self._size, len(jobs)):
            self._start()
        waiting = list(reversed(jobs))
        busy: dict[Connection, Job[Result]] = {}

        def assign(connection: Connection) -> None:
            if waiting:
                busy[connection] = waiting.pop()
                try:
                    connection.send(busy[connection])
                except OSError:
                    raise self._crash(connection, busy[connection]) from None

        for connection in self._children:
            assign(connection)
        while busy:
            ready = wait(list(busy))
            for connection in [connection for connection in busy if connection in ready]:
                job = busy.pop(connection)
                try:
                    reply = connection.recv()
                except (EOFError, OSError):
                    raise self._crash(connection, job) from None
                value = result_of(job, reply)
                assign(connection)
                yield job, value

    def _start(self) -> None:
        ours, theirs = Pipe()
        search_path = {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
        self._children[ours] = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from datagen.execution.workers import serve; serve({theirs.fileno()})"],
            stdin=subprocess.PIPE,
            stdout=2,  # Whatever a simulator prints must stay out of --json output.
            pass_fds=[theirs.fileno()],
            env=os.environ | _ONE_THREAD | search_path,
            process_group=0,  # Ctrl-C reaches the parent alone, which then stops its children.
        )
        theirs.close()

    def _crash(self, connection: Connection, job: Job[Any]) -> PrefkitError:
        child = self._children[connection]
        code = child.wait()
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return PrefkitError(
            f"Worker {list(self._children).index(connection) + 1} (pid {child.pid}) {cause} on {job.name}. "
            "Finished work is kept: run the command again. If memory is short, free some, or use fewer workers."
        )


class ThisWorker(Pool):
    """Runs jobs in turn in a process that is itself a worker, whose parent would name a crash."""

    shares_disk = True

    @staticmethod
    def exists() -> bool:
        return _SERVING.is_set()

    def __exit__(self, *exception: object) -> None:
        pass

    def run(self, jobs: Sequence[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        return ((job, job.function(*job.arguments)) for job in jobs)


def serve(descriptor: int) -> None:
    """A child's life: answer jobs until the parent goes away, however it goes."""

    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    _SERVING.set()

    def answer() -> Any:
        job = connection.recv()
        return job.function(*job.arguments)

    while True:
        reply = attempt(answer)
        try:
            connection.send(reply)
        except OSError:
            os._exit(0)

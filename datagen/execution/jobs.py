"""Units of work, and what every way of running them shares."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

from data_cards.base.errors import PrefkitError

Result = TypeVar("Result")
Reply = tuple[Literal["done", "refused", "failed"], Any]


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

    shares_disk: bool

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def run(self, jobs: Sequence[Job[Result]]) -> Iterator[tuple[Job[Result], Result]]:
        """Each job with its result, in the order in which they finish."""

    def map(self, jobs: Sequence[Job[Result]]) -> list[Result]:
        """The results of ``jobs``, in their order."""
        results = {id(job): result for job, result in self.run(jobs)}
        return [results[id(job)] for job in jobs]

    def share(self, value: Any) -> Any:
        """What to put among many jobs' arguments for each to receive a large ``value``."""
        return value


def attempt(call: Callable[[], Any]) -> Reply:
    """A worker's side: the outcome of ``call``, in a form that always reaches the parent."""
    try:
        return "done", call()
    except PrefkitError as error:
        return "refused", str(error)
    except Exception:
        return "failed", traceback.format_exc()


def result_of(job: Job[Result], reply: Reply) -> Result:
    """The parent's side: the result, or the worker's error raised again."""
    status, value = reply
    if status == "refused":
        raise PrefkitError(value)
    if status == "failed":
        raise RuntimeError(f"A worker failed on {job.name}:\n{value}")
    return value

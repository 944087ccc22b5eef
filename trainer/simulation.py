"""The trainer's only door to the simulators. Every import of one is inside a function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_cards.errors import PrefkitError
from data_cards.files import write_atomically
from data_cards.manifest import TaskInfo
from data_cards.names import known_tasks
from data_cards.reader import Dataset
from trainer.policies.model import Policy

if TYPE_CHECKING:
    from datagen.evaluation import Trial
    from datagen.executors import Executor
    from datagen.jobs import Job, Pool
    from datagen.metaworld.online import Classroom, Logbook, RecordedEnv

SIMULATORS = ("metaworld", "maniskill")
Starts = Mapping[str, Sequence[int]]
"""The seeds of each task's episodes."""


class Simulator:
    """Worker processes for one simulator. Get one from :func:`open_simulator`."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool

    def successes(self, policy: Policy, starts: Starts, *, quiet: bool = False) -> dict[str, int]:
        """For each task, on how many of its starts the policy's mean action succeeds at any step."""
        from datagen.evaluation import count_successes

        return dict(zip(starts, count_successes(_trials(policy, starts), self._pool, quiet=quiet), strict=True))

    def film(self, policy: Policy, starts: Starts, path: Path) -> None:
        from datagen.evaluation import film

        write_atomically(path, film(_trials(policy, starts), self._pool))

    @contextmanager
    def logbook(self, folder: Path, classroom: "Classroom", command: str) -> Iterator["Logbook"]:
        from datagen.metaworld.online import open_logbook

        with open_logbook(folder, classroom, command, self._pool) as logbook:
            yield logbook


@contextmanager
def open_simulator(name: str) -> Iterator[Simulator]:
    from datagen.evaluation import evaluation_pool

    with evaluation_pool(name) as pool:
        yield Simulator(pool)


class Cluster:
    """Where many datasets are generated and many runs trained: this machine's cores, or a Ray cluster's."""

    def __init__(self, executor: "Executor", address: str | None, workers: int | None) -> None:
        self._where: dict[str, Any] = {"executor": executor, "address": address, "workers": workers}
        self.is_local = self.open_pool().shares_disk

    def open_pool(self, *, one_at_a_time: bool = False) -> "Pool":
        """``one_at_a_time`` holds unless the user has chosen a number of workers."""
        from datagen.executors import choose_pool

        where = dict(self._where)
        if one_at_a_time and where["workers"] is None:
            where["workers"] = 1
        return choose_pool(**where, packages=("numpy", "torch", "transformers", "metaworld", "mujoco"))

    def generate(self, simulator: str, settings: Mapping[str, Any], folder: Path) -> Dataset:
        if simulator == "maniskill":
            from datagen.maniskill.generate import generate_maniskill
            from datagen.maniskill.settings import ManiSkillSettings

            return generate_maniskill(ManiSkillSettings(**settings), folder, **self._where)
        from datagen.metaworld.generate import generate_metaworld
        from datagen.metaworld.settings import MetaWorldSettings

        return generate_metaworld(MetaWorldSettings(**settings), folder, **self._where)


def default_settings(simulator: str) -> dict[str, Any]:
    from datagen.maniskill.settings import ManiSkillSettings
    from datagen.metaworld.settings import MetaWorldSettings

    return (ManiSkillSettings if simulator == "maniskill" else MetaWorldSettings)().model_dump(mode="json")


def job(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], gpus: int) -> "Job[Any]":
    from datagen.jobs import Job

    return Job(name, function, arguments, gpus)


def require(name: str) -> None:
    """Refuse, before any training, a simulator that could not run here."""
    if name in SIMULATORS:
        try:
            with open_simulator(name):
                pass
        except PrefkitError as error:
            raise PrefkitError(f"{error}\nOr train without measuring success: add --eval-episodes 0.") from None


def online_task(names: Sequence[str] | None) -> tuple[str, TaskInfo]:
    """The one Meta-World task that an online run learns."""
    from datagen.metaworld.generate import task_info
    from datagen.metaworld.tasks import INSTRUCTIONS

    if names is None or len(names) != 1:
        raise PrefkitError("Online learning takes one Meta-World task. Name it, as in --tasks drawer-open.")
    (task,) = known_tasks(names, INSTRUCTIONS)
    return task, task_info(task)


def classroom(task: str, teacher: str, segment_length: int, episode_length: int, seed: int) -> "Classroom":
    from datagen.metaworld.online import Classroom

    return Classroom(task, teacher, segment_length, episode_length, seed)


def recorded_env(classroom: "Classroom") -> "RecordedEnv":
    from datagen.metaworld.online import RecordedEnv

    return RecordedEnv(classroom)


def _trials(policy: Policy, starts: Starts) -> list["Trial"]:
    from datagen.evaluation import Trial

    spec = policy.spec
    return [Trial(spec.simulator, task, policy.actors[task], s, spec.simulator_settings) for task, s in starts.items()]

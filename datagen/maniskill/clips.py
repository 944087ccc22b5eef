"""Clips for people, drawn again from stored poses. Importing this module does not load SAPIEN."""

from annotators.frames import Frames
from annotators.segments import Segment
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode
from datagen.execution.jobs import Job
from datagen.execution.workers import WorkerPool
from datagen.maniskill.graphics.vulkan import Driver, find_driver
from datagen.maniskill.requirements import require_maniskill


class ClipWorker:
    """Draws in a process of its own, since lavapipe does not load in one that has used OpenGL."""

    def __init__(self) -> None:
        self._pool = WorkerPool(1)

    def draw(self, view: str, segment: Segment) -> Frames:
        episode = segment.episode
        if episode.sim_states is None:
            raise PrefkitError(f"The episodes of {episode.task} have no simulator states to draw clips from.")
        require_maniskill()
        arguments = (find_driver(), episode, slice(segment.start, segment.stop + 1), view)
        try:
            return self._pool.map([Job(f"a clip of {episode.task}", _clip, arguments)])[0]
        except BaseException:
            self.close()  # It may be dead, or about to answer the next call with this clip.
            raise

    def close(self) -> None:
        self._pool.__exit__()


def _clip(driver: Driver, episode: Episode, steps: slice, view: str) -> Frames:
    driver.activate()
    from datagen.maniskill.graphics.goals import shared_goal_renderer

    return shared_goal_renderer(driver, episode.task).clip(episode, steps, view)

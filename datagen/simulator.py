"""What prefkit asks of a simulator. The defaults need only a Gymnasium environment."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from annotators.segments import Frames, Renderer, Segment
from annotators.teachers.aspects import Aspect
from data_cards import Episode, Facts, PrefkitError, TaskInfo
from data_cards.base import limits
from data_cards.base.errors import unknown_name
from datagen.policies import BehaviorPolicy, Controller, Env
from datagen.rollout import FrameSource, Recorder


class Outcome(NamedTuple):
    """How an episode went. Either is ``None`` where the simulator does not say."""

    success: bool | None
    episode_return: float | None = None


class Simulator(ABC):
    """A family of tasks. Give it ``tasks`` and ``make_env``, and name it as ``module:Class``."""

    horizon: int = 1000
    """The most steps that a learned policy is given, unless the environment ends its episode sooner."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Installed packages whose versions decide the episodes. A dataset records them."""
    shares_process: ClassVar[bool] = True
    """Whether it may run in a worker that also trains."""
    views: Sequence[str] = ("main",)
    """The cameras that it can draw a segment from. ``draw`` uses the first. With more, give it a ``frame``."""
    clip_size: ClassVar[int] = limits.IMAGE_SIZE
    """The longest side of a clip's frames."""

    @abstractmethod
    def tasks(self) -> Mapping[str, str | TaskInfo]:
        """Each task's instruction, or a ``TaskInfo`` that also names its columns."""

    @abstractmethod
    def make_env(self, task: str) -> Env:
        """An environment of flat ``Box`` spaces, whose episode follows from ``reset(seed=...)`` and its actions.

        Each step's ``info`` holds ``success``. For clips and films, ``render`` gives an RGB frame.
        """

    def facts(self) -> Facts:
        """What its datasets say about themselves, such as licences."""
        return Facts()

    def require(self) -> None:  # noqa: B027
        """Raise :class:`PrefkitError`, with the fix, unless it can run on this machine."""

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        """Whether ``act`` succeeds at any step, from the start of each seed."""
        return [self._play(task, act, seed, {}).succeeded() for seed in seeds]

    def outcomes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[Outcome]:
        """What a learned policy is measured by. Give it returns where success is not the whole story."""
        return [Outcome(success) for success in self.successes(task, act, seeds)]

    def expert(self, task: str) -> Controller:
        """The best action for an observation, as the environment receives it. The ``advantage`` teacher needs it."""
        raise PrefkitError(
            f"{type(self).__name__} has no expert for the advantage teacher to read. Use --teacher oracle."
        )

    def values(self, episode: Episode, steps: Sequence[int]) -> Mapping[int, float]:
        """The expert's discounted return from each of ``steps`` of a stored episode, for the regret teachers."""
        raise NotImplementedError

    def aspects(self) -> Sequence[Aspect]:
        """What the ``aspects`` teacher can measure of its episodes, beside what it measures of any."""
        return ()

    def film(self, task: str, act: Controller, seed: int) -> tuple[Frames, bool | None]:
        """The episode that ``successes`` judges, and its outcome."""
        recorder = self._play(task, act, seed, {"film": self.camera(task, self.views[0], self.clip_size)})
        return np.stack(recorder.frames["film"]), recorder.success

    def frame(self, task: str, view: str) -> NDArray[np.uint8]:
        """(H, W, 3) what one of ``views`` sees of ``env(task)`` as it stands. By default, its ``render``."""
        if view != self.views[0] or task not in self._envs:  # The second: its ``successes`` plays in another.
            raise PrefkitError(f"{type(self).__name__} cannot draw the view {view}. Give it a frame method that does.")
        return self.env(task).render()  # type: ignore[return-value]

    def camera(self, task: str, view: str, size: int) -> FrameSource:
        """Draws the episode that is being played, as a dataset whose frames' longest side is ``size`` shows it.

        Ask for it before the episode begins.
        """
        if view not in self.views:
            raise unknown_name("camera", view, self.views)

        def checked() -> NDArray[np.uint8]:
            from data_cards.store.video import scaled  # A simulator of states needs no PyAV.

            frame = np.array(self.frame(task, view))
            if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
                raise PrefkitError(f"The render or frame method of {task} should give a uint8 frame (H, W, 3).")
            return scaled(frame, size)

        return checked

    def draw(self, segment: Segment) -> Frames:
        """A stored segment's ``length + 1`` observations. By default its episode is played again."""
        return self._replay(self.views[0], segment)

    def view(self, name: str) -> Renderer:
        """What draws one of ``views``. It is called from the same thread as ``draw``, and freed by ``close``."""
        if name not in self.views:
            raise unknown_name("view", name, self.views)
        return self.draw if name == self.views[0] else functools.partial(self._replay, name)

    def improves_on_videos(self) -> bool:
        """Whether ``draw`` shows a person more than its stored videos do. If so, it raises where it cannot draw."""
        return False

    def __call__(self, segment: Segment) -> Frames:
        """So that it can be the ``render`` of a labelling page."""
        return self.draw(segment)

    def close(self) -> None:
        """Free what was made, from the thread that drew."""
        while self._envs:
            self._envs.popitem()[1].close()

    def env(self, task: str) -> Env:
        """This object's one environment for ``task``."""
        if task not in self._envs:
            self._envs[task] = self.make_env(task)
        return self._envs[task]

    def recorder(self, task: str, seed: int) -> Recorder:
        """An episode at its start. A built-in simulator's recorder adds columns of its own."""
        return Recorder(self.env(task), task, seed)

    def record(self, task: str, policy: BehaviorPolicy, seed: int, steps: int | None = None) -> Episode:
        """An episode of ``policy`` as a dataset stores it, of up to ``steps`` steps or else of ``horizon``."""
        return self.recorder(task, seed).record(policy, steps or self.horizon)

    @functools.cached_property
    def _envs(self) -> dict[str, Env]:
        return {}

    def _play(self, task: str, act: Controller, seed: int, cameras: Mapping[str, FrameSource]) -> Recorder:
        return Recorder(self.env(task), task, seed).watched_by(cameras).play(act, self.horizon, until_success=True)

    def _replay(self, view: str, segment: Segment) -> Frames:
        camera = self.camera(segment.task, view, self.clip_size)
        episode, env, frames = segment.episode, self.env(segment.task), []
        observation, _ = env.reset(seed=episode.seed)
        for step in range(segment.stop + 1):
            if not np.allclose(observation, episode.observations[step], rtol=1e-3, atol=1e-4):
                raise PrefkitError(
                    f"{type(self).__name__} does not repeat step {step} of a stored episode of {segment.task}, so its "
                    "clip would mislead. Use the code that made the dataset, or give the class a draw of its own."
                )
            if step >= segment.start:
                frames.append(camera())
            if step < segment.stop:
                observation = env.step(episode.actions[step].copy())[0]
        return np.stack(frames)

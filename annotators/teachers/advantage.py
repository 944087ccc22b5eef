"""The score of a teacher that reads the expert's actions. No real judge could, so it is only a reference."""

from collections.abc import Callable

import numpy as np

from annotators.segments import Segment
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats

Experts = Callable[[str], Callable[[Floats], Floats]]
"""From a task's name, the function that gives its expert's action for an observation."""


class NearnessToExpert:
    """−Σ |a − expert(s)|² over a segment. The expert is asked once about each step of an episode."""

    def __init__(self, act: Callable[[Floats], Floats]) -> None:
        self._act = act
        self._errors: dict[str, Floats] = {}

    def __call__(self, segment: Segment) -> float:
        episode = segment.episode
        if episode.episode_id not in self._errors:
            self._errors[episode.episode_id] = self._squared_errors(episode)
        return -float(self._errors[episode.episode_id][segment.start : segment.stop].sum())

    def _squared_errors(self, episode: Episode) -> Floats:
        wanted = np.array([self._act(each) for each in episode.observations[: len(episode)].astype(np.float64)], float)
        if wanted.shape != episode.actions.shape or not np.isfinite(wanted).all():
            raise PrefkitError(
                f"The expert of {episode.task} should give {episode.actions.shape[1]} finite numbers for each "
                f"observation, and does not in episode {episode.episode_id}."
            )
        return np.square(episode.actions - wanted).sum(-1)

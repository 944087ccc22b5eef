"""What prefkit asks of someone's recordings: episodes and their frames, one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from data_cards.format.facts import Facts
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair


@dataclass(frozen=True)
class Recording:
    episode: Episode
    split: str = "train"
    videos: Mapping[str, bytes] = field(default_factory=dict)
    """An MP4 for each of the source's cameras, whose frame t is observation t."""


class EpisodeSource(ABC):
    """Recordings in some outside format. Give it ``tasks`` and ``recordings``, and pass it to ``import_episodes``."""

    @abstractmethod
    def tasks(self) -> Mapping[str, str | TaskInfo]:
        """Each task's instruction, or a ``TaskInfo`` that also names its columns."""

    @abstractmethod
    def recordings(self) -> Iterable[Recording]:
        """Each episode once, in any order. A generator keeps them out of memory."""

    def pairs(self) -> Iterable[Pair]:
        """The labels that came with the recordings. It is called after they have all been read."""
        return ()

    def facts(self) -> Facts:
        """What the rows do not say, such as the cameras, the frame rate and the licence."""
        return Facts()

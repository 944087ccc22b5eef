"""The registry of simulators, and what a dataset's simulator can do for it. Importing it loads none of them."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from annotators.segments import Frames, Renderer, Segment
from annotators.teachers.aspects import MoreAspects
from annotators.teachers.simulated import Experts
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.plugins import construct, load_callable
from data_cards.format.facts import SimulatorInfo
from data_cards.store.reader import Dataset
from datagen.policies import Controller
from datagen.simulator import Simulator

BUILT_IN = {
    "metaworld": "datagen.metaworld.simulator:MetaWorld",
    "maniskill": "datagen.maniskill.simulator:ManiSkill",
    "gym": "datagen.gym.simulator:Gym",
}


def is_simulator(name: str) -> bool:
    return name in BUILT_IN or ":" in name


def load_simulator(name: str, arguments: Mapping[str, Any] | None = None) -> Simulator:
    """A built-in simulator, or a user's own. A dataset may name anything, so nothing else is ever called."""
    if not is_simulator(name):
        raise PrefkitError(f"{unknown_name('simulator', name, BUILT_IN)} Name your own as module:Class.")
    kind = pkgutil.resolve_name(BUILT_IN[name]) if name in BUILT_IN else load_callable(name)
    if not (isinstance(kind, type) and issubclass(kind, Simulator)):
        raise PrefkitError(f"{name} is not a subclass of datagen.Simulator. Make it one.")
    simulator: Simulator = construct(kind, f"simulator {name}", arguments)
    return simulator


class Redrawing:
    """Draws a dataset's segments with its simulator, which is loaded only if one is asked for."""

    def __init__(self, info: SimulatorInfo) -> None:
        self._info = info

    @functools.cached_property
    def simulator(self) -> Simulator:
        return load_simulator(self._info.name, self._info.arguments)

    def __call__(self, segment: Segment) -> Frames:
        return self.simulator.draw(segment)

    @property
    def views(self) -> Sequence[str]:
        """Calling it draws the first."""
        return self.simulator.views

    def view(self, name: str) -> Renderer:
        return self.simulator.view(name)

    def close(self) -> None:
        if "simulator" in vars(self):
            self.simulator.close()


def redrawing(dataset: Dataset) -> Redrawing | None:
    """``None`` where the dataset has videos of its own, or no simulator."""
    simulator = None if dataset.manifest.shards("videos") else dataset.manifest.facts.simulator
    return Redrawing(simulator) if simulator else None


def redrawing_for_people(dataset: Dataset) -> Redrawing | None:
    """As :func:`redrawing`, and also where a built-in simulator shows more than the dataset's videos, and runs here."""
    simulator = dataset.manifest.facts.simulator
    if not (dataset.manifest.shards("videos") and simulator and simulator.name in BUILT_IN):
        return redrawing(dataset)
    render = Redrawing(simulator)
    try:
        return render if render.simulator.improves_on_videos() else None
    except PrefkitError as error:
        notice(f"warning: clips are cut from the stored videos, which show less than {simulator.title} can. {error}")
        return None


def experts_of(dataset: Dataset) -> Experts:
    """The experts of the dataset's simulator, which is loaded only if one is asked for."""

    def expert(task: str) -> Controller:
        if (simulator := dataset.manifest.facts.simulator) is None:
            raise PrefkitError(
                f"{dataset.root} names no simulator, so there is no expert for the advantage teacher to read. "
                "Choose another --teacher."
            )
        return load_simulator(simulator.name, simulator.arguments).expert(task)

    return expert


def aspects_of(dataset: Dataset) -> MoreAspects:
    """The aspects of the dataset's simulator, which is loaded only if they are asked for."""
    simulator = dataset.manifest.facts.simulator
    return lambda: load_simulator(simulator.name, simulator.arguments).aspects() if simulator else ()

"""What is known about format-1 datasets from the generator that made them."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from data_cards.hub.ids import cached_hub_id
from data_cards.reader import Dataset

RESET_VERSION = "metaworld_reset"
"""The entry of a manifest's ``versions`` that says that its episodes of ``STALE_RESET_TASKS`` start rightly."""
STALE_RESET_TASKS = ("dial-turn", "drawer-open", "faucet-open", "lever-pull", "window-close", "window-open")
"""Meta-World's reset of these reads the object's position before it has worked out where the object was moved to."""
_STALE_REWARD_TASKS = ("dial-turn", "window-close", "window-open")
_OBJECT = slice(4, 7)
_LEAST_JUMP = 0.001


def stale_tasks(tasks: Iterable[str], versions: Mapping[str, str]) -> list[str]:
    """Those of ``tasks`` whose episodes start wrongly in a Meta-World dataset made with ``versions``."""
    return [] if RESET_VERSION in versions else [task for task in tasks if task in STALE_RESET_TASKS]


def first_observation_problems(dataset: Dataset) -> Iterator[str]:
    """One problem for all the tasks whose first observations have the object in the wrong place."""
    manifest = dataset.manifest
    suspects = stale_tasks(manifest.tasks, manifest.versions) if manifest.generator.name == "metaworld" else []
    jumps = {task: jump for task in suspects if (jump := _largest_jump(dataset, task)) > _LEAST_JUMP}
    if not jumps:
        return
    found = ", ".join(f"{task} (by up to {100 * jump:.1f} cm)" for task, jump in jumps.items())
    problem = f"The first observations have the object in the wrong place in {found}."
    if rewarded := [task for task in jumps if task in _STALE_REWARD_TASKS]:
        problem += f" The rewards of {', '.join(rewarded)} are measured from that place, and teachers' labels use them."
    yield (
        f"{problem} An earlier prefkit did this. Clips show the true scene, so labels from people hold for these "
        f"episodes: keep this folder for them. {_remedy(dataset)}"
    )


def _largest_jump(dataset: Dataset, task: str) -> float:
    """How far, in metres, the object moves in an episode's first step."""
    episodes = (e for s in dataset.splits for e in dataset.iter_episodes(s, tasks=[task], arrays=["observations"]))
    return max((float(np.linalg.norm(np.diff(e.observations[:2, _OBJECT], axis=0))) for e in episodes), default=0.0)


def _remedy(dataset: Dataset) -> str:
    generator = dataset.manifest.generator
    if generator.command is None:
        return "Generate the dataset again in another folder."
    if generator.settings.get("online"):
        return f"Train again, in a new run: {generator.command}"
    root = Path("data", generator.name) if cached_hub_id(dataset.root) else dataset.root.resolve()
    out = next(path for n in itertools.count(2) if not (path := root.with_name(f"{root.name}-{n}")).exists())
    return f"Make sound data in a new one: {generator.command} --out {shlex.quote(str(out))}"

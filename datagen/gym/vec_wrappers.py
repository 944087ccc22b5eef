"""What Stable-Baselines3's wrappers made of an observation in an agent's training, found from the agent's space."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.format.spaces import leaves
from datagen.gym.images import channel_axis, is_image

Change = Callable[[Any], Any]


def vec_wrappers(own: Any, theirs: Any, normaliser: Any) -> list[Change] | None:
    """The changes that take each observation of one episode from the space ``own`` to ``theirs``, if any do.

    They are those of ``VecFrameStack``, where there are images, ``VecTransposeImage`` and ``VecNormalize``.
    """
    count = spaces.flatdim(theirs) // spaces.flatdim(own)
    images = [leaf.shape or () for _, leaf in leaves(own) if is_image(leaf)]
    if count > 1 and (not images or (count % 3 == 0 and all(len(shape) == 3 and 1 in shape for shape in images))):
        return None  # The second may as well have seen colour.
    for order in (None, "first"):
        space, changes, pending = own, list[Change](), normaliser
        for wrap in (_joined, lambda space, order=order: _stacked(space, count, order), _transposed, None):
            if pending and _shapes(pending.observation_space) == _shapes(space):
                if not same_space(space, pending.observation_space) and not images:
                    return None
                space, changes, pending = pending.observation_space, [*changes, pending.normalize_obs], None
            if same_space(space, theirs) and not pending:
                return changes
            if wrap:
                space, change = wrap(space)
                changes.append(change)
    return None


def _joined(space: Any) -> tuple[Any, Change]:
    """Gymnasium stacks frames on an axis of their own, and ``VecFrameStack`` on the channels."""
    return _for_boxes(
        space, lambda box: len(box.shape) == 4, lambda array: np.concatenate(array, channel_axis(np.shape(array)))
    )


def _transposed(space: Any) -> tuple[Any, Change]:
    from stable_baselines3.common.preprocessing import is_image_space

    return _for_boxes(
        space, lambda box: is_image_space(box) and channel_axis(box.shape) == -1, lambda array: array.transpose(2, 0, 1)
    )


def _stacked(space: Any, count: int, order: str | None) -> tuple[Any, Change]:
    from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

    if count < 2 or isinstance(space, spaces.Tuple) or not all(isinstance(b, spaces.Box) for _, b in leaves(space)):
        return space, lambda observation: observation
    stack: Any = StackedObservations(1, count, space, order)  # It begins as zeros.

    def change(observation: Any) -> Any:
        stacked, _ = stack.update(_each(observation, lambda part: np.asarray(part)[None]), np.zeros(1, bool), [{}])
        return _each(stacked, lambda part: part[0])

    return stack.stacked_observation_space, change


def _for_boxes(space: Any, chosen: Callable[[spaces.Box], bool], change: Change) -> tuple[Any, Change]:
    """The space and the change of a whole observation, where ``change`` is made to each chosen part."""
    if isinstance(space, spaces.Dict):
        parts = {key: _for_boxes(part, chosen, change) for key, part in space.items()}
        whole = spaces.Dict({key: part for key, (part, _) in parts.items()})
        return whole, lambda observation: {key: own(observation[key]) for key, (_, own) in parts.items()}
    if isinstance(space, spaces.Box) and chosen(space):
        return spaces.Box(change(space.low), change(space.high), dtype=space.low.dtype.type), change
    return space, lambda observation: observation


def _each(observation: Any, change: Change) -> Any:
    if isinstance(observation, dict):
        return {key: change(part) for key, part in observation.items()}
    return change(observation)


def _shapes(space: Any) -> dict[str, Any]:
    return {name: leaf.shape for name, leaf in leaves(space)}


def same_space(one: Any, other: Any) -> bool:
    """For no bound, old environments give the largest float32, and new ones infinity."""
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return one.keys() == other.keys() and all(same_space(one[key], other[key]) for key in one)
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        bounds = [np.array([box.low, box.high], np.float64).clip(-1e38, 1e38) for box in (one, other)]
        return (one.shape, one.dtype) == (other.shape, other.dtype) and np.allclose(bounds[0], bounds[1])
    return bool(one == other)

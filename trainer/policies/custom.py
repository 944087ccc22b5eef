"""A user's own policy score."""

from collections.abc import Callable

from torch import Tensor

from trainer.core.plugins import example, tried


def load_score(reference: str) -> Callable[..., Tensor]:
    rule = "A policy score takes log_policy and log_behavior, and returns a tensor of their shape"
    return tried(reference, (-example(4, 2, 64), -example(4, 2, 64).detach()), (4, 2, 64), rule)

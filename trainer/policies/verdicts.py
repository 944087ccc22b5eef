"""Saying when a policy's training went wrong."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer.policies.diagnostics import LEAST_RELEVANCE, Diagnostics

_FORMS = {"success": "{:.0%} against {:.0%}", "return": "a return of {:.4g} against {:.4g}"}
_CLONE = "The clone is kept too: trainer.load_policy(run, clone=True), or pref-train eval with --clone."


def policy_warnings(task: str, found: Diagnostics, metrics: Mapping[str, Any], *, fell_back: bool) -> Iterator[str]:
    """What ``metrics`` has measured of both the policy and its clone overrules the size of the move."""
    if found.relevance is not None and found.relevance < LEAST_RELEVANCE:
        yield (
            f"The centred objective gave the steps of {task} a mean weight of {found.relevance:.1%}, so it learned "
            "little beyond a clone weighted by wins: the actions have too little noise for how far they lie from "
            "that clone's. Try --objective published."
        )
    if found.at_chance:
        yield (
            f"The labels of {task} are no better than chance on its {found.validation_pairs} validation pairs: the "
            f"policy agrees with {found.validation_accuracy:.0%}, and a linear model with {found.probe_accuracy:.0%}."
        )
    if fell_back:
        yield f"The run holds the plain clone as the policy of {task}. --no-fall-back would keep what it learned."
    elif name := next((name for name in _FORMS if task in metrics.get(f"cloning_{name}", ())), None):
        if (own := metrics[name][task]) < (cloning := metrics[f"cloning_{name}"][task]):
            yield (
                f"The policy of {task} ended below its clone: {_FORMS[name].format(own, cloning)} on the same "
                f"{metrics['episodes']} starts. {_CLONE}"
            )
    elif found.has_drifted:
        yield (
            f"The policy of {task} has left its data, and may be worse than its clone: it moved {found.move:.1f} "
            f"times as far as the stored actions lie from the clone's. {_CLONE}"
        )

"""``--dry-run``: what a run would send."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from annotators.questions import Question
from annotators.settings import AnnotateSettings
from annotators.teachers.saved import Run, answers_so_far, call_key
from annotators.teachers.vlm.asking import Setup
from annotators.teachers.vlm.endpoint import Endpoint


@dataclass(frozen=True)
class CallCount:
    pairs: int
    calls: int
    """Those still to be made."""
    images: int
    """In those calls."""
    saved_calls: int
    """Those that an unfinished run has made already."""


def count(
    root: Path, name: str, settings: AnnotateSettings, questions: Sequence[Question], *, overwrite: bool
) -> CallCount:
    setup = Setup.of(settings)
    if settings.endpoint is not None:
        Endpoint(settings.endpoint)  # Refused here as it would be in the run.
    saved = answers_so_far(root, name, Run(teacher="vlm", overwrite=overwrite, setup=setup.record))
    calls = [(q.pair, call_key(q.pair.pair_id, asked)) for q in questions for asked in setup.calls(q.pair)]
    todo = [pair for pair, key in calls if key not in saved]
    images = sum(2 * setup.pictures.count(max(pair.lengths)) for pair in todo)
    return CallCount(len(questions), len(todo), images, len(calls) - len(todo))

"""``pref-train curate``: which of a source's episodes to train a policy on, and how much each frame should count."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from annotators.grades import as_graded, ranks
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, json_bytes
from data_cards.exchange import curated
from data_cards.exchange.formats.archive import Archive, reading
from data_cards.exchange.formats.hdf5 import Robomimic
from data_cards.exchange.formats.lerobot import LeRobot
from data_cards.exchange.imports import locate_source, open_archive
from data_cards.exchange.settings import ImportSettings
from data_cards.format.records import Floats
from data_cards.store.catalog import catalog, imported_sources
from data_cards.store.reader import Dataset
from trainer.rewards.scores import learned_grades, open_models, task_scores
from trainer.runs.folder import open_run
from trainer.runs.sources import free_name
from trainer.runs.verdict import BETTER, NOT_SHOWN, beats_chance, verdict_sentence

_FAIR_GRADE = 3
_APART, _APART_IF_FEW = 4, 30
"""Two groups of N scores in all are apart if their means differ by 4 + 30/N standard deviations within a group.

Cutting one normal or uniform spread in two gives under 3.5, and chance adds more where scores are few.
"""
_FEWEST_SCORES, _LARGEST_DROP = 5, 0.8
_NORMAL_MAD = 0.6744897501960817
"""The median absolute deviation of a standard normal."""
_STAGES = 20
"""An episode is cut into this many equal parts, and each is compared with the same part of the others."""


@dataclass(frozen=True)
class Curation:
    """What :func:`curate` wrote. Episodes go by their numbers in the source."""

    path: Path
    keep_episodes: list[int]
    exclude_episodes: list[int]
    verdict: str
    convert_command: str | None = None
    """For LeRobot v2.1: the shell line that makes ``path`` a v3.0 dataset, which is what LeRobot trains on."""
    train_flags: Sequence[str] = ()
    """For ``lerobot-train``, with any policy."""
    weight_flags: Sequence[str] = ()
    """Optional flags that weight frames, for SmolVLA, pi0 and pi0.5. Dropping episodes alone did better in tests."""
    masks: Sequence[str] = ()
    """For robomimic: the filter keys in the copy of its file."""


def curate(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    keep: float | None = None,
    drop: str | Collection[int | str] | None = None,
    data: Dataset | str | os.PathLike[str] | None = None,
    repo_id: str = "local/curated",
    anyway: bool = False,
) -> Curation:
    """Drop the episodes that are clearly poor, or all but each task's best share ``keep``, or those in ``drop``.

    ``source`` is what the run's dataset, or ``data``, was imported from. ``out``, a new folder, gets the list in
    ``prefkit.json``, and a copy of a LeRobot dataset with a score file, or of a robomimic file with a mask.
    Grades overrule the model. A model that is not shown to beat chance needs ``anyway``. ``drop`` takes numbers or ids.
    """
    if keep is not None and drop is not None:
        raise PrefkitError("--keep lets the model choose the episodes, and --drop names them. Leave out one of them.")
    if keep is not None and not 0 < keep <= 1:
        raise PrefkitError(f"--keep is a share of the episodes, above 0 and up to 1, not {keep:g}. Try --keep 0.7.")
    if not (beats_chance(metrics := open_run(run, "reward").metrics) or anyway):
        raise PrefkitError(f"{verdict_sentence(metrics)} To curate with this model anyway, add --anyway.")
    taken = [path.name.removesuffix("_old") for path in Path().glob("curated*")]
    curated.check_unused(out := Path(out or free_name("curated", taken)).expanduser())
    (finished,), models, dataset, tasks = open_models(run, data, None)
    means = learned_grades(finished, dataset)
    if not source and len(sources := imported_sources(dataset)) > 1:
        known = " or ".join(f"--source {shlex.quote(each)}" for each in sources)
        raise PrefkitError(f"{dataset.root} was imported from several sources. Curate one at a time, with {known}")
    source = source or next(iter(sources), None)
    with closing(_open_source(source, out)) if source else nullcontext() as archive:
        ids = _stored_numbers(dataset) if archive is None else curated.match_episodes(archive, dataset, str(source))
        dropped = None if drop is None else _named(drop, ids, dataset)
        lerobot = archive if isinstance(archive, LeRobot) and curated.is_trainable(archive, out) else None
        check_writable(out)
        excluded, signals = set(dropped or ()), dict[int, Floats]()
        grades = {number: means[name] for number, name in ids.items() if name in means}
        # Where only some tasks beat chance, the overall verdict may rest on them and say nothing of the others.
        shown = [task for task, verdict in metrics.get("task_verdicts", {}).items() if verdict == BETTER]
        for task in tasks:
            if not (anyway or task in (shown or finished.config["settings"]["tasks"])):
                notice(f"warning: on {task} the model is {NOT_SHOWN}. To score that task too, add --anyway.")
                continue
            rewards, (totals,) = task_scores(models, dataset, task, dataset.splits)
            scores = dict(zip(rewards, totals, strict=True))
            if own := {number: name for number, name in ids.items() if name in rewards}:
                if dropped is None:
                    excluded |= worst({number: scores[name] for number, name in own.items()}, grades, keep)
                signals |= progress_signals({number: rewards[name] for number, name in own.items()}, excluded)
        if len(signals) < len(ids):
            notice(f"{len(ids) - len(signals)} episodes have no score, so the model drops none of them.")
        kept, verdict = sorted(ids.keys() - excluded), metrics.get("verdict", NOT_SHOWN)
        listed = {"keep_episodes": kept, "exclude_episodes": sorted(excluded), "verdict": verdict}
        with curated.whole_folder(out) as folder:
            masks = curated.write_robomimic(archive.path, folder, kept) if isinstance(archive, Robomimic) else []
            if lerobot:
                curated.write_lerobot(lerobot, folder, repo_id, signals)
            (folder / curated.LIST).write_bytes(json_bytes(listed))
    commands = curated.lerobot_commands(lerobot, out, repo_id, sorted(excluded)) if lerobot else {}
    return Curation(out, **listed, **commands, masks=masks)


def _stored_numbers(dataset: Dataset) -> dict[int, str]:
    """The ids by ``source_index``, for recordings that came in by the user's own code."""
    entries = catalog(dataset)
    if len(ids := {each.number: name for name, each in entries.items() if each.number is not None}) < len(entries):
        raise PrefkitError(
            f"The episodes of {dataset.root} do not each have a number of their own. Name what was imported, with "
            "--source. For other episodes, pref-train score lists the ids from best to worst."
        )
    notice("Only the list is written, by source_index. For a LeRobot dataset or robomimic file, add --source.")
    return ids


def _open_source(source: str | os.PathLike[str], out: Path) -> Archive:
    path, _ = locate_source(source, ImportSettings(), out)
    with reading(str(path)):
        archive = open_archive(path, np.inf)
    if archive is None:
        state = "holds no recordings" if path.exists() else "does not exist"
        raise PrefkitError(f"{path} {state}. Name the folder or file that was imported, with --source.")
    return archive


def _named(drop: str | Collection[int | str], ids: Mapping[int, str], dataset: Dataset) -> set[int]:
    """The numbers of the episodes in ``drop``. An id may be of another source of the dataset, and then has none."""
    names = set(re.findall(r"[^\s,;\[\]]+", drop) if isinstance(drop, str) else map(str, drop))
    if unknown := sorted(names - catalog(dataset).keys() - set(map(str, ids))):
        raise PrefkitError(f"--drop names {unknown[0]!r}, and the source has episodes {min(ids)} to {max(ids)}.")
    if len(found := {number for number, name in ids.items() if {str(number), name} & names}) == len(ids):
        raise PrefkitError("--drop names every episode, which leaves none to train on. Name fewer.")
    return found


def worst(scores: Mapping[int, float], grades: Mapping[int, float], keep: float | None) -> set[int]:
    """The episodes of one task to drop: all but the best share ``keep``, which is at least one and splits no tie.

    With no share, episodes graded below 3 are dropped, except those with the task's highest grade. An ungraded episode
    is dropped if it scores below most of those, or is in a low group, but never if it outscores one kept for its grade.
    """
    if keep is not None:
        places = ranks(np.array([*as_graded(scores, grades).values()]))
        count = max(int(keep * len(scores) + 0.5 + 1e-9), 1)
        return {number for number, rank in zip(scores, places, strict=True) if rank > count}
    graded = {number: grades[number] for number in scores if number in grades}
    fair = min(_FAIR_GRADE, max(graded.values(), default=0))
    poor = {number for number, grade in graded.items() if grade < fair}
    # The model has fitted the graded episodes, so their scores are more extreme than those of equal ungraded ones.
    ungraded = {number: score for number, score in scores.items() if number not in graded}
    line = _above_low_groups(np.sort([*ungraded.values()]))
    if poor:
        line = max(line, float(np.median([scores[number] for number in poor])))
    line = min([line, *(scores[number] for number in graded.keys() - poor)])
    return poor | {number for number, score in ungraded.items() if score < line}


def _above_low_groups(scores: Floats) -> float:
    """The lowest of the sorted ``scores`` above every group that stands apart, or else -inf.

    Among three groups, two would pass for one wide group. So the lower scores are also tried, if there are enough.
    """
    for lower in (scores, scores[: 2 * len(scores) // 3]):
        if (lower is scores or len(lower) >= 3 * _FEWEST_SCORES) and (size := _low_group(lower)):
            return max(scores[size], _above_low_groups(scores[size:]))
    return -np.inf


def _low_group(scores: Floats) -> int:
    """How many of the sorted ``scores`` are below Otsu's threshold, if they stand apart from the rest. Otherwise 0."""
    if (count := len(scores)) < _FEWEST_SCORES or not np.ptp(scores):
        return 0
    sizes = np.arange(1, int(_LARGEST_DROP * count) + 1)
    between = (scores - scores.mean()).cumsum()[sizes - 1] ** 2 / (sizes * (count - sizes))
    low, high = np.split(scores, [sizes[between.argmax()]])
    within = np.append(low - low.mean(), high - high.mean()).std()
    return len(low) if high.mean() - low.mean() > (_APART + _APART_IF_FEW / count) * within else 0


def progress_signals(rewards: Mapping[int, Floats], excluded: Collection[int]) -> dict[int, Floats]:
    """For each episode of one task, a signal (T,) that rises through usual steps and falls through poor ones.

    LeRobot weights frame t by s[t + chunk] − s[t], so s[t] sums the advantages of the steps before t. A reward often
    grows as a task goes on, which says nothing against its start. So a step is compared with what the better of the
    kept episodes earn at the same stage, and counts as poor when it is a robust standard deviation below the usual.
    """
    edges, usual = np.linspace(0, 1, _STAGES + 1), []
    for steps in [steps for number, steps in rewards.items() if number not in excluded] or rewards.values():
        sums = np.interp(edges * len(steps), np.arange(len(steps) + 1), np.append(0, steps.cumsum(dtype=float)))
        usual.append(np.diff(sums) * _STAGES / len(steps))
    gaps = usual - (baseline := np.quantile(usual, 0.75, axis=0))
    poor, unit = np.median(gaps) - np.median(np.abs(gaps - np.median(gaps))) / _NORMAL_MAD, gaps.std() or 1
    signals = {}
    for number, steps in rewards.items():
        expected = np.interp((np.arange(len(steps)) + 0.5) / len(steps), (edges[1:] + edges[:-1]) / 2, baseline)
        # Two kappas are added, so that a step on the line, as in a task's only episode, has its full weight.
        advantages = (steps - expected - poor) / unit + 2 * curated.KAPPA
        signals[number] = np.append(0, advantages[:-1].cumsum())
    return signals

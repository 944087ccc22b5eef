"""Adding a label set to a finished dataset, without touching anyone else's, and merging several into one."""

import itertools
import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from annotators.grades import by_grades, graded_pairs, is_whole, mean_grades
from annotators.questions import Question, by_split, mean_label, merged, stored_pairs, stored_places
from data_cards import Dataset, Grade, PrefkitError, open_dataset
from data_cards.base.console import notice
from data_cards.base.files import STATE_FOLDER, BusyError, check_writable, locked, write_atomically, write_json
from data_cards.card.dataset import CARDS, edit_dataset
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, check_label_name, label_config
from data_cards.format.manifest import LabelSetInfo, read_manifest
from data_cards.format.records import choice_of
from data_cards.store.catalog import catalog
from data_cards.store.writer import (
    GROWING,
    JOURNALS,
    Draft,
    check_editable,
    finish_interrupted,
    interrupted,
    journal_path,
    read_record,
    sheets_may_be_out,
)

Source = Dataset | str | os.PathLike[str]
"""A dataset, or its folder."""


def open_folder(source: Source) -> Dataset:
    """The dataset as it now stands on disk. It must be a folder of the user's, not a cached download."""
    root = source.root if isinstance(source, Dataset) else Path(source).expanduser()
    if not root.exists():
        raise PrefkitError(f"There is no dataset at {root}: it does not exist. Labels are added to a local folder.")
    check_editable(root)
    if interrupted(root):  # Here, since a command that was killed after its commit is refused when run again.
        with suppress(BusyError), locked(root):
            finish_interrupted(open_dataset(root), CARDS)
    return open_dataset(root)


def teacher_journal_path(root: Path, name: str) -> Path:
    """Where a teacher's answers are until its label set is written. No name has a dot, so this is no person's."""
    return journal_path(root, f"{name}.teacher")


def unused_path(root: Path, stem: str) -> Path:
    """The first of ``STEM-1.jsonl``, ``STEM-2.jsonl`` and so on that is not among the journals."""
    return next(path for n in itertools.count(1) if not (path := journal_path(root, f"{stem}-{n}")).exists())


def check_new_name(dataset: Dataset, name: str, *, overwrite: bool | None = None, resume: bool = False) -> None:
    """Refuse a name that is not plain, or that a label set or a journal already has.

    With ``overwrite``, it may be that of a teacher's set, other than the default one. With that or
    ``resume``, it may be that of a teacher's unfinished run. ``overwrite`` is ``None`` where there is no such flag.
    """
    check_label_name(name)
    if name == QUERIES and dataset.means_queries(name):
        raise PrefkitError(f"--labels {QUERIES} means the queries of {dataset.root}. Choose another --name.")
    if info := dataset.manifest.label_sets.get(name):
        protected = name == DEFAULT_LABELS and not (dataset.root / GROWING).exists()
        replaceable = (info.origin == "teacher" or info.asked_model) and not protected
        if not (replaceable and overwrite):
            hint = ", or add --overwrite to replace it" if replaceable and overwrite is not None else ""
            raise PrefkitError(f"{dataset.root} already has a label set {name!r}. Choose another --name{hint}.")
        if sheets_may_be_out(dataset.root, dataset.manifest) and _has_pairs_of_its_own(dataset, name):
            raise PrefkitError(f"Sheets may be out with pairs that only {name!r} holds. Choose another --name.")
    if journal_path(dataset.root, name).exists():
        raise PrefkitError(f"Someone has begun labelling {dataset.root} as {name!r}. Choose another --name.")
    if not (overwrite or resume) and teacher_journal_path(dataset.root, name).exists():
        raise PrefkitError(f"A teacher has begun labelling {dataset.root} as {name!r}. Choose another --name.")


def _has_pairs_of_its_own(dataset: Dataset, name: str) -> bool:
    others = [other for other in dataset.label_sets if other != name]
    if dataset.manifest.shards(QUERIES):
        others.append(QUERIES)
    return bool(set(stored_places(dataset, name)).difference(*(stored_places(dataset, other) for other in others)))


@contextmanager
def only_once(dataset: Dataset, config: str, request: dict[str, Any]) -> Iterator[bool]:
    """For a command that would add more each time it runs: whether it was killed after its commit, and is done.

    A note holds the ``request`` and what the folder ``config`` held before it, until the block has ended.
    """

    def held() -> list[str]:
        manifest = read_manifest(dataset.root)
        return [manifest.files[path].sha256 for path in manifest.shards(config)]

    path, before, done = dataset.root / STATE_FOLDER / f"adding-{config}.json", held(), False
    with suppress(LookupError):
        note = read_record(path)
        done = note["request"] == request and note["before"] != before
    if done:
        notice("This command was stopped after it had stored its work, so nothing more was added.")
    else:
        write_json(path, {"request": request, "before": before})
    try:
        yield done
    except PrefkitError:
        if not done and held() == before:
            path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)


def check_room(dataset: Dataset, name: str) -> None:
    """Refuse a dataset whose inner folders could not take the label set ``name``, before anyone is asked for it."""
    for folder in (JOURNALS, "assets", label_config(name)):
        check_writable(dataset.root / folder)


def import_command(dataset: Dataset, name: str, file: Path) -> str:
    """The command that reads ``file`` into a new label set, named after ``name``."""
    names = (f"{name[:56]}-{number}" for number in itertools.count(2))
    free = next(n for n in names if n not in dataset.label_sets and not journal_path(dataset.root, n).exists())
    return shlex.join(["pref-gen", "annotate", str(dataset.root), "--name", free, "--from", str(file)])


@contextmanager
def edit_labels(dataset: Dataset) -> Iterator[Draft]:
    """``edit_dataset``, unless the folder no longer holds the episodes that were judged."""
    with edit_dataset(dataset.root) as draft:
        old, new = dataset.manifest, draft.manifest
        if any(old.files[path] != new.files.get(path) for path in old.shards("episodes")):
            raise PrefkitError(f"{dataset.root} now holds other episodes, so these labels were not added to it.")
        yield draft


def add_label_set(
    dataset: Dataset,
    name: str,
    info: LabelSetInfo,
    rows: Sequence[Question],
    grades: Sequence[Grade] = (),
    *,
    overwrite: bool = False,
    resume: bool = False,
) -> Dataset:
    if any(aspects := dict.fromkeys(row.pair.aspect for row in rows)):
        if None in aspects:
            raise PrefkitError(f"{name!r} would mix answers by aspect with overall ones. Keep them in separate sets.")
        info.settings["aspects"] = list(aspects)
    with edit_labels(dataset) as draft:
        check_new_name(draft.dataset, name, overwrite=overwrite, resume=resume)
        if (old := draft.manifest.label_sets.get(name)) and not old.remakeable:
            _keep_replaced(draft.dataset, name, rows)
        if info.voters and any(row.pair.length_b for row in rows):  # Those sets may be replaced later.
            info.settings["lengths"] = sorted(draft.manifest.compared_lengths(info))
        draft.add_labels(name, info, by_split(rows), grades or inherited_grades(draft.dataset, info), replace=overwrite)
    decided = {row.pair.task for row in rows if row.pair.label != 0.5}
    if tied := sorted({row.pair.task for row in rows} - decided):
        notice(
            f"warning: in {name!r}, every pair of {', '.join(tied)} is a tie, so no preference can be learned there."
        )
    return draft.dataset


def inherited_grades(dataset: Dataset, info: LabelSetInfo) -> list[Grade]:
    """Grades go wherever their pairs are copied or merged."""
    return [grade for voter in info.voters if voter in dataset.label_sets for grade in dataset.grades(voter)]


def add_grades(
    dataset: Dataset, name: str, info: LabelSetInfo, grades: Sequence[Grade], *, overwrite: bool = False
) -> Dataset:
    """Add a label set of ``grades``, with the pairs that follow from them."""
    if not (rows := graded_pairs(dataset, catalog(dataset), grades, name)):
        cause = "All of these episodes have the same grade or flag. Grade some that are better or worse."
        if len(set(mean_grades(grades).values())) > 1:
            cause = "No two episodes of one task and split differ in grade. Grade more, or make the tasks one: "
            cause += "import them with --instruction."
        raise PrefkitError(f"{cause} No preference follows, so nothing was written.")
    dataset = add_label_set(dataset, name, info, rows, grades, overwrite=overwrite)
    if idle := sorted({grade.task for grade in grades} - {row.pair.task for row in rows}):
        notice(f"warning: no two comparable episodes of {', '.join(idle)} differ in grade, so they make no pair.")
    return dataset


def _keep_replaced(dataset: Dataset, name: str, new: Sequence[Question]) -> None:
    """Copy a label set into a sheet among the journals, unless all of its rows stay."""
    if set(old := stored_pairs(dataset, name).values()) <= set(new):
        return
    path = unused_path(dataset.root, f"{name}.replaced")
    lines = (json.dumps({"choice": row.pair.choice, **asdict(row.pair)}) + "\n" for row in old)
    write_atomically(path, "".join(lines).encode())
    notice(f"The replaced labels are kept. To bring them back: {import_command(dataset, name, path)}")


def merge_labels(source: Source, name: str, labels: str | Sequence[str], *, final: str | None = None) -> Dataset:
    """Add the label set ``name``, in which each pair has the mean of the labels that ``labels`` give it.

    Its reason is the first that was given for the side that wins. The set's settings hold each one's ``agreement``.
    ``final`` is a further set, whose label and reason stand in place of theirs wherever it has one.
    """
    dataset = open_folder(source)
    given = [part.strip() for part in (labels.split(",") if isinstance(labels, str) else labels) if part.strip()]
    if len(set(names := list(map(dataset.label_set, given)))) != len(names) or len(names) < 2:
        raise PrefkitError(
            f"Name two or more label sets in --labels, each once, from: {', '.join(dataset.label_sets)}."
        )
    check_new_name(dataset, name)
    pairs = _votes(dataset, names)
    agreement = {voter: _agreement(voter, pairs.values()) for voter in names}
    for voter, found in agreement.items():
        if found["agreement"] is not None and found["agreement"] < 0.5:
            notice(
                f"warning: {voter} disagrees with the others more often than not. Check that a and b are not reversed."
            )
    settings: dict[str, Any] = {"merged": names, "agreement": agreement}
    if final is not None:
        if (judge := dataset.label_set(final.strip())) in names:
            raise PrefkitError(f"{judge} is both in --labels and --final. Take it out of --labels.")
        pairs |= {pair_id: {judge: row} for pair_id, row in stored_pairs(dataset, judge).items()}
        settings |= {"merged": [*names, judge], "final": judge}
    # Its reasons are in the voters' words, which decides the encoder.
    weighed = (dataset.manifest.label_sets[voter].settings.get("aspects", ()) for voter in settings["merged"])
    if aspects := list(dict.fromkeys(itertools.chain(*weighed))):
        settings["aspects"] = aspects
    info = LabelSetInfo(origin="merge", annotator=", ".join(settings["merged"]), settings=settings)
    return add_label_set(dataset, name, info, [merged(name, list(votes.values())) for votes in pairs.values()])


def _votes(dataset: Dataset, names: Sequence[str]) -> dict[str, dict[str, Question]]:
    """Each pair's rows, by label set. Grades vote on any pair of whole episodes, whichever way round it was asked."""
    sets, pairs = {voter: stored_pairs(dataset, voter) for voter in names}, defaultdict[str, dict[str, Question]](dict)
    for voter, rows in sets.items():
        for pair_id, row in rows.items():
            pairs[pair_id][voter] = row
    if not (graded := {voter: mean_grades(grades) for voter in names if (grades := dataset.grades(voter))}):
        return pairs
    episodes, found = catalog(dataset), {}
    asked = {row.pair.spans for rows in sets.values() for row in rows.values() if not row.pair.from_grades}
    for pair_id, votes in pairs.items():
        pair = (row := next(iter(votes.values()))).pair
        if pair.spans in asked or pair.spans[::-1] not in asked:
            if is_whole(pair, episodes):
                votes = {v: vote for v, means in graded.items() if (vote := by_grades(row, means, v))} | votes
            found[pair_id] = {voter: votes[voter] for voter in names if voter in votes}
    return found


def _agreement(voter: str, pairs: Iterable[Mapping[str, Question]]) -> dict[str, Any]:
    """With the mean of the *other* sets, on the pairs where both name a winner."""
    own, same = [votes for votes in pairs if voter in votes], []
    for votes in own:
        others = [row.pair.label for name, row in votes.items() if name != voter]
        sides = votes[voter].pair.choice, choice_of(mean_label(others or [0.5]))
        if "tie" not in sides:
            same.append(sides[0] == sides[1])
    return {"pairs": len(own), "compared": len(same), "agreement": round(fmean(same), 4) if same else None}

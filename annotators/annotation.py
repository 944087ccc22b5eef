"""``pref-gen annotate --teacher``: a new label set from a simulated teacher, with no simulation."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from annotators.imperfect import ImperfectTeacher, mean_reward
from annotators.label_sets import Source, add_label_set, check_new_name, open_folder
from annotators.labelling import explain, label_queries
from annotators.questions import Question, choose_questions, recorded, stored_pairs, without_reason
from annotators.reasons import ReasonAnnotator, SparseReasons, StoredReasons, reason_annotator
from annotators.segments import Query, Segment, query_of
from annotators.settings import IMPERFECT_TEACHERS, AnnotateSettings
from annotators.teachers import EXACT_TEACHERS, Teacher
from annotators.user_teacher import UserTeacher
from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.manifest import LabelSetInfo
from data_cards.reader import Dataset

_BUILT_IN_ARRAYS = ("rewards", "reward_terms", "value_steps", "values")
_Rows = dict[str, Question]


def annotate(source: Source, name: str, settings: AnnotateSettings, *, overwrite: bool = False) -> Dataset:
    """Add the label set ``name`` to the dataset in ``source``, and return the dataset.

    With no order, budget or split, every pair of every split is asked about. A budget alone is spent on ``train``.
    ``overwrite`` replaces a teacher's earlier set of that name.
    """
    if settings.teacher is None and not settings.reasons_only:
        names = ", ".join([*EXACT_TEACHERS, *IMPERFECT_TEACHERS])
        raise PrefkitError(f"Say who labels: --from FILE, or --teacher with one of {names}.")
    dataset = open_folder(source)
    check_new_name(dataset, name, overwrite=overwrite)
    stored = stored_pairs(dataset, settings.labels)
    rows = stored_pairs(dataset, settings.extend) if settings.extend else {}
    reasons = _reasons(settings, stored)
    questions = choose_questions(dataset, settings, usual_split="train" if settings.budget else None)
    if settings.reasons_only and reasons is not None:
        labelled = _judged(dataset, stored.values(), settings, None) if settings.teacher else stored
        rows = {pair_id: without_reason(row) for pair_id, row in labelled.items()} | rows
        bare = (rows[q.pair.pair_id] for q in questions if q.pair.pair_id in rows)
        asked = _within_budget([q for q in bare if q.pair.label != 0.5 and not q.pair.reason], settings.budget)
        for split, _, group in _grouped(dataset, asked, _BUILT_IN_ARRAYS):
            rows |= {q.pair.pair_id: Question(split, explain(q.pair, ab, reasons, settings.seed)) for q, ab in group}
    else:
        asked = _within_budget([q for q in questions if q.pair.pair_id not in rows], settings.budget)
        answers = _judged(dataset, asked, settings, reasons)
        if not answers:
            raise PrefkitError(f"The teacher skipped all {len(asked)} pairs, so nothing was written.")
        if len(answers) < len(asked):
            notice(f"The teacher skipped {len(asked) - len(answers)} of {len(asked)} pairs.")
        rows |= answers
    in_stored_order = (rows[pair_id] for pair_id in stored | rows if pair_id in rows)
    return add_label_set(dataset, name, _info(dataset, name, settings), in_stored_order, overwrite=overwrite)


def _within_budget(questions: list[Question], budget: int | None) -> list[Question]:
    if not questions:
        raise PrefkitError("Nothing is left to ask: every chosen pair already has its answer. Choose other pairs.")
    if budget is not None and budget > len(questions):
        notice(f"Only {len(questions)} pairs are left to ask about, fewer than the budget of {budget}.")
    return questions[:budget]


def _reasons(settings: AnnotateSettings, stored: _Rows) -> ReasonAnnotator | None:
    if settings.reasons != "keep":
        return reason_annotator(settings)
    if not any(row.pair.reason for row in stored.values()):
        raise PrefkitError(f"The label set {settings.labels!r} has no reasons to keep. Use --reasons softmax.")
    return SparseReasons(StoredReasons(row.pair for row in stored.values()), settings.reason_fraction)


def _judged(
    dataset: Dataset, questions: Iterable[Question], settings: AnnotateSettings, reasons: ReasonAnnotator | None
) -> _Rows:
    name = settings.teacher or ""
    rows: _Rows = {}
    for split, task, group in _grouped(dataset, questions, None if ":" in name else _BUILT_IN_ARRAYS):
        teacher = _teacher(dataset, task, settings)
        pairs = label_queries((ab for _, ab in group), teacher, annotator=name, reasons=reasons, seed=settings.seed)
        rows |= {pair.pair_id: Question(split, pair) for pair in pairs}
    return rows


def _teacher(dataset: Dataset, task: str, settings: AnnotateSettings) -> Teacher:
    name = settings.teacher or ""
    if name not in IMPERFECT_TEACHERS:
        return EXACT_TEACHERS.get(name) or UserTeacher(name)
    # A task has one threshold in all splits: that of its training episodes, or of its own split if it is held out.
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = dataset.episodes(split, tasks=[task], arrays=["rewards"])
    whole = [Segment(episode, dataset.manifest.tasks[task], 0, len(episode)) for episode in episodes]
    return ImperfectTeacher(mean_reward(whole), **settings.flaws)


def _grouped(
    dataset: Dataset, questions: Iterable[Question], arrays: tuple[str, ...] | None
) -> Iterator[tuple[str, str, list[tuple[Question, Query]]]]:
    """Questions with their segments, one split and task at a time, so that few episodes are in memory."""

    def place(question: Question) -> tuple[str, str]:
        return question.split, question.pair.task

    for (split, task), group in groupby(sorted(questions, key=place), place):
        episodes = {e.episode_id: e for e in dataset.iter_episodes(split, tasks=[task], arrays=arrays)}
        yield split, task, [(q, query_of(q.pair, episodes, dataset.manifest.tasks[task])) for q in group]


def _info(dataset: Dataset, name: str, settings: AnnotateSettings) -> LabelSetInfo:
    source = dataset.manifest.label_sets[dataset.label_set(settings.labels)]
    # Comparing any two segments by their scores would undo a teacher's mistakes, and overspend a budget.
    exact = settings.teacher is None or settings.teacher in EXACT_TEACHERS
    complete = settings.reasons_only or not (settings.budget or settings.order)
    public = settings.model_copy(update={"order": settings.order and settings.order.name})
    command = public.command(f"pref-gen annotate DIR --name {name}")
    return LabelSetInfo(
        origin="teacher" if settings.teacher else source.origin,
        annotator=settings.teacher or source.annotator,
        settings=recorded(settings) | settings.flaws | {"command": command},
        dense=source.dense and exact and complete and settings.extend is None,
    )

"""``pref-gen annotate --teacher``: a new label set from a teacher: simulated, a model, or a user's own."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

from annotators.label_sets import Source, add_label_set, check_new_name, check_room, only_once, open_folder
from annotators.questions import Question, recorded, stored_pairs, without_reason
from annotators.segments import Renderer, Segment, Segments, StoredVideos, as_shown, no_frames, query_of
from annotators.selection import choose_ids
from annotators.settings import EXACT_TEACHER_NAMES, TEACHER_NAMES, AnnotateSettings
from annotators.teachers.aspects import Aspect, MoreAspects, Tastes, choose_aspects, spreads_of, whole_episodes
from annotators.teachers.reasons import ReasonAnnotator, SparseReasons, StoredReasons, reason_annotator
from annotators.teachers.simulated import (
    EXACT_TEACHERS,
    REGRET_TEACHERS,
    Experts,
    ImperfectTeacher,
    NearnessToExpert,
    ScoreTeacher,
    Values,
    mean_reward,
    with_values,
)
from annotators.teachers.teacher import Rule, ask, explain, label_queries, pair_by_pair
from annotators.teachers.user import JournalledTeacher, UserTeacher, journalled, loadable
from annotators.teachers.vlm.teacher import CallCount, count, model_teacher
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import label_config
from data_cards.format.manifest import MODEL_ANNOTATOR, LabelSetInfo
from data_cards.store.memo import Memo
from data_cards.store.reader import Dataset
from data_cards.store.task_reader import TaskReader
from data_cards.store.writer import JOURNALS

_BUILT_IN_ARRAYS = ("rewards", "reward_terms", "value_steps", "values")
_Rows = dict[str, Question]
_Chosen = tuple[_Rows, _Rows, list[Question]]
"""The pairs of ``--labels``, those of ``--extend``, and those that may be asked about, in order.

Pairs past the budget are left out, unless reasons or aspects rest on them.
"""


def annotate(
    source: Source,
    name: str,
    settings: AnnotateSettings,
    *,
    overwrite: bool = False,
    keep_answers: bool = False,
    render: Renderer | None = None,
    experts: Experts | None = None,
    more_aspects: MoreAspects | None = None,
    values: Values | None = None,
) -> Dataset:
    """Add the label set ``name`` to the dataset in ``source``, and return the dataset.

    With no order, budget or split, every pair of every split is asked about. A budget alone is spent on ``train``.
    ``overwrite`` replaces a teacher's earlier set of that name.

    The answers of a model or of your own teacher are saved as they arrive, and the same call again asks for the rest.
    If the teacher was edited in between, ``keep_answers`` goes on all the same, and ``overwrite`` asks again.
    ``render`` draws a segment for a teacher that asks for frames, in place of the dataset's videos.
    ``experts`` gives the ``advantage`` teacher each task's expert, as ``datagen.experts_of(dataset)`` does.
    ``more_aspects`` gives the ``aspects`` teacher a simulator's own, as ``datagen.aspects_of(dataset)`` does.
    ``values`` measures those that a regret teacher finds missing, as ``datagen.values_of(dataset)`` does.
    """
    if settings.teacher is None and not settings.reasons_only:
        raise PrefkitError(f"Say who labels: --from FILE, or --teacher with one of {', '.join(TEACHER_NAMES)}.")
    own = settings.teacher if ":" in settings.teacher_name else None
    if keep_answers and own is None:
        raise PrefkitError("--keep-answers is for a teacher of your own. Leave it out.")
    dataset = open_folder(source)
    check_new_name(dataset, name, overwrite=overwrite, resume=own is not None or settings.teacher == "vlm")
    check_room(dataset, name)
    with ExitStack() as stack:
        request = settings.model_dump(mode="json")
        if overwrite and stack.enter_context(only_once(dataset, label_config(name), request)):
            return dataset
        stored, earlier, questions = _chosen(dataset, settings)
        reasons = _reasons(dataset, settings, stored, questions)
        aspects = []
        if settings.teacher == "aspects":
            aspects = choose_aspects(dataset, sorted({q.pair.task for q in questions}), settings.aspects, more_aspects)
        teacher = None
        render = render or (StoredVideos(dataset, dataset.splits) if dataset.manifest.shards("videos") else no_frames)
        if close := getattr(render, "close", None):
            stack.callback(close)
        if settings.teacher == "vlm":
            return _annotate_by_model(dataset, name, settings, (stored, earlier, questions), render, overwrite)
        if own is not None:
            flags = {"overwrite": overwrite, "keep_answers": keep_answers}
            teacher = stack.enter_context(journalled(dataset, name, UserTeacher(own), settings.seed, **flags))
        if settings.reasons_only and reasons is not None:
            labelled = stored
            if settings.teacher is not None:
                unanswered = (q for pair_id, q in stored.items() if pair_id not in earlier)
                labelled = _judged(dataset, unanswered, settings, teacher, None, render, experts, values)
            rows = {pair_id: without_reason(row) for pair_id, row in labelled.items()} | earlier
            asked = _unexplained(rows, questions, settings.budget)
            for split, _, group in _grouped(dataset, asked, _BUILT_IN_ARRAYS):
                for question, query in group:
                    rows[question.pair.pair_id] = Question(split, explain(question.pair, query, reasons, settings.seed))
        else:
            asked = _within_budget([q for q in questions if q.pair.pair_id not in earlier], settings.budget)
            if aspects:
                answers = _judged_to_taste(dataset, asked, settings, aspects, stored)
            else:
                answers = _judged(dataset, asked, settings, teacher, reasons, render, experts, values)
            if not answers:
                stack.close()  # The run is over, so the next one asks again.
                raise PrefkitError(f"The teacher skipped all {len(asked)} pairs, so no label set was written.")
            if len(answers) < len(asked):
                notice(f"The teacher skipped {len(asked) - len(answers)} of {len(asked)} pairs.")
            rows = earlier | answers
        info = _info(dataset, name, settings)
        if aspects:
            info.settings["aspects"] = list(settings.aspects or (aspect.name for aspect in aspects))
        if teacher is not None:
            info.settings |= teacher.record
        if givers := _reason_givers(settings, teacher, earlier):
            info.settings["reasons"] = givers
        in_stored_order = [rows[pair_id] for pair_id in stored | rows if pair_id in rows]
        return add_label_set(dataset, name, info, in_stored_order, overwrite=overwrite, resume=teacher is not None)


def count_calls(source: Source, name: str, settings: AnnotateSettings, *, overwrite: bool = False) -> CallCount:
    """The ``pairs``, ``calls`` and ``images`` that :func:`annotate` would give the vision-language teacher.

    The ``saved_calls`` of an unfinished run are not among them. Nothing is loaded, sent, drawn or written.
    """
    if settings.teacher != "vlm":
        raise PrefkitError("--dry-run counts the calls of --teacher vlm. Leave it out.")
    dataset = open_folder(source)
    check_new_name(dataset, name, overwrite=overwrite, resume=True)
    _, asked = _for_model(settings, _chosen(dataset, settings))
    return count(dataset.root, name, settings, asked, overwrite=overwrite)


def _chosen(dataset: Dataset, settings: AnnotateSettings) -> _Chosen:
    if builds_on_labels := settings.reasons_only or settings.reasons == "keep":
        dataset.label_set(settings.labels)  # Queries have no labels to keep or to explain.
    ids = choose_ids(dataset, settings, usual_split="train" if settings.budget else None)
    earlier = stored_pairs(dataset, dataset.label_set(settings.extend)) if settings.extend else {}
    needed = None
    if settings.budget and not builds_on_labels and settings.teacher != "aspects":
        ids = ids[: settings.budget + len(earlier)]
        needed = {*ids, *earlier}
    stored = stored_pairs(dataset, settings.labels, only=needed)
    return stored, earlier, [stored[pair_id] for pair_id in ids]


def _for_model(settings: AnnotateSettings, chosen: _Chosen) -> tuple[_Rows, list[Question]]:
    """The rows that the set has whatever the model says, and the pairs that it is asked about."""
    stored, earlier, questions = chosen
    if not settings.reasons_only:
        return earlier, _within_budget([q for q in questions if q.pair.pair_id not in earlier], settings.budget)
    rows = {pair_id: without_reason(row) for pair_id, row in stored.items()} | earlier
    return rows, _unexplained(rows, questions, settings.budget)


def _annotate_by_model(
    dataset: Dataset, name: str, settings: AnnotateSettings, chosen: _Chosen, render: Renderer, overwrite: bool
) -> Dataset:
    def with_segments(questions: list[Question]) -> Iterator[tuple[Question, Segments]]:
        for _, _, group in _grouped(dataset, questions, None):
            for question, (a, b) in group:
                yield question, (as_shown(a, dataset.manifest.facts), as_shown(b, dataset.manifest.facts))

    (rows, asked), (stored, _, _) = _for_model(settings, chosen), chosen
    with model_teacher(dataset, name, settings, overwrite=overwrite) as teacher:
        answers, record = teacher.ask(asked, with_segments, render), teacher.record(asked)
        unread = f"{record['unparsed']} of {record['calls']} replies cannot be read"
        kept = f"The replies are kept in {dataset.root / JOURNALS}."
        if answers:
            if left := len(asked) - len(answers):
                notice(f"{unread}, so {left} pairs have no {'reason' if settings.reasons_only else 'label'}. {kept}")
            info, rows = _model_info(dataset, name, settings, record), rows | answers
            in_stored_order = [rows[pair_id] for pair_id in stored | rows if pair_id in rows]
            return add_label_set(dataset, name, info, in_stored_order, overwrite=overwrite, resume=True)
    raise PrefkitError(
        f"{unread}, which leaves no pair, so no label set was written. {kept} "
        "Try another --model or --prompt, or more --max-tokens."
    )


def _unexplained(rows: _Rows, questions: list[Question], budget: int | None) -> list[Question]:
    bare = (rows[q.pair.pair_id] for q in questions if q.pair.pair_id in rows)
    return _within_budget([q for q in bare if q.pair.label != 0.5 and not q.pair.reason], budget)


def _within_budget(questions: list[Question], budget: int | None) -> list[Question]:
    if not questions:
        raise PrefkitError("Nothing is left to ask: every chosen pair already has its answer. Choose other pairs.")
    if budget is not None and budget > len(questions):
        notice(f"Only {len(questions)} pairs are left to ask about, fewer than the budget of {budget}.")
    return questions[:budget]


def _reasons(
    dataset: Dataset, settings: AnnotateSettings, stored: _Rows, questions: list[Question]
) -> ReasonAnnotator | None:
    if settings.reasons != "keep":
        return reason_annotator(settings)
    if not any(row.pair.reason for row in stored.values()):
        has_terms = all(dataset.manifest.tasks[q.pair.task].reward_terms for q in questions)
        fix = "Use --reasons softmax." if has_terms else "Name a set that has some with --labels."
        raise PrefkitError(f"The label set {settings.labels!r} has no reasons to keep. {fix}")
    return SparseReasons(StoredReasons(row.pair for row in stored.values()), settings.reason_fraction)


def _judged(
    dataset: Dataset,
    questions: Iterable[Question],
    settings: AnnotateSettings,
    own: JournalledTeacher | None,
    reasons: ReasonAnnotator | None,
    render: Renderer,
    experts: Experts | None,
    values: Values | None,
) -> _Rows:
    name = settings.teacher_name
    rows: _Rows = {}
    arrays = (*_BUILT_IN_ARRAYS, "observations") if name == "advantage" else _BUILT_IN_ARRAYS
    for split, task, group in _grouped(dataset, questions, None if own else arrays):
        judge = own.judge if own else pair_by_pair(_built_in(dataset, task, settings, experts))
        queries = [ab for _, ab in group]
        if values is not None and name in REGRET_TEACHERS:
            queries = with_values(split, task, queries, values)
        pairs = ask(queries, judge, annotator=name, reasons=reasons, seed=settings.seed, render=render)
        rows |= {pair.pair_id: Question(split, pair) for pair in pairs}
    return rows


def _judged_to_taste(
    dataset: Dataset, questions: Iterable[Question], settings: AnnotateSettings, aspects: list[Aspect], stored: _Rows
) -> _Rows:
    lengths: dict[str, int] = {}
    for pair in (question.pair for question in stored.values()):
        lengths[pair.task] = max(lengths.get(pair.task, 0), *pair.lengths)
    spreads = functools.cache(lambda task: spreads_of(aspects, whole_episodes(dataset, task), lengths[task]))
    temperature = settings.reason_temperature if settings.reasons == "softmax" else 0
    rows: _Rows = {}
    for split, task, group in _grouped(dataset, questions, None):
        judge = Tastes(aspects, spreads(task), settings.seed, split == "train", temperature)
        reasons = None if settings.reasons == "none" else SparseReasons(judge.explain, settings.reason_fraction)
        pairs = label_queries((ab for _, ab in group), judge, annotator="aspects", reasons=reasons, seed=settings.seed)
        rows |= {pair.pair_id: Question(split, pair) for pair in pairs}
    return rows


def _built_in(dataset: Dataset, task: str, settings: AnnotateSettings, experts: Experts | None) -> Rule:
    if settings.teacher_name != "advantage":
        return EXACT_TEACHERS.get(settings.teacher_name) or _imperfect(dataset, task, settings)
    if experts is None:
        raise PrefkitError("The advantage teacher needs an expert. Give annotate experts=datagen.experts_of(dataset).")
    return ScoreTeacher(NearnessToExpert(experts(task)))


def _imperfect(dataset: Dataset, task: str, settings: AnnotateSettings) -> Rule:
    # A task has one threshold in all splits: that of its training episodes, or of its own split if it is held out.
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = dataset.episodes(split, tasks=[task], arrays=["rewards"])
    whole = [Segment(episode, dataset.manifest.tasks[task], 0, len(episode)) for episode in episodes]
    teacher = ImperfectTeacher(mean_reward(whole), **settings.flaws)
    if teacher.skip_threshold and teacher.mean_reward <= 0:
        notice(f"warning: the mean return of {task} is not above zero, so as in B-Pref none of its pairs is skipped.")
    return teacher


def _grouped(
    dataset: Dataset, questions: Iterable[Question], arrays: tuple[str, ...] | None
) -> Iterator[tuple[str, str, list[tuple[Question, Segments]]]]:
    """Questions with their segments, one split and task at a time, so that few episodes are in memory."""

    def place(question: Question) -> tuple[str, str]:
        return question.split, question.pair.task

    reader = TaskReader(dataset, Memo.load(dataset.root))
    for (split, task), members in groupby(sorted(questions, key=place), place):
        group = list(members)
        ids = {name for q in group for name in (q.pair.episode_a, q.pair.episode_b)}
        episodes = {e.episode_id: e for e in reader.episodes(split, task, arrays, ids)}
        yield split, task, [(q, query_of(q.pair, episodes, dataset.manifest.tasks[task])) for q in group]


def _info(dataset: Dataset, name: str, settings: AnnotateSettings) -> LabelSetInfo:
    sets, teacher = dataset.manifest.label_sets, settings.teacher_name
    unjudged = dataset.means_queries(settings.labels)
    source = LabelSetInfo(origin="", annotator="") if unjudged else sets[dataset.label_set(settings.labels)]
    # Comparing any two segments by their scores would undo a teacher's mistakes, and overspend a budget.
    exact = not teacher or teacher in EXACT_TEACHER_NAMES
    complete = settings.reasons_only or not (settings.budget or settings.order)
    info = LabelSetInfo(
        origin="teacher" if teacher else source.origin,
        annotator=teacher or source.annotator,
        settings=recorded(settings) | settings.flaws,
        dense=source.dense and exact and complete and settings.extend is None,
    )
    for other in info.sources:  # Its reasons are in the same words, which decides the default encoder.
        if aspects := sets[dataset.label_set(other)].settings.get("aspects"):
            info.settings.setdefault("aspects", aspects)
    if info.sources:
        info.settings["from_remakeable"] = all(sets[dataset.label_set(other)].remakeable for other in info.sources)
    if not callable(settings.teacher) or loadable(settings.teacher):
        public = {"teacher": teacher or None, "order": settings.order and settings.order.name}
        info.settings["command"] = settings.model_copy(update=public).command(f"pref-gen annotate DIR --name {name}")
    return info


def _model_info(dataset: Dataset, name: str, settings: AnnotateSettings, record: dict[str, Any]) -> LabelSetInfo:
    """The set says whether there was a server, and never where: any part of an address may be private."""
    public = {
        "model": record["model"],
        "endpoint": settings.endpoint and "URL",
        "prompt": settings.prompt and Path(settings.prompt.name),
    }
    info = _info(dataset, name, settings.model_copy(update=public))
    info.settings = {key: value for key, value in info.settings.items() if key != "reasons"} | record
    info.origin, info.annotator = "model", MODEL_ANNOTATOR + record["model"]
    sets = dataset.manifest.label_sets
    if settings.reasons_only:
        source = sets[dataset.label_set(settings.labels)]
        info.origin, info.annotator, info.dense = source.origin, source.annotator, source.dense and not settings.extend
    if settings.extend and (extended := sets[dataset.label_set(settings.extend)]).asked_model:
        # That set may be the one that this replaces.
        before = {key: extended.settings.get(key) for key in record}
        info.settings["earlier_runs"] = [*extended.settings.get("earlier_runs", ()), before]
    return info


def _reason_givers(settings: AnnotateSettings, teacher: JournalledTeacher | None, earlier: _Rows) -> str | None:
    """Where the set's reasons came from, if there is more to it than the rule that ``--reasons`` names."""
    givers = ["the teacher's own"] if teacher and teacher.gave_reasons else []
    if any(row.pair.reason for row in earlier.values()):
        givers.append(f"those of {settings.extend}")
    if settings.reasons_only or not givers:
        return None
    return " and ".join(givers if settings.reasons == "none" else [*givers, settings.reasons])

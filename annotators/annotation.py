"""``pref-gen annotate --teacher``: a new label set from a teacher: simulated, a model, or a user's own."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from annotators.grades import FLAGS, grade_of
from annotators.label_sets import Source, add_grades, add_label_set, check_new_name, check_room, only_once, open_folder
from annotators.questions import (
    Question,
    Rows,
    choose_episodes,
    choose_ids,
    recorded,
    refuse_aspects,
    stored_pairs,
    with_segments,
)
from annotators.segments import Renderer, StoredVideos, close_renderer, no_frames
from annotators.settings import EXACT_TEACHER_NAMES, TEACHER_NAMES, AnnotateSettings
from annotators.teachers import simulated
from annotators.teachers.answers import unfinished_run
from annotators.teachers.aspects import MoreAspects, Tastes, choose_aspects, tastes_of
from annotators.teachers.reasons import ReasonAnnotator, now_and_then, reason_annotator, stored_reasons
from annotators.teachers.simulated import Experts, Values
from annotators.teachers.teacher import Rule, ask, explain, label_queries
from annotators.teachers.user import UserTeacher
from annotators.teachers.vlm.chat import public_name
from annotators.teachers.vlm.teacher import CallCount, ModelTeacher
from data_cards import Dataset, PrefkitError
from data_cards.base.console import notice
from data_cards.format.folders import label_config
from data_cards.format.manifest import MODEL_ANNOTATOR, LabelSetInfo
from data_cards.store.writer import JOURNALS

_BUILT_IN_ARRAYS = ("rewards", "reward_terms", "value_steps", "values")


class _Plan:
    """The rows that a new label set starts from, and the pairs that are asked about."""

    def __init__(self, dataset: Dataset, name: str, settings: AnnotateSettings, overwrite: bool) -> None:
        self._settings = settings
        if builds_on_labels := settings.reasons_only or settings.reasons == "keep":
            dataset.label_set(settings.labels)  # Queries have no labels to keep or to explain.
        refuse_aspects(dataset, settings.labels)
        refuse_aspects(dataset, settings.extend)
        ids = choose_ids(dataset, settings, usual_split="train" if settings.budget else None)
        labels_all = settings.reasons_only and settings.teacher != "vlm"
        begun = None if settings.order or labels_all else unfinished_run(dataset.root, name)
        if begun and (begun.header.overwrite or not overwrite):
            # The dataset may have grown since, and new pairs must not push paid ones out of the budget.
            paid = {entry.pair_id for entry in begun.answers.values()}
            ids.sort(key=lambda pair_id: pair_id not in paid)
        self.earlier = stored_pairs(dataset, dataset.label_set(settings.extend)) if settings.extend else {}
        """The rows of ``--extend``."""
        needed = None
        if settings.budget and not builds_on_labels and settings.teacher != "aspects":
            ids = ids[: settings.budget + len(self.earlier)]
            needed = {*ids, *self.earlier}
        self.stored = stored_pairs(dataset, settings.labels, only=needed)
        """The rows of ``--labels``. Those past the budget are left out, unless reasons or aspects rest on them."""
        self.tasks, self._ids = sorted({self.stored[pair_id].pair.task for pair_id in ids}), ids

    def rows_and_questions(self, labelled: Rows) -> tuple[Rows, list[Question]]:
        """What the set holds whatever the answers, and what is asked. ``--reasons-only`` explains ``labelled``."""
        rows, budget = self.earlier, self._settings.budget
        if self._settings.reasons_only:
            rows = {pair_id: row.changed(reason=None, reason_key=None) for pair_id, row in labelled.items()} | rows
            chosen = (rows[pair_id] for pair_id in self._ids if pair_id in rows)
            questions = [row for row in chosen if row.pair.label != 0.5 and not row.pair.reason]
        else:
            questions = [self.stored[pair_id] for pair_id in self._ids if pair_id not in rows]
        if not questions:
            raise PrefkitError("Nothing is left to ask: every chosen pair already has its answer. Choose other pairs.")
        if budget is not None and budget > len(questions):
            notice(f"Only {len(questions)} pairs are left to ask about, fewer than the budget of {budget}.")
        return rows, questions[:budget]


class SkippedError(PrefkitError):
    """The teacher was asked, and answered no pair."""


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
    The teacher ``success`` needs no pairs: it grades whole episodes by their stored flags.
    ``overwrite`` replaces a teacher's earlier set of that name.

    The answers of a model or of your own teacher are saved as they arrive, and the same call again asks for the rest.
    If the teacher was edited in between, or is a closure or an object that was made anew, ``keep_answers`` goes on
    all the same, and ``overwrite`` asks again.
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
    dataset, costly = open_folder(source), own is not None or settings.teacher == "vlm"
    check_new_name(dataset, name, overwrite=overwrite, resume=costly)
    check_room(dataset, name)
    with ExitStack() as stack:
        if overwrite and stack.enter_context(only_once(dataset, label_config(name), settings.model_dump(mode="json"))):
            return dataset
        if settings.teacher == "success":
            return _add_flags(dataset, name, settings, overwrite)
        plan, info = _Plan(dataset, name, settings, overwrite), _info(dataset, name, settings)
        render = render or (StoredVideos(dataset) if dataset.manifest.shards("videos") else no_frames)
        stack.callback(close_renderer, render)
        if settings.teacher == "vlm":
            rows, asked = plan.rows_and_questions(plan.stored)
            model = ModelTeacher(dataset, name, settings, overwrite=overwrite)
            stack.enter_context(model.journalled())
            answers = model.ask(asked, render)
            _add_model(info, dataset, settings, record := model.record(asked))
            cause = (
                f"{record['unparsed']} of {record['calls']} replies cannot be read. They are kept in "
                f"{dataset.root / JOURNALS}. Try another --model or --prompt, or more --max-tokens."
            )
        else:
            reasons, teacher = _reasons(dataset, settings, plan), None if own is None else UserTeacher(own)
            if teacher:
                stack.enter_context(teacher.journalled(dataset.root, name, settings.seed, overwrite, keep_answers))
            judge = _Judge(dataset, settings, plan, teacher, render, experts, values)
            if settings.teacher == "aspects":
                aspects = choose_aspects(dataset, plan.tasks, settings.aspects, more_aspects)
                info.settings["aspects"] = list(settings.aspects or (aspect.name for aspect in aspects))
                judge.tastes = tastes_of(dataset, aspects, (row.pair for row in plan.stored.values()), settings)
            rows, asked, answers = judge.answers(reasons)
            _add_teacher(info, settings, teacher, plan.earlier)
            cause = ""
        if not answers:
            stack.close()  # The run is over, so the next one asks again.
            raise SkippedError(f"The teacher skipped all {len(asked)} pairs, so nothing was written. {cause}".strip())
        if len(answers) < len(asked):
            notice(f"The teacher skipped {len(asked) - len(answers)} of {len(asked)} pairs. {cause}".strip())
        rows = rows | answers
        in_stored_order = [rows[pair_id] for pair_id in plan.stored | rows if pair_id in rows]
        return add_label_set(dataset, name, info, in_stored_order, overwrite=overwrite, resume=costly)


def count_calls(source: Source, name: str, settings: AnnotateSettings, *, overwrite: bool = False) -> CallCount:
    """The ``pairs``, ``calls`` and ``images`` that :func:`annotate` would give the vision-language teacher.

    The ``saved_calls`` of an unfinished run are not among them. Nothing is loaded, sent, drawn or written.
    """
    if settings.teacher != "vlm":
        raise PrefkitError("--dry-run counts the calls of --teacher vlm. Leave it out.")
    dataset = open_folder(source)
    check_new_name(dataset, name, overwrite=overwrite, resume=True)
    plan = _Plan(dataset, name, settings, overwrite)
    _, asked = plan.rows_and_questions(plan.stored)
    return ModelTeacher(dataset, name, settings, overwrite=overwrite).count(asked)


def _add_flags(dataset: Dataset, name: str, settings: AnnotateSettings, overwrite: bool) -> Dataset:
    """The episodes' stored success flags, as grades."""
    chosen = choose_episodes(dataset, settings)
    grades = [grade_of(each, float(each.success), None, name) for each in chosen if each.success is not None]
    if not grades:
        fix = "Give them in a sheet of episode_index and success, with --from."
        raise PrefkitError(f"The episodes of {dataset.root} have no success flags. {fix}")
    if len(grades) < len(chosen):
        notice(f"{len(chosen) - len(grades)} of {len(chosen)} episodes have no success flag, and are left out.")
    record = settings.model_dump(mode="json", include={"teacher", "split", "tasks", "budget"}, exclude_none=True)
    record |= {"scale": FLAGS, "command": settings.command(f"pref-gen annotate DIR --name {name}")}
    info = LabelSetInfo(origin="teacher", annotator="success", settings=record)
    return add_grades(dataset, name, info, grades[: settings.budget], overwrite=overwrite)


def _reasons(dataset: Dataset, settings: AnnotateSettings, plan: _Plan) -> ReasonAnnotator | None:
    if settings.reasons != "keep":
        return reason_annotator(settings)
    if not any(row.pair.reason for row in plan.stored.values()):
        has_terms = all(dataset.manifest.tasks[task].reward_terms for task in plan.tasks)
        fix = "Use --reasons softmax." if has_terms else "Name a set that has some with --labels."
        raise PrefkitError(f"The label set {settings.labels!r} has no reasons to keep. {fix}")
    return partial(now_and_then, settings.reason_fraction, stored_reasons(row.pair for row in plan.stored.values()))


@dataclass
class _Judge:
    """A simulated teacher or the user's ``own``, with what :func:`annotate` was given for it."""

    dataset: Dataset
    settings: AnnotateSettings
    plan: _Plan
    own: UserTeacher | None
    render: Renderer
    experts: Experts | None
    values: Values | None
    tastes: Callable[[str, str], Tastes] | None = None

    def answers(self, reasons: ReasonAnnotator | None) -> tuple[Rows, list[Question], Rows]:
        """The plan's rows and questions, and the answers to those: labels, or with ``--reasons-only`` reasons."""
        plan, settings = self.plan, self.settings
        if not settings.reasons_only:
            rows, asked = plan.rows_and_questions(plan.stored)
            return rows, asked, self._labels(asked, reasons)
        unlabelled = [row for pair_id, row in plan.stored.items() if pair_id not in plan.earlier]
        rows, asked = plan.rows_and_questions(self._labels(unlabelled, None) if settings.teacher else plan.stored)
        explained = {
            question.pair.pair_id: Question(split, explain(question.pair, query, reasons, settings.seed))
            for split, _, questions, queries in with_segments(self.dataset, asked, _BUILT_IN_ARRAYS)
            for question, query in zip(questions, queries, strict=True)
        }
        return rows, asked, explained

    def _labels(self, questions: list[Question], reasons: ReasonAnnotator | None) -> Rows:
        name, seed, rows = self.settings.teacher_name, self.settings.seed, Rows()
        arrays = (*_BUILT_IN_ARRAYS, "observations") if name == "advantage" else _BUILT_IN_ARRAYS
        reads_all = self.own or self.tastes
        for split, task, _, queries in with_segments(self.dataset, questions, None if reads_all else arrays):
            if self.values is not None and name in simulated.REGRET_TEACHERS:
                queries = simulated.with_values(split, task, queries, self.values)
            if self.own:
                pairs = ask(queries, self.own.judge, name, reasons, seed, self.render)
            elif self.tastes and self.settings.reasons == "each":
                rules = self.tastes(split, task).by_aspect().items()
                pairs = [
                    replace(pair, aspect=aspect, pair_id="")
                    for aspect, rule in rules
                    for pair in label_queries(queries, rule, annotator=name, reasons=None, seed=seed)
                ]
            elif self.tastes:
                taste = self.tastes(split, task)
                own_reasons = reasons and partial(now_and_then, self.settings.reason_fraction, taste.explain)
                pairs = label_queries(queries, taste, annotator=name, reasons=own_reasons, seed=seed)
            else:
                pairs = label_queries(queries, self._rule(task), annotator=name, reasons=reasons, seed=seed)
            rows |= {pair.pair_id: Question(split, pair) for pair in pairs}
        return rows

    def _rule(self, task: str) -> Rule:
        name, flaws = self.settings.teacher_name, self.settings.flaws
        if name != "advantage":
            return simulated.EXACT_TEACHERS.get(name) or simulated.imperfect_teacher(self.dataset, task, flaws)
        if self.experts is None:
            raise PrefkitError("The advantage teacher needs an expert. Pass experts=datagen.experts_of(dataset).")
        return simulated.advantage_teacher(self.experts(task))


def _info(dataset: Dataset, name: str, settings: AnnotateSettings) -> LabelSetInfo:
    """What the manifest says of the set. It holds no address and no path, since any part of one may be private."""
    sets, teacher = dataset.manifest.label_sets, settings.teacher_name
    public = settings.model_copy(
        update={
            "teacher": teacher or None,
            "model": settings.model and public_name(settings.model),
            "endpoint": settings.endpoint and "URL",
            "prompt": settings.prompt and Path(settings.prompt.name),
            "order": settings.order and Path(settings.order.name),
        }
    )
    info = LabelSetInfo(origin="teacher", annotator=teacher, settings=recorded(settings) | settings.flaws)
    if public.model:
        info.origin, info.annotator = "model", MODEL_ANNOTATOR + public.model
    if not dataset.means_queries(settings.labels):
        source = sets[dataset.label_set(settings.labels)]
        if info.keeps_labels:
            info.origin, info.annotator = source.origin, source.annotator
        # Comparing any two segments by their scores would undo a teacher's mistakes, and overspend a budget.
        exact = info.keeps_labels or teacher in EXACT_TEACHER_NAMES
        complete = settings.reasons_only or not (settings.budget or settings.order)
        info.dense = source.dense and exact and complete and settings.extend is None
    for other in info.sources:  # Its reasons are in the same words, which decides the default encoder.
        if aspects := sets[dataset.label_set(other)].settings.get("aspects"):
            info.settings.setdefault("aspects", aspects)
    if info.sources:
        info.settings["from_remakeable"] = all(sets[dataset.label_set(other)].remakeable for other in info.sources)
    info.settings["command"] = public.command(f"pref-gen annotate DIR --name {name}")
    return info


def _add_model(info: LabelSetInfo, dataset: Dataset, settings: AnnotateSettings, record: dict[str, Any]) -> None:
    """The ``record`` has the model's public name and the prompt's text, which take the place of their paths."""
    del info.settings["reasons"]
    info.settings |= record
    if settings.extend and (extended := dataset.manifest.label_sets[dataset.label_set(settings.extend)]).asked_model:
        before = {key: extended.settings.get(key) for key in record}  # That set may be the one that this replaces.
        info.settings["earlier_runs"] = [*extended.settings.get("earlier_runs", ()), before]


def _add_teacher(info: LabelSetInfo, settings: AnnotateSettings, own: UserTeacher | None, earlier: Rows) -> None:
    """The code that answered, and where the reasons came from if that is more than the rule of ``--reasons``."""
    if own:
        info.settings |= own.record
        if not own.loadable:
            del info.settings["command"]
    givers = ["the teacher's own"] if own and own.gave_reasons else []
    if any(row.pair.reason for row in earlier.values()):
        givers.append(f"those of {settings.extend}")
    if givers and not settings.reasons_only:
        info.settings["reasons"] = " and ".join(givers if settings.reasons == "none" else [*givers, settings.reasons])

"""The audit's measurements, put into plain words."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from data_cards.audit.evidence import RUN_STEPS
from data_cards.audit.report import Agreement, AuditReport, Balance, Cue, Finding, ModelTrust, Overlap
from data_cards.format.facts import Facts

_FALSE_ALARM = 0.005
"""The chance, over a whole dataset with fair sides, of reporting a side bias."""
_SIDE_MARGIN = 0.05
_PROBE_WORDS = {
    "actions": "The actions alone predict",
    "length": "Length alone predicts",
    "first_observation": "A segment's first observation alone predicts",
    "policy": "Which policy acted predicts",
}
_PROBLEM_WORDS = {"leak": "a leak", "overlap": "overlap between splits", "side_bias": "a side bias"}


def conclude(
    facts: Facts,
    balance: list[Balance],
    cues: list[Cue],
    overlap: list[Overlap],
    agreement: list[Agreement],
    models: list[ModelTrust],
) -> AuditReport:
    """The measurements with their findings, gravest first, and a verdict."""
    findings = [*_cue_findings(cues), *_overlap_findings(overlap, facts), *_side_findings(balance)]
    findings += [*_label_findings(balance, agreement), *_model_findings(models)]
    findings.sort(key=lambda finding: ("problem", "warning", "note").index(finding.level))
    problems = dict.fromkeys(_PROBLEM_WORDS[finding.kind] for finding in findings if finding.level == "problem")
    if problems:
        verdict = f"The audit found {' and '.join(problems)}. Results on this dataset could mislead."
    elif all(cue.reading == "untested" for cue in cues):
        verdict = "The audit found no overlap or side bias. There are too few pairs to look for leaks."
    else:
        verdict = "The audit found no leak, overlap or side bias."
        if any(cue.reading == "confound" for cue in cues):
            verdict += " The data has an intended confound."
    if not problems and any(finding.kind == "model_side" for finding in findings):
        verdict += " A model that labelled it favours a side."
    return AuditReport(not problems, verdict, findings, balance, cues, overlap, agreement, models)


def _cue_findings(cues: Sequence[Cue]) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str], list[Cue]] = defaultdict(list)
    for cue in cues:
        groups[cue.reading, cue.kind, cue.name].append(cue)
    for (reading, kind, name), group in groups.items():
        if reading in ("none", "untested"):
            continue
        subject = _PROBE_WORDS[name] if kind == "probe" else f"Where it differs, the attribute {name} predicts"
        scores = _span(cue.score for cue in group)
        claim = f"{subject} {scores} of the labels {_where(group)}"
        if reading == "leak":
            best = max(group, key=lambda cue: cue.score)
            flag = f"--intended {shlex.quote(name)}"
            advice = f"A model can score well without learning the task. If that is meant, add {flag}."
            yield Finding("problem", "leak", f"Leak. {claim}, above all through {best.strongest}. {advice}")
        elif reading == "confound":
            yield _confound(claim, group)
        elif reading == "intended":
            yield Finding("note", "intended", f"{claim}, as it is meant to.")
        else:
            yield Finding("note", "shortcut", f"Shortcut. {claim}. A reward model should do better than that.")
    if untested := [cue for cue in cues if cue.reading == "untested"]:
        yield Finding("note", "untested", f"There are too few pairs or episodes to look for leaks {_where(untested)}.")


def _confound(claim: str, group: Sequence[Cue]) -> Finding:
    if swapped := [cue.accuracy["test_swapped"] for cue in group if "test_swapped" in cue.accuracy]:
        outcome = f"and {_span(swapped)} in test_swapped, which therefore shows whether a model relies on it"
        return Finding("note", "confound", f"Intended confound. {claim}, {outcome}.")
    outcome = "No test_swapped pairs break it, so accuracy cannot show whether a model relies on it"
    return Finding("warning", "confound", f"Intended confound. {claim}. {outcome}.")


def _side_findings(balance: Sequence[Balance]) -> Iterator[Finding]:
    """Exact binomial tests of each label set, each of its tasks and each split. The widest bias is reported."""
    wins: dict[tuple[str, ...], tuple[int, int]] = {}
    for row in balance:
        if row.split != "test_swapped":  # Twins repeat validation's sides.
            for depth in (1, 2, 3):
                scope = (row.labels, row.task, row.split)[:depth]
                a, b = wins.get(scope, (0, 0))
                wins[scope] = (a + row.a_wins, b + row.b_wins)
    limit = _FALSE_ALARM / max(len(set(wins.values())), 1)
    biased = dict.fromkeys(
        s for s, (a, b) in wins.items() if abs(a - b) >= 2 * _SIDE_MARGIN * (a + b) and _fair_chance(a, b) < limit
    )
    for scope in biased:
        if not any(scope[:size] in biased for size in range(1, len(scope))):
            a, b = wins[scope]
            claim = f"Side {'a' if a > b else 'b'} wins {max(a, b)} of {a + b} decided pairs in the label set"
            causes = "Either sides were not drawn at random, or the labeller favours one."
            yield Finding("problem", "side_bias", f"Side bias. {claim} {', '.join(scope)}. {causes}")


def _fair_chance(a: int, b: int) -> float:
    """The chance that a fair coin gives a split at least as uneven as ``a`` to ``b``."""
    n, log = a + b, math.lgamma
    return 2 * sum(math.exp(log(n + 1) - log(k + 1) - log(n - k + 1) - n * math.log(2)) for k in range(min(a, b) + 1))


def _overlap_findings(overlap: Sequence[Overlap], facts: Facts) -> Iterator[Finding]:
    for row in overlap:
        of = f"of {row.episodes} {row.split} episodes of {row.task}"
        if row.shared_steps:
            message = f"Overlap. {row.shared_steps} {of} repeat {RUN_STEPS} or more steps of train, or a whole episode."
            yield Finding("problem", "overlap", f"{message} Accuracy there partly measures memory.")
        elif row.shared_starts:
            message = f"Overlap. {row.shared_starts} {of} start from the same observation as one in train."
            yield Finding("problem" if facts.fresh_layouts else "warning", "overlap", message)
        if row.split == "test_heldout":
            yield Finding("problem", "overlap", f"Overlap. {row.task} is in test_heldout, and also in train.")


def _label_findings(balance: Sequence[Balance], agreement: Sequence[Agreement]) -> Iterator[Finding]:
    for labels in dict.fromkeys(row.labels for row in balance):
        rows = [row for row in balance if row.labels == labels]
        pairs, ties = sum(row.pairs for row in rows), sum(row.ties for row in rows)
        if duplicates := sum(row.duplicates for row in rows):
            repeats, opposed = f"{duplicates} of {pairs} pairs repeat", sum(row.contradictions for row in rows)
            message = f"In {labels}, {repeats} an earlier one, {opposed} with the other winner."
            yield Finding("warning", "duplicates", message)
        if ties > 0.6 * pairs:
            yield Finding("warning", "ties", f"In {labels}, {ties} of {pairs} pairs are ties, which name no winner.")
        if against := sum(row.reasons_not_favoring for row in rows):
            checked = sum(row.reasons_checked for row in rows)
            message = f"{against / checked:.1%} of reasons ({against} of {checked}) do not favour the winner."
            yield Finding("warning" if against > checked / 4 else "note", "reasons", f"In {labels}, {message}")
    for both in agreement:
        same = round((both.agreement or 0) * both.independent)
        if same < both.independent / 2 and _fair_chance(same, both.independent - same) < _FALSE_ALARM:
            message = f"{both.labels} and {both.other} agree on only {both.agreement:.0%} of the winners in {both.task}"
            yield Finding("warning", "agreement", f"{message}. Check that neither has a and b reversed.")


def _model_findings(models: Sequence[ModelTrust]) -> Iterator[Finding]:
    for trust in models:
        subject = f"In {trust.labels}, the model {trust.model}"
        first, second = trust.first_in_both_orders, trust.second_in_both_orders
        if abs(first - second) >= _SIDE_MARGIN * trust.pairs and _fair_chance(first, second) < _FALSE_ALARM:
            side = "first" if first > second else "second"
            habit = f"chose whichever clip came {side} in {max(first, second)} of {trust.pairs} pairs"
            yield Finding("warning", "model_side", f"{subject} {habit}. Those are stored as ties.")
        if not trust.agreement:
            message = f"{subject} shares no pair with a simulated teacher or with people, so nothing checks its labels."
            yield Finding("warning", "model_unchecked", message)
        for found in trust.agreement:
            if found.low <= 0.5:
                count = f"{found.same} of the {found.decided} pairs in which both name one"
                message = f"{subject} has the winner of {found.other} in {count}, which is not shown to beat chance."
                if not found.decided:
                    message = f"{subject} and {found.other} both name a winner in none of their {found.shared} pairs."
                yield Finding("warning", "model_chance", message)


def _span(shares: Iterable[float]) -> str:
    ordered = sorted(shares)
    low, high = f"{ordered[0]:.0%}", f"{ordered[-1]:.0%}"
    return high if low == high else f"{low[:-1]}-{high}"


def _where(cues: Sequence[Cue]) -> str:
    tasks, labels = (list(dict.fromkeys(names)) for names in ([c.task for c in cues], [c.labels for c in cues]))
    shown = ", ".join(tasks) if len(tasks) <= 6 else f"{len(tasks)} tasks"
    return f"in {shown} ({'label sets' if len(labels) > 1 else 'label set'} {', '.join(labels)})"

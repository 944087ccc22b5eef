"""Grouping remarks into aspects, and reading a new sentence by the groups."""

import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from annotators.grouping.models import MULTILINGUAL, Models
from annotators.grouping.remarks import (
    NEGATION,
    USUAL,
    VIRTUES,
    Predicate,
    Remark,
    has_foreign_letters,
    models_for,
    plainer,
    remarks_of,
)
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats

Signs = dict[str, int]
"""By aspect: 1 for more of it, and -1 for less."""
_Group = dict[Predicate, int]
"""Predicates on one topic. Those of opposite signs say opposite things."""
_NEAR, _BEHIND, _RELATED = 0.15, 0.1, 0.36
"""The least similarity to a group, how far it may be behind that to the nearest, and the least to score by."""
_JOIN, _CLOSE, _PLACE, _SURE = 0.13, 0.33, 0.17, 0.21
"""The least product of similarity and agreement: to merge two groups, to place a reason's remark before clustering and
after it, and to read a sentence to score by."""
_WITNESSES, _TRIED, _CLUSTERED = 3, 3, 300
"""How many members of each sign speak for a group, how many groups or names are tried, and how many of the commonest
predicates are clustered. The others are read by those."""
_NAMED, _COVERS = 0.6, 0.5
"""The least agreement of a group with its name, and the similarity at which it stands for a usual aspect."""
_FAULTY, _FAULT, _DOUBT = "has a problem", 0.6, 0.35
"""How far a remark must imply that, to be a complaint and to be possibly one."""
_SAME_TOPIC = 0.55
"""The similarity at which one word of a remark brings in a further aspect."""
_LEAST_PAIRS, _LEAST_ALONE = 5, 15
"""A direction that was learned from fewer could be backwards by chance. An aspect of one wording needs more."""
_WISH = re.compile(r"\b(?:should|ought|needs? to|wish|(?:could|would)(?:'ve| have| be))\b", re.IGNORECASE)
"""Such a reason says what one clip lacked, and not which."""


class Said(NamedTuple):
    """A reason, and the side that won wherever it was given, unless that varies."""

    text: str
    winner: str = ""


class UnclearError(PrefkitError):
    """A sentence cannot be read safely."""


def aspect_names(more: str, less: str) -> Signs:
    """Lists with commas, each name made one word. A ``ValueError`` says what is wrong with them."""
    signs = Signs()
    for sign, names in ((1, more), (-1, less)):
        listed = re.split(r"[,;、\n]|\sand\s", normalize("NFKC", names).casefold())
        for name in filter(None, ("_".join(name.split()) for name in listed)):
            if not re.fullmatch(r"\w[\w'-]{0,99}", name):
                raise ValueError(f"{name!r:.60} is no name for an aspect. Use words, with commas between aspects.")
            if signs.setdefault(name, sign) != sign:
                raise ValueError(f"{name} is under both more and less. Keep one.")
    return signs


def group_sentences(counts: Mapping[Said, int], known: Mapping[Said, Signs]) -> dict[Models, dict[Said, Signs]]:
    """What the winner had more or less of, by each reason. New aspects are made where none of the ``known`` fits."""
    models, found = models_for([said.text for said in (*counts, *known)]), dict[Models, dict[Said, Signs]]()
    own = {said: MULTILINGUAL if has_foreign_letters(said.text) else models for said in counts}
    for reader in dict.fromkeys([models, MULTILINGUAL]):  # A few foreign reasons join the groups of the rest.
        if theirs := {said: count for said, count in counts.items() if own[said] is reader}:
            found[reader] = _grouped(theirs, {**known, **found.get(models, {})}, reader)
    return found


def _grouped(counts: Mapping[Said, int], known: Mapping[Said, Signs], models: Models) -> dict[Said, Signs]:
    texts, common = [said.text for said in counts], Counter[Predicate]()
    remarks = dict(zip(counts, remarks_of(texts, models, (said.text for said in known)), strict=True))
    remarks |= {said: [] for said in counts if _WISH.search(said.text)}
    for said, count in sorted(counts.items()):
        common.update({remark.predicate: count for remark in remarks[said]})
    groups = _groups_of(known, models, set[str]().union(*known.values()))
    predicates = [predicate for predicate, _ in common.most_common()]
    groups |= {name: _usual(name, models) | groups.get(name, {}) for name in USUAL}
    places = _places(predicates, groups, models, _CLOSE)
    for predicate, (name, sign) in places.items():
        groups[name][predicate] = sign
    clusters = _clusters([each for each in predicates if each not in places][:_CLUSTERED], groups, models)
    for group in sorted(clusters, key=len, reverse=True):
        if len(group) <= _WITNESSES:
            places |= _places(list(group), groups, models)
        rest = {each: sign for each, sign in group.items() if each not in places}
        if sum(common[each] for each in rest) >= (_LEAST_PAIRS if len(rest) > 1 else _LEAST_ALONE):
            name, sign = _name(rest, models)
            groups.setdefault(name, {}).update({each: sign * own for each, own in rest.items()})
    places = {each: (name, sign) for name, group in groups.items() for each, sign in group.items()} | places
    places |= _places([each for each in predicates if each not in places], groups, models)
    found, faults = {}, _faults(itertools.chain(*remarks.values()), models)
    for said in counts:
        votes, placed = Counter[str](), [remark for remark in remarks[said] if remark.predicate in places]
        bare = {r: _bare_side(*places[r.predicate], faults[r.predicate]) for r in placed if not r.subject}
        if {*bare.values()} - {1} and {bare.get(remark) for remark in placed} != {-1}:
            bare = dict.fromkeys(bare, 0)  # "Jerky but quick" is about the winner, and "jerky and slow" is not.
        for remark in placed:
            name, sign = places[remark.predicate]
            votes[name] += sign * bare.get(remark, remark.side(said.winner))
        found[said] = {name: int(np.sign(vote)) for name, vote in votes.items() if vote}
    totals = Counter(name for said, signs in found.items() for name in signs for _ in range(counts[said]))
    kept = {name for name, total in totals.items() if total >= _LEAST_PAIRS}.union(*known.values())
    return {said: {name: signs[name] for name in signs if name in kept} for said, signs in found.items()}


def _faults(remarks: Iterable[Remark], models: Models) -> dict[Predicate, float]:
    """For those without a subject, how far each says that something is wrong."""
    bare = sorted({remark.predicate for remark in remarks if not remark.subject})
    return dict(zip(bare, models.agreements([(each.text, _FAULTY) for each in bare]), strict=True))


def _bare_side(name: str, sign: int, fault: float) -> int:
    """As ``Remark.side``, for one without a subject. "Jerky" is no reason to win, so it is about the loser."""
    if name in VIRTUES:
        return sign
    return -1 if fault > _FAULT and name not in USUAL else int(fault < _DOUBT)


def read_sentence(sentence: str, known: Mapping[Said, Signs], named: Container[str]) -> Signs:
    """The aspects of which ``sentence`` asks for more or less. An error says why not, unless every part is clear.

    Those that are ``named`` run the way that their names say. A mere key need not.
    """
    texts = [said.text for said in known]
    models = MULTILINGUAL if has_foreign_letters(sentence) else models_for(texts)
    (remarks,), found = remarks_of([sentence], models, texts), Signs()
    if not remarks:
        raise UnclearError(f"{sentence!r} names no quality.")
    if any(remark.subject in ("A", "B", "X", "?") for remark in remarks):
        raise UnclearError(f"{sentence!r} may ask for what it describes, or for the opposite.")
    for clause in re.split("[,;.]", plainer(sentence)):
        if any(NEGATION.search(a) and not NEGATION.search(b) for a, b in itertools.pairwise(clause.split(" and "))):
            raise UnclearError(f"In {sentence!r}, the negation may or may not go on past the 'and'.")
    groups, usual = _groups_of(known, models, named), {name: _usual(name, models) for name in USUAL}
    if not groups:
        raise UnclearError("No training reason could be read as a sentence.")
    for name in groups.keys() & usual.keys():  # More wordings.
        if abs(agreement := 1 if name in named else _agreements([(groups[name], usual[name])], models)[0]) > _NAMED:
            groups[name] = {each: int(np.sign(agreement)) * sign for each, sign in usual[name].items()} | groups[name]
    covered = np.max([_nearness([*group], usual.values(), models).mean(0) for group in groups.values()], 0) > _COVERS
    asked, unspoken = [remark.predicate for remark in remarks], itertools.compress(usual.values(), ~covered)
    places = _places(asked, groups, models, _SURE, wary=True)
    for remark, near in zip(remarks, _nearness(asked, [*groups.values(), *unspoken], models), strict=True):
        own = near[[*groups].index(places[remark.predicate][0])] if remark.predicate in places else 0
        # It may be far nearer to a usual aspect of which no reason spoke.
        if own < max(near.max() - _BEHIND, _RELATED):
            raise UnclearError(f"In {sentence!r}, no reason is clearly for or against {remark.predicate.text!r}.")
        for name, sign in (_further(remark.predicate, groups, models) | dict([places[remark.predicate]])).items():
            if found.setdefault(name, sign * remark.side("")) != sign * remark.side(""):
                raise UnclearError(f"{sentence!r} seems to ask for both more and less of {name}.")
    return found


def _further(asked: Predicate, groups: Mapping[str, _Group], models: Models) -> Signs:
    """The aspects that single words bring in, as in "slow smooth movements". "High" is mostly a degree."""
    words = [Predicate(asked.text, word) for word in asked.topic.split() if not word.startswith(("high", "low"))]
    if not words:
        return {}
    clear = itertools.compress(words, _nearness(words, groups.values(), models).max(1) > _SAME_TOPIC)
    return dict(_places([*clear], groups, models, 2 * _SURE, wary=True).values())


def _topics(predicates: Iterable[Predicate], models: Models) -> Floats:
    return models.topics([predicate.topic for predicate in predicates])


def _nearness(asked: Sequence[Predicate], groups: Iterable[_Group], models: Models) -> Floats:
    """(asked, groups) the mean similarity to the two nearest members."""
    topics = _topics(asked, models)
    return np.array([np.sort(topics @ _topics(group, models).T)[:, -2:].mean(1) for group in groups]).T


def _is_near(similarities: Floats) -> NDArray[np.bool_]:
    return similarities > np.maximum(similarities.max(1, keepdims=True) - _BEHIND, _NEAR)


def _needed(least: float, group: _Group) -> float:
    """A small group has too few witnesses to outvote a wrong one."""
    return least if len(group) > _WITNESSES else 2 * least


def _usual(name: str, models: Models) -> _Group:
    sides = zip((1, -1), USUAL[name], strict=True)
    return {remark.predicate: sign for sign, texts in sides for each in remarks_of(texts, models) for remark in each}


def _groups_of(known: Mapping[Said, Signs], models: Models, named: Container[str]) -> dict[str, _Group]:
    """Each aspect's. Of a reason that says several things, it takes the one that is most like the aspect's others.

    A remark without a subject may have been a complaint. It is left out where it looks like one, or would run against
    the aspect's name.
    """
    known = {said: signs for said, signs in known.items() if signs}
    remarks, groups = dict(zip(known, remarks_of([said.text for said in known], models), strict=True)), {}
    faults = _faults((r for said in known if known[said].keys() - USUAL.keys() for r in remarks[said]), models)
    centres = models.topics(names := list(dict.fromkeys(itertools.chain(*known.values()))))
    for name, centre in zip(names, centres, strict=True):
        own = {said: [r.predicate for r in remarks[said]] for said in known if name in known[said] and remarks[said]}
        votes, every = Counter[Predicate](), centre + _topics(itertools.chain(*own.values()), models).sum(0)
        for said, predicates in own.items():
            remark = remarks[said][(_topics(predicates, models) @ every).argmax()]
            if remark.subject or name in USUAL or faults[remark.predicate] < _DOUBT:
                votes[remark.predicate] += known[said][name] * remark.side(said.winner)
        groups[name] = group = {predicate: int(np.sign(vote)) for predicate, vote in votes.items() if vote}
        if name in named:
            title = Predicate(name.replace("_", " "), name.replace("_", " "))
            anchor, sign = next(iter(_usual(name, models).items())) if name in USUAL else (title, 1)
            agreements = sign * models.agreements([(each.text, anchor.text) for each in group])
            groups[name] = {e: s for (e, s), a in zip(group.items(), agreements, strict=True) if s * a > -_DOUBT}
            groups[name][anchor] = sign
    return {name: group for name, group in groups.items() if group}


def _places(
    asked: Sequence[Predicate],
    groups: Mapping[str, _Group],
    models: Models,
    least: float = _PLACE,
    *,
    wary: bool = False,
) -> dict[Predicate, tuple[str, int]]:
    """The nearest group that each predicate is clearly for or against, if there is one."""
    if not (asked and groups):
        return {}
    names, near = list(groups), _nearness(asked, groups.values(), models)
    places = {each: (name, group[each]) for name, group in groups.items() for each in asked if each in group}
    is_near = _is_near(near)
    for choices in np.argsort(-near).T[:_TRIED]:
        rows = [n for n, each in enumerate(asked) if each not in places and is_near[n, choices[n]]]
        agreements = _agreements([({asked[n]: 1}, groups[names[choices[n]]]) for n in rows], models, wary=wary)
        for n, agreement in zip(rows, agreements, strict=True):
            if abs(agreement) * near[n, choices[n]] > (least if wary else _needed(least, groups[names[choices[n]]])):
                places[asked[n]] = names[choices[n]], int(np.sign(agreement))
    return places


def _agreements(asked: Sequence[tuple[_Group, _Group]], models: Models, *, wary: bool = False) -> list[float]:
    """From -1 to 1, how far each first group says what the second does, by the members that are nearest each other."""

    def witnesses(group: _Group, other: _Group, count: int) -> list[Predicate]:
        near = _topics(group, models) @ _topics(other, models).mean(0)
        ranked = [each for _, each in sorted(zip(-near, group, strict=True))]
        return [each for sign in (1, -1) for each in [each for each in ranked if group[each] == sign][:count]]

    pairs = [list(itertools.product(witnesses(g, h, 1), witnesses(h, g, _WITNESSES))) for g, h in asked]
    margins = models.agreements(texts := [(a.text, b.text) for each in pairs for a, b in each])
    if wary:  # The judge also finds contradictions between remarks that only differ. A real one holds both ways.
        margins = np.maximum(margins, models.agreements([(b, a) for a, b in texts]).clip(max=0))
    found = iter(margins)
    return [np.mean([g[a] * h[b] * next(found) for a, b in own]) for (g, h), own in zip(asked, pairs, strict=True)]


def _clusters(predicates: Sequence[Predicate], named: Mapping[str, _Group], models: Models) -> list[_Group]:
    """In each round the nearest groups pair off, and merge if they clearly agree or clearly disagree.

    The ``named`` ones grow in place, and never merge with each other. The others are returned.
    """
    groups, tried = [{each: 1} for each in predicates], set[tuple[Predicate, ...]]()
    while groups:
        every = [*sorted(groups, key=len), *named.values()]
        means = np.array([_topics(group, models).mean(0) for group in every])
        near, busy, chosen = means[: len(groups)] @ means.T, set[int](), {}
        for i, j in sorted(np.argwhere(_is_near(np.triu(near, 1))).tolist(), key=lambda each: -near[*each]):
            if (key := (*every[i], *every[j])) not in tried:
                if not busy & {i, j}:
                    chosen[i, j] = every[i], every[j]
                    tried.add(key)
                busy |= {i, j} if j < len(groups) else {i}
        if not chosen:
            break
        for (place, (small, large)), agreement in zip(
            chosen.items(), _agreements([*chosen.values()], models), strict=True
        ):
            if abs(agreement) * near[place] > _needed(_JOIN, large):
                large.update({each: int(np.sign(agreement)) * sign for each, sign in small.items()})
                groups.remove(small)
    return groups


def _name(group: _Group, models: Models) -> tuple[str, int]:
    """The most typical word of a group that is clearly on one side of it, or else its most typical member."""
    centre, words = _topics(group, models).mean(0), sorted({word for each in group for word in each.topic.split()})
    for word in [words[n] for n in np.argsort(-models.topics(words) @ centre)[:_TRIED]]:
        if abs(agreement := _agreements([({Predicate(word, word): 1}, group)], models)[0]) > _NAMED:
            return word, int(np.sign(agreement))
    typical = list(group)[(_topics(group, models) @ centre).argmax()]
    return typical.text.replace(" ", "_")[:100], group[typical]

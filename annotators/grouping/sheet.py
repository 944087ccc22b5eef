"""``pref-gen reasons``: a label set's groups, as they are stored and as a sheet to correct."""

import csv
import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from annotators.blank_sheets import write_keeping
from annotators.grouping.contradictions import contradicted
from annotators.grouping.groups import Said, Signs, aspect_names, group_sentences
from annotators.label_sets import Source, edit_labels, open_folder
from annotators.questions import reason_digest, stored_pairs
from annotators.tables import Table
from data_cards import Dataset, Pair, PrefkitError
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.files import check_writable
from data_cards.base.text import escape_cell
from data_cards.format.manifest import CORRECTED, ReasonGroup

_COLUMNS = ("pair_id", "more", "less", "pairs", "reason")
_SIDE = re.compile(r"\b(?:a(?! (?:bit|lot|little)\b)|b|left|right|first|second)\b", re.IGNORECASE)


@dataclass(frozen=True)
class GroupedReason:
    text: str
    pairs: int
    """How many pairs have it."""
    aspects: Signs
    """1 for each of which the winner had more, and -1 for less. Empty if the reason is in no group."""


def free_reasons(pairs: Iterable[Pair]) -> dict[Said, list[Pair]]:
    """Those without a ``reason_key``, each with its pairs."""
    by_text: dict[str, list[Pair]] = {}
    for pair in pairs:
        if pair.reason and pair.label != 0.5 and not pair.reason_key:
            by_text.setdefault(pair.reason, []).append(pair)
    return {Said(t, own[0].choice if len({p.choice for p in own}) == 1 else ""): own for t, own in by_text.items()}


def groups_for(dataset: Dataset, free: Mapping[Said, list[Pair]]) -> dict[Said, Signs]:
    """The stored groups of ``free_reasons``, and the local models' for the rest. Nothing is written."""
    known = _stored(dataset, free)
    if len(known) == len(free):
        return known
    notice("To check and keep the groups of these reasons, run pref-gen reasons.")
    return known | dict(ChainMap(*_local_groups(dataset, free, known).values()))


def _local_groups(
    dataset: Dataset, free: Mapping[Said, list[Pair]], known: Mapping[Said, Signs]
) -> dict[str, dict[Said, Signs]]:
    """Those of the reasons that are not ``known``, by the model that read them."""
    new = {said: len(pairs) for said, pairs in free.items() if said not in known}
    notice(f"Grouping {len(new):,} free-text reasons.")
    found = {models.judge: groups for models, groups in group_sentences(new, known).items()}
    if wrong := contradicted(dataset, free, {**known, **ChainMap(*found.values())}) & new.keys():
        listed = ", ".join(f"{said.text!r:.40}" for said in sorted(wrong)[:5])
        notice(f"{len(wrong)} are left in no group, since their winners go against those of like reasons: {listed}.")
    return {by: {said: {} if said in wrong else own[said] for said in own} for by, own in found.items()}


def group_reasons(
    source: Source,
    labels: str,
    *,
    out: str | os.PathLike[str] | None = None,
    corrections: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    endpoint: str | None = None,
    model: str | None = None,
    overwrite: bool = False,
) -> list[GroupedReason]:
    """Group the reasons that people wrote into aspects, store the groups, and write them as a sheet to ``out``.

    ``corrections`` is such a sheet, edited. ``endpoint`` and ``model`` name a chat server, in place of local models.
    Reasons that are grouped already stay so. With ``overwrite``, only the corrected ones do.
    """
    dataset, sheet = open_folder(source), Path(out).expanduser() if out else None
    free = free_reasons(row.pair for row in stored_pairs(dataset, dataset.label_set(labels)).values())
    if not free:
        raise PrefkitError(f"No reason in {labels!r} is free text: it has none, or all have keys. Check --labels.")
    if (endpoint is None) != (model is None):
        raise PrefkitError("A chat server needs both --endpoint and --model. For the local models, give neither.")
    if sheet:
        _check_sheet(sheet)
    if corrections is not None:
        dataset = _store(dataset, _corrected(Path(corrections), encoding, free, _stored(dataset, free)), CORRECTED)
    known = _stored(dataset, free, only_corrected=overwrite)
    new = [said for said in free if said not in known]
    if new and endpoint and model:
        from annotators.grouping.server import served_groups
        from annotators.teachers.vlm.chat import public_name

        for found in served_groups(new, known, endpoint, model):  # Each reply may have been paid for.
            dataset = _store(dataset, found, public_name(model))
    elif new:
        for by, found in _local_groups(dataset, free, known).items():
            dataset = _store(dataset, found, by)
    groups = _stored(dataset, free)
    order = sorted(free, key=lambda said: (not groups[said], sorted(groups[said].items()), -len(free[said])))
    if sheet:
        writer = csv.writer(text := io.StringIO(newline=""))
        writer.writerow(_COLUMNS)
        for said in order:
            more, less = (", ".join(name for name, own in groups[said].items() if own == sign) for sign in (1, -1))
            writer.writerow([free[said][0].pair_id, *map(escape_cell, (more, less, str(len(free[said])), said.text))])
        write_keeping(sheet, text.getvalue().encode("utf-8-sig"), overwrite=True)
    return [GroupedReason(said.text, len(free[said]), groups[said]) for said in order]


def _check_sheet(path: Path) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise PrefkitError(f"--out should name a CSV file, such as {path.stem}.csv.")
    check_writable(path.parent)


def _digest(said: Said) -> str:
    """What "A is slower" says of the winner depends on who won."""
    return reason_digest(f"{said.text}\0{said.winner}" if _SIDE.search(said.text) else said.text)


def _stored(dataset: Dataset, free: Iterable[Said], *, only_corrected: bool = False) -> dict[Said, Signs]:
    found = {said: dataset.manifest.reason_groups.get(_digest(said)) for said in free}
    return {said: dict(g.aspects) for said, g in found.items() if g and (g.by == CORRECTED or not only_corrected)}


def _store(dataset: Dataset, groups: Mapping[Said, Signs], by: str) -> Dataset:
    with edit_labels(dataset) as draft:
        for said, signs in groups.items():
            draft.manifest.reason_groups[_digest(said)] = ReasonGroup.model_validate({"aspects": signs, "by": by})
    return draft.dataset


def _letters(text: str) -> list[str]:
    return re.findall(r"\w", normalize("NFKC", text).casefold())


def _corrected(
    path: Path, encoding: str | None, free: Mapping[Said, list[Pair]], stored: Mapping[Said, Signs]
) -> dict[Said, Signs]:
    """The rows that differ from what is stored."""
    table = Table(path, {name: name for name in _COLUMNS[1:]}, encoding, limits.SHEET_GB)
    by_id, changed = {pair.pair_id: said for said in free for pair in free[said]}, {}
    for pair_id, row in table.with_pair_ids(by_id):
        if missing := {"more", "less", "reason"} - table.found:
            raise PrefkitError(f"{path} has no column {min(missing)}. Edit the sheet that pref-gen reasons writes.")
        with table.checking(row):
            try:
                signs = aspect_names(row.cells["more"], row.cells["less"])
            except ValueError as error:
                raise PrefkitError(str(error)) from None
            if signs != stored.get(said := by_id[pair_id]):
                changed[said] = signs
                if _letters(row.cells["reason"]) != _letters(said.text):
                    raise PrefkitError(f"This pair's reason is {said.text!r:.60}. Edit only more and less.")
    table.check()
    return changed

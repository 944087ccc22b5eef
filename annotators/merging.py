"""``pref-gen merge``: several label sets as one, with the votes behind each label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from annotators.label_sets import Source, add_label_set, check_new_name, open_folder
from annotators.questions import Question, mean_label, merged, stored_pairs
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.records import choice_of
from data_cards.store.reader import Dataset

_Votes = Mapping[str, Question]
"""One pair's rows, by label set."""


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
    pairs: dict[str, dict[str, Question]] = defaultdict(dict)
    for voter in names:
        for pair_id, row in stored_pairs(dataset, voter).items():
            pairs[pair_id][voter] = row
    agreement = {voter: _agreement(voter, list(pairs.values())) for voter in names}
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
    weighed = (dataset.manifest.label_sets[voter].settings.get("aspects", ()) for voter in settings["merged"])
    if aspects := list(dict.fromkeys(chain(*weighed))):  # Its reasons are in their words, which decides the encoder.
        settings["aspects"] = aspects
    info = LabelSetInfo(origin="merge", annotator=", ".join(settings["merged"]), settings=settings)
    return add_label_set(dataset, name, info, [merged(name, list(votes.values())) for votes in pairs.values()])


def _agreement(voter: str, pairs: Sequence[_Votes]) -> dict[str, Any]:
    """With the mean of the *other* sets, on the pairs where both name a winner."""
    own, same = [votes for votes in pairs if voter in votes], []
    for votes in own:
        others = [row.pair.label for name, row in votes.items() if name != voter]
        sides = votes[voter].pair.choice, choice_of(mean_label(others or [0.5]))
        if "tie" not in sides:
            same.append(sides[0] == sides[1])
    return {"pairs": len(own), "compared": len(same), "agreement": round(fmean(same), 4) if same else None}

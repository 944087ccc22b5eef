"""How far a model's labels can be trusted: its agreement with other judges, and its bias toward a side."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from data_cards.audit.counts import shared_votes
from data_cards.audit.evidence import Judged
from data_cards.audit.report import ModelAgreement, ModelTrust
from data_cards.format.manifest import MODEL_ANNOTATOR, LabelSetInfo

_Rows = tuple[str, str]
"""A label set, and the model whose rows in it are meant. A set that extends another holds other judges' rows too."""


class TrustCounter:
    """Takes one task at a time, and gives figures over all of them."""

    def __init__(self, label_sets: Mapping[str, LabelSetInfo]) -> None:
        # A copy would count its labels twice, and a merged set may hold the model's own votes.
        self._sets = {name: info for name, info in label_sets.items() if not info.keeps_labels}
        judges = {name: info for name, info in self._sets.items() if info.origin in ("teacher", "people", "import")}
        # Disputed pairs are no fair sample.
        self._judges = [name for name, info in judges.items() if not info.settings.get("disagree")]
        self._votes: dict[_Rows, Counter[tuple[float, ...]]] = defaultdict(Counter)
        self._shared: dict[_Rows, dict[str, Counter[tuple[int, int]]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, judged: Mapping[str, Sequence[Judged]]) -> None:
        """``judged`` is by label set."""
        models: dict[_Rows, list[Judged]] = defaultdict(list)
        for labels in self._sets:
            for item in filter(_by_model, judged[labels]):
                models[labels, item.pair.annotator.removeprefix(MODEL_ANNOTATOR)].append(item)
        for rows, ours in models.items():
            self._votes[rows].update(tuple(item.pair.votes or ()) for item in ours)
            for other in self._judges:
                theirs = [item for item in judged[other] if not _by_model(item)]
                self._shared[rows][other].update(shared_votes(ours, theirs))

    def results(self) -> Iterator[ModelTrust]:
        for rows, votes in self._votes.items():
            # Each pair's votes are for a: with a shown first, and with b shown first.
            yield ModelTrust(
                *rows,
                pairs=votes.total(),
                same_in_both_orders=sum(count for (one, two), count in votes.items() if one == two),
                first_in_both_orders=votes[1, 0],
                second_in_both_orders=votes[0, 1],
                chose_first=sum(count * ((one == 1) + (two == 0)) for (one, two), count in votes.items()),
                chose_second=sum(count * ((one == 0) + (two == 1)) for (one, two), count in votes.items()),
                agreement=[_agreement(other, sides) for other, sides in self._shared[rows].items() if sides],
            )


def _by_model(item: Judged) -> bool:
    return item.pair.annotator.startswith(MODEL_ANNOTATOR) and len(item.pair.votes or ()) == 2


def _agreement(other: str, sides: Counter[tuple[int, int]]) -> ModelAgreement:
    from scipy.stats import binomtest  # Slow to import, and most datasets have no model's labels.

    same = sides[1, 1] + sides[-1, -1]
    decided = same + sides[1, -1] + sides[-1, 1]
    low, high = map(float, binomtest(same, decided).proportion_ci()) if decided else (0.0, 1.0)
    return ModelAgreement(other, sides.total(), decided, same, low, high)

"""What the end of an episode is worth, in a learned reward's own units.

A constant added to a reward changes no comparison of equal lengths, yet it decides whether an agent tries to end its
episode early. So an ending has a *worth*: the reward of each step that would have followed it.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from data_cards.format.records import Episode, Floats, Pair

Ending = Literal["good", "bad"]
_KINDS = {True: "success", False: "failure", None: "unflagged"}
"""By success flag. The worth of unflagged endings also stands in for a kind that has none of its own."""
_VOTED = "voted"
"""An unflagged ending that labels merely call good or bad. A success flag overrules it."""
_MARGIN = 0.1
"""How far a good ending lies above the best step, and a bad one below the worst, as a share of their distance."""
_CANDIDATES = 101
_TELLING = 0.4
"""In nats: how much likelier the labels must be at one worth than at another. One sure label gives 0.69 or more."""


def comparisons(pairs: Sequence[Pair], episodes: Sequence[Episode], *, summed: bool) -> list[Pair]:
    """The pairs that are evidence about endings: one side alone terminates, or sums of unequal lengths are compared."""
    by_id = {episode.episode_id: episode for episode in episodes}
    return [pair for pair in pairs if (summed and pair.length_b) or sum(_terminates(pair, by_id)) == 1]


def ending_worths(
    pairs: Sequence[Pair], episodes: Sequence[Episode], rewards: Mapping[str, Floats], *, summed: bool
) -> dict[str, float]:
    """The worth of each kind of ending that there is evidence on. ``rewards`` must cover the :func:`comparisons`.

    Labels that compare sums of unequal lengths count first, then success flags, and then any other labels.
    """
    by_id, pairs = {e.episode_id: e for e in episodes}, comparisons(pairs, episodes, summed=summed)
    living = np.concatenate([each[: max(len(each) - bool(by_id[n].terminated), 1)] for n, each in rewards.items()])
    bad, good = _beyond(living, good=False), _beyond(living, good=True)
    if summed and any(pair.length_b for pair in pairs):  # The reward was fitted as if an ending were worth 0.
        bad, good = min(bad, 0), max(good, 0)
    worths = {}
    for success, kind in _KINDS.items():
        unequal = [pair for pair in pairs if summed and pair.length_b and _shorter_flag(pair, by_id) == success]
        worth = _likeliest(unequal, rewards, np.linspace(bad, good, _CANDIDATES))
        if worth is None and any(e.terminated and e.success == success for e in episodes):
            is_good, kind = (_verdict(pairs, by_id, rewards), _VOTED) if success is None else (success, kind)
            worth = None if is_good is None else good if is_good else bad
        if worth is not None:
            worths[kind] = worth
    return worths


def worth_of(
    worths: Mapping[str, float], success: bool | None, ending: Ending | None, plain: Floats, steered: Floats
) -> float | None:
    """The worth of an ending whose flag is ``success``, or which the user calls ``ending``. ``None`` if unknown.

    ``worths`` are in the units of the rewards ``plain``, and the result in those of ``steered``, of the same steps.
    """
    if ending is not None:
        return _beyond(steered, good=ending == "good")
    worth = worths.get(_KINDS[success], worths.get(_KINDS[None]))
    if worth is None and success is None:
        worth = worths.get(_VOTED)
    if worth is None:
        return None if success is None else _beyond(steered, good=success)
    added = steered - plain  # Steering must not make a bad ending better than the steps, or a good one worse.
    return worth + float(added.max() if worth > np.median(plain) else added.min())


def _beyond(rewards: Floats, *, good: bool) -> float:
    margin = _MARGIN * float(np.ptp(rewards) or 1)
    return float(rewards.max()) + margin if good else float(rewards.min()) - margin


def _terminates(pair: Pair, episodes: Mapping[str, Episode]) -> list[bool]:
    return [bool(episodes[name].terminated) and at + n == len(episodes[name]) for name, at, n in pair.spans]


def _shorter_flag(pair: Pair, episodes: Mapping[str, Episode]) -> bool | None:
    name, start, length = min(pair.spans, key=lambda span: span[2])
    episode = episodes[name]
    return episode.success if episode.terminated and start + length == len(episode) else None


def _likeliest(pairs: Sequence[Pair], rewards: Mapping[str, Floats], candidates: Floats) -> float | None:
    """The worth that best explains the labels, when the shorter side earns it for each step that it lacks."""
    if not pairs:
        return None
    from scipy.special import log_expit  # Only training needs SciPy.

    sums = np.array([[rewards[name][at : at + n].sum(dtype=float) for name, at, n in pair.spans] for pair in pairs])
    lacking, labels = np.diff([pair.lengths for pair in pairs]), np.array([[pair.label] for pair in pairs])
    logits = lacking * candidates - np.diff(sums)
    fits = (labels * log_expit(logits) + (1 - labels) * log_expit(-logits)).sum(0)
    return float(candidates[fits.argmax()]) if np.ptp(fits) > _TELLING else None


def _verdict(pairs: Sequence[Pair], episodes: Mapping[str, Episode], rewards: Mapping[str, Floats]) -> bool | None:
    """Whether a segment with an unflagged ending beats one that goes on two times in three, or loses as often."""
    votes, by_steps, computed = [], [], True
    for pair in pairs:
        a, b = _terminates(pair, episodes)
        if a != b and episodes[pair.episode_a if a else pair.episode_b].success is None:
            means = [rewards[name][at : at + max(n - 1, 1)].mean() for name, at, n in pair.spans]
            votes.append((pair.label - 0.5) * (a - b))
            by_steps.append((pair.label - 0.5) * np.sign(means[0] - means[1]))
            computed = computed and pair.score_a is not None and not pair.from_grades
    lead = sum(votes)
    if not lead or 3 * abs(lead) < sum(map(abs, votes)):  # Some of these endings may be goals, and some crashes.
        return None
    # A formula sees nothing past a segment, so it may prefer a crash for the speed that led to it.
    if computed and (sum(by_steps) >= lead if lead > 0 else sum(by_steps) > -lead):
        return None
    return lead > 0

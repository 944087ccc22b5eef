"""Simulated teachers: by return, by regret, by nearness to the expert, and with B-Pref's flaws.

Regret measures a segment against what the expert would have earned from the same states. Success is absorbing: from
the step that reaches it, every reward counts as the task's maximum.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from annotators.segments import Segment, Segments, whole_episodes
from annotators.settings import value_spacing
from annotators.teachers.teacher import Judgment, Rule, by_scores
from data_cards import Dataset, PrefkitError
from data_cards.base.console import notice
from data_cards.format.records import Floats

REGRET_TEACHERS = ("regret", "policy-regret")
Experts = Callable[[str], Callable[[Floats], Floats]]
"""From a task's name, the function that gives its expert's action for an observation."""
Values = Callable[[str, str, Mapping[str, Collection[int]]], Mapping[str, Mapping[int, float]]]
"""From a split, a task and the steps that are wanted of each episode, by its id: the expert's value at each."""
_DECIMALS = 6
"""Scores are rounded, so that two solved segments tie instead of differing by rounding error."""


def negative_regret(segment: Segment) -> float:
    """CPL's model of the judge: Σ γᵗ r + γᴴ V(end) − V(start)."""
    rewards, values, discount = _ingredients(segment)
    earned = rewards[segment.start : segment.stop] @ discount ** np.arange(segment.length)
    return round(float(earned + discount**segment.length * values[segment.stop] - values[segment.start]), _DECIMALS)


def negative_policy_regret(segment: Segment) -> float:
    """PPL's model of the judge, Q^b − V*: the mean of G_t − V(s_t) over the segment's measured steps.

    G_t is the episode's own discounted return from t, with its last reward continued past the cut.
    """
    rewards, values, discount = _ingredients(segment)
    gaps = []
    for step in (step for step in values if segment.start <= step < segment.stop):
        left = len(rewards) - step
        tail = discount**left * rewards[-1] / (1 - discount)
        gaps.append(rewards[step:] @ discount ** np.arange(left) + tail - values[step])
    return round(float(np.mean(gaps)), _DECIMALS)


def with_values(split: str, task: str, queries: Sequence[Segments], values: Values) -> list[Segments]:
    """``queries``, with values measured for each segment whose episode has none."""

    def steps(segment: Segment) -> range:
        return range(segment.start, segment.stop + 1, value_spacing(segment.length))

    wanted: dict[str, set[int]] = defaultdict(set)
    for segment in (segment for query in queries for segment in query if segment.episode.values is None):
        wanted[segment.episode.episode_id].update(steps(segment))
    found = values(split, task, wanted) if wanted else {}

    def valued(segment: Segment) -> Segment:
        if (episode := segment.episode).values is not None:
            return segment
        own = np.array([found[episode.episode_id][step] for step in steps(segment)], np.float32)
        return replace(segment, episode=replace(episode, value_steps=np.array(steps(segment)), values=own))

    return [(valued(a), valued(b)) for a, b in queries]


def _ingredients(segment: Segment) -> tuple[Floats, dict[int, float], float]:
    """The episode's absorbing rewards, the expert's value by step, and the discount."""
    episode, task = segment.episode, segment.task_info
    if episode.rewards is None or episode.values is None or episode.value_steps is None:
        raise PrefkitError(
            f"The episodes of {episode.task} have no expert values, which regret needs. "
            "Use --teacher oracle, or in Python pass values=datagen.values_of(dataset) to annotate."
        )
    if task.max_reward is None or task.value_discount is None:
        raise PrefkitError(f"Regret needs max_reward and value_discount, which the manifest lacks for {episode.task}.")
    values = dict(zip(episode.value_steps.tolist(), episode.values.tolist(), strict=True))
    if segment.start not in values or segment.stop not in values:
        raise PrefkitError(
            f"Regret needs segments that start and end where values were measured ({list(values)}), "
            f"not steps {segment.start} to {segment.stop}."
        )
    rewards = episode.rewards.astype(np.float64)
    if episode.success_step is not None:
        rewards[episode.success_step :] = task.max_reward
    return rewards, values, task.value_discount


def segment_return(segment: Segment) -> float:
    return float(segment.rewards.sum())


EXACT_TEACHERS: dict[str, Rule] = {
    "oracle": lambda a, b, rng: by_scores(segment_return(a), segment_return(b)),
    "regret": lambda a, b, rng: by_scores(negative_regret(a), negative_regret(b)),
    "policy-regret": lambda a, b, rng: by_scores(negative_policy_regret(a), negative_policy_regret(b)),
}
"""The teachers that have no parameters and make no mistakes."""


def advantage_teacher(expert: Callable[[Floats], Floats]) -> Rule:
    """Scores by −Σ |a − expert(s)|². No real judge knows the expert's actions, so it is only a reference."""
    errors: dict[str, Floats] = {}  # The expert is asked once about each step of an episode.

    def score(segment: Segment) -> float:
        episode = segment.episode
        if episode.episode_id not in errors:
            wanted = np.array(list(map(expert, episode.observations[: len(episode)].astype(np.float64))), float)
            if wanted.shape != episode.actions.shape or not np.isfinite(wanted).all():
                raise PrefkitError(
                    f"The expert of {episode.task} should give {episode.actions.shape[1]} finite numbers for each "
                    f"observation, and does not in episode {episode.episode_id}."
                )
            errors[episode.episode_id] = np.square(episode.actions - wanted).sum(-1)
        return -float(errors[episode.episode_id][segment.start : segment.stop].sum())

    return lambda a, b, rng: by_scores(score(a), score(b))


@dataclass(frozen=True)
class ImperfectTeacher:
    """The oracle with the flaws of B-Pref (Lee et al., 2021). In order: skip, mark a tie, discount, choose, flip.

    Skips and ties go by undiscounted returns, and a tie is never flipped. The scores are the discounted returns.
    """

    mean_reward: float
    """The task's mean reward per step. Thresholds are shares of the return that this gives a segment."""
    beta: float | None = None
    """Rationality of a Bradley–Terry draw. With ``None``, the higher score wins."""
    discount: float = 1.0
    mistake_rate: float = 0.0
    skip_threshold: float | None = None
    equal_threshold: float = 0.0

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        return_a, return_b = segment_return(a), segment_return(b)
        average_a, average_b = self.mean_reward * a.length, self.mean_reward * b.length
        # As in B-Pref, a threshold that is not above zero skips nothing.
        share = self.skip_threshold or 0
        if share * self.mean_reward > 0 and return_a <= share * average_a and return_b <= share * average_b:
            return None
        score_a, score_b = (float((s.rewards * self.discount ** np.arange(s.length)[::-1]).sum()) for s in (a, b))
        # Where rewards are costs the average is negative, and its size is still the scale of a difference.
        if abs(return_a - return_b) < self.equal_threshold * abs(average_a + average_b) / 2:
            return Judgment(0.5, score_a, score_b)
        noise, slip = rng.logistic(), rng.random()
        label = by_scores(score_a, score_b).label
        if self.beta is not None:
            label = float(self.beta * (score_a - score_b) > noise)
        return Judgment(1 - label if slip < self.mistake_rate else label, score_a, score_b)


def imperfect_teacher(dataset: Dataset, task: str, flaws: Mapping[str, float]) -> Rule:
    """The thresholds come from one split, so that a task has the same ones in all."""
    episodes = list(whole_episodes(dataset, task, ["rewards"]))
    mean_reward = sum(map(segment_return, episodes)) / sum(episode.length for episode in episodes)
    if flaws.get("skip_threshold") and mean_reward <= 0:
        notice(f"warning: no pair of {task} is skipped. As in B-Pref, skipping needs a mean return above zero.")
    return ImperfectTeacher(mean_reward, **flaws)

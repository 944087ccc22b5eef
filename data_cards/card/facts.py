"""The numbers on a card that come from its episodes, counted one shard at a time."""

from collections import defaultdict
from dataclasses import dataclass, field

from data_cards.card.regret import has_second_values
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import VALUE_HORIZON, Episode
from data_cards.store.reader import Dataset


@dataclass
class PolicyRecord:
    episodes: int = 0
    successes: list[bool] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)


@dataclass
class ExpertRecord:
    """The expert's values in the states where the task was not yet solved."""

    states: int = 0
    failed: int = 0
    """Those too low for any success within ``VALUE_HORIZON``. A failure that earns much reward is not among them."""
    below_half: int = 0
    """Those under half of a solved state's value."""


@dataclass
class Facts:
    policies: dict[tuple[str, str], PolicyRecord]
    """By task and policy."""
    experts: dict[str, ExpertRecord]
    """By task."""
    measured_twice: dict[str, Episode]
    """The episodes that have second values, by id."""


def gather_facts(dataset: Dataset) -> Facts:
    policies: dict[tuple[str, str], PolicyRecord] = defaultdict(PolicyRecord)
    experts: dict[str, ExpertRecord] = defaultdict(ExpertRecord)
    twice = {}
    for split in dataset.splits:
        if split == "test_swapped" and "validation" in dataset.splits:
            continue  # Twins would count the same rollouts twice.
        for episode in dataset.iter_episodes(split, arrays=["rewards", "value_steps", "values"]):
            record = policies[episode.task, episode.policy]
            record.episodes += 1
            if episode.success is not None:
                record.successes.append(episode.success)
            if episode.rewards is not None:
                record.returns.append(float(episode.rewards.sum(dtype=float)))
            _count_values(experts[episode.task], episode, dataset.manifest.tasks[episode.task])
            if has_second_values(episode):
                twice[episode.episode_id] = episode
    return Facts(dict(policies), {task: record for task, record in experts.items() if record.states}, twice)


def _count_values(record: ExpertRecord, episode: Episode, task: TaskInfo) -> None:
    discount = task.value_discount
    if episode.values is None or episode.value_steps is None or not task.max_reward or not discount or discount >= 1:
        return
    solved = task.max_reward / (1 - discount)
    last = len(episode) if episode.success_step is None else episode.success_step
    values = episode.values[episode.value_steps <= last]
    record.states += len(values)
    record.failed += int((values < solved * discount**VALUE_HORIZON).sum())
    record.below_half += int((values < solved / 2).sum())

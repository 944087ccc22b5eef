"""The rewards that a critic learns from: given or fitted, steered by ``--prefer``, and with terminations valued."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
from trainer.core.loop import Adam, Phase, seeded, train_step
from trainer.core.networks import REWARDS, Ensemble, Standardize
from trainer.core.steps import PairSampler, joined
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner
from trainer.policies.settings import TRUE_REWARD, RewardedSettings, ShapingSettings
from trainer.rewards.endings import comparisons, ending_worths, worth_of
from trainer.rewards.losses import bradley_terry
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.reasons import asked_for, bearings, known_reasons

_REWARD_SPREAD = 0.1
"""At a spread of 1, the noise of IQL's critics drives its weights, and the policy ends below its clone."""
_MOST_AFTER = 100
"""The most steps after a termination that count in the rewards' mean and spread."""
_MEMBERS, _WIDTH, _PAIRS, _SEGMENT_SAMPLES = 2, 32, 32, 8
_STEPS, _RATE, _DECAY, _INPUT_NOISE, _SPARSITY = 120, 1e-2, 1.0, 0.3, 1.0
_FEWEST_ANSWERS = 5
_BLOCK, _SAMPLE, _LIMIT = 4096, 20_000, 4.0
_UNKNOWN_ENDING = (
    "Episodes of {} terminate, and no label or success flag says whether that is good. "
    "Start a new run with --ending good if they reach a goal, or --ending bad if they fail."
)


def given_rewards(settings: RewardedSettings, learner: Learner, dataset: Dataset, discount: float) -> Tensor | None:
    """(N,) from ``--reward``. Without it, ``None``: what is wrong is then refused before a reward is fitted."""
    task, steps = learner.task, learner.experience.steps
    if not settings.reward:
        unsaid = not settings.ending and any(each.terminated and each.success is None for each in steps.episodes)
        if unsaid and not comparisons(learner.pairs.pairs, steps.episodes, summed=learner.pairs.summed):
            raise PrefkitError(_UNKNOWN_ENDING.format(task))
        read_preference(learner, dataset, settings.prefer)
        return None
    if settings.reward == TRUE_REWARD:
        rewards = steps.column("rewards")
        return _with_endings(settings, learner, {"unflagged": 0}, rewards, rewards, discount)
    split = next(split for split in dataset.splits if task in dataset.tasks(split))

    def relabel(model: RewardModel) -> Tensor:
        by_id = model.step_rewards(dataset, task, split=split)
        return steps.column("rewards", lambda episode: by_id[episode.episode_id])

    model = load_reward(settings.reward)
    steered = model if settings.prefer is None else model.preferring(settings.prefer, settings.prefer_weight)
    plain = rewards = relabel(steered)
    if steered is not model and any(episode.terminated for episode in steps.episodes):
        plain = relabel(steered.unsteered())
    return _with_endings(settings, learner, model.ending_worths(task), plain, rewards, discount)


def fitted_rewards(settings: ShapingSettings, learner: Learner, rewards: Tensor, discount: float) -> Tensor:
    """(N,) from ``rewards`` that were fitted to the learner's pairs, for which any sentence has been read."""
    steps, pairs, worths, steered = learner.experience.steps, learner.pairs, {}, rewards
    if settings.prefer is not None:
        added = _preference_rewards(learner).to(rewards)
        steered = rewards + settings.prefer_weight * rewards.std(correction=0) * added
    if any(episode.terminated for episode in steps.episodes):
        by_id = {name: rewards[rows.start : rows.stop].cpu().numpy() for name, rows in steps.rows.items()}
        worths = ending_worths(pairs.pairs, steps.episodes, by_id, summed=pairs.summed)
    return _with_endings(settings, learner, worths, rewards, steered, discount)


def _with_endings(
    settings: ShapingSettings,
    learner: Learner,
    worths: Mapping[str, float],
    plain: Tensor,
    steered: Tensor,
    gamma: float,
) -> Tensor:
    """:func:`scaled_rewards` of ``steered``, without stray values. ``worths`` are in the units of ``plain``."""
    experience = learner.experience
    plain, rewards = (experience.tamed(each, "rewards", REWARDS) for each in (plain, steered))
    flags = [episode.success for episode in experience.steps.episodes if episode.terminated]
    found = {f: worth_of(worths, f, settings.ending, plain.cpu().numpy(), rewards.cpu().numpy()) for f in set(flags)}
    if None in found.values():
        if isinstance(settings, RewardedSettings):
            raise PrefkitError(_UNKNOWN_ENDING.format(learner.task))
        found = dict.fromkeys(found, float(steered.mean()))  # Online, a later answer may say. Until then it is neutral.
    if experience.unit_free:
        rewards = rewards.double()  # In float32, the mean of rewards with a large offset is too coarse.
    return scaled_rewards(rewards, experience.terminal_rows(), rewards.new_tensor([found[f] for f in flags]), gamma)


def scaled_rewards(rewards: Tensor, ends: Tensor, after: Tensor, discount: float) -> Tensor:
    """Standardised. Each of the rows ``ends`` also earns its entry of ``after``, at every step for ever."""
    ever = discount / (1 - discount)
    both = torch.cat([rewards, after.repeat(min(round(ever), _MOST_AFTER))])
    spread = both.std(correction=0).clamp(min=torch.finfo(rewards.dtype).tiny)
    scaled = _REWARD_SPREAD * (rewards - both.mean()) / spread
    scaled[ends] += ever * _REWARD_SPREAD * (after - both.mean()) / spread
    return scaled.float()


def read_preference(learner: Learner, dataset: Dataset, sentence: str | None) -> None:
    """Set ``learner.preference`` from the reasons of its pairs, or refuse the sentence."""
    if sentence is None:
        return
    pairs = learner.pairs.pairs
    known, learner.preference = known_reasons(dataset, pairs), []
    for key, sign in asked_for(sentence, known).items():
        learner.preference.append([sign * each for each in bearings(pairs, key, known)])
        if (count := sum(map(abs, learner.preference[-1]))) < _FEWEST_ANSWERS:
            raise PrefkitError(
                f"Only {count} answers of {learner.task} mention {key}, and --prefer needs {_FEWEST_ANSWERS}. "
                "Collect more reasons, or leave it out."
            )
    if any(pair.aspect for pair in pairs):
        # No such answer says which clip is better, so the task's reward too is fitted to what the sentence asks.
        notice("These answers are by aspect, so only the aspects that the sentence names count.")
        ways = {n: sign for signs in learner.preference for n, sign in enumerate(signs) if sign}
        turned = [replace(pairs[n], label=0.5 + sign * (pairs[n].label - 0.5)) for n, sign in ways.items()]
        learner.pairs = PairSampler(turned, learner.experience.steps, summed=learner.pairs.summed)
        learner.preference = [[abs(signs[n]) for n in ways] for signs in learner.preference]


def _preference_rewards(learner: Learner) -> Tensor:
    """(N,) of mean 0 and spread 1, in which each aspect counts alike. The same data always gives the same."""
    experience = learner.experience
    sample = _features(experience, experience.rows[:: len(experience.rows) // _SAMPLE + 1].contiguous())
    standardize = Standardize(sample.shape[1], unit_free=True).to(experience.device)
    standardize.fit(sample)

    def inputs(rows: Tensor) -> Tensor:
        return standardize(_features(experience, rows)).clamp(-_LIMIT, _LIMIT)

    def fitted(signs: Tensor) -> Tensor:
        pairs, spoken = learner.pairs, signs.nonzero()[:, 0]
        labels = 0.5 + signs * (pairs.labels - 0.5)
        network = Ensemble(_MEMBERS, sample.shape[1], _WIDTH).to(experience.device)

        def draw() -> tuple[Tensor, ...]:
            chosen = spoken[torch.randint(len(spoken), (_PAIRS,), device=spoken.device)]
            rows, weights = pairs.rows(chosen, _SEGMENT_SAMPLES)
            return inputs(rows.flatten()), weights / weights.sum(-1).mean(), labels[chosen]

        def loss(steps: Tensor, weights: Tensor, wins: Tensor) -> Tensor:
            rewards = network(steps + _INPUT_NOISE * torch.randn_like(steps)).unflatten(1, weights.shape)
            # An aspect shows in few columns, and a few answers would otherwise be explained by any of the rest.
            columns = network.weights[0].norm(dim=-1).sum(-1).mean()
            return bradley_terry((rewards * weights).sum(-1), wins).mean() + _SPARSITY / len(spoken) * columns

        optimizer = Adam(phase := Phase("preference", network, draw, loss, _STEPS, _RATE, _DECAY))
        for step in range(phase.steps):
            train_step(phase, optimizer, step)
        with torch.no_grad():
            blocks = (network(inputs(rows)).mean(0) for rows in experience.rows.split(_BLOCK))
            return _standard(joined(blocks, len(experience.rows)))

    with seeded(0, experience.device):
        return _standard(torch.stack([*map(fitted, experience.states.new_tensor(learner.preference))]).sum(0))


def _features(experience: Experience, rows: Tensor) -> Tensor:
    """The state and the action, and how much each changes. Speed and shaking show only in those changes."""
    before, now, after = experience.window(rows, -1, 3).unbind(1)
    state, action = experience.states[now], experience.actions[now]
    changes = experience.states[after] - state, action - experience.actions[before], action
    sizes = [each.norm(dim=-1, keepdim=True) for each in changes]
    return torch.cat([state, action, *map(torch.abs, changes), *sizes], -1)


def _standard(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp(min=1e-12)

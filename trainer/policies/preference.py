"""A reward for what a sentence asks, fitted to the answers whose reasons speak of it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
from trainer.core.loop import Adam, Phase, seeded, train_step
from trainer.core.networks import Ensemble, Standardize
from trainer.core.steps import PairSampler, joined
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner
from trainer.rewards.losses import bradley_terry
from trainer.rewards.reasons import asked_for, bearings, known_reasons

_MEMBERS, _WIDTH, _PAIRS, _SEGMENT_SAMPLES = 2, 32, 32, 8
_STEPS, _RATE, _DECAY, _INPUT_NOISE, _SPARSITY = 120, 1e-2, 1.0, 0.3, 1.0
_FEWEST_ANSWERS = 5
_BLOCK, _SAMPLE, _LIMIT = 4096, 20_000, 4.0


def read_preference(learner: Learner, dataset: Dataset, sentence: str) -> list[list[int]]:
    """For each aspect of ``sentence`` and each pair: 1 if the winner is as it asks, -1 if the loser is, or else 0."""
    pairs = learner.pairs.pairs
    known, found = known_reasons(dataset, pairs), []
    for key, sign in asked_for(sentence, known).items():
        found.append([sign * each for each in bearings(pairs, key, known)])
        if (count := sum(map(abs, found[-1]))) < _FEWEST_ANSWERS:
            raise PrefkitError(
                f"Only {count} answers of {learner.task} speak of {key}, and --prefer needs {_FEWEST_ANSWERS}. "
                "Collect more reasons, or leave it out."
            )
    if not any(pair.aspect for pair in pairs):
        return found
    # No such answer says which clip is better, so the task's reward too is fitted to what the sentence asks.
    notice("These answers are by aspect, so only the aspects that the sentence names count.")
    ways = {n: sign for signs in found for n, sign in enumerate(signs) if sign}
    turned = [replace(pairs[n], label=0.5 + sign * (pairs[n].label - 0.5)) for n, sign in ways.items()]
    learner.pairs = PairSampler(turned, learner.experience.steps, summed=learner.pairs.summed)
    return [[abs(signs[n]) for n in ways] for signs in found]


def preference_rewards(learner: Learner, preference: Sequence[Sequence[int]]) -> Tensor:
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
        return _standard(torch.stack([fitted(experience.states.new_tensor(signs)) for signs in preference]).sum(0))


def _features(experience: Experience, rows: Tensor) -> Tensor:
    """The state and the action, and how much each changes. Speed and shaking show only in those changes."""
    before, now, after = experience.window(rows, -1, 3).unbind(1)
    state, action = experience.states[now], experience.actions[now]
    changes = experience.states[after] - state, action - experience.actions[before], action
    sizes = [each.norm(dim=-1, keepdim=True) for each in changes]
    return torch.cat([state, action, *map(torch.abs, changes), *sizes], -1)


def _standard(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp(min=1e-12)

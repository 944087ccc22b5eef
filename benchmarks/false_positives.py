"""How often the tests of ``pref-train compare`` give p < 0.05 for two groups that are alike, by simulation.

Run it as ``python benchmarks/false_positives.py``.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy.stats import ttest_rel

from trainer.comparison.statistics import Answers, Metric, difference, of_seeds, of_successes, t_test

TRIALS = 2000


def rewards(rng, episodes, pairs, seeds, episode_spread=0.0, seed_spread=0.0, lead=0.0):
    """The p of two groups of reward models, and that of a paired t-test which takes the pairs as independent.

    A pair is right where its margin is positive. That has a part which all models share, a group's own error on each of
    the two episodes, a part for the seed, and noise. With ``episodes=None``, each pair has two episodes of its own.
    """
    if episodes is None:
        sides = np.arange(2 * pairs).reshape(pairs, 2)
    else:
        first = rng.integers(episodes, size=pairs)
        sides = np.stack([first, (first + rng.integers(1, episodes, pairs)) % episodes], axis=1)
    named, ease = [SimpleNamespace(episode_a=a, episode_b=b) for a, b in sides.tolist()], rng.normal(1.2, 1, pairs)
    groups = []
    for better in (lead, 0):
        margins = ease + better + rng.normal(0, episode_spread, sides.max() + 1)[sides].sum(1)
        right = margins + rng.normal(0, seed_spread, (seeds, 1)) + rng.normal(0, 0.5, (seeds, pairs)) > 0
        groups.append(Answers(named, dict(enumerate(right.astype(float)))))
    naive = ttest_rel(*(np.mean(list(group.right.values()), axis=0) for group in groups)).pvalue
    return difference(Metric("accuracy", "validation", "task"), "group", [tuple(groups)]).p, naive


def policies(rng, starts, seeds, seed_spread=0.0):
    """The p of two groups of policies whose success is about 0.6."""
    ours, theirs = rng.binomial(starts, rng.normal(0.6, seed_spread, (2, seeds)).clip(0, 1)) / starts
    sources = of_seeds(dict(enumerate(ours)), dict(enumerate(theirs)), 1 / starts)
    return (t_test(ours.mean() - theirs.mean(), sources or of_successes([(*ours, starts)], [(*theirs, starts)]))[1],)


CASES = {
    "1 seed, 100 pairs that share no episode": partial(rewards, episodes=None, pairs=100, seeds=1),
    "1 seed, 500 pairs of 72 episodes": partial(rewards, episodes=72, pairs=500, seeds=1, episode_spread=0.5),
    "1 seed, 100 pairs of 12 episodes": partial(rewards, episodes=12, pairs=100, seeds=1, episode_spread=0.5),
    "3 seeds, 500 pairs of 72 episodes": partial(
        rewards, episodes=72, pairs=500, seeds=3, episode_spread=0.5, seed_spread=0.2
    ),
    "3 seeds, which alone vary": partial(rewards, episodes=72, pairs=500, seeds=3, seed_spread=0.4),
    "2 seeds, which alone vary": partial(rewards, episodes=72, pairs=500, seeds=2, seed_spread=0.4),
    "Policies, 1 seed, 20 starts": partial(policies, starts=20, seeds=1),
    "Policies, 3 seeds, 100 starts": partial(policies, starts=100, seeds=3, seed_spread=0.1),
}


def rates(case, trials, **changes):
    rng = np.random.default_rng(0)
    return (np.array([case(rng, **changes) for _ in range(trials)], float) < 0.05).mean(0)


if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name}: {', '.join(f'{rate:.1%}' for rate in rates(case, TRIALS))}")

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from trainer import CPLSettings, PPLSettings
from trainer.methods.piql import iql_losses
from trainer.policies import scores


def literal_ppl(log_pi, log_b, lookahead):
    """Σ_t [log π_t − 1/L Σ_l (log b_{t+l} − log π_{t+l})], with the look-ahead cut at the segment's end."""
    steps = range(len(log_pi))
    return sum(
        log_pi[t] - sum(log_b[u] - log_pi[u] for u in steps if t < u <= t + lookahead) / lookahead for t in steps
    )


def literal_loss(score_a, score_b, label, weight):
    def loses(winner, loser):
        return np.logaddexp(0, -(winner - weight * loser))

    return {1: loses(score_a, score_b), 0: loses(score_b, score_a)}.get(
        label, (loses(score_a, score_b) + loses(score_b, score_a)) / 2
    )


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 25))
def test_ppl_score_matches_the_double_sum(seed, length, lookahead):
    log_pi, log_b = np.random.default_rng(seed).normal(size=(2, length))
    score = scores.ppl_score(torch.tensor(log_pi), torch.tensor(log_b), lookahead=lookahead).sum()
    assert score.item() == pytest.approx(literal_ppl(log_pi, log_b, lookahead), abs=1e-5)


def tabular_mdp(seed, discount, alpha, states=3, actions=2):
    """Transitions, the α-optimal policy, a behaviour policy, and its exact negative regret Q^b − V*."""
    rng = np.random.default_rng(seed)
    moves, rewards = rng.dirichlet(np.ones(states), (states, actions)), rng.normal(size=(states, actions))
    behavior = rng.dirichlet(np.ones(actions), states)
    q_best = q_behavior = np.zeros((states, actions))
    for _ in range(600):
        q_best = rewards + discount * moves @ (alpha * special.logsumexp(q_best / alpha, axis=1))
        q_behavior = rewards + discount * moves @ (behavior * (q_behavior - alpha * np.log(behavior))).sum(1)
    v_best = alpha * special.logsumexp(q_best / alpha, axis=1, keepdims=True)
    return moves, special.softmax(q_best / alpha, axis=1), behavior, q_behavior - v_best


@pytest.mark.parametrize("seed", range(3))
def test_the_policy_deviation_theorem_holds_with_the_kl_term_of_ppl_score(seed):
    discount, alpha = 0.9, 0.7
    moves, best, behavior, negative_regret = tabular_mdp(seed, discount, alpha)
    # Each state and action is the second step of a segment, where a look-ahead of 1 gives it its full weight.
    log_pi, log_b = (torch.tensor(np.log(policy))[..., None].expand(-1, -1, 2) for policy in (best, behavior))
    term = (scores.ppl_score(log_pi, log_b, lookahead=1) - scores.cpl_score(log_pi, log_b))[..., 1].numpy()
    chain = np.einsum("sa,sat->st", behavior, moves)
    deviation = discount * moves @ np.linalg.solve(np.eye(3) - discount * chain, (behavior * term).sum(1))
    np.testing.assert_allclose(negative_regret, alpha * (np.log(best) + deviation), atol=1e-12)
    assert np.abs(negative_regret - alpha * (np.log(best) - deviation)).min() > 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_theorem_fixes_the_sign_in_ppl_score(seed):
    """With a small γ only the next step's KL counts, and γ times our score's KL term must account for it."""
    discount, alpha = 1e-4, 0.7
    moves, best, behavior, negative_regret = tabular_mdp(seed, discount, alpha)
    for state, action in itertools.product(range(3), range(2)):
        expected_term = 0
        for after in itertools.product(range(3), range(2)):
            log_pi, log_b = (torch.tensor([p[state, action], p[after]]).log() for p in (best, behavior))
            term = scores.ppl_score(log_pi, log_b, lookahead=1).sum() - scores.cpl_score(log_pi, log_b).sum()
            expected_term += moves[state, action, after[0]] * behavior[after] * term.item()
        deviation = negative_regret[state, action] / alpha - math.log(best[state, action])
        assert discount * expected_term == pytest.approx(deviation, rel=0.01)


@pytest.mark.parametrize("likelihood", ["gaussian", "squared"])
def test_the_kl_term_vanishes_when_the_learner_is_the_behaviour_policy(robot, learner_of, likelihood):
    """PPL's loss is then CPL's."""
    dataset = robot.write()
    episodes = [episode for episode in dataset.episodes() if episode.policy == "p0"]
    own = {episode.episode_id for episode in episodes}
    learner = learner_of(episodes, [pair for pair in dataset.pairs() if {pair.episode_a, pair.episode_b} <= own])

    def loss(settings):
        torch.manual_seed(0)
        (phase,) = settings.phases(learner, dataset)
        return phase.loss(*phase.draw()).item()

    shared = {"lambda_loser": 0.5, "likelihood": likelihood}
    ppl, cpl = PPLSettings(**shared, policy_labels="true"), CPLSettings(**shared)
    assert loss(ppl) != pytest.approx(loss(cpl), rel=0.01)
    learner.actor.act = lambda inputs: robot.best(inputs["state"])
    assert loss(ppl) == pytest.approx(loss(cpl), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("method", ["cpl", "true", "deterministic"])
def test_the_trainers_loss_matches_one_computed_from_the_stored_rows(metaworld_data, learner_of, method, dense):
    shared = {"alpha": 0.05, "lambda_loser": 0.6, "batch_size": 6}
    settings = CPLSettings(**shared) if method == "cpl" else PPLSettings(**shared, policy_labels=method, lookahead=5)
    pairs = metaworld_data.pairs(labels="regret", tasks=["pick-place"])
    episodes = {episode.episode_id: episode for episode in metaworld_data.episodes(tasks=["pick-place"])}
    learner = learner_of(list(episodes.values()), pairs, dense)
    actor, std = learner.actor, np.concatenate([episode.policy_stds for episode in episodes.values()]).mean()
    (phase,) = settings.phases(learner, metaworld_data)

    def score(episode_id, start):
        episode, steps = episodes[episode_id], slice(start, start + 32)
        means = actor(torch.tensor(episode.observations[steps])).detach().numpy()
        log_pi = stats.norm.logpdf(episode.raw_actions[steps], means, std).sum(1)
        total = (
            log_pi.sum() if method == "cpl" else literal_ppl(log_pi, episode.log_probs[steps] * (method == "true"), 5)
        )
        return 0.05 * 2 * std**2 * total

    torch.manual_seed(0)
    batch = [pairs[index] for index in torch.randint(len(pairs), (6,))]
    sides = [((score(p.episode_a, p.start_a), p.score_a), (score(p.episode_b, p.start_b), p.score_b)) for p in batch]
    compared = itertools.combinations(itertools.chain(*sides), 2) if dense else sides
    expected = np.mean([literal_loss(a[0], b[0], (np.sign(a[1] - b[1]) + 1) / 2, 0.6) for a, b in compared])
    torch.manual_seed(0)
    assert phase.loss(*phase.draw()).item() == pytest.approx(expected, rel=1e-4)


def test_iql_losses_match_their_formulas():
    q1, q2, target, v, backup, error = np.random.default_rng(0).normal(size=(6, 50))
    value = np.mean([abs(0.7 - (u < 0)) * u**2 for u in target - v])
    critic = np.mean((q1 - backup) ** 2 + (q2 - backup) ** 2) / 2
    policy = np.mean(np.minimum(np.exp(3 * (target - v)), 100) * error)
    tensors = map(torch.tensor, (np.stack([q1, q2]), target, v, backup, error))
    assert iql_losses(*tensors, 0.7, 1 / 3).item() == pytest.approx(value + critic + policy)

"""The centred objective, and how it is chosen."""

import itertools
import shlex
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import trainer
from data_cards import PrefkitError
from trainer.methods.ppl import episode_weights

SMALL = {"cloning_steps": 200, "hidden_size": 16, "device": "cpu"}
POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 3))


@pytest.mark.parametrize("kind", [trainer.CPLSettings, trainer.PPLSettings])
def test_the_loss_is_the_documented_formula(kind, robot, learner_of):
    dataset, labels = robot.write(), {"policy_labels": "true"} if kind is trainer.PPLSettings else {}
    learner = learner_of(dataset.episodes(), [pair := dataset.pairs()[0]])
    *_, phase = kind(objective="centred", batch_size=3, alpha=0.2, move_penalty=0.7, **labels).phases(learner, dataset)
    experience, std = learner.experience, 0.2
    learner.actor.load_state_dict(learner.new_actor().state_dict())
    log_b = experience.log_probs().numpy()
    if not labels:
        errors = (experience.samples - learner.clone(experience.states)).detach().numpy()
        log_b = stats.norm.logpdf(errors, 0, np.sqrt(np.square(errors).mean(0))).sum(1)

    totals, moves = [], []
    for episode in (pair.episode_a, pair.episode_b):
        rows = list(experience.steps.rows[episode])
        start, end = (each(experience.states[rows]).detach().numpy() for each in (learner.anchor, learner.actor))
        actions = experience.samples[rows].numpy()
        ratio = np.minimum(1, stats.norm.pdf(actions, start, std).prod(1) / np.exp(log_b[rows]))
        weights = 1 + np.arange(len(rows)) / 12 if kind is trainer.PPLSettings else 2
        totals.append(0.2 * (weights * ratio * 2 * ((actions - start) * (end - start)).sum(1)).sum())
        moves.append(np.square(end - start).sum(1).mean())
    expected = -special.log_expit((totals[0] - totals[1]) * (2 * pair.label - 1)) + 0.7 * 400 / 40 * np.mean(moves)
    assert abs(totals[0] - totals[1]) > 0.01
    assert phase.loss(*phase.draw()).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dense", [False, True])
def test_an_episode_counts_by_the_fourth_power_of_its_win_rate(dense, robot, learner_of):
    episodes = (dataset := robot.write()).episodes()
    returns = {episode.episode_id: float(episode.rewards.sum()) for episode in episodes}
    pairs = [replace(p, score_a=returns[p.episode_a], score_b=returns[p.episode_b]) for p in dataset.pairs()[:60]]
    sides = [side for pair in pairs for side in (pair.episode_a, pair.episode_b)]
    wins = [win for pair in pairs for win in (pair.label, 1 - pair.label)]
    if dense:
        wins = (stats.rankdata([returns[side] for side in sides]) - 0.5) / len(sides)
    own = [[win for side, win in zip(sides, wins, strict=True) if side == name] for name in returns]
    learner = learner_of(episodes, pairs, dense)
    found = episode_weights(learner.experience, learner.pairs)
    assert found.tolist() == pytest.approx(np.repeat([np.mean([0.5, *each]) ** 4 for each in own], 12))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [trainer.CPLSettings, trainer.PPLSettings])
def test_it_removes_the_clones_bias_and_shuffled_labels_leave_that(kind, robot, tmp_path):
    data = robot.write().root
    shared = {"data": data, "objective": "centred", "steps": 150, "move_penalty": 0.02, **SMALL}
    ours = trainer.train(kind(**shared), tmp_path / "ours")
    control = kind(**shared, shuffle_labels=True, fall_back=False)
    policies = trainer.load_policy(ours), trainer.load_policy(ours, clone=True)
    bias = [
        (policy(POINTS) - robot.best(POINTS)).mean()
        for policy in (*policies, trainer.load_policy(trainer.train(control, tmp_path / "control")))
    ]
    assert bias == pytest.approx([0, 0.2, 0.2], abs=0.09)
    assert ours.metrics["diagnostics"]["follow"]["at_chance"] is False


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"objective": "centred"}, ("centred", 0.03, 600, None)),
        ({"objective": "centred", "alpha": 0.1, "steps": 1500}, ("centred", 0.1, 1500, None)),
        ({}, ("published", 0.1, 1000, 0.1)),
        ({"lambda_loser": 0.7}, ("published", 0.1, 1000, 0.7)),
        ({"likelihood": "squared"}, ("published", 0.1, 1000, 0.1)),
    ],
)
def test_the_published_objective_is_the_default_and_the_command_says_the_same(given, stored, robot):
    from trainer.policies.plan import plan_policy

    asked = trainer.PPLSettings(data=robot.write().root, **given)
    words = shlex.split(asked.command(""))
    typed = {name[2:].replace("-", "_"): value for name, value in itertools.pairwise(words) if name.startswith("--")}
    for settings in (asked, trainer.PPLSettings(**typed)):
        chosen = plan_policy(settings).settings
        assert (chosen.objective, chosen.alpha, chosen.steps, chosen.lambda_loser) == stored


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"objective": "centred", "lambda_loser": 0.5}, "--lambda-loser belongs to the published"),
        ({"objective": "centred", "online": True}, "--objective .*published"),
        ({"move_penalty": 1}, "--move-penalty .* --objective centred"),
        ({"objective": "centred", "score": "mine:score"}, "--score .* --objective published"),
    ],
)
def test_flags_of_both_objectives_are_refused(given, message):
    with pytest.raises(PrefkitError, match=message):
        trainer.PPLSettings(**given)


@pytest.mark.parametrize("kind", [trainer.CPLSettings, trainer.PPLSettings])
@pytest.mark.parametrize(("std", "warned"), [(0.2, False), (0.01, True)])
def test_actions_with_too_little_noise_draw_a_warning(kind, std, warned, robot, tmp_path):
    # Shuffled, neither behaviour policy wins, and so the anchor lies between them.
    settings = kind(data=robot.write(std=std).root, objective="centred", steps=5, shuffle_labels=True, **SMALL)
    run = trainer.train(settings, tmp_path / "run")
    assert (run.metrics["diagnostics"]["follow"]["relevance"] < 0.05) == warned
    assert any("too little noise" in warning for warning in run.metrics.get("warnings", ())) == warned


@pytest.mark.parametrize("objective", ["centred", "published"])
def test_the_model_card_does_not_credit_the_paper_with_the_centred_objective(objective, robot, tmp_path):
    from trainer.hub import _described

    settings = trainer.CPLSettings(data=robot.write().root, objective=objective, steps=5, **SMALL)
    _, credit = _described(trainer.train(settings, tmp_path / "run").config)
    assert "Hejna" in credit
    assert ("not the published loss" in credit) == (objective == "centred")

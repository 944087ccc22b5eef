from dataclasses import replace

import pytest

from annotators.segments import Segment
from annotators.teachers.simulated import negative_policy_regret, negative_regret
from data_cards import PrefkitError


def test_both_scores_match_their_literal_formulas(metaworld_data):
    episodes = metaworld_data.episodes()
    assert {episode.success for episode in episodes} == {True, False}
    for episode in episodes:
        value = dict(zip(episode.value_steps, map(float, episode.values), strict=True))
        solved = episode.success_step if episode.success else len(episode)
        rewards = [10.0 if t >= solved else float(reward) for t, reward in enumerate(episode.rewards)]
        rewards += rewards[-1:] * 3000
        for start in (0, 32):
            segment = Segment(episode, metaworld_data.manifest.tasks[episode.task], start, 64)
            earned = sum(0.99**t * rewards[start + t] for t in range(64))
            assert negative_regret(segment) == pytest.approx(
                earned + 0.99**64 * value[start + 64] - value[start], abs=1e-5
            )
            gaps = [sum(0.99**k * r for k, r in enumerate(rewards[t:])) - value[t] for t in (start, start + 32)]
            assert negative_policy_regret(segment) == pytest.approx(sum(gaps) / 2, abs=1e-5)


@pytest.mark.parametrize("score", [negative_regret, negative_policy_regret])
def test_solved_segments_tie_and_unmeasured_ones_are_refused(metaworld_data, score):
    episode = metaworld_data.episodes()[0]
    solved = replace(episode, success_step=0, values=episode.values * 0 + 1000)
    task = metaworld_data.manifest.tasks[episode.task]
    assert {score(Segment(solved, task, start, 32)) for start in (0, 32, 64)} == {0}
    with pytest.raises(PrefkitError, match="where values were measured"):
        score(Segment(episode, task, 5, 32))

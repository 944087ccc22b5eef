from dataclasses import replace

import pytest

from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError, write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def scores(metaworld_data, tmp_path_factory):
    """A teacher's score of each segment, given as an episode and a start. All are of one task."""

    def run(teacher, segments, length):
        episodes, pairs = {episode.episode_id: episode for episode, _ in segments}, []
        task = segments[0][0].task
        stored = metaworld_data.pairs(tasks=[task])[0]
        for (a, start_a), (b, start_b) in zip(segments, [*segments[1:], segments[0]], strict=True):
            spans = {"episode_a": a.episode_id, "start_a": start_a, "episode_b": b.episode_id, "start_b": start_b}
            pairs.append(replace(stored, **spans, length=length, pair_id=""))
        root, tasks = tmp_path_factory.mktemp("regret") / "d", {task: metaworld_data.manifest.tasks[task]}
        dataset = write_dataset(root, {"train": list(episodes.values())}, pairs, tasks=tasks)
        return [
            pair.score_a for pair in annotate(dataset, "new", AnnotateSettings(teacher=teacher)).pairs(labels="new")
        ]

    return run


def test_both_scores_match_their_literal_formulas(metaworld_data, scores):
    assert {episode.success for episode in metaworld_data.episodes()} == {True, False}
    for task in metaworld_data.tasks("train"):
        segments = [(episode, start) for start in (0, 32) for episode in metaworld_data.episodes(tasks=[task])]
        regrets, policy_regrets = [], []
        for episode, start in segments:
            value = dict(zip(episode.value_steps, map(float, episode.values), strict=True))
            solved = episode.success_step if episode.success else len(episode)
            rewards = [10.0 if t >= solved else float(reward) for t, reward in enumerate(episode.rewards)]
            rewards += rewards[-1:] * 3000
            earned = sum(0.99**t * rewards[start + t] for t in range(64))
            regrets.append(earned + 0.99**64 * value[start + 64] - value[start])
            gaps = [sum(0.99**k * r for k, r in enumerate(rewards[t:])) - value[t] for t in (start, start + 32)]
            policy_regrets.append(sum(gaps) / 2)
        assert scores("regret", segments, 64) == pytest.approx(regrets, abs=1e-5)
        assert scores("policy-regret", segments, 64) == pytest.approx(policy_regrets, abs=1e-5)


@pytest.mark.parametrize("teacher", ["regret", "policy-regret"])
def test_solved_segments_tie_and_unmeasured_ones_are_refused(metaworld_data, scores, teacher):
    one, other = metaworld_data.episodes(tasks=["pick-place"])[:2]
    solved = [replace(each, success=True, success_step=0, values=each.values * 0 + 1000) for each in (one, other)]
    assert scores(teacher, [(each, start) for start in (0, 32, 64) for each in solved], 32) == [0] * 6
    with pytest.raises(PrefkitError, match="steps 5 to 37"):
        scores(teacher, [(one, 5), (other, 0)], 32)

import numpy as np
import pytest

from annotators.teachers.wordings import WORDINGS
from data_cards import validate
from datagen import MetaWorldEnv, MetaWorldSettings, generate_metaworld
from datagen.metaworld.behavior import expert
from datagen.metaworld.reward_terms import TERM_NAMES, term_names
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.tasks import INSTRUCTIONS

pytestmark = pytest.mark.slow

SMALL = {"episodes": 9, "eval_episodes": 2, "pairs": 60, "eval_pairs": 1, "segment_length": 32, "episode_length": 96}


@pytest.mark.parametrize("task", sorted(INSTRUCTIONS.keys() - TERM_NAMES.keys()))
def test_every_stage_rises_on_the_way_to_success(task):
    env = MetaWorldEnv(task)
    episode = next(
        e
        for seed in range(9)
        if (e := MetaWorldRecorder(env, seed).play(expert(task), 250, until_success=True).episode("expert")).success
    )
    stages = episode.reward_terms[:, :-1]
    assert stages.min() >= 0
    assert stages.max() < 1.001
    assert (stages.max(axis=0) > stages[0] + 0.02).all()
    assert stages[-1, -2] > stages[0, -2], "the goal is no nearer at success"
    assert stages[:, -1].tolist() == [0] * (len(episode) - 1) + [1]
    assert all(len(WORDINGS[name]) == 6 for name in term_names(task)[:-1])


def test_reasons_name_stages_and_the_card_says_so(tmp_path):
    settings = MetaWorldSettings(tasks="door-open,reach,push", reasons="argmax", values=False, **SMALL)
    dataset = generate_metaworld(settings, tmp_path / "data", workers=1)
    assert validate(dataset) == []
    keys = {task: {pair.reason_key for pair in dataset.pairs(tasks=[task])} - {None} for task in dataset.tasks()}
    assert {"reach"} < keys["door-open"] <= {"reach", "goal_progress", "success"}
    assert "hand_progress" in keys["reach"] <= {"hand_progress", "hand_success"}
    card = (dataset.root / "README.md").read_text().replace("\\", "")
    assert "stages: reach, goal_progress, success |" in card
    assert "reward terms: grasp, contact, goal_progress, success |" in card


def test_without_values_the_episodes_and_the_oracles_labels_are_the_same(tmp_path):
    sizes = SMALL | {"tasks": "reach", "episodes": 4, "pairs": 9}
    full, quick = (
        generate_metaworld(MetaWorldSettings(values=values, **sizes), tmp_path / str(values), workers=1)
        for values in (True, False)
    )
    assert quick.label_sets == ["pairs"]
    assert quick.pairs() == full.pairs()
    assert {episode.values for episode in quick.episodes()} == {None}
    assert np.isfinite(full.episodes()[0].values).all()

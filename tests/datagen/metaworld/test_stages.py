import numpy as np
import pytest

from annotators.teachers.wordings import WORDINGS
from data_cards import validate
from datagen import MetaWorldEnv, MetaWorldSettings, generate_metaworld
from datagen.generate import generate
from datagen.metaworld.behavior import expert
from datagen.metaworld.generate import _Recipe
from datagen.metaworld.reward_terms import TERM_NAMES, stage_names
from datagen.metaworld.rollout import record_controller
from datagen.metaworld.tasks import INSTRUCTIONS

SMALL = {"episodes": 9, "eval_episodes": 2, "pairs": 60, "eval_pairs": 1, "segment_length": 32, "episode_length": 96}


@pytest.mark.parametrize("task", sorted(INSTRUCTIONS.keys() - TERM_NAMES.keys()))
def test_every_stage_rises_on_the_way_to_success(task):
    env = MetaWorldEnv(task)
    episode = next(e for seed in range(9) if (e := record_controller(env, expert(task), seed)).success)
    stages = episode.reward_terms[:, :-1]
    assert stages.min() >= 0
    assert stages.max() < 1.001
    assert (stages.max(axis=0) > stages[0] + 0.02).all()
    assert stages[-1, -2] > stages[0, -2], "the goal is no nearer at success"
    assert stages[:, -1].tolist() == [0] * (len(episode) - 1) + [1]
    assert all(len(WORDINGS[name]) == 6 for name in stage_names(task)[:-1])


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
    assert "values" not in full.manifest.generator.settings
    assert np.isfinite(full.episodes()[0].values).all()


def test_a_dataset_that_was_begun_without_stages_is_finished_without_them(tmp_path):
    settings = MetaWorldSettings(tasks="reach", values=False, **SMALL | {"episodes": 4, "pairs": 9})
    stopped = _Recipe(settings, stages=False)
    stopped.finish = lambda writer: 1 / 0
    with pytest.raises(ZeroDivisionError):
        generate(stopped, tmp_path / "data", workers=1, overwrite=False, executor="local", address=None)
    dataset = generate_metaworld(settings, tmp_path / "data", workers=1)
    assert dataset.manifest.tasks["reach"].reward_terms is None
    assert [episode.reward_terms for episode in dataset.episodes()] == [None] * 4
    assert generate_metaworld(settings, dataset.root, workers=1, overwrite=True).episodes()[0].reward_terms.any()

import numpy as np
import pytest
from metaworld.policies import ENV_POLICY_MAP

from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError, open_dataset

pytestmark = pytest.mark.slow

SETTINGS = AnnotateSettings(teacher="advantage")


def test_the_segment_nearer_to_metaworlds_own_script_wins(metaworld_copy, command):
    command("pref-gen", "annotate", metaworld_copy, "--name", "near", "--teacher", "advantage")
    dataset = open_dataset(metaworld_copy)
    episodes = {episode.episode_id: episode for episode in dataset.episodes("train")}

    def error(name, start, length):
        episode, steps = episodes[name], slice(start, start + length)
        script = ENV_POLICY_MAP[f"{episode.task}-v3"]()
        wanted = [script.get_action(each).clip(-1, 1) for each in episode.observations[steps].astype(float)]
        return np.square(episode.actions[steps] - wanted).sum()

    pairs = dataset.pairs("train", "near")
    assert len(pairs) == len(dataset.pairs()) and dataset.manifest.label_sets["near"].dense
    for pair in pairs:
        a, b = (error(*span) for span in pair.spans)
        assert (pair.label, pair.score_a, pair.score_b) == pytest.approx((float(a < b), -a, -b), rel=1e-5)


@pytest.mark.parametrize("action", [np.zeros(3), np.full(4, np.nan)])
def test_an_expert_that_gives_no_action_labels_nothing(metaworld_copy, action):
    with pytest.raises(PrefkitError, match=r"expert.* 4 finite"):
        annotate(metaworld_copy, "near", SETTINGS, experts=lambda task: lambda observation: action)
    assert "near" not in open_dataset(metaworld_copy).label_sets


def test_python_is_told_where_experts_come_from(metaworld_copy):
    with pytest.raises(PrefkitError, match=r"experts=datagen\.experts_of"):
        annotate(metaworld_copy, "near", SETTINGS)

import numpy as np
import pytest

from data_cards import ActionSpace, Episode, Facts, PrefkitError, open_dataset, write_dataset

PARTS = Facts(action_space=ActionSpace(kind="multi_discrete", sizes=[3, 2]), log_prob_kind="categorical")


def write(root, actions):
    steps = len(actions)
    episode = Episode(
        task="press",
        policy="random",
        observations=np.zeros((steps + 1, 1)),
        actions=np.array(actions, float),
        log_probs=np.full(steps, -np.log(6)),
    )
    return write_dataset(root, {"train": [episode]}, tasks={"press": "press it"}, facts=PARTS)


def test_multi_discrete_actions_are_stored_by_part(tmp_path):
    write(tmp_path / "d", [[2, 1], [0, 0]])
    dataset = open_dataset(tmp_path / "d")
    assert dataset.manifest.facts.action_sizes == [3, 2]
    assert dataset.episodes("train")[0].actions.tolist() == [[2, 1], [0, 0]]


@pytest.mark.parametrize("action", [[1, 2], [3, 0], [-1, 0], [0.5, 0], [1], [0, 0, 0]])
def test_an_action_outside_its_parts_is_refused(tmp_path, action):
    with pytest.raises(PrefkitError, match="whole numbers"):
        write(tmp_path / "d", [action])


@pytest.mark.parametrize("fields", [{}, {"sizes": []}, {"sizes": [2, 0]}, {"sizes": [2], "n": 2}])
def test_a_multi_discrete_space_needs_its_sizes(fields):
    with pytest.raises(PrefkitError, match="sizes"):
        ActionSpace(kind="multi_discrete", **fields)

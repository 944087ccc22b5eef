from dataclasses import replace

import numpy as np
import pytest

from data_cards import PrefkitError, audit_dataset, decode_video, validate
from datagen import ManiSkillSettings, generate_maniskill


def make(folder, **given):
    dataset = generate_maniskill(ManiSkillSettings(**{"tasks": "pick", "obs": "state"} | given), folder, workers=1)
    assert validate(dataset) == []
    return dataset


def winners(dataset, split, task):
    """Each pair, with the first observation of the cube that its winner moves, by field."""
    episodes = {episode.episode_id: episode for episode in dataset.episodes(split)}
    for pair in dataset.pairs(split, tasks=[task]):
        seen = episodes[pair.episode_a if pair.label else pair.episode_b].observations
        columns = dict(zip(dataset.manifest.tasks[task].observation_fields, seen.T, strict=True))
        slot = max(("cube0_", "cube1_"), key=lambda slot: sum(np.ptp(columns[slot + axis]) for axis in "xyz"))
        yield pair, {name.removeprefix(slot): values[0] for name, values in columns.items() if name.startswith(slot)}


@pytest.mark.slow
def test_twins_differ_in_their_reasons_and_in_their_swapped_answers(tmp_path):
    sizes = {"tasks": "push", "anchors": "pull", "pairs": 12, "eval_pairs": 2}
    size, color = (make(tmp_path / cause, cause=cause, **sizes) for cause in ("size", "color"))
    for split in size.splits:
        assert [e.episode_id for e in size.episodes(split)] == [e.episode_id for e in color.episodes(split)]
        assert size.pairs(split, tasks=["pull"]) == color.pairs(split, tasks=["pull"])
        for one, other in zip(*(twin.pairs(split, tasks=["push"]) for twin in (size, color)), strict=True):
            assert (one.reason_key, other.reason_key, one.instruction) == ("larger", "red", "push a cube")
            label = 1 - one.label if split == "test_swapped" else one.label
            assert replace(one, label=label, reason=other.reason, reason_key="red") == other
    for twin in (size, color):
        for split, task in (("train", "push"), ("train", "pull"), ("test_swapped", "push")):
            for pair, cube in winners(twin, split, task):
                assert cube["red"] == 1 if pair.reason_key == "red" else cube["half_size"] > 0.02
        assert not sum(row.reasons_not_favoring for row in audit_dataset(twin).balance)
    anchors = list(winners(size, "train", "pull"))
    assert {(cube["red"], cube["half_size"] > 0.02) for _, cube in anchors} == {(1, True), (1, False), (0, True)}
    assert len({pair.reason for pair, _ in anchors}) > 4


@pytest.mark.slow
def test_a_position_twin_has_the_same_actions_and_the_other_winner(tmp_path):
    dataset = make(tmp_path / "data", cue="position", pairs=25, eval_pairs=6)
    for split, left in (("train", True), ("validation", True), ("test_swapped", False)):
        assert {(c["y"] > 0, c["half_size"] > 0.02) for _, c in winners(dataset, split, "pick")} == {(left, True)}
    assert {cube["red"] for _, cube in winners(dataset, "train", "pick")} == {0, 1}
    actions = {e.episode_id: e.actions for split in dataset.splits for e in dataset.episodes(split)}
    for usual, twin in zip(dataset.pairs("validation"), dataset.pairs("test_swapped"), strict=True):
        np.testing.assert_array_equal(actions[usual.episode_a], actions[twin.episode_a])
        assert (twin.start_a, twin.start_b, twin.label) == (usual.start_a, usual.start_b, 1 - usual.label)
    audit = audit_dataset(dataset)
    assert audit.passed
    assert {"target_side", "actions"} <= {cue.name for cue in audit.cues if cue.reading == "confound"}


@pytest.mark.slow
def test_a_shape_twin_has_the_same_motion_and_other_outlines(tmp_path):
    dataset = make(tmp_path / "data", cue="shape", obs="rgb", image_size=64, pairs=1, eval_pairs=1)
    assert [cube["round"] for split in dataset.splits for _, cube in winners(dataset, split, "pick")] == [1, 1, 0]
    usual, twin = (dataset.episodes(split)[0] for split in ("validation", "test_swapped"))
    np.testing.assert_array_equal(usual.observations[:, :-2], twin.observations[:, :-2])
    large = {"red": 0, "blue": 2}[usual.attributes["large_color"]]
    frames = [decode_video(next(dataset.iter_videos(s))[1], [0])[0].astype(int) for s in ("validation", "test_swapped")]
    round_area, square_area = ((frame[..., large] - frame[..., 1] > 70).sum() for frame in frames)
    assert 0.5 * square_area < round_area < square_area


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cause": "size"}, "--anchors place,pull"),
        ({"anchors": "pull"}, "--cause"),
        ({"cause": "size", "anchors": "pull", "tasks": "pull"}, "--anchors"),
        ({"cause": "size", "anchors": "pull", "confound": 0.9}, "--confound"),
        ({"cause": "size", "anchors": "pull", "cue": "shape"}, "--cue"),
        ({"cue": "shape", "swap_colors": True}, "--swap-colors"),
    ],
)
def test_flags_that_do_not_fit_are_refused(given, message):
    with pytest.raises(PrefkitError, match=message):
        ManiSkillSettings(**given)

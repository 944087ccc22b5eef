"""Teachers, sheets and clips, on pairs whose two segments differ in length."""

import io
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import pytest

from annotators import AnnotateSettings, LabelSettings, Segment, annotate, browsing_page, import_labels
from annotators.teachers.simulated import ImperfectTeacher
from data_cards import Episode, Facts, Pair, TaskInfo, decode_video, encode_video, export_pairs, validate, write_dataset

TASK = TaskInfo(
    instruction="go",
    observation_fields=["x"],
    action_fields=["a"],
    reward_terms=["pace"],
    max_reward=2,
    value_discount=0.5,
)


def episode(steps, reward):
    rewards = np.full(steps, reward)
    arrays = {"observations": np.zeros((steps + 1, 1)), "actions": np.zeros((steps, 1)), "rewards": rewards}
    values = {"value_steps": np.arange(steps + 1), "values": np.full(steps + 1, 4.0)}
    return Episode(task="go", policy="p", reward_terms=rewards[:, None], **arrays, **values)


@pytest.fixture
def dataset(tmp_path):
    """Segment b has the lower reward a step, and the higher return only at its full length."""
    a, b = episode(2, 1.0), episode(6, 0.5)
    same = {"task": "go", "instruction": "go", "start_a": 0, "start_b": 0, "length": 2, "annotator": "panel"}
    same |= {"episode_a": a.episode_id, "episode_b": b.episode_id}
    pairs = [
        Pair(**same, length_b=6, label=0.25, votes=(0, 0.5), reason="it goes further"),
        Pair(**same, length_b=3, label=0.75, reason="it is quicker"),
        Pair(**same, label=1, reason="it starts better"),
    ]
    frames = {e.episode_id: np.full((len(e) + 1, 16, 16, 3), 40, np.uint8) for e in (a, b)}
    cameras = {name: {k: encode_video(v * gain) for k, v in frames.items()} for name, gain in (("top", 1), ("arm", 5))}
    return write_dataset(
        tmp_path / "d", {"train": [a, b]}, pairs, tasks={"go": TASK}, cameras=cameras, facts=Facts(fps=5)
    )


def steps_of(a, b, rng):
    return a.length / (a.length + b.length)


@pytest.mark.parametrize(
    ("teacher", "labels", "scores_b"),
    [
        ("oracle", [0, 1, 1], [3, 1.5, 1]),
        ("regret", [1, 1, 1], [0.5 * sum(0.5**t for t in range(n)) + 4 * 0.5**n - 4 for n in (6, 3, 2)]),
        (steps_of, [2 / 8, 2 / 5, 2 / 4], [None] * 3),
    ],
)
def test_a_teacher_judges_each_side_over_its_own_length(dataset, teacher, labels, scores_b):
    judged = annotate(dataset, "new", AnnotateSettings(teacher=teacher))
    pairs = judged.pairs(labels="new")
    assert [(p.pair_id, p.lengths, p.votes) for p in pairs] == [(p.pair_id, p.lengths, None) for p in dataset.pairs()]
    assert ([p.label for p in pairs], [p.score_b for p in pairs]) == (labels, pytest.approx(scores_b))
    assert validate(judged) == []


def test_a_kept_reason_stays_with_its_own_pair_and_explaining_keeps_votes(dataset):
    kept = annotate(dataset, "kept", AnnotateSettings(teacher="oracle", reasons="keep")).pairs(labels="kept")
    assert [pair.reason for pair in kept] == ["it goes further", "it is quicker", "it starts better"]
    explained = annotate(dataset, "why", AnnotateSettings(reasons_only=True, reasons="argmax")).pairs(labels="why")
    assert [(p.label, p.votes, p.reason_key) for p in explained] == [
        (p.label, p.votes, "pace") for p in dataset.pairs()
    ]


@pytest.mark.parametrize(
    ("flaw", "label"),
    [
        ({"skip_threshold": 1}, None),
        ({"skip_threshold": 0.9}, 0),
        ({"equal_threshold": 0.3}, 0.5),
        ({"equal_threshold": 0.2}, 0),
    ],
)
def test_thresholds_do_not_depend_on_which_side_is_longer(flaw, label):
    short, long = Segment(episode(2, 1.0), TASK, 0, 2), Segment(episode(6, 0.5), TASK, 0, 6)
    teacher, rng = ImperfectTeacher(mean_reward=1, **flaw), np.random.default_rng(0)
    one, mirrored = teacher(short, long, rng), teacher(long, short, rng)
    assert (one and one.label, mirrored and 1 - mirrored.label) == (label, label)


def test_a_sheet_comes_back_with_its_lengths_and_soft_labels(dataset, tmp_path, capsys):
    export_pairs(dataset, tmp_path / "sheet.csv")
    again = import_labels(dataset, "again", tmp_path / "sheet.csv").pairs(labels="again")
    assert again == [replace(pair, annotator="again", votes=None) for pair in dataset.pairs()]
    assert "warning" not in capsys.readouterr().err


def test_clips_have_their_own_lengths_the_first_camera_and_the_frame_rate(dataset):
    with browsing_page(dataset, LabelSettings(port=0)) as address:
        clips, fetch = f"{address}clips/{dataset.pairs()[0].pair_id}", build_opener(ProxyHandler({})).open
        shown = [fetch(f"{clips}/{side}.mp4", timeout=60).read() for side in ("left", "right")]
    assert [len(decode_video(clip)) for clip in shown] == [3, 7]
    assert decode_video(shown[1]).mean() == pytest.approx(40, abs=3)
    with av.open(io.BytesIO(shown[1])) as container:
        assert container.streams.video[0].average_rate == 5

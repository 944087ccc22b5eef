from collections import Counter

import numpy as np
import pytest

from annotators import AnnotateSettings, Aspect, Segment, annotate
from annotators.teachers.aspects import BUILT_IN_ASPECTS, action_aspects
from data_cards import Episode, Pair, PrefkitError, TaskInfo, open_dataset, write_dataset
from datagen import load_simulator

ASPECTS = {aspect.name: aspect for aspect in (*BUILT_IN_ASPECTS, *load_simulator("metaworld").aspects())}
TRUE_OF = {
    "progress": lambda o, a, r: r.sum(),
    "smooth": lambda o, a, r: -np.hypot.reduce(a[1:] - a[:-1], axis=1).sum(),
    "effort": lambda o, a, r: -np.hypot.reduce(a, axis=1).sum(),
    "more_speed": lambda o, a, r: np.hypot.reduce(o[1:, :3] - o[:-1, :3], axis=1).sum(),
    "less_speed": lambda o, a, r: -TRUE_OF["more_speed"](o, a, r),
    "more_height": lambda o, a, r: o[:, 2].sum(),
    "less_height": lambda o, a, r: -o[:, 2].sum(),
    "more_opening": lambda o, a, r: o[:, 3].sum(),
    "less_opening": lambda o, a, r: -o[:, 3].sum(),
    "direct": lambda o, a, r: TRUE_OF["more_speed"](o[::8], a, r) / TRUE_OF["more_speed"](o, a, r),
}


def judge(command, *flags, fails=False):
    return command("pref-gen", "annotate", "data/metaworld", "--teacher", "aspects", *flags, fails=fails)


@pytest.mark.slow
def test_every_reason_is_true_and_evaluation_has_wordings_of_its_own(metaworld_copy, command):
    judge(command, "--name", "tastes")
    dataset, said, keys = open_dataset(metaworld_copy), {}, Counter()
    for split in dataset.splits:
        episodes = {episode.episode_id: episode for episode in dataset.episodes(split)}
        for pair in dataset.pairs(split, "tastes"):
            sides = [(episodes[name], slice(start, start + 32)) for name, start, _ in pair.spans]
            arrays = [(e.observations[s.start : s.stop + 1], e.actions[s], e.rewards[s]) for e, s in sides]
            a, b = (TRUE_OF[pair.reason_key](*(array.astype(float) for array in each)) for each in arrays)
            assert pair.label == (a > b)
            said.setdefault(split, set()).add(pair.reason)
            keys[pair.reason_key] += 1
    assert keys.keys() == TRUE_OF.keys()
    assert not said["train"] & (said["validation"] | said["test_heldout"])
    info = dataset.manifest.label_sets["tastes"]
    assert (info.settings["aspects"], info.dense, info.remakeable) == (list(ASPECTS), False, True)


@pytest.mark.slow
def test_a_label_depends_on_neither_the_budget_nor_the_reasons(metaworld_copy, command):
    judge(command, "--name", "all", "--aspects", " Speed, effort,")
    judge(command, "--name", "few", "--aspects", "speed,effort", "--budget", 30, "--reasons", "none")
    dataset = open_dataset(metaworld_copy)
    labels = {pair.pair_id: (pair.label, pair.score_a) for pair in dataset.pairs(labels="all")}
    assert [(p.label, p.score_a, p.reason) for p in dataset.pairs(labels="few")] == [
        (*labels[pair.pair_id], None) for pair in dataset.pairs(labels="few")
    ]
    assert "--reasons none" in dataset.manifest.label_sets["few"].settings["command"]


def test_each_way_of_liking_an_aspect_has_32_wordings_of_its_own():
    groups = [group for aspect in ASPECTS.values() for group in (aspect.more, aspect.less) if group]
    assert {len(group) for group in groups} == {32}
    assert len({sentence for group in groups for sentence in group}) == 32 * len(groups)


@pytest.mark.parametrize(("turn", "directness"), [(0, 1), (np.pi, 0)])
def test_a_straight_line_is_direct_and_a_shuttle_is_not(turn, directness):
    steps = np.exp(1j * turn * np.arange(16))
    path = np.cumsum([0, *steps])
    episode = Episode(
        task="t", policy="p", observations=np.c_[path.real, path.imag, np.ones(17)], actions=np.ones((16, 1))
    )
    info = TaskInfo(instruction="go", observation_fields=["hand_x", "hand_y", "hand_z"], action_fields=["a"])
    measured = [ASPECTS[name](Segment(episode, info, 0, 16)) for name in ("direct", "speed", "height", "smooth")]
    assert measured == pytest.approx([directness, 1, 1, 0], abs=1e-9)


@pytest.fixture
def logs(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        Episode(task="wipe", policy="p", observations=rng.normal(size=(8, 2)), actions=rng.normal(size=(8, 2)))
        for _ in range(8)
    ]
    words = {"task": "wipe", "instruction": "wipe", "start_a": 0, "start_b": 0, "length": 8, "annotator": "x"}
    pairs = [
        Pair(episode_a=a.episode_id, episode_b=b.episode_id, label=1, **words)
        for n, a in enumerate(episodes)
        for b in episodes[:n]
    ]
    return write_dataset(tmp_path / "wipe", {"train": episodes}, pairs)


def test_logs_get_the_aspects_of_actions_and_any_other_is_refused_by_its_need(logs):
    dataset = annotate(logs, "tastes", AnnotateSettings(teacher="aspects"))
    assert {pair.reason_key for pair in dataset.pairs(labels="tastes")} == {"smooth", "effort"}
    for name, need in (("height", "the observation fields hand_z"), ("progress", "rewards")):
        with pytest.raises(PrefkitError, match=f"{name} .*{need}.*smooth, effort"):
            annotate(logs, "other", AnnotateSettings(teacher="aspects", aspects=name))


def test_a_users_own_aspect_decides_and_its_set_is_not_taken_to_be_free(logs, tmp_path, monkeypatch):
    (tmp_path / "my_aspects.py").write_text(
        "from annotators import Aspect\n"
        "left = Aspect('left', lambda s: s.episode.observations[0, 0], less=['it starts on the left'])\n"
        "broken = Aspect('broken', lambda s: float('nan'), more=['x'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    dataset = annotate(logs, "own", AnnotateSettings(teacher="aspects", aspects="my_aspects:left"))
    first = {episode.episode_id: episode.observations[0, 0] for episode in dataset.episodes()}
    for pair in dataset.pairs(labels="own"):
        assert (pair.label, pair.reason) == (first[pair.episode_a] < first[pair.episode_b], "it starts on the left")
    assert not dataset.manifest.label_sets["own"].remakeable
    with pytest.raises(PrefkitError, match=r"broken .*nan"):
        annotate(logs, "bad", AnnotateSettings(teacher="aspects", aspects="my_aspects:broken"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AnnotateSettings(teacher="oracle", aspects="speed"), "is for --teacher aspects"),
        (lambda: AnnotateSettings(teacher="aspects", reasons_only=True), "Leave out --reasons-only"),
        (lambda: AnnotateSettings(teacher="aspects", aspects=ASPECTS["speed"]), "as module:name"),
        (lambda: Aspect("x", len), "has no sentences"),
        (lambda: Aspect("x", len, more="it is good"), "a list of sentences"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(PrefkitError, match=message):
        make()


def test_where_actions_are_positions_holding_still_takes_no_effort_and_a_steady_sweep_is_smooth():
    info = TaskInfo(instruction="go", observation_fields=["o"], action_fields=["joint"])
    smooth, effort = action_aspects(absolute=True)
    for targets, expected in (([3, 3, 3, 3], (0, 0)), ([0, 1, 2, 3], (0, 1)), ([0, 1, 0, 1], (-2, 1))):
        episode = Episode(task="t", policy="p", observations=np.ones((4, 1)), actions=np.c_[targets])
        assert (smooth(Segment(episode, info, 0, 4)), effort(Segment(episode, info, 0, 4))) == expected
    assert load_simulator("maniskill").facts().absolute_actions

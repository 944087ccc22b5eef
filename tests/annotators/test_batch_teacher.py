"""A teacher that is asked several pairs at a time, and may look at them."""

import sys

import numpy as np
import pytest

from annotators import AnnotateSettings, Judgment, Teacher, annotate
from data_cards import Episode, Pair, PrefkitError, encode_video, open_dataset, write_dataset


def by_chance(a, b, rng):
    draw = rng.random()
    return None if draw < 0.2 else Judgment(draw, a.start, b.start, "by chance")


class Batched(Teacher):
    def __init__(self, batch_size=16, spoil=lambda sizes, answers: answers):
        self.batch_size, self.log = batch_size, {"sizes": [], "spoil": spoil}

    def judge(self, comparisons):
        self.log["sizes"].append(len(comparisons))
        return self.log["spoil"](self.log["sizes"], [by_chance(each.a, each.b, each.rng) for each in comparisons])


class Brightness(Teacher):
    def judge(self, comparisons):
        for a, b in (each.frames() for each in comparisons):
            yield Judgment(0.5, a[0].mean(), b[-1].mean())


@pytest.fixture
def write(tmp_path):
    """Fifty pairs of five steps. Frame t of episode i is grey, at the level 20 i + 10 t."""

    def run(videos=False, frames=11):
        episodes = [
            Episode(task="t", policy="p", observations=np.full((11, 1), i), actions=np.zeros((10, 1))) for i in range(6)
        ]
        ids = [episode.episode_id for episode in episodes]
        levels = {name: 20 * i + 10 * np.arange(11, dtype=np.uint8) for i, name in enumerate(ids)}
        spans = [(ids[i], j, ids[(i + 1 + k) % 6], 5 - j) for i in range(5) for j in range(5) for k in range(2)]
        pairs = [
            Pair(
                task="t",
                instruction="go",
                episode_a=a,
                start_a=i,
                episode_b=b,
                start_b=j,
                length=5,
                label=1,
                annotator="x",
            )
            for a, i, b, j in spans
        ]
        films = {
            name: encode_video(np.tile(grey[:frames, None, None, None], (1, 16, 16, 3)))
            for name, grey in levels.items()
        }
        return write_dataset(tmp_path / "data", {"train": episodes}, pairs, videos=films if videos else None), levels

    return run


def answers(dataset, name):
    return [
        (p.pair_id, p.label, p.score_a, p.score_b, p.reason) for p in open_dataset(dataset.root).pairs("train", name)
    ]


@pytest.mark.parametrize(("size", "sizes"), [(1, [1] * 50), (16, [16, 16, 16, 2]), (4096, [50])])
def test_the_size_of_a_batch_changes_no_answer(write, size, sizes):
    (dataset, _), teacher = write(), Batched(size)
    annotate(dataset, "single", AnnotateSettings(teacher=by_chance))
    annotate(dataset, "batched", AnnotateSettings(teacher=teacher))
    assert answers(dataset, "batched") == answers(dataset, "single") and 30 < len(answers(dataset, "single")) < 50
    assert teacher.log["sizes"] == sizes


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda given: given[1:], "gave 15 answers to 16 comparisons"),
        (lambda given: [*given[:-1], 7], "returned 7"),
        (lambda given: dict(enumerate(given)), "a dict does not list answers in order"),
    ],
)
def test_a_faulty_batch_is_dropped_whole_and_asked_again(write, spoil, cause):
    dataset, _ = write()
    teacher = Batched(spoil=lambda sizes, given: spoil(given) if len(sizes) == 3 else given)
    with pytest.raises(PrefkitError, match=rf"(?s){cause}.*32 answers"):
        annotate(dataset, "batched", AnnotateSettings(teacher=teacher))
    annotate(dataset, "batched", AnnotateSettings(teacher=teacher))
    annotate(dataset, "single", AnnotateSettings(teacher=by_chance))
    assert answers(dataset, "batched") == answers(dataset, "single")
    assert teacher.log["sizes"] == [16, 16, 16, 16, 2]


@pytest.mark.parametrize("videos", [True, False])
def test_frames_are_those_of_each_side(write, videos):
    dataset, levels = write(videos)

    def render(segment):
        return np.tile(
            levels[segment.episode.episode_id][segment.start : segment.stop + 1, None, None, None], (1, 2, 2, 3)
        )

    if not videos:
        with pytest.raises(PrefkitError, match="render="):
            annotate(dataset, "seen", AnnotateSettings(teacher=Brightness))
    pairs = annotate(dataset, "seen", AnnotateSettings(teacher=Brightness), render=None if videos else render).pairs(
        "train", "seen"
    )
    expected = [(levels[p.episode_a][p.start_a], levels[p.episode_b][p.start_b + 5]) for p in pairs]
    assert len(pairs) == 50
    np.testing.assert_allclose([(pair.score_a, pair.score_b) for pair in pairs], expected, atol=3)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "abstract method.*judge"),
        ("batch_size = 0; judge = print", "batch_size of 0"),
        ("judge = print\n    def __init__(self, model): ...", "cannot be made.*model"),
    ],
)
def test_a_teacher_that_lacks_a_part_is_refused_before_any_work(write, tmp_path, monkeypatch, body, cause):
    dataset, _ = write()
    (tmp_path / "partial_teacher.py").write_text(f"import annotators\nclass Mine(annotators.Teacher):\n    {body}\n")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("partial_teacher", None)
    with pytest.raises(PrefkitError, match=cause):
        annotate(dataset, "mine", AnnotateSettings(teacher="partial_teacher:Mine"))
    assert not (dataset.root / "journals").exists()


def test_a_teacher_cannot_reorder_what_it_is_asked(write):
    class Sorting(Teacher):
        def judge(self, comparisons):
            comparisons.sort(key=lambda each: each.a.start)
            return [1] * len(comparisons)

    with pytest.raises(PrefkitError, match="in the same order"):
        annotate(write()[0], "sorted", AnnotateSettings(teacher=Sorting))


def test_a_video_without_its_final_observation_gives_as_many_frames(write):
    class Counting(Teacher):
        def judge(self, comparisons):
            return [Judgment(1, *map(len, each.frames())) for each in comparisons]

    pairs = annotate(write(True, frames=10)[0], "seen", AnnotateSettings(teacher=Counting)).pairs("train", "seen")
    assert {(pair.score_a, pair.score_b) for pair in pairs} == {(6, 6)} and 5 in {pair.start_b for pair in pairs}


def test_reasons_that_cannot_be_given_are_refused_after_the_first_batch(write):
    teacher = Batched(4, lambda sizes, given: [1] * len(given))
    with pytest.raises(PrefkitError, match="no reward terms"):
        annotate(write()[0], "explained", AnnotateSettings(teacher=teacher, reasons="softmax"))
    assert teacher.log["sizes"] == [4]


@pytest.mark.parametrize("edit", ["", "Mine.prompt = 'faster'", "judge.prompt = 'faster'", "judge = Mine()"])
def test_a_notebooks_teacher_goes_on_only_while_it_is_untouched(write, edit):
    class Mine(Batched):
        __module__, prompt = "notebook", "safer"

        def __init__(self):
            super().__init__(spoil=lambda sizes, given: given[len(sizes) == 2 :] if self is first else given)

    dataset, _ = write()
    first = Mine()
    with pytest.raises(PrefkitError, match="15 answers"):
        annotate(dataset, "x", AnnotateSettings(teacher=first))
    exec(edit, cell := {"Mine": Mine, "judge": first})
    settings = AnnotateSettings(teacher=cell["judge"])
    if edit:
        with pytest.raises(PrefkitError, match="--keep-answers"):
            annotate(dataset, "x", settings)
    asked = sum(cell["judge"].log["sizes"])
    annotate(dataset, "x", settings, keep_answers=bool(edit))
    assert sum(cell["judge"].log["sizes"]) - asked == 50 - 16

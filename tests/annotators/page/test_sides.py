import pytest

from annotators.page.sides import doubtful_word, swap_sides

TASK = "push the puck to a goal"


@pytest.mark.parametrize(
    ("typed", "swapped"),
    [
        ("A reaches the goal, B does not", "B reaches the goal, A does not"),
        ("a reaches a goal and b doesn't", "b reaches a goal and a doesn't"),
        ("A barely moves. B's path is a short one", "B barely moves. A's path is a short one"),
        ("A dropped the cube", "B dropped the cube"),
        ("b takes a smoother path than a", "a takes a smoother path than b"),
        ("In clip a the arm shakes, and in A only", "In clip b the arm shakes, and in B only"),
        ("A and B both miss, (A) by less", "B and A both miss, (B) by less"),
        ("A > B, so B<A", "B > A, so A<B"),
        ("A更快，B掉了", "B更快，A掉了"),
        ("The left one is faster than the right one", "The right one is faster than the left one"),
        ("Left reaches it, right does not", "Right reaches it, left does not"),
        (
            "the clip on the right is calmer than the first video",
            "the clip on the left is calmer than the second video",
        ),
    ],
)
def test_names_of_clips_are_swapped(typed, swapped):
    assert (swap_sides(typed, TASK), doubtful_word(typed, TASK)) == (swapped, None)


@pytest.mark.parametrize(
    "reason",
    [
        "it takes a series of steps",
        "it is a continuous push",
        "it grasps first, and lifts a second later",
        "USB",
        "it is a <b>tub</b>",
        "it leaves a ~5 cm gap at 9 a.m.",
    ],
)
def test_other_words_stay(reason):
    assert (swap_sides(reason, TASK), doubtful_word(reason, TASK)) == (reason, None)


@pytest.mark.parametrize(
    ("reason", "task", "word"),
    [
        ("A smoother path", TASK, "A"),
        ("A dropped cube is worse", TASK, "A"),
        ("it picks the right one", TASK, "right"),
        ("it follows the right trajectory", TASK, "right"),
        ("it stalls in the first segment of the motion", TASK, "first"),
        ("in the other clip a cube falls off", TASK, "a"),
        ("there are two cubes and the right one is picked", TASK, "right"),
        ("the first attempt fails", TASK, "first"),
        ("first is faster", TASK, "first"),
        ("the former is faster", TASK, "former"),
        ("clip 1 is faster", TASK, "clip 1"),
        ("a hit the wall", TASK, "a"),
        ("prefer a because it is faster", TASK, "a"),
        ("it veers to the left", TASK, "left"),
        ("Left fingers slip", TASK, "Left"),
        ("it goes straight to point B", TASK, "B"),
        ("it knocks B over", "put block A on block B", "B"),
    ],
)
def test_a_doubtful_word_is_never_changed(reason, task, word):
    assert (swap_sides(reason, task), doubtful_word(reason, task)) == (reason, word)


@pytest.mark.parametrize("reason", ["in a the puck is dropped, in b it is not", "b beats a by far"])
def test_one_name_is_never_swapped_without_asking_about_the_other(reason):
    assert doubtful_word(reason, TASK) == "a"

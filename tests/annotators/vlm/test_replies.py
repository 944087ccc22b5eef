"""What is read out of a model's words, and above all what is not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annotators.teachers.reasons import typed_reason
from annotators.teachers.vlm.chat import Reply
from annotators.teachers.vlm.messages import read_choice, read_reason


@pytest.mark.parametrize(
    ("text", "choice", "reason"),
    [
        ("Choice: A\nReason: It lifts the cube. Then it stops.", "a", "It lifts the cube."),
        ("**Choice:** Clip B\n\n**Reason:**\nIt ends 0.5 cm away", "b", "It ends 0.5 cm away"),
        ("Reason: it is faster.\nFinal answer: b.", "b", "it is faster."),
        ("Choice: B. Reason: A drops it", "b", "A drops it"),
        ("Choice: B Reason: it holds on", "b", "it holds on"),
        ("Choice: B, because it holds on.", "b", "it holds on."),
        ("Clip B is better because it holds on.", "b", "it holds on."),
        ("Choice: tie\nReason: neither moves", "tie", "neither moves"),
        ('```json\n{"choice": "B", "reason": "it\\nholds on"}\n```', "b", "it holds on"),
        ("<think>Choice: A\nNo.</think>\nChoice: B", "b", None),
        ("Clip A: it falls.\nClip B: it stays.\nChoice: B", "b", None),
        ("Choice: A\nReason: 它拿起了方块。然后停下。", "a", "它拿起了方块。"),
        ("Choice: A\nReason: N/A", "a", None),
        (f"Choice: A\nReason: {'very ' * 200}", "a", None),
        (" Answer: Clip A", "a", None),
        ("Choice: tie\nReason: Neither clip A nor clip B is better.", "tie", "Neither clip A nor clip B is better."),
        ("B.", "b", None),
    ],
)
def test_a_plain_answer_is_read(text, choice, reason):
    assert read_choice(Reply(text, False, "")) == (choice, reason)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1",
        "A robot lifts the cube.",
        "Answer: a robot lifts the cube.",
        "Clip A: the robot lifts the cube.",
        "Clip A\nThe robot lifts the cube.",
        "A. The robot lifts the cube.",
        "Choice: A, B or tie",
        "Choice: A or B",
        "Choice: A/B",
        "Choice: A. B.",
        "Choice: Clip A Clip B",
        "Choice: not A",
        "Choice: A?",
        "Choice: A\nChoice: B",
        "Choice: A\nFinal answer: neither",
        "Choice: A\nReason: Clip B is better, as it holds on.",
        "Choice: A\nReason: it falls, so B is better.",
        "Choice: A\nReason: it falls, so I think B is better.",
        "Choice: A\nReason: Clip B is clearly better.",
        "Clip A is better.\nClip B is much better.",
        "Choice: A\nWait, on reflection I choose B.",
        "<thinking>\nChoice: A\n</thinking>\nI pick the second clip.",
        "Choice: A. No, wait. Answer: B",
        "Clip A is better at nothing.",
        "Clip A is not better.",
        "Neither clip A nor clip B is better.",
        "<think>Choice: A\n",
        '{"choice": "A", "answer": "B"}',
        '{"choice": "A", "choice": "B"}',
        '{"choice": ["A"]}',
        "[" * 5000,
    ],
    ids=lambda text: text[:50],
)
def test_a_doubtful_answer_is_never_guessed(text):
    assert read_choice(Reply(text, False, "")) == (None, None)


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("Choice: A", (None, None)),
        ("A", (None, None)),
        ("Let me see.\nChoice: A\nBut then", (None, None)),
        ("Choice: A\nReason: it does not", ("a", None)),
        ("Choice: A\nReason: it holds on. The other", ("a", "it holds on.")),
    ],
)
def test_the_end_of_a_reply_that_was_cut_short_is_not_read(text, read):
    assert read_choice(Reply(text, True, "")) == read


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("It holds on. It is also fast.", "It holds on."),
        ("Here is one sentence:\nReason: it holds on", "it holds on"),
        ("Clip B is better because it holds on.", "it holds on."),
        ("Clip A is better because it holds on.", None),
        ("Choice: tie\nReason: neither moves", None),
        ("Clip B is better.", None),
        ("Answer: B", None),
        ("I'm sorry, but I can't help with that.", None),
        ("Reason: I cannot see any images in your message.", None),
        ("Sure, here is one sentence. It holds on.", None),
        ("Actually, Clip A performs better.", None),
        ("The first clip is better.", None),
        ("It moves approx. 5 cm further. Then it stops.", "It moves approx. 5 cm further."),
        ("1", None),
    ],
)
def test_an_explanation_must_be_a_sentence_for_the_winner(text, reason):
    assert read_reason(Reply(text, False, ""), "b") == reason


@pytest.mark.slow
@given(st.text())
def test_any_reason_is_one_that_a_sheet_would_take_back(text):
    _, reason = read_choice(Reply(f"Choice: A\nReason: so {text}", False, ""))
    assert reason is None or (typed_reason(reason) and reason.isprintable())

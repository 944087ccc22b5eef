"""What the audit and the card say of a model."""

import pytest
from markdown_it import MarkdownIt

from annotators import AnnotateSettings, annotate, merge_labels
from data_cards import audit_dataset, open_dataset
from data_cards.card.user_text import END


@pytest.fixture
def short_card():
    """These tests read the whole card."""


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("data_cards.card.plots.png", lambda draw: b"")


def card(dataset):
    return (dataset.root / "README.md").read_text()


def test_agreement_and_side_bias_are_those_of_the_answers(write, server, ask):
    def answer(call):  # Of 40 pairs, 18 are right, 2 wrong, 15 go to the first clip, 1 to the second, and 4 tie.
        right, wrong = ("A", "B") if call.brighter == "A" else ("B", "A")
        return ([right] * 18 + [wrong] * 2 + ["A"] * 15 + ["B"] + ["tie"] * 4)[(call.number - 1) // 2]

    data, server.answer = write(40), answer
    ask(data, concurrency=1)
    report = audit_dataset(data.root)
    (trust,) = report.models
    assert (trust.same_in_both_orders, trust.first_in_both_orders, trust.second_in_both_orders) == (24, 15, 1)
    assert [f.kind for f in report.findings if f.kind.startswith("model")] == ["model_side"]
    text = card(data).replace("\\", "")
    assert "| seen | vlm/seer (model-labelled) |" in text and "simulated teacher follows" not in text
    assert "| seen | labels and reasons | seer | seer-2026 fp_1 | 80 | 0 | 0 |" in text
    assert "| seen | seer | pairs | 40 | 20 | 90% (68% to 99%) |" in text  # As tables of Clopper and Pearson have it.
    assert "| seen | seer | 40 | 60% (24 of 40) | 69% (50 of 72) |" in text
    assert "chose whichever clip came first in 15 of 40 pairs" in text and "Which clip does the task better?" in text


def test_a_model_gets_no_credit_for_rows_or_votes_that_are_not_independent(data, server, ask):
    annotate(data, "some", AnnotateSettings(teacher="oracle", budget=4))
    ask(data, extend="some")
    ask(data, "why", labels="seen", reasons_only=True)
    annotate(data, "more", AnnotateSettings(teacher="oracle", reasons_only=True, reasons="keep", labels="why"))
    merge_labels(data, "all", "pairs,seen")
    report = audit_dataset(data.root)
    (trust,) = report.models
    assert (trust.labels, trust.pairs) == ("seen", 2)
    assert [(found.other, found.shared) for found in trust.agreement] == [("pairs", 2), ("more", 2)]
    assert "2 of the 2 pairs that neither calls a tie. That may be no better than chance" in card(data)
    assert "labels from the set seen, reasons by the model seer (model-written); model-labelled |" in card(data)
    assert "| all | pairs, seen (the mean of these sets); partly model-labelled |" in card(data)


def test_a_models_text_and_a_prompt_stay_text(data, server, ask, tmp_path, command):
    hostile = f"<script>x</script> | [a](http://b)\n```\n# c {END}"
    (prompt := tmp_path / "prompt.txt").write_text(f"{{clip_a}} {{clip_b}} {hostile}")

    def answer(call):
        status, body, headers = server.completion(f"Choice: {call.brighter}\nReason: {hostile}")
        return status, body | {"system_fingerprint": hostile}, headers

    server.answer = answer
    ask(data, prompt=prompt, model="<b>seer</b>")
    page = MarkdownIt("commonmark").enable("table").render(card(data).partition("\n---\n")[2])
    assert page.count("&lt;script&gt;x&lt;/script&gt; | [a](http://b)") == 3  # The prompt, the revision and a reason.
    assert "<script" not in page and "<b>" not in page and 'href="http' not in page and page.count("<h1>") == 1
    command("pref-gen", "card", data.root)
    assert not list(data.root.glob("README.edited*"))


@pytest.mark.slow
def test_the_manual_labels_and_explains_through_a_server_and_recouple_trains(write, server, command, manual_commands):
    data = write(20, name="data/metaworld")
    commands = manual_commands("--teacher vlm .*--endpoint")
    for words in commands:
        words[words.index("--endpoint") + 1] = server.url
        command(*words)
    (train,) = manual_commands("recouple .*--labels explained")
    command(*train, "--steps", 2, "--hidden-size", 4, "--device", "cpu")
    explained = open_dataset(data.root).pairs("train", "explained")
    assert [pair.reason for pair in explained] == [
        f"Clip {p.choice.upper()} is the brighter one." for p in data.pairs()
    ]
    assert "A model's bias toward a side" in command("pref-gen", "audit", data.root)

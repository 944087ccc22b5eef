"""``label --aspects``, and all that reads its label sets. Segment a is the smoother, and b the faster."""

import csv
from dataclasses import replace

import httpx2
import pytest
from playwright.sync_api import expect

import annotators
import data_cards
from annotators import LabelSettings, labelling_page
from data_cards import PrefkitError, open_dataset, validate
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo
from tests.annotators.page.labeller import HTML, write

pytestmark = pytest.mark.slow


def label(root, name, choices, answers=100, **settings):
    """Answers each aspect with its choice, and gives the page's last state."""
    with (
        labelling_page(root, name, LabelSettings(port=0, aspects=list(choices), **settings)) as address,
        httpx2.Client(base_url=address, trust_env=False) as page,
    ):
        state = page.get("api/state").json()
        while (question := state["question"]) and (answers := answers - 1) >= 0:
            body = {"token": question["token"], "choice": choices[question["aspect"]]}
            state = page.post("api/answer", json=body).raise_for_status().json()
            assert page.post("api/answer", json=body).status_code == 409
        return state


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("aspects") / "d")
    label(root, "ann", {"smooth": "left", "fast": "right"})
    label(root, "bob", {"fast": "right", "smooth": "tie"}, labels="ann")
    return root


def test_one_viewing_gives_several_labels_with_ties_skips_undo_and_a_reload(ann, tab):
    def asks(aspect):
        expect(tab.locator("#aspects [aria-current=true]")).to_have_text(aspect)
        expect(tab.locator("#prompt")).to_contain_text(aspect)
        expect(ann.button("Skip")).to_be_enabled()

    ann.open(aspects=f"Smooth, gentle  grasp,a{HTML}", budget=2)
    odd = f"a{HTML}".replace(" ", "_")
    tab.evaluate("document.querySelector('video').id = 'first'")
    tab.keyboard.press("ArrowLeft")
    asks("gentle grasp")
    assert tab.locator("video#first").count() == 1
    tab.keyboard.type("words")
    tab.keyboard.press("ArrowUp")
    asks(f"a{HTML}")
    tab.reload()
    expect(tab.locator("#aspects span")).to_have_text(["smooth: A", "gentle grasp: tie", f"a{HTML}"])
    ann.sees(0)
    tab.keyboard.press("ArrowLeft")
    ann.sees(1)
    expect(ann.button("Undo")).to_be_enabled()
    tab.keyboard.press("Control+z")
    ann.sees(0)
    tab.keyboard.press("ArrowRight")
    ann.sees(1)
    with ann.slow():
        tab.keyboard.press("ArrowDown")
        tab.keyboard.press("ArrowLeft")
    expect(tab.locator("#message")).to_contain_text("too soon")
    asks("gentle grasp")
    assert (tab.title(), tab.locator("img, b").count()) == ("prefkit", 0)
    pairs = ann.pairs()
    assert [(pair.aspect, pair.label) for pair in pairs] == [("smooth", 1), ("gentle_grasp", 0.5), (odd, 0)]
    assert all(pair.reason == pair.reason_key == pair.aspect and pair.spans == pairs[0].spans for pair in pairs)
    ann.browse(labels="ann")
    expect(tab.locator("#judgments")).to_contain_text("ann/gentle_grasptie")


@pytest.mark.parametrize("stored", [True, False])
def test_a_sitting_goes_on_in_the_middle_of_a_pair(tmp_path, stored):
    root, choices = write(tmp_path / "d"), {"smooth": "left", "fast": "right"}
    if not stored:
        with edit_dataset(root) as draft:
            draft.remove_labels("pairs")
            del draft.manifest.label_sets["pairs"]
    assert label(root, "ann", choices, answers=3, budget=3)["done"] == 1
    assert label(root, "ann", dict(reversed(choices.items())), budget=3, seed=1)["done"] == 3
    pairs = open_dataset(root).pairs(labels="ann")
    assert [pair.aspect for pair in pairs] == ["smooth", "fast", "smooth", "fast", "fast", "smooth"]
    assert [pair.spans for pair in pairs[::2]] == [pair.spans for pair in pairs[1::2]]
    assert ({(pair.aspect, pair.label) for pair in pairs}, validate(root)) == ({("smooth", 1), ("fast", 0)}, [])
    for other in ({"aspects": "smooth"}, {"labels": "ann"}):
        with (
            pytest.raises(PrefkitError, match="--aspects smooth,fast"),
            labelling_page(root, "ann", LabelSettings(**other)),
        ):
            pass


@pytest.mark.parametrize(
    "flags", [["a", "--browse"], [" , "], ["a;b"], ["=1+1"], ["a", "--grade"], ["a", "--reasons-only"]]
)
def test_aspects_that_cannot_be_asked_are_refused(root, command, flags):
    assert "--aspects" in command("pref-gen", "label", root, "--name", "cy", "--aspects", *flags, fails=True)


def test_the_audit_and_the_card_keep_aspects_apart(root):
    report = data_cards.audit_dataset(root)
    rows = [(r.labels, r.a_wins, r.b_wins, r.contradictions) for r in report.balance if "ann" in r.labels]
    assert rows == [("ann/smooth", 10, 0, 0), ("ann/fast", 0, 10, 0)]
    assert [(r.labels, r.other, r.shared, r.decided, r.agreement) for r in report.agreement] == [
        ("ann", "bob", 20, 10, 1)
    ]
    (line,) = (line for line in (root / "README.md").read_text().splitlines() if line.startswith("| bob |"))
    assert "50%" in line


def test_each_aspect_has_its_own_ranking(root, command):
    assert "--aspect" in command("pref-gen", "ranking", root, "--labels", "ann", fails=True)
    assert "smooth, fast" in command("pref-gen", "ranking", root, "--labels", "ann", "--aspect", "x", fails=True)
    assert "pref-train rfp" in command("pref-gen", "ranking", root, "--labels", "ann", "--aspect", "Fast")
    ids = [episode.episode_id for episode in open_dataset(root).episodes()]
    for aspect, order in (("smooth", ids), ("fast", ids[::-1])):
        assert [row.episode_id for row in annotators.rank_by_answers(root, "ann", aspect=aspect)] == order


def test_merging_and_settling_go_aspect_by_aspect(tmp_path):
    root = write(tmp_path / "d")
    label(root, "ann", {"smooth": "left", "fast": "right"}, budget=1)
    label(root, "bob", {"smooth": "right", "fast": "right"}, budget=1)
    assert label(root, "cy", {"smooth": "left"}, disagree="ann,bob")["done"] == 1
    for name, final, smooth in (("both", None, 0.5), ("settled", "cy", 1)):
        pairs = annotators.merge_labels(root, name, "ann,bob", final=final).pairs(labels=name)
        assert [(pair.aspect, pair.label) for pair in pairs] == [("smooth", smooth), ("fast", 0)]
    assert validate(root) == []
    with pytest.raises(PrefkitError, match="smooth"):
        data_cards.export_pairs(root, tmp_path / "one.npz", labels="cy")
    with pytest.raises(PrefkitError, match="by aspect"):
        annotators.merge_labels(root, "mixed", "ann,pairs")


def test_an_edited_export_comes_back_with_its_aspects(tmp_path):
    root, sheet = write(tmp_path / "d"), tmp_path / "ann.csv"
    label(root, "ann", {"smooth": "left", "fast": "right"}, budget=1)
    data_cards.export_pairs(root, sheet, labels="ann")
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert [row["aspect"] for row in rows] == ["smooth", "fast"]
    sheet.write_text(sheet.read_text().replace(",b,fast,", ",a,fast,"))
    pairs = annotators.import_labels(root, "edited", sheet).pairs(labels="edited")
    assert [(pair.aspect, pair.reason_key, pair.label) for pair in pairs] == [
        ("smooth", "smooth", 1),
        ("fast", "fast", 1),
    ]
    with edit_dataset(root) as draft:
        draft.add_labels(
            "odd", LabelSetInfo(origin="import", annotator="x"), [("train", [replace(pairs[0], reason="x")])]
        )
    assert ["aspect" in problem for problem in validate(root)] == [True]


@pytest.mark.parametrize(
    "words",
    [
        "pref-train bt --data DIR --labels ann",
        "pref-train cpl --data DIR --labels ann",
        "pref-gen annotate DIR --name x --labels ann --teacher oracle",
        "pref-gen annotate DIR --name x --extend ann --teacher oracle",
        "pref-gen label DIR --name x --labels ann --reasons-only",
        "pref-gen export DIR --labels ann --unlabelled --out sheet",
        "pref-gen export DIR --labels ann --out ann.npz",
    ],
)
def test_what_wants_one_overall_preference_refuses(root, command, words):
    message = command(*(root if word == "DIR" else word for word in words.split()), fails=True)
    assert "smooth" in message
    assert "fast" in message


def test_a_torch_dataset_and_folds_take_a_pairs_answers_as_they_are(root):
    from trainer import PairDataset
    from trainer.runs.verdict import episode_folds

    with pytest.raises(PrefkitError, match="aspects="):
        PairDataset(root, labels="ann")
    items = PairDataset(root, labels="ann", aspects="fast", cameras=[])
    assert [(items[n]["aspect"], items[n]["label"]) for n in range(len(items))] == [("fast", 0)] * 10
    pairs = [
        replace(p, episode_a=f"{n // 2}a", episode_b=f"{n // 2}b")
        for n, p in enumerate(open_dataset(root).pairs(labels="ann"))
    ]
    folds = episode_folds(pairs)
    assert sorted(n for fold in folds for n in fold.held) == list(range(20))
    assert not any({pairs[n].spans for n in fold.held} & {pairs[n].spans for n in fold.trained} for fold in folds)

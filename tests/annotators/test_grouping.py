"""pref-gen reasons: grouping what people wrote, and the sheet that corrects it."""

import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from annotators import group_reasons
from data_cards import Episode, Pair, PrefkitError, open_dataset, write_dataset
from data_cards.card.dataset import edit_dataset

MEANINGS = {
    "faster": {"speed": 1},
    "it is fatser": {"speed": 1},
    "it doesn't rush": {"speed": -1},
    "way too slow": {"speed": 1},
    "A moves slowly": {"speed": -1},
    "B is slow": {"speed": 1},
    "the other one was jerky": {"smoothness": 1},
    "smoother than the other one": {"smoothness": 1},
    "the other was slow and shaky, this one stays low": {"speed": 1, "smoothness": 1, "height": -1},
    "jerky": {"smoothness": 1},
    "wanders": {"directness": 1},
    "jerky but quick": {},
    "the other one wasnt smooth at all": {"smoothness": 1},
    "better than the jerky one": {"smoothness": 1},
    "the other one should speed up": {},
    "no idea": {},
}
SAME = {"task": "t", "instruction": "do it", "start_a": 0, "start_b": 0, "length": 2, "label": 1, "annotator": "x"}


def write(folder, reasons):
    """Each reason is given five times, and a always wins."""
    episodes = [
        Episode(task="t", policy="p", observations=np.full((3, 1), n), actions=np.ones((2, 1))) for n in range(18)
    ]
    pairs = [
        Pair(episode_a=a.episode_id, episode_b=b.episode_id, reason=reason, **SAME)
        for (a, b), reason in zip(itertools.combinations(episodes, 2), [*reasons] * 5, strict=False)
    ]
    return write_dataset(folder, {"train": episodes}, pairs).root


def grouped(root, **options):
    return {reason.text: reason.aspects for reason in group_reasons(root, "pairs", **options)}


@pytest.mark.slow
def test_reasons_are_grouped_by_what_the_winner_had_and_stay_as_typed(command, tmp_path):
    before = open_dataset(
        root := write(tmp_path / "data", [*MEANINGS, "keeps the cup upright", "the other one tilts the cup"])
    ).pairs()
    command("pref-gen", "reasons", root, "--labels", "pairs")
    found = grouped(root)
    assert {text: found[text] for text in MEANINGS} == MEANINGS
    assert found["keeps the cup upright"] == found["the other one tilts the cup"] != {}
    assert not found["keeps the cup upright"].keys() & {"speed", "smoothness", "height"}
    assert open_dataset(root).pairs() == before
    assert all("DeBERTa" in group.by for group in open_dataset(root).manifest.reason_groups.values())
    rows = {row["reason"]: row for row in csv.DictReader(Path("reasons.csv").read_text("utf-8-sig").splitlines())}
    assert [rows["it doesn't rush"][column] for column in ("more", "less", "pairs")] == ["", "speed", "5"]


@pytest.mark.slow
def test_several_languages_are_grouped_together(tmp_path):
    signs = {"es más rápido": 1, "der andere war zu schnell": -1, "plus rapide": 1, "faster": 1}
    signs |= {"più lento dell'altro": -1, "weniger schnell": -1}
    signs |= {"另一个太慢了": 1, "太快了": -1, "更快": 1, "もう一方は遅かった": 1}
    assert grouped(write(tmp_path / "data", signs)) == {text: {"speed": sign} for text, sign in signs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("slow_wins", "expected"), [(True, {"speed": -1}), (False, {})])
def test_a_reason_whose_winners_go_against_its_reading_is_left_out(slow_wins, expected, tmp_path):
    rng, texts = np.random.default_rng(0), ["slow"] * 20 + ["faster", "B is slow", "A is fast", "way too slow"] * 6
    episodes, pairs = [], []
    for text in texts:
        speeds = np.sort(rng.random(2))[:: 1 if slow_wins and text == "slow" else -1]
        steps = (rng.normal(size=(1, 3)) + np.arange(3)[:, None] * [speed, 0, 0] for speed in speeds)
        a, b = (Episode(task="t", policy="p", observations=own, actions=rng.normal(size=(2, 1))) for own in steps)
        episodes += [a, b]
        pairs.append(Pair(episode_a=a.episode_id, episode_b=b.episode_id, reason=text, **SAME))
    found = grouped(write_dataset(tmp_path / "data", {"train": episodes}, pairs).root)
    assert found == {text: {"speed": 1} for text in texts} | {"slow": expected}


@pytest.mark.slow
def test_a_reason_that_names_a_side_is_grouped_for_each_winner(tmp_path):
    with edit_dataset(root := write(tmp_path / "data", ["A is slower"])) as draft:
        turned = [replace(pair, label=0) for pair in draft.dataset.pairs()]
        draft.add_labels("other", draft.manifest.label_sets["pairs"], [("train", turned)])
    found = [group_reasons(root, labels)[0].aspects["speed"] for labels in ("pairs", "other", "pairs")]
    assert found == [-1, 1, -1]


@pytest.fixture
def sheet(tmp_path):
    """A dataset, and a function that hands back these cells for the reason ``=quick``."""
    root = write(tmp_path / "data", ["=quick"])

    def hand_back(cells, header="pair_id,more,less,reason"):
        (tmp_path / "in.csv").write_text(f"{header}\n{open_dataset(root).pairs()[0].pair_id},{cells}\n")
        return grouped(root, corrections=tmp_path / "in.csv", out=tmp_path / "out.csv")

    return root, hand_back


def test_corrections_are_stored_as_such_and_outlast_overwrite(sheet, tmp_path):
    root, hand_back = sheet
    corrected = {"=quick": {"speed": 1, "wall_clearance": 1, "noise": -1}}
    assert hand_back('"Ｓpeed，wall clearance",noise,=quick') == corrected == grouped(root, overwrite=True)
    assert ",'=quick" in (tmp_path / "out.csv").read_text("utf-8")
    assert grouped(root, corrections=tmp_path / "out.csv") == corrected
    (stored,) = json.loads((root / "manifest.json").read_text())["reason_groups"].values()
    assert stored["by"] == "corrected"
    assert hand_back(",,=quick") == {"=quick": {}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["speed,speed,=quick"], "both"),
        (["-speed,,=quick"], "no name"),
        (["speed,noise,,=quick"], "line 2"),
        (["speed,,slow"], "only more and less"),
        (["speed,=quick", "pair_id,more,reason"], "column less"),
    ],
)
def test_a_wrong_sheet_stores_nothing(given, cause, sheet):
    root, hand_back = sheet
    with pytest.raises(PrefkitError, match=cause):
        hand_back(*given)
    assert not open_dataset(root).manifest.reason_groups


def test_labels_without_free_text_are_refused(tmp_path):
    with pytest.raises(PrefkitError, match="free text"):
        grouped(write(tmp_path / "data", [None]))

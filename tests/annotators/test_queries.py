"""From recordings to a ranking: queries, sheets, merging."""

import csv
import shutil
from pathlib import Path

import httpx2
import numpy as np
import pytest

import annotators
from annotators import AnnotateSettings, ProposeSettings
from data_cards import PrefkitError, decode_video, import_source, open_dataset, validate


@pytest.fixture(scope="module")
def imported(recordings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    return import_source(recordings.robomimic(folder / "demos.hdf5"), folder / "data").root


@pytest.fixture
def folder(imported, tmp_path):
    return shutil.copytree(imported, tmp_path / "mine")


def test_queries_stay_in_their_split_and_are_never_repeated(folder, capsys):
    first = annotators.propose(folder, ProposeSettings(pairs=10, segment_length=8)).queries()
    assert "3 of 9 train episodes" in capsys.readouterr().err
    dataset = annotators.propose(folder, ProposeSettings(pairs=1000))
    assert (validate(dataset), dataset.queries()[:10]) == ([], first)
    assert {query.lengths for query in first} == {(8, 8)}
    for split in dataset.splits:
        whole = [(episode.episode_id, 0, len(episode)) for episode in dataset.episodes(split)]
        asked = [frozenset(query.spans) for query in dataset.queries(split)]
        assert len(set(asked)) == len(asked)
        assert {frozenset((a, b)) for a in whole for b in whole if a != b} <= set(asked)
    with pytest.raises(PrefkitError, match="--segment-length"):
        annotators.propose(folder, ProposeSettings())
    with pytest.raises(PrefkitError, match=r"--segment-length.*episode"):
        ProposeSettings(segment_length="0")


def test_teachers_the_page_and_rank_take_queries(folder, command):
    queries = annotators.propose(folder, ProposeSettings(pairs=12, segment_length=4)).queries()
    with pytest.raises(PrefkitError, match="unjudged queries"):
        annotators.annotate(folder, "x", AnnotateSettings(reasons_only=True, reasons="softmax"))
    dataset = annotators.annotate(folder, "oracle", AnnotateSettings(teacher="oracle"))
    assert [pair.spans for pair in dataset.pairs(labels="oracle")] == [query.spans for query in queries]
    with annotators.labelling_page(folder, "me") as address, httpx2.Client(base_url=address, trust_env=False) as page:
        assert page.get("api/state").json()["question"]["instruction"] == "Lift"
    command(
        "pref-train", "bt", "--data", folder, "--labels", "oracle", "--inputs", "state", "--steps", 2, "--out", "bt"
    )
    command("pref-train", "rank", "bt")
    assert {row["pair_id"] for row in csv.DictReader(Path("order.csv").read_text().splitlines())} == {
        query.pair_id for query in queries
    }
    command("pref-train", "score", "bt")
    numbers = {e.episode_id: str(e.attributes["source_index"]) for s in dataset.splits for e in dataset.episodes(s)}
    scores = csv.DictReader(Path("scores.csv").read_text().splitlines())
    assert {row["episode_id"]: row["source_index"] for row in scores} == numbers


def test_a_clip_has_a_on_the_left_and_the_sheet_comes_back_filled_in(folder, recordings, command):
    dataset = annotators.propose(folder, ProposeSettings(pairs=3, eval_pairs=0))
    command("pref-gen", "export", folder, "--unlabelled", "--clips", "--out", "sheet")
    rows = list(csv.DictReader(Path("sheet/sheet.csv").read_text("utf-8-sig").splitlines()))
    numbers = {episode.episode_id: episode.attributes["source_index"] for episode in dataset.episodes()}
    for row, query in zip(rows, dataset.queries(), strict=True):
        assert (row["pair_id"], row["choice"], row["reason"]) == (query.pair_id, "", "")
        clip = decode_video(Path("sheet", row["clip"]).read_bytes())
        for column, episode in ((100, query.episode_a), (-100, query.episode_b)):
            true = recordings.frames(numbers[episode])[:, 0, 0].astype(int)
            np.testing.assert_allclose(clip[:, 70, column], true.take(range(len(clip)), 0, mode="clip"), atol=8)
        assert len(clip) == max(query.lengths) + 1
    Path("sheet/sheet.csv").write_text(Path("sheet/sheet.csv").read_text().replace(",,,", ",b,it is neater,"))
    assert "--overwrite" in command("pref-gen", "export", folder, "--unlabelled", "--out", "sheet", fails=True)
    command("pref-gen", "annotate", folder, "--name", "me", "--from", "sheet/sheet.csv")
    assert "warning" not in command.notices
    assert [(p.label, p.reason) for p in open_dataset(folder).pairs(labels="me")] == [(0, "it is neater")] * 3
    annotators.propose(folder, ProposeSettings(pairs=2, eval_pairs=0))
    assert annotators.export_sheet(folder, "sheet", without="me", overwrite=True) == 2
    assert "it is neater" in Path("sheet/sheet.kept-1.csv").read_text()


def test_merging_gives_the_mean_its_votes_a_winners_reason_and_agreement_with_the_others(folder, tmp_path, capsys):
    ids = [query.pair_id for query in annotators.propose(folder, ProposeSettings(pairs=4, eval_pairs=0)).queries()]
    for name, choices in {"one": "b a a a", "two": "a a b skip", "three": "a tie skip skip"}.items():
        lines = (f"{pair_id},{choice},{name}\n" for pair_id, choice in zip(ids, choices.split(), strict=True))
        (tmp_path / "sheet.csv").write_text("pair_id,choice,reason\n" + "".join(lines))
        annotators.import_labels(folder, name, tmp_path / "sheet.csv")
    dataset = annotators.merge_labels(folder, "all", "one, two,three")
    assert [(round(pair.label, 3), pair.votes, pair.reason) for pair in dataset.pairs(labels="all")] == [
        (0.667, (0, 1, 1), "two"),
        (0.833, (1, 1, 0.5), "one"),
        (0.5, (1, 0), None),
        (1, (1,), "one"),
    ]
    info = dataset.manifest.label_sets["all"]
    assert [tuple(found.values()) for found in info.settings["agreement"].values()] == [
        (4, 3, 0.3333),
        (3, 2, 0.5),
        (2, 0, None),
    ]
    assert "warning: one disagrees" in capsys.readouterr().err
    assert (validate(dataset), info.remakeable) == ([], False)
    settled = annotators.merge_labels(folder, "settled", "one,two", final="three").pairs(labels="settled")
    assert [(pair.label, pair.reason) for pair in settled] == [(1, "three"), (0.5, None), (0.5, None), (1, "one")]
    with pytest.raises(PrefkitError, match="--labels"):
        annotators.merge_labels(folder, "again", "one,one")


@pytest.mark.slow
def test_a_command_killed_after_its_commit_mends_the_card_when_run_again(metaworld_copy):
    card, before = metaworld_copy / "README.md", (metaworld_copy / "README.md").read_bytes()
    annotators.merge_labels(metaworld_copy, "both", "pairs,regret")
    whole = card.read_bytes()
    card.write_bytes(before)  # As a kill between the manifest and the card leaves it.
    (metaworld_copy / ".prefkit/progress").mkdir()
    with pytest.raises(PrefkitError, match="--name"):
        annotators.merge_labels(metaworld_copy, "both", "pairs,regret")
    assert card.read_bytes() == whole != before

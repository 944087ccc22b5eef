"""Work that is under way stays valid when a dataset gains episodes, and the new episodes can be judged."""

import csv

import httpx2
import numpy as np
import pytest

import annotators
from annotators import AnnotateSettings, LabelSettings, ProposeSettings
from data_cards import Episode, PrefkitError, open_dataset, validate, write_dataset

TASKS = {"t": "earn more"}


def episodes(numbers):
    """That of the higher number earns more."""
    return [
        Episode(task="t", policy="p", observations=np.full((5, 1), n), actions=np.zeros((4, 1)), rewards=np.full(4, n))
        for n in numbers
    ]


def grey(segment):
    return np.zeros((segment.length + 1, 16, 16, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    """Six episodes, with all 15 queries."""
    return annotators.propose(
        write_dataset(tmp_path / "data", {"train": episodes(range(6))}, tasks=TASKS), ProposeSettings()
    ).root


def grow(folder):
    """Six more episodes, which make 66 queries."""
    write_dataset(folder, {"train": episodes(range(6, 12))}, tasks=TASKS, append=True)
    assert len(annotators.propose(folder, ProposeSettings()).queries()) == 66


def labels(folder, name):
    assert validate(folder) == []
    return {pair.pair_id: pair.label for pair in open_dataset(folder).pairs("train", name)}


def test_a_teacher_reaches_the_new_episodes(folder):
    annotators.annotate(folder, "old", AnnotateSettings(teacher="oracle"))
    old = labels(folder, "old")
    grow(folder)
    dataset = annotators.annotate(folder, "all", AnnotateSettings(teacher="oracle", extend="old"))
    number = {episode.episode_id: episode.rewards[0] for episode in dataset.episodes()}
    expected = {query.pair_id: float(number[query.episode_a] > number[query.episode_b]) for query in dataset.queries()}
    assert labels(folder, "all") == expected
    assert labels(folder, "old") == old


@pytest.mark.parametrize(("budget", "total"), [(None, 66), (12, 12)])
def test_an_unfinished_run_uses_every_answer_that_it_paid_for(folder, budget, total):
    calls = []

    def teacher(a, b, rng):
        calls.append((a, b))
        return 1 / (len(calls) != 11)

    settings = AnnotateSettings(teacher=teacher, budget=budget)
    with pytest.raises(PrefkitError, match="10 answers"):
        annotators.annotate(folder, "paid", settings)
    grow(folder)
    annotators.annotate(folder, "paid", settings)
    assert (len(labels(folder, "paid")), len(calls)) == (total, total + 1)


def test_a_dataset_may_grow_while_a_teacher_answers(folder):
    def teacher(a, b, rng):
        if len(open_dataset(folder).queries()) == 15:
            grow(folder)
        return 1

    dataset = annotators.annotate(folder, "slow", AnnotateSettings(teacher=teacher))
    assert (len(labels(folder, "slow")), len(dataset.episodes())) == (15, 12)


def test_a_sheet_that_was_out_comes_back(folder, tmp_path):
    annotators.export_sheet(folder, tmp_path / "out")
    with (tmp_path / "out/sheet.csv").open(encoding="utf-8-sig") as file:
        ids = [row["pair_id"] for row in csv.DictReader(file)]
    grow(folder)
    (tmp_path / "filled.csv").write_text("pair_id,choice\n" + "".join(f"{pair_id},b\n" for pair_id in ids))
    annotators.import_labels(folder, "crowd", tmp_path / "filled.csv")
    assert labels(folder, "crowd") == dict.fromkeys(ids, 0)
    assert annotators.export_sheet(folder, tmp_path / "rest", without="crowd") == 66 - 15


@pytest.mark.slow
def test_a_person_goes_on_and_is_asked_about_the_new_episodes(folder):
    def answer(address, count, choice):
        with httpx2.Client(base_url=address, trust_env=False) as page:
            state = page.get("api/state").json()
            for _ in range(count):
                state = page.post("api/answer", json={"token": state["question"]["token"], "choice": choice}).json()
        return state["done"], state["total"]

    with annotators.labelling_page(folder, "ann", LabelSettings(port=0), render=grey) as address:
        answer(address, 3, "left")
        grow(folder)
        assert answer(address, 2, "left") == (5, 15)
    first = labels(folder, "ann")
    with annotators.labelling_page(folder, "ann", LabelSettings(port=0), render=grey) as address:
        assert answer(address, 61, "right") == (66, 66)
    assert list(first.values()) == [1] * 5
    assert labels(folder, "ann") == {query.pair_id: 0 for query in open_dataset(folder).queries()} | first


@pytest.mark.slow
def test_an_open_browsing_page_asks_to_be_started_again(folder):
    with annotators.browsing_page(folder, LabelSettings(port=0), render=grey) as address:
        grow(folder)
        reply = httpx2.get(f"{address}api/state", trust_env=False)
    assert (reply.status_code, "pref-gen label" in reply.text) == (400, True)

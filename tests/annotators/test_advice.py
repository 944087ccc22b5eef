"""Each flag that a refusal suggests, run in the message's own words."""

import json
import re
import shlex
import socket
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import annotators
from data_cards import Episode, Pair, open_dataset, write_dataset


@pytest.fixture
def annotate(metaworld_copy, metaworld_data, tmp_path):
    pair_id = metaworld_data.pairs()[0].pair_id
    (tmp_path / "a.csv").write_text(f"pair_id,choice\n{pair_id},a\n")
    (tmp_path / "1.csv").write_text(f"pair_id,choice\n{pair_id},1\n")
    (tmp_path / "ru.csv").write_text(f"pair_id,choice,reason\n{pair_id},a,быстрее\n", "cp1251")
    return lambda flags: ["pref-gen", "annotate", metaworld_copy, "--name", "x", *flags.split()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "fix", "setting", "value"),
    [
        ("--teacher oracle --reason-temperature 2", "--reasons", "reasons", "softmax"),
        ("--teacher oracle --reason-fraction 0.5", "--reasons", "reasons", "softmax"),
        ("--teacher oracle --labels regret --reasons keep", "--reasons", "reasons", "softmax"),
        ("--teacher oracle --name regret", "--overwrite", "teacher", "oracle"),
        ("--from 1.csv", "--one-means", "one_means", "b"),
        ("--from a.csv --max-gb 1e-8", "--max-gb", "skipped", 0),
        ("--reasons-only", "--reasons", "reasons", "softmax"),
    ],
)
def test_a_flag_to_add(annotate, command, follow, metaworld_copy, flags, fix, setting, value):
    message = command(*annotate(flags), fails=True)
    follow(message, fix, *annotate(flags))
    name = "regret" if "--name" in flags else "x"
    assert open_dataset(metaworld_copy).manifest.label_sets[name].settings[setting] == value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "odd"),
    [
        ("--teacher oracle", "--beta 2"),
        ("--teacher oracle", "--keep-answers"),
        ("--teacher oracle", "--encoding utf-8"),
        ("--from a.csv", "--overwrite"),
    ],
)
def test_a_flag_to_leave_out(annotate, command, flags, odd):
    assert re.match(f"error: {odd.split()[0]} .* Leave", command(*annotate(f"{flags} {odd}"), fails=True))
    assert "Label set x" in command(*annotate(flags))


@pytest.mark.slow
def test_the_teachers_and_encodings_that_are_named(annotate, command, metaworld_copy):
    for teacher in re.search(r"one of (.*)\.", command(*annotate(""), fails=True))[1].split(", "):
        words = annotate(f"--name my-{teacher} --teacher {teacher} --budget {99 if teacher == 'success' else 8}")
        if teacher == "vlm":
            assert "needs a --model" in command(*words, fails=True)
            assert "8 pairs would take 16 calls" in command(*words, "--model", "seer", "--dry-run")
        else:
            assert f"Label set my-{teacher}" in command(*words)
    assert "--encoding" in command(*annotate("--from ru.csv"), fails=True)
    names = re.findall(r"[\w-]+", command(*annotate("--from ru.csv --encoding russian"), fails=True))
    command(*annotate(f"--from ru.csv --encoding {names[-3]}"))
    assert open_dataset(metaworld_copy).pairs("train", "x")[0].reason == "быстрее"


def test_a_dataset_with_rewards_alone(command, tmp_path):
    episodes = [
        Episode(task="swing", policy="p", observations=[[0.0]] * 2, actions=[[0.0]] * 2, rewards=[reward] * 2)
        for reward in (-1.0, -2.0)
    ]
    sides = {"episode_a": episodes[0].episode_id, "episode_b": episodes[1].episode_id, "start_a": 0, "start_b": 0}
    pair = Pair(task="swing", instruction="swing", length=2, label=0.5, annotator="me", **sides)
    write_dataset(tmp_path / "my data", {"train": episodes}, [pair])
    line = ["pref-gen", "annotate", "my data", "--name", "x", "--teacher"]
    assert "softmax" not in command(*line, "oracle", "--reasons", "keep", fails=True)
    assert "Leave out --reasons" in command(*line, "oracle", "--reasons", "softmax", fails=True)
    printed = command(*line, re.search(r"such as (\w+)", command(*line, "regret", fails=True))[1])
    assert shlex.split(printed.partition("pref-train ")[2]) == ["bt", "--data", "my data", "--labels", "x"]
    command(*line, "skip", "--overwrite")
    assert "no pair of swing is skipped" in command.notices
    assert [pair.label for pair in open_dataset(tmp_path / "my data").pairs("train", "x")] == [1]


@pytest.mark.slow
def test_the_pages_flags(command, follow, metaworld_copy, monkeypatch):
    """The page is asked for its state, and stopped as with Ctrl-C."""
    states = []

    def serve(page):
        @contextmanager
        def opened(*arguments, **options):
            with page(*arguments, render=lambda segment: np.zeros((2, 16, 16, 3), np.uint8)) as address:
                states.append(json.load(urllib.request.urlopen(f"{address}api/state")))
                yield address

        return opened

    def stop(seconds):
        raise KeyboardInterrupt

    for name in ("labelling_page", "browsing_page"):
        monkeypatch.setattr(annotators, name, serve(getattr(annotators, name)))
    monkeypatch.setattr("datagen.cli.labels.time", SimpleNamespace(sleep=stop))
    monkeypatch.setattr("datagen.cli.labels._stop_cleanly_on_signals", lambda: None)
    line = ["pref-gen", "label", metaworld_copy, "--budget", 1, "--port", 0]
    message = command(*line, fails=True)
    follow(message, "--name", *line)
    follow(message, "--browse", *line)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = [*line, "--name", "bob", "--port", taken.getsockname()[1]]
        follow(command(*refused, fails=True), "--port", *refused)
    # A journal in the words of the first release.
    (metaworld_copy / "journals/ann.jsonl").write_text(
        '{"format_version":1,"journal":"0f","reasons_for":"regret"}\n'
        f'{{"pair_id":"{open_dataset(metaworld_copy).pairs()[0].pair_id}","choice":"skip","left":"b","time":"2026"}}\n'
    )
    flags = re.search(r"begun with (.*?)\.", command(*line, "--name", "ann", fails=True))[1]
    command(*line, "--name", "ann", *flags.split())
    found = [(state["mode"], state.get("name")) for state in states]
    assert found == [("labels", "alice"), ("browse", "pairs"), ("labels", "bob"), ("reasons", "ann")]

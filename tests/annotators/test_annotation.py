import json
import re
import shlex
import shutil

import numpy as np
import pytest

from annotators import AnnotateSettings, Judgment, annotate
from data_cards import PrefkitError, open_dataset, validate

pytestmark = pytest.mark.slow


@pytest.fixture
def add(metaworld_copy):
    """Annotates the copy, and returns the new training pairs by id."""

    def run(name, **settings):
        dataset = annotate(metaworld_copy, name, AnnotateSettings(**settings))
        return {pair.pair_id: pair for pair in dataset.pairs("train", name)}

    return run


@pytest.fixture
def oracle(metaworld_data):
    return {pair.pair_id: pair for pair in metaworld_data.pairs()}


@pytest.fixture
def order(oracle, tmp_path):
    path = tmp_path / "order.csv"
    path.write_text("\n".join(["pair_id", *reversed(oracle)]))
    return path


def test_exact_teachers_repeat_the_generator(add, metaworld_data, metaworld_copy):
    assert list(add("o", teacher="oracle", reasons="softmax").values()) == metaworld_data.pairs()
    for teacher in ("regret", "policy-regret"):
        assert list(add(f"my-{teacher}", teacher=teacher).values()) == metaworld_data.pairs(labels=teacher)
    assert open_dataset(metaworld_copy).pairs("test_heldout", "o") == metaworld_data.pairs("test_heldout")
    assert validate(metaworld_copy) == []


def test_thresholds_follow_each_tasks_training_episodes(add, oracle, metaworld_data, metaworld_copy):
    add("skip", teacher="skip", skip_threshold=0.5)
    add("equal", teacher="equal")
    dataset, returns = open_dataset(metaworld_copy), {}
    for episode in metaworld_data.episodes("train") + metaworld_data.episodes("test_heldout"):
        returns.setdefault(episode.task, []).append(episode.rewards.sum())
    average = {task: np.mean(totals) * 32 / 96 for task, totals in returns.items()}
    for split in dataset.splits:
        pairs = dataset.pairs(split)
        kept = [(p.pair_id, p.label) for p in pairs if max(p.score_a, p.score_b) > 0.5 * average[p.task]]
        tied = [0.5 if abs(p.score_a - p.score_b) < 0.1 * average[p.task] else p.label for p in pairs]
        assert [(p.pair_id, p.label) for p in dataset.pairs(split, "skip")] == kept
        assert [p.label for p in dataset.pairs(split, "equal")] == tied
    assert 0 < len(dataset.pairs("train", "skip")) < len(oracle)
    assert 0 < sum(pair.label == 0.5 for pair in dataset.pairs("train", "equal")) < len(oracle)


def test_a_mistake_is_explained_as_if_it_were_right(add, oracle, metaworld_data):
    episodes = {episode.episode_id: episode for episode in metaworld_data.episodes()}
    for pair in add("wrong", teacher="mistake", mistake_rate=1, reasons="argmax").values():
        assert pair.label == 1 - oracle[pair.pair_id].label
        a = episodes[pair.episode_a].reward_terms[pair.start_a :][:32].sum(0, dtype=float)
        b = episodes[pair.episode_b].reward_terms[pair.start_b :][:32].sum(0, dtype=float)
        best = metaworld_data.manifest.tasks[pair.task].reward_terms[(a - b if pair.label else b - a).argmax()]
        assert pair.reason_key == (None if pair.label == 0.5 else best)


def test_the_seed_decides_the_draws_and_a_budget_does_not(add):
    def labels(name, **settings):
        return {k: p.label for k, p in add(name, teacher="mistake", mistake_rate=0.5, **settings).items()}

    full, small, large = labels("full"), labels("small", budget=10), labels("large", budget=30)
    assert (len(small), len(large)) == (10, 30)
    assert small.items() <= large.items() <= full.items()
    assert labels("other", seed=1) != full


def test_only_a_whole_exact_set_is_dense(add, metaworld_copy):
    add("whole", teacher="oracle")
    add("flawed", teacher="mistake")
    few = add("few", teacher="oracle", budget=2)
    dataset = open_dataset(metaworld_copy)
    assert [dataset.manifest.label_sets[name].dense for name in ("whole", "flawed", "few")] == [True, False, False]
    assert {pair.task for pair in few.values()} == {"pick-place", "push-wall"}
    assert dataset.pairs("validation", "few") == []


def test_a_second_round_spends_its_budget_on_new_pairs(add, oracle, order, metaworld_copy):
    first = add("first", teacher="mistake", mistake_rate=1, budget=40)
    second = add("second", teacher="oracle", order=order, budget=20, extend="first")
    assert first.items() <= second.items()
    assert second.keys() - first.keys() == set([key for key in reversed(oracle) if key not in first][:20])
    assert str(order.parent) not in (metaworld_copy / "manifest.json").read_text()


def test_a_budget_of_reasons_keeps_every_label(add, oracle, order):
    decided = [key for key in reversed(oracle) if oracle[key].label != 0.5]
    flags = {"reasons_only": True, "reasons": "softmax", "order": order, "budget": 7}
    for count, rows in ((7, add("one", **flags)), (14, add("two", extend="one", **flags))):
        assert {k: p.label for k, p in rows.items()} == {k: p.label for k, p in oracle.items()}
        assert {key for key, pair in rows.items() if pair.reason} == set(decided[:count])


def test_kept_reasons_do_not_survive_a_flip(add, oracle):
    rows = add("kept", teacher="mistake", mistake_rate=0.5, reasons="keep")
    assert all(p.reason == (oracle[k].reason if p.label == oracle[k].label else None) for k, p in rows.items())
    assert 0 < sum(bool(pair.reason) for pair in rows.values()) < len(rows)


def test_the_cards_command_remakes_the_label_set(cli, add, order, metaworld_data, metaworld_copy, tmp_path):
    flags = {"mistake_rate": 0.3, "reasons": "softmax", "tasks": "push-wall", "budget": 25, "seed": 4}
    rows = add("mine", teacher="noisy", order=order.rename(tmp_path / "my order.csv"), **flags)
    command = open_dataset(metaworld_copy).manifest.label_sets["mine"].settings["command"]
    assert str(tmp_path) not in command
    again = shutil.copytree(metaworld_data.root, tmp_path / "DIR")
    cli(*shlex.split(command))
    assert open_dataset(again).pairs("train", "mine") == list(rows.values())
    card = (again / "README.md").read_text()
    assert f"```sh\n{command}\n```" in card and "config_name: pairs_mine" in card
    assert re.search(r"^\| mine \| noisy \(a simulated teacher\) \|.*rate: 0.3", card, re.MULTILINE)
    assert "| mine | push-wall | train | 25 |" in card


def test_a_users_teacher_from_the_command_line(cli, metaworld_copy, tmp_path):
    (tmp_path / "gentle.py").write_text(
        "def teacher(a, b, rng):\n"
        "    cost = [abs(s.episode.actions[s.start : s.stop]).sum() for s in (a, b)]\n"
        "    return cost[0] < cost[1] if a.task == 'push' else None\n"
    )
    result = cli("pref-gen", "annotate", metaworld_copy, "--name", "g", "--teacher", "gentle:teacher", "--json")
    assert [(row["task"], row["pairs"]) for row in json.loads(result.stdout)["pairs"]] == [("push", 16)]
    dataset = open_dataset(metaworld_copy)
    effort = {e.episode_id: abs(e.actions) for e in dataset.episodes("test_heldout")}
    for p in dataset.pairs("test_heldout", "g"):
        assert p.label == (effort[p.episode_a][p.start_a :][:32].sum() < effort[p.episode_b][p.start_b :][:32].sum())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("regret", {"teacher": "oracle"}, "'regret'.*--name"),
        ("../up", {"teacher": "oracle"}, "/up"),
        ("x", {}, "--from.*--teacher"),
        ("x", {"teacher": "mistaken"}, "'mistaken'.*'mistake'"),
        ("x", {"teacher": "oracle", "beta": 2}, "--beta .* noisy"),
        ("x", {"teacher": "mistake", "mistake_rate": 1.5}, "--mistake-rate"),
        ("x", {"teacher": "skip", "skip_threshold": 1e9}, "skipped all"),
        ("x", {"teacher": "oracle", "extend": "pairs"}, "Nothing is left"),
        ("x", {"teacher": "oracle", "split": "test"}, "'test'.*train"),
        ("x", {"teacher": "oracle", "order": "nowhere.csv"}, "nowhere.csv"),
        ("x", {"reasons_only": True}, "--reasons softmax"),
        ("x", {"teacher": "oracle", "labels": "regret", "reasons": "keep"}, "'regret'.*--reasons softmax"),
        ("x", {"teacher": "bad_teachers:nan"}, "returned nan"),
        ("x", {"teacher": "bad_teachers:word"}, "returned 'a'"),
        ("x", {"teacher": "bad_teachers:fails"}, "at line 1: ZeroDivisionError"),
        ("x", {"teacher": "bad_teachers:short"}, r"teacher\(a, b, rng\)"),
    ],
)
def test_bad_input_writes_nothing(add, metaworld_copy, tmp_path, monkeypatch, name, settings, message):
    (tmp_path / "bad_teachers.py").write_text(
        "fails = lambda *_: 1 / 0\nnan = lambda *_: float('nan')\nword = lambda *_: 'a'\nshort = lambda a, b: 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    before = {path: path.read_bytes() for path in metaworld_copy.rglob("*") if path.is_file()}
    with pytest.raises(PrefkitError, match=message):
        add(name, **settings)
    assert {path: path.read_bytes() for path in metaworld_copy.rglob("*") if path.is_file()} == before


def test_a_users_teacher_gives_its_own_reasons_and_can_be_run_again(metaworld_copy, tmp_path, monkeypatch):
    (tmp_path / "talker.py").write_text(
        "from annotators import Judgment\n"
        "def teacher(a, b, rng):\n"
        "    return Judgment(rng.choice([1, 0.5]), reason='it is tidy' if a.task == 'push-wall' else None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    annotate(metaworld_copy, "own", AnnotateSettings(teacher="oracle"))
    settings = AnnotateSettings(teacher="talker:teacher", reasons="argmax")
    dataset = annotate(metaworld_copy, "own", settings, overwrite=True)
    kinds = {(p.task, p.choice, p.reason == "it is tidy", bool(p.reason_key)) for p in dataset.pairs("train", "own")}
    assert kinds == {
        ("push-wall", "a", True, False),
        ("pick-place", "a", False, True),
        *((task, "tie", False, False) for task in ("push-wall", "pick-place")),
    }
    assert validate(dataset) == []
    assert [name for name, info in dataset.manifest.label_sets.items() if not info.remakeable] == ["own"]
    with pytest.raises(PrefkitError, match="--name") as refusal:
        annotate(metaworld_copy, "pairs", settings, overwrite=True)
    assert "--overwrite" not in str(refusal.value)


def test_the_settings_say_whose_the_reasons_are(add, metaworld_copy):
    def talker(a, b, rng):
        return Judgment(1, reason="it is tidy")

    add("own", teacher=talker, budget=2)
    add("both", teacher=talker, budget=2, reasons="argmax")
    add("more", teacher="oracle", budget=2, extend="own")
    add("mute", teacher=lambda a, b, rng: Judgment(0.5, reason="they are alike"), budget=2)
    sets = open_dataset(metaworld_copy).manifest.label_sets
    found = [sets[name].settings["reasons"] for name in ("own", "both", "more", "mute")]
    assert found == ["the teacher's own", "the teacher's own and argmax", "those of own", "none"]


def test_a_task_of_ties_alone_gets_a_warning(add, capsys):
    add("fine", teacher="oracle")
    assert "tie" not in capsys.readouterr().err
    add("tied", teacher="equal", equal_threshold=1e9, split="train")
    assert re.search(r"'tied'.*pick-place, push-wall", capsys.readouterr().err)

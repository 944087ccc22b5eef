"""Episodes alone, queries, unequal lengths, votes, cameras, and the facts of actions."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
from scipy import integrate, stats

import data_cards
from data_cards import ActionSpace, Facts, PrefkitError, Query, audit_dataset, export_pairs, open_dataset, validate
from data_cards.card.dataset import edit_dataset
from data_cards.card.statistics import choose_samples
from data_cards.format.facts import implied_facts
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.schema import encode_queries, encode_videos
from data_cards.store.task_reader import TaskReader
from datagen.maniskill.simulator import ManiSkill
from datagen.metaworld.simulator import MetaWorld

pytestmark = pytest.mark.usefixtures("no_plots")
TASKS = {"reach": "reach the goal"}
DISCRETE = Facts(action_space=ActionSpace(kind="discrete", n=3), log_prob_kind="categorical")


def query(a, b, **fields):
    usual = {"instruction": TASKS["reach"], "start_a": 0, "start_b": 0, "length": len(a), "length_b": len(b)}
    return Query(task="reach", episode_a=a.episode_id, episode_b=b.episode_id, **usual | fields)


def loaded(dataset, config=None):
    return datasets.load_dataset(str(dataset.root), config, cache_dir=str(dataset.root.parent / "cache"))


def films(episodes, shade):
    return {e.episode_id: data_cards.encode_video(np.full((len(e) + 1, 16, 16, 3), shade, np.uint8)) for e in episodes}


def test_episodes_alone_open_and_say_what_they_lack(toy, command):
    dataset = toy.write(pairs=[], tasks=TASKS)
    assert (validate(dataset), dataset.label_sets, dataset.queries(), dataset.cameras) == ([], [], [], [])
    assert audit_dataset(dataset).passed and "mean_return" in command("pref-gen", "inspect", "toy", "--json")
    assert "Pairs" not in command("pref-gen", "inspect", "toy")
    card = (dataset.root / "README.md").read_text()
    assert "16 episodes brought in from outside prefkit, with no labels (" in card and "pref-train" not in card
    assert loaded(dataset).num_rows == dataset.to_datasets().num_rows == {"train": 12, "validation": 4}
    Path("sheet.csv").write_text("pair_id,choice\np1,a\n")
    for words in (
        "annotate toy --name x --teacher oracle",
        "annotate toy --name x --from sheet.csv",
        "export toy --out x.csv",
    ):
        assert "pref-gen propose toy" in command("pref-gen", *words.split(), fails=True)


def test_queries_are_stored_counted_and_loaded(toy, command):
    train, validation = toy.episodes(2), [*toy.episodes(1, 1), *toy.episodes(1, 2, steps=7)]
    queries = [query(*train), query(*validation)]
    dataset = toy.write({"train": train, "validation": validation}, [], queries=queries)
    assert (validate(dataset), dataset.queries() + dataset.queries("validation")) == ([], queries)
    assert queries[0].pair_id == toy.pair(*train).pair_id
    rows = loaded(dataset, "queries")
    assert [rows[split][0]["length_b"] for split in rows] == [None, 7] and "label" not in rows["train"].features
    assert {s: r.to_list() for s, r in dataset.to_datasets("queries").items()} == {
        s: r.to_list() for s, r in rows.items()
    }
    assert data_cards.summarize(dataset)["queries"][1] == {"split": "validation", "task": "reach", "queries": 1}
    assert "Queries" in command("pref-gen", "inspect", "toy")
    assert "Columns of queries" in (dataset.root / "README.md").read_text()
    with pytest.raises(PrefkitError, match="queries"):
        dataset.pairs()
    with edit_dataset(dataset.root) as draft:
        draft.add_file(encode_queries("validation", 1, [query(*validation, length_b=8)]))
    (problem,) = validate(dataset.root)
    assert "step 8" in problem and "7 steps" in problem


def test_unequal_pairs_and_votes_reach_the_exports_and_the_plot(toy, tmp_path):
    train, (short,), (long,) = toy.episodes(2), toy.episodes(1, 1, steps=5), toy.episodes(1, 2, steps=9)
    merged = toy.pair(short, long, length=5, length_b=9, label=1 / 3, votes=np.array([1, 0, 0]))
    dataset = toy.write({"train": train, "validation": [short, long]}, [toy.pair(*train, length_b=12), merged])
    assert dataset.pairs("validation") == [replace(merged, votes=(1, 0, 0))]
    with edit_dataset(dataset.root) as draft:
        batches = ((split, dataset.pairs(split)) for split in dataset.splits)
        draft.add_labels("copy", LabelSetInfo(origin="import", annotator="toy"), batches)
        draft.add_labels("one", LabelSetInfo(origin="import", annotator="toy"), [("validation", [merged])])
    for config in ("pairs", "pairs_copy"):
        assert [rows[0]["votes"] for rows in loaded(dataset, config).values()] == [None, [1, 0, 0]]
    export_pairs(dataset, tmp_path / "pairs.csv")
    rows = csv.DictReader((tmp_path / "pairs.csv").read_text("utf-8-sig").splitlines())
    assert [(r["length"], r["length_b"], r["votes"]) for r in rows] == [("12", "12", ""), ("5", "9", "[1.0, 0.0, 0.0]")]
    with pytest.raises(PrefkitError, match="5 to 9"):
        export_pairs(dataset, tmp_path / "pairs.npz", split="validation")
    (sample,) = choose_samples(TaskReader(draft.dataset), "one")
    assert "probability 0.667" in sample.caption
    assert sample.segments == {"winner": (long.episode_id, 0, 9), "loser": (short.episode_id, 0, 5)}


def test_the_audit_measures_each_side_over_its_own_length(toy):
    episodes, pairs = toy.episodes(240), []
    for number, (a, b) in enumerate(zip(episodes[::2], episodes[1::2], strict=True)):
        length, length_b = (12, 4) if number % 2 else (4, 12)
        pairs.append(toy.pair(a, b, length=length, length_b=length_b, label=number % 2, reason_key="term_0"))
    report, terms = audit_dataset(toy.write({"train": episodes}, pairs)), [e.reward_terms[:, 0] for e in episodes]
    winners = [(terms[2 * n + 1 - n % 2].sum(), terms[2 * n + n % 2][:4].sum()) for n in range(120)]
    assert report.balance[0].reasons_not_favoring == sum(winner <= loser for winner, loser in winners)
    (cue,) = (cue for cue in report.cues if cue.name == "length")
    assert (cue.reading, cue.strongest) == ("leak", "the segment's steps")


def test_the_audit_finds_a_discrete_action_that_gives_the_label_away(toy):
    episodes = [
        toy.change(e, actions=np.full(12, [1, 0, 2, 1, 0, 1, 1, 2][n % 8])) for n, e in enumerate(toy.episodes(240))
    ]
    pairs = [toy.pair(a, b, label=a.actions[0] == 1) for a, b in zip(episodes[::2], episodes[1::2], strict=True)]
    dataset = toy.write({"train": episodes}, [replace(pair, label=float(pair.label)) for pair in pairs], facts=DISCRETE)
    assert dataset.episodes()[2].actions.tolist() == [[2]] * 12 and validate(dataset) == []
    (cue,) = (cue for cue in audit_dataset(dataset).cues if cue.name == "actions")
    assert (cue.reading, cue.strongest) == ("leak", "mean of action_0 = 1")
    assert "| actions | discrete, from 0 to 2 |" in (dataset.root / "README.md").read_text()


def test_each_camera_has_its_own_folder(toy):
    episodes = toy.episodes(2)
    cameras = {"wrist": films(episodes, 50), "top-1": films(episodes, 200)}
    dataset = toy.write({"train": episodes}, cameras=cameras, facts=Facts(fps=30))
    assert (validate(dataset), open_dataset(dataset.root).cameras) == ([], ["wrist", "top-1"])
    assert dict(dataset.iter_videos()) == dict(dataset.iter_videos("train", "wrist")) == cameras["wrist"]
    assert dict(dataset.iter_videos(camera="top-1")) == cameras["top-1"]
    for rows in (loaded(dataset, "videos_top-1"), dataset.to_datasets("videos_top-1")):
        assert {row["episode_id"]: row["video"]["bytes"] for row in rows["train"]} == cameras["top-1"]
        assert rows["train"].features["video"] == datasets.Video(decode=False)
    card = (dataset.root / "README.md").read_text()
    assert "wrist in `videos`, top-1 in `videos_top-1`" in card and "| steps in a second | 30 |" in card
    with pytest.raises(PrefkitError, match="camera 'top'"):
        list(dataset.iter_videos(camera="top"))
    with edit_dataset(dataset.root) as draft:
        draft.add_file(encode_videos("train", 0, films(episodes[:1], 0), "videos_top-1"))
    assert ["top-1" in problem for problem in validate(dataset.root)] == [True]


def test_squashed_log_probs_are_the_density_of_the_squashed_action(toy):
    def log_probs(raw):  # The slope of the action's distribution function.
        def below(action):
            return stats.norm.cdf(np.arctanh(action), 0.3, 0.8)

        return np.log((below(np.tanh(raw) + 1e-7) - below(np.tanh(raw) - 1e-7)) / 2e-7)

    assert integrate.quad(lambda a: np.exp(log_probs(np.arctanh(a))), -0.9999, 0.9999)[0] == pytest.approx(1, abs=1e-3)
    (base,) = toy.episodes(1)
    raw = base.actions.astype(float)
    policy = {"raw_actions": raw, "policy_means": np.full_like(raw, 0.3), "policy_stds": np.full_like(raw, 0.8)}
    squashed = toy.change(base, actions=np.tanh(raw), log_probs=log_probs(raw).sum(1), **policy)
    gaussian = replace(squashed, log_probs=stats.norm.logpdf(raw, 0.3, 0.8).sum(1))
    facts = Facts(log_prob_kind="squashed")
    assert validate(toy.write({"train": [squashed]}, [], tasks=TASKS, facts=facts)) == []
    assert validate(toy.write({"train": [gaussian]}, [], name="gaussian", tasks=TASKS)) == []
    for episode, told in ((gaussian, facts), (squashed, Facts())):
        with pytest.raises(PrefkitError, match="log_probs"):
            toy.write({"train": [episode]}, [], name="other", tasks=TASKS, facts=told)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda toy, e: {"queries": toy.pairs(e)}, "Query.*0.*Pair"),
        (lambda toy, e: {"pairs": [query(*e)]}, "Pair.*0.*Query"),
        (lambda toy, e: {"queries": [query(*e)] * 2}, "query 1.*same segments"),
        (lambda toy, e: {"pairs": [toy.pair(*e, length=2, length_b=13)]}, "step 13"),
        (lambda toy, e: {"pairs": [toy.pair(*e, length_b=0)]}, "empty"),
        (lambda toy, e: {"pairs": [toy.pair(*e, votes=["a"])]}, "votes"),
        (lambda toy, e: {"cameras": {"a.b": films(e, 0)}}, "Facts.cameras: 'a.b'"),
        (lambda toy, e: {"cameras": {"a": films(e, 0), "b": {}}}, "camera b"),
        (lambda toy, e: {"cameras": {}, "videos": {}}, "cameras.*videos"),
        (lambda toy, e: {"facts": Facts(cameras=["a"])}, "cameras="),
        (lambda toy, e: {"facts": Facts(fps=0)}, "Facts.fps"),
        (lambda toy, e: {"facts": Facts(camera="a")}, "'camera'"),
        (lambda toy, e: {"facts": Facts(log_prob_kind="normal")}, "log_prob_kind 'normal'"),
        (lambda toy, e: {"facts": DISCRETE}, "discrete.*0 to 2"),
        (lambda toy, e: {"facts": Facts(action_space={"kind": "box", "low": [0], "high": [1]})}, "action space 1"),
        (lambda toy, e: {"facts": Facts(action_space={"kind": "box", "low": [1], "high": [0]})}, "low.*high"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(toy, options, message):
    episodes = toy.episodes(2)
    with pytest.raises(PrefkitError, match=message):
        toy.write({"train": episodes}, **options(toy, episodes))
    assert not (toy.folder / "toy").exists()


def test_the_generators_state_the_facts_of_their_environments():
    env = pytest.importorskip("metaworld.envs").SawyerReachEnvV3()
    facts = MetaWorld().facts()
    assert (facts.fps, facts.log_prob_kind) == (pytest.approx(1 / env.dt), "gaussian")
    assert facts.action_space == ActionSpace(kind="box", low=env.action_space.low, high=env.action_space.high)
    shared = {"fps", "action_space", "log_prob_kind"}
    for name, simulator in (("metaworld", MetaWorld()), ("maniskill", ManiSkill())):
        assert simulator.facts().model_dump(include=shared) == implied_facts(name, {}).model_dump(include=shared)


def test_importing_the_same_file_again_leaves_format_1_as_it_is(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format-1"
    root = shutil.copytree(stored / "imported", tmp_path / "imported")
    (record,) = open_dataset(root).manifest.generator.settings["imports"]
    settings = data_cards.ImportSettings(**{k: v for k, v in record.items() if k not in ("file", "sha256")})
    data_cards.import_npz(stored / "pairs.npz", root, settings)
    assert (root / "manifest.json").read_bytes() == (stored / "imported/manifest.json").read_bytes()
    grown = data_cards.import_npz(stored / "pairs.npz", root, settings.model_copy(update={"task": "other"}))
    assert grown.manifest.format_version == 2 and len(loaded(grown)["train"]) == len(grown.pairs())

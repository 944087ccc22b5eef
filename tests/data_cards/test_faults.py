"""Data that an earlier release stored wrongly opens, ``validate`` names the fault, and ``repair`` mends it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from data_cards import Facts, PrefkitError, Query, TaskInfo, encode_video, open_dataset, push_dataset, validate
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.schema import encode_episodes

pytestmark = pytest.mark.usefixtures("no_plots")


def judgments(dataset, labels="pairs"):
    """Each pair by what it shows, since ids may change."""
    steps = {e.episode_id: e.steps_id() for split in dataset.splits for e in dataset.episodes(split)}
    pairs = [pair for split in dataset.splits for pair in dataset.pairs(split, labels)]
    return [(steps[p.episode_a], steps[p.episode_b], p.label, p.reason) for p in pairs]


def test_a_local_path_is_not_pushed_and_is_repaired_with_every_label(toy, follow):
    names = ["sb3:/home/user/first run/sac.zip", "sb3:/home/user/second/sac.zip"]
    episodes = [toy.change(e, policy=names[n % 2]) for n, e in enumerate(toy.episodes(6))]
    videos = {e.episode_id: encode_video(np.full((13, 16, 16, 3), 40 * n, np.uint8)) for n, e in enumerate(episodes)}
    sides = {"episode_a": episodes[0].episode_id, "start_a": 0, "episode_b": episodes[5].episode_id, "start_b": 1}
    query = Query(task="reach", instruction="reach the goal", length=4, **sides)
    old = toy.write({"train": episodes}, videos=videos, queries=[query])
    with edit_dataset(old.root) as draft:
        info = LabelSetInfo(origin="model", annotator="vlm//home/user/qwen", settings={"model": "/home/user/qwen"})
        draft.add_labels("judge", info, [("train", [replace(p, annotator=info.annotator) for p in old.pairs()])])
    with pytest.raises(PrefkitError, match="local path") as refusal:
        push_dataset(old.root, "user/toy", dry_run=True)
    follow(str(refusal.value))
    old, new = open_dataset(old.root), open_dataset(old.root.with_name("toy-2"))
    assert validate(new) == []
    assert [e.policy for e in new.episodes()] == ["sb3:sac.zip", "sb3:sac.zip (2)"] * 3
    assert all(judgments(new, name) == judgments(old, name) for name in ("pairs", "judge"))
    assert [video for _, video in new.iter_videos()] == list(videos.values())
    assert [(q.episode_b, q.start_b) for q in new.queries()] == [(new.episodes()[5].episode_id, 1)]
    published = [(new.root / name).read_text() for name in ("README.md", "manifest.json")]
    published += [path.read_text() for path in new.root.glob("assets/*.json")]
    published += [str(new.read_table(path).to_pylist()) for path in new.manifest.files if path.endswith(".parquet")]
    assert "/home/user" not in "".join(published)


def test_copies_of_training_episodes_are_named_and_left_out(toy, follow):
    old = toy.write()
    copies = [toy.change(episode, seed=7) for episode in old.episodes()[:2]]
    with edit_dataset(old.root) as draft:
        draft.add_file(encode_episodes("validation", 1, copies))
        batches = [("train", old.pairs()), ("validation", [*old.pairs("validation"), toy.pair(*copies)])]
        draft.add_labels("pairs", old.manifest.label_sets["pairs"], batches, replace=True)
    (problem,) = validate(old.root)
    assert problem.startswith("2 validation episodes")
    follow(problem)
    new = open_dataset(old.root.with_name("toy-2"))
    assert (validate(new), len(new.episodes("validation")), len(new.pairs("validation"))) == ([], 4, 2)


def test_reasons_typed_on_a_swapped_page_are_named_and_left_out(toy, follow):
    old = toy.write()
    lines = [
        {"left": "b", "typed": "from A to B", "reason": "from B to A"},
        {"left": "b", "reason": "both miss, first one is closer"},
        {"left": "b", "reason": "la izquierda va mejor"},
        {"left": "b", "reason": "a calmer grasp"},
        {"left": "a", "reason": "the left one is closer"},
    ]
    pairs = [replace(pair, reason=line["reason"]) for pair, line in zip(old.pairs(), lines, strict=False)]
    entries = [{"pair_id": p.pair_id, "choice": p.choice} | line for p, line in zip(pairs, lines, strict=True)]
    (old.root / "journals").mkdir()
    (old.root / "journals/me.jsonl").write_text("\n".join(map(json.dumps, [{"format_version": 1}, *entries])))
    with edit_dataset(old.root) as draft:
        draft.add_labels("me", LabelSetInfo(origin="people", annotator="me"), [("train", pairs)])
    (problem,) = validate(old.root)
    assert problem.startswith("3 reasons in 'me'")
    follow(problem)
    new = open_dataset(old.root.with_name("toy-2"))
    assert [p.reason for p in new.pairs(labels="me")] == [None, None, None, "a calmer grasp", "the left one is closer"]
    assert ([p.label for p in new.pairs(labels="me")], validate(new)) == ([p.label for p in pairs], [])


@pytest.mark.parametrize(
    ("source", "field", "cause"),
    [
        ("robomimic dataset demo of Libero_Tabletop_Manipulation", "ee_pos_0", "one step out of line"),
        ("robomimic dataset demo of PnPCounterToCab", "robot0_base_pos_0", "sentences"),
        ("Minari dataset maze-v0", "no_state", "zeros"),
        ("robomimic dataset demo of Lift", "robot0_eef_pos_0", None),
    ],
)
def test_recordings_that_release_0_1_misread_are_named(toy, source, field, cause):
    episodes = [toy.change(e, observations=e.observations[:, :1]) for e in toy.episodes(2)]
    task = TaskInfo(instruction="reach the goal", observation_fields=[field], action_fields=["x", "y"])
    task.reward_terms = ["near", "calm"]
    root = toy.write(
        {"train": episodes}, tasks={"reach": task}, facts=Facts(citations=[f"Episodes: the {source}."])
    ).root
    assert validate(root) == []
    with edit_dataset(root) as draft:
        draft.manifest.versions["prefkit"] = "0.1.0"
    assert [cause in problem for problem in validate(root)] == ([True] if cause else [])


@pytest.mark.parametrize(("shade", "found"), [(255, 1), (90, 0)])
def test_depth_that_became_a_white_camera_is_named(toy, shade, found):
    episodes = toy.episodes(2)
    videos = {e.episode_id: encode_video(np.full((13, 16, 16, 3), shade, np.uint8)) for e in episodes}
    facts = Facts(citations=["Episodes: the LeRobot dataset cups."])
    with edit_dataset(root := toy.write({"train": episodes}, cameras={"depth": videos}, facts=facts).root) as draft:
        draft.manifest.versions["prefkit"] = "0.1.0"
    assert ["depth map" in problem for problem in validate(root)] == [True] * found


def test_a_checkpoint_that_was_run_as_another_algorithm_is_named(toy):
    told = "A Stable-Baselines3 {} after 64 steps, ε-greedy at its last rate of exploration."
    policies = {"left": told.format("MaskableActorCriticPolicy"), "right": told.format("DQNPolicy")}
    assert [problem.partition(" that")[0] for problem in validate(toy.write(policies=policies))] == [
        "left is a MaskablePPO"
    ]


@pytest.mark.parametrize(("grid", "found"), [(False, 1), (True, 0)])
def test_labels_from_a_request_that_ollama_may_have_cut_are_named(toy, grid, found):
    settings = {"teacher": "vlm", "revision": "fp_ollama", "frames": 4, "grid": grid}
    with edit_dataset((old := toy.write()).root) as draft:
        info = LabelSetInfo(origin="model", annotator="vlm/qwen", settings=settings)
        draft.add_labels("judge", info, [("train", old.pairs())])
    assert ["Ollama" in problem for problem in validate(old.root)] == [True] * found


def test_a_path_in_an_instruction_is_no_leak_where_the_command_repeats_it(toy):
    root = toy.write(pairs=[], tasks={"reach": "go to /home/base"}).root
    with edit_dataset(root) as draft:
        draft.manifest.generator.command = "pref-gen gym Dock-v0 --instruction 'go to /home/base'"
    assert validate(root) == []

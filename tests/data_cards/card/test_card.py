import re
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
from huggingface_hub import DatasetCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from data_cards import Facts, PrefkitError, TaskInfo, decode_video, encode_video, open_dataset, update_card, validate
from data_cards.card import markdown
from data_cards.card.dataset import edit_dataset
from data_cards.card.user_text import END, START
from data_cards.format import schema
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.schema import EncodedFile

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def card_of(root):
    return DatasetCard.load(root / "README.md")


def add_labels(root, name):
    with edit_dataset(root) as draft:
        info = LabelSetInfo(origin="people", annotator=name)
        draft.add_labels(name, info, [("train", draft.dataset.pairs()[:2])])


@pytest.fixture
def load(tmp_path):
    return lambda root, *config: datasets.load_dataset(str(root), *config, cache_dir=str(tmp_path / "cache"))


@pytest.mark.slow
def test_a_real_card_shows_the_datas_own_numbers(metaworld_data):
    dataset, text = metaworld_data, card_of(metaworld_data.root).text
    pictures = re.findall(r"!\[.*\]\((.*)\)", text)
    assert len(pictures) == 2 and set(pictures) <= set(dataset.manifest.files)
    assert all(np.asarray(Image.open(dataset.root / path)).std() > 10 for path in pictures)
    assert all(f"| `{name}` |" in text for name in (*schema.PAIRS.names, *schema.EPISODES.names))
    assert not re.search(r"^\| `\w+` \|.*\| - \|$", text, re.MULTILINE), "a column has no meaning"
    assert dataset.manifest.generator.command in text and f"| mujoco | {dataset.manifest.versions['mujoco']} |" in text
    assert all(markdown.sentence(note) in text for note in dataset.manifest.notes)
    episodes = [episode for split in dataset.splits for episode in dataset.episodes(split)]
    for policy in {episode.policy for episode in episodes}:
        own = [episode for episode in episodes if episode.policy == policy]
        success, total = np.mean([e.success for e in own]), np.mean([e.rewards.sum(dtype=float) for e in own])
        assert f"| {policy.replace('/', ' | ')} | {len(own)} | {success:.0%} | {total:.1f} |" in text


def test_the_experts_failures_are_counted_in_unsolved_states_only(toy, no_plots):
    values = {"value_steps": np.array([0, 4, 8, 12]), "values": np.array([700.0, 20, 300, 1000])}
    episodes = [toy.change(episode, success_step=9, **values) for episode in toy.episodes(2)]
    fields = {"observation_fields": list("abcde"), "action_fields": list("fg"), "reward_terms": list("hi")}
    task = TaskInfo(instruction="reach the goal", max_reward=10, value_discount=0.99, **fields)
    assert "| reach | 6 | 33.3% | 66.7% |" in card_of(toy.write({"train": episodes}, tasks={"reach": task}).root).text


def test_what_the_user_wrote_survives_new_labels_and_regeneration(toy, no_plots):
    root = toy.write(pairs=[], tasks={"reach": "reach"}).root
    update_card(root, license="CC BY 4.0")
    own = "## Why\n\nBecause \\1 of *this*, naïvely."
    edited = (root / "README.md").read_text().replace(END, f"{own}\n{END}").replace("tags:", "pretty_name: Mine\ntags:")
    (root / "README.md").write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    toy.write(seed=1, overwrite=True)
    add_labels(root, "bob")
    card = card_of(root)
    assert f"{START}\n\n{own}\n\n{END}" in card.text and "| bob | bob (the labelling page) |" in card.text
    assert (card.data.pretty_name, card.data.license) == ("Mine", "cc-by-4.0")
    assert open_dataset(root).manifest.license == "cc-by-4.0"
    assert not list(root.glob("README.edited*"))
    with pytest.raises(PrefkitError, match=r"'apache-2\.0'"):
        update_card(root, license="apache2")


def test_borrowed_labels_are_not_credited_to_whoever_added_to_them(toy, no_plots):
    root, explained = toy.write().root, {"reasons_only": True, "labels": "pairs"}
    with edit_dataset(root) as draft:
        for name, origin, settings in (
            ("ann", "people", explained | {"journal": "1"}),
            ("rule", "people", explained | {"reasons": "argmax"}),
            ("oracle", "teacher", {"teacher": "oracle", "extend": "ann"}),
        ):
            info = LabelSetInfo(origin=origin, annotator=name, settings=settings)
            draft.add_labels(name, info, [("train", draft.dataset.pairs())])
    text = card_of(root).text
    assert "| ann | labels from the set pairs, reasons by ann (the labelling page) |" in text
    assert "| rule | labels from the set pairs, reasons by the rule argmax |" in text
    assert "| oracle | oracle (a simulated teacher), added to the rows of the set ann |" in text


def test_an_edit_outside_the_section_is_set_aside(toy, no_plots, capsys):
    root = toy.write().root
    edited = (root / "README.md").read_text() + "\nThanks to the lab.\n"
    (root / "README.md").write_text(edited)
    add_labels(root, "bob")
    assert (root / "README.edited-1.md").read_text() == edited
    assert "README.edited-1.md" in capsys.readouterr().err


def test_a_broken_plot_costs_no_data(toy, monkeypatch, capsys, load, follow):
    with monkeypatch.context() as patch:
        patch.setattr("data_cards.card.plots.states_picture", lambda *_: 1 / 0)
        root = toy.write(name="my toy").root
    message = capsys.readouterr().err
    assert "ZeroDivisionError" in message
    assert validate(root) == [] and len(load(root)["train"]) == 6
    follow(message)
    assert "(assets/card-pairs" in card_of(root).text


def test_pictures_follow_the_data_and_hostile_text_stays_text(toy, capsys):
    hostile = f"<script>x</script> | [a](http://b) $\\frac$ 日本\n# c {END}"
    episodes = [toy.change(episode, policy=hostile, attributes={hostile: 1}) for episode in toy.episodes(4)]
    pairs = [replace(pair, instruction=hostile, reason=hostile, annotator=hostile) for pair in toy.pairs(episodes)]
    root = toy.write({"train": episodes}, pairs, notes=[hostile]).root
    page = PARSER.render(card_of(root).text)
    assert "&lt;script&gt;x&lt;/script&gt; | [a](http://b)" in page
    assert "<script" not in page and 'href="http' not in page and page.count("<h1>") == 1
    drawn = {path: path.stat().st_mtime_ns for path in root.glob("assets/*.png")}
    add_labels(root, "bob")
    assert len(drawn) == 2 and drawn == {path: path.stat().st_mtime_ns for path in root.glob("assets/*.png")}
    with edit_dataset(root) as draft:
        draft.add_file(EncodedFile("assets/pairs.png", next(iter(drawn)).read_bytes()))
    assert "(assets/pairs.png)" in card_of(root).text and not list(root.glob("assets/card-pairs*"))
    assert validate(root) == [] and capsys.readouterr().err == ""


@given(st.text(" ab1_*`\\[]()<>&;|#!~-+=.:/$", min_size=1).filter(str.strip))
@example("1.")
@example("1)")
def test_escaped_text_renders_as_itself(text):
    tokens = PARSER.parse(f"- {markdown.text(text)}")
    assert [token.type for token in tokens[:4]] == ["bullet_list_open", "list_item_open", "paragraph_open", "inline"]
    assert [(child.type, child.content) for child in tokens[3].children] == [("text", text.strip())]


def test_load_dataset_never_serves_stale_rows(toy, no_plots, load):
    for seed in (0, 1):
        dataset = toy.write(pairs=[], tasks={"reach": "reach"}, seed=seed, overwrite=True)
        assert list(load(dataset.root)["train"]["episode_id"]) == [e.episode_id for e in dataset.episodes()]
    for seed, name in ((2, "toy"), (3, "toy"), (4, "elsewhere/toy")):
        dataset = toy.write(seed=seed, name=name, overwrite=True)
        assert list(load(dataset.root)["train"]["pair_id"]) == [pair.pair_id for pair in dataset.pairs()]


def test_a_moved_folder_opens_with_its_videos(toy, no_plots, load, tmp_path):
    episodes = toy.episodes(2)
    videos = {e.episode_id: encode_video(np.full((13, 16, 16, 3), 60 * n, np.uint8)) for n, e in enumerate(episodes)}
    root = toy.write({"train": episodes}, videos=videos).root
    load(root, "videos")
    moved = shutil.move(root, tmp_path / "moved")
    assert validate(moved) == [] and dict(open_dataset(moved).iter_videos()) == videos
    row = load(moved, "videos")["train"][1]
    assert decode_video(row["video"]["bytes"]).mean() == pytest.approx(60, abs=3)


TYPED = """\
# Ask Ann before changing this.
version: 1.10  # Not 1.1.
language: no
authors: &team [Ann, 'Bob']
contact: *team
about: >
  Two
  lines.
"""


def retype(root, old, new):
    text = (root / "README.md").read_text()
    assert old in text
    (root / "README.md").write_text(edited := text.replace(old, new, 1))
    return edited


def test_yaml_stays_as_it_was_typed(toy, no_plots, load):
    root = toy.write(pairs=[], tasks={"reach": "reach"}).root
    retype(root, "tags:\n", f"{TYPED}tags:\n- 2.50  # Mine.\n")
    retype(root, "configs:\n", "# Generated.\nconfigs:\n")
    retype(root, "\n---\n", "\n# The end.\n---\n")
    for rewrite in (lambda: toy.write(seed=1, overwrite=True), lambda: add_labels(root, "bob")):
        rewrite()
        text = (root / "README.md").read_text()
        assert all(part in text for part in (TYPED, "- 2.50  # Mine.\n", "# Generated.\nconfigs:", "# The end.\n---"))
    assert not list(root.glob("README.edited*")) and len(load(root, "pairs_bob")["train"]) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("configs:\n", "configs:\n- config_name: mine\n  data_files: mine.csv\n"),
        ("task_categories:", "configs: []\ntask_categories:"),
        ("- n<1K", "- 1K<n<10K"),
        ("size_categories:", "same: &size [a]\nsize_categories: *size\nmine:"),
        ("task_categories:", "- a list\ntask_categories:"),
        ("task_categories:", "broken: [\ntask_categories:"),
    ],
)
def test_a_yaml_edit_that_cannot_stay_is_copied_and_named(toy, no_plots, capsys, old, new):
    edited = retype(root := toy.write().root, old, new)
    add_labels(root, "bob")
    add_labels(root, "carol")
    assert [path.read_text() for path in root.glob("README.edited*")] == [edited]
    assert "README.edited-1.md" in capsys.readouterr().err
    assert card_of(root).data.configs[0]["config_name"] in open_dataset(root).manifest.configs()


@pytest.mark.parametrize("typed", ["tags: [mine]\n", "base: &base {a: 1.10}\n<<: *base\n", "'my key': [\n  a\n]\n"])
def test_yaml_in_any_layout_stays(toy, no_plots, typed):
    root = toy.write(pairs=[], tasks={"reach": "reach"}).root
    retype(root, "task_categories:", f"{typed}task_categories:")
    toy.write(seed=1, overwrite=True)
    text = (root / "README.md").read_text()
    assert typed in text and text.count("\ntags:") == 1 and not list(root.glob("README.edited*"))


def test_the_tags_of_a_replaced_dataset_go_with_it(toy, no_plots):
    for tag in ("metaworld", "maniskill"):
        root = toy.write(pairs=[], tasks={"reach": "reach"}, facts=Facts(tags=[tag]), overwrite=True).root
        assert card_of(root).data.tags == ["prefkit", "preference-learning", "rlhf", tag]


def test_a_card_of_an_earlier_release_is_written_again_without_a_copy(tmp_path, no_plots):
    root = shutil.copytree(Path(__file__).parents[2] / "fixtures/format-2/dataset", tmp_path / "old")
    add_labels(root, "carol")
    assert "pairs_carol" in str(card_of(root).data.configs) and not list(root.glob("README.edited*"))


ALIASES = "a0: &a0 {k: x}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("typed", "limit"),
    [
        (ALIASES, "200,000 values"),
        ("a: " + "[" * 5000 + "]" * 5000 + "\n", "100 levels"),
        ("a: &a [*a]\n", "200,000 values"),
    ],
    ids=["aliases", "deep", "endless"],
)
def test_yaml_past_a_limit_is_set_aside_unread(toy, no_plots, capsys, typed, limit):
    edited = retype(root := toy.write().root, "tags:", f"{typed}tags:")
    update_card(root)
    assert f"limit of {limit}" in capsys.readouterr().err and (root / "README.edited-1.md").read_text() == edited
    assert card_of(root).data.tags[0] == "prefkit"


def test_small_returns_are_not_shown_as_zero(toy, no_plots):
    episodes = [toy.change(e, rewards=np.full(12, 1e-5), reward_terms=None) for e in toy.episodes(2)]
    assert "| 0.00012 |" in card_of(toy.write({"train": episodes}).root).text


def test_the_versions_and_settings_of_appended_episodes_are_shown(toy, no_plots):
    with edit_dataset(root := toy.write().root) as draft:
        first = draft.manifest.parts[0]
        generator = first.generator.model_copy(update={"settings": {"lamp": "on"}})
        draft.manifest.appended.append(first.model_copy(update={"generator": generator, "versions": {"sim": "7"}}))
    assert "| sim | 7 |" in card_of(root).text and '"lamp": "on"' in card_of(root).text

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from data_cards import ActionSpace, Facts, PrefkitError, audit_dataset, update_card
from data_cards.audit.cues import episode_folds, fit_probe
from data_cards.audit.report import _fair_chance
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo

pytestmark = pytest.mark.usefixtures("no_plots")


def problems(report):
    return [finding.kind for finding in report.findings if finding.level == "problem"]


def readings(report):
    return {cue.name: cue.reading for cue in report.cues if cue.reading != "none"}


def marked(toy, episodes, mark):
    """The episodes, with ``mark(episode, wins)`` giving the fields to change in each."""
    wins = [side for pair in toy.pairs(episodes) for side in (pair.label == 1, pair.label == 0)]
    return [toy.change(episode, **mark(episode, won)) for episode, won in zip(episodes, wins, strict=True)]


def longer(episode, wins):
    names = ("observations", "actions", "rewards", "reward_terms")
    return {n: np.concatenate([getattr(episode, n), 0 * getattr(episode, n)[:1]]) for n in names} if wins else {}


LEAKS = {
    "actions": lambda e, wins: {"actions": e.actions * [1, 0] + [0, 0.01 * wins]},
    "first_observation": lambda e, wins: {"observations": e.observations * [1, 1, 1, 0, 1] + [0, 0, 0, wins, 0]},
    "length": longer,
    "policy": lambda e, wins: {"policy": "good" if wins else "bad"},
    "table": lambda e, wins: {"attributes": e.attributes | {"table": "oak" if wins else "pine"}},
    "light": lambda e, wins: {"attributes": e.attributes | {"light": [0.5, e.attributes["light"][1] + 0.6 * wins]}},
}


@pytest.mark.parametrize("seed", range(6))
def test_clean_data_passes(toy, seed):
    splits = {"train": toy.episodes(60 + 40 * seed, seed), "validation": toy.episodes(20, seed + 100)}
    report = audit_dataset(toy.write(splits))
    assert report.passed and report.findings == []
    assert report.verdict == "The audit found no leak, overlap or side bias."


@pytest.mark.parametrize("cue", LEAKS)
def test_a_planted_leak_is_named(toy, cue):
    dataset = toy.write({"train": marked(toy, toy.episodes(120), LEAKS[cue])})
    report = audit_dataset(dataset)
    assert problems(report) == ["leak"] and readings(report) == {cue: "leak"}
    assert readings(audit_dataset(dataset, intended=[cue])) == {cue: "intended"}


def test_episodes_that_are_in_many_pairs_cannot_be_memorised(toy):
    episodes = [toy.change(e, attributes={"serial": f"no-{n}"}) for n, e in enumerate(toy.episodes(40))]
    pairs = [toy.pair(a, b) for n, a in enumerate(episodes) for b in episodes[:n]]
    serial = next(cue for cue in audit_dataset(toy.write({"train": episodes}, pairs)).cues if cue.name == "serial")
    assert serial.tested > 100 and serial.accuracy == {"train": 0.5}


def test_a_two_valued_attribute_leaks_though_half_the_pairs_share_it(toy):
    episodes = toy.episodes(60)
    episodes = [toy.change(e, attributes={"table": "oak" if e.rewards.sum() > 0 else "pine"}) for e in episodes]
    pairs = [toy.pair(a, b) for n, a in enumerate(episodes) for b in episodes[max(n - 10, 0) : n]]
    table = next(cue for cue in audit_dataset(toy.write({"train": episodes}, pairs)).cues if cue.name == "table")
    assert (table.reading, table.accuracy_where_differing) == ("leak", 1) and table.accuracy["train"] < 0.85


def test_a_cue_that_the_swapped_split_reverses_is_a_confound_and_one_that_survives_is_a_leak(toy):
    train, validation = (marked(toy, toy.episodes(count, count), LEAKS["table"]) for count in (80, 20))
    swapped = marked(toy, validation, lambda e, wins: LEAKS["table"](e, not wins))
    report = audit_dataset(toy.write({"train": train, "validation": validation, "test_swapped": swapped}))
    assert report.passed and readings(report) == {"table": "confound"}
    assert "100% of the labels in reach (label set pairs), and 0% in test_swapped" in report.findings[0].message
    unswapped = [toy.change(episode, seed=1) for episode in validation]
    splits = {"train": train, "validation": validation, "test_swapped": unswapped}
    assert readings(audit_dataset(toy.write(splits, name="other"))) == {"table": "leak"}


def test_overlap_is_found_under_other_ids_and_offsets(toy):
    train, validation = toy.episodes(10, steps=30), toy.episodes(6, seed=1)
    source = train[3]
    validation[0] = toy.change(validation[0], observations=source.observations[7:20], actions=source.actions[7:19])
    same_start = np.vstack([source.observations[:1], validation[1].observations[1:]])
    validation[1] = toy.change(validation[1], observations=same_start)
    report = audit_dataset(toy.write({"train": train, "validation": validation}))
    assert problems(report) == ["overlap"]
    assert [(row.episodes, row.shared_steps, row.shared_starts) for row in report.overlap] == [(6, 1, 1)]


@pytest.mark.slow
def test_a_side_bias_is_flagged_by_the_command(toy, cli):
    episodes = toy.episodes(300)
    pairs = [replace(pair, label=1.0) if n % 2 else pair for n, pair in enumerate(toy.pairs(episodes))]
    report = json.loads(
        cli("pref-gen", "audit", toy.write({"train": episodes}, pairs).root, "--json", fails=True).stdout
    )
    assert [finding["kind"] for finding in report["findings"]] == ["side_bias"]
    assert f"a wins {sum(pair.label == 1 for pair in pairs)} of 150" in report["findings"][0]["message"]


def test_duplicates_ties_reasons_and_agreement_are_counted(toy):
    episodes = toy.episodes(80)
    pairs = [replace(pair, reason="it is first", reason_key="term_0") for pair in toy.pairs(episodes)]
    first_term = [e.reward_terms[:, 0].sum() for e in episodes]
    against = sum((first_term[2 * n] > first_term[2 * n + 1]) != pair.label for n, pair in enumerate(pairs))
    mirrored = [toy.pair(episodes[1], episodes[0]), toy.pair(episodes[3], episodes[2], label=pairs[1].label)]
    root = toy.write({"train": episodes}, [*mirrored, *pairs, toy.pair(episodes[0], episodes[5], label=0.5)]).root
    with edit_dataset(root) as draft:
        info = LabelSetInfo(origin="people", annotator="someone")
        flipped = [replace(pair, label=1 - pair.label) for pair in pairs]
        draft.add_labels("some", info, [("train", flipped[:10] + pairs[10:])])
        draft.add_labels("reversed", info, [("train", flipped)])
    report = audit_dataset(root)
    row = report.balance[0]
    assert (row.pairs, row.ties, row.duplicates, row.contradictions) == (43, 1, 2, 1)
    assert (row.reasons_checked, row.reasons_not_favoring) == (40, against)
    assert [(both.other, both.agreement) for both in report.agreement[:2]] == [("some", 0.75), ("reversed", 0)]
    assert any("pairs and reversed agree on only 0%" in finding.message for finding in report.findings)


@pytest.mark.slow
def test_too_little_data_is_not_called_free_of_leaks(metaworld_data):
    assert "too few pairs to look for leaks" in audit_dataset(metaworld_data).verdict


def test_an_intended_cue_is_remembered(toy):
    root = toy.write({"train": marked(toy, toy.episodes(40), LEAKS["table"])}).root
    assert "The audit found a leak" in (root / "README.md").read_text()
    with pytest.raises(PrefkitError, match="'table'"):
        update_card(root, intended=["tabel"])
    assert "The audit found no leak" in update_card(root, intended=["table"]).read_text()
    assert audit_dataset(root).passed


def test_the_probe_is_ridge_logistic_regression():
    margins = np.random.default_rng(0).normal(0.3, 1, size=(300, 6)) * [1, 10, 100, 1, 1, 0.01]
    scale = np.sqrt((margins**2).mean(axis=0))
    best = optimize.minimize(lambda w: np.logaddexp(0, -margins / scale @ w).sum() + w @ w / 2, np.zeros(6)).x
    assert fit_probe(margins).weights * scale == pytest.approx(best, abs=1e-4)


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("abcdefgh")), min_size=1))
def test_an_episode_is_in_one_fold(pairs):
    placed = set(zip(np.ravel(pairs), episode_folds(pairs).ravel(), strict=True))
    assert len(placed) == len(set(np.ravel(pairs)))


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_side_test_is_the_exact_binomial(a, b):
    assert min(_fair_chance(a, b), 1) == pytest.approx(stats.binomtest(a, a + b).pvalue, rel=1e-6)


def add_set(root, name, pairs):
    with edit_dataset(root) as draft:
        draft.add_labels(name, LabelSetInfo(origin="people", annotator=name), [("train", pairs)])


def test_kappa_is_that_of_the_two_label_columns(toy):
    episodes, rng = toy.episodes(80), np.random.default_rng(1)
    ours, theirs = (rng.choice([1, 0, 0.5], 42, p=[0.75, 0.1, 0.15]) for _ in range(2))
    rows = [*toy.pairs(episodes), toy.pair(episodes[1], episodes[0]), toy.pair(episodes[3], episodes[2])]
    root = toy.write({"train": episodes}, [replace(p, label=x) for p, x in zip(rows, ours, strict=True)]).root
    add_set(root, "other", [replace(p, label=y) for p, y in zip(rows, theirs, strict=True)][::-1])
    turned = [toy.pair(episodes[2 * n + 1], episodes[2 * n], label=1 - ours[n]) for n in range(2, 40)]
    add_set(root, "turned", turned)
    table = stats.contingency.crosstab(ours, theirs).count
    expected = stats.contingency.expected_freq(table)
    kappa = 1 - (table.sum() - table.trace()) / (expected.sum() - expected.trace())
    both, mirror, _ = audit_dataset(root).agreement
    decided = (ours != 0.5) & (theirs != 0.5)
    assert (both.shared, both.decided, both.kappa) == (42, decided.sum(), pytest.approx(kappa))
    assert both.agreement == (ours == theirs)[decided].mean()
    assert (mirror.shared, mirror.kappa, mirror.agreement) == (38, pytest.approx(1), 1)
    assert "untied pairs | same winner" in (root / "README.md").read_text()


def spread_over_columns(toy):
    """Episodes whose first three columns together, and none alone, say who wins."""
    episodes = toy.episodes(240)
    worth = [np.full(12, e.observations[0, :3].sum()) for e in episodes]
    return [toy.change(e, rewards=r, reward_terms=None) for e, r in zip(episodes, worth, strict=True)]


def accuracy(toy, episodes, cue, name):
    report = audit_dataset(toy.write({"train": episodes}, name=name))
    return next(found.accuracy["train"] for found in report.cues if found.name == cue)


@pytest.mark.parametrize("extreme", [1e20, np.finfo(np.float32).max])
def test_a_probe_ignores_units_offsets_and_one_extreme_value(toy, extreme):
    episodes = spread_over_columns(toy)
    plain = accuracy(toy, episodes, "first_observation", "plain")
    moved = [e.observations * [1e-20, 1e20, 1, 1, 0] + [0, 0, 1000, 0, 1.7e18] for e in episodes]
    moved[7][0, :3] = extreme
    changed = [toy.change(e, observations=o) for e, o in zip(episodes, moved, strict=True)]
    assert plain > 0.9 and accuracy(toy, changed, "first_observation", "moved") == pytest.approx(plain, abs=0.03)


def test_an_attribute_with_gaps_is_read_alike_in_any_units(toy):
    episodes = spread_over_columns(toy)

    def score(scale, offset):
        masses = [None if n % 3 == 0 else float(e.rewards[0]) * scale + offset for n, e in enumerate(episodes)]
        weighed = [toy.change(e, attributes={"mass": mass}) for e, mass in zip(episodes, masses, strict=True)]
        return accuracy(toy, weighed, "mass", f"{scale}-{offset}")

    assert 0.8 < score(1, 0) == score(1, 1e6) == score(1e-200, 0) == score(1e200, 0)


def test_the_advice_for_an_intended_cue_works(toy, follow):
    root = toy.write({"train": marked(toy, toy.episodes(120), lambda e, wins: {"attributes": {"the lid": wins}})}).root
    message = audit_dataset(root).findings[0].message
    assert "found no leak" in follow(message, "--intended", "pref-gen", "audit", root)


def test_each_choice_of_a_discrete_action_is_probed_by_itself(toy):
    def press(episode, wins):  # A winner's number lies between the losers', so that its size says nothing.
        return {"actions": np.full((12, 2), [1 if wins else 2 * (episode.rewards[0] > 0), 0], np.float32)}

    facts = Facts(action_space=ActionSpace(kind="multi_discrete", sizes=[3, 2]))
    dataset = toy.write({"train": marked(toy, toy.episodes(120), press)}, facts=facts)
    cue = next(cue for cue in audit_dataset(dataset).cues if cue.name == "actions")
    assert cue.reading == "leak" and cue.strongest.endswith(f"{dataset.manifest.tasks['reach'].action_fields[0]} = 1")

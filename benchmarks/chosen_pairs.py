"""How many of the worst 12 of 60 episodes 100 answers find, when the page chooses the pairs and when they are random.

Run it as ``python benchmarks/chosen_pairs.py``. It writes ``results/chosen-pairs.json``. A simulated person knows the
true order, and gets a tenth of the answers wrong. The pairs come from the page's own agenda, and the order from
``pref-gen ranking``'s fit.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from annotators import LabelSettings, ProposeSettings, propose
from annotators.journal import Entry
from annotators.page.agenda import episode_agenda, pair_agenda, shown_questions
from annotators.questions import answered
from annotators.ranking import standings
from data_cards import Episode, write_dataset
from data_cards.store.catalog import catalog

EPISODES, VALIDATION, WORST, ANSWERS, WRONG, DRAWS = 60, 9, 12, 100, 0.1, 50
"""An import holds back 15% of its episodes for validation, and no pair crosses the splits."""


def episodes_alone(root):
    episodes = [
        Episode(task="t", policy="p", observations=np.full((3, 1), n), actions=np.zeros((2, 1)))
        for n in range(EPISODES)
    ]
    return write_dataset(root, {"train": episodes[VALIDATION:], "validation": episodes[:VALIDATION]}, tasks={"t": "Go"})


def found(agenda, episodes, draw):
    """Every way of choosing meets the same true order, and mistakes at the same turns."""
    rng, answers, pairs = np.random.default_rng(draw), {}, []
    quality = dict(zip(episodes, rng.permutation(EPISODES), strict=True))
    for wrong in rng.permutation(ANSWERS) < WRONG * ANSWERS:
        pair = (question := agenda.upcoming(answers, 2)[0]).pair
        a_wins = (quality[pair.episode_a] > quality[pair.episode_b]) != wrong
        answers[pair.pair_id] = Entry(pair_id=pair.pair_id, choice="a" if a_wins else "b")
        pairs.append(answered(question, "person", float(a_wins), None).pair)
    scores = dict.fromkeys(episodes, 0.0) | {row.episode_id: row.score for row in standings(episodes, pairs, [])}
    return int(sum(quality[name] < WORST for name in sorted(scores, key=scores.get)[:WORST]))


def measure(draws):
    """By the way of choosing, how many were found in each draw."""
    with tempfile.TemporaryDirectory() as folder:
        alone = episodes_alone(Path(folder, "alone"))
        every = propose(episodes_alone(Path(folder, "every")), ProposeSettings(pairs=2000, eval_pairs=2000))
        questions = [q for split in every.splits for q in shown_questions(every, LabelSettings(split=split))]

        def at_random(seed):
            shuffled = [questions[n] for n in np.random.default_rng([seed, 1]).permutation(len(questions))[:ANSWERS]]
            return pair_agenda(every, shuffled, LabelSettings(same_pairs=True))

        ways = {
            "chosen": lambda seed: episode_agenda(alone, LabelSettings(seed=seed)),
            "random": at_random,
            "random, each episode equally often": lambda seed: episode_agenda(
                alone, LabelSettings(seed=seed, same_pairs=True)
            ),
        }
        episodes = catalog(alone)
        return {name: [found(agenda(draw), episodes, draw) for draw in draws] for name, agenda in ways.items()}


if __name__ == "__main__":
    results = measure(range(DRAWS))
    (Path(__file__).parent / "results/chosen-pairs.json").write_text(json.dumps(results) + "\n")
    for name, counts in results.items():
        print(f"{name}: {np.mean(counts):.2f} ± {np.std(counts, ddof=1) / DRAWS**0.5:.2f}")

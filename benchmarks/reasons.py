"""How often a sentence is scored the wrong way round, after training on reasons in people's style.

    python benchmarks/reasons.py FOLDER

The sentences of sentences/held-out.txt are model-written. Each Meta-World pair gets one of its reasons, and is won by
the side of which that is true. rfp is trained with its defaults on these labels as free text, with their true keys,
and with a sheet that gives each reason its true aspects. Each other sentence scores the validation episodes and pairs,
and is compared with the aspects that it asks for, if those vary.
"""

import csv
import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from encoders import nearest_class
from scipy.stats import spearmanr, zscore

import annotators
import datagen
import trainer
from annotators.label_sets import add_label_set
from annotators.questions import stored_pairs
from annotators.segments import Segment
from annotators.teachers.aspects import choose_aspects
from data_cards import PrefkitError, open_dataset
from data_cards.format.manifest import LabelSetInfo
from datagen.registry import aspects_of
from trainer.rewards.reasons import asked_for, signed

HERE, TASK = Path(__file__).parent, "drawer-open"
SIZES = {"episodes": 100, "eval_episodes": 50, "pairs": 1000, "eval_pairs": 300, "episode_length": 96}


def measures_of(dataset):
    """By aspect, a function of an episode's id, a start and a length."""
    episodes = {each.episode_id: each for split in dataset.splits for each in dataset.episodes(split)}
    aspects = {each.name: each for each in choose_aspects(dataset, [TASK], None, aspects_of(dataset))}

    def states(segment):  # The hand is in columns 0 to 2, and the handle in 4 to 6.
        return segment.episode.observations[segment.start : segment.stop]

    aspects["near"] = lambda s: -np.linalg.norm(states(s)[:, :3] - states(s)[:, 4:7], axis=1).mean()
    aspects["right"] = lambda s: states(s)[:, 0].mean()
    info = dataset.manifest.tasks[TASK]
    return {k: cache(lambda name, *span, f=f: f(Segment(episodes[name], info, *span))) for k, f in aspects.items()}


def sentences(name, measures):
    """The kind, the signed aspects and the text of each one that can be measured."""
    for line in (HERE / f"sentences/{name}.txt").read_text(encoding="utf-8").splitlines():
        head, _, texts = line.partition(":")
        if not line.startswith("#"):
            kind, *keys = head.split()
            if (signs := {key[1:]: int(f"{key[0]}1") for key in keys}).keys() <= measures.keys():
                yield from ((kind, signs, text.strip()) for text in texts.split("|"))


def key_of(aspect, sign):
    return f"{'more' if sign > 0 else 'less'}_{aspect}"


def add_labels(dataset, measures, reasons):
    rng, rows = np.random.default_rng(0), []
    for row in stored_pairs(dataset, "pairs").values():
        sides = set()
        while sides not in ({1}, {-1}):
            _, signs, text = reasons[rng.integers(len(reasons))]
            a, b = row.pair.spans
            sides = {np.sign(sign * (measures[name](*a) - measures[name](*b))) for name, sign in signs.items()}
            sides = sides or {rng.choice([-1, 1])}
        key = key_of(*next(iter(signs.items()), ("nothing", 1)))
        rows.append(row.changed(label=float(1 in sides), reason=text, reason_key=key, score_a=None, score_b=None))
    for name, own in {"keyed": rows, "typed": [row.changed(reason_key=None) for row in rows]}.items():
        add_label_set(dataset, name, LabelSetInfo(origin="import", annotator="benchmark"), own)


def write_true_sheet(dataset, reasons, path):
    ids = {row.pair.reason: pair_id for pair_id, row in stored_pairs(dataset, "typed").items()}
    with path.open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow(["pair_id", "more", "less", "reason"])
        for text, signs in {text: signs for _, signs, text in reasons if text in ids}.items():
            writer.writerow([ids[text], *(",".join(k for k in signs if signs[k] == way) for way in (1, -1)), text])


def measure(folder, name="held-out", seed=1):
    given = datagen.MetaWorldSettings(
        tasks=TASK, behavior="styles", segment_length=32, values=False, seed=seed, **SIZES
    )
    dataset = datagen.generate_metaworld(given, folder / "data")
    lines = list(sentences(name, measures := measures_of(dataset)))
    add_labels(dataset, measures, reasons := [line for line in lines if line[0] == "reasons"])
    grouped = annotators.group_reasons(dataset.root, "typed", out=folder / "reasons.csv")
    settings = {"data": dataset.root, "language_model": trainer.rewards.settings.ASPECTS_ENCODER}
    typed, keyed = (
        trainer.load_reward(trainer.train(trainer.RFPSettings(labels=own, eval_labels=own, **settings), folder / own))
        for own in ("typed", "keyed")
    )
    write_true_sheet(open_dataset(dataset.root), reasons, folder / "true.csv")
    annotators.group_reasons(dataset.root, "typed", corrections=folder / "true.csv")
    corrected = trainer.RFPSettings(labels="typed", eval_labels="typed", **settings)
    corrected = trainer.load_reward(trainer.train(corrected, folder / "corrected"))
    pairs, episodes = dataset.pairs("validation"), dataset.episodes("validation")
    spans = [*((e.episode_id, 0, len(e)) for e in episodes), *(span for pair in pairs for span in pair.spans)]

    def agreement(model, signs):
        steps = {e.episode_id: model.rewards(e.observations, e.actions, TASK) for e in episodes}
        scores = np.array([steps[own][start : start + length].mean() for own, start, length in spans])
        true = sum(sign * zscore([measures[key](*span) for span in spans]) for key, sign in signs.items())
        ours, theirs = (np.sign(np.diff(each[len(episodes) :])[::2]) for each in (scores, true))
        rank = spearmanr(scores[: len(episodes)], true[: len(episodes)])[0]
        return {"rank": round(float(rank), 3), "accuracy": round(float((ours == theirs)[theirs != 0].mean()), 3)}

    def embedded(texts):
        return trainer.embed_sentences(texts, settings["language_model"])

    asked, known = [line for line in lines if line[0] != "reasons"], keyed.spec.reasons
    nearest = nearest_class(torch.cat([embedded(each.sentences) for each in known.values()]).split(1))
    results = []
    for (kind, signs, text), embedding in zip(asked, embedded([text for *_, text in asked]), strict=True):
        results.append(found := {"sentence": text, "kind": kind, "means": signed(signs)})
        try:
            found["read"] = signed(asked_for(text, typed.spec.reasons))
        except PrefkitError:
            found["read"] = None
        if signs and all(np.ptp([measures[key](*span) for span in spans]) > 1e-6 for key in signs):
            exact = dict((key_of(k, s), 1) if key_of(k, s) in known else (key_of(k, -s), -1) for k, s in signs.items())
            found["true keys"] = agreement(keyed.by(signed(exact)), signs)
            found["true groups"] = agreement(corrected.by(signed(signs)), signs)
            found["nearest reason"] = agreement(keyed.along(nearest(embedding)), signs)
            found["free text"] = found["read"] and agreement(typed.by(found["read"]), signs)
    return {"groups": {reason.text: signed(reason.aspects) for reason in grouped}, "sentences": results}


if __name__ == "__main__":
    report = json.dumps(measure(Path(sys.argv[1])), indent=0, ensure_ascii=False)
    (HERE / "results/reasons.json").write_text(report + "\n", encoding="utf-8")

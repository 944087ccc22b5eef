"""Every command and its Python call, in groups. Within a group, a command may use what earlier ones made.

The large input, at ``k`` = 10, has ten times the episodes, pairs and updates of the small one. Its training settings
are the defaults. ``push`` is left out, since its time is that of ``validate`` and of the network.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from data_cards.base.settings import flag

TASK = "faucet-close"
"""No setting of prefkit was chosen on it."""
_METAWORLD, _MANISKILL, _TEXT = "metaworld", "mani_skill.envs,mplib", "torch,transformers.modeling_utils"


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    call: str
    bare: str
    """The arguments of ``bare.py``."""
    before: str = ""
    """A call that writes its input, and is not timed."""
    serves: bool = False
    """Whether it is timed until it prints an address."""


def _flags(settings: dict[str, Any]) -> str:
    return shlex.join(
        word
        for name, value in settings.items()
        for word in ([flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)])
    )


def _generate(name: str, out: str, kind: str, libraries: str, **settings: Any) -> Job:
    command, function = name.split()[0], "simulate" if kind == "Simulate" else f"generate_{kind.lower()}"
    line = f"pref-gen {command} {_flags(settings).replace('--env-id ', '')} --out {out}"
    return Job(name, line, f"datagen.{function}(datagen.{kind}Settings(**{settings}), {out!r})", libraries)


def _train(name: str, out: str, kind: str, bare: str, **settings: Any) -> Job:
    line = f"pref-train {name.split()[0].rstrip(',')} {_flags(settings)} --out {out}"
    return Job(name, line, f"trainer.train(trainer.{kind}Settings(**{settings}), {out!r})", bare)


def _gen(name: str, words: str, call: str, bare: str = "'' sim", **more: Any) -> Job:
    return Job(name, f"pref-gen {name.split()[0].rstrip(',')} {words}", call, bare, **more)


def _use(name: str, words: str, call: str, bare: str = "torch sim") -> Job:
    return Job(name, f"pref-train {name.split()[0].rstrip(',')} {words}", f"trainer.{call}", bare)


def generators(k: int) -> Iterator[Job]:
    counts = {"episodes": 20 * k, "eval_episodes": 5 * k, "pairs": 200 * k, "eval_pairs": 50 * k, "seed": 3}
    yield _generate("metaworld", "sim", "MetaWorld", _METAWORLD, tasks=TASK, reasons="softmax", **counts)
    calibrated = {"tasks": TASK, "behavior": "heterogeneous", "values": False}
    yield _generate("metaworld --behavior heterogeneous", "mix", "MetaWorld", _METAWORLD, **calibrated, **counts)
    yield _generate("gym", "pendulum", "Gym", "gymnasium", env_id="Pendulum-v1", **counts)
    yield _generate("simulate", "own", "Simulate", "gymnasium", simulator="inputs:Pendulum", **counts)
    cubes = {"tasks": "pick", "obs": "state", "pairs": 16 * k, "eval_pairs": 4 * k}
    yield _generate("maniskill", "cubes", "ManiSkill", _MANISKILL, **cubes)


def datasets(k: int) -> Iterator[Job]:
    yield _gen("inspect", "sim", "data_cards.summarize('sim')")
    yield _gen("validate", "sim", "data_cards.validate('sim')")
    yield _gen("audit", "sim", "data_cards.audit_dataset('sim')")
    yield _gen("card", "sim", "data_cards.update_card('sim')")
    yield _gen("repair", "sim --out mended", "data_cards.repair_dataset('sim', 'mended')")
    yield _gen("export", "sim --out pairs.npz", "data_cards.export_pairs('sim', 'pairs.npz')")
    settings = f"annotators.ProposeSettings(pairs={200 * k}, segment_length=32)"
    yield _gen("propose", f"sim --pairs {200 * k} --segment-length 32", f"annotators.propose('sim', {settings})")
    call = "annotators.annotate('sim', 'noisy', annotators.AnnotateSettings(teacher='noisy'))"
    yield _gen("annotate --teacher", "sim --name noisy --teacher noisy", call)
    call, before = "annotators.import_labels('sim', 'me', 'choices.csv')", f"inputs.write_choices({10 * k})"
    yield _gen("annotate --from", "sim --name me --from choices.csv", call, before=before)
    yield _gen("merge", "sim --labels pairs,noisy --name both", "annotators.merge_labels('sim', 'both', 'pairs,noisy')")
    yield _gen("ranking", "sim --labels noisy", "annotators.rank_by_answers('sim', 'noisy', out='ranking.csv')")
    yield _gen("reasons", "sim --labels me", "annotators.group_reasons('sim', 'me', out='reasons.csv')", f"{_TEXT} sim")
    yield _gen("doctor", "", "datagen.diagnose()", f"torch,{_METAWORLD},{_MANISKILL}")


def rewards(k: int) -> Iterator[Job]:
    usual = {"data": "sim", "labels": "pairs", "steps": 300 * k, "folds": 0}
    yield _train("bt", "bt", "BT", "torch sim", **usual)
    yield _train("bt --steps 1", "bt-1", "BT", "torch sim", **usual | {"steps": 1})
    for name, kind in (("bt-multi", "BTMulti"), ("rfp", "RFP"), ("recouple", "ReCouPLe")):
        yield _train(name, name, kind, f"{_TEXT} sim", **usual)
    yield _train("custom", "custom", "CustomReward", f"{_TEXT} sim", **usual, loss="inputs:hinge")
    yield _use("eval, of a reward", "bt", "evaluate_reward('bt')")
    yield _use("score", "bt", "score_episodes('bt', out='scores.csv')")
    yield _use("relabel", "bt", "relabel('bt')")
    yield _use("rank", "bt", "rank_pairs('bt', out='order.csv')")
    yield _use("compare", "bt rfp", "compare_runs(['bt', 'rfp'], 'comparison')")


def policies(k: int) -> Iterator[Job]:
    bare, usual = f"torch,{_METAWORLD} sim", {"data": "sim", "cloning_steps": 200 * k, "eval_episodes": 10 * k}
    offline = usual | {"labels": "pairs", "select_episodes": 6 * k}
    yield _train("improve", "improve", "Improve", bare, **offline, steps=150 * k, critic_steps=80 * k)
    for name, steps in (("ppl", 100), ("cpl", 100), ("sft", 150)):
        yield _train(name, name, name.upper(), bare, **offline, steps=steps * k)
    yield _train("piql", "piql", "PIQL", bare, **offline, steps=600 * k, reward_steps=150 * k)
    yield _use(
        "eval, of a policy", f"improve --episodes {20 * k}", f"evaluate_policy('improve', episodes={20 * k})", bare
    )
    sizes = {"budget": 30 * k, "round_episodes": 2 * k, "steps": 80 * k, "critic_steps": 80 * k, "reward_steps": 30 * k}
    yield _train("loop", "loop", "Loop", bare, **usual, teacher="oracle", **sizes)
    online = {"tasks": TASK, "rounds": k, "queries": 100 * k, "eval_episodes": 10 * k}
    yield _train("pebble", "pebble", "Pebble", f"torch,{_METAWORLD}", **online)


def video(source: str) -> Iterator[Job]:
    decoded = "torch video decode"
    call = f"data_cards.import_source({source!r}, 'video')"
    yield _gen("import, of video", f"{shlex.quote(source)} --out video", call, f"'' {shlex.quote(source)} decode")
    call = "with annotators.labelling_page('video', 'you') as address: print(address, flush=True); input()"
    yield _gen("label, to the first clip", "video --name you --port 0", call, "av video", serves=True)
    call, before = "annotators.import_labels('video', 'me', 'grades.csv')", "inputs.write_grades()"
    yield _gen("annotate --from, of grades", "video --name me --from grades.csv", call, "'' video", before=before)
    yield _train("bt, on video", "seen", "BT", decoded, data="video", labels="me")
    yield _use("score --report, on video", "seen --report r.html", "score_episodes('seen', report='r.html')", decoded)
    yield _use("explain", "seen --episode 0", "explain_episode('seen', 0, 'explained')", "torch,av video")
    yield _use("curate", "seen --anyway", "curate('seen', anyway=True)", decoded)


GROUPS = {each.__name__: each for each in (generators, datasets, rewards, policies)}
"""Beside ``video``. All but the first work on a copy of the first generator's dataset."""

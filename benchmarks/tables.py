"""Writes the manual's tables from benchmarks/results. A test keeps the two in step.

python benchmarks/tables.py
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from trainer.reproduction import report
from trainer.reproduction.few_labels import LOOP_UNTUNED
from trainer.reproduction.ppl import TASKS, UNTUNED
from trainer.reproduction.runner import TABLES
from trainer.runs.verdict import beats_chance

HERE = Path(__file__).resolve().parent
_MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def speed(cases: dict[str, Any]) -> str:
    def side(facts: dict[str, float], name: str) -> str:
        seconds = facts["seconds"]
        peak = max(facts.get(key, 0) for key in ("peak_mb", "resident_mb", "process_mb"))
        memory = f", {peak:,.0f} MB" if name.startswith("memory") else ""
        return (f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms") + memory

    def line(name: str, case: dict[str, Any]) -> list[str]:
        ours, theirs = case["prefkit"], case["baseline"]
        ratio = f"{theirs['seconds'] / ours['seconds']:.2f}× as fast"
        if name == "physics":
            ratio = f"`mj_step` is {theirs['seconds'] / ours['seconds']:.0%} of it"
        elif name.startswith("scale"):
            time, memory = (ours[key] / theirs[key] for key in ("seconds", "peak_mb"))
            ratio = f"{time:.1f}× the time, {memory:.2f}× the memory"
        return [f"`{name}`", case["work"], side(theirs, name), side(ours, name), ratio]

    compared = [line(name, case) for name, case in cases.items() if "baseline" in case]
    return report.layout(["Case", "Work", "Baseline", "prefkit", "Ratio"], compared)


def commands(jobs: dict[str, Any]) -> str:
    def line(name: str, sizes: dict[str, dict[str, float]]) -> list[str]:
        command, _, how = name.partition(", ")
        cells = ["{command:.1f}/{call:.1f}/{floor:.1f}".format(**sizes[size]) for size in ("small", "large")]
        return [f"`{command}` {how}".strip(), *cells]

    slow = [line(name, sizes) for name, sizes in jobs.items() if sizes["large"]["command"] > 3]
    others = f"The other {len(jobs) - len(slow)} are in `benchmarks/results/commands.json`, and take under 3 s."
    return f"{report.layout(['Command', 'Small', 'Large'], slow)}\n{others}\n"


def leaks(results: dict[str, Any]) -> str:
    probes, counts = results["probes"], results["counts"]
    names = {"actions": "the actions", "lengths": "the episode's length", "fingers": "the finger joints"}
    rows = [[f"Probe on {name}", *(f"{found[key]:.3f}" for found in probes.values())] for key, name in names.items()]
    failures = {task: sum(counts[f"{task}_{size}_cube_failures"] for size in ("large", "small")) for task in probes}
    rows.append(
        ["Failed plans, and layouts drawn", *(f"{failures[t]}, {counts[f'{t}_layouts_drawn']}" for t in probes)]
    )
    return report.layout(["", *probes], rows)


def value_noise(tasks: dict[str, Any]) -> str:
    rows = [
        [task, *(f"{found[retries][key]:.1%}" for key in ("reversed", "impossible") for retries in ("0", "2"))]
        for task, found in tasks.items()
    ]
    return report.layout(["", "Reversed, no retries", "2 retries", "Impossible, no retries", "2 retries"], rows)


def task_means(results: dict[str, Any], kind_of: Callable[[str], str] = lambda row: row.split(":")[0]) -> str:
    """The rows of a kind, as in ``KIND: TASK``, become one. The spread is that of each seed's mean over the tasks."""
    ours: dict[tuple[str, int, str], list[float]] = defaultdict(list)
    for run in results["runs"]:
        for column, value in run["figures"].items():
            ours[kind_of(run["row"]), run["seed"], column].append(value)
    runs = [{"row": kind, "seed": seed, "figures": {name: fmean(of)}} for (kind, seed, name), of in ours.items()]
    theirs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in results["cells"]:
        if cell["paper"] is not None:
            theirs[kind_of(cell["row"])][cell["column"]].append(cell["paper"])
    paper = {kind: {name: round(fmean(of), 1) for name, of in columns.items()} for kind, columns in theirs.items()}
    return report.markdown_table(results | {"cells": report.cells(runs, paper)})


def fixed_means(results: dict[str, Any]) -> str:
    """The columns that every row has."""
    return task_means(results | {"runs": [run for run in results["runs"] if not _chooses(run)]})


def choosing_means(results: dict[str, Any]) -> str:
    """Over the rows of plain PPL: the columns that all those of a kind have, beside the older baselines."""
    found = {row: columns for row, columns in _by_row(results).items() if "PPL, by rollouts" in columns}
    kinds = {row: [other for other in found if other.split(":")[0] == row.split(":")[0]] for row in found}
    runs = [
        run
        for run in results["runs"]
        if run["row"] in found
        and (_chooses(run) or run["figures"].keys() & {"P-IQL", "PPL, fixed λ"})
        and all(run["figures"].keys() <= found[row].keys() for row in kinds[run["row"]])
    ]
    return task_means(
        results | {"runs": runs, "cells": []}, lambda row: f"{row.split(':')[0]}, {len(kinds[row])} tasks"
    )


def _chooses(run: dict[str, Any]) -> bool:
    return any(re.search("rollouts|--select", column) for column in run["figures"])


def label_means(results: dict[str, Any]) -> str:
    return task_means(results, lambda row: row.partition(", ")[2].capitalize())


def answer_budgets(results: dict[str, Any]) -> str:
    """Only the untuned tasks have every budget."""
    runs = [run for run in results["runs"] if run["row"].endswith(UNTUNED) and not re.search("wrong|coin", run["row"])]
    return task_means(results | {"runs": sorted(runs, key=lambda run: int(re.match(r"\d*", run["row"])[0] or 1e9))})


def ten_tasks(results: dict[str, Any]) -> str:
    cells = Counter((cell["row"].split(":")[0], cell["column"]) for cell in results["cells"])
    whole = {cell for cell, count in cells.items() if count == len(TASKS) + len(UNTUNED)}
    runs = [run for run in results["runs"] if all((run["row"].split(":")[0], name) in whole for name in run["figures"])]
    return task_means(results | {"runs": runs})


def _by_task(found: dict[str, dict[str, float]]) -> str:
    rows = [[task, *(f"{value:,.0f}" for value in figures.values())] for task, figures in found.items()]
    return report.layout(["", *next(iter(found.values()))], rows)


def curation(found: dict[str, dict[str, float]]) -> str:
    clones = _by_row(_results("cameras"))
    found = {task: {"Everything": clones[task]["Cloning"][0], **figures} for task, figures in found.items()}
    columns = next(iter(found.values()))
    return _by_task(found | {"Mean": {name: fmean(each[name] for each in found.values()) for name in columns}})


def encoders(shares: dict[str, float]) -> str:
    return report.layout(["Encoder", "Read rightly"], [[f"`{name}`", f"{share:.0%}"] for name, share in shares.items()])


def reasons(results: dict[str, Any]) -> str:
    """Each reader is measured on the sentences that were not refused."""
    related = [each for each in results["sentences"] if "true keys" in each]
    faults = [each for each in related if each["kind"] == "fault"]
    rows = []
    for name, reader, sentences in (
        ("Free text", "free text", related),
        ("Those about a fault or the loser", "free text", faults),
        ("True groups, named exactly", "true groups", related),
        ("True keys, named exactly", "true keys", related),
        ("Control: the most similar reason", "nearest reason", related),
    ):
        found = [each[reader] for each in sentences if each["read"]]
        refused = f"{len(sentences) - len(found)} of {len(sentences)}" if reader == "free text" else ""
        rank, accuracy = (fmean(each[key] for each in found) for key in ("rank", "accuracy"))
        rows.append([name, refused, str(sum(each["rank"] < 0 for each in found)), f"{rank:.2f}", f"{accuracy:.1%}"])
    for name, means in (("Sentences about the gripper, which never moves", True), ("Unrelated sentences", False)):
        read = [each["read"] for each in results["sentences"] if each not in related and bool(each["means"]) == means]
        rows.append([name, f"{read.count(None)} of {len(read)}", "", "", ""])
    return report.layout(["", "Refused", "Backwards", "Rank correlation", "Pair accuracy"], rows)


def lerobot_check(found: dict[str, float]) -> str:
    names = {"bad_stretches": "Shaking", "bad_stretches_of_kept": "In kept episodes", "clean_stretches": "No shaking"}
    row = ["Weight of a stretch, if other frames have 1", *(f"{found[key]:.2f}" for key in names)]
    return report.layout(["", *names.values()], [row])


def gymnasium(results: dict[str, list[dict[str, float]]]) -> str:
    def cell(values: list[float]) -> str:
        decimals = 2 if max(map(abs, values)) <= 1 else 0
        return f"{fmean(values):.{decimals}f} ± {stdev(values):.{decimals}f}"

    columns = list(next(iter(results.values()))[0])
    rows = [[name, *(cell([run[column] for run in runs]) for column in columns)] for name, runs in results.items()]
    return report.layout(["", *columns], rows)


def flow_policy(tasks: dict[str, dict[str, float]]) -> str:
    columns = list(next(iter(tasks.values())))
    tasks = tasks | {"Mean": {column: fmean(found[column] for found in tasks.values()) for column in columns}}
    return report.layout(
        ["", *columns], [[task, *(f"{found[c]:.0f}" for c in columns)] for task, found in tasks.items()]
    )


def people(sets: dict[str, dict[str, Any]]) -> str:
    def cell(found: dict[str, Any] | None) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(found["accuracy"], *found["interval"]) if found else ""

    names = sorted({row for own in sets.values() for row in own if "--context" not in row})
    rows = [[row, *(cell(own.get(row)) for own in sets.values())] for row in names]
    return report.layout(["", "LiRE, sequential", "LiRE, independent", "Walker"], rows)


def verdicts(draws: dict[str, list[dict[str, Any]]]) -> str:
    rows = [
        [name, f"{sum(map(beats_chance, runs))} of {len(runs)}", f"{fmean(run['accuracy'] for run in runs):.2f}"]
        for name, runs in draws.items()
    ]
    return report.layout(["100 labels", "Called better than chance", "Mean accuracy"], rows)


def spoiled(draws: list[dict[str, Any]]) -> str:
    def found(kind: str) -> str:
        low = [3 * rank <= draw["ungraded"] for draw in draws for rank in draw["ranks"][kind]]
        return f"{sum(low)} of {len(low)}"

    kinds = draws[0]["ranks"]
    return report.layout(["", *map(str.capitalize, kinds)], [["Ranked in the worst third", *map(found, kinds)]])


def visibility(simulators: dict[str, Any]) -> str:
    def lowest(tasks: dict[str, Any], key: str) -> str:
        shares = sorted((found[key], task) for task, found in tasks.items() if key in found)
        named = [f"{share:.0%} in {task}" for share, task in shares if share < 0.9 or share == shares[0][0] < 1]
        return ", ".join(named) or ("100%" if shares else "")

    keys = ("until_success", "whole_episode", "goal")
    rows = [
        [f"{name}, {len(tasks)} tasks", *(lowest(tasks, key) for key in keys)] for name, tasks in simulators.items()
    ]
    return report.layout(["", "Fingers and object, until success", "Over all 250 steps", "Goal, until success"], rows)


def vision_language(runs: dict[str, Any]) -> str:
    def column(run: dict[str, Any]) -> dict[str, str]:
        (oracle,) = (found for found in run["agreement"] if found["other"] == "pairs")
        agreed = f"{oracle['same']} of {oracle['decided']} ({oracle['low']:.0%} to {oracle['high']:.0%})"
        return {
            "Pairs asked about": str(run["calls"] // 2),
            "Replies unparsed": f"{run['unparsed']} of {run['calls']}",
            "Pairs labelled, ties included": str(run["pairs"]),
            "With a reason": str(run["reasons"]),
            "The oracle's winner, where both name one (95% interval)": agreed,
            "The same answer in both orders": f"{run['same_in_both_orders']} of {run['pairs']}",
            "Choices of the clip shown first": f"{run['chose_first']} of {run['chose_first'] + run['chose_second']}",
        }

    columns = [column(run) for run in runs.values()]
    return report.layout(["", *runs], [[row, *(found[row] for found in columns)] for row in columns[0]])


def _by_row(results: dict[str, Any]) -> dict[str, dict[str, list[float]]]:
    """Each row's figures by column, in the order of the seeds."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(results["runs"], key=lambda run: run["seed"]):
        for column, value in run["figures"].items():
            found[run["row"]][column].append(value)
    return found


def gains(results: dict[str, Any]) -> str:
    """PPL's lead over each other method, with Student's 95% interval over the seeds, which share their test starts."""
    found = _by_row(results)

    def lead(ours: list[float], theirs: list[float]) -> str:
        low, high = stats.ttest_rel(ours, theirs).confidence_interval() if ours != theirs else (0, 0)
        return f"{fmean(ours) - fmean(theirs):+.0f} ({low:+.0f} to {high:+.0f})"

    others = ["Pseudo-labels", "Log-probs shuffled", "CPL"]
    rows = [[row, *(lead(columns["PPL"], columns[other]) for other in others)] for row, columns in found.items()]
    return report.layout(["PPL's lead over", *others], rows)


def scale(cases: dict[str, dict[str, float]]) -> str:
    def column(shard: dict[str, float]) -> dict[str, float]:
        shards, after = 1e6 / shard["pairs"], shard["labels"] + shard["audit"]
        return {
            "Core-hours": shards * (shard["worker"] + shard["receiving"] + shard["writing"] + after) / 3600,
            "GB of disk": shards * shard["stored"] / 1e9,
            "The driver's minutes after the last shard": shards * after / 60,
        }

    columns = [column(shard) for shard in cases.values()]
    rows = [[row, *(f"{float(f'{found[row]:.2g}'):,g}" for found in columns)] for row in columns[0]]
    return report.layout(["", *cases], rows)


def kills(kinds: dict[str, Any]) -> str:
    row = [
        str(sum(found["at a file operation"] + found["by the clock"] for found in kinds.values())),
        str(sum(len(found["losses"]) for found in kinds.values())),
        f"{sum(bool(found['planted fault']) for found in kinds.values())} of {len(kinds)}",
    ]
    return report.layout(["Kills", "Failures", "Planted faults that the checks found"], [row])


def centred_means(seed_3: dict[str, Any]) -> str:
    found = _by_row(_results("centred"))
    groups = {
        "Six tasks": [row for name, row in found.items() if not name.startswith("Untuned")],
        "Untuned tasks": [row for name, row in found.items() if name.startswith("Untuned")],
        "Six tasks, generator seed 3": list(seed_3["rows"].values()),
    }

    def cell(rows: list[dict[str, list[float]]], column: str) -> str:
        if column not in rows[0]:
            return ""
        return f"{fmean(fmean(row[column]) for row in rows):.0f} ± {fmean(stdev(row[column]) for row in rows):.1f}"

    columns = list(groups["Six tasks"][0])
    lines = [[name, str(len(rows)), *(cell(rows, column) for column in columns)] for name, rows in groups.items()]
    return report.layout(["", "Datasets", *columns], lines)


def gpu_check(check: dict[str, Any]) -> str:
    shown = ("bt", "recouple-ic", "recouple-pixels", "ppl", "piql")
    last = {phase["method"]: phase for phase in check["phases"] if phase["method"] in shown}
    rows = [
        [f"`{method}`", *(f"{phase[f'{way}_ms']:.2f}" for way in ("cpu", "plain", "replayed"))]
        for method, phase in last.items()
    ]
    return report.layout(["", "One CPU core", "GPU without replay", "GPU"], rows)


def chosen_pairs(ways: dict[str, list[int]]) -> str:
    rows = [[way, f"{fmean(found):.1f} ± {stats.sem(found):.1f}", str(len(found))] for way, found in ways.items()]
    return report.layout(["Pairs", "Found, with its standard error", "Draws"], rows)


def loop(results: dict[str, Any]) -> str:
    """Final success, with a row for each task and a column for each way of learning."""
    runs = []
    for run in results["runs"]:
        (kind, task), figures = run["row"].split(": "), run["figures"]
        kind, task = ("Loop", f"{task}, `mixed` data, 500 answers") if kind == "Mixed data" else (kind, task)
        own = {"Cloning": figures["Cloning"]} if kind == "Loop" else {}
        runs.append({"row": task, "seed": run["seed"], "figures": own | {kind: figures["Final"]}})
    columns: dict[tuple[int, str], list[float]] = defaultdict(list)
    for run in runs:
        for column, value in run["figures"].items() if "mixed" not in run["row"] else ():
            columns[run["seed"], column].append(value)
    whole = {key: fmean(values) for key, values in columns.items() if len(values) == len(columns[0, "Loop"])}
    means = [{"row": "Mean of eight", "seed": seed, "figures": {name: mean}} for (seed, name), mean in whole.items()]
    runs = sorted([*runs, *means], key=lambda run: "mixed" in run["row"])
    return report.markdown_table(results | {"cells": report.cells(runs, {})})


def loop_curves(results: dict[str, Any]) -> str:
    """Each method's mean over the untuned tasks, by the answers so far, after every second round."""
    kinds = defaultdict(list)
    for run in results["runs"]:
        if (row := run["row"].split(": "))[1] in LOOP_UNTUNED and len(run["figures"]) > 1:
            kinds[row[0]].append(run["figures"])
    points = {kind: [name for name in runs[0] if name[0].isdigit()][::2] for kind, runs in kinds.items()}
    rows = [
        [kind, *(f"{fmean(run[name] for run in runs):.0f} ({name.split()[0]})" for name in points[kind])]
        for kind, runs in kinds.items()
    ]
    return report.layout(["", *(name.partition(", ")[2] for name in points["Loop"])], rows)


def pendulum_loop(results: dict[str, dict[str, list[dict[str, float]]]]) -> str:
    def cell(runs: list[dict[str, float]]) -> str:
        return ", ".join(f"{run['return']:.0f}" for run in runs)

    budgets = sorted({budget for own in results.values() for budget in own}, key=int)
    rows = [
        [name, *(cell(own.get(budget, [])) for budget in budgets), f"{own[budgets[-1]][0]['environment_steps']:,}"]
        for name, own in results.items()
    ]
    return report.layout(["", *(f"{budget} answers" for budget in budgets), "Simulator steps"], rows)


def loop_wait(found: dict[str, Any]) -> str:
    within = found["within_rounds_ms"]
    between = ", ".join(f"{wait} ms" for wait in found["between_rounds_ms"])
    others = f"median {within['median']} ms, longest {within['longest']} ms"
    row = [between, others, f"{found['cores']} cores, under a load of {found['load']}"]
    return report.layout(["Waits between rounds", f"The other {within['pairs']} waits", "Machine"], [row])


def _excerpt(results: dict[str, Any], columns: dict[str, str], rows: str = "") -> list[dict[str, Any]]:
    """The cells of the rows that match ``rows``. A new column is the mean of those that match its pattern."""
    runs = [
        {"row": run["row"], "seed": run["seed"], "figures": {name: value}}
        for run in results["runs"]
        for name, pattern in columns.items()
        for column, value in run["figures"].items()
        if re.search(rows, run["row"]) and re.fullmatch(pattern, column)
    ]
    paper: dict[str, dict[str, float]] = defaultdict(dict)
    for row in {run["row"] for run in runs}:
        for name, pattern in columns.items():
            cells = [cell for cell in results["cells"] if cell["row"] == row and re.fullmatch(pattern, cell["column"])]
            if theirs := [cell["paper"] for cell in cells if cell["paper"] is not None]:
                paper[row][name] = round(fmean(theirs), results["decimals"])
    return report.cells(runs, paper)


def colour_swap(two: dict[str, Any]) -> str:
    four = _results("recouple-2")
    cells = _excerpt(two, {"Two tasks": ".*swapped"}) + _excerpt(four, {"Four tasks": ".*swapped"})
    return report.markdown_table(two | {"cells": cells})


EXCERPTS: dict[str, tuple[dict[str, str], str]] = {
    "recouple-3": ({"Training tasks": "(?!.*held out).*", "Held-out task": ".*held out"}, ""),
    "twins": ({"From state": "state", "From pixels": "pixels"}, ""),
    "teachers": ({"ReCouPLe-IC": "ReCouPLe-IC, validation", "BT-Multi": "BT-Multi, validation"}, ""),
    "queries": ({"ReCouPLe-IC": "ReCouPLe-IC, validation", "BT-Multi": "BT-Multi, validation"}, ""),
    "confound": ({"50%": "0.5", "80%": "0.8", "95%": "0.95", "100%": "1.0"}, "^BT$"),
}
"""Tables of which the manual shows a part: the columns and the rows, as ``_excerpt`` takes them."""
OTHERS = {
    "cameras": report.markdown_table,
    "camera-cost": _by_task,
    "curation": curation,
    "colour-swap": colour_swap,
    "loop": loop,
    "loop-curves": loop_curves,
    "loop-wait": loop_wait,
    "pendulum-loop": pendulum_loop,
    "chosen-pairs": chosen_pairs,
    "gpu-check": gpu_check,
    "centred-means": centred_means,
    "scale": scale,
    "kills": kills,
    "commands": commands,
    "speed": speed,
    "leaks": leaks,
    "value-noise": value_noise,
    "ppl-means": fixed_means,
    "ppl-choosing": choosing_means,
    "few-labels-means": ten_tasks,
    "few-labels-budgets": answer_budgets,
    "policy-labels-means": label_means,
    "encoders": encoders,
    "reasons": reasons,
    "reasons-worth": task_means,
    "steered-policies": task_means,
    "lerobot-check": lerobot_check,
    "gymnasium": gymnasium,
    "flow-policy": flow_policy,
    "people": people,
    "verdicts": verdicts,
    "spoiled": spoiled,
    "visibility": visibility,
    "policy-gains": gains,
    "vision-language": vision_language,
}
SUMMARIES = {
    "colour-swap": "recouple-1",
    "loop-curves": "loop",
    "ppl-means": "ppl",
    "ppl-choosing": "ppl",
    "policy-labels-means": "policy-labels",
    "policy-gains": "policy-gaps",
    "few-labels-means": "few-labels",
    "few-labels-budgets": "few-labels",
}
"""Tables with no file of their own, and the one that each is made from."""
UNSHOWN = (
    "centred",
    "few-labels",
    "policy-gaps",
    "policy-labels",
    "ppl",
    "recouple-1",
    "recouple-2",
)
"""Files of which the manual has only a summary."""


def _results(name: str) -> dict[str, Any]:
    return json.loads((HERE / "results" / f"{name}.json").read_text(encoding="utf-8"))


def markdown(name: str) -> str:
    results = _results(SUMMARIES.get(name, name))
    if name in OTHERS:
        return OTHERS[name](results)
    whole = all(len(cell["seeds"]) == TABLES[name].seeds for cell in results["cells"])
    if not whole or results["cells"] != report.cells(results["runs"], TABLES[name].paper):
        raise ValueError(f"A cell of {name}.json lacks a seed, or is not that of its runs")
    if name in EXCERPTS:
        results["cells"] = _excerpt(results, *EXCERPTS[name])
    return report.markdown_table(results)


def refreshed(page: str) -> str:
    return _MARKED.sub(lambda match: match[1] + markdown(match[2]) + match[3], page)


if __name__ == "__main__":
    for path in (HERE.parent / "docs").glob("*.md"):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")

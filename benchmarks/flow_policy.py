"""The manual's flow-matching policy, tuned by ``improve`` from 200 answers and from 200 coin flips.

    python benchmarks/flow_policy.py WORK_FOLDER

It writes benchmarks/results/flow-policy.json, and goes on from what the folder holds. The data is that of the table
few-labels. Coin flips would leave the clone as it is, so their run is made to use them.
"""

import json
import os
import re
import sys
from pathlib import Path

import annotators
import datagen
import trainer
from data_cards import open_dataset
from trainer.reproduction.few_labels import heterogeneous

HERE = Path(__file__).resolve().parent
TASKS = ("door-open", "sweep-into", "coffee-push", "hammer")
TEACHERS = {"answers": {"teacher": "oracle"}, "coins": {"teacher": "mistake", "mistake_rate": 0.5}}


def figures(task: str) -> dict[str, float]:
    data = heterogeneous(task, quick=False)
    if not (root := Path("data", data.name)).joinpath("manifest.json").exists():
        datagen.generate_metaworld(datagen.MetaWorldSettings(**data.settings, seed=data.seed), root)
    for name in TEACHERS.keys() - open_dataset(root).label_sets:
        annotators.annotate(root, name, annotators.AnnotateSettings(**TEACHERS[name], budget=200, split="train"))

    def metrics(labels: str, **more: object) -> dict[str, dict[str, float]]:
        settings = trainer.ImproveSettings(data=root, labels=labels, network="flow:Flow", chunk=4, **more)
        return trainer.train(settings, f"runs/{task}-{labels}", resume=True).metrics

    tuned, control = metrics("answers"), metrics("coins", fall_back=False, select="none", eval_cloning=False)
    rates = {"Cloning": tuned["cloning_success"], "200 answers": tuned["success"], "200 coin flips": control["success"]}
    return {column: round(100 * rate[task], 1) for column, rate in rates.items()}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    example = re.findall(
        r"(?ms)^# flow\.py$.*?(?=^```)", (HERE.parent / "docs/networks.md").read_text(encoding="utf-8")
    )
    Path("flow.py").write_text(example[0], encoding="utf-8")
    results = {task: figures(task) for task in TASKS}
    (HERE / "results/flow-policy.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")

"""The ``pref-train`` command. Each subcommand parses, calls one Python function, and prints."""

import sys

from data_cards.base.commands import Command, run
from trainer.cli import methods, rewards, runs

JOBS: dict[str, dict[str, Command]] = {
    "Learn a reward": methods.commands("reward"),
    "Use a reward": {
        "score": rewards.score,
        "curate": rewards.curate,
        "explain": rewards.explain,
        "relabel": rewards.relabel,
        "rank": rewards.rank,
    },
    "Learn a policy": methods.commands("policy", "online"),
    "Measure and share runs": {"eval": runs.evaluate, "compare": runs.compare, "push": runs.push},
    "Reproduce a paper": {"reproduce": methods.reproduce},
}


def main() -> None:
    jobs = dict(JOBS)
    if "--online" in sys.argv:
        jobs["Learn a policy"] = JOBS["Learn a policy"] | methods.online_commands()
    run("pref-train", "Train reward models and policies on the preference datasets that pref-gen makes.", jobs)

"""The ``pref-train`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.base.commands import Command, run
from trainer.cli import methods
from trainer.cli.methods import reproduce
from trainer.cli.rewards import explain, rank, score
from trainer.cli.runs import compare, evaluate, push, relabel

COMMANDS: dict[str, Command] = {
    **methods.COMMANDS,
    "eval": evaluate,
    "compare": compare,
    "relabel": relabel,
    "score": score,
    "explain": explain,
    "rank": rank,
    "push": push,
    "reproduce": reproduce,
}


def main() -> None:
    run("pref-train", "Train reward models and policies on preference datasets.", COMMANDS)

"""Runs pref-train reproduce TABLE --out WORK, and copies the table's JSON to RESULTS.

python benchmarks/metaworld_tables.py TABLE [--work runs/tables] [--results benchmarks/results]

The manual has no copy of ``offline``, so give that one --results.
"""

import argparse
import sys
from pathlib import Path

import trainer
from data_cards import PrefkitError
from data_cards.base.files import write_atomically

RESULTS = Path(__file__).resolve().parent / "results"
TABLES = ("offline", "policy-labels", "heldout-policy", "teachers", "queries")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--work", type=Path, default=Path("runs/tables"), help="the folder for datasets and runs")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the table's JSON")
    arguments = parser.parse_args()
    work, name = arguments.work.expanduser(), f"{arguments.table}.json"
    try:
        trainer.reproduce(arguments.table, work)
        write_atomically(arguments.results.expanduser() / name, (work / name).read_bytes())
    except PrefkitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

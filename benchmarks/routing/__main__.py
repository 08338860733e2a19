"""Compares `auto` with other routers' policies, and with itself less each stage.

    python -m benchmarks.routing DATA [--only NAME]... [--seeds N] [--tuning]

`auto` has one set of settings, chosen on the part of each workload that `--tuning` shows. The
baselines are tuned on the very runs reported. Exits 1 if a target is missed.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.routing import cost
from benchmarks.routing.experiments import EXPERIMENTS


def main() -> None:
    names = [*(experiment.__name__ for experiment in EXPERIMENTS), "cost"]
    parser = argparse.ArgumentParser(description="Compare routing policies.")
    parser.add_argument("data", type=Path, help="the folder that holds traces/ and prompts/")
    parser.add_argument("--only", action="append", choices=names, help="one table")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="the part that auto was tuned on")
    options = parser.parse_args()

    seeds = [0] if options.tuning else range(1, options.seeds + 1)
    makers = [*(partial(experiment, options.data, seeds) for experiment in EXPERIMENTS), cost.table]
    are_met = True
    for name, make in zip(names, makers, strict=True):
        if name in (options.only or names):
            table = make()
            print(f"## {name.capitalize()}\n\n{table}\n", flush=True)
            are_met &= all(table.targets.values())
    sys.exit(0 if are_met else 1)


if __name__ == "__main__":
    main()

"""Compares `auto` with other routers' policies, and with itself less each stage.

    python -m benchmarks.routing DATA [--only NAME]... [--seeds N] [--tuning]

`auto` has one set of settings, chosen on the part of each workload that `--tuning` shows. The
baselines are tuned on the very runs reported. `peers`, `forced` and `ollama` are live, and want
a quiet machine. Exits 1 if a target is missed.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.routing import cost, peers, real_serial
from benchmarks.routing.experiments import EXPERIMENTS


def main() -> None:
    simulated = [*(experiment.__name__ for experiment in EXPERIMENTS), "cost"]
    names = [*simulated, "peers", *real_serial.CASES]
    parser = argparse.ArgumentParser(description="Compare routing policies.")
    parser.add_argument("data", type=Path, help="the folder that holds traces/ and prompts/")
    parser.add_argument("--only", action="append", choices=names, help="one table")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="the part that auto was tuned on")
    parser.add_argument("--speed", type=float, default=1.0, help="of time for peers; less if busy")
    options = parser.parse_args()

    seeds = [0] if options.tuning else range(1, options.seeds + 1)
    makers = [*(partial(experiment, options.data, seeds) for experiment in EXPERIMENTS), cost.table]
    are_met = True
    for name, make in zip(simulated, makers, strict=True):
        if name in (options.only or names):
            table = make()
            print(f"## {name.capitalize()}\n\n{table}\n", flush=True)
            are_met &= all(table.targets.values())
    if "peers" in (options.only or names):
        are_met &= peers.beside_peers(options.data, speed=options.speed)
    if cases := [case for case in real_serial.CASES if case in (options.only or names)]:
        are_met &= real_serial.serial_engine(options.data, cases)
    sys.exit(0 if are_met else 1)


if __name__ == "__main__":
    main()

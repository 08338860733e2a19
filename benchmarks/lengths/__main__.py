"""Scores the guess of an answer's length on prompts left out of its fit. Exits 1 on a miss."""

import argparse
import sys
from pathlib import Path

from benchmarks.lengths import fit, prompts, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds prompts/")
    parser.add_argument("--fit", action="store_true", help="first make the shipped weights anew")
    arguments = parser.parse_args()
    if not (arguments.data / "prompts").is_dir():
        parser.error(f"{arguments.data} has no prompts/")
    if arguments.fit:
        fit.write(fit.fit(prompts.training(arguments.data)))
    held = prompts.held_out(arguments.data)
    queueing, gain = scores.queueing(held)
    costs, slowest_us = scores.costs(held)
    print(scores.ranking(arguments.data), queueing, costs, sep="\n\n")
    if gain < scores.TARGET_GAIN:
        sys.exit(f"Missed: short requests gain under {scores.TARGET_GAIN:.0%}.")
    if slowest_us > scores.TARGET_US:
        sys.exit(f"Missed: a guess takes over {scores.TARGET_US} µs.")


if __name__ == "__main__":
    main()

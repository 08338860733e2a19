"""Times `headway plan` over the whole catalogue, and checks its answer. Exits 1 on a miss."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import machine
from benchmarks.simulate.speed import TRACE

MODEL = "Qwen/Qwen3-32B"
GOAL = ("--ttft", "2s", "--tpot", "50ms")
CORES = 2
TARGET_S = 60


def headway(*arguments) -> dict:
    command = [sys.executable, "-m", "headway", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"headway {arguments[0]} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout)


def replays(plan: dict, folder: Path, traffic: tuple) -> dict[str, tuple[dict, bool]]:
    """Each with whether it should hold."""
    config = folder / "headway.yaml"
    found = {"From headway.yaml": (headway("simulate", "--config", config, *traffic), True)}
    if len(plan["pools"]) > 1:
        sys.exit("The best plan has several pools, so no flags can replay it.")
    [pool] = plan["pools"]
    flags = [MODEL, *GOAL, *traffic, "--gpu", pool["gpu"], "--tp", pool["tp"]]
    flags += [f"--engine-arg={name}={value}" for name, value in pool["engine_args"].items()]
    found["From flags"] = headway("simulate", *flags, "--replicas", pool["replicas"]), True
    fewer = headway("simulate", *flags, "--replicas", pool["replicas"] - 1)
    return found | {"With one replica fewer": (fewer, False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds traces/")
    trace = parser.parse_args().data / TRACE
    if not trace.is_file():
        parser.error(f"{trace} is missing")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    traffic = ("--trace", trace, "--speedup", 4)
    with tempfile.TemporaryDirectory() as folder:
        load, began = machine(), time.monotonic()
        plan = headway("plan", MODEL, *GOAL, *traffic, "--out", folder)["plans"][0]
        wall_s = time.monotonic() - began
        cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        checks = replays(plan, Path(folder), traffic)
        headway("serve", "--check", "--config", Path(folder, "headway.yaml"))
    print(f"Measured: {wall_s:.1f} s, and {cpu_s:.1f} s of CPU ({load})")
    print(f"Simulated: ${plan['usd_per_month']:,.0f} and {plan['kwh_per_month']:,.0f} kWh a month")
    print(*plan["pools"], sep="\n")
    missed = [f"under {TARGET_S} s"] if wall_s >= TARGET_S else []
    for name, (result, should_hold) in checks.items():
        print(f"{name}: {result['slo_attainment']:.2%} meet the goal")
        if result["slo_met"] != should_hold:
            missed.append(f"{name.lower()}, it should {'hold' if should_hold else 'fail'}")
    sys.exit("\n".join(f"Missed: {target}." for target in missed) or 0)


if __name__ == "__main__":
    main()

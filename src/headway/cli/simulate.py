"""`headway simulate`."""

import dataclasses
import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from headway.cli.options import (
    AsJson,
    GpuFile,
    Percentile,
    Prices,
    Tpot,
    TpotAllowance,
    Ttft,
    TtftAllowance,
    option,
)
from headway.cli.workload_options import WorkloadOptions, with_workload_options
from headway.config import Fleet, Overrides, Pool
from headway.report.simulations import describe
from headway.simulator import replay, scenario_for, summarise
from headway.simulator.api import on_gpu, priced_gpus, read_fleet_flags, read_goal, with_goal


@with_workload_options
def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A built-in name, a Hub id, a folder or a config.json."
        ),
    ] = None,
    *,
    gpu: Annotated[
        list[str] | None, option("NAME", "Repeat, or list with commas, to compare.")
    ] = None,
    replicas: Annotated[str | None, option("N", "Engines behind the gateway. [default: 1]")] = None,
    tp: Annotated[str | None, option("N", "GPUs per replica. [default: 1]")] = None,
    precision: Annotated[
        str | None, option("NAME", "bf16, fp8, fp4, int8, int4, ... [default: the checkpoint's]")
    ] = None,
    engine: Annotated[
        str | None, option("NAME", "vllm, sglang, trtllm, llamacpp or ollama. [default: vllm]")
    ] = None,
    engine_arg: Annotated[
        list[str] | None,
        option(
            "NAME=VALUE",
            "As the engine takes it, such as max-num-seqs=64, kv-cache-dtype=fp8 or "
            "kv-offloading-size=200. Repeatable.",
        ),
    ] = None,
    config: Annotated[Path | None, option("FILE", "A fleet file. Flags override it.")] = None,
    pool: Annotated[
        str | None, option("NAME", "If the file serves several models: a pool of the one to use.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        option("NAME", "auto, prefix, least-loaded or round-robin. Repeat or list to compare."),
    ] = None,
    ttft: Ttft = None,
    tpot: Tpot = None,
    percentile: Percentile = None,
    ttft_per_1k_tokens: TtftAllowance = None,
    tpot_min_tokens: TpotAllowance = None,
    traffic: WorkloadOptions,
    fault: Annotated[
        list[str] | None,
        option(
            "KIND:REPLICA@T",
            "crash:main-0@60s (it restarts), lose:main-0@60s or slow=2:main-0@60s. Repeatable.",
        ),
    ] = None,
    cold_start: Annotated[
        bool, typer.Option("--cold-start", help="Launch the replicas as the traffic begins.")
    ] = False,
    price: Prices = None,
    gpu_file: GpuFile = None,
    as_json: AsJson = False,
) -> None:
    """Replay traffic on a fleet in virtual time, behind the gateway's own scheduler."""
    flags = Overrides()
    flags.set(Pool, "model", "MODEL", model)
    flags.set(Pool, "replicas", "--replicas", replicas)
    flags.set(Pool, "tp", "--tp", tp)
    flags.set(Pool, "precision", "--precision", precision)
    flags.set(Pool, "engine", "--engine", engine)
    flags.set_engine_args(engine_arg or ())
    goal = read_goal(
        ttft=ttft,
        tpot=tpot,
        percentile=percentile,
        ttft_per_1k_tokens=ttft_per_1k_tokens,
        tpot_min_tokens=tpot_min_tokens,
    )
    gpus = priced_gpus(gpu_file, price or ())
    scenarios = []
    for gpu_name in _listed(gpu):
        for policy_name in _listed(policy):
            flags.set(Fleet, "policy", "--policy", policy_name)
            fleet = on_gpu(with_goal(read_fleet_flags(config, flags), goal), gpu_name)
            scenarios.append(
                scenario_for(fleet, gpus, pool=pool, faults=fault or (), cold_start=cold_start)
            )
    workload = traffic.load()
    gc.freeze()  # the collector would otherwise walk the whole trace again, and at exit
    results = [summarise(replay(scenario, workload)) for scenario in scenarios]
    if as_json:
        runs = [dataclasses.asdict(result) for result in results]
        print(json.dumps({"runs": runs} if len(runs) > 1 else runs[0]))
    else:
        print(describe(results, scenarios[0], workload.name))


def _listed(given: Sequence[str] | None) -> Sequence[str | None]:
    """Each name once. `None` leaves the choice to the fleet file."""
    names = [part.strip() for text in given or () for part in text.split(",")]
    return list(dict.fromkeys(names)) if names else [None]

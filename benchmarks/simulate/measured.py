"""Replays four measured vLLM runs. No constant of the performance model is fitted to them."""

import json
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from headway.catalog import load_gpus
from headway.config import Fleet, Pool
from headway.simulator import replay, scenario_for, summarise
from headway.workload import Call, Workload

RUNS = "traces/vllm-measured"
TOLERANCE = 0.15
_GPUS = {"RTX4090": "RTX-4090", "RTXPRO6000": "RTX-PRO-6000"}
# The runs are of vLLM 0.19, whose defaults these are.
_OLDER_DEFAULTS = {"block-size": 16, "gpu-memory-utilization": 0.9}
_ARGUMENTS = (
    "data_parallel_size",
    "enable_expert_parallel",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
)


class Figures(NamedTuple):
    tpot_ms: float
    total_s: float
    ttft_ms: float


class Comparison(NamedTuple):
    name: str
    measured: Figures
    simulated: Figures

    @property
    def errors(self) -> Figures:
        pairs = zip(self.simulated, self.measured, strict=True)
        return Figures(*(simulated / measured - 1 for simulated, measured in pairs))


def compare(folder: Path) -> Comparison:
    """From the engine's settings and the arrivals alone. Even the KV cache's size is predicted."""
    meta = json.loads((folder / "meta.json").read_text())
    rows = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    rows.sort(key=lambda row: row["queued_ts"])
    start, settings = rows[0]["queued_ts"], meta["engine_kwargs"]
    pool = Pool(
        model=meta["model"],
        gpu=_GPUS[folder.name.partition("_")[0]],
        tp=settings["tensor_parallel_size"],
        engine_args=_OLDER_DEFAULTS | {name: settings[name] for name in _ARGUMENTS},
    )
    calls = [[Call(r["queued_ts"] - start, r["input_toks"], r["output_toks"])] for r in rows]
    # The runs had no gateway, and this policy holds nothing back.
    scenario = scenario_for(Fleet((pool,), policy="round-robin"), load_gpus())
    result = summarise(replay(scenario, Workload(folder.name, calls, block_tokens=16)))
    assert result.completed == len(rows)
    gaps_s = [(r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1) for r in rows]
    measured = Figures(
        tpot_ms=1e3 * fmean(gaps_s),
        total_s=max(row["last_token_ts"] for row in rows) - start,
        ttft_ms=1e3 * fmean(row["first_token_ts"] - row["queued_ts"] for row in rows),
    )
    simulated = Figures(result.tpot_ms.mean, result.duration_s, result.ttft_ms.mean)
    return Comparison(f"{meta['model']} on {result.gpus} x {pool.gpu}", measured, simulated)


def comparisons(data: Path) -> list[Comparison]:
    return [compare(meta.parent) for meta in sorted((data / RUNS).glob("*/meta.json"))]


def report(data: Path) -> tuple[str, list[str]]:
    """The table, and the targets that it misses."""
    lines = ["| Run | Mean TPOT, ms | Total time, s | Mean TTFT, s |", "|---|--:|--:|--:|"]
    missed = []
    for run in comparisons(data):
        cells = [
            f"{measured / scale:.1f} → {simulated / scale:.1f} ({error:+.1%})"
            for measured, simulated, error, scale in zip(
                run.measured, run.simulated, run.errors, (1, 1, 1e3), strict=True
            )
        ]
        lines.append(f"| {run.name} | {' | '.join(cells)} |")
        if max(abs(run.errors.tpot_ms), abs(run.errors.total_s)) > TOLERANCE:
            missed.append(f"{run.name} is over {TOLERANCE:.0%} off")
    return "\n".join(lines), missed

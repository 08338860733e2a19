"""What the gateway costs, beside smg and LiteLLM in one run, over the same two mock engines.

All three stay up and take short slices of each load in shuffled order. A ratio is the median of
the rounds' ratios to smg. Exits 1 if Headway misses a target.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks import processes
from benchmarks.processes import Process, machine, mock_engine
from tests.support.tools import TOOLS, free_port

KEY = "sk-local-benchmark"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
CLIENTS = 16
FAMILIES = 8
STREAMS = 100
GAP_S = 0.02
LOADS = ("2 KB", "2 KB streamed", "100 KB", "chunk")
MAX_CPU_RATIO, MAX_RSS_MB, MAX_START_S = 1.0, 100, 1.5
_VOCABULARY = ["the", "of", "a", "model", "serves", "tokens,", "while", "caches.", "warm\n"]


def headway(port, backends, folder):
    """With an API key checked, and metrics and the access log on."""
    command = [Path(sys.executable).with_name("headway"), "serve", "--port", port]
    command += ["--access-log", folder / "access.log"]
    command += [word for url in backends for word in ("--backend", url)]
    return Process(command, HEADWAY_API_KEY=KEY)


def smg(port, backends, _folder):
    """Its default policy, with metrics on and its request log off."""
    return processes.smg(port, backends, "--policy", "cache_aware")


def litellm(port, backends, folder):
    """One worker and no database, with its own copies of what it would otherwise fetch."""
    models = [
        {
            "model_name": "m",
            "litellm_params": {
                "model": "hosted_vllm/m",
                "api_base": f"{url}/v1",
                "api_key": "none",
            },
        }
        for url in backends
    ]
    config = folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": KEY}}))
    local = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "BLOG_POSTS",
        "AUTOROUTER_PRESETS",
        "POLICY_TEMPLATES",
    )
    env = {f"LITELLM_LOCAL_{name}": "True" for name in local}
    command = [TOOLS / "litellm/bin/litellm", "--config", config, "--host", "127.0.0.1"]
    command += ["--port", port, "--num_workers", 1, "--telemetry", "False"]
    return Process(
        command, **env, LITELLM_MODE="PRODUCTION", LITELLM_LOG="ERROR", HF_HUB_OFFLINE="1"
    )


GATEWAYS = {"headway": headway, "smg": smg, "litellm": litellm}


def prose(seed, size):
    chance = random.Random(seed)
    return f"{seed} {' '.join(chance.choices(_VOCABULARY, k=size // 3))}"[:size]


class Prompts:
    """Eight families. Three quarters of a prompt is its family's, and the rest is unique."""

    def __init__(self, size):
        self._shared = [json.dumps(prose(family, size * 3 // 4)) for family in range(FAMILIES)]
        self._tail = json.dumps(prose("tail", size // 4))[1:]
        self._count = 0

    def body(self, stream=False, max_tokens=1):
        self._count += 1
        return (
            f'{{"model":"m","stream":{json.dumps(stream)},"max_tokens":{max_tokens},"messages":['
            f'{{"role":"system","content":{self._shared[self._count % FAMILIES]}}},'
            f'{{"role":"user","content":"{self._count} {self._tail}}}]}}'
        ).encode()


async def per_request_us(process, url, prompts, stream, seconds):
    count, deadline = 0, time.monotonic() + seconds

    async def client(session):
        nonlocal count
        while time.monotonic() < deadline:
            async with session.post(url, data=prompts.body(stream)) as reply:
                answer = await reply.read()
                if reply.status != 200 or b"w0" not in answer:
                    raise RuntimeError(f"{url} answered {reply.status}: {answer[:200]}")
            count += 1

    async with aiohttp.ClientSession(headers=HEADERS) as session:
        before = process.cpu_s()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return (process.cpu_s() - before) / count * 1e6


async def per_chunk_us(process, url, prompts, streams, seconds):
    """In steady state: every stream is open before the clock starts, and none ends."""
    counts = [0] * streams

    async def client(session, index):
        await asyncio.sleep(GAP_S * index / streams)
        async with session.post(url, data=prompts.body(True, 100_000)) as reply:
            async for data in reply.content.iter_any():
                counts[index] += data.count(b"data:")
        raise RuntimeError(f"a stream from {url} ended early")

    async with aiohttp.ClientSession(
        headers=HEADERS, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        clients = [asyncio.create_task(client(session, index)) for index in range(streams)]
        while min(counts) < 5 and not any(task.done() for task in clients):
            await asyncio.sleep(0.1)
        before, chunks = process.cpu_s(), sum(counts)
        await asyncio.sleep(seconds)
        cost = (process.cpu_s() - before) / (sum(counts) - chunks) * 1e6
        for task in clients:
            if task.done():
                task.result()
            task.cancel()
        await asyncio.wait(clients)
    return cost


async def measure(name, process, url, load, prompts, seconds):
    if load == "chunk":
        # LiteLLM cannot keep up with more, and a backlog would flatter it by merging chunks.
        streams = 8 if name == "litellm" else STREAMS
        cost = await per_chunk_us(process, url, prompts["2"], streams, seconds)
    else:
        cost = await per_request_us(
            process, url, prompts[load.split()[0]], "streamed" in load, seconds
        )
    await asyncio.sleep(1.0 if name == "litellm" else 0.2)  # its closing work is not the next one's
    return cost


def start(name, backends, folder):
    url = "http://127.0.0.1:{}/v1/chat/completions".format
    process, port, seconds = processes.on_free_port(
        lambda port: GATEWAYS[name](port, backends, folder),
        lambda port: urllib.request.Request(url(port), Prompts(100).body(), HEADERS),
    )
    return process, url(port), seconds


def run(names, rounds, seconds, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    backends = []
    for _ in range(2):
        backends.append(f"http://127.0.0.1:{(port := free_port())}")
        stack.callback((engine := mock_engine(port, GAP_S)).kill)
        engine.wait_for(f"{backends[-1]}/health")

    running, starts = {}, {name: [] for name in names}
    for name in names:
        for _ in range(1 if name == "litellm" else 5):
            if name in running:
                running[name][0].kill()
            process, url, start_s = start(name, backends, folder)
            stack.callback(process.kill)
            running[name] = process, url
            starts[name].append(start_s)

    prompts = {"2": Prompts(2_000), "100": Prompts(100_000)}
    costs = {(name, load): [] for name in names for load in LOADS}
    chance = random.Random(0)
    for number in range(rounds + 1):  # the first warms up
        print(f"round {number} of {rounds}", file=sys.stderr)
        for load in LOADS:
            for name in chance.sample(names, len(names)):
                cost = uvloop.run(measure(name, *running[name], load, prompts, seconds))
                costs[name, load] += [cost] * bool(number)
    return costs, {name: running[name][0].rss_mb() for name in names}, starts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each slice")
    parser.add_argument("--without-litellm", action="store_true")
    flags = parser.parse_args()
    names = [name for name in GATEWAYS if not (flags.without_litellm and name == "litellm")]
    with ExitStack() as stack:
        costs, rss_mb, starts = run(names, flags.rounds, flags.seconds, stack)

    print(f"Measured over mock engines: {machine()}. CPU µs (ratio to smg: median, range).\n")
    print(f"| Gateway | {' | '.join(LOADS)} | RSS after, MB | Start, s |")
    print("|---" * (len(LOADS) + 3) + "|")
    missed = []
    for name in names:
        cells = []
        for load in LOADS:
            ratios = [a / b for a, b in zip(costs[name, load], costs["smg", load], strict=True)]
            spread = f" ({median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f})"
            cells.append(f"{median(costs[name, load]):,.0f}{spread if name != 'smg' else ''}")
            missed += [load] * (name == "headway" and median(ratios) > MAX_CPU_RATIO)
        print(f"| {name} | {' | '.join(cells)} | {rss_mb[name]:.0f} | {median(starts[name]):.2f} |")
    missed += ["memory"] * (rss_mb["headway"] > MAX_RSS_MB)
    missed += ["start"] * (median(starts["headway"]) > MAX_START_S)
    sys.exit(f"\nMissed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()

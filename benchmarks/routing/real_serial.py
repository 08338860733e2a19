"""A burst of prompts at a real engine that answers one at a time: `auto` against first come.

Both policies run at once, each with a fresh gateway and an engine on one thread, so that whatever
else loads the machine slows both. No request has `max_tokens`.
"""

import asyncio
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.lengths.prompts import Prompt, held_out
from benchmarks.processes import Process, machine
from tests.support import tools
from tests.support.gateway import Gateway, clean_environment

REQUESTS, TARGET = 60, -0.5
_POLICIES = ("least-loaded", "auto")  # the first keeps the order of arrival
_CAP_TOKENS = 256  # on the model's own answers
_CONTEXT_TOKENS = 4096
_MODEL_LAYERS = 30
_GAP_S = 0.005  # between requests, so that both gateways get them in one order
# A burst at the whole model outlasts the usual 300 s, and a long prompt the usual 30 s.
_PATIENT = {"limits": {"queue_time": "1h"}, "timeouts": {"first_token": "10m"}}


class Answer(NamedTuple):
    latency_s: float  # from the request to the end of its answer
    tokens: int


def _program(tool, name):
    if not (program := tools.find(tool, name)):
        raise SystemExit(f"{name} is not installed. Run: scripts/install-tools {tool}")
    return program


def _quantized(folder, *flags):
    command = [_program("llamacpp", "llama-quantize"), *flags, tools.gguf_model()]
    subprocess.run([*command, folder / "m.gguf", "Q8_0"], check=True, capture_output=True)
    return folder / "m.gguf"


def _llama_pool(model, **arguments):
    arguments |= {"parallel": 1, "threads": 1, "ctx-size": _CONTEXT_TOKENS}
    engine = {"engine": "llamacpp", "engine_command": [_program("llamacpp", "llama-server")]}
    return {"model": str(model), **engine, "engine_args": arguments}


@contextmanager
def _one_layer_llama(folder):
    """Where lengths are forced the words do not matter. With one layer a CPU gives the answers at
    their full length in good time, and as on a GPU a prompt's token costs far less than theirs."""
    pruned = ",".join(map(str, range(1, _MODEL_LAYERS)))
    yield _llama_pool(_quantized(folder, "--prune-layers", pruned))


@contextmanager
def _ollama(folder):
    program, address = _program("ollama", "ollama"), f"127.0.0.1:{tools.free_port()}"
    env = {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    settings = {"num_thread": 1, "num_predict": _CAP_TOKENS, "num_ctx": _CONTEXT_TOKENS}
    lines = [f"PARAMETER {name} {value}\n" for name, value in settings.items()]
    (folder / "Modelfile").write_text("".join([f"FROM {_quantized(folder)}\n", *lines]))
    server = Process([program, "serve"], **env, OLLAMA_NUM_PARALLEL="1")
    try:
        server.wait_for(f"http://{address}/api/version")
        create = [program, "create", "m"]
        subprocess.run(
            create, check=True, capture_output=True, cwd=folder, env=clean_environment(**env)
        )
        yield {"backends": [address], "max_concurrency": 1}  # Ollama does not say how many it runs
    finally:
        server.kill()


class Case(NamedTuple):
    title: str
    pool: Callable[[Path], AbstractContextManager[dict]]
    forces_lengths: bool
    seeds: int


_OWN = f"its own answers, up to {_CAP_TOKENS} tokens"
CASES = {
    # Where a few short requests fall in a burst moves its result by tens of points.
    "forced": Case("llama-server, the data's lengths", _one_layer_llama, True, seeds=8),
    "ollama": Case(f"Ollama, {_OWN}", _ollama, False, seeds=1),
}


def _body(prompt: Prompt, forces_length: bool) -> dict:
    turns = zip(cycle(("user", "assistant")), prompt.messages)
    messages = [{"role": role, "content": text} for role, text in turns]
    body = {"model": "m", "messages": messages, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if forces_length:  # in llama-server's own fields, which the scheduler is not shown
        body |= {"n_predict": prompt.output_tokens, "ignore_eos": True}
    return body


async def _ask(gateway, body, delay_s):
    await asyncio.sleep(delay_s)
    began_at = time.monotonic()
    reply = await gateway.post(body, timeout=aiohttp.ClientTimeout(total=None))
    latency_s = time.monotonic() - began_at
    if reply.status != 200 or reply.error:
        raise RuntimeError(f"a request failed with {reply.status}: {reply.error}")
    tokens = reply.events[-1]["usage"]["completion_tokens"]
    if tokens != body.get("n_predict", tokens):
        raise RuntimeError(f"an answer has {tokens} tokens, and not {body['n_predict']}")
    return Answer(latency_s, tokens)


async def _bursts(gateways, bodies):
    def burst(gateway):
        return asyncio.gather(*(_ask(gateway, body, n * _GAP_S) for n, body in enumerate(bodies)))

    return await asyncio.gather(*map(burst, gateways))


def answers(case: Case, prompts: list[Prompt]) -> list[list[Answer]]:
    """For each policy, in the order of the prompts."""
    with ExitStack() as stack:
        gateways = []
        for policy in _POLICIES:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            pool = {"served_as": "m", **stack.enter_context(case.pool(folder))}
            fleet = {"policy": policy, "pools": [pool], **_PATIENT}
            gateways.append(Gateway(folder, fleet=fleet, env={"OMP_NUM_THREADS": "1"}))
            stack.callback(gateways[-1].stop)
        for gateway in gateways:
            gateway.wait_until_ready()
        return uvloop.run(_bursts(gateways, [_body(p, case.forces_lengths) for p in prompts]))


def latencies(first_come: list[Answer], auto: list[Answer]) -> list[tuple[float, float]]:
    """Under each policy: the medians of the shortest third, half and all, and then the longest."""
    pairs = sorted(zip(first_come, auto, strict=True), key=lambda p: p[0].tokens + p[1].tokens)

    def summed_up(statistic, part):
        chosen = pairs[: max(1, len(pairs) // part)]
        return tuple(statistic(pair[side].latency_s for pair in chosen) for side in (0, 1))

    return [*map(partial(summed_up, median), (3, 2, 1)), summed_up(max, 1)]


def serial_engine(
    data: Path,
    cases: Sequence[str] = tuple(CASES),
    requests: int = REQUESTS,
    seeds: int | None = None,
) -> bool:
    """Prints a table, and returns whether each case met the target, as a mean over its seeds."""
    prompts = held_out(data)
    print(
        f"Measured, on {tools.MODEL}: bursts of {requests} held-out prompts; {machine()}. "
        "Seconds to the end of the answer, first come → auto.\n"
    )
    print(
        "| Engine and lengths | Seed | Mean tokens | Shortest third, median | Shorter half, median "
        "| All, median | Longest |\n|---|--:|--:|--:|--:|--:|--:|",
        flush=True,
    )
    changes = {}
    for case in map(CASES.get, cases):
        for seed in range(seeds or case.seeds):
            first_come, auto = answers(case, Random(seed).sample(prompts, requests))
            figures = latencies(first_come, auto)
            cells = " | ".join(f"{a:.1f} → {b:.1f} ({b / a - 1:+.0%})" for a, b in figures)
            tokens = " → ".join(f"{fmean(a.tokens for a in run):.0f}" for run in (first_come, auto))
            print(f"| {'' if seed else case.title} | {seed} | {tokens} | {cells} |", flush=True)
            changes.setdefault(case.title, []).append(figures[0][1] / figures[0][0] - 1)
    print(f"\nThe shortest third, as a mean over seeds, against a target of {TARGET:+.0%}:\n")
    for title, each in changes.items():
        print(f"- {title}: {fmean(each):+.0%}, {'met' if fmean(each) <= TARGET else '**missed**'}")
    return all(fmean(each) <= TARGET for each in changes.values())

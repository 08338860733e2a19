"""Fleets and traffic for the routing benchmark.

Seed 0 is for tuning, and has the first half of each trace. The others have the second half, less a
random twentieth of it. No policy is told a replica's GPU or speed.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from math import cos, pi
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec import structs

from benchmarks.lengths.prompts import held_out, training
from headway.catalog import load_gpus
from headway.config import Fleet, Pool, Replicas, Slo, Timeouts
from headway.scheduler import Request
from headway.scheduler.lengths import guess_log_tokens
from headway.scheduler.tenants import Tenant, Terms
from headway.simulator import Scenario, scenario_for
from headway.simulator.scenario import Mishap
from headway.workload import Call, Workload, read_trace

_BLOCK_TOKENS = 128
_KEPT_SHARE = 0.95
_AGENT_BLOCK_TOKENS = 512
_AGENT_TURNS = 80
_AGENT_CONTEXT_TOKENS = 128_000
_AGENT_PAUSE_S = 300.0
# No policy may look fast by having its slowest requests given up on.
_NEVER_S = 1e9
_PATIENT = Timeouts(first_token_s=_NEVER_S, idle_s=_NEVER_S, silence_s=_NEVER_S)

LLAMA_8B = Pool(model="meta-llama/Llama-3.1-8B-Instruct", gpu="H100", served_as="chat")
_QWEN_32B = Pool(model="Qwen/Qwen3-32B", gpu="H100", tp=2, served_as="chat")
_OLLAMA = replace(LLAMA_8B, engine="ollama", gpu="RTX-4090", precision="int4")
_read = functools.cache(read_trace)


class Case(NamedTuple):
    scenario: Scenario
    workload: Workload

    def at(self, speedup: float) -> "Case":
        return Case(self.scenario, self.workload.sped_up(speedup))


class Trace(NamedTuple):
    path: str
    pool: Pool
    replicas: int
    ttft_s: float
    busy_speedup: float  # about where its fleet begins to miss the goal


TRACES = {
    "Mooncake": Trace("mooncake/conversation_trace.jsonl", LLAMA_8B, 8, 5.0, 2.5),
    "Azure": Trace("azure-2023/AzureLLMInferenceTrace_conv.csv", _QWEN_32B, 6, 1.0, 6.0),
    "RAGPulse": Trace("ragpulse", _QWEN_32B, 4, 1.0, 550.0),
}


def fleet_of(
    pools: Sequence[tuple[int, Pool]],
    ttft_s: float,
    users: int | None = None,
    allowances: bool = False,
    is_described: bool = False,
) -> Scenario:
    slo = Slo(ttft_s, 0.05)
    if allowances:  # a long prompt is allowed longer, and one stall does not fail a short answer
        slo = replace(slo, ttft_per_1k_tokens_s=0.1, tpot_min_tokens=100)
    sized = tuple(replace(pool, replicas=Replicas(count, count)) for count, pool in pools)
    scenario = scenario_for(Fleet(sized, slo=slo, timeouts=_PATIENT), load_gpus())
    if not is_described:
        unknown = (replace(p, as_seen=replace(p.as_seen, speed=None)) for p in scenario.pools)
        scenario = replace(scenario, pools=tuple(unknown))
    return replace(scenario, users=users)


def _half(data: Path, name: str, seed: int) -> Workload:
    whole, chance = _read(data / "traces" / TRACES[name].path), Random(seed)
    middle_s = whole.conversations[len(whole.conversations) // 2][0].delay_s
    half = whole.excerpt(middle_s) if seed else whole.excerpt(0, middle_s)
    kept = [calls for calls in half.conversations if chance.random() < _KEPT_SHARE]
    return structs.replace(half, conversations=kept)


def uniform(data: Path, name: str, seed: int) -> Case:
    trace = TRACES[name]
    scenario = fleet_of([(trace.replicas, trace.pool)], trace.ttft_s, allowances=name == "Mooncake")
    return Case(scenario, _half(data, name, seed))


def mixed(data: Path, name: str, seed: int) -> Case:
    """Half the replicas are on A100s, and the load is half of what all H100s would take."""
    trace = TRACES[name]
    pools = [trace.pool, replace(trace.pool, name="older", gpu="A100")]
    sized = [(trace.replicas // 2, pool) for pool in pools]
    scenario = fleet_of(sized, trace.ttft_s, allowances=name == "Mooncake")
    return Case(scenario, _half(data, name, seed)).at(0.5 * trace.busy_speedup)


def one_slow(data: Path, name: str, seed: int) -> Case:
    scenario, workload = uniform(data, name, seed).at(0.75 * TRACES[name].busy_speedup)
    return Case(replace(scenario, mishaps=(Mishap("slow", "main-0", 0.0, 2.0),)), workload)


def varying(data: Path, name: str, seed: int) -> Case:
    """The trace's time is stretched so that its load swings twice between 15% and 75% of busy."""
    scenario, workload = uniform(data, name, seed)
    span_s, now, last_s, conversations = workload.conversations[-1][0].delay_s, 0.0, 0.0, []
    for [call] in workload.conversations:
        load = 0.45 - 0.3 * cos(4 * pi * call.delay_s / span_s)
        now, last_s = (
            now + (call.delay_s - last_s) / (load * TRACES[name].busy_speedup),
            call.delay_s,
        )
        conversations.append([structs.replace(call, delay_s=now)])
    return Case(scenario, structs.replace(workload, conversations=conversations))


@functools.cache
def _agent_conversations(data: Path) -> list[list[Call]]:
    whole = read_trace(data / "traces/claude-code/traces.tar.xz").with_pauses_up_to(_AGENT_PAUSE_S)
    stride = _AGENT_BLOCK_TOKENS // whole.block_tokens

    def fits(call: Call) -> bool:
        return call.input_tokens + call.output_tokens <= _AGENT_CONTEXT_TOKENS

    return [
        [
            Call(c.delay_s * bool(n), c.input_tokens, c.output_tokens, c.keys[stride - 1 :: stride])
            for n, c in enumerate(takewhile(fits, calls[:_AGENT_TURNS]))
        ]
        for calls in whole.conversations
    ]


def agents(data: Path, users: int, seed: int) -> Case:
    """Every other conversation of the archive, in a random order."""
    conversations = list(filter(None, _agent_conversations(data)[bool(seed) :: 2]))
    Random(seed).shuffle(conversations)
    scenario = fleet_of([(4, LLAMA_8B)], ttft_s=5.0, users=users, allowances=True)
    return Case(scenario, Workload("agents", conversations, _AGENT_BLOCK_TOKENS))


def documents(tokens: int, seed: int) -> Case:
    """Three bursts, ten minutes apart. Each asks eight questions of 100 new documents in 10 s."""
    chance, conversations = Random(seed), []

    def fresh_keys(length: int) -> list[int]:
        return [chance.getrandbits(60) for _ in range(length // _BLOCK_TOKENS)]

    def length(median: int) -> int:
        return 1 + int(median * min(8.0, chance.lognormvariate(0, 0.7)))

    system = fresh_keys(256)
    for start_s in (0.0, 600.0, 1200.0):
        for keys in [system + fresh_keys(tokens) for _ in range(100)] * 8:
            question = length(150)
            at, size = start_s + chance.uniform(0, 10), len(keys) * _BLOCK_TOKENS + question
            conversations.append([Call(at, size, length(100), keys + fresh_keys(question))])
    conversations.sort(key=lambda calls: calls[0].delay_s)
    workload = Workload("documents", conversations, _BLOCK_TOKENS)
    return Case(fleet_of([(2, LLAMA_8B)], ttft_s=120.0), workload)


def serial(data: Path, is_burst: bool, seed: int) -> Case:
    """Prompts at one Ollama: bursts of 80, or 40 users who each ask again when answered."""
    prompts = held_out(data) if seed else [p for p in training(data) if p.source == "gpt35"]
    chance, conversations, guesses = Random(seed), [], {}
    for place, prompt in enumerate(chance.sample(prompts, 400)):
        at = place // 80 * 600 + place % 80 / 80 if is_burst else 0.0
        call = Call(at, 1 + prompt.prompt_bytes // 4, prompt.output_tokens)
        guesses[id(call)] = guess_log_tokens(prompt.last_message, prompt.prompt_bytes, prompt.turns)
        conversations.append([call])

    def describe(call: Call, request: Request) -> None:
        request.length_guess = guesses[id(call)]

    scenario = fleet_of([(1, _OLLAMA)], ttft_s=120.0, users=None if is_burst else 40)
    return Case(replace(scenario, describe=describe), Workload("prompts", conversations, 1))


def flood(data: Path, seed: int) -> tuple[Case, set[float]]:
    """Four equal tenants fill two thirds of the fleet. For the middle third of the time, one sends
    ten times as much. Returns the others' arrival times too. A case may be replayed only once."""
    scenario, workload = uniform(data, "Azure", seed).at(4.0)
    chance, calls = Random(seed), list(workload.calls())
    terms = Terms(slo=scenario.pools[0].slo)
    tenants = [Tenant(str(number), terms) for number in range(4)]
    owners = {id(call): chance.choice(tenants) for call in calls}
    third_s = calls[-1].delay_s / 3
    for call in chance.choices(calls, k=9 * len(calls) // 4 // 3):
        calls.append(more := structs.replace(call, delay_s=third_s * (1 + chance.random())))
        owners[id(more)] = tenants[0]
    calls.sort(key=lambda call: call.delay_s)

    def describe(call: Call, request: Request) -> None:
        request.tenant = owners[id(call)]

    during = (call for call in calls if third_s <= call.delay_s <= 2 * third_s)
    others = {call.delay_s for call in during if owners[id(call)] is not tenants[0]}
    workload = structs.replace(workload, conversations=[[call] for call in calls])
    return Case(replace(scenario, describe=describe), workload), others

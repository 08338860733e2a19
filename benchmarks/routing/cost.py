"""The CPU time of a decision."""

from collections import deque
from random import Random
from time import process_time

from benchmarks.routing.cases import LLAMA_8B, fleet_of
from benchmarks.routing.runs import Table
from headway.prefix import text_blocks
from headway.scheduler import Event, Load, Replica, Request, Scheduler, Usage, policy_named
from headway.scheduler.pace import Pace
from headway.simulator.scenario import MODEL

_MOST_US = 200
_SIZES = (2, 8, 256)
_REQUESTS_PER_S = 2.0  # to each replica


def table() -> Table:
    costs = {
        policy: [_request_us(policy, size) for size in _SIZES]
        for policy in ("round-robin", "least-loaded", "prefix", "auto", "pack")
    }
    rows = [[f"`{policy}`", *(f"{us:.0f}" for us in row)] for policy, row in costs.items()]
    heads = ["µs a request", *(f"{size} replicas" for size in _SIZES)]
    return Table(heads, rows, {f"under {_MOST_US} µs": costs["auto"][-1] < _MOST_US})


def _request_us(policy: str, replicas: int) -> float:
    """All the scheduler's work, ticks and learning included, with four answers on each replica.

    Prompts are 4 KB: a system prompt, one of eight documents per replica, and a new question.
    """
    chance, pace, now, ticked_at = Random(0), Pace(), 0.0, 0.0
    scenario = fleet_of([(replicas, LLAMA_8B)], ttft_s=1.0, is_described=True)
    scheduler, [pool] = Scheduler(policy_named(policy), scenario.limits), scenario.pools
    for name in pool.replica_names:
        scheduler.added(replica := Replica(name, pool.as_seen, pace), now)
        scheduler.happened(replica, Event.PASSED, "", now)
        scheduler.scraped(replica, Load(), now)
    system = chance.randbytes(512)
    documents = [system + chance.randbytes(2560) for _ in range(8 * replicas)]
    running: deque[Request] = deque()
    rounds_s = []
    for _ in range(6):
        prompts = [chance.choice(documents) + chance.randbytes(1024) for _ in range(2000)]
        requests = [Request(MODEL, 1024, text_blocks(prompt)) for prompt in prompts]
        began = process_time()
        for request in requests:
            now += 1 / (_REQUESTS_PER_S * replicas)
            scheduler.arrived(request, now)
            scheduler.first_token(request, now + 0.04)
            running.append(request)
            if len(running) > 4 * replicas:
                scheduler.finished(running.popleft(), Usage(1024, 260), now)
            if now - ticked_at >= 0.25:
                scheduler.tick(ticked_at := now)
        rounds_s.append((process_time() - began) / len(requests))
    assert not scheduler.waiting.lines
    assert not scheduler.policy.predicts or all(r.is_predictable for r in scheduler.replicas)
    return 1e6 * sorted(rounds_s[1:])[2]

"""A live run's facts, told to a fresh scheduler in another process, give the same decisions."""

import asyncio
from collections import Counter
from dataclasses import replace

from tests.support.facts import RECORDING, read_facts, replay
from tests.support.gateway import chat, until
from tests.support.mock_engine import Script

TENANTS = {
    "urgent": {"priority": "high"},
    "heavy": {"weight": 4},
    "capped": {"priority": "low", "input_tokens_per_minute": 3000},
}


def agrees(facts):
    return all(fact.actions == actions for fact, actions in replay(facts))


async def test_replaying_a_live_run_gives_the_same_decisions(engine, serve):
    engines = [await engine(gap_s=0.002) for _ in range(3)]
    engines[0].scripts.extend([Script(), Script(cut_at=3), Script(status=503), Script(status=500)])
    fleet = {
        "slo": {"ttft": "60s", "tpot": "1s"},
        "tenants": [{"name": n, "api_key_env": n.upper(), **t} for n, t in TENANTS.items()],
        "pools": [{"backends": [each.url for each in engines], "max_concurrency": 2}],
    }
    gateway = await serve(fleet=fleet, command=RECORDING, env={n.upper(): n for n in TENANTS})

    async def ask(number):
        text = f"Document {number % 4}. " * 150 + f"Question {number}"
        body = chat(text, stream=number % 5 > 0, max_tokens=10 + number % 30)
        headers = {"X-Api-Key": list(TENANTS)[number % 3], "X-Session-Id": str(number % 7)}
        return await gateway.post(body, headers=headers)

    asking = [asyncio.create_task(ask(number)) for number in range(90)]
    await until(lambda: sum(len(each.seen) for each in engines) > 30)
    asking.pop(-2).cancel()
    await engines[2].kill()
    statuses = Counter(answer.status for answer in await asyncio.gather(*asking))
    assert statuses[200] > 50 and statuses[429] > 10

    facts = read_facts(gateway)
    assert {"tick", "scraped", "failed", "first_token", "finished"} <= {f.name for f in facts}
    taken = {(fact.name, action[0]) for fact in facts for action in fact.actions}
    assert {("finished", "Dispatch"), ("arrived", "Reject"), ("failed", "Check")} <= taken
    for number, (fact, actions) in enumerate(replay(facts)):
        assert actions == fact.actions, (number, fact.name)

    # The comparison can fail: it notices one lost fact, and one promise that differs.
    lost = next(f for f in facts if f.name == "finished" and f.actions)
    assert not agrees([fact for fact in facts if fact is not lost])
    for given in (fact.arguments[0].given for fact in facts if fact.name == "arrived"):
        name, terms = given["tenant"]
        given["tenant"] = name, replace(terms, priority=-terms.priority)
    assert not agrees(facts)

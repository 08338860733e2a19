"""Prefill and decode on different replicas, by vLLM's protocol and by SGLang's, on mock engines."""

import asyncio
import itertools
import json
import sys
from pathlib import Path

import psutil
import pytest

from headway.config import Pool
from headway.engines.dialects import DIALECTS, base
from tests.support.gateway import chat, until
from tests.support.mock_engine import Script, words

# Long enough to be worth a transfer, and never seen before.
_prompts = (f"{number} " + "lorem ipsum " * 3000 for number in itertools.count())
BOTH_PROTOCOLS = pytest.mark.parametrize("kind", ["vllm", "sglang"])


def long_chat(**fields):
    return chat(next(_prompts), **fields)


class Fleet:
    def __init__(self, gateway, prefillers, decoders):
        self.gateway, self.prefillers, self.decoders = gateway, prefillers, decoders
        self.post = gateway.post

    def next_meets(self, engines, script):
        """Whichever of them is asked next follows the script."""
        scripts = engines[0].scripts
        scripts.append(script)
        for each in engines:
            each.scripts = scripts

    async def settled(self):
        def is_idle():
            replicas = self.gateway.replicas().values()
            return all((r["state"], r["requests"]) == ("ready", 0) for r in replicas)

        await until(lambda: not any(each.running for each in self.prefillers + self.decoders))
        await until(lambda: asyncio.to_thread(is_idle))

    async def frees_every_ticket_once(self):
        issued = sorted(ticket for each in self.prefillers for ticket in each.issued)
        await until(lambda: sorted(t for each in self.decoders for t in each.redeemed) == issued)

    def attempts(self, pool, result):
        return self.gateway.metric("headway_attempts_total", pool=pool, result=result)


@pytest.fixture
def split(engine, serve):
    async def start(kind, count=2, **settings):
        prefillers = [await engine(["read"], kind, role="prefill") for _ in range(count)]
        decoders = [await engine(["write"], kind, role="decode") for _ in range(count)]
        pools = [
            {"name": role, "role": role, "served_as": "m", "backends": [e.url for e in engines]}
            for role, engines in (("prefill", prefillers), ("decode", decoders))
        ]
        fleet = {"policy": "round-robin", "pools": pools, **settings}
        return Fleet(await serve(fleet=fleet), prefillers, decoders)

    return start


async def test_vllm_prefills_one_token_and_its_ticket_goes_to_the_decoder(split):
    fleet = await split("vllm", 1)
    (prefiller,), (decoder,) = fleet.prefillers, fleet.decoders
    forged = {"kv_transfer_params": {"remote_host": "elsewhere"}}
    body = long_chat(stream=True, max_completion_tokens=5, min_tokens=3, vllm_xargs=forged)

    answer = await fleet.post(body | forged)

    assert (answer.text, answer.replica) == (words(0, 5), "decode-0")
    first, second = prefiller.seen[0], decoder.seen[0]
    assert first.body == {
        "model": "read",
        "messages": body["messages"],
        "vllm_xargs": {},
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }
    assert second.body == body | {
        "model": "write",
        "vllm_xargs": {},
        "stream_options": {"include_usage": True},
        "kv_transfer_params": {"do_remote_prefill": True, "remote_request_id": prefiller.issued[0]},
    }
    assert first.headers["X-Request-Id"] == second.headers["X-Request-Id"]
    (line,) = await until(lambda: fleet.gateway.access_lines)
    assert (line["replicas"], line["output_tokens"]) == (["prefill-0", "decode-0"], 5)
    assert fleet.attempts("prefill", "completed") == fleet.attempts("decode", "completed") == 1

    # What one ticket cannot serve is computed whole by the decode replica.
    for path, whole in (
        ("/v1/chat/completions", long_chat(n=2)),
        ("/v1/completions", {"model": "m", "prompt": next(_prompts), "echo": True}),
        ("/v1/embeddings", {"model": "m", "input": next(_prompts)}),
        ("/v1/responses", {"model": "m", "input": next(_prompts)}),
        ("/v1/messages/count_tokens", long_chat()),
    ):
        assert (await fleet.post(whole, path)).status == 200
        assert decoder.seen[-1].body == whole | {"model": "write"}
    assert len(prefiller.seen) == 1

    prefiller.has_connector = False
    for _ in range(2):
        assert (await fleet.post(long_chat())).text == words(0, 8)
    assert "kv_transfer_params" not in decoder.seen[-1].body
    await until(lambda: fleet.gateway.log.count("hands over no KV cache") == 1)
    await fleet.settled()


async def test_sglang_is_asked_on_both_sides_at_once(split):
    fleet = await split("sglang", 1)
    (prefiller,), (decoder,) = fleet.prefillers, fleet.decoders

    for stream in (True, False):
        answer = await fleet.post(chat(stream=stream, bootstrap_host="elsewhere", bootstrap_room=7))
        assert (answer.text, answer.replica) == (words(0, 8), "decode-0")

    def tickets(engine):
        names = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
        return [tuple(seen.body[name] for name in names) for seen in engine.seen]

    assert tickets(prefiller) == tickets(decoder)
    assert {ticket[:2] for ticket in tickets(decoder)} == {("127.0.0.1", prefiller.port)}
    assert len({7, *(ticket[2] for ticket in tickets(decoder))}) == 3

    for path, body, status in (
        ("/v1/chat/completions", chat(n=2), 400),
        ("/v1/responses", {"model": "m", "input": "Hi"}, 404),
        ("/v1/messages/count_tokens", chat(), 404),
    ):
        refused = await fleet.post(body, path)
        assert refused.status == status
        assert "when prefill is split from decode" in refused.error["message"]

    # Its test request is the one that needs no partner.
    decoder.statuses["/health_generate"] = 503
    decoder.scripts.append(Script(status=500))
    assert (await fleet.post(chat())).status == 500
    await until(
        lambda: "/health_generate" in (fleet.gateway.replicas()["decode-0"]["reason"] or "")
    )


@BOTH_PROTOCOLS
async def test_a_failure_of_either_leg_is_its_own_and_is_retried(split, kind):
    fleet = await split(kind)
    for (pool, engines), (script, result) in itertools.product(
        (("prefill", fleet.prefillers), ("decode", fleet.decoders)),
        ((Script(status=503), "busy"), (Script(status=500), "error")),
    ):
        fleet.next_meets(engines, script)
        answer = await fleet.post(long_chat(stream=True))
        assert answer.text == words(0, 8)
        assert fleet.attempts(pool, result) == 1
        await fleet.settled()

    in_stream = Script(body=b'data: {"error":{"message":"full","code":503}}\n\n')
    in_stream.headers["Content-Type"] = "text/event-stream"
    fleet.next_meets(fleet.decoders, in_stream)
    assert (await fleet.post(long_chat(stream=True))).text == words(0, 8)
    assert fleet.attempts("decode", "busy") == 2
    await fleet.settled()

    fleet.next_meets(fleet.prefillers, Script(status=400, body=b'{"error":{"message":"long"}}'))
    refused = await fleet.post(long_chat(stream=True))
    assert (refused.status, refused.error["message"]) == (400, "long")
    await fleet.settled()
    await fleet.frees_every_ticket_once()

    for pool, engines in (("prefill", fleet.prefillers), ("decode", fleet.decoders)):
        await engines[0].kill()
        answers = await asyncio.gather(*(fleet.post(long_chat(stream=True)) for _ in range(2)))
        assert [answer.text for answer in answers] == [words(0, 8)] * 2
        assert f"{pool}-0" not in {answer.replica for answer in answers}
    await fleet.frees_every_ticket_once()


@BOTH_PROTOCOLS
async def test_a_client_that_leaves_stops_both_legs(split, kind):
    fleet = await split(kind, 1)
    for engines, position, stream in (
        (fleet.prefillers, "head", True),
        (fleet.decoders, "head", False),
        (fleet.decoders, 3, True),
    ):
        (hanging,) = engines
        before, hanging.cancelled = len(hanging.seen), 0
        hanging.scripts.append(Script(hang_at=position))
        reader, writer = await fleet.gateway.connect(long_chat(stream=stream))
        await until(lambda: len(hanging.seen) > before)  # noqa: B023
        if position == 3:
            await reader.readuntil(b" w2")
        writer.close()
        await fleet.settled()
        assert hanging.cancelled == 1
    await fleet.frees_every_ticket_once()


@BOTH_PROTOCOLS
async def test_a_decoder_that_goes_down_during_the_prefill_is_replaced(split, kind):
    fleet = await split(kind)
    fleet.next_meets(fleet.prefillers, Script(hang_at="head"))
    asking = asyncio.create_task(fleet.post(long_chat()))
    await until(lambda: any(each.seen for each in fleet.prefillers))
    number = 0 if fleet.gateway.replicas()["decode-0"]["requests"] else 1

    await fleet.decoders[number].kill()
    await until(lambda: fleet.gateway.states()[f"decode-{number}"] == "down")
    for each in fleet.prefillers:
        each.release()

    answer = await asking
    assert (answer.text, answer.replica) == (words(0, 8), f"decode-{1 - number}")
    assert fleet.attempts("prefill", "lost") == fleet.attempts("prefill", "unreachable") == 0
    await fleet.frees_every_ticket_once()
    assert len(fleet.decoders[1 - number].redeemed) == (2 if kind == "vllm" else 0)


async def test_a_silent_prefiller_is_passed_over_and_a_broken_stream_resumed(split):
    fleet = await split("vllm", timeouts={"silence": "300ms", "first_token": "300ms"})
    fleet.next_meets(fleet.decoders, Script(cut_at=3))
    answer = await fleet.post(long_chat(stream=True))
    assert (answer.text, answer.error) == (words(0, 8), None)
    assert fleet.gateway.metric("headway_resumes_total") == 1
    await fleet.settled()

    fleet.next_meets(fleet.prefillers, Script(hang_at="head"))
    assert (await fleet.post(long_chat(stream=True))).text == words(0, 8)
    assert fleet.attempts("prefill", "silent") == 1
    await fleet.frees_every_ticket_once()


async def test_backends_that_cannot_take_their_role_say_so(engine, serve):
    plain, swapped = await engine(kind="other"), await engine(kind="sglang", role="decode")
    prefiller, decoder = await engine(), await engine(kind="sglang", role="decode")
    pools = [
        {"name": "p", "role": "prefill", "backends": [plain.url, swapped.url, prefiller.url]},
        {"name": "d", "role": "decode", "backends": [decoder.url]},
    ]
    gateway = await serve(fleet={"pools": pools})
    assert "not vLLM or SGLang" in gateway.replicas()["p-0"]["reason"]
    assert "not started as a prefill engine" in gateway.replicas()["p-1"]["reason"]
    answer = await gateway.post(long_chat())
    assert answer.status == 502
    assert "p-2 runs vllm and d-0 runs sglang" in answer.error["message"]


@pytest.mark.parametrize(
    ("prefill", "decode", "message"),
    [
        ({}, {"role": "both"}, "'p' has no decode pool"),
        ({"role": "both"}, {}, "'d' has no prefill pool"),
        ({}, {"served_as": "other"}, "'p' has no decode pool"),
        ({}, {"engine": "sglang"}, "run vllm and sglang"),
        ({}, {"model": "org/b"}, "run org/a and org/b"),
        ({"engine": "transformers"}, {}, "transformers cannot split"),
    ],
)
def test_pools_that_cannot_work_together_are_refused(cli, tmp_path, prefill, decode, message):
    common = {"model": "org/a", "served_as": "m", "engine": "vllm"}
    pools = [
        common | {"name": "p", "role": "prefill"} | prefill,
        common | {"name": "d", "role": "decode"} | decode,
    ]
    (file := tmp_path / "fleet.yaml").write_text(json.dumps({"pools": pools}))
    ran = cli("serve --check --config", file)
    assert ran.code == 2
    assert message in " ".join(ran.err.split())


async def test_launched_replicas_get_a_connector_and_a_port_each(serve, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    common = {"model": str(tmp_path), "served_as": "m", "engine": "vllm"}
    common["engine_command"] = [sys.executable, "-m", "tests.support.mock_engine"]
    own = {"kv_connector": "Mine", "kv_role": "kv_both"}
    pools = [
        common | {"name": "p", "role": "prefill"},
        common | {"name": "d", "role": "decode", "engine_args": {"kv_transfer_config": own}},
    ]
    gateway = await serve(fleet={"pools": pools}, env={"CUDA_VISIBLE_DEVICES": ""})

    assert (await gateway.post(long_chat())).replica == "d-0"
    connectors, ports = [], set()
    for replica in gateway.replicas().values():
        argv = json.loads(Path(replica["log"]).read_text().splitlines()[0])["argv"]
        connectors.append(json.loads(dict(itertools.pairwise(argv))["--kv-transfer-config"]))
        ports.add(int(psutil.Process(replica["pid"]).environ()["VLLM_NIXL_SIDE_CHANNEL_PORT"]))
    assert connectors[0].items() >= {("kv_connector", "NixlConnector"), ("kv_role", "kv_producer")}
    assert connectors[1] == own
    assert len(ports) == 2


def test_sglang_is_launched_in_its_mode(tmp_path):
    pool = Pool(model="org/m", role="prefill")
    launch = base.Launch(pool, "org/m", tmp_path, "m", 9, "key", tmp_path, True, None, 10)
    given = dict(itertools.pairwise(DIALECTS["sglang"].command(launch).arguments))
    assert given["--disaggregation-mode"] == "prefill"
    assert given["--disaggregation-bootstrap-port"] == "10"


async def test_a_follow_up_reaches_the_decoder_that_stored_the_response(split):
    fleet = await split("vllm")
    first = await fleet.post({"model": "m", "input": next(_prompts)}, "/v1/responses")
    asked = {"model": "m", "input": next(_prompts), "previous_response_id": first.json["id"]}
    for _ in range(2):
        assert (await fleet.post(asked, "/v1/responses")).replica == first.replica
    assert (await fleet.gateway.get(f"/v1/responses/{first.json['id']}")).status == 200

"""Engines' KV events correct the prefix index."""

import itertools
import json
import random
from collections import OrderedDict

import msgspec
import pytest
import zmq
import zmq.asyncio
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.engines.kv_events import Event, endpoint_on
from headway.engines.kv_ledger import Ledger
from headway.prefix import text_blocks
from tests.support.gateway import chat, until


async def index_claims(gateway, body):
    """Sends the request, and says whether that raised the index's hit rate.

    Until the first hit, that is whether the index took any of the prompt to be cached.
    """
    before = gateway.metric("headway_prefix_hit_rate", source="index")
    assert (await gateway.post(body)).status == 200
    return gateway.metric("headway_prefix_hit_rate", source="index") > before


def stored(tokens, size=16, start=0, **fields):
    """As an engine names blocks: each by all the tokens up to its end."""
    ends = range(size, len(tokens) + 1, size)
    hashes = [hash(tuple(tokens[:end])) for end in ends]
    parent = hashes[start - 1] if start else None
    return Event(
        "BlockStored", hashes[start:], parent, tokens[start * size : ends[-1]], size, **fields
    )


def removed(hashes, **fields):
    return Event("BlockRemoved", list(hashes), **fields)


def prompt_of(*parts):
    """Each part is 256 tokens of four bytes, and a template puts 20 tokens before them."""
    tokens = [1000 * part + place for part in parts for place in range(256)]
    blocks = text_blocks(b"".join(token.to_bytes(4) for token in tokens))
    return blocks, [*range(900, 920), *tokens]


def serve_prompt(ledger, parts, *events, rank=0):
    blocks, tokens = prompt_of(*parts)
    prompt = ledger.begin(blocks)
    ledger.tokenised(prompt, tokens)
    for event in events:
        ledger.hear(rank, event)
    ledger.end(prompt)
    return blocks.keys


def gone_after(ledger, event, rank=0):
    ledger.hear(rank, event)
    ledger.check_integrity([])
    gone = ledger.take_gone()
    return gone if gone is None else set(gone)


@pytest.mark.parametrize("size", [1, 16, 128])
def test_a_prompt_goes_from_its_end_as_its_blocks_do(size):
    ledger, (_, tokens) = Ledger(), prompt_of(1, 2)
    hashes = stored(tokens, size).block_hashes
    one_by_one = [stored(tokens[: (n + 1) * size], size, n) for n in range(len(hashes))]
    keys = serve_prompt(ledger, (1, 2), *one_by_one)
    assert ledger.take_gone() == []

    half = len(hashes) // 2
    tail = gone_after(ledger, removed(hashes[half:]))
    assert set(keys[5:]) <= tail <= set(keys[3:])
    assert gone_after(ledger, removed(hashes[:half])) == set(keys) - tail


def test_a_shared_start_outlives_a_conversation_although_nobody_heard_it_stored():
    ledger = Ledger()
    first, second = (stored(prompt_of(1, own)[1], start=17) for own in (2, 3))
    keys = serve_prompt(ledger, (1, 2), first)
    others = serve_prompt(ledger, (1, 3), second)
    assert gone_after(ledger, removed(first.block_hashes)) == set(keys) - set(others)
    assert gone_after(ledger, removed(second.block_hashes)) == set(others)


def test_a_block_is_held_while_any_copy_is():
    ledger, (_, tokens) = Ledger(), prompt_of(1)
    gpu = stored(tokens, medium="GPU", group_idx=0)
    window = stored(tokens, medium="GPU", group_idx=1, kv_cache_spec_kind="sliding_window")
    keys = serve_prompt(ledger, (1,), gpu, gpu, window)
    hashes = gpu.block_hashes
    ledger.hear(0, Event("BlockStored", hashes, medium="CPU"))
    ledger.hear(1, gpu)

    assert gone_after(ledger, Event("AllBlocksCleared"), rank=1) == set()
    assert gone_after(ledger, removed(hashes, medium="GPU", group_idx=0)) == set()
    assert gone_after(ledger, removed(hashes, medium="CPU")) == set()
    assert gone_after(ledger, removed(hashes, medium="GPU", group_idx=0)) == set(keys)
    assert gone_after(ledger, Event("AllBlocksCleared")) is None


def test_a_prompt_that_is_sent_again_as_it_is_evicted_stays():
    ledger, (_, tokens) = Ledger(), prompt_of(1)
    event = stored(tokens)
    keys = serve_prompt(ledger, (1,), event)
    serve_prompt(ledger, (1,), removed(event.block_hashes), event)
    assert ledger.take_gone() == []
    assert gone_after(ledger, removed(event.block_hashes)) == set(keys)


def test_the_ledger_is_bounded_and_forgets_without_a_word():
    ledger = Ledger(max_keys=20)
    events = [stored(prompt_of(part)[1]) for part in range(1, 30)]
    keys = [serve_prompt(ledger, (part,), event) for part, event in enumerate(events, 1)]
    assert gone_after(ledger, removed(events[0].block_hashes)) == set()
    assert gone_after(ledger, removed(events[-1].block_hashes)) == set(keys[-1])


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=12))
def test_claims_stay_within_a_key_of_what_a_cache_holds(prompts):
    ledger, cache, claimed = Ledger(), OrderedDict(), set()
    for parts in prompts:
        blocks, tokens = prompt_of(*parts)
        hashes = stored(tokens).block_hashes
        hits = len(list(itertools.takewhile(cache.__contains__, hashes)))
        depth = len(list(itertools.takewhile(claimed.__contains__, blocks.keys)))
        assert abs(blocks.share(depth) * len(tokens) - hits * 16) <= 128 + 20 + 16

        for block in reversed(hashes):
            cache[block] = None
            cache.move_to_end(block)
        evicted = [cache.popitem(last=False)[0] for _ in range(len(cache) - 70)]
        new = [stored(tokens, start=hits)] if hits < len(hashes) else []
        claimed |= set(serve_prompt(ledger, parts, removed(evicted), *new))
        claimed -= set(ledger.take_gone())
        ledger.check_integrity([])


@pytest.mark.parametrize(
    ("host", "published", "expected"),
    [
        ("gpu1", "tcp://*:5557", "tcp://gpu1:5557"),
        ("gpu1", "tcp://other.invalid:80", "tcp://gpu1:80"),
        ("::1", "tcp://[::]:5557", "tcp://[::1]:5557"),
        ("127.0.0.1", "ipc:///tmp/kv", "ipc:///tmp/kv"),
        ("gpu1", "ipc:///tmp/kv", None),
        ("gpu1", "tcp://*:0", None),
        ("gpu1", "pgm://eth0;other.invalid:5557", None),
    ],
)
def test_events_are_sought_only_on_the_engines_host(host, published, expected):
    assert endpoint_on(host, published) == expected


@pytest.fixture
async def publishers(tmp_path_factory):
    """One for each of two ranks. They hear when a subscriber joins or leaves."""
    path = f"ipc://{tmp_path_factory.mktemp('kv')}/inproc"
    with zmq.asyncio.Context() as context:
        sockets = {endpoint: context.socket(zmq.XPUB) for endpoint in (path, f"{path}_dp1")}
        for endpoint, socket in sockets.items():
            socket.bind(endpoint)
        yield sockets
        context.destroy(linger=0)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_evictions_reach_the_index(engine, serve, publishers, kind):
    mock = await engine(kind=kind)
    configs = [
        {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint, "topic": "kv"}
        for endpoint in publishers
    ]
    mock.pages["/kv_event_sources"] = dict(enumerate(configs))
    mock.pages["/server_info"] = {"kv_events_config": json.dumps(configs[0]), "dp_size": 2}
    silent = await engine(["other"], kind)
    pools = [{"backends": [mock.url, silent.url], "kv_events": True}]
    gateway = await serve(fleet={"pools": pools})
    assert (await gateway.post(chat(model="other"))).status == 200
    await until(lambda: "main-1: kv_events is set, and it publishes none" in gateway.log)
    for socket in publishers.values():
        assert await socket.recv() == b"\1kv"
    socket = list(publishers.values())[1]

    async def publish(number, *events):
        payload = msgspec.msgpack.encode([0.0, events, 1])
        await socket.send_multipart([b"kv", number.to_bytes(8), payload])

    def corrected(times):
        return until(lambda: gateway.metric("headway_prefix_corrections_total") == times)

    first, second = (
        chat(" ".join(f"{name}{number}" for number in random.Random(0).sample(range(999), 170)))
        for name in "ab"
    )
    for body in (first, second):
        assert not await index_claims(gateway, body)
    events = [stored(mock.tokenize(body)) for body in (first, second)]
    await publish(5, *events, {"type": "FromTheFuture"})
    for frames in ([b"kv"], [b"kv", (6).to_bytes(8), b"\xc1"], [b"kv", (7).to_bytes(8), b"\x90"]):
        await socket.send_multipart(frames)
    await publish(9, removed(events[0].block_hashes))
    await corrected(1)

    assert not await index_claims(gateway, first)
    assert await index_claims(gateway, second)
    await until(lambda: gateway.log.count("cannot be read") == gateway.log.count("were lost") == 1)

    await publish(0)  # a restart
    await corrected(2)
    assert not await index_claims(gateway, second)

    if kind == "vllm":
        await gateway.send("DELETE", "/admin/replicas/main-0")
        assert await socket.recv() == b"\0kv"


def test_kv_events_are_refused_for_an_engine_that_has_none(cli, tmp_path):
    pool = {"model": "org/m", "engine": "transformers", "kv_events": True}
    (file := tmp_path / "fleet.yaml").write_text(json.dumps({"pools": [pool]}))
    ran = cli("serve --check --config", file)
    assert ran.code == 2
    assert "publishes no KV events" in " ".join(ran.err.split())

"""What a client sees of one emulated replica."""

import asyncio

import openai
import pytest

from headway.engines.dialects import DIALECTS
from tests.support.emulator import MODEL, answer
from tests.support.gateway import CHAT, chat, until

COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of text completions
def test_the_openai_client_gets_one_answer_by_four_roads(replica):
    client, asked = replica.openai(), {"model": "m", "max_tokens": 12}
    whole = client.chat.completions.create(messages=HELLO, **asked)
    assert whole.choices[0].message.content == answer(12)
    assert whole.choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 12)
    assert client.completions.create(prompt="Hi", **asked).choices[0].text == answer(12)
    texts = client.completions.create(prompt="Hi", stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in texts) == answer(12)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    role, *tokens, end = client.chat.completions.create(messages=HELLO, **options, **asked)
    assert (role.choices[0].delta.role, role.choices[0].delta.content) == ("assistant", "")
    assert "".join(chunk.choices[0].delta.content for chunk in tokens) == answer(12)
    assert [chunk.choices[0].finish_reason for chunk in tokens] == [None] * 11 + ["length"]
    assert end.choices == [] and end.usage == whole.usage
    with pytest.raises(openai.NotFoundError, match="The model `other` does not exist"):
        client.completions.create(model="other", prompt="Hi")


async def test_it_says_everywhere_that_it_is_emulated(fleet, replica):
    reply = await replica.post(chat(), headers={"X-Request-Id": "abc"})
    assert reply.json["id"] == "chatcmpl-abc"
    assert reply.headers["X-Headway-Emulated"] == "true"
    assert reply.text.startswith("[Emulated") and "emulated" in reply.json["system_fingerprint"]
    [card] = (await replica.get("/v1/models")).json["data"]
    assert card["emulated"] is True and card["root"] == f"emulated:{MODEL}"
    assert "emulated" in (await replica.get("/version")).json["version"]
    assert fleet.ready["emulated"] is True


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({"max_tokens": None}, 256, "stop"),
        ({"max_tokens": None, "min_tokens": 300}, 300, "stop"),
        ({"max_tokens": None, "ignore_eos": True}, 508, "length"),
        ({"max_tokens": 300}, 300, "length"),
        ({"max_tokens": 512}, 508, "length"),
        ({"max_completion_tokens": 1}, 1, "length"),
    ],
)
async def test_the_length_of_an_answer(fleet, fields, tokens, reason):
    reply = await fleet.replicas["short-0"].post(chat(**fields))
    assert (reply.text, reply.json["choices"][0]["finish_reason"]) == (answer(tokens), reason)


@pytest.mark.parametrize("begun", [1, 4, 8, 255])
async def test_a_begun_answer_is_continued_to_the_same_end(replica, begun):
    messages = [*HELLO, {"role": "assistant", "content": answer(begun)}]
    fields = {"messages": messages, "max_tokens": None, **DIALECTS["vllm"].continuation_fields}
    assert answer(begun) + (await replica.post(chat(**fields))).text == answer(256)
    assert answer(begun) + (await replica.complete("Hi!" + answer(begun))).text == answer(
        begun + 16
    )
    next_turn = await replica.post(chat(messages=[*messages, *HELLO]))
    assert next_turn.text == answer(8)


async def test_text_and_its_ids_are_one_prompt_to_the_cache(replica):
    text = "né " * 199 + "end"  # 799 bytes
    counted = (await replica.post({"prompt": text}, "/tokenize")).json
    assert counted["count"] == len(counted["tokens"]) == 200
    assert (await replica.post({"tokens": counted["tokens"]}, "/detokenize")).json["prompt"] == text

    async def cached(prompt, **fields):
        usage = (await replica.complete(prompt, **fields)).json["usage"]
        assert usage["prompt_tokens"] == 200
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert await cached(text) == 0
    assert await cached(counted["tokens"]) == 192  # whole blocks of 64
    assert await cached("né " * 130 + "x" * 280) == 128
    assert await cached(text, cache_salt="mine") == 0
    assert await cached([0] * 200) == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_gets_its_choices(replica, stream):
    options = {"include_usage": True, "continuous_usage_stats": True} if stream else None
    reply = await replica.complete(
        ["12345", [1, 2, 3]], n=3, max_tokens=10, stream=stream, stream_options=options
    )
    chunks, texts = reply.events or [reply.json], [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [answer(10)] * 6
    assert all("usage" in chunk for chunk in chunks)
    assert (chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["total_tokens"]) == (5, 65)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, chat("x" * 2040), 400, "maximum context length is 512 tokens"),
        (CHAT, chat("x" * 2040, stream=True), 400, "contains 512 input tokens"),
        (CHAT, chat(max_tokens=513), 400, "cannot be greater than"),
        (CHAT, chat(max_tokens=0), 400, "at least 1"),
        (CHAT, chat(min_tokens=9), 400, "min_tokens"),
        (CHAT, chat(n=0), 400, "$.n"),
        (CHAT, chat(stream_options={}), 400, "stream=True"),
        (CHAT, chat(continue_final_message=True), 400, "Cannot set both"),
        (CHAT, chat([{"type": "image_url", "image_url": {}}]), 400, "only text"),
        (CHAT, {"model": "m"}, 400, "messages"),
        (CHAT, b"{", 400, "not JSON"),
        (CHAT, b'{"messages":[{"role":"user","content":"\xff"}]}', 400, "not JSON"),
        (COMPLETIONS, {"prompt": ""}, 400, "empty"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": [1, -1]}, 400, "token ids"),
        (COMPLETIONS, {}, 400, "`prompt` must be"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 1000}, 400, "1024 choices"),
        ("/tokenize", {}, 400, "`prompt`, or `messages`"),
        ("/v1/embeddings", {}, 404, "no route"),
        ("/health", {}, 405, "takes GET"),
        ("/emulator/fault", {"fault": "melt"}, 400, "expected crash, lose, hang"),
        ("/emulator/fault", {"fault": "slow=0"}, 400, "from 1 to 100"),
        ("/emulator/fault", b"crash", 400, "such as"),
    ],
)
async def test_bad_requests_get_errors_in_vllms_form(fleet, path, body, status, words):
    reply = await fleet.replicas["short-0"].post(body, path)
    assert reply.status == reply.error["code"] == status
    assert reply.error.keys() == {"message", "type", "param", "code"}
    assert words in reply.error["message"]
    assert status != 400 or reply.error["type"] == "BadRequestError"


async def test_a_connection_takes_requests_in_turn_and_refuses_what_is_not_one(replica):
    reader, writer = await replica.connect(chat())
    writer.write(b"GET /version HTTP/1.0\r\n\r\n")
    replies = await reader.read()
    assert replies.index(answer(8).encode()) < replies.index(b'"version"')
    writer.close()
    reader, writer = await replica.connect()
    writer.write(b"\x16\x03\x01 hello")
    assert (await reader.read()).startswith(b"HTTP/1.1 400")
    writer.close()
    assert (await replica.post(b" " * (65 * 2**20))).status == 413


async def test_metrics_count_what_was_served_under_vllms_names(fresh):
    for _ in range(2):
        await fresh.complete("x" * 400, max_tokens=30, stream=True)
    expected = {
        "prompt_tokens_total": 200,
        "generation_tokens_total": 60,
        "prefix_cache_queries_total": 200,
        "prefix_cache_hits_total": 64,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 58,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
    }
    assert {name: fresh.metric(f"vllm:{name}", model_name="m") for name in expected} == expected
    scrape = DIALECTS["vllm"].read_metrics((await fresh.get("/metrics")).raw.decode())
    assert scrape.load == (0, 0, 260) and not scrape.asleep


async def test_every_metric_is_one_that_vllm_has(replica, data):
    def types(page):
        return {line for line in page.splitlines() if line.startswith("# TYPE")}

    ours = types((await replica.get("/metrics")).raw.decode())
    assert ours and ours <= types((data / "telemetry/engines/vllm-v1-idle.prom").read_text())


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_place(fresh, stream):
    _, writer = await fresh.connect(chat(max_tokens=30000, n=2, stream=stream))
    await until(lambda: fresh.metric("vllm:num_requests_running") == 2)
    assert fresh.metric("vllm:kv_cache_usage_perc") > 0
    writer.close()
    await until(lambda: fresh.metric("vllm:num_requests_running") == 0)
    assert fresh.metric("vllm:request_success_total", finished_reason="abort") == 2
    assert fresh.metric("vllm:kv_cache_usage_perc") == 0


async def test_ollama_answers_one_at_a_time(fleet):
    serial = fleet.replicas["serial-0"]
    reply = await serial.complete(["one", "two"], max_tokens=20, stream=True)
    assert [event["choices"][0]["index"] for event in reply.events] == [0] * 20 + [1] * 20


async def test_answers_come_whole_through_pre_emption(fleet):
    tight = fleet.replicas["tight-0"]
    reply = await tight.complete(["one", "two", "six"], max_tokens=250, stream=True)
    for index in range(3):
        choices = [event["choices"][0] for event in reply.events]
        assert "".join(each["text"] for each in choices if each["index"] == index) == answer(250)
    assert tight.metric("vllm:num_preemptions_total") > 0


async def test_a_decode_replica_takes_over_what_a_prefill_replica_computed(replica, fresh):
    body = chat("split " * 2000)
    asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    handed = (await replica.post(body | asked)).json["kv_transfer_params"]
    assert handed["do_remote_prefill"] and handed["remote_port"] == replica.port
    assert handed["emulated_transfer_s"] > 0

    handed["emulated_transfer_s"] = 2.0  # a slow sender, whose pace the receiver must keep to
    reply = await fresh.post(body | {"kv_transfer_params": handed})
    assert reply.text == answer(8) and reply.json["kv_transfer_params"] is None
    tokens = "vllm:prompt_tokens_by_source_total"
    assert fresh.metric(tokens, source="external_kv_transfer") == 3001
    assert fresh.metric(tokens, source="local_compute") == 1
    assert fresh.metric("vllm:time_to_first_token_seconds_sum") > 0.09  # emulated: 2 s at speed 20


async def test_faults_come_and_go_on_demand(fresh):
    for fault, status in (("error", 500), ("busy", 503), ("recover", 200)):
        await fresh.fault(fault)
        assert (await fresh.post(chat())).status == status

    await fresh.fault("hang")
    stuck = asyncio.create_task(fresh.post(chat()))
    await until(lambda: fresh.metric("vllm:num_requests_waiting") == 1)
    assert (await fresh.get("/health")).status == 200 and not stuck.done()
    await fresh.fault("recover")
    assert (await stuck).text == answer(8)

    page = await fresh.post(
        {"fault": "lose"}, "/emulator/fault", headers={"Origin": "http://a.test"}
    )
    assert page.status == 403


async def test_a_slowed_replica_takes_that_many_times_as_long(fresh):
    await fresh.post(chat())
    healthy_s = fresh.metric("vllm:request_decode_time_seconds_sum")  # by the engine's own clock
    await fresh.fault("slow=3")
    await fresh.post(chat())
    assert fresh.metric("vllm:request_decode_time_seconds_sum") == pytest.approx(4 * healthy_s)


async def test_a_crash_cuts_streams_and_empties_the_cache(fleet, fresh, replica):
    lost = next(fleet.unused)
    await fresh.complete("x" * 400)
    reader, writer = await fresh.connect(chat(max_tokens=30000, stream=True))
    await reader.readuntil(b" 010")
    await lost.fault("lose")
    await fresh.fault("crash")
    assert b"[DONE]" not in await reader.read()
    writer.close()
    assert replica.is_up()
    await until(fresh.is_up)
    usage = (await fresh.complete("x" * 400)).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert not lost.is_up()

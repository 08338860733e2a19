"""What the scheduler is told of a request and a replica, beyond the prompt and the slots."""

import json
import socket
import subprocess
import sys

import pytest

from headway.config import Pool
from headway.engines.dialects.base import COMPLETIONS, RESPONSES
from headway.gateway.calls import parse_call
from headway.gateway.speeds import expected_speed
from headway.scheduler.forecast import SEQUENCE_TOKENS, prefill_work
from headway.scheduler.lengths import guess_log_tokens
from tests.simulator.helpers import pool, scenario
from tests.support.facts import RECORDING, read_facts
from tests.support.gateway import CHAT, chat, clean_environment, until

ESSAY = "Write a detailed essay about rivers."


def guess(body, route=CHAT):
    return parse_call(route, json.dumps(body).encode(), b"", "", lambda _: True).length_guess


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, chat(ESSAY)),
        (CHAT, chat([{"type": "image_url"}, {"type": "text", "text": ESSAY}])),
        (COMPLETIONS, {"model": "m", "prompt": ESSAY}),
        (COMPLETIONS, {"model": "m", "prompt": [ESSAY]}),
        (RESPONSES, {"model": "m", "input": ESSAY}),
        (RESPONSES, {"model": "m", "input": [7, {"role": "user", "content": [{"text": ESSAY}]}]}),
    ],
)
def test_every_form_of_a_question_gets_the_same_guess(route, body):
    assert guess(body, route) == guess_log_tokens(json.dumps(ESSAY).encode(), 0, 1)
    assert guess(body, route) > guess(chat("Yes or no: is 7 prime?"))


def test_a_huge_message_is_guessed_from_its_ends_as_if_it_were_whole():
    text = f"Summarise this. {'word ' * 50_000} Keep it short."
    earlier = [{"role": role, "content": "Hello " * 200} for role in ("user", "assistant")]
    body = chat(messages=[*earlier, {"role": "user", "content": text}])
    size = parse_call(CHAT, json.dumps(body).encode(), b"").text_bytes
    whole = guess_log_tokens(json.dumps(text).encode(), size, 2)
    assert guess(body) == pytest.approx(whole, abs=0.02)


def test_a_prompt_with_no_words_is_taken():
    assert guess({"model": "m", "prompt": [1, 2]}, COMPLETIONS) is None
    assert guess(chat(messages=[{"role": "system", "content": "x"}])) is None
    assert guess(chat(None)) == guess(chat([{"type": "tool_result", "text": 5}])) > 0


def test_the_line_follows_the_step_model_and_is_the_same_live_and_simulated():
    [simulated] = scenario(pool()).pools
    speed, model = simulated.as_seen.speed, simulated.engine.model
    assert speed == expected_speed(pool())
    for batch, context in ((4, 500), (24, 2000), (64, 1000)):
        line_s = speed.step_s + speed.context_s * batch * (context + SEQUENCE_TOKENS)
        assert line_s == pytest.approx(model.step_s(batch, batch * context), rel=0.15)
    prefill_s = speed.step_s + speed.prefill_s * prefill_work(6000, 6000)
    assert prefill_s == pytest.approx(model.step_s(0, 0, 6000, 3000), rel=0.15)


def test_what_is_not_known_here_has_no_speed_and_is_not_looked_up(monkeypatch):
    lookups = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: lookups.append(address))
    assert expected_speed(Pool(model="nobody/unheard-of", gpu="H100")) is None
    assert expected_speed(pool(gpu="no such card")) is None
    assert expected_speed(pool(tp=7)) is None
    assert not lookups


def test_the_gateway_does_not_import_the_step_model():
    code = "import sys, headway.gateway; sys.exit('headway.perf.step' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=clean_environment()).returncode == 0


async def test_the_gateway_passes_these_facts_on(engine, serve):
    plain, ollama = await engine(["Qwen/Qwen3-8B"]), await engine(["small"], kind="library")
    ollama.pages["/api/version"] = {"version": "0.12.0"}
    pools = [
        {"backends": [plain.url], "model": "Qwen/Qwen3-8B", "served_as": "m", "gpu": "H100"},
        {"name": "laptop", "backends": [ollama.url]},
    ]
    fleet = {"slo": {"ttft": "9s"}, "pools": pools}
    gateway = await serve(fleet=fleet, command=RECORDING, env={"HEADWAY_API_KEY": "k1,k2"})
    for key, header, fields in [
        ("k1", "X-Session-Id", {}),
        ("k1", "x-claude-code-session-id", {}),
        ("k1", "session-id", {}),
        ("k1", "session_id", {}),
        ("k1", "Other", {"prompt_cache_key": "é1"}),
        ("k2", "X-Session-Id", {}),
        ("k1", "Other", {"n": 3, "prompt_cache_key": 5}),
        ("k1", "Other", {"model": "small"}),
    ]:
        answer = await gateway.post(chat(**fields), headers={"X-Api-Key": key, header: "é1"})
        assert answer.status == 200
    await until(lambda: len(gateway.access_lines) == 8)
    assert "tenant" not in gateway.access_lines[0]

    facts = read_facts(gateway)
    *named, stranger, several, serial = (f.arguments[0].given for f in facts if f.name == "arrived")
    assert len({each["conversation_key"] for each in named}) == 1
    assert stranger["conversation_key"] not in (None, named[0]["conversation_key"])
    assert (several["conversation_key"], several["choices"], several["tenant"]) == (None, 3, None)
    assert several["length_guess"] is None and serial["length_guess"] > 0
    specs = {f.arguments[0].name: f.arguments[1] for f in facts if f.name == "described"}
    main, laptop = specs["main-0"], specs["laptop-0"]
    assert (main.slo.ttft_s, main.context_tokens, main.may_be_serial) == (9, 4096, False)
    assert main.speed == expected_speed(pool(model="Qwen/Qwen3-8B"))
    assert laptop.may_be_serial and laptop.speed is None

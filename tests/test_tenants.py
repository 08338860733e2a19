"""Tenants: their keys, terms and accounts, through a real gateway."""

import asyncio
import json
import re

import aiohttp
import pytest

from tests.support.gateway import CHAT, chat, until
from tests.support.mock_engine import Script

ENV = {"A_KEYS": "key-a,key-a2", "B_KEYS": "key-b", "HEADWAY_ADMIN_KEY": "key-admin"}
LONG = "Here is a long document. " * 100


def key(name):
    return {"Authorization": f"Bearer key-{name}"}


def tenants(a=None, b=None):
    return [
        {"name": "a", "api_key_env": "A_KEYS", **(a or {})},
        {"name": "b", "api_key_env": "B_KEYS", **(b or {})},
    ]


async def admin(gateway, path):
    return (await gateway.get(f"/admin/{path}", headers=key("admin"))).json


async def accounts(gateway):
    return {each["name"]: each for each in (await admin(gateway, "tenants"))["tenants"]}


async def test_each_tenant_has_its_own_account_goal_and_limit(engine, serve):
    mock = await engine()
    fleet = {
        "slo": {"ttft": "60s"},
        "tenants": tenants({"slo": {"tpot": "0.0001ms"}}, {"output_tokens_per_minute": 10}),
        "pools": [{"backends": [mock.url]}],
    }
    gateway = await serve(fleet=fleet, env=ENV | {"HEADWAY_API_KEY": "key-own"})
    mock.gap_s = 0.002
    for name in ("a", "a2", "own"):
        assert (await gateway.post(chat(LONG, stream=True), headers=key(name))).status == 200
    assert (await gateway.post(b"{", headers=key("a"))).status == 400
    assert (await gateway.post(chat(), headers=key("unknown"))).status == 401

    assert (await gateway.post(chat(max_tokens=40), headers=key("b"))).status == 200
    await gateway.reload(fleet)  # which forgives nothing
    limited = await gateway.post(chat(stream=True), headers=key("b"))
    assert (limited.status, limited.error["code"]) == (429, "rate_limited")
    assert 60 < int(limited.headers["Retry-After"]) <= 180
    fleet["tenants"][1]["output_tokens_per_minute"] = 1000
    await gateway.reload(fleet)

    mock.scripts.append(Script(hang_at=5))
    async with (
        aiohttp.ClientSession(headers=key("b")) as session,
        session.post(gateway.url + CHAT, json=chat(stream=True)) as reply,
    ):
        await reply.content.readuntil(b" w4")
    await until(lambda: len(gateway.access_lines) == 8)

    a, b, default = (await accounts(gateway)).values()
    each = gateway.access_lines[0]["input_tokens"]
    assert a["tokens"] == {"input": 2 * each, "cached": each // 2 * 2, "output": 16}
    assert (a["requests"]["completed"], a["requests"]["invalid"]) == (2, 1)
    assert (a["slo"], default["slo"]) == ({"met": 0, "missed": 2}, {"met": 1, "missed": 0})
    assert (b["requests"]["rejected"], b["requests"]["cancelled"]) == (1, 1)
    assert (b["tokens"]["output"], b["slo"]) == (45, {"met": 0, "missed": 0})
    lines = [line for line in gateway.access_lines if line.get("tenant") == "b"]
    assert [line.get("charged_tokens", {}).get("output") for line in lines] == [40, None, 5]
    assert gateway.access_lines[0]["slo_met"] is False and "key-" not in gateway.log

    page = (await gateway.get("/metrics", headers=key("admin"))).raw.decode()
    for series in (
        'tenant_tokens_total{kind="output",tenant="b"} 45.0',
        'tenant_requests_total{outcome="invalid",tenant="a"} 1.0',
        'tenant_slo_requests_total{met="false",tenant="a"} 2.0',
        'slo_requests_total{met="false",pool="main"} 2.0',
    ):
        assert f"headway_{series}" in page


async def test_priority_orders_the_queue_and_a_request_past_its_goal_is_shed(engine, serve):
    mock = await engine()
    listed = [*tenants({"priority": "high"}), {"name": "default", "slo": {"ttft": "10ms"}}]
    listed[-1]["input_tokens_per_minute"] = 100  # which a refused request does not use up
    pools = [{"backends": [mock.url], "max_concurrency": 1}]
    gateway = await serve(
        "--allow-unauthenticated", fleet={"tenants": listed, "pools": pools}, env=ENV
    )
    mock.scripts.append(Script(hang_at="head"))
    asking = []

    async def all_have_come():
        return len((await admin(gateway, "requests"))["requests"]) == len(asking)

    for name in ("b", "b", "b", "a"):
        asking.append(asyncio.create_task(gateway.post(chat(name), headers=key(name))))
        await until(all_have_come)
    assert (await accounts(gateway))["b"]["waiting"] == 2
    for _ in range(2):
        shed = await gateway.post(chat(LONG))
        assert (shed.status, shed.error["code"]) == (429, "overloaded")
    assert int(shed.headers["Retry-After"]) >= 1
    mock.release()
    await asyncio.gather(*asking)
    assert [seen.body["messages"][0]["content"] for seen in mock.seen] == ["b", "a", "b", "b"]
    assert (await accounts(gateway))["default"]["requests"]["rejected"] == 2


async def test_own_cache_keeps_prefixes_apart_in_the_index_and_the_engine(engine, serve):
    vllm, other = await engine(), await engine(["plain"], kind="other")
    pools = [{"backends": [vllm.url]}, {"name": "other", "backends": [other.url]}]
    gateway = await serve(fleet={"tenants": tenants({"own_cache": True}), "pools": pools}, env=ENV)

    async def ask(name, **fields):
        answer = await gateway.post(chat(LONG, **fields), headers=key(name))
        why = await admin(gateway, f"requests/{answer.headers['X-Request-Id']}")
        is_warm = why["attempts"][0]["candidates"][0]["cached_tokens"] > 0
        return is_warm, vllm.seen[-1].body.get("cache_salt")

    assert await ask("b") == (False, None)
    assert await ask("a") == (False, "tenant-a")
    assert await ask("a2", cache_salt="") == (True, "tenant-a")
    is_warm, salt = await ask("b", cache_salt="tenant-a")
    assert not is_warm and salt != "tenant-a"
    await ask("a", model="plain")
    assert "cache_salt" not in other.seen[-1].body
    await until(lambda: "other-0: it takes no cache salt" in gateway.log)


async def test_tenants_keys_close_the_gateway_and_open_nothing_else(engine, serve, tmp_path):
    (tmp_path / "c").write_text("key-c\n")
    listed = [*tenants(), {"name": "c", "api_key_file": str(tmp_path / "c")}]
    fleet = {"tenants": listed, "pools": [{"backends": [(await engine()).url]}]}
    gateway = await serve(fleet=fleet, env={"A_KEYS": "key-a", "B_KEYS": "key-b"})
    assert (await gateway.post(chat())).status == 401
    for path in ("/metrics", "/admin/tenants", "/admin/requests"):
        assert (await gateway.get(path, headers=key("a"))).status == 403

    (tmp_path / "c").write_text("key-b\n")
    await gateway.reload(fleet)
    assert re.search(r"Not reloaded.*line \d+: a key of tenant 'c' is also .* 'b'", gateway.log)
    assert (await gateway.post(chat(), headers=key("c"))).status == 200
    await gateway.reload(fleet | {"tenants": tenants()})
    assert (await gateway.post(chat(), headers=key("c"))).status == 401


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"name": "a", "api_key_env": "B_KEYS"}, "two tenants are named 'a'"),
        ({"name": "b"}, "has no keys; add api_key_env"),
        ({"name": "b", "api_key": "key-b"}, "holds no secrets"),
        ({"name": "b", "api_key_env": "A_KEYS"}, "from where tenant 'a' does"),
        ({"name": "b", "api_key_env": "SAME"}, "also a key of tenant 'a'"),
        ({"name": "b", "api_key_env": "HEADWAY_ADMIN_KEY"}, "also the admin key"),
        ({"name": "b", "api_key_env": "HEADWAY_API_KEY"}, "also one of the gateway's own"),
        ({"name": "b", "api_key_env": "UNSET"}, "UNSET holds no key"),
        ({"name": "default", "api_key_env": "B_KEYS"}, "belong under 'gateway'"),
        ({"name": "default", "weight": 0}, "expected a number from 0.001"),
        ({"name": "default", "priority": "hihg"}, "Did you mean 'high'?"),
        ({"name": 'a"b'}, "letters, digits"),
    ],
)
def test_a_mistake_in_a_tenant_names_its_line(cli, tmp_path, monkeypatch, second, words):
    for name, value in (ENV | {"SAME": "key-a2", "HEADWAY_API_KEY": "key-own"}).items():
        monkeypatch.setenv(name, value)
    (path := tmp_path / "fleet.yaml").write_text(
        "pools: [{backends: ['http://127.0.0.1:1']}]\ntenants:\n"
        f"  - {{name: a, api_key_env: A_KEYS}}\n  - {json.dumps(second)}\n"
    )
    ran = cli("serve --check --config", path)
    said = ran.out + ran.err  # what depends on this machine's keys is a warning
    assert "line 4" in said and words in said and "key-" not in said

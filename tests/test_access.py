"""Keys, web pages, TLS, limits and malformed requests."""

import asyncio
import json
import socket
import ssl

import pytest
import trustme
import uvloop

from headway.config import Limits
from headway.gateway.listener import Listener
from tests.support.gateway import CHAT, chat, run_headway, until
from tests.support.mock_engine import Script

KEYS = {"HEADWAY_API_KEY": "key-one,key-two", "HEADWAY_ADMIN_KEY": "key-admin"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_keys_open_their_own_doors_and_go_no_further(engine, serve):
    mock = await engine(key="key-engine")
    flags = ("--backend", mock.url, "--backend-key-env", "ENGINE_KEY")
    gateway = await serve(*flags, env={**KEYS, "ENGINE_KEY": "key-engine"})

    async def statuses(headers):
        paths = ("/v1/models", "/admin/replicas", "/metrics", "/health", "/ready")
        return [(await gateway.get(path, headers=headers)).status for path in paths]

    assert await statuses({}) == [401, 401, 401, 200, 200]
    assert await statuses(bearer("key-on")) == [401, 401, 401, 200, 200]
    assert await statuses(bearer("kéy")) == [401, 401, 401, 200, 200]
    assert await statuses(bearer("key-two")) == [200, 401, 401, 200, 200]
    assert await statuses(bearer("key-admin")) == [401, 200, 200, 200, 200]
    assert (await gateway.post(chat())).error["type"] == "authentication_error"
    assert not mock.seen

    assert (await gateway.post(chat(), headers={"X-Api-Key": "key-one"})).status == 200
    assert "key-one" not in str(mock.seen.pop().headers)
    listing = await gateway.get("/admin/replicas", headers=bearer("key-admin"))
    await asyncio.to_thread(gateway.stop)
    assert "key-" not in gateway.log + listing.raw.decode()


async def test_admin_routes_are_off_when_there_are_keys_and_no_admin_key(engine, serve, tmp_path):
    (tmp_path / "keys").write_bytes("# team\r\nkey-one\r\n\r\n".encode("utf-16"))
    gateway = await serve("--backend", (await engine()).url, "--api-key-file", tmp_path / "keys")
    refused = await gateway.get("/admin/replicas", headers=bearer("key-one"))
    assert (refused.status, refused.error["code"]) == (403, "admin_disabled")
    assert (await gateway.get("/metrics", headers=bearer("key-one"))).status == 200


async def test_a_wrong_backend_key_is_named(engine, serve):
    gateway = await serve("--backend", (await engine(key="secret")).url)
    assert "--backend-key-env" in gateway.replicas()["main-0"]["reason"]


@pytest.mark.parametrize(
    ("flags", "env", "advice"),
    [
        (["--host", "0.0.0.0"], {}, "--allow-unauthenticated"),
        (["--host", "0.0.0.0"], {"HEADWAY_ADMIN_KEY": "a"}, "--allow-unauthenticated"),
        ([], {"HEADWAY_API_KEY": ""}, "holds no key"),
        ([], {"HEADWAY_API_KEY": "a", "HEADWAY_ADMIN_KEY": "a"}, "a value of its own"),
        (["--tls-cert", "missing.pem"], {}, "No such file"),
    ],
)
def test_an_unsafe_start_is_refused(tmp_path, flags, env, advice):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    result = run_headway("serve", "m.gguf", *flags, cwd=tmp_path, **env)
    assert result.returncode == 2
    assert advice in result.stderr


async def test_a_web_page_cannot_drive_it(engine, serve):
    mock = await engine()
    gateway = await serve("--backend", mock.url, "--allow-origin", "https://App.example/")
    page = {"Origin": "https://app.example"}

    for headers in (
        {"Host": f"rebound.example:{gateway.port}"},
        {"Host": "localhost.rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ):
        assert (await gateway.post(chat(), headers=headers)).status == 403
    assert (await gateway.post({}, "/admin/replicas/main-0/drain", headers=page)).status == 403
    assert not mock.seen

    asking = {**page, "Access-Control-Request-Headers": "authorization"}
    preflight = await gateway.send("OPTIONS", CHAT, headers=asking)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    for answer in (preflight, await gateway.post(chat(stream=True), headers=page)):
        assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"
    for host in ("localhost", "[::1]:1", "LOCALHOST.:80"):
        assert (await gateway.post(chat(), headers={"Host": host})).status == 200


async def test_tls_on_both_sides(engine, serve, tmp_path):
    authority, client, server = (
        trustme.CA(),
        ssl.create_default_context(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    certificate = authority.issue_cert("127.0.0.1")
    certificate.configure_cert(server)
    authority.configure_trust(client)
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    mock = await engine(tls=server)

    distrustful = await serve("--backend", mock.url)
    assert "not trusted" in distrustful.replicas()["main-0"]["reason"]

    flags = ("--backend-ca-file", tmp_path / "ca.pem", "--tls-cert", tmp_path / "cert.pem")
    gateway = await serve("--backend", mock.url, *flags)
    assert gateway.url.startswith("https://")
    for stream in (True, False, True):
        answer = await gateway.post(chat(stream=stream, max_tokens=5000), ssl=client)
        assert answer.text.endswith(" w4999")


async def test_malformed_requests_never_reach_an_engine(engine, serve):
    mock = await engine()
    gateway = await serve("--backend", mock.url)
    valid = json.dumps(chat()).encode()
    cases = [
        *(b"", b"{", b"[]", b"null", valid + b"x", b"\xef\xbb\xbf" + valid),
        valid[:-1] + b',"x":"\xff"}',
        valid[:-1] + b',"x":NaN}',
        valid[:-1] + b',"x":' + b"9" * 5000 + b"}",
        valid[:-1] + b',"x":' + b"[" * 200 + b"]" * 200 + b"}",
        b"[" * 1_000_000,
        *({"model": "m"}, {"messages": chat()["messages"]}, chat(model=5), chat(model="")),
        *(chat(messages=bad) for bad in ([], "hi", ["hi"], [{}], [{"role": "user", "content": 5}])),
        *(chat(stream="yes"), chat(max_tokens=1.5), chat(max_tokens=-5), chat(max_tokens=10**400)),
        *(chat(n=0), chat(temperature="hot"), chat(stream_options=1), chat(cache_salt=1)),
    ]
    for body in cases:
        answer = await gateway.post(body)
        assert answer.status == 400, body
        assert answer.error.keys() == {"message", "type", "param", "code"}
    for path in ("/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"):
        assert (await gateway.post({"model": "m"}, path)).status == 400

    assert (await gateway.post(chat(messages=[{}]))).error["param"] == "messages[0]"
    assert (await gateway.get(CHAT)).status == 405
    assert (await gateway.post(valid, "/sleep")).status == 404
    assert (await gateway.post(valid, headers={"Content-Encoding": "gzip"})).status == 415
    assert not mock.seen
    assert (await gateway.post(chat("[" * 1000 + '\\"' + "{" * 1000))).status == 200


async def test_bad_http_gets_an_openai_shaped_error(engine, serve):
    mock = await engine()
    limits = {"body": "64KiB", "read_time": "500ms"}
    gateway = await serve(fleet={"pools": [{"backends": [mock.url]}], "limits": limits})
    start = b"POST %b HTTP/1.1\r\nHost: localhost\r\n" % CHAT.encode()
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\n"
    cases = [
        (b"not http, Bearer key-secret\r\n\r\n", 400),
        (start + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx", 400),
        (chunked + b"zz\r\n", 400),
        (start + b"X: " + b"x" * 9000 + b"\r\n\r\n", 431),
        (start + b"".join(b"X-%d: x\r\n" % n for n in range(200)) + b"\r\n", 431),
        (start + b"Content-Length: 629145600\r\n\r\n", 413),
        (chunked + b"20000\r\n" + b"x" * 0x20000, 413),
        (start + b"Content-Length: 10\r\n\r\n{", 408),
    ]
    for request, status in cases:
        reader, writer = await gateway.connect()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.split()[1] == b"%d" % status, request[:80]
        assert b"X-Request-Id" in head
        assert json.loads(await reader.readuntil(b"}}"))["error"]["message"]
        writer.close()

    reader, writer = await gateway.connect()
    writer.write(start)
    assert await asyncio.wait_for(reader.read(), 20) == b""  # a head that never ends
    writer.close()
    assert not mock.seen
    assert "key-secret" not in gateway.log
    assert gateway.metric("headway_requests_total", outcome="invalid") == len(cases)
    assert gateway.metric("headway_held_body_bytes") == 0


async def test_connections_and_held_bodies_are_bounded(engine, serve):
    mock = await engine()
    limits = {"connections": 3, "body": "10KB", "held_bodies": "10KB"}
    gateway = await serve(fleet={"pools": [{"backends": [mock.url]}], "limits": limits})
    mock.scripts.append(Script(hang_at="head"))
    held = [await gateway.connect(chat("x" * 6000))]
    await until(lambda: mock.running)
    assert (await gateway.post(chat("x" * 6000))).error["code"] == "gateway_full"

    held += [await gateway.connect() for _ in range(2)]
    assert (await gateway.post(chat())).error["code"] == "too_many_connections"

    for _, writer in held:
        writer.close()
    await until(lambda: not mock.running)
    assert (await gateway.post(chat("x" * 6000))).status == 200


def test_many_waiting_connections_are_accepted_in_a_few_turns_of_the_loop():
    async def turns():
        listener = Listener(None, None, Limits())
        port = await listener.open("127.0.0.1", 0, None)
        clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(64)]
        count = 0
        while len(listener.connections) < len(clients):
            await asyncio.sleep(0)
            count += 1
        listener.stop_accepting()
        for client in clients:
            client.close()
        await listener.close(1.0)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        return count

    assert uvloop.run(turns()) < 10

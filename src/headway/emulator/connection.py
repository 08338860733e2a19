"""One client's HTTP/1.1 connection.

It is written on the parser rather than on a framework, so that a token costs one write and wakes
no coroutine, and so that a replica's process stays small.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple, cast

import httptools
import msgspec

from headway.units import MIB, format_size

MAX_REQUEST_BYTES = 64 * MIB
_HEAD = b"HTTP/1.1 %d %b\r\ncontent-type: %b\r\nx-headway-emulated: true\r\n%b\r\n"


class Request(NamedTuple):
    method: bytes
    path: bytes
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes
    keeps_alive: bool
    takes_chunks: bool


class RefusalError(Exception):
    """An error reply, in vLLM's form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Connection(asyncio.Protocol):
    """`handle` is given each request in turn, and must reply to it, now or later."""

    def __init__(
        self, handle: "Callable[[Request, Connection], None]", peers: "set[Connection]"
    ) -> None:
        self.on_lost: Callable[[], None] | None = None  # until the reply has ended
        self._handle = handle
        self._peers = peers
        self._parser = httptools.HttpRequestParser(self)
        self._waiting: deque[Request] = deque()
        self._current: Request | None = None
        self._is_chunked = False
        self._received_bytes = 0  # of requests that have not been handled
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._waiting.clear()
        if on_lost := self.on_lost:
            self.on_lost = None
            on_lost()

    def data_received(self, data: bytes) -> None:
        if self._received_bytes > MAX_REQUEST_BYTES:
            return  # it has been refused. Closing before it ends would lose the client the reply
        self._received_bytes += len(data)
        if self._received_bytes > MAX_REQUEST_BYTES:
            self._refuse(413, f"The request is over {format_size(MAX_REQUEST_BYTES)}. Send less.")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._received_bytes = MAX_REQUEST_BYTES + 1
            self._refuse(400, "That is not a plain HTTP/1.1 request. Use http://, with no upgrade.")
        else:
            self._take_next()

    # What the parser calls

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._headers.get(b"expect", b"").lower() == b"100-continue" and not self._current:
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        parser, path = self._parser, self._url.partition(b"?")[0]
        is_modern = parser.get_http_version() == "1.1"
        keeps_alive = is_modern and parser.should_keep_alive()
        body = b"".join(self._body)
        self._waiting.append(
            Request(parser.get_method(), path, self._headers, body, keeps_alive, is_modern)
        )
        self._url, self._headers, self._body = b"", {}, []

    # Replying

    def reply(self, body: bytes, content_type: bytes = b"text/plain", status: int = 200) -> None:
        head = self._head(status, content_type, b"content-length: %d\r\n" % len(body))
        self._write(head if self._current and self._current.method == b"HEAD" else head + body)
        self._end_reply()

    def reply_json(self, value: Any, status: int = 200) -> None:
        self.reply(msgspec.json.encode(value), b"application/json", status)

    def begin_stream(self) -> None:
        assert self._current
        self._is_chunked = self._current.takes_chunks
        framing = b"transfer-encoding: chunked\r\n" if self._is_chunked else b""
        self._write(self._head(200, b"text/event-stream; charset=utf-8", framing))

    def stream(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    def end_stream(self) -> None:
        if self._is_chunked:
            self._write(b"0\r\n\r\n")
        self._end_reply()

    def _head(self, status: int, content_type: bytes, framing: bytes) -> bytes:
        if not (self._current and self._current.keeps_alive):
            framing += b"connection: close\r\n"
        return _HEAD % (status, HTTPStatus(status).phrase.encode(), content_type, framing)

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _end_reply(self) -> None:
        request, self._current, self.on_lost = self._current, None, None
        if request and not request.keeps_alive:
            self.transport.close()
        elif self._waiting:
            asyncio.get_running_loop().call_soon(self._take_next)

    def _take_next(self) -> None:
        if self._current or not self._waiting or self.transport.is_closing():
            return
        self._current = self._waiting.popleft()
        if not self._waiting:
            self._received_bytes = 0
        try:
            self._handle(self._current, self)
        except RefusalError as refusal:
            self.reply_json(refusal.body, refusal.status)

    def _refuse(self, status: int, message: str) -> None:
        """For bytes that never became a request."""
        self._body.clear()
        self._waiting.clear()
        if self._current:
            self.transport.abort()
        else:
            self.reply_json(RefusalError(status, message).body, status)
            self.transport.write_eof()

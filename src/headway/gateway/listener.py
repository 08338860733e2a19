"""Clients' connections: limits on their number and pace, TLS, and direct writes to them.

This is the seam with aiohttp's internals, which is why its version is pinned.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import logging
import os
import resource
import socket
import ssl
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Protocol, cast

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import LineTooLong

from headway.config import Gateway, Limits
from headway.errors import HeadwayError, InputError
from headway.gateway.problems import Problem
from headway.units import KIB

MAX_HEADERS = 100
MAX_HEADER_BYTES = 8 * KIB
# Past the limit, this many more connections are kept long enough to be told so.
_OVERFLOW_CONNECTIONS = 128
_SPARE_FILES = 256
# uvloop accepts one connection on a socket in each turn of its loop. When streams make the turns
# long, new clients would queue unseen in the kernel, so the socket is listened on this many times.
_ACCEPTS_A_TURN = 16
_OVERFLOW_READ_S = 2.0
_HANDSHAKE_S = 10.0  # short, since a connection is counted only after it
_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_CHUNKED_HEAD_END = b"Transfer-Encoding: chunked\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"

_logger = logging.getLogger("headway")


class Source(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Listener:
    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        refuse_unreadable: Callable[[web.BaseRequest, Problem], web.StreamResponse],
        limits: Limits,
    ) -> None:
        self.refuse_unreadable = refuse_unreadable
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.is_accepting = True
        self.connections: set[Connection] = set()
        self.web = web.Server(handle, handler_cancellation=True)
        self._file_room = (_raise_file_limit() - _SPARE_FILES - _OVERFLOW_CONNECTIONS) // 2
        self._servers: list[asyncio.Server] = []

    @property
    def capacity(self) -> int:
        """Each client needs a second socket for its engine."""
        return max(1, min(self.limits.connections, self._file_room))

    async def open(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        handshake_s = min(self.limits.read_time_s, _HANDSHAKE_S) if tls else None
        listen = partial(
            self.loop.create_server,
            lambda: Connection(self),
            backlog=4096,
            ssl=tls,
            ssl_handshake_timeout=handshake_s,
        )
        try:
            self._servers.append(first := await listen(host, port))
            for bound in list(first.sockets) * (_ACCEPTS_A_TURN - 1):
                self._servers.append(
                    await listen(sock=socket.socket(fileno=os.dup(bound.fileno())))
                )
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
                raise HeadwayError(
                    f"Port {port} on {host} is in use or reserved. Pick another with --port."
                ) from None
            raise cannot_listen(host) from None
        return int(first.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        self.is_accepting = False
        for server in self._servers:
            server.close()

    async def close(self, timeout_s: float) -> None:
        """Lets what has been written reach its readers, for a while."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                self.web.pre_shutdown()
                await self.web.shutdown(timeout_s)
                while self.connections:  # noqa: ASYNC110 - transports have no event for this
                    await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.socket.abort()

    def sweep(self, now: float) -> None:
        """Drops clients that have stopped reading."""
        for connection in list(self.connections):
            if unsent := connection.socket.get_write_buffer_size():
                unsent += _unsent_in_kernel(connection.socket)
            if not unsent or unsent < connection.unsent:
                connection.stalled_at = None
            elif connection.stalled_at is None:
                connection.stalled_at = now
            elif now - connection.stalled_at > self.limits.write_time_s:
                connection.socket.abort()
            connection.unsent = unsent


class Connection(web.RequestHandler):
    socket: asyncio.Transport  # aiohttp forgets its transport before that has closed

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.is_surplus = len(listener.connections) >= listener.capacity
        self.source: Source | None = None
        self.unsent = 0
        self.stalled_at: float | None = None
        super().__init__(
            listener.web,
            loop=listener.loop,
            # This also bounds the time that a request's head may take.
            keepalive_timeout=_OVERFLOW_READ_S if self.is_surplus else listener.limits.read_time_s,
            logger=_logger,
            access_log=None,  # type: ignore[arg-type]
            max_headers=MAX_HEADERS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            auto_decompress=False,
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.socket = cast(asyncio.Transport, transport)
        listener = self.listener
        self.is_surplus = len(listener.connections) >= listener.capacity
        listener.connections.add(self)
        if len(listener.connections) > listener.capacity + _OVERFLOW_CONNECTIONS:
            self.socket.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.listener.connections.discard(self)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.source:
            self.source.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.stalled_at = None
        if self.source:
            self.source.resume()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own version answers in plain text, and logs the bytes, which may hold a key."""
        if status >= 500:
            _logger.error("A request failed inside Headway", exc_info=exc)
            problem = Problem(500, "internal_error", "Headway failed. Its log has the cause.")
        elif isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            limits = f"{MAX_HEADERS} headers, and {MAX_HEADER_BYTES} bytes in one or in the URL"
            problem = Problem(431, "headers_too_large", f"The limits are {limits}.")
        else:
            problem = Problem(400, "invalid_http", "The request is not valid HTTP/1.1.")
        if request.writer.output_size:
            raise ConnectionError("the response has begun")
        refuse = self.listener.refuse_unreadable
        response = problem.response() if status >= 500 else refuse(request, problem)
        response.force_close()
        return response


class Outlet(web.StreamResponse):
    """An engine's answer, written straight to the socket from any callback.

    To aiohttp it is a response that has been prepared, and only needs ending.
    """

    def __init__(self, request: web.BaseRequest, status: int, headers: bytes) -> None:
        """`headers` are whole lines. Nothing is sent before `open` or `send_whole`."""
        self._status = status
        self._writer = request.writer
        self._writer.output_size = 1  # so that no error response follows
        self._connection: Connection = request.protocol  # type: ignore[assignment]
        self._send = self._connection.socket.write
        listener = self._connection.listener
        self._is_chunked = request.version >= HttpVersion11
        self._keep_alive = self._is_chunked and request.keep_alive and listener.is_accepting
        self._head = b"HTTP/1.1 %d %b\r\n%b%b" % (
            status,
            _REASONS.get(status, b""),
            headers,
            b"" if self._keep_alive else b"Connection: close\r\n",
        )

    def send_whole(self, body: bytes) -> None:
        """The handler must return next. aiohttp hears of that after this has been written."""
        self._is_chunked = False
        length = b"" if self._status == 204 else b"Content-Length: %d\r\n" % len(body)
        head = b"%b%b\r\n" % (self._head, length)
        write_soon(self._connection.listener.loop, self._connection.socket, head, body)

    def open(self, start: bytes) -> None:
        """Sends the head, with the start of a body whose length is not known yet."""
        if self._is_chunked:
            chunk = b"%x\r\n%b\r\n" % (len(start), start) if start else b""
            _write(self._connection.socket, (self._head, _CHUNKED_HEAD_END, chunk))
        else:
            _write(self._connection.socket, (self._head, b"\r\n", start))

    @property
    def prepared(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        if self._is_chunked and not self._connection.socket.is_closing():
            self._send(_LAST_CHUNK)
        if self._connection.writing_paused:  # the next request waits for this answer to be read
            await self._writer.drain()

    def relay(self, data: bytes) -> None:
        """`data` must not be empty: an empty chunk ends the body."""
        try:  # noqa: SIM105 - this runs for every token, and `suppress` is not free
            self._send(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        except RuntimeError:  # the socket has closed, and the handler is about to be cancelled
            pass

    @property
    def is_backed_up(self) -> bool:
        return self._connection.writing_paused

    def draw_from(self, source: Source | None) -> None:
        """The source is paused whenever the client falls behind."""
        self._connection.source = source
        if source and self.is_backed_up:
            source.pause()

    def cut(self) -> None:
        self._connection.socket.abort()


def _unsent_in_kernel(socket: asyncio.Transport) -> int:
    """A slow reader may take megabytes from there before our own buffer moves."""
    try:
        descriptor = socket.get_extra_info("socket").fileno()
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except (OSError, ValueError, AttributeError):
        return 0


def write_soon(loop: asyncio.AbstractEventLoop, socket: asyncio.Transport, *data: bytes) -> None:
    """Writes once the other requests that are ready have had their turn.

    A write wakes its reader, which on the same machine may take the core and spoil its caches.
    Keeping the writes together and the computing together saves a tenth of the CPU under load.
    """
    loop.call_soon(_write, socket, data)


def _write(socket: asyncio.Transport, data: tuple[bytes, ...]) -> None:
    if not socket.is_closing():
        socket.writelines(data)


def cannot_listen(host: str) -> InputError:
    return InputError(
        f"Cannot listen on {host!r}. Give --host an address of this machine, with no port."
    )


def server_tls(settings: Gateway, into: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
    """With `into`, new connections to a listener that is already open get the new certificate."""
    if settings.tls_cert is None:
        return None
    context = into or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
    except OSError as error:
        cause = "not a matching pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(
            f"Cannot load the certificate {settings.tls_cert} and its key: {cause}. "
            "Both must be PEM files, and the key must have no passphrase."
        ) from None
    return context


def _raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 20, 65536, 10240):  # macOS refuses more than its own ceiling
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft

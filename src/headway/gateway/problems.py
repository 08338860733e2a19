"""Errors as clients receive them: in OpenAI's shape, whoever raised them."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from headway.scheduler import Fault, Refusal, Reject

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_ENGINE_MESSAGE = 4000
_REFUSALS = {
    Refusal.QUEUE_FULL: (429, "The queue for this model is full. Try again shortly."),
    Refusal.QUEUE_TIMEOUT: (429, "No replica had room within the time limit. Try again shortly."),
    Refusal.RATE_LIMITED: (429, "This key is over its limit of tokens a minute. Slow down."),
    Refusal.OVERLOADED: (429, "The fleet is too busy to meet this key's goal. Try again shortly."),
    Refusal.NO_REPLICA: (503, "No replica that can take this request is up. Try again shortly."),
    Refusal.ATTEMPTS_USED: (502, "Every attempt at this request failed."),
}


class Problem(Exception):  # noqa: N818 - as in "problem details"
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(headers or {})
        if retry_after_s is not None:
            self.headers["Retry-After"] = str(math.ceil(retry_after_s))
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.error: dict[str, Any] = {
            "message": message,
            "type": kind,
            "param": param,
            "code": code,
        }
        self._verbatim: bytes | None = None

    @classmethod
    def from_engine(cls, status: int, body: bytes) -> "Problem":
        """An engine's own error. It passes byte for byte if it has OpenAI's shape already."""
        try:
            sent = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            sent = None
        fields = sent if isinstance(sent, dict) else {}
        error = fields.get("error")
        message = error or fields.get("message") or fields.get("detail")
        if not isinstance(message, str):
            message = body[:_MAX_ENGINE_MESSAGE].decode(errors="replace").strip()
        problem = cls(status, "engine_error", message or f"HTTP {status}")
        if isinstance(error, dict) and "message" in error:
            problem.error, problem._verbatim = error, body
        return problem

    def body(self, anthropic: bool = False) -> bytes:
        if anthropic:
            return msgspec.json.encode({"type": "error", "error": self.error})
        return self._verbatim or msgspec.json.encode({"error": self.error})

    def response(self, anthropic: bool = False) -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body(anthropic),
            content_type="application/json",
            headers=self.headers,
        )


class AttemptError(Exception):
    """One attempt failed. `problem` is what the client hears if no other attempt does better."""

    def __init__(self, fault: Fault, problem: Problem, retry_after_s: float = 1.0) -> None:
        super().__init__(fault)
        self.fault = fault
        self.problem = problem
        self.retry_after_s = retry_after_s

    @classmethod
    def cut(cls, fault: Fault = Fault.LOST) -> "AttemptError":
        message = "The engine failed before its answer was complete. Send the request again."
        return cls(fault, Problem(502, "engine_failed", message))


def engine_refusal(status: int, body: bytes, retry_after: bytes | None = None) -> Exception:
    """Sorts an engine's error into the client's fault, "busy", and possibly the engine's fault."""
    if status == 401 or status < 400:
        # The client can do nothing about our key or a redirect, and the text might quote the key.
        message = f"The engine answered Headway with HTTP {status}. Its URL or key is set wrongly."
        return AttemptError(Fault.ERROR, Problem(502, "engine_failed", message))
    problem = Problem.from_engine(status, body)
    if retry_after and retry_after.isascii():
        problem.headers["Retry-After"] = retry_after.decode()
    if status in (429, 503):
        wait = problem.headers.setdefault("Retry-After", "1")
        return AttemptError(Fault.BUSY, problem, int(wait[:9]) if wait.isdecimal() else 1)
    if status < 500 or status == 501:
        return problem
    return AttemptError(Fault.ERROR, problem)


def refused(verdict: Reject) -> Problem:
    status, message = _REFUSALS[verdict.refusal]
    return Problem(status, verdict.refusal, message, retry_after_s=verdict.retry_after_s)


def went_silent() -> AttemptError:
    message = "The engine went silent past its deadline. Send the request again."
    return AttemptError(Fault.SILENT, Problem(504, "engine_timeout", message))


def shutting_down() -> Problem:
    return Problem(503, "shutting_down", "The gateway is stopping. Try again.", retry_after_s=1)


def json_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(status=status, body=body, content_type="application/json")

"""What is kept of a request once it is over: one access line, with no text of it and no key."""

from datetime import UTC, datetime
from enum import StrEnum
from functools import partial

import msgspec


class Outcome(StrEnum):
    COMPLETED = "completed"
    INVALID = "invalid"  # the client's fault, by the gateway's word or the engine's
    REJECTED = "rejected"  # no room, or no replica
    FAILED = "failed"
    CANCELLED = "cancelled"  # the client left

    @classmethod
    def of_status(cls, status: int) -> "Outcome":
        if status in (429, 503):
            return cls.REJECTED
        if status < 400:
            return cls.COMPLETED
        return cls.INVALID if status < 500 or status == 501 else cls.FAILED


class Record(msgspec.Struct, kw_only=True, gc=False):
    time: datetime = msgspec.field(default_factory=partial(datetime.now, UTC))
    request_id: str
    client: str | None
    method: str
    route: str
    status: int | None = None
    outcome: Outcome = Outcome.CANCELLED
    error: str | None = None
    model: str | None = None
    stream: bool = False
    replicas: list[str] = []  # one for each attempt, or two if it was split
    resumes: int = 0
    queue_ms: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    duration_ms: float | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e5) / 100

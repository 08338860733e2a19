"""What a dialect says about handing a prompt from a prefill replica to a decode replica."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from headway.engines.client import Post

# A request's top-level fields. The client's own values are `msgspec.Raw`, and so keep their bytes.
Fields = Mapping[str, Any]


class Splitting:
    """A *ticket* is the fields by which the decode replica finds the prompt's KV cache."""

    routes: ClassVar[frozenset[str]]  # those that can be split
    # Whether such replicas also answer plain requests, and so can be sent what is not split.
    serves_plain_requests: ClassVar[bool]
    # If they do not: a GET that generates a token, in place of the usual test request.
    probe_path: ClassVar[str | None] = None

    def can_split(self, request: Fields) -> bool:
        return True

    def advance_ticket(self, host: str, port: int | None) -> Fields | None:
        """For an engine whose two replicas must be asked at once, both with this ticket."""
        return None

    def prefill_request(self, request: Fields) -> Fields:
        """The answer is not for the client, so it is read whole."""
        kept = {name: value for name, value in request.items() if name != "stream_options"}
        return {**kept, "stream": False}

    def issued_ticket(self, request: Fields, answer: bytes) -> Fields | None:
        """From the prefill replica's answer. `None` if it holds nothing to hand over."""
        return None

    async def release(self, post: Post, model: str, ticket: Fields) -> None:
        """Has a decode replica free what an issued ticket holds, when nobody will use it."""


def value_of(request: Fields, name: str) -> Any:
    value = request.get(name)
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value

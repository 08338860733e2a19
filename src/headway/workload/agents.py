"""Agent conversations, in the form of kv-cache-tester's Claude Code traces: a JSON object each."""

from collections.abc import Iterable, Iterator
from itertools import compress, count, pairwise
from operator import ne
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from headway.workload.json_tables import Record
from headway.workload.model import KEY_SPACE, MAX_TOKENS, Call, Prefix, Workload
from headway.workload.tables import line_error

# The files have no common clock.
_START_GAP_S = 10.0

_Seconds = Annotated[float, Meta(ge=-1e10, le=1e10)]
_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _Entry(Struct):
    """A request, or a subagent with `requests` of its own, whose clock starts at its `t`."""

    t: _Seconds
    input_tokens: _Tokens | None = field(default=None, name="in")
    output_tokens: _Tokens | None = field(default=None, name="out")
    hash_ids: list[int] | None = None
    api_time: _Seconds | None = None
    think_time: _Seconds | None = None
    requests: "list[_Entry] | None" = None

    def __post_init__(self) -> None:
        if self.requests is None and None in (self.input_tokens, self.output_tokens):
            raise ValueError("a request needs `in` and `out`")


class _Conversation(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: str = "local"


class _Step(NamedTuple):
    at_s: float
    agent: int
    entry: _Entry


def is_conversation(record: Record) -> bool:
    entries = record.get("requests")
    if not isinstance(entries, list):
        return False
    return "block_size" in record or any(
        isinstance(entry, dict) and {"t", "in", "out"} <= entry.keys() for entry in entries[:1]
    )


def read_conversations(name: str, records: Iterable[tuple[str, int, Record]]) -> Workload:
    """`records` come with their source and line."""
    conversations: list[list[Call]] = []
    block_tokens = 0
    for source, line, record in records:
        try:
            parsed = msgspec.convert(record, _Conversation, strict=False)
        except (msgspec.ValidationError, RecursionError) as error:
            raise line_error(
                source, line, f"not an agent conversation ({error}). Correct or remove it."
            ) from None
        block_tokens = block_tokens or parsed.block_size
        if parsed.block_size != block_tokens:
            raise line_error(
                source, line, f"block_size is not {block_tokens}, as in those before. Remove it."
            )
        if calls := _calls(parsed, len(conversations)):
            conversations.append(calls)
    notes: tuple[str, ...] = ()
    if len(conversations) > 1:
        notes = (
            f"The conversations have no common clock, so one starts every {_START_GAP_S:g} s. "
            "--speedup starts them faster.",
        )
    return Workload(name, conversations, block_tokens, "agent", notes)


def _calls(conversation: _Conversation, number: int) -> list[Call]:
    """A subagent's requests take their turn among its parent's, which waits for them."""
    steps = sorted(_steps(conversation.requests, 0.0), key=lambda step: step.at_s)
    delays_s = [number * _START_GAP_S, *(_pause_s(*pair) for pair in pairwise(steps))]
    # Ids are local to a conversation. Taken as they are, strangers would seem to share prompts.
    space = 0 if conversation.hash_id_scope == "global" else number
    calls = []
    last_ids: list[int] = []
    keys: list[int] = []
    for delay_s, (_, _, entry) in zip(delays_s, steps, strict=False):
        input_tokens = entry.input_tokens or 0
        ids = entry.hash_ids or []
        del ids[-(-input_tokens // conversation.block_size) :]
        if ids[: len(last_ids)] != last_ids:
            keys = keys[: _common_length(ids, last_ids)]
        keys += map((space * KEY_SPACE).__add__, ids[len(keys) :])
        last_ids = ids
        calls.append(Call(delay_s, input_tokens, entry.output_tokens or 0, Prefix(keys)))
    return calls


def _common_length(ids: list[int], others: list[int]) -> int:
    return next(compress(count(), map(ne, ids, others)), min(len(ids), len(others)))


def _steps(entries: list[_Entry], start_s: float) -> Iterator[_Step]:
    for entry in entries:
        if entry.requests is None:
            yield _Step(start_s + entry.t, id(entries), entry)
        else:
            yield from _steps(entry.requests, start_s + entry.t)


def _pause_s(before: _Step, step: _Step) -> float:
    """A `think_time` runs from the same agent's last answer, so it would count twice whatever
    another agent did meanwhile."""
    if step.entry.think_time is not None and step.agent == before.agent:
        return max(0.0, step.entry.think_time)
    return max(0.0, step.at_s - before.at_s - (before.entry.api_time or 0.0))

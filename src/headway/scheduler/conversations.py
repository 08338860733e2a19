"""Follows conversations from turn to turn, to know whose cache is about to be needed again."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from math import exp
from typing import TYPE_CHECKING

from headway.scheduler.forecast import prefill_work

if TYPE_CHECKING:
    from headway.scheduler.replica import Replica
    from headway.scheduler.request import Request

# A shorter prompt is recomputed in about a tenth of a second, and is not worth following.
MIN_TOKENS = 4096
MAX_CONVERSATIONS = 65_536
BRISK_PAUSE_S = 60.0
_KEEP_OWN = 0.7
_KEEP_FLEET = 0.99
# The share of the fleet's time that goes to recomputing, at which thrashing begins and ends.
_THRASHING = 0.25
_STILL_THRASHING = 0.03
_MEMORY_S = 120.0


@dataclass(slots=True, eq=False)
class Conversation:
    key: int  # the client's name for it, or a block near the end of its last prompt
    briskness: float  # the share of its recent pauses that were short
    open_turns: int = 0
    paused_at: float = 0.0
    tokens: int = 0  # of its last prompt
    anchor: int | None = None  # a block near the end of that
    borrowed_tokens: int | None = None  # the start of its prompt that others have too
    home: Replica | None = None  # set while its cache is kept there
    kept_tokens: int = 0

    def let_go(self) -> None:
        if self.home is not None:
            self.home.kept_tokens -= self.kept_tokens
            self.home = None


class Conversations:
    def __init__(self) -> None:
        self._known: OrderedDict[int, Conversation] = OrderedDict()  # least recently used first
        self._paused: dict[Conversation, None] = {}  # in the order that they paused
        self._briskness = 0.0  # of all: what a new one is expected to be
        self._lost_s = 0.0  # spent on recomputing the prefixes of brisk ones: a decaying sum
        self._reviewed_at = 0.0
        self.are_thrashing = False

    def begin_turn(self, request: Request, now: float) -> None:
        known, keys = self._known, request.blocks.keys
        if request.conversation_key is not None:
            key = found = request.conversation_key
        elif len(keys) > 1:
            key = keys[-2]  # the last may be a part of a block, which the next turn fills
            found = next(filter(known.__contains__, reversed(keys)), key)
        else:
            return
        conversation = known.pop(found, None) or Conversation(key, self._briskness)
        if conversation in self._paused:
            self._end_pause(conversation, is_brisk=now - conversation.paused_at <= BRISK_PAUSE_S)
        if conversation.anchor is None or conversation.anchor not in reversed(keys):
            conversation.tokens = 0  # the same name, for a prompt that has begun anew
        conversation.anchor = keys[-2] if len(keys) > 1 else None
        conversation.key = key
        conversation.open_turns += 1
        known[key] = request.conversation = conversation
        if request.conversation_key is not None:  # strangers may share a prefix
            request.place_in_task = conversation.open_turns
        if len(known) > MAX_CONVERSATIONS:
            known.popitem(last=False)

    def placed(self, request: Request, replica: Replica, cached_tokens: int) -> None:
        conversation = request.conversation
        assert conversation
        if conversation.borrowed_tokens is None:
            conversation.borrowed_tokens = cached_tokens
        earlier_tokens = min(conversation.tokens, request.input_tokens)
        if conversation.briskness >= 0.5 and earlier_tokens > cached_tokens:
            lost = prefill_work(earlier_tokens, earlier_tokens - cached_tokens)
            self._lost_s += lost * replica.speed.prefill_s
        conversation.tokens = request.input_tokens
        conversation.let_go()
        if conversation.briskness >= 0.5:
            conversation.home = replica
            conversation.kept_tokens = max(0, request.input_tokens - conversation.borrowed_tokens)
            replica.kept_tokens += conversation.kept_tokens

    def end_turn(self, request: Request, now: float) -> None:
        conversation, request.conversation = request.conversation, None
        assert conversation
        conversation.open_turns -= 1
        if not conversation.open_turns:
            conversation.paused_at = now
            self._paused[conversation] = None

    def review(self, replicas: int, now: float) -> None:
        self._lost_s *= exp((self._reviewed_at - now) / _MEMORY_S)
        self._reviewed_at = now
        least = _STILL_THRASHING if self.are_thrashing else _THRASHING
        self.are_thrashing = self._lost_s > least * _MEMORY_S * replicas
        while self._paused and now - (first := next(iter(self._paused))).paused_at > BRISK_PAUSE_S:
            self._end_pause(first, is_brisk=False)
            first.let_go()

    def check_integrity(self, replicas: list[Replica]) -> None:
        held = [r.request for replica in replicas for r in replica.reservations]
        open_ = {request.conversation for request in held if request.conversation}
        everyone = {*self._known.values(), *self._paused, *open_}
        for replica in replicas:
            assert replica.kept_tokens == sum(c.kept_tokens for c in everyone if c.home is replica)
        assert not any(conversation.open_turns for conversation in self._paused)

    def _end_pause(self, conversation: Conversation, is_brisk: bool) -> None:
        del self._paused[conversation]
        conversation.briskness = conversation.briskness * _KEEP_OWN + is_brisk * (1 - _KEEP_OWN)
        self._briskness = self._briskness * _KEEP_FLEET + is_brisk * (1 - _KEEP_FLEET)

"""Tells the prefix index what one engine has evicted, from the engine's KV events.

A request only leaves a note here. Its prompt is tokenised later, by the engine, and only once the
engine has reported storing something.
"""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from headway.engines import EngineError
from headway.engines.dialects.base import CHAT, COMPLETIONS
from headway.engines.kv_events import Subscription
from headway.engines.kv_ledger import Ledger, Prompt
from headway.gateway.calls import Call, is_only_text
from headway.gateway.problems import AttemptError
from headway.scheduler import Request, Scheduler

if TYPE_CHECKING:
    from headway.gateway.member import Link, Member

_ROUND_S = 0.25
_REST_S = 0.02  # between rounds, so that a busy engine's events are taken in batches
_GRACE_S = 1.0  # a request's last events may come after its answer
_TOKENISING_S = 5.0
_TOKENISING_AT_ONCE = 4
_MAX_PROMPTS = 4096

_logger = logging.getLogger("headway")


@dataclass(slots=True, eq=False)
class _Sent:
    request: Request
    prompt: Prompt
    call: Call | None  # until it is tokenised
    ended_at: float | None = None


class Evictions:
    def __init__(self, member: Member, link: Link, scheduler: Scheduler) -> None:
        self._member = member
        self._link = link
        self._scheduler = scheduler
        self._ledger = Ledger()
        self._sent: list[_Sent] = []
        self._is_listening = False

    def sent(self, request: Request, call: Call) -> None:
        if self._is_listening and call.blocks.keys and len(self._sent) < _MAX_PROMPTS:
            can_tokenise = call.route in (CHAT, COMPLETIONS)
            prompt = self._ledger.begin(call.blocks)
            self._sent.append(_Sent(request, prompt, call if can_tokenise else None))

    async def run(self) -> None:
        """Until cancelled. Without it the index goes on guessing, so nothing here is fatal."""
        host, sources = self._link.client.address.host, self._link.info.event_sources
        subscription = Subscription(host, sources, self._member.warn_once)
        self._is_listening = subscription.is_open
        try:
            while self._is_listening:
                await self._round(subscription)
                await asyncio.sleep(_REST_S)
        except Exception:
            _logger.exception("Headway failed while following %s's KV events", self._member.name)
        finally:
            self._is_listening = False
            subscription.close()

    async def _round(self, subscription: Subscription) -> None:
        batches = await subscription.receive(_ROUND_S)
        heard_at = asyncio.get_running_loop().time()
        if any(event.token_ids for batch in batches for event in batch.events):
            await self._tokenise_new_prompts()
        for batch in batches:
            for event in batch.events:
                self._ledger.hear(batch.rank, event)
        self._end_old_prompts(heard_at)
        replica, gone = self._member.replica, self._ledger.take_gone()
        if gone is None or gone:
            self._scheduler.evicted(replica, gone)
            self._member.meters.corrections += 1

    def _end_old_prompts(self, now: float) -> None:
        kept = []
        for sent in self._sent:
            if sent.ended_at is None and not self._is_at_work_on(sent.request):
                sent.ended_at = now
            if sent.ended_at is not None and now - sent.ended_at > _GRACE_S:
                self._ledger.end(sent.prompt)
            else:
                kept.append(sent)
        self._sent = kept

    def _is_at_work_on(self, request: Request) -> bool:
        held = request.attempt.reservations if request.attempt else ()
        return any(reservation.replica is self._member.replica for reservation in held)

    async def _tokenise_new_prompts(self) -> None:
        new = [(sent.prompt, sent.call) for sent in reversed(self._sent) if sent.call]
        for sent in self._sent:
            sent.call = None

        async def work() -> None:
            while new:
                await self._tokenise(*new.pop())

        with suppress(TimeoutError):
            async with asyncio.timeout(_TOKENISING_S), asyncio.TaskGroup() as workers:
                for _ in range(min(len(new), _TOKENISING_AT_ONCE)):
                    workers.create_task(work())

    async def _tokenise(self, prompt: Prompt, call: Call) -> None:
        member, link = self._member, self._link
        body = msgspec.json.decode(call.body) | {"model": member.names.get(call.model, call.model)}
        body.pop("prompt" if call.route == CHAT else "messages", None)
        text = body.get("prompt")
        if isinstance(text, list) and all(type(token) is int for token in text):
            self._ledger.tokenised(prompt, text)
        # To tokenise media, the engine would fetch and decode it again.
        elif isinstance(text, str) or (call.route == CHAT and is_only_text(body)):
            post = partial(link.upstream.post, member.replica.spec.timeouts.connect_s)
            try:
                self._ledger.tokenised(prompt, await link.info.dialect.tokenize(post, body))
            except AttemptError:
                pass  # the monitor's business
            except EngineError as error:
                if error.status in (401, 403, 404, 405):
                    member.warn_once(f"its KV events are of no use without /tokenize: {error}.")

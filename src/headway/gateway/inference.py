"""The OpenAI-compatible routes."""

import time
from collections import OrderedDict
from collections.abc import Awaitable
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from msgspec import Struct
from msgspec.structs import astuple

from headway.engines.dialects.base import EMBEDDINGS, RESPONSES, SEVERAL_CHOICES
from headway.errors import quote, suggest
from headway.gateway.calls import Call, parse_call
from headway.gateway.exchange import Exchange
from headway.gateway.member import Member
from headway.gateway.metrics import Metrics
from headway.gateway.problems import Problem, json_response
from headway.gateway.recording import Recorder
from headway.gateway.records import Outcome, Record, milliseconds
from headway.gateway.roster import Model, Roster
from headway.scheduler import Request, State

MAX_HELD_RESPONSES = 50_000
_MAX_ID_LENGTH = 256


class Visit(Struct, frozen=True):
    """A request that has passed the door."""

    http: web.BaseRequest
    caller: bytes
    body: bytes
    record: Record
    headers: dict[str, str]
    arrived_at: float


class _Holder(NamedTuple):
    replica: str
    model: str
    caller: bytes


class Inference:
    def __init__(self, roster: Roster, metrics: Metrics, recorder: Recorder) -> None:
        self._roster = roster
        self._metrics = metrics
        self._recorder = recorder
        self._created = int(time.time())
        self._responses: OrderedDict[str, _Holder] = OrderedDict()  # least recently used first

    def generate(self, visit: Visit, route: str) -> Awaitable[web.StreamResponse]:
        call = parse_call(route, visit.body, visit.caller)
        model = self._model(call.model)
        if route not in model.routes:
            raise _unsupported(call, model)
        needs = {route}
        if call.choices > 1:
            if SEVERAL_CHOICES not in model.routes:
                message = (
                    f"The engine that serves {quote(call.model)} takes one prompt and gives one "
                    "choice when prefill is split from decode. Send a request for each."
                )
                raise Problem(400, "invalid_request", message, param="n")
            needs.add(SEVERAL_CHOICES)
        if call.previous_response_id is not None:
            needs.add(self._holder(call.previous_response_id, visit.caller, call.model)[0].trait)
        return self._exchange(visit, call, model, needs)

    async def count_tokens(self, visit: Visit, route: str) -> web.StreamResponse:
        """It computes no prefix, so it must not teach the index that one is cached."""
        call = parse_call(route, visit.body, visit.caller)
        model = self._model(call.model)
        if route not in model.routes:
            raise _unsupported(call, model)
        plain = Call(route, call.model, call.body, max_output_tokens=1)
        plain.field_names, plain.edits = call.field_names, call.edits
        return await self._exchange(visit, plain, model, {route})

    async def stored_response(self, visit: Visit, response_id: str) -> web.StreamResponse:
        """Fetches, cancels or deletes a response, on the replica that holds it."""
        member, name = self._holder(response_id, visit.caller)
        streamed = visit.http.query.get("stream") == "true"
        call = Call(RESPONSES, name, streamed=streamed, max_output_tokens=1)
        return await self._exchange(visit, call, self._model(name), {member.trait})

    async def list_models(self, _: Visit) -> web.StreamResponse:
        cards = [self._card(name, model) for name, model in sorted(self._roster.models.items())]
        return json_response({"object": "list", "data": cards})

    async def show_model(self, _: Visit, name: str) -> web.StreamResponse:
        return json_response(self._card(name, self._model(name)))

    def _card(self, name: str, model: Model) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "headway"}
        known = [m.link.info.context_tokens for m in model.members if m.link]
        if any(m.link and m.link.info.is_emulated for m in model.members):
            card["emulated"] = True
        return {**card, "max_model_len": min(filter(None, known), default=None)}

    def _model(self, name: str) -> Model:
        roster = self._roster
        if model := roster.models.get(name):
            return model
        unheard = [m for m in roster.members.values() if not m.names and not m.is_leaving]
        if unheard and (
            not roster.models or any(m.replica.state is State.STARTING for m in unheard)
        ):
            message = "The engines have not been reached yet. Try again shortly."
            raise Problem(503, "no_replica", message, retry_after_s=1)
        message = f"No model is named {quote(name)}. {suggest(name, roster.models)}"
        raise Problem(404, "model_not_found", message, param="model")

    def _holder(
        self, response_id: str, caller: bytes, model: str | None = None
    ) -> tuple[Member, str]:
        """Another key's response is not found, just as one that never was."""
        holder = self._responses.get(response_id)
        member = self._roster.members.get(holder.replica) if holder else None
        if holder is None or member is None or holder.caller != caller:
            message = f"No replica is known to hold the response {quote(response_id)}. Start anew."
            param = "previous_response_id" if model else None
            raise Problem(404, "response_not_found", message, param=param)
        if model is not None and model not in member.names:
            message = (
                f"That response is held by a replica of {quote(holder.model)}. Use that model."
            )
            raise Problem(400, "invalid_request", message, param="model")
        self._responses.move_to_end(response_id)
        return member, holder.model

    def _remember(self, model: str, caller: bytes, response_id: str, member: Member) -> None:
        if len(response_id) <= _MAX_ID_LENGTH:
            self._responses.setdefault(response_id, _Holder(member.name, model, caller))
            if len(self._responses) > MAX_HELD_RESPONSES:
                self._responses.popitem(last=False)

    async def _exchange(
        self, visit: Visit, call: Call, model: Model, needs: set[str]
    ) -> web.StreamResponse:
        record = visit.record
        record.model, record.stream = call.model, call.streamed
        request = Request(
            call.model,
            model.tokens.estimate(call.text_bytes),
            call.blocks,
            call.max_output_tokens,
            streamed=call.streamed,
            quiet=not call.streamed or call.has_tools,
            needs=frozenset(needs),
        )
        remember = (
            partial(self._remember, call.model, visit.caller) if call.route == RESPONSES else None
        )
        exchange = Exchange(
            self._roster, visit.http, call, request, record, visit.headers, remember
        )
        try:
            return await exchange.run()
        except Problem as problem:
            record.outcome = Outcome.of_status(problem.status)
            raise
        finally:
            self._account(visit, call, model, exchange)

    def _account(self, visit: Visit, call: Call, model: Model, exchange: Exchange) -> None:
        record, usage, now = visit.record, exchange.usage, self._roster.dispatcher.now()
        record.duration_ms = milliseconds(now - visit.arrived_at)
        first_token_at = exchange.first_token_at
        if first_token_at is not None:
            record.ttft_ms = milliseconds(first_token_at - visit.arrived_at)
        output_tokens = usage.output_tokens or exchange.streamed_tokens
        is_completed = record.outcome is Outcome.COMPLETED
        # Without text it is a look at an earlier answer, whose usage has been counted already.
        if is_completed and exchange.member and call.text_bytes:
            record.input_tokens, record.output_tokens, record.cached_tokens = astuple(usage)
            if first_token_at is not None and output_tokens > call.choices:
                gaps = output_tokens / call.choices - 1
                record.tpot_ms = milliseconds((now - first_token_at) / gaps)
            exchange.member.meters.completed.append(record)
            if usage.input_tokens and call.previous_response_id is None:
                model.tokens.learn(call.text_bytes, usage.input_tokens)
        if self._recorder.is_on and call.text_bytes and record.outcome is not Outcome.INVALID:
            input_tokens = usage.input_tokens or model.tokens.estimate(call.text_bytes)
            is_cut_short = record.outcome in (Outcome.REJECTED, Outcome.FAILED)
            length = None if is_cut_short else output_tokens or None
            self._recorder.add(
                record, call, input_tokens, 0 if call.route == EMBEDDINGS else length
            )

        pool = (exchange.member or model.members[0]).pool
        if (
            pool.slo
            and call.streamed
            and record.outcome not in (Outcome.INVALID, Outcome.CANCELLED)
        ):
            met = (
                is_completed
                and first_token_at is not None
                and pool.slo.is_met(
                    first_token_at - visit.arrived_at,
                    now - first_token_at,
                    usage.input_tokens or model.tokens.estimate(call.text_bytes),
                    output_tokens // call.choices,
                )
            )
            self._metrics.goal[pool.name, met] += 1


def _unsupported(call: Call, model: Model) -> Problem:
    is_split = any(member.pool.role != "both" for member in model.members)
    when = " when prefill is split from decode" if is_split else ""
    message = f"The engine that serves {quote(call.model)} has no {call.route}{when}."
    return Problem(404, "unsupported_route", message)

"""Those who share a fleet: what each may send, and whose turn it is."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import exp, inf

from headway.config import Slo
from headway.scheduler.lengths import LengthModel
from headway.scheduler.request import Request, Usage

_MINUTE_S = 60.0
_MEMORY_S = 5.0  # of who has been served how much
_ACTIVE_S = 30.0
# A replica takes a tenant's request while its time per token is forecast under this share of the
# tightest goal. The gap between the two is the room kept for those who have had less.
_USUAL_SHARE_OF_GOAL = 0.85
_GREEDY_SHARE_OF_GOAL = 0.55
_GREEDY = 1.25  # times the share that its weight gives it
# In prompt tokens: what a token of an answer costs a batching engine.
OUTPUT_TOKEN_COST = 8


@dataclass(frozen=True)
class Terms:
    """What a tenant was promised."""

    weight: float = 1.0
    priority: int = 0  # higher goes first
    slo: Slo | None = None
    input_tokens_per_minute: float | None = None
    output_tokens_per_minute: float | None = None


@dataclass(slots=True)
class _Debt:
    """Tokens spent and not yet earned back. A minute's worth may be spent at once."""

    tokens: float = 0.0
    at: float = 0.0

    def wait_s(self, per_minute: float | None, now: float) -> float:
        if per_minute is None:
            self.tokens = 0.0
            return 0.0
        self.tokens = max(0.0, self.tokens - per_minute * (now - self.at) / _MINUTE_S)
        self.at = now
        return max(0.0, self.tokens / per_minute - 1) * _MINUTE_S


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    terms: Terms = Terms()

    served: float = 0.0  # tokens, a decaying sum
    starts: float = 0.0  # requests, the same
    waiting: int = 0
    seen_at: float = -inf
    shed_at: float = -inf
    share_of_goal: float = _USUAL_SHARE_OF_GOAL
    tightest: Slo | None = None  # of the goals that its requests must not spoil
    inputs: _Debt = field(default_factory=_Debt)
    outputs: _Debt = field(default_factory=_Debt)
    lengths: LengthModel = field(default_factory=LengthModel)

    @property
    def was_shed(self) -> bool:
        """One of its requests has lately waited out its goal."""
        return self.seen_at - self.shed_at < _ACTIVE_S

    @property
    def is_greedy(self) -> bool:
        return self.share_of_goal < _USUAL_SHARE_OF_GOAL

    @property
    def starts_per_s(self) -> float:
        return self.starts / _MEMORY_S

    def charge_output(self, request: Request, tokens_so_far: int) -> None:
        if tokens_so_far > request.charged_output_tokens:
            self.outputs.tokens += tokens_so_far - request.charged_output_tokens
            request.charged_output_tokens = tokens_so_far

    def settle(self, request: Request, usage: Usage) -> None:
        """Replaces what a request was charged by estimate with what its engine counted."""
        self.inputs.tokens += (usage.input_tokens or request.input_tokens) - request.input_tokens
        self.charge_output(request, usage.output_tokens or 0)

    def over_limit_for_s(self, now: float) -> float:
        """How long until it may send again."""
        return max(
            self.inputs.wait_s(self.terms.input_tokens_per_minute, now),
            self.outputs.wait_s(self.terms.output_tokens_per_minute, now),
        )


def review(active: dict[Tenant, None], elapsed_s: float, now: float) -> None:
    """Forgets those who have gone quiet, and marks who must leave room for whom."""
    keep = exp(-elapsed_s / _MEMORY_S)
    for tenant in list(active):
        tenant.served *= keep
        tenant.starts *= keep
        if not tenant.waiting and now - tenant.seen_at > _ACTIVE_S:
            del active[tenant]
    if not active:
        return
    top = max(tenant.terms.priority for tenant in active)
    peers = [tenant for tenant in active if tenant.terms.priority == top]
    fair = sum(tenant.served for tenant in peers) / sum(tenant.terms.weight for tenant in peers)
    goals = [tenant.terms.slo for tenant in active if tenant.terms.slo]
    tightest = Slo(
        ttft_s=min((goal.ttft_s for goal in goals if goal.ttft_s), default=None),
        tpot_s=min((goal.tpot_s for goal in goals if goal.tpot_s), default=None),
    )
    for tenant in active:
        terms = tenant.terms
        is_greedy = terms.priority < top or tenant.served > _GREEDY * fair * terms.weight
        tenant.share_of_goal = _GREEDY_SHARE_OF_GOAL if is_greedy else _USUAL_SHARE_OF_GOAL
        tenant.tightest = tightest

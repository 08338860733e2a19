"""Stages that say who may wait, and who of those goes first."""

from collections import Counter

from headway.scheduler.actions import Refusal
from headway.scheduler.request import Request
from headway.scheduler.stages import PATIENT_SHARE, Line, TurnedAway
from headway.scheduler.tenants import OUTPUT_TOKEN_COST, Tenant

# A request's turn comes when it has waited in proportion to this power of its cost.
_PREFERENCE = 3
_MOMENT_S = 0.05  # so that those who came in one burst differ by their cost alone


def bounded_queue(request: Request, line: Line) -> TurnedAway | None:
    """When it is full, the tenant with the least claim to a place gives one up."""
    if len(line.waiting) < line.limits.queue:
        return None
    if request.tenant:
        last = next(reversed(line.waiting), request)
        if last.tenant and _claim(last.tenant, 0) < _claim(request.tenant, 1):
            return TurnedAway(last, Refusal.QUEUE_FULL)
    return TurnedAway(request, Refusal.QUEUE_FULL)


def _claim(tenant: Tenant, more: int) -> tuple[int, float]:
    return tenant.terms.priority, -(tenant.waiting + more) / tenant.terms.weight


def in_time_for_goal(request: Request, line: Line) -> TurnedAway | None:
    """Refuses a tenant's request at once if its tenant's queue is longer than its goal allows."""
    tenant, limit_s = request.tenant, request.ttft_limit_s
    if tenant and limit_s and tenant.was_shed and tenant.waiting > limit_s * tenant.starts_per_s:
        return TurnedAway(request, Refusal.OVERLOADED)
    return None


def short_first(requests: list[Request], line: Line) -> list[Request]:
    """The cheapest first, while waiting raises each in turn. Any that is overdue leads.

    A prefix that is not cached is paid for by all who wait for it, so a large cluster's first
    request goes early. A task's second request at once counts as twice the cost, and so on.
    """
    if not line.replicas:
        return requests
    now, overdue_s = line.now, line.limits.queue_time_s * PATIENT_SHARE
    per_output = _output_cost(line)

    def rank(request: Request) -> float:
        if (waited_s := now - request.arrived_at) > overdue_s or request.attempts:
            return -waited_s
        cost = request.input_tokens * (1 - request.cached_share)
        if request.cached_share < 0.5:
            cost *= 0.5 + 0.5 / line.cluster_size(request)
        cost = (cost + per_output * request.expected_output_tokens) * request.place_in_task
        return float(cost**_PREFERENCE / (waited_s + _MOMENT_S))

    return sorted(requests, key=rank)


def _output_cost(line: Line) -> float:
    """What a token of an answer takes of a replica's time, in prompt tokens."""
    replica = line.replicas[0]
    answering = max(1, len(replica.reservations) - replica.unstarted)
    return replica.step_s / answering / replica.speed.prefill_s


def by_share(requests: list[Request], _: Line) -> list[Request]:
    """Higher priorities first. Equals take turns, in which each is served by its weight."""
    if not any(request.tenant for request in requests):
        return requests
    ahead: Counter[Tenant] = Counter()

    def rank(request: Request) -> tuple[int, float]:
        if not (tenant := request.tenant):
            return 0, 0.0
        before = ahead[tenant]
        ahead[tenant] += request.input_tokens
        ahead[tenant] += round(OUTPUT_TOKEN_COST * request.expected_output_tokens)
        return -tenant.terms.priority, (tenant.served + before) / tenant.terms.weight

    return sorted(requests, key=rank)

"""Phrases that the notes, the table and the report share."""

import math
from collections.abc import Iterable, Sequence

from headway.planner.question import Candidate, Part, Question
from headway.planner.result import Plan, PlannedPool
from headway.report.table import figure

BEST = {
    "cost": "The cheapest fleet",
    "energy": "The fleet of least energy",
    "gpus": "The smallest fleet",
}


def hardware(parts: Iterable[Part | PlannedPool]) -> str:
    """`8 x H100`."""
    counts: dict[str, int] = {}
    for part in parts:
        gpu = part.layout.gpu if isinstance(part, Part) else part.gpu
        counts[gpu] = counts.get(gpu, 0) + part.gpus
    return " + ".join(f"{count:,} x {gpu}" for gpu, count in counts.items())


def names(plans: Sequence[Plan]) -> list[str]:
    """With the precision, where that tells them apart."""
    differ = len({plan.pools[0].precision for plan in plans}) > 1
    return [hardware(plan.pools) + f" in {plan.pools[0].precision}" * differ for plan in plans]


def traffic(question: Question) -> str:
    speed = "" if question.speedup == 1 else f", replayed at {question.speedup:g}x"
    return question.workload.name + speed


def fleet(candidate: Candidate) -> str:
    """`8 x H100 (4 replicas, TP 2)`."""
    pools = (f"{_replicas(n, role)}, {spread(k.tp, k.gpus)}" for k, n, role in candidate)
    return f"{hardware(candidate)} ({'; '.join(pools)})"


def spread(tp: int, gpus: int) -> str:
    return f"TP {tp}" if gpus == tp else f"TP {tp}, PP {gpus // tp}"


def pool(one: PlannedPool) -> str:
    each = one.gpus // one.replicas
    return f"{_replicas(one.replicas, one.role)} of {each} x {one.gpu}"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "no price"
    return f"${usd:,.0f}" if usd >= 100 else f"${usd:,.2f}" if usd >= 0.1 else f"${figure(usd)}"


def share(attainment: float) -> str:
    """Rounded down, so that a near miss is never shown as the goal."""
    return f"{math.floor(attainment * 1e4 + 1e-9) / 100:.2f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded_up(seconds: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit - 1e-9) * unit, 9)


def _replicas(count: int, role: str) -> str:
    return counted(count, "replica" if role == "both" else f"{role} replica")

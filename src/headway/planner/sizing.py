"""How many replicas a kind of fleet needs. Each function is a job for one worker."""

import math
from bisect import bisect_left
from collections.abc import Mapping

from headway.planner.ladder import first_to_hold
from headway.planner.question import Candidate, Layout, Part, Score, changed
from headway.planner.trials import Case, Judge, Trial

_LONGEST_WALK = 24


def counts_to_try(judge: Judge, layout: Layout, cutoff: Score) -> range:
    """From the stability bound up to the most that would score under the cutoff."""
    capacity, demand = judge.capacity(layout), judge.demand
    least = capacity.least_replicas(demand)
    most = min(judge.question.most_replicas(layout), max(least, ample_replicas(judge, layout)))
    counts = range(least, most + 1)
    over = bisect_left(counts, cutoff, key=lambda n: judge.least_score((Part(layout, n),)))
    return counts[:over]


def ample_replicas(judge: Judge, layout: Layout) -> int:
    """So many that requests seldom meet. What fails with these is not short of replicas."""
    demand, capacity = judge.demand, judge.capacity(layout)
    likely = capacity.likely_replicas(demand.peak)
    return min(len(demand.asks), math.ceil(6 * likely) + 8 + demand.largest_burst)


def size_pool(judge: Judge, layout: Layout, counts: range) -> Trial | None:
    guess = math.ceil(judge.capacity(layout).likely_replicas(judge.demand.peak))
    if counts[-1] <= 1.5 * guess:  # one failure there settles it
        guess = counts[-1]
    return first_to_hold(judge, lambda n: Case((Part(layout, n),)), counts[0], counts[-1], guess)


def size_mix(judge: Judge, kinds: Mapping[Layout, float], cutoff: Score) -> Trial | None:
    from headway.planner.mixing import mixed_candidates  # numpy is slow to import

    candidates = mixed_candidates(judge, kinds, cutoff)
    last = len(candidates) - 1
    found = first_to_hold(judge, lambda rung: Case(candidates[rung]), 0, last, last)
    return found and trim(judge, found.candidate)


def size_split(judge: Judge, start: Candidate, cutoff: Score) -> Trial | None:
    """Adds prefill replicas while first tokens are late, and decode replicas while answers are."""
    peak, candidate = judge.demand.peak, start
    likely = [max(1, judge.capacity(p.layout).likely_replicas(peak, p.role)) for p in start]
    for _ in range(_LONGEST_WALK):
        if judge.least_score(candidate) >= cutoff or not judge.question.is_in_stock(candidate):
            return None
        if judge.holds(Case(candidate)):
            return trim(judge, candidate)
        prefill, decode = (p.replicas / n for p, n in zip(candidate, likely, strict=True))
        # A full decode pool delays first tokens too, so the prefill pool never runs far ahead.
        place = 0 if judge.screen(Case(candidate)).is_ttft_worse and prefill < 3 * decode else 1
        candidate = changed(candidate, place, max(1, candidate[place].replicas // 8))
    return None


def trim(judge: Judge, candidate: Candidate, *, in_full: bool = False) -> Trial:
    """Of one that holds, until no pool can do with a replica fewer. `in_full` trusts no screen."""
    place = 0
    while place < len(candidate):
        fewer = Case(changed(candidate, place, -1))
        if fewer.candidate and (judge.trial(fewer).holds if in_full else judge.holds(fewer)):
            candidate, place = fewer.candidate, 0
        else:
            place += 1
    return judge.trial(Case(candidate))


def settle(judge: Judge, candidate: Candidate) -> Trial | None:
    """The fleet to buy: the least that holds, and its spares, shown to hold with those lost."""
    question = judge.question
    fleet = question.with_spares(trim(judge, candidate, in_full=True).candidate)
    for _ in range(_LONGEST_WALK):
        losses = [changed(fleet, place, -question.spare) for place in range(len(fleet))]
        weak = [i for i, left in enumerate(losses) if not judge.trial(Case(left)).holds]
        if not weak and judge.trial(Case(fleet)).holds:
            return judge.trial(Case(fleet))
        fleet = changed(fleet, weak[0] if weak else 0, 1)
        bare = tuple(part._replace(replicas=part.replicas - question.spare) for part in fleet)
        if not question.is_in_stock(bare):
            break
    return None

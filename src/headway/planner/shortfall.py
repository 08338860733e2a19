"""When nothing holds: which limit binds, and the nearest goal that can be met."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from headway.config import Slo
from headway.config.writer import format_duration
from headway.planner import words
from headway.planner.crew import Crew
from headway.planner.demand import ttft_limit_s
from headway.planner.question import UNBOUNDED, Candidate, Layout, Part, Question
from headway.planner.result import Goal, Shortfall
from headway.planner.sizing import ample_replicas, counts_to_try, size_pool
from headway.planner.trials import Case, Judge, Trial, quantile
from headway.simulator import Answer, Ending

_MARGIN = 1.02
_ATTEMPTS = 3
_SHORT_ANSWER_TOKENS = 32


class _Nearest(NamedTuple):
    candidate: Candidate
    attainment: float
    limit: str
    goal: Slo | None  # that it was replayed to hold
    distance: float  # how many times looser that is
    ttft_per_1k_tokens_s: float | None = None  # an allowance that would do instead
    are_short_slow: bool = False  # most of the slow answers are short ones


def without_replay(judge: Judge, layouts: Sequence[Layout]) -> Shortfall | None:
    question, demand = judge.question, judge.demand
    if demand.too_long > demand.allowed_misses:
        share = 1 - demand.too_long / question.workload.requests
        percentile = math.floor(share * 1000) / 10
        advice = f", or ask for less than --percentile {percentile:g}" if percentile > 1 else ""
        is_own = context_tokens(question) != question.shape.max_context
        remedy = "Raise that engine argument" if is_own else "Choose a model with a longer context"
        return Shortfall(
            limit="context",
            message=f"{words.counted(demand.too_long, 'request')} would be refused, being longer "
            f"than the {context_tokens(question):,} tokens that the engine takes. The goal lets "
            f"{demand.allowed_misses:,} miss. {remedy}{advice}.",
        )
    if not layouts:
        where = " or ".join(question.gpus) if question.are_named else "any GPU in the catalogue"
        return Shortfall(
            limit="memory",
            message=f"{question.pool.model} does not fit on {where}"
            f"{' at that --tp' if question.tps else ''}, with room for the longest request of "
            f"{demand.longest_tokens:,} tokens. Allow a lower precision with --precision fp8 or "
            "int4, or more or larger GPUs. `headway estimate` says what would fit.",
        )
    if all(question.most_replicas(layout) < 1 for layout in layouts):
        least = min(layouts, key=lambda layout: layout.gpus)
        spares = f" and {words.counted(question.spare, 'spare')}" if question.spare else ""
        return Shortfall(
            limit="stock",
            message=f"The stock is too small for one replica{spares}. The smallest takes "
            f"{least.gpus} x {least.gpu}. Add GPUs, or allow a lower precision with --precision.",
        )
    return None


def context_tokens(question: Question) -> int | None:
    """The model's, or the user's own limit."""
    return question.longest_allowed or question.shape.max_context


def explain(crew: Crew, layouts: Sequence[Layout]) -> Shortfall | Trial:
    """Replays the most capable fleets. Should one hold after all, it is the plan."""
    judge = crew.judge
    candidates = _most_capable(judge, layouts)
    jobs = ((None, (_nearest, (candidate,))) for candidate in candidates)
    found: list[_Nearest] = [
        n for _, n in crew.run("Finding the nearest goal", len(candidates), jobs)
    ]
    best = min(found, key=lambda near: (near.distance, -near.attainment, repr(near.candidate)))
    if (trial := judge.trials[Case(best.candidate)]).holds:
        return trial
    spares = " with the spares of each pool set aside" if judge.question.spare else ""
    message = (
        f"The most capable fleet tried{spares}, {words.fleet(best.candidate)}, meets the goal for "
        f"{words.share(best.attainment)} of requests."
    )
    if judge.question.stock and (enough := _beyond_stock(crew, layouts)):
        limit = "stock"
        needed = judge.question.with_spares(enough.candidate)
        message = f"The stock is too small: the goal takes {words.fleet(needed)}. {message}"
    else:
        limit = best.limit
        message = f"The {limit.upper()} limit binds. {message}"
    return Shortfall(
        limit=limit,
        message=" ".join([message, *_remedies(judge.question.goal, best)]),
        nearest_goal=_public(best.goal) if best.goal else None,
    )


def _most_capable(judge: Judge, layouts: Sequence[Layout]) -> list[Candidate]:
    question, demand = judge.question, judge.demand
    usable = [layout for layout in layouts if question.most_replicas(layout) > 0]
    hard = demand.hardest[min(demand.allowed_misses, len(demand.hardest) - 1)]

    def count(layout: Layout) -> int:
        return min(question.most_replicas(layout), ample_replicas(judge, layout))

    def slowness(layout: Layout) -> float:
        capacity, goal = judge.capacity(layout), question.goal
        ttft = capacity.ttft_alone_s(hard) / ttft_limit_s(goal, hard.input_tokens)
        return max(ttft, capacity.tpot_alone_s(hard) / (goal.tpot_s or math.inf))

    def shortage(layout: Layout) -> float:
        return judge.capacity(layout).least_replicas(demand) / count(layout)

    def strain(layout: Layout) -> tuple[float, float]:
        return max(slowness(layout), 2 * shortage(layout)), slowness(layout)

    ranked = sorted(usable, key=strain)
    found: list[Candidate] = [(Part(layout, count(layout)),) for layout in ranked[:2]]
    stocked = {layout.gpu: layout for layout in reversed(ranked) if layout.gpu in question.stock}
    if len(stocked) > 1 and question.allows_pools:
        found.append(tuple(Part(layout, count(layout)) for layout in stocked.values()))
    return found


def _beyond_stock(crew: Crew, layouts: Sequence[Layout]) -> Trial | None:
    judge = crew.judge
    possible = [k for k in layouts if not judge.capacity(k).is_hopeless(judge.demand)]
    possible.sort(
        key=lambda k: k.gpus * math.ceil(judge.capacity(k).likely_replicas(judge.demand.peak))
    )
    jobs = [(None, (_size_without_stock, (layout,))) for layout in possible[:2]]
    trials = [trial for _, trial in crew.run("Sizing without the stock", len(jobs), jobs) if trial]
    return min(trials, key=lambda trial: (judge.score(trial), repr(trial.case)), default=None)


def _size_without_stock(judge: Judge, layout: Layout) -> Trial | None:
    free = Judge(replace(judge.question, stock={}), judge.demand)
    counts = counts_to_try(free, layout, UNBOUNDED)
    return size_pool(free, layout, counts) if counts else None


def _nearest(judge: Judge, candidate: Candidate) -> _Nearest:
    goal, case = judge.question.goal, Case(candidate)
    outcome = judge.outcome(case)
    trial = judge.keep(case, outcome)
    if trial.holds:
        return _Nearest(candidate, trial.attainment, "", goal, 1.0)
    answers = outcome.answers
    late = sum(_ttft_ratio(goal, answer) > 1 for answer in answers)
    slow = [a.output_tokens for a in answers if math.inf > _tpot_ratio(goal, a) > 1]
    are_short = 2 * sum(tokens < _SHORT_ANSWER_TOKENS for tokens in slow) > len(slow)
    looser, distance = _loosened(goal, answers)
    for _ in range(_ATTEMPTS):  # the gateway may route by the goal, so the new one is replayed
        if not looser or Judge(judge.question.with_goal(looser), judge.demand).trial(case).holds:
            break
        looser = _scaled(looser, 1.1, 1.1)
    else:
        looser, distance = None, math.inf
    limit = "ttft" if goal.ttft_s and late >= len(slow) else "tpot"
    allowance = _allowance(goal, answers)
    return _Nearest(candidate, trial.attainment, limit, looser, distance, allowance, are_short)


def _loosened(goal: Slo, answers: Sequence[Answer]) -> tuple[Slo | None, float]:
    """One limit if that is enough and no further off than the square of moving both."""
    pairs = [(_ttft_ratio(goal, answer), _tpot_ratio(goal, answer)) for answer in answers]

    def needed(ratio: Callable[[float, float], float]) -> float:
        return _MARGIN * (quantile([ratio(*pair) for pair in pairs], goal.percentile / 100) or 1.0)

    both = needed(max)
    ttft = needed(lambda first, later: first if later <= 1 else math.inf)
    tpot = needed(lambda first, later: later if first <= 1 else math.inf)
    if math.isinf(both):
        return None, math.inf
    if min(ttft, tpot) > both**2:
        # Each limit moves only as far as the requests that are now to meet the goal need.
        kept = [pair for pair in pairs if max(pair) <= both]
        first, later = (_MARGIN * max(ratios) for ratios in zip(*kept, strict=True))
        return _scaled(goal, first, later), both
    return (_scaled(goal, ttft, 1) if ttft < tpot else _scaled(goal, 1, tpot)), both


def _scaled(goal: Slo, ttft: float, tpot: float) -> Slo:
    def times(seconds: float | None, factor: float) -> float | None:
        return words.rounded_up(seconds * factor) if seconds and factor > 1 else seconds

    return replace(goal, ttft_s=times(goal.ttft_s, ttft), tpot_s=times(goal.tpot_s, tpot))


def _ttft_ratio(goal: Slo, answer: Answer) -> float:
    """How many times the TTFT limit it would need, with the allowance as it is."""
    if answer.ending is not Ending.COMPLETED:
        return math.inf
    if not goal.ttft_s:
        return 0.0
    return 1 + (answer.ttft_s - ttft_limit_s(goal, answer.input_tokens)) / goal.ttft_s


def _tpot_ratio(goal: Slo, answer: Answer) -> float:
    if answer.ending is not Ending.COMPLETED:
        return math.inf
    if not goal.tpot_s or answer.output_tokens < 2:
        return 0.0
    return answer.decode_s / (max(answer.output_tokens, goal.tpot_min_tokens) - 1) / goal.tpot_s


def _allowance(goal: Slo, answers: Sequence[Answer]) -> float | None:
    if not goal.ttft_s:
        return None
    each = [
        math.inf if _tpot_ratio(goal, a) > 1 else (a.ttft_s - goal.ttft_s) * 1000 / a.input_tokens
        for a in answers
    ]
    seconds = quantile(each, goal.percentile / 100) or 0.0
    return words.rounded_up(seconds * _MARGIN) if 0 < seconds < goal.ttft_s else None


def _remedies(goal: Slo, near: _Nearest) -> list[str]:
    remedies = []
    if looser := near.goal:
        limits = {"--ttft": looser.ttft_s, "--tpot": looser.tpot_s}
        flags = " ".join(f"{flag} {format_duration(s)}" for flag, s in limits.items() if s)
        remedies.append(f"The nearest goal that it holds is {flags}.")
    if (percentile := math.floor(near.attainment * 1000) / 10) >= 50:
        remedies.append(f"To keep the limits, ask for --percentile {percentile:g}.")
    if seconds := near.ttft_per_1k_tokens_s:
        remedies.append(
            f"Or give long prompts more time: --ttft-per-1k-tokens {format_duration(seconds)}."
        )
    if near.are_short_slow and not goal.tpot_min_tokens:
        remedies.append(
            "Most slow answers are short, and --tpot-min-tokens budgets them as longer."
        )
    return remedies


def _public(goal: Slo) -> Goal:
    ttft_ms, tpot_ms = (s and round(s * 1e3, 6) for s in (goal.ttft_s, goal.tpot_s))
    return Goal(ttft_ms=ttft_ms, tpot_ms=tpot_ms, percentile=goal.percentile)

"""Replays on every core, what is measured of them, and how a table is printed."""

import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import exp, log
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from benchmarks.routing.cases import Case
from headway.scheduler.policies import Policy
from headway.simulator import replay
from headway.simulator.outcome import Ending, Outcome

T = TypeVar("T")
_CAPACITY_STEP = 1.04
_tasks: list[Callable[[], object]] = []


class Table(NamedTuple):
    heads: list[str]
    rows: list[list[str]]
    targets: dict[str, bool]

    def __str__(self) -> str:
        rule = ["---", *["--:"] * (len(self.heads) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (self.heads, rule, *self.rows)]
        verdicts = [f"{'Met' if met else 'MISSED'}: {name}" for name, met in self.targets.items()]
        return "\n".join([*lines, "", *verdicts])


def spread(figures: Sequence[float], form: str) -> str:
    """The mean, and the range over seeds."""
    low, high = format(min(figures), form), format(max(figures), form)
    return format(fmean(figures), form) + (f" ({low} to {high})" if low != high else "")


def in_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The workers are forked, so a task may hold what cannot be pickled."""
    _tasks[:] = tasks
    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(_run_task, range(len(tasks)), chunksize=1)


def _run_task(place: int) -> object:
    return _tasks[place]()


def run(case: Case, policy: Policy) -> Outcome:
    return replay(replace(case.scenario, policy=policy), case.workload)


def completed(case: Case, policy: Policy) -> Outcome:
    """For a mean, which a policy could lower by refusing its slowest requests."""
    outcome = run(case, policy)
    lost = sum(answer.ending is not Ending.COMPLETED for answer in outcome.answers)
    assert not lost, f"{lost} requests of {case.workload.name} were not answered"
    return outcome


def missed(outcome: Outcome, arrivals: set[float] | None = None) -> float:
    """The share that missed the goal, of all requests or of those that came at these times."""
    answers = [a for a in outcome.answers if arrivals is None or a.arrived_at in arrivals]
    return fmean(not answer.is_met for answer in answers)


def mean_ttft_s(outcome: Outcome, first_s: float = float("inf")) -> float:
    return fmean(answer.ttft_s for answer in outcome.answers if answer.arrived_at < first_s)


def hit_rate(outcome: Outcome) -> float:
    answers = outcome.answers
    return sum(a.cached_tokens for a in answers) / sum(a.input_tokens for a in answers)


def task_s(outcome: Outcome) -> float:
    """The mean time from a conversation's first request to its last answer."""
    conversations = outcome.workload.conversations
    pauses_s = sum(call.delay_s for calls in conversations for call in calls[1:])
    return (pauses_s + sum(a.ttft_s + a.decode_s for a in outcome.answers)) / len(conversations)


def short_median_s(outcome: Outcome) -> float:
    """The median latency of the third with the shortest answers."""
    limit = sorted(a.output_tokens for a in outcome.answers)[len(outcome.answers) // 3]
    return median(a.ttft_s + a.decode_s for a in outcome.answers if a.output_tokens <= limit)


def busy_hours(outcome: Outcome) -> float:
    return sum(use.meter.busy_s for use in outcome.pools.values()) / 3600


def capacity(case: Case, policy: Policy, attainment: float, guess: float) -> float:
    """The speedup at which that share meets the goal: bracketed to 4%, then interpolated."""

    def excess(speedup: float) -> float:
        return log((missed(run(case.at(speedup), policy)) + 1e-4) / (1 - attainment))

    near, near_excess = guess, excess(guess)
    step = _CAPACITY_STEP if near_excess <= 0 else 1 / _CAPACITY_STEP
    while ((far_excess := excess(far := near * step)) <= 0) == (near_excess <= 0):
        if not 1e-2 < far / guess < 1e2:
            return far
        near, near_excess, step = far, far_excess, step**2
    while abs(log(far / near)) > 1.01 * log(_CAPACITY_STEP):
        middle_excess = excess(middle := (near * far) ** 0.5)
        if (middle_excess <= 0) == (near_excess <= 0):
            near, near_excess = middle, middle_excess
        else:
            far, far_excess = middle, middle_excess
    return near * exp(log(far / near) * near_excess / (near_excess - far_excess))

"""Finding the first of a series of cases that holds, with few replays of the whole."""

from bisect import bisect_left
from collections.abc import Callable

from headway.planner.trials import Case, Judge, Trial

_NEAR = 3


def first_to_hold(
    judge: Judge, case_at: Callable[[int], Case], low: int, high: int, guess: int
) -> Trial | None:
    """Of the cases from `low` to `high`, each of which is taken to be easier than the last."""
    unrefuted = _lowest(lambda rung: judge.may_hold(case_at(rung)), low, high, guess)
    if unrefuted is None:
        return None

    def holds(rung: int) -> bool:
        return judge.holds(case_at(rung))

    near = min(high, unrefuted + _NEAR)
    found = _lowest(holds, unrefuted, near, unrefuted)
    if found is None and near < high:  # misses are spread thin, so the screen said little
        if case_at(high) in judge.trials and holds(high):
            found = near + 1 + bisect_left(range(near + 1, high), True, key=holds)
        elif holds(high):
            found = _lowest(holds, near + 1, high, near + 1 + _NEAR)
    return None if found is None else judge.trial(case_at(found))


def _lowest(passes: Callable[[int], bool], low: int, high: int, guess: int) -> int | None:
    """Strides double away from the guess until the answer is bracketed, which is then halved."""
    failed, passed = low - 1, high + 1
    rung, stride = min(max(guess, low), high), 1
    while passed - failed > 1:
        if passes(rung):
            passed = rung
        else:
            failed = rung
        if failed >= low and passed <= high:
            rung = (failed + passed) // 2
        else:
            rung = max(low, rung - stride) if rung == passed else min(high, rung + stride)
            stride *= 2
    return passed if passed <= high else None

"""Notes on a table that could be read, but may not be the traffic that its user takes it for."""

from collections.abc import Iterator, Sequence
from operator import sub

from headway.errors import quote
from headway.workload.cells import Column, label, read_plain_numbers
from headway.workload.model import Call

_BUNCHED_FROM = 3  # requests to each distinct time
_LULL_FROM_REQUESTS = 30


def about(
    calls: Sequence[Call], totals: Sequence[int], models: Column | None, tallies: Column | None
) -> Iterator[str]:
    """`calls` are in order of time. `tallies` is a column that counts requests."""
    if tallies and max(read_plain_numbers(tallies) or [0]) > 1:
        yield (
            f"Each row is read as one request, though {quote(tallies.name)} suggests that it sums "
            "many. For such totals, use --rate, --input-tokens and --output-tokens instead."
        )
    if totals:
        lines = ", ".join(map(str, totals[:10])) + (", ..." if len(totals) > 10 else "")
        yield f"Left out as totals, by their label: line {lines}."
    yield from _of_times([call.delay_s for call in calls])
    names = sorted(set(map(label, set(map(str, filter(None, models.cells)))))) if models else []
    if len(names) > 1:
        listed = ", ".join(map(quote, names[:5])) + (", ..." if len(names) > 5 else "")
        yield (
            f"Requests for {len(names):,} models are mixed ({listed}). --where model=NAME keeps "
            "one."
        )


def _of_times(seconds: list[float]) -> Iterator[str]:
    if len(seconds) < _BUNCHED_FROM:
        return
    gaps_s = list(map(sub, seconds[1:], seconds))
    distinct = len(seconds) - gaps_s.count(0.0)
    if len(seconds) >= _BUNCHED_FROM * distinct:
        yield (
            f"The {len(seconds):,} requests have only {distinct:,} distinct times. They arrive in "
            "bunches, which makes queues longer than finer times would."
        )
    if distinct >= _LULL_FROM_REQUESTS and (lull_s := max(gaps_s)) > seconds[-1] / 2:
        from_s = seconds[gaps_s.index(lull_s)]
        yield (
            f"Nothing arrives from {from_s:,.0f}s to {from_s + lull_s:,.0f}s, which is most of "
            "the trace, and lowers its mean rate. Check the times, or use --skip or --duration."
        )

"""A workload's requests and tokens over time, as charts."""

from markupsafe import Markup

from headway.report.charts import Axis, Point, Rule, Series, chart
from headway.report.table import figure
from headway.workload import Workload

_MOST_BINS = 90
_REQUESTS_PER_BIN = 25
_UNITS = (("Days", 86400), ("Hours", 3600), ("Minutes", 60), ("Seconds", 1))


def traffic_charts(workload: Workload) -> Markup:
    times_s = list(workload.nominal_times_s())
    span_s = max(1.0, *times_s)
    bins = min(_MOST_BINS, max(2, len(times_s) // _REQUESTS_PER_BIN))
    requests, tokens, bin_s = [0] * bins, [0] * bins, span_s / bins
    for at_s, call in zip(times_s, workload.calls(), strict=True):
        place = min(bins - 1, int(at_s / bin_s))
        requests[place] += 1
        tokens[place] += call.input_tokens + call.output_tokens
    unit, unit_s = next((pair for pair in _UNITS if span_s >= 3 * pair[1]), _UNITS[-1])

    def one(title: str, what: str, sums: list[int]) -> Markup:
        points = [Point((i + 0.5) * bin_s / unit_s, sums[i] / bin_s) for i in range(bins)]
        mean = sum(sums) / span_s
        across, up = Axis(f"{unit} from the start", low=0), Axis(what, _short, low=0)
        rules = [Rule(mean, f"Mean {figure(mean)}")]
        return chart(title, across, up, [Series(title, points, is_area=True)], rules)

    return one("Requests", "a second", requests) + one("Tokens", "a second, in and out", tokens)


def _short(count: float) -> str:
    return (
        f"{count / 1e6:g}M"
        if count >= 1e6
        else f"{count / 1e3:g}k"
        if count >= 1e3
        else f"{count:g}"
    )

"""Line and point charts as inline SVG. The page's style sheet gives them their colours."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from markupsafe import Markup

_HEIGHT = 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 22, 14, 42
_COLOURS = 6


def _plain(value: float) -> str:
    return f"{value:,.10g}"


@dataclass(frozen=True)
class Axis:
    """It covers the data, and also `low` and `high` if they are given."""

    label: str
    text: Callable[[float], str] = _plain
    low: float | None = None
    high: float | None = None
    is_log: bool = False


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""  # drawn beside it
    tip: str = ""  # shown on hovering
    is_hollow: bool = False
    is_ringed: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    is_area: bool = False  # filled down to the axis, with no marks


@dataclass(frozen=True)
class Rule:
    """A level to compare with, such as a limit."""

    y: float
    label: str


class _Scale:
    def __init__(self, axis: Axis, data: list[float], start: float, end: float) -> None:
        data = [*data, *(edge for edge in (axis.low, axis.high) if edge is not None)]
        self._map: Callable[[float], float] = math.log10 if axis.is_log else float
        low, high = min(data), max(data)
        self.ticks = _log_ticks(low, high) if axis.is_log else _ticks(low, high)
        self._low, self._high = self._map(self.ticks[0]), self._map(self.ticks[-1])
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (self._map(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)


def chart(
    title: str,
    x: Axis,
    y: Axis,
    series: Sequence[Series],
    rules: Sequence[Rule] = (),
    *,
    width: int = 440,
) -> Markup:
    """Empty if there are no points. On a log axis, values must be above zero."""
    points = [point for one in series for point in one.points]
    if not points:
        return Markup()
    right, bottom = width - _RIGHT, _HEIGHT - _BOTTOM
    at_x = _Scale(x, [point.x for point in points], _LEFT, right)
    at_y = _Scale(y, [*(point.y for point in points), *(rule.y for rule in rules)], bottom, _TOP)
    marks = []
    for tick in at_y.ticks:
        marks.append(_tag("line", "grid", x1=_LEFT, x2=right, y1=at_y(tick), y2=at_y(tick)))
        marks.append(_tag("text", "end", y.text(tick), x=_LEFT - 8, y=at_y(tick) + 4))
    marks += [_tag("text", "middle", x.text(t), x=at_x(t), y=bottom + 18) for t in at_x.ticks]
    marks.append(_tag("text", "middle", x.label, x=(_LEFT + right) / 2, y=_HEIGHT - 4))
    for number, one in reversed(list(enumerate(series))):  # the first is drawn on top
        drawn = Markup().join(_series(one, at_x, at_y, bottom))
        marks.append(_tag("g", f"series c{number % _COLOURS}", drawn))
    for rule in rules:
        level = at_y(rule.y)
        marks.append(_tag("line", "rule", x1=_LEFT, x2=right, y1=level, y2=level))
        text_y = level + 14 if level < _TOP + 20 else level - 5
        marks.append(_tag("text", "end rule", rule.label, x=right, y=text_y))
    return Markup(
        '<figure><figcaption><b>{title}</b> {unit}</figcaption><svg viewBox="0 0 {width} {height}" '
        'role="img" aria-label="{title}, against {x}">{marks}</svg></figure>'
    ).format(
        title=title,
        unit=y.label,
        x=x.label,
        width=width,
        height=_HEIGHT,
        marks=Markup().join(marks),
    )


def legend(names: Sequence[str]) -> Markup:
    """For series in this order."""
    keys = (_tag("li", f"c{number % _COLOURS}", name) for number, name in enumerate(names))
    return _tag("ul", "legend", Markup().join(keys))


def _series(one: Series, at_x: _Scale, at_y: _Scale, bottom: int) -> Iterator[Markup]:
    places = [(at_x(point.x), at_y(point.y)) for point in one.points]
    line = " ".join(f"{x},{y}" for x, y in places)
    if one.is_area and places:
        yield _tag("polygon", "", points=f"{places[0][0]},{bottom} {line} {places[-1][0]},{bottom}")
    yield _tag("polyline", "", points=line)
    for point, (x, y) in zip(() if one.is_area else one.points, places, strict=False):
        if point.is_ringed:
            yield _tag("circle", "ring", cx=x, cy=y, r=9)
        tip = _tag("title", "", point.tip) if point.tip else ""
        yield _tag("circle", "hollow" if point.is_hollow else "", tip, cx=x, cy=y, r=4.5)
        if point.label:
            # Below and to the left, where a falling line is not.
            yield _tag("text", "end" if x > _LEFT + 80 else "", point.label, x=x + 2, y=y + 24)


def _tag(name: str, style: str, content: str = "", **attributes: object) -> Markup:
    pairs = {"class": style, **attributes} if style else attributes
    text = Markup().join(Markup(' {}="{}"').format(*pair) for pair in pairs.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, text, content)


def _ticks(low: float, high: float) -> list[float]:
    if low == high:
        low, high = (0.0, 1.0) if not low else (low - abs(low) / 2, high + abs(high) / 2)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size * 5.5 >= high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [round(number * step, 12) for number in range(first, max(last, first + 1) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    sizes = (1, 2, 5) if high / low < 60 else (1,)
    rising = (size * 10.0**power for power in count(math.floor(math.log10(low))) for size in sizes)
    ticks = list(takewhile(lambda tick: tick <= high * 10.01, rising))
    first = max(place for place, tick in enumerate(ticks) if tick <= low or not place)
    last = next(place for place, tick in enumerate(ticks) if tick >= high and place > first)
    return ticks[first : last + 1]

"""Seconds from a column of times: dates in their many forms, or numbers in some unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import NamedTuple

from headway.errors import InputError, quote
from headway.workload.cells import Column, read_numbers, read_plain_numbers, tidy
from headway.workload.columns import Hints, parse_time_unit, unit_in_name

DATE_ORDERS = ("dmy", "mdy", "ymd")
_DAY_S = 86400
_MAX_SPAN_S = 3660 * _DAY_S
# Unix times from late 2017 to 2039. The range is narrow so that an uptime seldom passes for one.
_UNIX_S = (1.5e9, 2.2e9)
_UNIX_UNITS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# For dates with none: the years of January to June, and of July to December. 2004 is a leap year.
_YEARS = ((2003, 2003), (2003, 2002), (2004, 2004), (2004, 2003))
_DATE_LIKE = re.compile(rf"\d:\d|\d[-/]\d+[-/]\d|\d\.\d\d?\.\d|\dt\d|{'|'.join(_MONTHS)}")
_COMPACT = re.compile(r"20[1-3]\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){2}")  # 20250131140509
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"(?:^|(?<=[ t_,])|(?<=\d{4}:))(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[ap])\.?m\b\.?)?"
    r" ?(?P<zone>[a-z]{1,5}\b)?"
    r" ?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?: (?:utc|[a-z]{2,3}t))?)?(?=$|[ \]])"
)
_WITH_UNIT = re.compile(r"(.*[\d.]) ?([^\W\d_]+)")
_NOT_A_TIME = "not a time. Write it as 2025-01-31 14:05:09.250, or remove the row."


class Times(NamedTuple):
    seconds: list[float]  # from any start
    note: str | None = None


def read_times(column: Column, label: str, hints: Hints, format_unit_s: float | None) -> Times:
    """`format_unit_s` is the unit that the trace's format prescribes, if it is a known one."""
    if all(map(_COMPACT.fullmatch, map(str, column.cells))) and not hints.time_unit_s:
        column = column._replace(cells=[f"{str(c)[:8]}T{str(c)[8:]}" for c in column.cells])
    if _DATE_LIKE.search(tidy(column.cells[0])):
        times = Times(_read_iso(column) or _read_dates(column, hints.date_order))
    else:
        times = _read_amounts(column, hints.time_unit_s or unit_in_name(label), format_unit_s)
    seconds = times.seconds
    if not max(seconds) - min(seconds) <= _MAX_SPAN_S:
        middle = sorted(seconds)[len(seconds) // 2]
        row = max(range(len(seconds)), key=lambda row: abs(seconds[row] - middle))
        raise column.error(row, "years from the others. Correct the row, or check --time-unit.")
    return times


def _read_amounts(column: Column, unit_s: float | None, format_unit_s: float | None) -> Times:
    numbers = read_plain_numbers(column)
    if numbers is None:
        texts = list(map(tidy, column.cells))
        if _WITH_UNIT.fullmatch(texts[0]):
            return Times(_read_with_units(column, texts))
        numbers = read_numbers(column, texts, "a time")
    note = None
    if unit_s is None:
        middle = sorted(numbers)[len(numbers) // 2]
        for name, scale in _UNIX_UNITS.items():
            if _UNIX_S[0] <= middle * scale <= _UNIX_S[1]:
                unit_s, note = scale, f"{quote(column.name)} was read as Unix time in {name}."
    unit_s = unit_s or format_unit_s
    start, span = min(numbers), max(numbers) - min(numbers)
    if unit_s is None and span:
        raise InputError(
            f"{column.source}: the unit of {quote(column.name)} cannot be told. It spans "
            f"{span:,.10g}. Give --time-unit s, ms, us, ns, min, h or d."
        )
    return Times([(number - start) * (unit_s or 0.0) for number in numbers], note)


def _read_with_units(column: Column, texts: Sequence[str]) -> list[float]:
    amounts, units_s = [], []
    for row, text in enumerate(texts):
        match = _WITH_UNIT.fullmatch(text)
        try:
            units_s.append(parse_time_unit(match[2] if match else ""))
        except ValueError:
            raise column.error(row, "not a time with its unit. Correct the row.") from None
        amounts.append(match[1] if match else "")
    numbers = read_numbers(column, amounts, "a time")
    return [number * unit_s for number, unit_s in zip(numbers, units_s, strict=True)]


def _read_iso(column: Column) -> list[float] | None:
    with suppress(ValueError, TypeError):
        moments = list(map(datetime.fromisoformat, column.cells))
        start = moments[0]
        return [(moment - start).total_seconds() for moment in moments]
    return None


def _read_dates(column: Column, order: str | None) -> list[float]:
    days, clocks_s = [], []
    first_zone = None
    for row, cell in enumerate(column.cells):
        text = tidy(cell)
        clock = _CLOCK.search(text)
        day = f"{text[: clock.start()]} {text[clock.end() :]}".strip() if clock else text
        if not clock or not (day or clock["second"]):  # 14:05 alone could be minutes and seconds
            raise column.error(row, _NOT_A_TIME)
        if day and int(clock["hour"]) > (12 if clock["half"] else 23):
            raise column.error(row, _NOT_A_TIME)
        # A zone's name is no help, but it does no harm while every row has the same one.
        zone = "utc" if clock["sign"] or clock["zone"] in ("z", "gmt") else clock["zone"] or ""
        first_zone = zone if first_zone is None else first_zone
        if zone != first_zone:
            raise column.error(
                row, "in another zone than the first row. Give every row an offset, such as +01:00."
            )
        days.append(day)
        clocks_s.append(_clock_s(clock))
    if any(days):
        ordinals = _read_days(column, days, order)
        return [ordinals[day] * _DAY_S + s for day, s in zip(days, clocks_s, strict=True)]
    for row in range(1, len(clocks_s)):
        if clocks_s[row - 1] - clocks_s[row] > _DAY_S / 2:
            raise column.error(row, "which could be on the next day or not. Add the dates.")
    return clocks_s


def _clock_s(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "p")
    offset_s = int(clock["hours"] or 0) * 3600 + int(clock["minutes"] or 0) * 60
    seconds = float((clock["second"] or "0").replace(",", "."))
    local_s = hour * 3600 + int(clock["minute"]) * 60 + seconds
    return local_s + offset_s if clock["sign"] == "-" else local_s - offset_s


def _read_days(column: Column, days: list[str], order: str | None) -> dict[str, int]:
    """Each day's distance from the first. Only distances matter, so 01/02/2025 needs no
    explaining unless two orders that fit every row would put the rows differently."""
    distinct = list(dict.fromkeys(days))
    readings = [_nearest_ordinals(distinct, one) for one in ([order] if order else DATE_ORDERS)]
    complete = [[o - r[0] for o in r] for r in readings if len(r) == len(distinct)]
    if not complete:
        raise column.error(days.index(distinct[max(map(len, readings))]), _NOT_A_TIME)
    for place, day in enumerate(distinct):
        if len({reading[place] for reading in complete}) > 1:
            raise column.error(
                days.index(day),
                "and the order of day and month cannot be told. Give --date-order dmy, mdy or ymd.",
            )
    return dict(zip(distinct, complete[0], strict=True))


def _nearest_ordinals(days: list[str], order: str) -> list[int]:
    """Dates with no year, as syslog writes them, get the years that put them closest together."""
    readings = [_ordinals(days, order, years) for years in _YEARS]
    return min(readings, key=lambda r: (-len(r), max(r, default=0) - min(r, default=0)))


def _ordinals(days: list[str], order: str, years: tuple[int, int]) -> list[int]:
    """Up to the first that is no date in that order."""
    ordinals = []
    with suppress(ValueError, OverflowError):
        for day in days:
            ordinals.append(_date(day, order, years).toordinal())
    return ordinals


def _date(text: str, order: str, years: tuple[int, int]) -> date:
    numbers = re.findall(r"\d+", text)
    words = re.findall(r"[a-z]{3,}", _WEEKDAY.sub("", text))
    if len(numbers) == 1 and len(numbers[0]) == 8:
        return date.fromisoformat(numbers[0])
    if numbers and len(numbers[0]) == 4:
        order = "ymd"
    parts = {}
    if words:
        parts["m"], order = _MONTHS.index(words[0][:3]) + 1, order.replace("m", "")
        if len(numbers) == 1:
            numbers, order = [*numbers, str(years[parts["m"] > 6])], "dy"
    written = dict(zip(order, numbers, strict=True))
    if len(written["y"]) not in (2, 4):
        raise ValueError("not a year")
    parts |= {part: int(digits) for part, digits in written.items()}
    return date(parts["y"] + 2000 * (parts["y"] < 100), parts["m"], parts["d"])

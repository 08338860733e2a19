"""Which column holds what, told from the names that people and tools give them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from headway.errors import InputError, quote, suggest
from headway.units import parse_duration


class Hints(Struct, frozen=True, kw_only=True):
    """What a user says of a trace, where it cannot be told. Each overrides what would be."""

    time_column: str | None = None
    input_column: str | None = None
    output_column: str | None = None
    time_unit_s: float | None = None
    date_order: str | None = None  # "dmy", "mdy" or "ymd"
    block_tokens: int | None = None
    where: tuple[tuple[str, str], ...] = ()  # columns, and the value that a row must have in each


class _Role(NamedTuple):
    what: str
    flag: str
    patterns: tuple[str, ...]  # for squashed names, the surest first


def _lengths(what: str, flag: str, words: str, short: str, vendors: str) -> _Role:
    """`vendors` are the names in the replies of Ollama and Gemini."""
    measure = "(tokens?|toks?|len|length|seqlen|sequencelength)(count|length|(in)?tokens)?"
    sure = f"(usage)?(num|numberof|n|total)?({words}){measure}|tokens?({words})|{short}"
    return _Role(what, flag, (sure, vendors, words))


_TIME = _Role(
    "the time",
    "--time-column",
    (
        "(request)?(arrival|arrived|received|submit|submitted)(time|timestamp|at|ts)?",
        "(request)?(start|started)(time|timestamp|at|ts)?|requesttimestamp",
        "(unix|epoch)?timestamp|datetime|timegenerated|eventtime|created(at)?",
        "(unix|epoch)?time|ts|t|epoch|offset",
        "date|requesttime",
        "createtime|(time(stamp)?|ts)(unix|epoch)",
    ),
)
_INPUT = _lengths(
    "input tokens",
    "--input-column",
    "input|prompt|context|request|prefill|in",
    "isl",
    "promptevalcount",
)
_OUTPUT = _lengths(
    "output tokens",
    "--output-column",
    "output|completion|generated|generation|gen|response|decode|answer|out",
    "osl",
    "evalcount|candidatestokencount",
)
_ROLES = (_TIME, _INPUT, _OUTPUT)
_NANOSECONDS = ("ns", "nanos", "nanosecond", "nanoseconds")
_SPELLINGS = {"millis": "ms", "micros": "us", "microseconds": "us", "usec": "us", "μs": "us"}


class Columns(NamedTuple):
    """Places in the header."""

    time: int
    input: int
    output: int


def squash(name: str) -> str:
    """A name less its case, spaces and punctuation."""
    return "".join(_words(name))


def parse_time_unit(text: str) -> float:
    """The seconds in one of it."""
    unit = squash(text)
    if unit in _NANOSECONDS:
        return 1e-9
    try:
        if unit.isalpha():
            return parse_duration(f"1{_SPELLINGS.get(unit, unit)}")
    except ValueError:
        pass
    raise ValueError("expected s, ms, us, ns, min, h or d")


def unit_in_name(name: str) -> float | None:
    """The unit in `time_ms`, `Time (s)` or `timestampMs`."""
    try:
        return parse_time_unit("".join(_words(name)[-1:]))
    except ValueError:
        return None


def find(header: Sequence[str], name: str) -> int | None:
    """The column of that name: as written, or else however it is spelt, or else nested."""
    if name in header:
        return header.index(name)
    for names in (header, map(_leaf, header)):
        if squash(name) in (squashed := list(map(squash, names))) and squash(name):
            return squashed.index(squash(name))
    return None


def require(header: Sequence[str], name: str, flag: str, source: str) -> int:
    if (place := _named(header, name)) is None:
        advice = suggest(name, (cell[:40] for cell in header if cell.isprintable()))
        raise InputError(f"{source} has no column {quote(name)}, which {flag} names. {advice}")
    return place


def roles_filled(header: Sequence[str], hints: Hints) -> int:
    """How many of the three columns a row names, were it the header."""
    return sum(
        _named(header, name) is not None if name else bool(_candidates(header, role))
        for role, name in zip(_ROLES, given_columns(hints), strict=True)
    )


def given_columns(hints: Hints) -> tuple[str | None, ...]:
    return hints.time_column, hints.input_column, hints.output_column


def choose_columns(header: Sequence[str], hints: Hints, source: str) -> Columns:
    places, missing = [], []
    for role, name in zip(_ROLES, given_columns(hints), strict=True):
        found = [require(header, name, role.flag, source)] if name else _candidates(header, role)
        if len(found) > 1:
            rivals = " or ".join(f"{quote(header[i])} (column {i + 1})" for i in found[:5])
            raise InputError(f"{source}: {rivals} could hold {role.what}. Choose with {role.flag}.")
        places += found
        if not found:
            missing.append(role)
    if missing:
        names = ", ".join(quote(name[:40]) for name in header[:20])
        raise InputError(
            f"{source}: no column is known to hold {' or '.join(r.what for r in missing)}. It has "
            f"{names or 'none'}. Give the name or number with {', '.join(r.flag for r in missing)}."
        )
    if len(set(places)) < len(places):
        raise InputError(f"{source}: the time and the two lengths need three different columns.")
    return Columns(*places)


def _named(header: Sequence[str], name: str) -> int | None:
    if name.isdecimal() and len(name) < 6:
        return int(name) - 1 if 0 < int(name) <= len(header) else None
    return find(header, name)


def _candidates(header: Sequence[str], role: _Role) -> list[int]:
    names = [_bare(name) if role is _TIME else squash(_leaf(name)) for name in header]
    for pattern in role.patterns:
        if found := [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]:
            return found
    return []


def _bare(name: str) -> str:
    """A time column's name less its unit or zone."""
    words = _words(_leaf(name))
    if len(words) > 1 and (unit_in_name(name) or words[-1] in ("utc", "gmt", "iso", "local")):
        words.pop()
    return "".join(words).removesuffix("in")


def _leaf(name: str) -> str:
    return name.rstrip(". ").rpartition(".")[2]


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:200]))
    return re.findall(r"[^\W_]+", spaced.lower())

"""Numbers from a column of cells. A column is read as a whole, since one cell often settles how
the others are meant: next to `0,5`, `1.250` is over a thousand."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from headway.errors import InputError, quote
from headway.workload.model import MAX_TOKENS
from headway.workload.tables import line_error


def _number_pattern(point: str, group: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group} '\u2019_]\d{{3}})+|\d*"
    return re.compile(rf"([+-]?(?:{whole}))(?:[{point}](\d*))?(e[+-]?\d{{1,3}})?")


_DECIMAL_POINT = _number_pattern(".", ",")
_DECIMAL_COMMA = _number_pattern(",", ".")
_TOKENS = re.compile(r" ?(tokens?|toks?)$")
_MISSING = frozenset({"", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-"})
_FIX = "Correct or remove the row."


class Column(NamedTuple):
    source: str
    name: str
    cells: Sequence[Any]
    lines: Sequence[int]
    separator: str | None

    def error(self, row: int, problem: str) -> InputError:
        cell = self.cells[row]
        shown = "empty" if cell is None or cell == "" else quote(str(cell))
        is_one_line = len(self.lines) > 1 and self.lines[0] == self.lines[-1]
        name = f"{quote(self.name)} of record {row + 1}" if is_one_line else quote(self.name)
        return line_error(self.source, self.lines[row], f"{name} is {shown}, {problem}")


def tidy(cell: Any) -> str:
    """A cell as plain lower-case text: full-width digits and no-break spaces become ordinary."""
    text = unicodedata.normalize("NFKC", str(cell)[:100]).lower()
    return text.replace("\u2212", "-").replace("\u200b", "").strip(" \t\n\0'")


def label(cell: Any) -> str:
    """A cell as a name to compare, such as a model's."""
    return tidy(cell).rstrip(".")


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def read_counts(column: Column) -> list[int]:
    counts = None
    if set(map(type, column.cells)) in ({str}, {int}):
        with suppress(ValueError):
            counts = list(map(int, column.cells))
    if counts is None:
        texts = [_TOKENS.sub("", tidy(cell)) for cell in column.cells]
        counts = list(map(int, read_numbers(column, texts, "a count of tokens", are_whole=True)))
    if min(counts) < 0 or max(counts) > MAX_TOKENS:
        row = next(row for row, value in enumerate(counts) if not 0 <= value <= MAX_TOKENS)
        raise column.error(row, f"not a count of tokens from 0 to {MAX_TOKENS:,}. {_FIX}")
    return counts


def read_plain_numbers(column: Column) -> list[float] | None:
    """The quick way, for a column that a program wrote."""
    if column.separator != ";" and bool not in set(map(type, column.cells)):
        with suppress(ValueError, TypeError, OverflowError):
            numbers = list(map(float, column.cells))
            return numbers if math.isfinite(sum(numbers)) else None
    return None


def read_numbers(
    column: Column, texts: Sequence[str], what: str, are_whole: bool = False
) -> list[float]:
    """`texts` are the cells, tidied and less any unit."""
    readings = [_read(texts, _DECIMAL_POINT, are_whole)]
    if column.separator == ";" or any("," in text for text in texts):
        readings.append(_read(texts, _DECIMAL_COMMA, are_whole))
    complete = [numbers for numbers in readings if len(numbers) == len(texts)]
    if not complete:
        raise column.error(max(map(len, readings)), f"not {what}. {_FIX}")
    if are_whole and any(map(str.isdecimal, texts)):
        return max(complete)  # beside 374, 1.000 or 1,000 is a thousand
    if complete[0] != complete[-1]:
        row = next(row for row, (a, b) in enumerate(zip(*complete, strict=True)) if a != b)
        raise column.error(
            row,
            f"which could be {complete[0][row]:g} or {complete[1][row]:g}. Save the file with "
            "commas between cells, decimal points, and no marks between thousands.",
        )
    return complete[0]


def _read(texts: Sequence[str], pattern: re.Pattern[str], are_whole: bool) -> list[float]:
    """Up to the first that does not fit."""
    numbers = []
    for text in texts:
        match = pattern.fullmatch(text)
        if not match or not (match[1].strip("+-") or match[2]):
            break
        digits = re.sub(r"[^\d-]", "", match[1])
        number = float(f"{digits}.{match[2] or 0}{match[3] or ''}")
        if not math.isfinite(number) or (are_whole and not number.is_integer()):
            break
        numbers.append(number)
    return numbers

"""A table of cells, from CSV or JSON. It comes in blocks of rows, and is read by column."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from headway.errors import InputError
from headway.workload.columns import Columns

BLOCK_ROWS = 500
MAX_COLUMNS = 500
MAX_HEADER_CHARACTERS = 20_000


class Block(NamedTuple):
    lines: Sequence[int]  # one for each row, of which there is at least one
    column: Callable[[int], Sequence[Any]]  # the cells at a place in the header


class Table(NamedTuple):
    source: str
    header: Sequence[str]
    columns: Columns
    blocks: Iterator[Block]
    separator: str | None  # None for JSON
    time_label: str  # the time column's name, and its unit if that has a row of its own
    totals: Sequence[int] = ()  # the lines left out as such, once the blocks have been read


def line_error(source: str, line: int, problem: str) -> InputError:
    return InputError(f"{source}, line {line}: {problem}")

"""A table from CSV, less what people put around one."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from headway.errors import InputError
from headway.workload import columns
from headway.workload.columns import Columns, Hints
from headway.workload.sources import MAX_TRACE_BYTES, Source
from headway.workload.tables import (
    BLOCK_ROWS,
    MAX_COLUMNS,
    MAX_HEADER_CHARACTERS,
    Block,
    Table,
    line_error,
)

_SEPARATORS = ",;\t| "
_MAX_PREAMBLE_LINES = 50
_MAX_PLAIN_COLUMNS = 40
# Not #N/A or ####, which are cells that went wrong. The last is a database shell's count.
_REMARK = re.compile(r"#[\s\d]|//|```|~~~|\(?\d+ rows?(\)$| in set)")
_TOTALS = re.compile(r"[\W_]*+(grand|sub)?[\W_]*+(totals?|sum|mean|average)\W*", re.I)
_BLANK_END = re.compile(r"\n*+\Z")
_LINE = re.compile(r".*\n|.+")


class _Header(NamedTuple):
    roles: int
    names: list[str]
    separator: str
    lines: int  # up to and with the header
    end: int

    @property
    def is_complete(self) -> bool:
        return self.roles == len(Columns._fields)


def has_header(text: str, hints: Hints) -> bool:
    return _find_header(text, hints).is_complete


def _find_header(text: str, hints: Hints) -> _Header:
    """The first row that names all three columns, or else the one that comes nearest."""
    best = _Header(0, [], ",", 0, 0)
    for number, line in enumerate(islice(_LINE.finditer(text), _MAX_PREAMBLE_LINES), 1):
        for separator in _SEPARATORS:
            content = line[0][:MAX_HEADER_CHARACTERS].rstrip("\n")
            if separator == " ":
                content = content.removeprefix("# ")  # as numpy and gnuplot write a header
            [cells] = csv.reader([content], delimiter=separator, skipinitialspace=True)
            names = [cell.strip() for cell in cells[:MAX_COLUMNS]]
            while names and not names[-1]:
                names.pop()
            found = _Header(
                columns.roles_filled(names, hints), names, separator, number, line.end()
            )
            if found.is_complete:
                if _is_numbered(hints) and names[int(hints.input_column or 1) - 1][:1].isdigit():
                    numbers = [f"column {place + 1}" for place in range(len(names))]
                    return found._replace(names=numbers, lines=number - 1, end=line.start())
                return found
            if separator != " " and (found.roles, len(names)) > (best.roles, len(best.names)):
                best = found
    return best


def _is_numbered(hints: Hints) -> bool:
    return all(name and name.isdecimal() for name in columns.given_columns(hints))


def csv_table(source: Source, hints: Hints) -> Table:
    header = _find_header(source.text, hints)
    if not all(name.replace("\t", " ").isprintable() for name in header.names) and not header.roles:
        raise InputError(f"{source.name} is not a text file. Give a trace in CSV or JSON Lines.")
    chosen = columns.choose_columns(header.names, hints, source.name)
    label, totals = header.names[chosen.time], list[int]()
    if blocks := _plain_blocks(source.text, header, chosen.time):
        return Table(source.name, header.names, chosen, blocks, header.separator, label)
    rows = _csv_rows(source, header, chosen, totals)
    first = list(islice(rows, 1))
    if first and not re.search(r"\d", "".join(itemgetter(*chosen)(first[0][1]))):
        label += f" {first.pop()[1][chosen.time]}"  # a row of units
    rest = chain(first, rows)
    blocks = map(_block, iter(lambda: list(islice(rest, BLOCK_ROWS)), []))
    return Table(source.name, header.names, chosen, blocks, header.separator, label, totals)


def _plain_blocks(text: str, header: _Header, time: int) -> Iterator[Block] | None:
    """The quick way, where a program wrote every row: with no quotes, padding or furniture."""
    width, separator = len(header.names), header.separator
    if width > _MAX_PLAIN_COLUMNS or separator == " ":
        return None
    cell = f'[^{separator}"\\n]*+'
    starts = ["[0-9]" if place in (0, time) else "(?! )" for place in range(width)]
    row = re.escape(separator).join(start + cell for start in starts)
    some_rows = re.compile(rf"(?:{row}(?:\n|\Z)){{1,{BLOCK_ROWS}}}+")
    ends = [header.end]
    while match := some_rows.match(text, ends[-1]):
        ends.append(match.end())
    if not _BLANK_END.match(text, ends[-1]):
        return None

    def blocks() -> Iterator[Block]:
        line = header.lines + 1
        for start, end in pairwise(ends):
            cells = text[start:end].rstrip("\n").replace("\n", separator).split(separator)
            lines = range(line, line + len(cells) // width)
            yield Block(lines, partial(_every, cells, width))
            line = lines.stop

    return blocks()


def _every(cells: list[str], width: int, place: int) -> list[str]:
    return cells[place::width]


def _block(batch: list[tuple[int, list[str]]]) -> Block:
    lines, rows = zip(*batch, strict=True)
    return Block(lines, lambda place: list(map(itemgetter(place), rows)))


def _csv_rows(
    source: Source, header: _Header, chosen: Columns, totals: list[int]
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_TRACE_BYTES)  # a log may hold whole prompts
    lines = map(itemgetter(0), _LINE.finditer(source.text, header.end))
    # Strict, since otherwise a quote that is never closed would swallow the rest in silence.
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    width, time, line = len(header.names), chosen.time, header.lines + 1
    try:
        for row in reader:
            if len(row) == width and row[0][:1].isdigit() and row[time][:1].isdigit():
                yield line, row
            elif _is_totals(row):
                if len(row) > time and row[time][:1].isdigit():
                    totals.append(line)  # or a request, for a task that is called "sum"
            elif not _is_furniture(row, header.names, chosen):
                if any(map(str.strip, row[width:])) or len(row) <= max(chosen):
                    raise line_error(
                        source.name,
                        line,
                        f"{len(row)} cells where the header has {width}. Correct the row, and put "
                        f"quotes around any value with {header.separator!r} in it.",
                    )
                yield line, row + [""] * (width - len(row))
            line = header.lines + reader.line_num + 1
    except csv.Error:
        raise line_error(
            source.name, line, "a quote is not closed where its cell ends. Correct the row."
        ) from None


def _is_totals(row: list[str]) -> bool:
    return bool(_TOTALS.fullmatch(next(filter(None, map(str.strip, row)), "")))


def _is_furniture(row: list[str], names: list[str], chosen: Columns) -> bool:
    """An empty row, a rule, a remark, or the header once more."""
    if len(row) > chosen.time and row[chosen.time][:1].isdigit():
        return len(row) == 1 and bool(_REMARK.match(row[0]))
    lengths = (row[place] for place in chosen[1:])
    if chosen.time and len(row) > max(chosen) and all(map(str.isdigit, lengths)):
        return False  # its first cell may be an id, such as #12
    first = next(filter(None, map(str.strip, row)), "")
    return (
        not "".join(row).strip(" \t\xa0-:=+")
        or bool(_REMARK.match(first))
        or (first.startswith("#") and not any(row[1:]))
        or [cell.strip() for cell in row[: len(names)]] == names
    )

"""Records from JSON in its many layouts, each with its line, and a table from those."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec

from headway.errors import InputError
from headway.workload import columns
from headway.workload.columns import Columns, Hints
from headway.workload.csv_tables import has_header
from headway.workload.recording import LINE_START
from headway.workload.sources import Source
from headway.workload.tables import (
    BLOCK_ROWS,
    MAX_COLUMNS,
    MAX_HEADER_CHARACTERS,
    Block,
    Table,
    line_error,
)

_MAX_TORN_LINES = 100
_MAX_SAMPLED_BLOCKS = 100
_MAX_DEPTH = 4
# What may stand between records: as JSON Lines, as an array, or pasted with remarks around them.
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\0]++|(?:#|//|```|~~~).*+)*+")
_RECORD_START = re.compile(r'^[ \t\[]*+\{\s*+"', re.M)

Record = dict[str, Any]
_Path = tuple[str, ...]


def json_start(text: str, hints: Hints) -> int | None:
    """Where the first JSON record begins, if the text is JSON."""
    start = _skip_between(text, 0)
    if text.startswith("{", start):
        return start
    below_title = _RECORD_START.search(text, 0, MAX_HEADER_CHARACTERS)
    if below_title and not has_header(text[: below_title.start()], hints):
        return below_title.start()
    return None


def json_records(source: Source, start: int, torn: list[int]) -> Iterator[tuple[int, Record]]:
    """The torn lines of a recording are passed over, and their numbers put in `torn`."""
    name, text = source
    decode_line, decode_at = msgspec.json.Decoder(dict).decode, json.JSONDecoder().raw_decode
    line, counted = 1, 0
    while (start := _skip_between(text, start)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            record = None
            if not start or text[start - 1] == "\n":
                end = text.find("\n", start) % (len(text) + 1)  # with none, the text's end
                with suppress(msgspec.DecodeError):  # it may span lines, or share this one
                    record = decode_line(text[start:end])
            if record is None:
                record, end = decode_at(text, start)
        except (ValueError, RecursionError) as error:
            end = min(text.find(mark, start + 1) % (len(text) + 1) for mark in ("\n", LINE_START))
            if len(torn) == _MAX_TORN_LINES or not _is_torn(text[start:end], text):
                raise _not_json(name, line, error) from None
            torn.append(line)
        else:
            if not isinstance(record, dict):
                raise line_error(name, line, "expected a JSON object. Correct or remove the line.")
            yield line, record
        start = end


def _skip_between(text: str, start: int) -> int:
    between = _BETWEEN_RECORDS.match(text, start)
    assert between
    return between.end()


def _is_torn(line: str, text: str) -> bool:
    """Whether it is only the start of a recording's line. A power cut may leave zeros after it."""
    line = line.rstrip("\0")
    if line.startswith(LINE_START):
        return not line.rstrip().endswith("}")
    return LINE_START.startswith(line) and LINE_START in text


def _not_json(source: str, line: int, error: Exception) -> InputError:
    cause = "too deep or too long"
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        if error.lineno > line + 1:  # on the next line, it is this one that was cut short
            line = error.lineno
    return line_error(source, line, f"not valid JSON ({cause}). Correct or remove the line.")


def json_table(source: str, records: Iterator[tuple[int, Record]], hints: Hints) -> Table:
    """Nested values are columns too, with names such as `usage.prompt_tokens`."""
    records = _unwrapped(source, records, hints)
    batches = iter(lambda: list(islice(records, BLOCK_ROWS)), [])
    sampled, found = [], dict[_Path, None]()
    for batch in islice(batches, _MAX_SAMPLED_BLOCKS):  # a log may open with failures
        sampled.append(batch)
        found |= dict.fromkeys(path for _, record in batch for path in _paths(record))
        if _are_enough(_names(found), hints):
            break
    paths = [path for path in found if len(path) < _MAX_DEPTH][:MAX_COLUMNS]
    if not _are_enough(_names(paths), hints):  # the deepest are a last resort, being often copies
        paths = list(found)[:MAX_COLUMNS]
    chosen = columns.choose_columns(_names(paths), hints, source)
    if columns.find(_names(paths), "hash_ids") is None:
        paths.append(("hash_ids",))  # they may begin further down

    def block(batch: list[tuple[int, Record]]) -> Block:
        lines, rows = zip(*batch, strict=True)
        return Block(lines, partial(_dig, rows, paths))

    header = list(map(".".join, paths))
    blocks = map(block, chain(sampled, batches))
    return Table(source, header, chosen, blocks, None, header[chosen.time])


def _unwrapped(
    source: str, records: Iterator[tuple[int, Record]], hints: Hints
) -> Iterator[tuple[int, Record]]:
    first = list(islice(records, 2))
    line, record = first[0]
    if len(first) == 1 and (
        rows := _by_column(source, record, hints) or _inner_rows(record, hints)
    ):
        return ((line, row) for row in rows)
    return chain(first, records)


def _by_column(source: str, record: Record, hints: Hints) -> list[Record] | None:
    """The rows of a table that is saved by column, or apart from its header, as pandas does."""
    names, data = record.get("columns"), record.get("data")
    if _is_list_of(names, str) and _is_list_of(data, list):
        return [dict(zip(record["columns"], row, strict=False)) for row in record["data"]]
    cells = {
        name: dict(enumerate(value)) if isinstance(value, list) else value
        for name, value in islice(record.items(), MAX_COLUMNS)
        if isinstance(value, list | dict)
    }
    if not _are_enough(list(cells), hints):
        return None
    rows: dict[object, Record] = {}
    for name, column in cells.items():
        for key, cell in column.items():
            rows.setdefault(key, {})[name] = cell
    # Unless they have the same rows, these are one request's parts, such as `request: {...}`.
    places = columns.choose_columns(list(cells), hints, source)
    keys = [list(cells.values())[place].keys() for place in places]
    return [rows[key] for key in keys[0]] if keys[0] == keys[1] == keys[2] else None


def _inner_rows(record: Record, hints: Hints) -> list[Record] | None:
    """The rows of `{"data": [...]}` or `{"hits": {"hits": [...]}}`, as many exports have them."""
    if _are_enough(list(record), hints):
        return None
    inner = [value for v in record.values() if isinstance(v, dict) for value in v.values()]
    if lists := [value for value in record.values() if _is_list_of(value, dict)]:
        return lists[0] if len(lists) == 1 else None
    lists = [value for value in inner if _is_list_of(value, dict)]
    is_a_row = _are_enough(_names(_paths(record)), hints)
    return lists[0] if len(lists) == 1 and not is_a_row else None


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _are_enough(names: Sequence[str], hints: Hints) -> bool:
    return columns.roles_filled(names, hints) == len(Columns._fields)


def _names(paths: Iterable[_Path]) -> list[str]:
    return list(map(".".join, islice(paths, MAX_COLUMNS)))


def _paths(record: Record, above: _Path = ()) -> Iterator[_Path]:
    for key, value in islice(record.items(), 200):
        yield (*above, key)
        if isinstance(value, dict) and len(above) < _MAX_DEPTH - 1:
            yield from islice(_paths(value, (*above, key)), 50)


def _dig(values: Sequence[Any], paths: Sequence[_Path], place: int) -> Sequence[Any]:
    for key in paths[place]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values

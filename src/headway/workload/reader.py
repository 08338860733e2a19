"""The one reader of traces. It tells the format from the content, never from the name."""

import gc
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from os import PathLike
from pathlib import Path

from msgspec import structs

from headway.errors import InputError
from headway.workload import agents
from headway.workload.cells import Column, read_counts
from headway.workload.columns import Hints
from headway.workload.csv_tables import csv_table
from headway.workload.json_tables import Record, json_records, json_start, json_table
from headway.workload.model import MAX_REQUESTS, Workload
from headway.workload.rows import read_rows, too_many_requests
from headway.workload.sharing import piece_name
from headway.workload.sources import Source, read_sources

_PIECE_FILE = re.compile(
    r"(?:^|/)[1-5]_(sys_prompt|passages|history|user_input|web_search)\.[\w.]+$"
)
_NO_HINTS = Hints()


def read_trace(path: str | PathLike[str], hints: Hints = _NO_HINTS) -> Workload:
    """`path` is a file, compressed or not, or a folder or archive of what makes up one trace."""
    with _collector_paused():
        workload = _Reading(Path(path), hints).workload()
    if not workload.conversations:
        raise InputError(f"{path} has no requests that were answered.")
    return structs.replace(workload, name=Path(path).name or str(path))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. Searching them would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Reading:
    def __init__(self, path: Path, hints: Hints) -> None:
        self._path, self._hints = path, hints
        self._piece_files: list[Source] = []
        self._torn_lines: list[int] = []

    def workload(self) -> Workload:
        sources = self._sources()
        source = next(sources, None)
        if source is None:
            raise InputError(f"{self._path} holds no CSV or JSON data. Check that it is the trace.")
        start = json_start(source.text, self._hints)
        records = self._records(source, start)
        first = list(islice(records, 1))
        if first and agents.is_conversation(first[0][1]):
            return self._conversations(source, chain(first, records), sources)
        if other := next(sources, None):
            raise InputError(
                f"{self._path} holds several data files, such as {source.name} and {other.name}. "
                "Give the one that has a row for each request."
            )
        if start is None:
            table = csv_table(source, self._hints)
        elif first:
            table = json_table(source.name, chain(first, records), self._hints)
        else:
            raise InputError(f"{source.name} has no whole line. Record for longer.")
        workload = read_rows(table, self._hints, self._piece_tokens)
        if self._torn_lines:
            lines = ", ".join(map(str, self._torn_lines[:10]))
            note = f"Left out, since their writing was cut short: line {lines}."
            return structs.replace(workload, notes=(*workload.notes, note))
        return workload

    def _sources(self) -> Iterator[Source]:
        for source in read_sources(self._path):
            if source.text.count("\n") > MAX_REQUESTS + 1:
                raise too_many_requests(source.name)
            if _PIECE_FILE.search(source.name):
                self._piece_files.append(source)
            elif source.text and not source.text.isspace():
                yield source

    def _records(self, source: Source, start: int | None) -> Iterator[tuple[int, Record]]:
        return iter(()) if start is None else json_records(source, start, self._torn_lines)

    def _conversations(
        self, first: Source, records: Iterable[tuple[int, Record]], others: Iterable[Source]
    ) -> Workload:
        if self._hints != _NO_HINTS:
            raise InputError(
                f"{self._path} holds agent conversations, which have no columns. Leave out the "
                "flags for columns, units and --where."
            )
        located = chain(
            ((first.name, *record) for record in records),
            ((other.name, *record) for other in others for record in self._all_records(other)),
        )
        return agents.read_conversations(str(self._path), located)

    def _all_records(self, source: Source) -> Iterator[tuple[int, Record]]:
        return self._records(source, json_start(source.text, self._hints) or 0)

    def _piece_tokens(self) -> dict[str, int]:
        """RAGPulse gives the length of each piece in five files beside the trace."""
        beside = (
            path for path in self._path.parent.glob("[1-5]_*") if _PIECE_FILE.search(path.name)
        )
        tokens: dict[str, int] = {}
        for source in self._piece_files or chain.from_iterable(map(read_sources, sorted(beside))):
            if found := list(self._all_records(source)):
                lines, records = zip(*found, strict=True)
                lengths = [record.pop("token_length", None) for record in records]
                counts = read_counts(Column(source.name, "token_length", lengths, lines, None))
                ids = (next(iter(record.values()), None) for record in records)
                tokens |= zip(map(piece_name, ids), counts, strict=True)
        return tokens

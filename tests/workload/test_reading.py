"""Files as people really save them read like clean ones, or say why not."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.errors import InputError
from headway.workload import Hints, read_trace, reader, sources
from headway.workload.summary import summarise
from tests.workload.helpers import refusal, rows

HEADER = "time_s,input_tokens,output_tokens\n"
BODY = "0,374,44\n4.5,1396,109\n64.25,12000,1109\n"
CSV = HEADER + BODY
ROWS = [(0, 374, 44), (4.5, 1396, 109), (64.25, 12000, 1109)]
RECORDS = [dict(zip(HEADER.strip().split(","), row, strict=True)) for row in ROWS]
JSONL = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


def with_times(*times, name="time"):
    cells = zip(times, ROWS, strict=True)
    return f"{name},in,out\n" + "".join(f'"{time}",{row[1]},{row[2]}\n' for time, row in cells)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


SAME = {
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "european": "sep=;\ntime_s;in;out\n0;374;44\n4,5;1.396;109\n64,25;12.000;1.109\n",
    "thousands": HEADER + '0,374,44\n4.5,"1,396",109\n64.25,"12,000","1\xa0109"\n',
    "floats": HEADER + "0.0,374.0,44.0\n4.5,1.396E+03,109.0\n6.425e1,12000.0,1109.0\n",
    "markdown": "| t (s) | in | out |\n|---|--:|--:|\n" + BODY.replace(",", "|").replace(
        "\n", "|\n|"
    ).join(("|", "")),
    "old mac": CSV.replace("\n", "\r"),
    "utf-16": CSV.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": CSV.encode("utf-16-le"),
    "code page": f"Journée\n{CSV}".encode("cp1252"),
    "words": "\ufeffArrival Time (seconds), Prompt Tokens ,Completion-Tokens\n" + BODY,
    "title and totals": f"Report, May\n\n# a remark\n{CSV},,\n\nTotal,13770,1262\n",
    "totals under a label": "id," + HEADER + "".join(f"a,{r}\n" for r in BODY.split())
    + "Total,68.75,13770,1262\n",
    "row of units": "time,in,out\nms,tokens,tokens\n0,374,44\n4500,1396,109\n64250,12000,1109\n",
    "units in cells": "time,in,out\n0s,374 tokens,44\n4500 ms,1396,109\n64.25 s,12000,1109\n",
    "unsorted": HEADER + "74.25,12000,1109\n10,374,44\n14.5,1396,109\n",
    "two files joined": CSV.replace("\n4.5", f"\n{HEADER}4.5"),
    "date and time apart": "date,time,in,out\n2025-01-31,23:59:59,374,44\n"
    "2025-02-01,00:00:03.5,1396,109\n2025-02-01,00:01:03.25,12000,1109\n",
    "json lines": f"// exported\n```json\n{JSONL}\n```\n",
    "json below a title": f"My export\n{JSONL}",
    "json array": json.dumps(RECORDS),
    "json indented": json.dumps(RECORDS, indent=2),
    "json wrapped": json.dumps({"data": RECORDS, "next": None}),
    "json as text": [{key: str(value) for key, value in record.items()} for record in RECORDS],
    "json nested": [
        {"created": 1.75e9 + t, "usage": {"prompt_tokens": i, "completion_tokens": o}}
        for t, i, o in ROWS
    ],
    "json by column": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "json from pandas": json.dumps(
        {key: {n: row[key] for n, row in enumerate(RECORDS)} for key in RECORDS[0]}
    ),
    "json split": json.dumps({"columns": list(RECORDS[0]), "index": [0, 1, 2], "data": ROWS}),
    "json wrapped twice": json.dumps({"hits": {"hits": [{"_source": row} for row in RECORDS]}}),
    "json of a batch": [
        {"response": {"body": {"time_s": t, "usage": {"prompt_tokens": i, "completion_tokens": o}}}}
        for t, i, o in ROWS
    ],
    "json with deep copies": [{**row, "a": {"b": {"c": row}}} for row in RECORDS],
    "ollama": [
        {"t_s": t, "response": "Hi", "context": [1], "prompt_eval_count": i, "eval_count": o}
        for t, i, o in ROWS
    ],
    "gemini": "createTime (s),promptTokenCount,candidatesTokenCount\n" + BODY,
    "cached tokens apart": [
        {"t_s": t, "input_tokens": 4, "cache_read_input_tokens": i - 14, "output_tokens": o,
         "cache_creation_input_tokens": 10}
        for t, i, o in ROWS
    ],
    "cached tokens within": [
        {**row, "cache_read_input_tokens": 300, "cache_creation_input_tokens": None}
        for row in RECORDS
    ],
    "numpy": "# " + CSV.replace(",", " "),
    "psql": CSV.replace(",", " | ").replace("\n", "\n---+---+---\n", 1) + "(3 rows)\n",
    "ids like remarks": "id," + HEADER + "".join(f"#1,+{row}\n" for row in BODY.split()),
    "grand total": "id," + HEADER + "".join(f"a,{r}\n" for r in BODY.split())
    + "Grand Total,68.75,13770,1262\n",
    "day and time apart": "day,time,in,out\n2025-01-31,23:59:59,374,44\n"
    "2025-02-01,00:00:03.5,1396,109\n2025-02-01,00:01:03.25,12000,1109\n",
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(JSONL.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zip": zipped({"a/t.csv": CSV, "README.txt": "Hello", "__MACOSX/a/._t.csv": "\0"}),
    "tar": tarred("t.jsonl.gz", gzip.compress(JSONL.encode())),
}  # fmt: skip


@pytest.mark.parametrize("form", SAME)
def test_other_ways_to_save_it_read_the_same(write, form):
    assert rows(write(SAME[form])) == ROWS


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16 23:59:56.0000000", "2023-11-17T00:00:00.5", "2023-11-17 00:01:00.25"),
        ("2024-10-27T02:59:56+02:00", "2024-10-27T02:00:00.5+01:00", "2024-10-27T01:01:00.25Z"),
        ("16/11/2023 23:59:56", "17/11/2023 00:00:00.5", "17/11/2023 00:01:00.25"),
        ("11/16/2023 11:59:56 PM", "11/17/2023 12:00:00.5 AM", "11/17/2023 12:01:00.25 am"),
        ("01.02.2024 10:00:00", "01.02.2024 10:00:04,5", "01.02.2024 10:01:04,25"),
        ("Thu, 30 Nov 2023 23:59:56 GMT", "1 Dec 2023 00:00:00.5 UTC", "Dec 1, 2023 0:01:00.25Z"),
        ("[16/Nov/2023:10:00:00 -0500]", "20231116 15:00:04.5Z", "2023/11/16 20:31:04.25 +05:30"),
        ("Nov 16 10:00:00", "Nov 16 10:00:04.5", "Nov 16 10:01:04.25"),
        ("Dec 31 23:59:56", "Jan 1 00:00:00.5", "Jan 1 00:01:00.25"),
        ("Feb 28 23:59:56", "Mar 1 00:00:00.5", "Mar 1 00:01:00.25"),
        ("Feb 29 23:59:56", "Mar 1 00:00:00.5", "Mar 1 00:01:00.25"),
        ("2025-01-01 10:00:00 +0100 CET", "2025-01-01 9:00:04.5 UTC", "1/1/2025 9:01:04.25Z"),
        ("9:59:56", "10:00:00.5", "10:01:00.25"),
        (1750000000, 1750000004.5, 1750000064.25),
        (1750000000000, 1750000004500, 1750000064250),
        (1750000000 * 10**9, 17500000045 * 10**8, 175000006425 * 10**7),
    ],
)  # fmt: skip
def test_forms_of_time(write, times):
    assert rows(write(with_times(*times))) == ROWS


def test_dates_with_no_separators_are_not_amounts(write):
    path = write(with_times(20250131235959, 20250201000001, 20250201000100))
    assert [row[0] for row in rows(path)] == [0, 2, 61]


def test_a_duration_is_not_taken_for_the_arrival(write):
    table = "when,time_ms,in,out\n" + "".join(
        f"2025-01-01 10:0{minute}:00,{{}},5,5\n" for minute in range(3)
    )
    path = write(table.format(900, 300, 700))
    assert "'when' or 'time_ms' could hold the time" in refusal(path)
    assert [row[0] for row in rows(path, time_column="when")] == [0, 60, 120]
    # These are arrivals, in a log that was written as each request ended.
    assert [row[0] for row in rows(write(table.format(5000, 0, 99000)))] == [0, 5, 99]


def test_columns_that_begin_far_down_are_found(write):
    records = [{"time_s": 0, "status": "failed"}] * 600
    records += [{"time_s": 1, "status": "ok", "in": 1024, "out": 1}] * 600
    records += [{**records[-1], "hash_ids": [1, 2]}] * 1200
    workload = read_trace(write(records), Hints(where=(("status", "ok"),)))
    assert summarise(workload).ideal_prefix_hit_rate == 1199 / 1800


def test_a_missing_list_of_ids_is_shared_with_nothing(write):
    path = write('t_s,in,out,hash_ids\n0,600,1,NULL\n1,600,1,NULL\n2,600,1,"[1, 2]"\n')
    assert summarise(read_trace(path)).ideal_prefix_hit_rate == 0


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("t_s,num_model_requests,in,out\n0,120,5000,900\n", "it sums many"),
        ("task,t_s,in,out\nqa,0,5,5\nsum,1,5,5\n", "as totals, by their label: line 3."),
        (HEADER + "".join(f"{t},5,5\n" for t in [*range(40), 9000]), "from 39s to 9,000s"),
        ('t_s,in,out,hash_ids\n0,9000,1,"1,2"\n1,600,1,"1,2"\n', "No size of block fits"),
        (SAME["cached tokens apart"], "Added to the input tokens: 'cache_read_input_tokens'"),
    ],
    ids=range(5),
)
def test_what_may_mislead_is_noted(write, content, expected):
    [note] = read_trace(write(content)).notes
    assert expected in note


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("end", ["", "\n", "\n\n\n", "\n# the slow way"])
def test_a_long_table_keeps_its_rows_and_lines(write, separator, end):
    table = [(number, number + 1, number % 7) for number in range(1234)]
    text = "Title\nt_s,in,out,model\n" + "\n".join(f"{t},{i},{o},m{o}" for t, i, o in table) + end
    text = text.replace(",", separator)
    assert rows(write(text)) == table
    assert rows(write(text), where=(("model", "m0"),)) == table[::7]
    assert "line 1103: 'in' is '1101x'" in refusal(write(text.replace("1101", "1101x", 1)))


def test_round_thousands_are_told_by_their_neighbours(write):
    assert rows(write("t_s;in;out\n0;1.000;1,000\n1;30;30\n")) == [(0, 1000, 1000), (1, 30, 30)]
    assert "could be 1 or 1000" in refusal(write("t_s;in;out\n0;1.000;5\n"))


def test_a_unit_that_cannot_be_told_is_asked_for(write):
    path = write(with_times(0, 4500, 64250, name="timestamp"))
    assert "--time-unit" in refusal(path)
    assert rows(path, time_unit_s=1e-3) == ROWS


def test_an_order_of_day_and_month_that_matters_is_asked_for(write):
    path = write(with_times("01/02/2024 23:59:56", "02/02/2024 0:00:00.5", "02/02/2024 0:01:00.25"))
    assert "line 3" in refusal(path) and "--date-order" in refusal(path)
    assert rows(path, date_order="dmy") == ROWS
    assert rows(path, date_order="mdy")[1][0] == 30 * 86400 + 4.5


def test_columns_can_be_named_or_numbered(write):
    path = write("when,a,b\n" + BODY)
    assert "--time-column, --input-column, --output-column" in refusal(path)
    assert "Did you mean 'when'" in refusal(path, time_column="wen")
    names = {"time_column": "WHEN", "input_column": "a", "output_column": "3"}
    numbers = {"time_column": "1", "input_column": "2", "output_column": "3"}
    for content, hints in ((None, names), (None, numbers), (f"A title\n{BODY}", numbers)):
        assert rows(write(content, "bare") if content else path, time_unit_s=1, **hints) == ROWS


def test_where_drops_rows_before_they_are_judged(write):
    failed = {"time_s": 1, "input_tokens": None, "output_tokens": None, "outcome": "failed"}
    path = write([failed, *({**record, "outcome": "completed"} for record in RECORDS)])
    assert "line 1: 'input_tokens' is empty" in refusal(path)
    assert rows(path, where=(("Outcome", "completed"),)) == ROWS
    assert "--where" in refusal(path, where=(("outcome", "done"),))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Title\n\n" + CSV.replace("1396", "n/a"), "line 5: 'input_tokens' is 'n/a'"),
        (CSV.replace("109\n6", "-109\n6"), "line 3: 'output_tokens' is '-109'"),
        (CSV.replace("1396", "1.396"), "line 3: 'input_tokens' is '1.396'"),
        (CSV.replace("1396", "1,396"), "line 3: 4 cells"),
        (CSV.replace("4.5", "NaN"), "line 3: 'time_s' is 'NaN'"),
        (CSV.replace("4.5", "#DIV/0!"), "line 3: 'time_s' is '#DIV/0!'"),
        (json.dumps(RECORDS).replace("1396", "null"), "'input_tokens' of record 2 is empty"),
        ("date,time_ms,in,out\n2025-01-01 10:00:00,5,1,1\n", "Choose with --time-column"),
        (CSV.replace("4.5", ""), "line 3: 'time_s' is empty"),
        (CSV.replace("4.5", "1e15"), "line 3: 'time_s' is '1e15', years from"),
        (CSV.removesuffix(",1109\n"), "line 4: 2 cells"),
        ('t_s,in,out,text\n0,1,1,"two\nlines"\n1,2,2,"open\n2,3,3,x\n', "line 4: a quote"),
        ("t_s;in;out\n1.250;5;5\n2;5;5\n", "line 2: 't_s' is '1.250', which could be"),
        ("t_s,input_tokens,prompt_tokens,out\n0,1,1,1\n", "Choose with --input-column"),
        (with_times("15:46.7", "15:50.9", "16:50.9"), "line 2"),
        (with_times("23:59:56", "00:00:01", "00:01:00"), "next day"),
        (with_times("2025-01-01 10:00:00", "2025-01-01 10:00:01Z", "x"), "line 3"),
        (with_times("2025-01-01 10:00:00", "2025-02-30 10:00:01", "2025-01-01 10:00"), "line 3"),
        (JSONL.replace("1396", "true"), "line 2: 'input_tokens' is 'True'"),
        (JSONL.replace("1396", "1396.5"), "line 2"),
        (JSONL.replace("109}", "109", 1), "line 2: not valid JSON"),
        (JSONL[:-9], "line 3: not valid JSON"),
        (JSONL + '{"a":' * 100_000, "line 4: not valid JSON"),
        ("t_s,in,out,hash_ids\n0,9000,1,[0 1 ... 17]\n", "line 2: 'hash_ids' is '[0 1 ... 17]'"),
        (HEADER, "no requests"),
        ("\n", "no CSV or JSON"),
        (b"PAR1...", "Parquet"),
        (b"\x28\xb5\x2f\xfd...", "zstd -d"),
        (b"\x89PNG\x01\x02\x03", "not a text file"),
        (zipped({"xl/workbook.xml": ""}), "Save it as CSV"),
        (zipped({"a.csv": CSV, "b.csv": CSV}), "several data files"),
        (gzip.compress(CSV.encode())[:-12], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_what_is_wrong_is_named(write, content, expected):
    assert expected in refusal(write(content))


def test_limits(write, monkeypatch):
    assert "times its size" in refusal(write(gzip.compress(bytes(4 << 20)) * 1000))
    layered = CSV.encode()
    for _ in range(4):
        layered = gzip.compress(layered)
    assert "layers" in refusal(write(layered))
    monkeypatch.setattr(reader, "MAX_REQUESTS", 2)
    assert "too many" in refusal(write(CSV))
    monkeypatch.setattr(sources, "MAX_TRACE_BYTES", 1000)
    for content in (CSV * 20, gzip.compress(CSV.encode() * 20), zipped({"t.csv": CSV * 20})):
        assert "too much" in refusal(write(content))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.integers(0, 10**7)] * 3), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f", "%d %b %Y %H:%M:%S.%f", "%Y/%m/%d %I:%M:%S.%f %p"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.permutations(range(3)),
)
def test_any_table_comes_back(write, table, separator, dates, encoding, line_end, order):
    start = datetime(2024, 2, 28, 23)
    cells = [("Time", "Input Tokens", "outputTokens")] + [
        ((start + timedelta(milliseconds=ms)).strftime(dates), str(i), str(o)) for ms, i, o in table
    ]
    text = line_end.join(separator.join(row[place] for place in order) for row in cells)
    first_ms = min(table)[0]
    expected = [((ms - first_ms) / 1000, i, o) for ms, i, o in sorted(table, key=lambda r: r[0])]
    assert rows(write(text.encode(encoding))) == expected


DAMAGED = [
    *(content.encode() for content in SAME.values() if isinstance(content, str)),
    *(SAME[form] for form in ("gzip", "bzip2", "xz", "zip", "tar")),
    with_times("16/11/2023 23:59:56", "Nov 17 2023 1:00 pm", "17.11.23 00:01:00 CET").encode(),
    b'{"timestamp":0,"input_length":600,"output_length":5,"hash_ids":[1,2]}',
    b'{"timestamp":"0","input_length":600,"output_length":5,"hash_ids":{"history":[1]}}',
    b'{"block_size":2,"requests":[{"t":0,"in":4,"out":1,"hash_ids":[1,2]},{"t":1,"requests":[]}]}',
    b'{"headway_recording":1,"time":"2025-01-01T00:00:00Z","input_tokens":50,"output_tokens":1,'
    b'"prompt_bytes":200,"blocks":"AAAAAAAAAAA="}',
]
SPLINTERS = [*b'" , ; { } [ ] - . : / 0 e999 null [[]] {} \xff \0 \xc2\xb2'.split(), b"\n", b""]


@settings(max_examples=300)
@given(
    st.sampled_from(DAMAGED),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 6), st.sampled_from(SPLINTERS))),
)
def test_damage_gives_a_message_or_a_sound_workload(write, content, edits):
    for place, length, splinter in edits[:3]:
        place %= len(content) + 1
        content = content[:place] + splinter + content[place + length :]
    with suppress(InputError):
        workload = read_trace(write(content))
        starts = [calls[0].delay_s for calls in workload.conversations]
        assert starts[0] == 0 and starts == sorted(starts)
        assert 0 <= (summarise(workload).ideal_prefix_hit_rate or 0) <= 1

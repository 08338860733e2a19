"""Generated traffic has what was asked for, and `headway trace` shows it."""

from collections import Counter
from pathlib import Path

import pytest

from examples import make_trace
from headway.workload import PRESETS, generate
from headway.workload.summary import ideal_hit_rate, summarise

EXAMPLE = Path(make_trace.__file__).with_name("chat.jsonl")


@pytest.mark.parametrize("preset", [None, *PRESETS])
def test_rate_and_lengths_hold_from_the_first_minute(preset):
    workload = generate(preset, rate=8, duration_s=300, input_tokens=2000, output_tokens=100)
    summary = summarise(workload)
    assert summary.requests == 2400
    assert summary.input_tokens.mean == pytest.approx(2000, abs=1)
    assert summary.output_tokens.mean == pytest.approx(100, abs=1)
    minutes = Counter(at_s // 60 for at_s in workload.nominal_times_s())
    assert [minutes[n] for n in range(5)] == pytest.approx([480] * 5, rel=0.25)
    starts = [calls[0].delay_s for calls in workload.conversations]
    assert starts[0] == 0 and starts == sorted(starts)
    assert all(len(c.keys) * workload.block_tokens <= c.input_tokens for c in workload.calls())


@pytest.mark.parametrize("preset", [None, *PRESETS])
@pytest.mark.parametrize("share", [0.2, 0.9])
def test_prefix_share_is_the_hit_rate_but_for_first_sightings(preset, share):
    hit_rate = ideal_hit_rate(generate(preset, rate=4, prefix_share=share))
    assert 0.88 * share < hit_rate < share + 0.01


@pytest.mark.parametrize("burstiness", [0, 0.5, 1, 3])
def test_burstiness_is_the_variation_of_gaps(burstiness):
    summary = summarise(generate(rate=10, burstiness=burstiness))
    assert summary.burstiness == pytest.approx(burstiness, rel=0.1, abs=1e-6)
    assert summary.ideal_prefix_hit_rate is None


def test_a_seed_repeats_a_workload():
    first, again, other = (generate("agent", duration_s=60, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_example_is_what_its_script_writes(cli):
    assert EXAMPLE.read_text() == make_trace.text()
    assert 0.4 < cli("trace", EXAMPLE, "--json").json["ideal_prefix_hit_rate"] < 0.8


def test_summary_of_a_part_sped_up(cli, write):
    path = write("t_s,in,out\n" + "".join(f"{n},{n},1\n" for n in [*range(1000), *[500] * 60]))
    summary = cli("trace", path, "--skip 400s --duration 5m --speedup 2x --json").json
    assert (summary["requests"], summary["duration_s"]) == (360, 149.5)
    assert (summary["peak_requests_per_s"], summary["input_tokens"]["max"]) == (3, 699)


def test_fixed_lengths(cli):
    flags = "--rate 2/s --duration 1m --input-tokens 100 --output-tokens 7 --fixed-lengths"
    summary = cli("trace --json", flags).json
    assert set(summary["input_tokens"].values()) == {100}
    assert set(summary["output_tokens"].values()) == {7}


def test_a_files_text_stays_text(cli, write):
    records = [{"t_s": 0, "in": 1, "out": 1, "model": name} for name in ("[b]x", "\x1b[2J")]
    shown = cli("trace", write(records, "a\x1b[31m")).out
    assert "[b]x" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "--preset chat"),
        ("missing.csv", "No such file"),
        ("--preset chta", "Did you mean 'chat'"),
        ("--rate 0", "--rate is '0'"),
        ("--rate 100000", "Lower --rate"),
        ("--rate 1 --duration 60", "with its unit"),
        ("--rate 1 --speedup nan", "--speedup is 'nan'"),
        ("--rate 1 --time-unit ms", "--time-unit needs a trace"),
        ("t.csv --rate 1", "--rate is for generated traffic"),
        ("t.csv --where model", "COLUMN=VALUE"),
    ],
)
def test_bad_flags(cli, flags, expected):
    ran = cli("trace", flags)
    assert ran.code == 2 and expected in ran.err


def test_speeding_conversations_up_points_to_the_rate():
    [note] = generate("agent", duration_s=60).sped_up(2).sped_up(2).notes
    assert "--rate" in note
    assert not generate("rag", duration_s=60).sped_up(4).notes

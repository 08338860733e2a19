"""How well guesses rank answers, what that gains in a serial queue, and what it costs."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.lengths import fit, prompts
from benchmarks.lengths.prompts import Prompt
from headway.report.table import format_table
from headway.scheduler.lengths import LengthModel, guess_log_tokens

TARGET_GAIN = 0.5
TARGET_US = 50
_DEPTH = 100
_BURSTS = 500
_PREFILL_COST = 0.05  # of a prompt token, in output tokens. Assumed
_SHORTEST_THIRD = "Shortest third"


def _guesses(some: Sequence[Prompt]) -> list[float]:
    return [guess_log_tokens(p.last_message, p.prompt_bytes, p.turns) for p in some]


def ranking(data: Path) -> str:
    held = prompts.held_out(data)
    sets = {
        "OASST1, left out": held,
        "  English": [p for p in held if p.language == "en"],
        "  first turns": [p for p in held if p.turns == 1],
        "Dolly, left out (people's answers)": prompts.labelled(data, "dolly"),
    }
    scored = {name: (some, _guesses(some)) for name, some in sets.items()}
    validated = fit.cross_validated(prompts.training(data))
    for name, source in (("OASST1", "gpt35"), ("Arena-Hard v0.1", "arena v0.1")):
        pairs = [pair for pair in validated if pair[0].source == source]
        scored[f"{name}, cross-validated"] = tuple(zip(*pairs, strict=True))
    rows = [["Spearman with the answer's length", "Prompts", "Guess", "Prompt length"]]
    for name, (some, guesses) in scored.items():
        lengths = [p.output_tokens for p in some]
        rivals = (guesses, [p.prompt_bytes for p in some])
        rows.append([name, str(len(some)), *(f"{spearmanr(r, lengths)[0]:.2f}" for r in rivals)])
    return format_table(rows, right=range(1, 4))


def queueing(held: Sequence[Prompt]) -> tuple[str, float]:
    """Bursts that arrive together at an engine that serves one at a time, with no ageing. Also
    returns the gain of the shortest third."""
    tokens = np.array([p.output_tokens for p in held])
    sizes = np.array([p.prompt_bytes for p in held])
    work = tokens + _PREFILL_COST * sizes / 4
    chance = np.random.default_rng(0)
    bursts = np.array([chance.permutation(len(held))[:_DEPTH] for _ in range(_BURSTS)])

    def latencies(keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys[bursts], axis=1, kind="stable")
        ends = np.cumsum(np.take_along_axis(work[bursts], order, axis=1), axis=1)
        return np.take_along_axis(ends, np.argsort(order, axis=1), axis=1)

    first_come = latencies(np.zeros(len(held)))
    orders = [latencies(keys) for keys in (np.array(_guesses(held)), sizes, tokens)]
    groups = {
        "Under 50 tokens": tokens < 50,
        _SHORTEST_THIRD: tokens <= np.quantile(tokens, 1 / 3),
        "Shorter half": tokens <= np.median(tokens),
        "Under 200 tokens": tokens < 200,
        "All": tokens > 0,
        "Longest third": tokens > np.quantile(tokens, 2 / 3),
    }
    rows = [["Median latency against first-come", "Share", "Guess", "Prompt length", "Oracle"]]
    changes = {}
    for name, group in groups.items():
        chosen = group[bursts]
        changes[name] = [np.median(o[chosen]) / np.median(first_come[chosen]) - 1 for o in orders]
        rows.append([name, f"{group.mean():.0%}", *(f"{c:+.0%}" for c in changes[name])])
    return format_table(rows, right=range(1, 5)), -changes[_SHORTEST_THIRD][0]


def costs(held: Sequence[Prompt]) -> tuple[str, float]:
    """Also returns the slowest guess, in microseconds."""
    english = 'Explain how the "first" step works,\nin 50 words, and why it is so. ' * 20_000
    image = {"type": "image_url", "image_url": {"url": "QUJD" * 250_000}}
    messages = {
        "1 MB of English": english,
        "1 MB of escaped Russian": "Объясни, почему небо голубое. " * 7_000,
        "1 MB of escaped Chinese": "请详细解释为什么天空是蓝色的。" * 11_000,
        "An image and 1 MB of text": [image, {"type": "text", "text": english}],
    }
    calls = {"Left-out prompts, mean": [(p.last_message, p.prompt_bytes, p.turns) for p in held]}
    calls |= {name: [(json.dumps(m).encode(), 10**6, 2)] * 200 for name, m in messages.items()}
    each_us = {name: _cpu_us(guess_log_tokens, some) for name, some in calls.items()}
    slowest_us = max(each_us.values())
    answers = [(g, p.prompt_bytes // 4, p.output_tokens) for g, p in _paired(held)]
    model = LengthModel()
    each_us["LengthModel.learn"] = _cpu_us(model.learn, answers)
    each_us["LengthModel.expect"] = _cpu_us(model.expect, [answer[:2] for answer in answers])
    rows = [["CPU time of a call", "µs"], *([name, f"{us:.1f}"] for name, us in each_us.items())]
    return format_table(rows, right=range(1, 2)), slowest_us


def _paired(some: Sequence[Prompt]) -> list[tuple[float, Prompt]]:
    return list(zip(_guesses(some), some, strict=True))


def _cpu_us(function: Callable, calls: Sequence[tuple]) -> float:
    rounds = []
    for _ in range(15):
        start = time.process_time()
        for arguments in calls:
            function(*arguments)
        rounds.append((time.process_time() - start) / len(calls) * 1e6)
    return float(np.median(rounds))

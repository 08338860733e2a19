"""Replays a workload against any OpenAI-compatible URL, as streamed text completions.

Prompts are made up to keep the trace's lengths and prefix sharing. They are of common three-letter
words, each with a space before it: one token to the emulator, and to most real tokenizers.
Conversations open at their own times, whatever the server does. Within one, each call waits for the
answer before it. Every time is counted from when the call was due, so a client that falls behind
cannot flatter the server, and `Replay.lag_ms` says how far behind it fell.
"""

import asyncio
import statistics
import time
from dataclasses import dataclass
from itertools import count, groupby, pairwise
from math import ceil
from random import Random

import aiohttp
import msgspec

from headway.config import Slo
from headway.workload import Call, Workload

_WORDS = [
    f" {word}"
    for word in """the and for are but not you all any can had her was one our out day get has him
    his how man new now old see two way who boy did its let put say she too use big car cat dog end
    far few got job key law low map own pay red run sea set sun top try war win yes""".split()  # noqa: SIM905
]
_HEAD_START_S = 0.5  # a prompt is made this long before it is due
LAG_LIMIT_MS = 10.0


@dataclass
class Sample:
    """One call. Its times are in the workload's seconds, which `speed` stretches or shrinks."""

    call: Call
    lag_s: float = 0.0
    ttft_s: float | None = None
    decode_s: float = 0.0  # from the first token to the last
    input_tokens: int = 0  # these three are the server's counts
    output_tokens: int = 0
    cached_tokens: int = 0
    replica: str | None = None
    error: str | None = None


@dataclass
class Replay:
    samples: list[Sample]

    @property
    def completed(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.error is None]

    @property
    def mean_ttft_ms(self) -> float:
        return 1000 * statistics.fmean(sample.ttft_s for sample in self.completed)

    @property
    def p99_ttft_ms(self) -> float:
        return _p99_ms(sample.ttft_s for sample in self.completed)

    @property
    def mean_tpot_ms(self) -> float:
        gaps = [s.decode_s / (s.output_tokens - 1) for s in self.completed if s.output_tokens > 1]
        return 1000 * statistics.fmean(gaps)

    @property
    def prefix_hit_rate(self) -> float:
        done = self.completed
        return sum(s.cached_tokens for s in done) / sum(s.input_tokens for s in done)

    @property
    def lag_ms(self) -> float:
        """How late the calls were sent, at the 99th percentile."""
        return _p99_ms(sample.lag_s for sample in self.samples)

    @property
    def has_lagged(self) -> bool:
        return self.lag_ms > LAG_LIMIT_MS

    def attainment(self, slo: Slo) -> float:
        """The share of all calls that met the goal. One that failed has missed it."""
        done = self.completed
        met = sum(slo.is_met(s.ttft_s, s.decode_s, s.input_tokens, s.output_tokens) for s in done)
        return met / len(self.samples)


def _p99_ms(seconds):
    ordered = sorted(seconds)
    return 1000 * ordered[ceil(0.99 * len(ordered)) - 1]


def spread_out(workload: Workload) -> Workload:
    """Conversations that share a timestamp are spaced evenly up to the next one.

    Mooncake's clock ticks every three seconds. Requests that are sent at one instant reach a server
    in any order, so no two runs, and no run and simulation, would see the same traffic.
    """
    groups = [list(g) for _, g in groupby(workload.conversations, lambda calls: calls[0].delay_s)]
    times = [group[0][0].delay_s for group in groups]
    gaps = [later - earlier for earlier, later in pairwise(times)] or [0.0]
    conversations = [
        [msgspec.structs.replace(first, delay_s=at + gap * place / len(group)), *rest]
        for group, at, gap in zip(groups, times, [*gaps, gaps[-1]], strict=False)
        for place, (first, *rest) in enumerate(group)
    ]
    return msgspec.structs.replace(workload, conversations=conversations)


def prompt_text(workload: Workload, call: Call, own_seed: str) -> str:
    """Blocks with the same key read the same. What no key covers is drawn from `own_seed`."""
    blocks, tokens = workload.blocks(call), call.input_tokens or 1
    ends = [0, *blocks.ends[: len(blocks.keys)]]
    parts = [
        _words(f"key {key}", end - start)
        for key, (start, end) in zip(blocks.keys, pairwise(ends), strict=True)
    ]
    return "".join([*parts, _words(own_seed, tokens - ends[-1])])


def _words(seed: str, length: int) -> str:
    return "".join(Random(seed).choices(_WORDS, k=length))


async def replay(
    url: str, model: str, workload: Workload, *, speed: float = 1.0, key: str | None = None
) -> Replay:
    """`url` is the server's root. The workload's time runs `speed` times as fast as the wall's."""
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_read=600),
        headers=headers,
    ) as session:
        client = _Client(session, f"{url}/v1/completions", model, workload, speed)
        began_at = time.monotonic() + _HEAD_START_S
        async with asyncio.TaskGroup() as conversations:
            for calls in workload.conversations:
                await _sleep_until(began_at + calls[0].delay_s / speed - _HEAD_START_S)
                conversations.create_task(client.converse(calls, began_at))
        return Replay(client.samples)


class _Client:
    def __init__(self, session, url, model, workload, speed):
        self.samples = []
        self._session, self._url, self._model = session, url, model
        self._workload, self._speed = workload, speed
        self._numbers = count()

    async def converse(self, calls, since):
        for call in calls:
            due_at, body = since + call.delay_s / self._speed, self._body(call)
            await _sleep_until(due_at)
            sample = Sample(call, lag_s=(time.monotonic() - due_at) * self._speed)
            self.samples.append(sample)
            try:
                await self._send(body, sample, due_at)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                sample.error = type(error).__name__
            since = time.monotonic()

    def _body(self, call):
        return msgspec.json.encode(
            {
                "model": self._model,
                "prompt": prompt_text(self._workload, call, f"call {next(self._numbers)}"),
                "max_tokens": call.output_tokens or 1,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    async def _send(self, body, sample, due_at):
        async with self._session.post(self._url, data=body) as reply:
            sample.replica = reply.headers.get("X-Headway-Replica")
            if reply.status != 200:
                sample.error = f"HTTP {reply.status}"
                return
            first_at, last_at, usage, unread = None, 0.0, None, b""
            async for data in reply.content.iter_any():
                now = time.monotonic()
                *events, unread = (unread + data).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        chunk = _read_chunk(event[6:])
                        usage = chunk.usage or usage
                        if chunk.error:
                            sample.error = "an error event"
                        elif chunk.choices and chunk.choices[0].text:
                            first_at, last_at = first_at or now, now
        if first_at is None or usage is None:
            sample.error = sample.error or "no tokens, or no usage"
            return
        sample.ttft_s = (first_at - due_at) * self._speed
        sample.decode_s = (last_at - first_at) * self._speed
        sample.input_tokens = usage["prompt_tokens"]
        sample.output_tokens = usage["completion_tokens"]
        sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict | None = None
    error: object = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode


async def _sleep_until(moment):
    while (left_s := moment - time.monotonic()) > 0:
        await asyncio.sleep(ceil(left_s * 1000) / 1000)  # uvloop's timers may ring early

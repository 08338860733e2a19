"""The fleet file's schema. A field's key is its name less the unit (`_s`, `_bytes`)."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from headway.config import values
from headway.config.address import Address
from headway.config.values import Parsed
from headway.units import GIB, MIB

FORMAT_VERSION = 1
POLICIES = ("auto", "pack", "prefix", "least-loaded", "round-robin")
LAUNCHABLE_ENGINES = ("vllm", "sglang", "llamacpp", "transformers")
ENGINES = (*LAUNCHABLE_ENGINES, "ollama", "trtllm", "openai")
PRECISIONS = ("bf16", "fp16", "fp32", "fp8", "fp4", "int8", "int4")
MAX_REPLICAS = 1024

Text = Annotated[str, Parsed(values.text)]
Switch = Annotated[bool, Parsed(values.switch)]
Seconds = Annotated[float, Parsed(values.duration)]
Bytes = Annotated[int, Parsed(values.size)]
Count = Annotated[int, Parsed(values.whole(1, 10**9))]
Amount = Annotated[float, Parsed(values.number(0, 1e12))]
Variable = Annotated[str, Parsed(values.variable, may_hold_secret=True)]
File = Annotated[Path, Parsed(lambda value: Path(values.text(value)))]


@dataclass(frozen=True)
class Slo:
    ttft_s: Seconds | None = None
    tpot_s: Seconds | None = None
    percentile: Annotated[float, Parsed(values.number(1, 100))] = 99.0
    ttft_per_1k_tokens_s: Seconds | None = None
    tpot_min_tokens: Annotated[int, Parsed(values.whole(0, 10**9))] = 0

    def ttft_limit_s(self, input_tokens: int) -> float | None:
        allowance_s = (self.ttft_per_1k_tokens_s or 0) * input_tokens / 1000
        return None if self.ttft_s is None else self.ttft_s + allowance_s

    def is_met(self, ttft_s: float, decode_s: float, input_tokens: int, output_tokens: int) -> bool:
        """Whether one answer kept both limits. `decode_s` runs from first token to last."""
        allowance_s = (self.ttft_per_1k_tokens_s or 0) * input_tokens / 1000
        if self.ttft_s is not None and ttft_s > self.ttft_s + allowance_s:
            return False
        if self.tpot_s is None or output_tokens < 2:
            return True
        return decode_s <= self.tpot_s * (max(output_tokens, self.tpot_min_tokens) - 1)


@dataclass(frozen=True)
class Replicas:
    min: Annotated[int, Parsed(values.whole(0, MAX_REPLICAS))]
    max: Annotated[int, Parsed(values.whole(1, MAX_REPLICAS))]

    @classmethod
    def from_text(cls, value: str) -> "Replicas":
        count = values.whole(1, MAX_REPLICAS)(value)
        return cls(count, count)

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")


@dataclass(frozen=True)
class Expect:
    """The traffic that a pool was sized for."""

    requests_per_s: Amount | None = field(default=None, metadata={"key": "requests_per_s"})
    input_tokens: Amount | None = None
    output_tokens: Amount | None = None
    prefix_hit_rate: Annotated[float, Parsed(values.number(0, 1))] | None = None


@dataclass(frozen=True)
class Backend:
    """An engine that is already running. Its own key, if named, replaces the pool's."""

    url: Annotated[Address, Parsed(Address.parse, may_hold_secret=True)]
    api_key_env: Variable | None = None
    api_key_file: File | None = None

    @classmethod
    def from_text(cls, value: str) -> "Backend":
        return cls(Address.parse(value))


@dataclass(frozen=True)
class Timeouts:
    first_token_s: Seconds = 30.0
    idle_s: Seconds = 30.0
    silence_s: Seconds = 600.0
    connect_s: Seconds = 5.0
    start_s: Seconds = 1800.0


@dataclass(frozen=True)
class Pool:
    """Replicas that are alike: launched from `model`, or attached at `backends`."""

    name: Annotated[str, Parsed(values.name)] = "main"
    model: Text | None = None
    served_as: Text | None = None
    role: Annotated[str, Parsed(values.one_of("both", "prefill", "decode"))] = "both"
    engine: Annotated[str, Parsed(values.one_of(*ENGINES))] | None = None
    engine_command: tuple[Text, ...] = ()
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    gpu: Text | None = None
    tp: Annotated[int, Parsed(values.whole(1, 1024))] = 1
    precision: Annotated[str, Parsed(values.one_of(*PRECISIONS))] | None = None
    replicas: Replicas | None = None
    backends: tuple[Backend, ...] = ()
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    ca_file: File | None = None
    max_concurrency: Count | None = None
    cache_tokens: Count | None = None
    kv_events: Switch = False
    resume: Switch = True
    slo: Slo | None = None
    timeouts: Timeouts | None = None
    expect: Expect | None = None

    def __post_init__(self) -> None:
        if self.kv_events and self.engine not in (None, "vllm", "sglang"):
            raise ValueError(f"{self.engine} publishes no KV events; remove kv_events")
        if self.backends:
            self._check_attached()
        elif self.model is None:
            raise ValueError("a pool needs a model to launch, or backends to attach to")
        elif self.api_key_env or self.api_key_file or self.ca_file:
            raise ValueError(
                "a key or ca_file in a pool is for its backends, and this one has none; "
                "the keys that clients send belong under 'gateway'"
            )

    def _check_attached(self) -> None:
        if self.replicas or self.engine_args or self.engine_command:
            raise ValueError(
                "replicas and engine arguments are for engines that Headway launches; "
                "remove them, or remove the backends"
            )
        if twice := _repeated([str(backend.url) for backend in self.backends]):
            raise ValueError(f"backend {twice} is listed twice; remove one")

    @property
    def launch_count(self) -> int:
        if self.backends:
            return 0
        return max(1, self.replicas.min) if self.replicas else 1


@dataclass(frozen=True)
class Gateway:
    host: Text = "127.0.0.1"
    port: Annotated[int, Parsed(values.whole(0, 65535))] = 8000
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    admin_key_env: Variable | None = None
    admin_key_file: File | None = None
    allow_unauthenticated: Switch = False
    allowed_origins: tuple[Annotated[str, Parsed(values.origin)], ...] = ()
    allowed_hosts: tuple[Annotated[str, Parsed(values.host_name)], ...] = ()
    tls_cert: File | None = None
    tls_key: File | None = None
    access_log: File | None = None
    log_dir: File | None = None
    record: File | None = None

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise ValueError("a TLS key needs its certificate; add tls_cert or --tls-cert")
        if self.record and self.record == self.access_log != Path(os.devnull):
            raise ValueError("the recording and the access log are one file; give each its own")


@dataclass(frozen=True)
class Limits:
    body_bytes: Bytes = 32 * MIB
    held_bodies_bytes: Bytes = GIB
    connections: Count = 8192
    queue: Annotated[int, Parsed(values.whole(0, 10**6))] = 1024
    queue_time_s: Seconds = 300.0
    attempts: Annotated[int, Parsed(values.whole(1, 100))] = 3
    read_time_s: Seconds = 75.0  # above the 60 s for which load balancers keep idle connections
    write_time_s: Seconds = 60.0
    drain_time_s: Seconds = 120.0

    def __post_init__(self) -> None:
        if self.body_bytes > self.held_bodies_bytes:
            raise ValueError("body is above held_bodies; raise held_bodies")


@dataclass(frozen=True)
class Fleet:
    pools: tuple[Pool, ...]
    version: Count = FORMAT_VERSION
    policy: Annotated[str, Parsed(values.one_of(*POLICIES))] = "auto"
    slo: Slo | None = None
    gateway: Gateway = Gateway()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()

    def __post_init__(self) -> None:
        if not self.pools:
            raise ValueError("'pools' is empty; list at least one pool")
        if twice := _repeated([pool.name for pool in self.pools]):
            raise ValueError(f"two pools are named {twice!r}; give each its own name")


def _repeated(items: list[str]) -> str | None:
    return next((item for item, count in Counter(items).items() if count > 1), None)

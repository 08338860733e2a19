"""Chooses an engine for a pool and starts its processes on this machine."""

import asyncio
import functools
import importlib.util
import math
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from headway.config import Address, Fleet, Pool
from headway.config.fleet import LAUNCHABLE_ENGINES
from headway.engines import weights
from headway.engines.dialects import DIALECTS, Dialect, base
from headway.engines.gpus import Gpu, GpuPool, visible_gpus
from headway.engines.process import EngineProcess
from headway.errors import HeadwayError, InputError

_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
# Collectives open listeners of their own, by default on the machine's outward address.
_LOOPBACK = (
    {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
)


# A pool whose `engine_command` begins so is emulated, and needs no engine, GPU or weights.
EMULATOR = (sys.executable, "-P", "-m", "headway.emulator")
_LOST_EXIT_CODE = 3  # of an emulated replica that is to stay dead


class Plan(NamedTuple):
    dialect: Dialect
    program: list[str]
    gpu_count: int  # for each replica
    is_emulated: bool = False

    @property
    def engine(self) -> str:
        return "the emulator" if self.is_emulated else self.dialect.name


class Running(NamedTuple):
    process: EngineProcess
    address: Address
    key: str | None
    handover_port: int | None = None


class LocalLauncher:
    def __init__(self, log_dir: Path, say: Callable[[str], None]) -> None:
        self.log_dir = log_dir
        self._say = say
        self._downloads: dict[str, asyncio.Task[Path]] = {}
        self._ports: set[int] = set()
        self._replica_count = 1
        # For each emulated replica, when it was first launched, and its latest process.
        self._emulated: dict[str, tuple[float, EngineProcess]] = {}
        self._secret_variables: set[str | None] = set()

    @functools.cached_property
    def gpus(self) -> GpuPool:
        return GpuPool(visible_gpus())

    def prepare(self, fleet: Fleet) -> None:
        """Notes how many engines will share the CPU, and which secrets they must not inherit."""
        self._replica_count = sum(pool.launch_count for pool in fleet.pools)
        self._secret_variables = {
            *("HEADWAY_API_KEY", "HEADWAY_ADMIN_KEY"),
            *(fleet.gateway.api_key_env, fleet.gateway.admin_key_env),
            *(pool.api_key_env for pool in fleet.pools),
            *(backend.api_key_env for pool in fleet.pools for backend in pool.backends),
        }

    def check_room(self, counts: Iterable[tuple[Pool, int]]) -> None:
        needed = sum(self.plan(pool).gpu_count * count for pool, count in counts)
        if needed and needed > len(self.gpus.all):
            raise InputError(
                f"The replicas need {needed} GPUs of their own, and {len(self.gpus.all)} are "
                "visible. Lower replicas or tp, or set CUDA_VISIBLE_DEVICES='' to use the CPU."
            )

    def plan(self, pool: Pool) -> Plan:
        assert pool.model
        if is_emulated(pool):
            return Plan(DIALECTS["vllm"], list(pool.engine_command), 0, is_emulated=True)
        weights.local_path(pool.model)
        dialect = DIALECTS[_launchable(pool) or self._choose_engine(pool)]
        rules = check_arguments(pool, dialect)
        if (program := _find_program(pool, rules)) is None:
            wanted = pool.engine_command[0] if pool.engine_command else rules.program
            raise InputError(
                f"Cannot find the program {wanted!r} to run {pool.model}. To get it, "
                f"{rules.install}; or give its path as engine_command."
            )
        # llama-server may be a CPU build, so it takes GPUs only when the pool names a kind.
        on_gpu = self.gpus.all and (dialect.name != "llamacpp" or pool.gpu)
        arguments = {base.flag_name(name): value for name, value in pool.engine_args.items()}
        factors = [arguments[f] for f in rules.gpu_factors if type(arguments.get(f)) is int]
        return Plan(dialect, program, pool.tp * math.prod(factors) if on_gpu else 0)

    def _choose_engine(self, pool: Pool) -> str:
        assert pool.model
        if weights.is_gguf(pool.model):
            return "llamacpp"
        for name in ("vllm", "sglang") if self.gpus.all else ():
            if _find_program(pool, _rules(DIALECTS[name])):
                return name
        return "transformers"

    async def fetch(self, model: str) -> Path:
        """Replicas of one model share one download."""
        if path := weights.local_path(model):
            return path
        task = self._downloads.get(model)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            self._say(f"Fetching {model} from the Hub, unless it is cached")
            task = self._downloads[model] = asyncio.create_task(weights.download(model))
        return await asyncio.shield(task)

    async def start(self, name: str, pool: Pool, plan: Plan, gpus: list[Gpu]) -> Running:
        assert pool.model
        if plan.is_emulated:
            return await self._start_emulator(name, plan)
        weights_path = await self.fetch(pool.model)
        private_dir = self._make_folders()
        launch = base.Launch(
            pool=pool,
            model=str(weights.local_path(pool.model) or pool.model),
            weights_path=weights_path,
            served_as=public_name(pool),
            port=self._free_port(),
            key=secrets.token_hex(24),
            private_dir=private_dir,
            has_gpu=bool(gpus),
            threads=None if gpus else _share_of_cores(self._replica_count),
            handover_port=None if pool.role == "both" else self._free_port(),
        )
        command = plan.dialect.command(launch)
        process = await EngineProcess.start(
            [*plan.program, *command.arguments],
            self._environment(launch.threads, gpus) | command.environment,
            self.log_dir / f"{name}.log",
            private_dir,
        )
        key = launch.key if command.takes_key else None
        return Running(process, Address("127.0.0.1", launch.port), key, launch.handover_port)

    async def _start_emulator(self, name: str, plan: Plan) -> Running:
        """It is told its age, so that a fault that was set for a time does not strike twice."""
        now = time.monotonic()
        born_at, last = self._emulated.get(name, (now, None))
        if last and last.exit_code == _LOST_EXIT_CODE:
            raise HeadwayError(f"{name} is lost for good, by an emulated fault. Remove it.")
        private_dir, port = self._make_folders(), self._free_port()
        process = await EngineProcess.start(
            [*plan.program, name, str(port), str(now - born_at)],
            self._environment(None, []),
            self.log_dir / f"{name}.log",
            private_dir,
        )
        self._emulated[name] = born_at, process
        return Running(process, Address("127.0.0.1", port), None)

    def _make_folders(self) -> Path:
        """The logs' folder, and one of the engine's own, which is returned."""
        try:
            self.log_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
            return Path(tempfile.mkdtemp(prefix="headway-"))
        except OSError as error:
            raise HeadwayError(
                f"Cannot create {error.filename}: {error.strerror}. Set --log-dir or TMPDIR."
            ) from None

    async def stop(self, running: Running) -> None:
        await running.process.stop()
        self._ports -= {running.address.port, running.handover_port}

    def _environment(self, threads: int | None, gpus: list[Gpu]) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k not in self._secret_variables}
        cores = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        environment = _QUIET | _LOOPBACK | cores | inherited
        if gpus:
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order that nvidia-smi uses
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.device for gpu in gpus)
        return environment

    def _free_port(self) -> int:
        while True:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port: int = probe.getsockname()[1]
            if port not in self._ports:  # promised to an engine that has not bound it yet
                self._ports.add(port)
                return port


def public_name(pool: Pool) -> str:
    """What clients call a launched model: `served_as`, the Hub id, or the file or folder's name."""
    assert pool.model
    if pool.served_as:
        return pool.served_as
    if weights.is_gguf(pool.model):
        return Path(pool.model.rpartition(":")[2]).stem
    path = weights.local_path(pool.model)
    return path.resolve().name if path else pool.model


def is_emulated(pool: Pool) -> bool:
    return pool.engine_command[: len(EMULATOR)] == EMULATOR


def check_pool(pool: Pool) -> None:
    """What can be said of a launched pool on any machine."""
    assert pool.model
    if is_emulated(pool):
        return
    if name := _launchable(pool) or ("llamacpp" if weights.is_gguf(pool.model) else None):
        check_arguments(pool, DIALECTS[name])


def check_arguments(pool: Pool, dialect: Dialect) -> base.Launching:
    assert pool.model
    rules, where = _rules(dialect), f"Pool {pool.name!r}"
    if taken := rules.reserved & {base.flag_name(name) for name in pool.engine_args}:
        raise InputError(
            f"{where}: Headway sets the engine's {min(taken)!r} itself. Remove it from the engine "
            "arguments; the pool's own keys are model, served_as and tp."
        )
    if pool.precision and pool.precision not in rules.precisions:
        raise InputError(
            f"{where}: {dialect.name} cannot be set to {pool.precision}. Remove the precision, "
            "and name a model that is stored in it."
        )
    if dialect.name == "llamacpp" and not weights.is_gguf(pool.model):
        raise InputError(f"{where}: llama-server needs a GGUF file, and {pool.model} is not one.")
    return rules


def _launchable(pool: Pool) -> str | None:
    if pool.engine_command and not pool.engine:
        raise InputError(f"Pool {pool.name!r} has an engine_command. Say which engine it runs.")
    if pool.engine and pool.engine not in LAUNCHABLE_ENGINES:
        raise InputError(
            f"Headway does not launch {pool.engine}. Start it yourself and pass --backend URL, "
            f"or choose from: {', '.join(LAUNCHABLE_ENGINES)}."
        )
    return pool.engine


def _rules(dialect: Dialect) -> base.Launching:
    assert dialect.launching
    return dialect.launching


def _find_program(pool: Pool, rules: base.Launching) -> list[str] | None:
    """Looks beside Headway's own interpreter first, since its environment may not be active."""
    name, *arguments = pool.engine_command or (rules.program,)
    beside = shutil.which(name, path=Path(sys.executable).parent)
    if beside and name == "transformers" and not all(map(_is_installed, ("torch", "fastapi"))):
        beside = None  # the library is here, without what its server needs
    found = beside or shutil.which(os.path.expanduser(name))  # noqa: PTH111 - keeps a leading ./
    return [found, *arguments] if found else None


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _share_of_cores(replicas: int) -> int | None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // replicas) if replicas > 1 else None

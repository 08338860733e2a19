"""Keeps one launched engine running: starts it, watches it, and restarts it with back-off."""

import asyncio
import time
from typing import Protocol

import aiohttp

from headway.engines.client import EngineClient
from headway.engines.gpus import Gpu
from headway.engines.launcher import LocalLauncher, Plan, Running
from headway.engines.monitor import Monitor, Observer
from headway.errors import HeadwayError
from headway.scheduler import Event

_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 60.0
_STABLE_S = 60.0  # a run this long forgives the crashes before it
_POLL_S = 0.25
_PROGRESS_S = 10.0


class Owner(Observer, Protocol):
    def say(self, message: str) -> None: ...
    def could_not_start(self, error: HeadwayError) -> None: ...


class Supervisor:
    def __init__(
        self, owner: Owner, launcher: LocalLauncher, session: aiohttp.ClientSession
    ) -> None:
        self._owner = owner
        self._launcher = launcher
        self._session = session
        self._clock = time.monotonic
        self._passed_at: float | None = None
        self.monitor: Monitor | None = None
        self.running: Running | None = None
        self.gpus: list[Gpu] = []
        self.needs_gpus = False
        self.restarts = 0

    async def run(self) -> None:
        """Runs until cancelled, and leaves no process behind."""
        backoff_s = _FIRST_BACKOFF_S
        try:
            while True:
                self._passed_at = None
                try:
                    await self._run_once()
                except HeadwayError as error:
                    self._owner.could_not_start(error)
                if self._passed_at is not None and self._clock() - self._passed_at > _STABLE_S:
                    backoff_s = _FIRST_BACKOFF_S
                self._owner.say(f"restarting in {backoff_s:g} s")
                await asyncio.sleep(backoff_s)
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
                self.restarts += 1
        finally:
            if self.gpus:
                self._launcher.gpus.give_back(self.gpus)

    async def _run_once(self) -> None:
        owner, pool = self._owner, self._owner.pool
        assert pool.model
        plan = self._launcher.plan(pool)
        if not plan.is_emulated:
            await self._launcher.fetch(pool.model)
        await self._take_gpus(plan)
        self.running = running = await self._launcher.start(owner.name, pool, plan, self.gpus)
        try:
            where = f"GPU {','.join(gpu.device for gpu in self.gpus)}" if self.gpus else "this host"
            owner.say(f"starting {plan.engine} on {where}; its log is {running.process.log}")
            reason = await self._attend(running, plan)
            if self.monitor and self.monitor.passed_at is not None:
                self._passed_at = self.monitor.passed_at
                owner.happened(Event.FAILED, reason)
        finally:
            self.monitor = self.running = None
            await asyncio.shield(self._launcher.stop(running))
        if self._passed_at is None:
            tail = "".join(f"\n  | {line[:300]}" for line in running.process.last_words())
            raise HeadwayError(
                f"{plan.engine} did not start for {owner.name}: {reason}. "
                f"From its log, {running.process.log}:{tail or ' (empty)'}"
            )

    async def _take_gpus(self, plan: Plan) -> None:
        if plan.gpu_count and not self.gpus:
            if len(self._launcher.gpus.free) < plan.gpu_count:
                self.needs_gpus = True
                self._owner.say("waiting for a free GPU")
            self.gpus = await self._launcher.gpus.take(plan.gpu_count, self._owner.pool.gpu)
            self.needs_gpus = False

    async def _attend(self, running: Running, plan: Plan) -> str:
        """Stays with the process until it ends or must be ended, and says why."""
        client = EngineClient(self._session, running.address, running.key)
        self.monitor = monitor = Monitor(self._owner, client, booting=plan.dialect.name)
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(monitor.run())
            ends = [
                group.create_task(running.process.wait()),
                group.create_task(self._until_hopeless(running, monitor)),
            ]
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in (watching, *ends):
                task.cancel()
        return done.pop().result()

    async def _until_hopeless(self, running: Running, monitor: Monitor) -> str:
        replica = self._owner.replica
        started_at = told_at = self._clock()
        while True:
            await asyncio.sleep(_POLL_S)
            now, timeouts = self._clock(), replica.spec.timeouts
            failing_since = monitor.failing_since
            if failing_since and now - max(failing_since, replica.alive_at) > timeouts.idle_s:
                return monitor.problem
            if monitor.passed_at is not None:
                continue
            if now - started_at > timeouts.start_s:
                return f"it was not ready within timeouts.start ({timeouts.start_s:g} s)"
            if now - told_at > _PROGRESS_S:
                told_at = now
                last = "".join(f": {line[:100]}" for line in running.process.tail(1))
                self._owner.say(f"loading, {now - started_at:.0f} s{last}")

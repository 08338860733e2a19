"""The replicas that the gateway has, and the steps from those to the ones that it should have."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from headway.config import Address, Backend, Fleet, Gateway, Pool
from headway.config.fleet import MAX_REPLICAS
from headway.engines import LocalLauncher
from headway.engines.launcher import public_name
from headway.errors import HeadwayError, InputError, suggest
from headway.gateway.dispatcher import Dispatcher
from headway.gateway.member import Member, Recipe
from headway.gateway.pairing import check_pairs
from headway.scheduler import Event, Replica, State, StateChanged, TokenEstimator
from headway.scheduler.pace import Pace

Wanted = list[tuple[Pool, Recipe]]


@dataclass
class Model:
    """A name that clients may ask for."""

    members: list[Member] = field(default_factory=list)
    routes: set[str] = field(default_factory=set)
    tokens: TokenEstimator = field(default_factory=TokenEstimator)


def refuse_own_address(url: Address, settings: Gateway) -> None:
    """vLLM's default port is Headway's too, and a request sent there would go round for ever."""
    hosts = {"127.0.0.1", "localhost", "0.0.0.0"}
    same_host = url.host == settings.host or {url.host, settings.host} <= hosts
    if same_host and url.port == settings.port:
        raise InputError(
            f"The backend {url} is where Headway itself would listen. Give Headway another --port."
        )


def wanted_replicas(fleet: Fleet, launcher: LocalLauncher) -> Wanted:
    """Does everything that can fail, so that a bad file changes nothing."""
    launcher.check_room((pool, pool.launch_count) for pool in fleet.pools if pool.launch_count)
    check_pairs(
        fleet.pools, lambda pool: pool.engine if pool.backends else launcher.plan(pool).dialect.name
    )
    wanted: Wanted = []
    for listed in fleet.pools:
        pool = replace(
            listed, timeouts=listed.timeouts or fleet.timeouts, slo=listed.slo or fleet.slo
        )
        for backend in pool.backends:
            refuse_own_address(backend.url, fleet.gateway)
        wanted += [(pool, Recipe.attached(pool, backend)) for backend in pool.backends]
        wanted += [(pool, Recipe.launched(pool))] * pool.launch_count
    return wanted


class Roster:
    def __init__(
        self,
        dispatcher: Dispatcher,
        launcher: LocalLauncher,
        session: aiohttp.ClientSession,
        say: Callable[[str], None],
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self.dispatcher = dispatcher
        self.launcher = launcher
        self.session = session
        self._say = say
        self.spawn = spawn
        self.members: dict[str, Member] = {}
        self.models: dict[str, Model] = {}
        self.pools: dict[str, Pool] = {}
        self.listening = Gateway()
        # Resolved once every first replica has been tried; fails if an engine could not start.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._made: Counter[str] = Counter()
        self._paces: defaultdict[tuple[Any, ...], Pace] = defaultdict(Pace)
        self._stopping: set[Member] = set()
        dispatcher.on_state = self._on_state
        dispatcher.on_check = self._on_check

    def apply(self, wanted: Wanted) -> None:
        """Keeps the members that are still wanted, starts the missing, and retires the rest."""
        self.pools = {pool.name: pool for pool, _ in wanted}
        spare = [m for m in self.members.values() if not (m.is_leaving and _is_draining(m))]
        spare.sort(key=lambda member: (member.is_leaving, not member.replica.is_serving))
        new = []
        for pool, recipe in wanted:
            if kept := next((member for member in spare if member.recipe == recipe), None):
                spare.remove(kept)
                kept.is_leaving, kept.successors = False, []
                kept.retune(pool)
            else:
                new.append(self._enrol(pool, recipe))
        for old in spare:
            old.is_leaving = True
            old.successors += [
                member
                for member in new
                if member.pool.name == old.pool.name
                or member.names.keys() & old.names
                or not member.names
            ]
        self.changed()

    def add(self, pool_name: str | None, backend: Backend | None) -> Member:
        """Attaches `backend` to a pool, or with none launches one more of the pool's engines."""
        if pool_name is None and len(self.pools) == 1:
            (pool_name,) = self.pools
        if pool_name not in self.pools:
            raise InputError(f"Name a pool that exists. {suggest(pool_name or '', self.pools)}")
        if len(self.members) >= MAX_REPLICAS:
            raise InputError(
                f"The gateway holds {MAX_REPLICAS} replicas already. Remove one first."
            )
        pool = self.pools[pool_name]
        staying = [member for member in self.members.values() if not member.is_leaving]
        if backend is None:
            if pool.backends:
                raise InputError(f"Pool {pool.name!r} launches no engines. Give the replica's url.")
            launched = [member.pool for member in staying if member.supervisor]
            self.launcher.check_room((each, 1) for each in (*launched, pool))
            recipe = Recipe.launched(pool)
        else:
            if any(m.recipe.address == backend.url and m.pool.name == pool.name for m in staying):
                raise InputError(f"Pool {pool.name!r} has {backend.url} already.")
            refuse_own_address(backend.url, self.listening)
            if not pool.backends:
                blank = Pool(pool.name, pool.model, public_name(pool), pool.role, slo=pool.slo)
                pool = replace(
                    blank, backends=(backend,), timeouts=pool.timeouts, kv_events=pool.kv_events
                )
            recipe = Recipe.attached(pool, backend)
        member = self._enrol(pool, recipe)
        self.changed()
        return member

    def remove(self, member: Member) -> None:
        member.is_leaving, member.successors = True, []
        self.changed()
        self.reconcile(self.dispatcher.now())

    def changed(self) -> None:
        """Lists the models anew. The rest of a change follows at the next `reconcile`."""
        models: dict[str, Model] = {}
        for member in self.members.values():
            for name in member.names if not member.is_leaving or _is_needed(member) else ():
                if name not in models:
                    known = self.models.get(name)
                    models[name] = Model(tokens=known.tokens) if known else Model()
                models[name].members.append(member)
                models[name].routes |= member.replica.spec.traits
        self.models = models

    def reconcile(self, now: float) -> None:
        for member in list(self.members.values()):
            if member.link:
                member.link.upstream.sweep(now)
            if not member.is_leaving or member in self._stopping:
                continue
            if not _is_draining(member) and self._may_drain(member):
                member.happened(Event.DRAIN, "it is being removed")
            if member.replica.state is State.DRAINED:
                self._stopping.add(member)
                self.spawn(self._dismiss(member))

    async def stop(self) -> None:
        await asyncio.gather(*(member.stop() for member in self.members.values()))

    def say(self, message: str) -> None:
        """After a failed start, the error is the last word."""
        if not (self.started.done() and self.started.exception()):
            self._say(message)

    def could_not_start(self, error: HeadwayError) -> None:
        if self.started.done():
            self.say(str(error))
        else:
            self.started.set_exception(error)

    def _enrol(self, pool: Pool, recipe: Recipe) -> Member:
        name = f"{pool.name}-{self._made[pool.name]}"
        self._made[pool.name] += 1
        self.members[name] = member = Member(name, pool, recipe, self._paces[recipe.identity], self)
        member.start()
        return member

    def _may_drain(self, leaving: Member) -> bool:
        """A replica goes only when that costs no request."""
        waiting = self.dispatcher.scheduler.waiting
        if any(name not in self.models and waiting.line(name) for name in leaving.names):
            return False  # nothing else will serve these
        if not leaving.replica.is_serving:
            return True
        return not _is_needed(leaving) or self._must_give_way(leaving)

    def _must_give_way(self, leaving: Member) -> bool:
        """With no GPU to spare, old replicas go one by one, each once the last new one serves."""
        if not (leaving.supervisor and leaving.supervisor.gpus):
            return False
        launched = [(m, m.supervisor) for m in self.members.values() if m.supervisor]
        is_under_way = any(
            supervisor.gpus
            and (_is_draining(member) if member.is_leaving else not member.has_served)
            for member, supervisor in launched
        )
        return not is_under_way and any(supervisor.needs_gpus for _, supervisor in launched)

    async def _dismiss(self, member: Member) -> None:
        await member.stop()
        del self.members[member.name]
        self._stopping.remove(member)
        if all(other.recipe.identity != member.recipe.identity for other in self.members.values()):
            self._paces.pop(member.recipe.identity, None)
        scheduler = self.dispatcher.scheduler
        self.dispatcher.carry_out(scheduler.removed(member.replica, self.dispatcher.now()))
        member.say("removed")

    def _on_check(self, replica: Replica) -> None:
        self.members[replica.name].doubt()

    def _on_state(self, change: StateChanged) -> None:
        member, reason = self.members[change.replica.name], change.replica.reason
        if change.after is State.READY and member.link:
            member.has_served = True
            reason = f"{member.link.info.dialect.name} at {member.link.client.address}"
        elif change.after is State.DOWN and member.recipe.address:
            reason = f"{member.recipe.address}: {reason}"
        self.changed()
        member.say(f"{change.after} ({reason})" if reason else change.after)
        is_starting = (other.replica.state is State.STARTING for other in self.members.values())
        if not self.started.done() and not any(is_starting):
            self.started.set_result(None)


def _is_needed(leaving: Member) -> bool:
    """A replica that is being replaced goes on serving until its successors do."""
    return not _is_draining(leaving) and any(
        not (member.is_leaving or member.has_served or _is_draining(member))
        for member in leaving.successors
    )


def _is_draining(member: Member) -> bool:
    return member.replica.state in (State.DRAINING, State.DRAINED)

"""The scheduler. Each public method is a fact, takes `now`, and returns the actions it causes."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from headway.config import Limits
from headway.scheduler import deadlines
from headway.scheduler.actions import Abort, Action, Check, Dispatch, Refusal, Reject, StateChanged
from headway.scheduler.index import PrefixIndex
from headway.scheduler.lifecycle import TRANSITIONS, Event, State
from headway.scheduler.policies import Policy
from headway.scheduler.queue import WaitingRoom
from headway.scheduler.replica import Load, Replica, ReplicaSpec
from headway.scheduler.request import Attempt, Fault, Request, Reservation, Usage
from headway.scheduler.stages import Choice

# When one slot opens, this many waiting requests are offered it. A tick offers it to all.
_LOOKAHEAD = 32
_SCRAPE_TRUSTED_S = 5.0
_ODD_SILENCE_S = 1.0
_MAX_BUSY_S = 5.0
# "Busy" is not a failure, but a request that hears it this often is given it as its answer.
_MAX_BUSY_WAITS = 16
# Per round of as many dispatches as there are replicas: the last fifty rounds or so count.
_KEEP_WRITTEN = 0.98


class Scheduler:
    def __init__(self, policy: Policy, limits: Limits) -> None:
        self.policy = policy
        self.limits = limits
        self.replicas: list[Replica] = []
        self.waiting = WaitingRoom()
        self.index = PrefixIndex()
        self._serving: dict[str, list[Replica]] = {}  # by model: those that a request may go to
        self._decoders: dict[str, list[Replica]] = {}  # and those that follow a prefill replica
        self._shared_traits: dict[str, frozenset[str]] = {}  # those that all who serve a model have
        self._sharers: Counter[int] = Counter()  # running requests, by their last cached block
        self._arrivals = 0
        self._dispatches = 0
        self._actions: list[Action] = []
        self._changed_at: float | None = None  # set while those who wait have not seen a change

    # Facts about requests

    def arrived(self, request: Request, now: float) -> list[Action]:
        self._arrivals += 1
        request.number, request.arrived_at = self._arrivals, now
        # Whoever still waits was offered every opening and passed, so this jumps no queue.
        if not self._settle(request, now):
            line = self.waiting.line(request.model)
            verdicts = (admit(request, line, self.limits) for admit in self.policy.admit)
            if refusal := next(filter(None, verdicts), None):
                self._reject(request, refusal, now)
            else:
                self.waiting.enter(request, now)
        return self._take_actions()

    def first_token(self, request: Request, now: float) -> list[Action]:
        if request.attempt is not None:
            reservation = request.attempt.answering
            reservation.first_token_at = now
            reservation.replica.end_prefill(reservation)
            reservation.replica.advance(reservation, 1, now)
        return []

    def progressed(self, request: Request, output_tokens: int, now: float) -> list[Action]:
        """The attempt has produced more since the last report, or its reader is holding it up."""
        if request.attempt is not None:
            reservation = request.attempt.answering
            reservation.replica.advance(reservation, output_tokens, now)
        return []

    def progressed_together(self, replica: Replica, later_tokens: int, now: float) -> None:
        """In place of `progressed`: the sum over a replica's answers, less their first tokens."""
        replica.advance_all(later_tokens, now)

    def had_progressed(self, request: Request, tokens: int) -> None:
        """Before an attempt ends: its own part of the last such sum."""
        if request.attempt is not None:
            request.attempt.answering.replica.unpool(request.attempt.answering, tokens)

    def prefilled(self, request: Request, usage: Usage, now: float) -> list[Action]:
        """A prefill replica has handed the prompt over, and the answering one is sent the rest."""
        assert request.attempt is not None
        prefill, decode = request.attempt.reservations
        prefill.first_token_at = prefill.replica.alive_at = now
        prefill.replica.learn(prefill, usage, now)
        self._give_back(prefill)
        request.attempt = Attempt((decode,), answering=decode)
        decode.replica.take_over(decode, now)
        self._fill(prefill.replica, now)
        return self._take_actions()

    def finished(self, request: Request, usage: Usage, now: float) -> list[Action]:
        if request.attempt is not None:
            reservation = request.attempt.answering
            reservation.replica.learn(reservation, usage, now)
            reservation.replica.alive_at = now
            reservation.replica.busy_until = 0.0
        return self.closed(request, now)

    def closed(self, request: Request, now: float) -> list[Action]:
        """Nobody wants an answer any more. Harmless if the request is already over."""
        if request.attempt is None:
            self.waiting.leave(request, now)
        elif now - (working := request.attempt.reservations[0]).replica.alive_at > _ODD_SILENCE_S:
            # Clients that give up before the deadline would otherwise hide a hang for ever.
            self._forget_unread_prompt(working)
            self._actions.append(Check(working.replica))
        for reservation in self._release(request):
            self._fill(reservation.replica, now)
        return self._take_actions()

    def failed(
        self, request: Request, fault: Fault, now: float, *, retry: bool, retry_after_s: float = 1.0
    ) -> list[Action]:
        """The attempt failed. With `retry` the request is placed again or rejected."""
        if request.attempt is None:
            return []
        reservation = request.attempt.reservations[0]
        replica = reservation.replica
        self._forget_unread_prompt(reservation)
        released = self._release(request)
        self._judge(replica, request, fault, retry_after_s, now)
        if retry and request.failures >= self.limits.attempts:
            self._reject(request, Refusal.ATTEMPTS_USED, now)
        elif retry and not self._settle(request, now):
            self.waiting.enter(request, now)
        for reservation in released:
            self._fill(reservation.replica, now)
        return self._take_actions()

    # Facts about replicas

    def added(self, replica: Replica, now: float) -> list[Action]:
        self.replicas.append(replica)
        self.index.add_replica(replica)
        return self.described(replica, replica.spec, now)

    def removed(self, replica: Replica, now: float) -> list[Action]:
        assert not replica.reservations, "drain a replica before removing it"
        self.replicas.remove(replica)
        self.index.remove_replica(replica)
        self._fleet_changed(now)
        return self._take_actions()

    def described(self, replica: Replica, spec: ReplicaSpec, now: float) -> list[Action]:
        replica.spec, replica.calm_until = spec, 0.0
        self._fleet_changed(now)
        return self._take_actions()

    def happened(self, replica: Replica, event: Event, reason: str, now: float) -> list[Action]:
        self._transition(replica, event, reason, now)
        return self._take_actions()

    def hung(self, replica: Replica, reason: str, now: float) -> list[Action]:
        """It will not finish what it holds: it is frozen, asleep or past its deadline."""
        self._give_up_on(replica, reason, now)
        return self._take_actions()

    def scraped(self, replica: Replica, load: Load, now: float) -> list[Action]:
        replica.take_scrape(load, now)
        return []

    def evicted(self, replica: Replica, keys: Sequence[int] | None) -> None:
        """The engine says that it no longer holds these blocks; with `None`, any."""
        if keys is None:
            self.index.clear(replica)
        else:
            self.index.forget(replica, keys)

    def tick(self, now: float) -> list[Action]:
        for replica in self.replicas:
            if now - replica.scraped_at > _SCRAPE_TRUSTED_S:
                replica.foreign_requests = 0  # stale is not saturated
            if now >= replica.calm_until and len(replica.reservations) > replica.standby:
                self._watch(replica, now)
        for request in list(self.waiting) if self.waiting.lines else ():
            assert request.queued_at is not None
            if request.waited_s + now - request.queued_at > self.limits.queue_time_s:
                self._reject(request, Refusal.QUEUE_TIMEOUT, now)
        for model in list(self.waiting.lines):
            self._offer([model], self._serving.get(model, []), None, now)
        return self._take_actions()

    # Placing

    def _settle(self, request: Request, now: float) -> bool:
        """Dispatches the request, or rejects it if waiting is hopeless. False is "not yet"."""
        candidates = self._serving.get(request.model, [])
        if candidates and (request.failed_on or request.needs - self._shared_traits[request.model]):
            candidates = [replica for replica in candidates if _may_take(replica, request)]
        decoders = []
        if request.model in self._decoders:
            decoders = [r for r in self._decoders[request.model] if _may_take(r, request)]
            if not any(replica.has_room(now) for replica in decoders):
                unsplit = [replica for replica in candidates if replica.spec.role == "both"]
                if decoders and candidates and not unsplit:
                    return False
                candidates = unsplit
        if candidates:
            return self._place(request, candidates, decoders, now)
        if any(_may_take_later(replica, request) for replica in self.replicas):
            return False
        self._reject(request, Refusal.NO_REPLICA, now)
        return True

    def _place(
        self, request: Request, candidates: list[Replica], decoders: list[Replica], now: float
    ) -> bool:
        keys = request.blocks.keys
        cached = self.index.match(keys) if keys else {}
        sharers = self._sharers.get(keys[next(reversed(cached.values())) - 1], 0) if cached else 0
        choice = Choice(request, now, cached, sharers, self._may_wait(request, now))
        replica = decoder = self.policy.choose(choice, candidates)
        if replica and replica.spec.role == "prefill":
            decoder = self.policy.choose(Choice(request, now, {}, 0, False), decoders)
        if replica is None or decoder is None:
            return False

        if request.queued_at is not None:
            self.waiting.leave(request, now)
        depth = cached.get(replica, 0)
        reservation = replica.reserve(request, depth, now)
        if decoder is replica:
            request.attempt = Attempt((reservation,), reservation)
        else:
            answering = decoder.reserve(request, 0, now)
            request.attempt = Attempt((reservation, answering), answering)
        request.attempts += 1
        if depth:
            self._sharers[keys[depth - 1]] += 1
        if keys:
            self.index.insert(replica, request.blocks, request.input_tokens, depth)
        self._dispatches += 1
        replica.turn = decoder.turn = self._dispatches
        if not self._dispatches % len(self.replicas):
            for each in self.replicas:
                each.written_tokens *= _KEEP_WRITTEN
        self._actions.append(Dispatch(request, replica))
        return True

    def _may_wait(self, request: Request, now: float) -> bool:
        """Whether it can pass up an opening with no risk of being refused for that."""
        line = self.waiting.lines.get(request.model, ())
        if request.queued_at is None and len(line) >= self.limits.queue:
            return False
        return now - request.arrived_at < self.limits.queue_time_s / 2

    def _fill(self, replica: Replica, now: float) -> None:
        """Follows a release: hands the room on, or ends a drain."""
        if not replica.reservations and replica.state is State.DRAINING:
            self._transition(replica, Event.EMPTIED, replica.reason, now)
        elif self.waiting.lines and replica.is_serving:
            models = [model for model in self.waiting.lines if model in replica.spec.models]
            self._offer(models, [replica], _LOOKAHEAD, now)

    def _offer(self, models: list[str], among: list[Replica], most: int | None, now: float) -> None:
        if any(replica.has_room(now) for replica in among):
            in_order = self.policy.order(self.waiting.for_models(models), now)
            for request in list(islice(in_order, most)):
                if self._settle(request, now) and not any(r.has_room(now) for r in among):
                    return

    def _release(self, request: Request) -> tuple[Reservation, ...]:
        attempt, request.attempt = request.attempt, None
        if attempt is None:
            return ()
        for reservation in attempt.reservations:
            self._give_back(reservation)
        return attempt.reservations

    def _give_back(self, reservation: Reservation) -> None:
        reservation.replica.release(reservation)
        if reservation.cached_blocks:
            key = reservation.request.blocks.keys[reservation.cached_blocks - 1]
            self._sharers[key] -= 1
            if not self._sharers[key]:
                self._sharers.pop(key)

    def _forget_unread_prompt(self, reservation: Reservation) -> None:
        if reservation.first_token_at is None:
            new_keys = reservation.request.blocks.keys[reservation.cached_blocks :]
            self.index.forget(reservation.replica, new_keys)

    def _reject(self, request: Request, refusal: Refusal, now: float) -> None:
        self.waiting.leave(request, now)
        self._actions.append(Reject(request, refusal, self._retry_after_s(request.model)))

    def _retry_after_s(self, model: str) -> float:
        """About the time in which a quarter of the line will have moved on."""
        finishes_per_s = sum(
            len(replica.reservations) / request_s
            for replica in self._serving.get(model, [])
            if (request_s := replica.pace.request_s.value)
        )
        wait_s = len(self.waiting.line(model)) / 4 / finishes_per_s if finishes_per_s else 0.0
        return min(60.0, max(1.0, wait_s))

    # Judging replicas

    def _judge(
        self, replica: Replica, request: Request, fault: Fault, retry_after_s: float, now: float
    ) -> None:
        if fault is Fault.BUSY:
            replica.busy_until = now + min(max(retry_after_s, 0.1), _MAX_BUSY_S)
            if not replica.reservations or request.attempts >= _MAX_BUSY_WAITS:
                request.failed_on[replica] = replica.recoveries
            return
        request.failed_on[replica] = replica.recoveries
        if fault is not Fault.UNREACHABLE:
            request.failures += 1
        if fault in (Fault.UNREACHABLE, Fault.LOST):
            self._transition(replica, Event.DOUBTED, "a connection to it failed", now)
        self._actions.append(Check(replica))

    def _watch(self, replica: Replica, now: float) -> None:
        allowed_s = deadlines.allowance_s(replica)
        if (silent_s := now - replica.alive_at) > allowed_s:
            self._give_up_on(replica, f"it held requests and was silent for {silent_s:.0f} s", now)
            return
        for reservation in replica.reservations:
            if deadlines.is_stuck(reservation, allowed_s, now):
                self._abort(reservation)
        deadlines.end_unseen_prefills(replica, now)
        replica.calm_until = deadlines.calm_until(replica)

    def _give_up_on(self, replica: Replica, reason: str, now: float) -> None:
        self._transition(replica, Event.FAILED, reason, now)
        if any(not reservation.aborted for reservation in replica.reservations):
            self._actions.append(Check(replica))
        for reservation in replica.reservations:
            self._abort(reservation)

    def _abort(self, reservation: Reservation) -> None:
        if not (reservation.aborted or reservation.standby):
            reservation.aborted = True
            self._actions.append(Abort(reservation.request))

    def _transition(self, replica: Replica, event: Event, reason: str, now: float) -> None:
        before = replica.state
        if (after := TRANSITIONS[before].get(event)) is None:
            return
        replica.state, replica.reason = after, reason
        if after is State.READY:
            replica.recoveries += 1
        elif after is State.DOWN:
            self.index.clear(replica)
            replica.written_tokens = 0.0
        self._actions.append(StateChanged(replica, before, after))
        self._fleet_changed(now)
        if after is State.DRAINING:
            self._fill(replica, now)

    def _fleet_changed(self, now: float) -> None:
        self._serving, self._decoders = {}, {}
        for replica in sorted(self.replicas, key=lambda replica: replica.spec.role != "decode"):
            for model in replica.spec.models if replica.is_serving else ():
                if replica.spec.role == "decode":
                    self._decoders.setdefault(model, []).append(replica)
                elif replica.spec.role == "both" or model in self._decoders:
                    self._serving.setdefault(model, []).append(replica)
        self._shared_traits = {
            model: frozenset.intersection(*(replica.spec.traits for replica in replicas))
            for model, replicas in self._serving.items()
        }
        self._changed_at = now

    def _take_actions(self) -> list[Action]:
        # Those who wait are placed last, lest they go to a replica that the same fact takes down.
        if (now := self._changed_at) is not None:
            self._changed_at = None
            for request in list(self.policy.order(self.waiting, now)):
                self._settle(request, now)
        actions, self._actions = self._actions, []
        return actions

    def check_integrity(self) -> None:
        """Every count equals the sum over the reservations that are held."""
        self.index.check_integrity()
        for replica in self.replicas:
            replica.check_integrity()
        assert dict(self._sharers) == Counter(
            held.request.blocks.keys[held.cached_blocks - 1]
            for replica in self.replicas
            for held in replica.reservations
            if held.cached_blocks
        )
        assert all(r.attempt is None and r.queued_at is not None for r in self.waiting)


def _may_take(replica: Replica, request: Request) -> bool:
    """A replica that failed a request gets it again only once it has recovered."""
    return (
        request.needs <= replica.spec.traits
        and request.failed_on.get(replica) != replica.recoveries
    )


def _may_take_later(replica: Replica, request: Request) -> bool:
    spec = replica.spec
    return replica.is_expected and request.model in spec.models and request.needs <= spec.traits

"""The scheduler's laws under any order of facts, and its deadlines in virtual time."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headway.config import Limits, Slo
from headway.config.fleet import POLICIES
from headway.prefix import text_blocks
from headway.scheduler import (
    Abort,
    Dispatch,
    Event,
    Fault,
    Load,
    Reject,
    Replica,
    ReplicaSpec,
    Request,
    Scheduler,
    State,
    TokenEstimator,
    Usage,
    policy_named,
)
from headway.scheduler.forecast import TYPICAL_SPEED
from headway.scheduler.lifecycle import TRANSITIONS
from headway.scheduler.replica import Shape
from headway.scheduler.tenants import Tenant, Terms

MODELS = st.sampled_from([{"a"}, {"b"}, {"a", "b"}]).map(frozenset)
PICK = st.integers(0, 100)
GOAL = Slo(ttft_s=1.0, tpot_s=0.02)


class AnyOrderOfFacts(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(["auto", "auto", *POLICIES]), has_tenants=st.booleans())
    def start(self, policy, has_tenants):
        self.scheduler = Scheduler(policy_named(policy), Limits(queue=3, queue_time_s=100))
        self.now = 0.0
        self.requests, self.running, self.outcomes = [], [], Counter()
        terms = Terms(slo=GOAL), Terms(priority=1, weight=3), Terms(input_tokens_per_minute=9000)
        self.tenants = [Tenant("t", each) for each in terms] if has_tenants else [None]
        for _ in range(2):
            self.add(frozenset("ab"), 2, False, "both", None)
            self.happen(-1, Event.PASSED)

    def apply(self, actions):
        for action in actions:
            if isinstance(action, Dispatch):
                request, replica = action.request, action.replica
                assert request not in self.running
                assert not self.outcomes[request]
                assert replica.is_serving
                assert request.model in replica.spec.models
                assert request.failures < self.scheduler.limits.attempts
                self.running.append(request)
            elif isinstance(action, Reject):
                assert action.request not in self.running
                self.outcomes[action.request] += 1
            elif isinstance(action, Abort):
                assert action.request in self.running

    def take_running(self, pick):
        return self.running.pop(pick % len(self.running))

    @rule(
        models=MODELS,
        slots=st.sampled_from([1, 3, 100]),
        restarts=st.booleans(),
        role=st.sampled_from(["both", "both", "prefill", "decode"]),
        suits=st.sampled_from([None, Shape(max_input_tokens=200)]),
    )
    def add(self, models, slots, restarts, role, suits):
        spec = ReplicaSpec(
            models,
            role=role,
            slots=slots,
            cache_tokens=50_000,
            restarts=restarts,
            suits=suits,
            slo=GOAL,
            speed=TYPICAL_SPEED if slots > 1 else None,
            may_be_serial=slots == 3,
        )
        self.apply(self.scheduler.added(Replica("r", spec), self.now))

    @precondition(lambda self: self.scheduler.replicas)
    @rule(pick=PICK, load=st.sampled_from([Load(), Load(9, 9)]), is_cleared=st.booleans())
    def scrape(self, pick, load, is_cleared):
        replica = self.scheduler.replicas[pick % len(self.scheduler.replicas)]
        self.apply(self.scheduler.scraped(replica, load, self.now))
        if is_cleared:
            self.scheduler.evicted(replica, None)

    @rule(policy=st.sampled_from(POLICIES))
    def reload(self, policy):
        self.scheduler.policy = policy_named(policy)

    @precondition(lambda self: self.scheduler.replicas)
    @rule(pick=PICK, event=st.sampled_from([*Event, Event.PASSED, "hang", "remove"]))
    def happen(self, pick, event):
        replica = self.scheduler.replicas[pick % len(self.scheduler.replicas)]
        if event == "hang":
            self.apply(self.scheduler.hung(replica, "", self.now))
        elif event == "remove":
            if replica.state is State.DRAINED:
                self.apply(self.scheduler.removed(replica, self.now))
        elif event is not Event.EMPTIED:  # the scheduler's own
            self.apply(self.scheduler.happened(replica, event, "", self.now))

    @rule(
        model=st.sampled_from("ab"),
        families=st.lists(st.integers(0, 2), min_size=1, max_size=6),
        tokens=st.sampled_from([150, 30_000]),
        pick=PICK,
    )
    def arrive(self, model, families, tokens, pick):
        for family in families:
            text = b"%d" % family * 800 + b"%d" % len(self.requests) * 100
            request = Request(model, tokens, text_blocks(text), streamed=bool(family))
            request.tenant = self.tenants[(pick + family) % len(self.tenants)]
            request.conversation_key = family if pick % 2 else None
            self.requests.append(request)
            self.apply(self.scheduler.arrived(request, self.now))

    def hand_over(self, request):
        if len(request.attempt.reservations) > 1:
            self.apply(self.scheduler.prefilled(request, Usage(150, 1, 0), self.now))

    @precondition(lambda self: self.running)
    @rule(pick=PICK, tokens=st.integers(1, 50))
    def progress(self, pick, tokens):
        self.hand_over(request := self.running[pick % len(self.running)])
        self.apply(self.scheduler.first_token(request, self.now))
        self.apply(self.scheduler.progressed(request, tokens, self.now))

    @precondition(lambda self: self.running)
    @rule(pick=PICK)
    def finish(self, pick):
        self.hand_over(self.running[pick % len(self.running)])
        request = self.take_running(pick)
        self.outcomes[request] += 1
        self.apply(self.scheduler.finished(request, Usage(150, 50, 0), self.now))

    @precondition(lambda self: self.running)
    @rule(pick=PICK, fault=st.sampled_from(Fault), retry=st.booleans())
    def fail(self, pick, fault, retry):
        request = self.take_running(pick)
        self.outcomes[request] += not retry
        self.apply(self.scheduler.failed(request, fault, self.now, retry=retry))

    @precondition(lambda self: self.requests)
    @rule(pick=PICK)
    def leave(self, pick):
        request = self.requests[pick % len(self.requests)]
        self.outcomes[request] += request.is_open
        self.running = [other for other in self.running if other is not request]
        self.apply(self.scheduler.closed(request, self.now))

    @rule(seconds=st.sampled_from([0.25, 2, 60]))
    def tick(self, seconds):
        self.now += seconds
        self.apply(self.scheduler.tick(self.now))

    @invariant()
    def each_request_is_in_exactly_one_place(self):
        self.scheduler.check_integrity()
        waiting = list(self.scheduler.waiting)
        held = [r.request for replica in self.scheduler.replicas for r in replica.reservations]
        assert Counter(held) == {r: len(r.attempt.reservations) for r in self.running}
        for tenant in filter(None, self.tenants):
            assert tenant.waiting == sum(request.tenant is tenant for request in waiting)
        assert Counter(set(held)) + Counter(waiting) + self.outcomes == Counter(self.requests)
        assert sum(not request.attempts for request in waiting) <= 2 * self.scheduler.limits.queue
        for replica in self.scheduler.replicas:
            assert len(replica.reservations) <= replica.spec.slots
            assert replica.reservations or replica.state is not State.DRAINING

    def teardown(self):
        """Left to run, everything ends."""
        if not hasattr(self, "scheduler"):
            return
        while self.running or self.scheduler.waiting.lines:
            self.finish(0) if self.running else self.tick(60)
        assert self.outcomes == Counter(self.requests)
        assert not any(r.context_tokens or r.prefill_tokens for r in self.scheduler.replicas)
        self.scheduler.policy = policy_named("auto")
        self.tick(600)
        assert not any(r.kept_tokens for r in self.scheduler.replicas)
        assert not any(request.conversation for request in self.requests)


TestAnyOrderOfFacts = AnyOrderOfFacts.TestCase
TestAnyOrderOfFacts.settings = settings(max_examples=120, stateful_step_count=40)


def test_every_state_can_be_drained_and_can_serve_again():
    for start in State:
        reached, frontier = set(), {start}
        while frontier:
            reached |= frontier
            frontier = {to for state in frontier for to in TRANSITIONS[state].values()} - reached
        assert {State.READY, State.DRAINED} <= reached


@pytest.fixture
def lone():
    scheduler = Scheduler(policy_named("auto"), Limits())
    replica = Replica("r", ReplicaSpec(frozenset("m")))
    scheduler.added(replica, 0)
    scheduler.happened(replica, Event.PASSED, "", 0)
    return scheduler, replica


def aborted_at(scheduler, request, each_second=lambda now: None, start=0):
    for now in range(start + 1, start + 2000):
        each_second(now)
        if Abort(request) in scheduler.tick(now):
            return now - start
    return None


@pytest.mark.parametrize(
    ("request_", "seconds"),
    [
        (Request("m", 10), 31),
        (Request("m", 4000), 231),
        (Request("m", 10, max_output_tokens=100, streamed=False, quiet=True), 81),
        (Request("m", 10, streamed=False, quiet=True), 601),
    ],
    ids=["short", "long prompt", "unstreamed", "unstreamed with no limit"],
)
def test_silence_allowed_before_any_speed_is_known(lone, request_, seconds):
    scheduler, replica = lone
    scheduler.arrived(request_, 0)
    assert aborted_at(scheduler, request_) == seconds
    assert replica.state is State.DOWN


def test_a_replica_known_to_be_fast_is_given_less(lone):
    scheduler, _ = lone
    lesson, request = Request("m", 4000), Request("m", 4000)
    scheduler.arrived(lesson, 0)
    scheduler.first_token(lesson, 0.25)
    scheduler.finished(lesson, Usage(4000, 10, 0), 0.5)
    scheduler.arrived(request, 1)
    assert aborted_at(scheduler, request, start=1) == 33


def test_a_step_counter_shows_an_unstreamed_call_alive_and_then_hung(lone):
    scheduler, replica = lone
    request = Request("m", 10, streamed=False, quiet=True)
    scheduler.arrived(request, 0)

    def scrape(now):
        scheduler.scraped(replica, Load(1, 0, steps=min(now, 1000)), now)

    assert aborted_at(scheduler, request, scrape) == 1031


def test_new_arrivals_do_not_put_off_the_deadline_for_ever(lone):
    scheduler, _ = lone
    first = Request("m", 100)
    scheduler.arrived(first, 0)
    assert aborted_at(scheduler, first, lambda now: scheduler.arrived(Request("m", 100), now)) == 76


def test_one_forgotten_stream_is_ended_without_blaming_its_replica(lone):
    scheduler, replica = lone
    forgotten, flowing = Request("m", 10), Request("m", 10)
    for request in (forgotten, flowing):
        scheduler.arrived(request, 0)
        scheduler.first_token(request, 0)
    assert (
        aborted_at(scheduler, forgotten, lambda now: scheduler.progressed(flowing, now, now)) == 121
    )
    assert replica.state is State.READY


def test_others_load_counts_until_its_scrape_is_stale(lone):
    scheduler, replica = lone
    scheduler.arrived(Request("m", 10), 0)
    scheduler.scraped(replica, Load(running=4, waiting=2), 0)
    assert replica.foreign_requests == 5
    scheduler.tick(6)
    assert replica.foreign_requests == 0


def test_bytes_per_token_is_learned_and_a_cut_prompt_is_ignored():
    estimator = TokenEstimator()
    for _ in range(20):
        estimator.learn(6000, 3000)
        estimator.learn(900_000, 2048)
    assert estimator.estimate(10_000) == pytest.approx(5000, rel=0.01)


def test_a_forgotten_unstreamed_call_is_ended_too(lone):
    scheduler, replica = lone
    forgotten = Request("m", 10, max_output_tokens=100, streamed=False, quiet=True)
    flowing = Request("m", 10)
    for request in (forgotten, flowing):
        scheduler.arrived(request, 0)
    scheduler.first_token(flowing, 0)
    assert (
        aborted_at(scheduler, forgotten, lambda now: scheduler.progressed(flowing, now, now)) == 651
    )
    assert replica.state is State.READY


def test_nothing_is_sent_to_a_replica_that_the_same_tick_gives_up_on():
    scheduler = Scheduler(policy_named("round-robin"), Limits())
    for slots in (1, 2):
        replica = Replica("r", ReplicaSpec(frozenset("m"), slots=slots))
        scheduler.added(replica, 0)
        scheduler.happened(replica, Event.PASSED, "", 0)
        scheduler.arrived(Request("m", 10), 0)
    replica.busy_until = 1.0
    assert not scheduler.arrived(Request("m", 10), 0)

    assert not any(isinstance(action, Dispatch) for action in scheduler.tick(60))

"""How each policy behaves, seen through the real scheduler."""

from collections import Counter, deque
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.config import Limits
from headway.prefix import Blocks, text_blocks
from headway.scheduler import (
    Dispatch,
    Event,
    Load,
    Replica,
    ReplicaSpec,
    Request,
    Scheduler,
    Usage,
    policy_named,
)
from headway.scheduler import index as index_module
from headway.scheduler.index import PrefixIndex


def text(name: object, tokens: int) -> bytes:
    return Random(str(name)).randbytes(4 * tokens)


def request_for(prompt: bytes) -> Request:
    return Request("m", len(prompt) // 4, text_blocks(prompt))


def home_of(request: Request) -> Replica:
    assert request.attempt is not None
    return request.attempt.answering.replica


class Fleet:
    def __init__(self, policy: str, size: int, slots: int = 1024) -> None:
        self.scheduler = Scheduler(policy_named(policy), Limits())
        self.now = 0.0
        spec = ReplicaSpec(models=frozenset({"m"}), slots=slots)
        self.replicas = [Replica(str(number), spec) for number in range(size)]
        for replica in self.replicas:
            self.scheduler.added(replica, self.now)
            self.scheduler.happened(replica, Event.PASSED, "", self.now)

    def start(self, prompt: bytes, prefill_s: float = 0.0) -> Request:
        request = request_for(prompt)
        assert self.scheduler.arrived(request, self.now) == [Dispatch(request, home_of(request))]
        self.now += prefill_s
        self.scheduler.first_token(request, self.now)
        return request

    def start_on(self, replica: Replica, prompt: bytes) -> Request:
        others = [other for other in self.replicas if other is not replica]
        for other in others:
            self.scheduler.happened(other, Event.DOUBTED, "", self.now)
        request = self.start(prompt)
        for other in others:
            self.scheduler.happened(other, Event.PASSED, "", self.now)
        return request

    def finish(self, request: Request) -> Replica:
        replica = home_of(request)
        self.scheduler.finished(request, Usage(), self.now)
        return replica

    def ask(self, prompt: bytes, prefill_s: float = 0.0) -> Replica:
        return self.finish(self.start(prompt, prefill_s))


def test_round_robin_takes_turns_whatever_the_load():
    fleet = Fleet("round-robin", 3)
    fleet.start(text("held", 5000))
    a, b, c = fleet.replicas
    assert [fleet.ask(text("same", 500)) for _ in range(6)] == [b, c, a, b, c, a]


def test_least_loaded_fills_the_gap():
    fleet = Fleet("least-loaded", 3)
    running = [fleet.start(text("same", 500)) for _ in range(6)]
    assert [len(replica.reservations) for replica in fleet.replicas] == [2, 2, 2]
    freed = fleet.finish(running[4])
    assert fleet.ask(text("same", 500)) is freed


@pytest.mark.parametrize("policy", ["least-loaded", "prefix", "auto"])
def test_other_peoples_requests_count_as_load(policy):
    fleet = Fleet(policy, 2)
    fleet.scheduler.scraped(fleet.replicas[0], Load(running=20), 0.0)
    assert {home_of(fleet.start(text(n, 500))) for n in range(5)} == {fleet.replicas[1]}


@pytest.mark.parametrize("size", [2, 4, 40])
@pytest.mark.parametrize("system_tokens", [0, 30, 300])
def test_sequential_families_spread_and_then_stay_home(size, system_tokens):
    fleet = Fleet("prefix", size)
    families = [text("system", system_tokens) + text(n, 2000) for n in range(3 * size)]
    homes = [fleet.ask(family + text("first", 50)) for family in families]
    slack = size > 16  # a large fleet is only sampled
    assert all(abs(homes.count(replica) - 3) <= slack for replica in fleet.replicas)
    for n in Random(0).choices(range(len(families)), k=200):
        assert fleet.ask(families[n] + text(("again", fleet.now, n), 200)) is homes[n]
        fleet.now += 1


def test_new_families_spread_between_the_turns_of_a_busy_one():
    fleet = Fleet("prefix", 2)
    homes = []
    for n in range(12):
        fleet.ask(text("busy", 2000) + text(("question", n), 20))
        homes.append(fleet.ask(text(n, 2000)))
    assert min(homes.count(replica) for replica in fleet.replicas) >= 5


@pytest.mark.parametrize(("size", "concurrency"), [(2, 8), (2, 16), (4, 32), (8, 64), (64, 512)])
@pytest.mark.parametrize("prefix_tokens", [500, 8000])
def test_a_popular_prefix_spreads(size, concurrency, prefix_tokens):
    fleet = Fleet("prefix", size)
    popular = text("popular", prefix_tokens)
    running = deque(fleet.start(popular + text(n, 40)) for n in range(concurrency))
    served = Counter()
    for n in range(concurrency, 4 * concurrency):
        served[fleet.finish(running.popleft())] += 1
        running.append(fleet.start(popular + text(n, 40)))
    assert len(served) == size
    assert max(served.values()) <= 1.5 * served.total() / size
    fleet.scheduler.check_integrity()


@pytest.mark.parametrize("size", [2, 4, 64])
def test_a_conversation_keeps_its_replica_under_uneven_load(size):
    fleet = Fleet("prefix", size)
    conversation = text("system", 200) + text("opening", 2000)
    home = fleet.ask(conversation)
    for n in range(24):
        fleet.start_on(home, text("system", 200) + text(n, 2000))
    for turn in range(10):
        conversation += text(("turn", turn), 300)
        assert fleet.ask(conversation) is home


def test_a_conversation_leaves_a_replica_that_is_swamped():
    fleet = Fleet("prefix", 2)
    home = fleet.ask(text("opening", 500))
    for n in range(10):
        fleet.start_on(home, text(n, 30_000))
    assert fleet.ask(text("opening", 500) + text("turn", 100)) is not home


def test_a_large_fleet_finds_its_last_free_slot():
    fleet = Fleet("prefix", 100, slots=1)
    running = [fleet.start(text(n, 100)) for n in range(100)]
    freed = fleet.finish(running[57])
    assert home_of(fleet.start(text("one more", 100))) is freed


def test_a_large_fleet_finds_its_last_trusted_replica():
    fleet = Fleet("prefix", 100)
    for replica in fleet.replicas[::9]:
        assert home_of(fleet.start_on(replica, text("same", 100))) is replica


def full_home_and_a_waiting_turn() -> tuple[Fleet, Request, Request]:
    """The prefix took 2 s to compute, and requests at its home are mostly much quicker."""
    fleet = Fleet("prefix", 2, slots=1)
    home = fleet.ask(text("opening", 2000), prefill_s=2.0)
    home.pool_pace.prefill_s_per_token.add(2.0, 2000)
    fleet.replicas[1].pool_pace = home.pool_pace
    for n in range(5):
        fleet.finish(fleet.start_on(home, text(n, 20)))
    blocker = fleet.start_on(home, text("blocker", 20))
    turn = request_for(text("opening", 2000) + text("turn", 50))
    assert fleet.scheduler.arrived(turn, fleet.now) == []
    return fleet, blocker, turn


def test_a_turn_waits_for_the_full_replica_that_has_its_prefix():
    fleet, blocker, turn = full_home_and_a_waiting_turn()
    home = home_of(blocker)
    assert fleet.scheduler.finished(blocker, Usage(), fleet.now + 2) == [Dispatch(turn, home)]


def test_it_waits_at_most_four_times_what_recomputing_would_take():
    fleet, _, turn = full_home_and_a_waiting_turn()
    assert fleet.scheduler.tick(fleet.now + 7) == []
    assert fleet.scheduler.tick(fleet.now + 9) == [Dispatch(turn, fleet.replicas[1])]


def test_waiting_for_a_cache_never_gets_a_request_refused():
    fleet, _, turn = full_home_and_a_waiting_turn()
    fleet.scheduler.limits = Limits(queue_time_s=4.0)
    assert fleet.scheduler.tick(fleet.now + 3) == [Dispatch(turn, fleet.replicas[1])]

    fleet, _, _ = full_home_and_a_waiting_turn()
    fleet.scheduler.limits = Limits(queue=1)
    assert fleet.ask(text("opening", 2000) + text("other turn", 50)) is fleet.replicas[1]


def test_the_index_is_bounded_whatever_size_a_replica_claims(monkeypatch):
    monkeypatch.setattr(index_module, "MAX_BLOCKS", 300)
    fleet = Fleet("prefix", 3)
    for n in range(100):
        fleet.ask(text(n, 1000))
        assert len(fleet.scheduler.index) <= 300
    fleet.scheduler.added(Replica("late", ReplicaSpec()), fleet.now)
    assert len(fleet.scheduler.index) <= 3 * 300 // 4
    fleet.scheduler.check_integrity()


BLOCK_TOKENS = 10
STEPS = st.tuples(
    st.sampled_from(["insert", "insert", "insert", "insert", "forget", "clear", "replace"]),
    st.integers(0, 3),
    st.lists(st.integers(1, 2), max_size=6),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 12), st.sampled_from([0, 70]), st.lists(STEPS, max_size=40))
def test_the_index_agrees_with_a_list_per_replica(capacity, bystanders, steps):
    spec = ReplicaSpec(cache_tokens=capacity * BLOCK_TOKENS)
    index = PrefixIndex()
    oracle = {Replica(str(n), spec): [] for n in range(4 + bystanders)}  # most recent first
    for replica in oracle:
        index.add_replica(replica)
    for verb, number, path in steps:
        replica = list(oracle)[-1 - number]
        keys = [int("".join(map(str, path[: depth + 1]))) for depth in range(len(path))]
        others = [key for key in oracle[replica] if key not in keys]
        if verb == "insert":
            size = len(keys) * BLOCK_TOKENS
            index.insert(replica, Blocks(keys, range(BLOCK_TOKENS, 99, BLOCK_TOKENS), size), size)
            oracle[replica] = (keys + others)[:capacity]
        elif verb == "forget":
            index.forget(replica, keys)
            oracle[replica] = others
        elif verb == "clear":
            index.clear(replica)
            oracle[replica] = []
        else:
            index.remove_replica(replica)
            del oracle[replica]
            index.add_replica(successor := Replica("new", spec))
            oracle[successor] = []
        depths = {
            r: [*(key in held for key in keys), False].index(False) for r, held in oracle.items()
        }
        match = index.match(keys)
        assert match == {replica: depth for replica, depth in depths.items() if depth}
        assert list(match.values()) == sorted(match.values())
        assert len(index) == sum(map(len, oracle.values()))
        index.check_integrity()

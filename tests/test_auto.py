"""What each stage of `auto` does, on simulated replicas. Each is set against `auto` without it."""

from collections import Counter
from dataclasses import replace
from math import log
from random import Random
from statistics import fmean

import pytest

from benchmarks.routing import runs
from benchmarks.routing.cases import Case
from benchmarks.routing.contenders import ABLATIONS, AUTO, PACK, PREFIX
from headway.config import Limits, Slo
from headway.scheduler import (
    Dispatch,
    Event,
    Refusal,
    Reject,
    Replica,
    ReplicaSpec,
    Request,
    Scheduler,
    Usage,
)
from headway.scheduler.explaining import explain
from headway.scheduler.forecast import Forecast, Speed
from headway.scheduler.tenants import OUTPUT_TOKEN_COST, Tenant, Terms
from headway.simulator import Ending, fleet
from headway.workload import Call, Workload, generate
from tests.simulator.helpers import pool, scenario, steady

GOAL = Slo(ttft_s=1.0, tpot_s=0.04)


class Watched(fleet._Replay):
    """A replay that keeps the scheduler's actions, with their times."""

    def __init__(self, setting, workload, policy=AUTO):
        unknown = (replace(p, as_seen=replace(p.as_seen, speed=None)) for p in setting.pools)
        super().__init__(replace(setting, policy=policy, pools=tuple(unknown)), workload, False)
        self.actions = []
        self.outcome = self.run()
        self.replicas = self._scheduler.replicas

    def _obey(self, action):
        self.actions.append((self._now, action))
        super()._obey(action)

    def sent(self, since_s=0.0):
        return [a for at, a in self.actions if isinstance(a, Dispatch) and at >= since_s]

    def shares(self, since_s=0.0):
        counts = Counter(action.replica.name for action in self.sent(since_s))
        return Counter({name: count / counts.total() for name, count in counts.items()})

    def refusals(self):
        return [(at, action) for at, action in self.actions if isinstance(action, Reject)]


def calls_at(*calls):
    return Workload("calls", [[call] for call in sorted(calls, key=lambda c: c.delay_s)], 512)


@pytest.mark.parametrize("scale", [1e-2, 1, 1e3])
def test_a_forecast_finds_any_speed_and_is_not_thrown_by_outliers(scale):
    chance, forecast = Random(0), Forecast()
    truth = Speed(*(scale * time for time in (0.02, 1e-7, 4e-5, 0.02)))
    for second in range(300):
        steps = chance.choice([1.5, 100])
        amounts = (steps, steps * chance.uniform(0, 3e5), chance.uniform(0, 2e4), steps < 2)
        seconds = sum(a * t for a, t in zip(amounts, truth, strict=True))
        noise = 50 if second % 40 == 20 else chance.lognormvariate(0, 0.1)
        forecast.learn(amounts, seconds * noise, 0.12, second)
    assert forecast.is_trusted
    assert forecast.speed[:3] == pytest.approx(truth[:3], rel=0.25)


def test_a_forecast_that_nothing_fits_is_not_trusted():
    chance, forecast = Random(0), Forecast(Speed(0.01, 1e-7, 1e-5, 0.01))
    for second in range(50):
        forecast.learn((100, 1e6, 1000, 0), chance.choice([0.1, 10]), 0.12, second)
    assert not forecast.is_trusted


def test_speeds_are_learned_with_no_description_and_the_fast_gpu_gets_the_long_prompts():
    setting = scenario(pool(name="new"), pool(name="old", gpu="A100"), slo=GOAL)
    workload = generate(rate=6, duration_s=120, input_tokens=2000)
    run = Watched(setting, workload)
    for replica, simulated in zip(run.replicas, setting.pools, strict=True):
        model = simulated.engine.model
        assert replica.speed.step_s == pytest.approx(model.step_s(1, 0), rel=0.2)
        assert replica.speed.prefill_s == pytest.approx(model.step_s(0, 0, 8192) / 8192, rel=0.25)
    blind = Watched(setting, workload, ABLATIONS["No predicted latency"])
    assert runs.mean_ttft_s(run.outcome) < 0.85 * runs.mean_ttft_s(blind.outcome)

    first, last = (explain(run.sent()[place].choice)[0]["scores"] for place in (0, -1))
    assert (list(first), list(last)) == (["token-work"], ["predicted-latency"])


def test_a_slow_replica_is_avoided_and_used_again_once_it_recovers():
    faults = ["slow=3:main-0@20s", "slow=1:main-0@120s"]
    run = Watched(scenario(pool(3), faults=faults, slo=GOAL), generate(rate=6, duration_s=400))
    while_slow = [a.replica.name for at, a in run.actions if 50 < at < 120]
    assert while_slow.count("main-0") < 0.05 * len(while_slow)
    assert run.shares(since_s=300)["main-0"] > 0.25


def test_packing_leaves_replicas_idle_and_spreads_when_the_goal_needs_it():
    setting = scenario(pool(4), slo=GOAL)
    light, heavy = (Watched(setting, generate(rate=rate, duration_s=60), PACK) for rate in (6, 60))
    assert light.shares(since_s=20).keys() == {"main-0"}
    assert len(heavy.shares(since_s=20)) == 4
    assert light.outcome.holds and heavy.outcome.holds


def test_packing_without_a_goal_is_auto():
    setting, workload = scenario(pool(3)), generate(rate=6, duration_s=30)
    assert Watched(setting, workload, PACK).outcome.answers == (
        Watched(setting, workload).outcome.answers
    )


def questions(documents, each):
    chance = Random(0)
    return calls_at(
        *(
            Call(chance.random(), 8192 + 100, 20, range(100 * document, 100 * document + 16))
            for document in range(documents)
            for _ in range(each)
        )
    )


def test_siblings_follow_their_first_before_the_cache_loses_it():
    small = pool(2, engine_args={"num-gpu-blocks-override": 600})
    case = Case(scenario(small), questions(documents=60, each=5))
    assert runs.hit_rate(runs.completed(case, AUTO)) > 0.6
    assert runs.hit_rate(runs.completed(case, PREFIX)) < 0.3


@pytest.mark.parametrize("limits", [Limits(queue=10), Limits(queue_time_s=5.0)])
def test_pacing_never_gets_a_request_refused(limits):
    outcome = runs.run(Case(scenario(pool(), limits=limits), steady(200, 0.01, 8000, 5)), AUTO)
    assert {answer.ending for answer in outcome.answers} == {Ending.COMPLETED}
    assert max(answer.ttft_s for answer in outcome.answers) > 20


def test_samples_of_one_prompt_share_its_prefill():
    warm_up = [Call(0.2 * n, 1000, 50) for n in range(100)]
    samples = [Call(30 + n / 1000, 4096, 200, range(8)) for n in range(8)]
    run = Watched(scenario(pool(4)), calls_at(*warm_up, *samples))
    assert len(run.shares(since_s=30)) == 1


def at_ollama(calls, **settings):
    def describe(call, request):
        request.length_guess = log(call.output_tokens)

    return Case(replace(scenario(pool(engine="ollama"), **settings), describe=describe), calls)


def test_short_answers_go_first_at_a_serial_engine():
    case = at_ollama(calls_at(*(Call(n / 1000, 50, (150, 10)[n % 2]) for n in range(40))))
    lengths = [answer.output_tokens for answer in runs.completed(case, AUTO).answers]
    assert lengths[3:20] == [10] * 17
    in_turn = runs.completed(case, ABLATIONS["No short first"]).answers
    assert [answer.output_tokens for answer in in_turn] == [150, 10] * 20


def test_a_long_answer_is_not_starved_by_a_stream_of_short_ones():
    shorts = [Call(n * 0.06, 50, 10) for n in range(400)]
    case = at_ollama(calls_at(Call(5.01, 50, 199), *shorts), limits=Limits(queue_time_s=20.0))
    [long] = [a for a in runs.run(case, AUTO).answers if a.output_tokens == 199]
    assert long.ending is Ending.COMPLETED
    assert 5 < long.ttft_s < 16


def test_a_task_with_many_requests_at_once_does_not_hold_up_another():
    def describe(call, request):
        request.conversation_key = call.input_tokens

    calls = calls_at(*(Call(n / 1000, 50, 100) for n in range(20)), Call(0.1, 51, 100))
    setting = replace(scenario(pool(engine="ollama")), describe=describe)
    assert [a.input_tokens for a in runs.completed(Case(setting, calls), AUTO).answers].index(
        51
    ) < 5


def agent_case(sessions):
    """Each has 41,000 tokens of context, and the cache holds five."""
    chance = Random(0)
    conversations = [
        [
            Call(chance.uniform(1, 6), 512 * size, 100, range(1000 * n, 1000 * n + size))
            for size in range(80, 110)
        ]
        for n in range(3 * sessions)
    ]
    setting = scenario(
        pool(
            model="meta-llama/Llama-3.1-8B-Instruct", engine_args={"num-gpu-blocks-override": 4000}
        )
    )
    return Case(replace(setting, users=sessions), Workload("agents", conversations, 512))


@pytest.mark.parametrize(("sessions", "most"), [(3, 1.0), (10, 0.8)])
def test_cold_turns_wait_only_when_conversations_thrash(sessions, most):
    case, without = agent_case(sessions), ABLATIONS["No sparing of conversations"]
    assert runs.task_s(runs.completed(case, AUTO)) <= most * runs.task_s(runs.run(case, without))


def test_short_and_cached_prompts_skip_the_split():
    setting = scenario(pool(name="p", role="prefill"), pool(name="d", role="decode"))
    long, longer = Call(1, 4096, 5, range(8)), Call(3, 4096 + 100, 5, range(8))
    run = Watched(setting, calls_at(Call(0, 100, 5), long, longer, Call(5, 8192, 5, range(16))))
    assert [action.replica.name for action in run.sent()] == ["d-0", "p-0", "d-0", "p-0"]
    assert [answer.cached_tokens for answer in run.outcome.answers] == [0, 0, 4096, 4096]


def test_a_prefill_replica_that_is_behind_is_sent_no_more():
    setting = scenario(pool(2, name="p", role="prefill"), pool(name="d", role="decode"))
    run = Watched(setting, calls_at(Call(0, 30_000, 5), *(Call(0.01, 1000, 5) for _ in range(8))))
    first, *rest = (action.replica.name for action in run.sent())
    assert first not in rest


def test_a_request_goes_to_a_pool_that_can_hold_it():
    setting = scenario(pool(name="short", engine_args={"max-model-len": 4096}), pool(name="long"))
    calls = calls_at(*(Call(n, (100, 100, 5000)[n % 3], 10) for n in range(12)))
    run = Watched(setting, calls, PREFIX)
    assert {answer.ending for answer in run.outcome.answers} == {Ending.COMPLETED}
    assert run.shares()["short-0"] > 0


def shared(rates, policy=AUTO, seconds=40, **settings):
    """Each tenant sends alike requests at its rate. One replica keeps the goal for about 20/s."""
    chance, owners, calls = Random(0), {}, []
    for tenant, rate in rates.items():
        for _ in range(int(rate * seconds)):
            calls.append(call := Call(chance.uniform(0, seconds), 1000, 100))
            owners[call.delay_s] = tenant

    def describe(call, request):
        request.tenant = owners[call.delay_s]

    setting = replace(scenario(pool(), slo=GOAL, **settings), describe=describe)
    run = Watched(setting, calls_at(*calls), policy)
    settled = [answer for answer in run.outcome.answers if answer.arrived_at > 10]
    return run, [[a for a in settled if owners[a.arrived_at] is tenant] for tenant in rates]


def tenant(**terms):
    return Tenant("t", Terms(slo=GOAL, **terms))


@pytest.mark.parametrize("limits", [Limits(), Limits(queue=8)])
def test_a_flood_leaves_the_others_their_goal(limits):
    _, [flood, *others] = shared({tenant(): 60, tenant(): 3, tenant(): 3}, limits=limits)
    assert all(answer.is_met for answers in others for answer in answers)
    assert sum(answer.is_met for answer in flood) > 5 * 30


def test_without_room_kept_a_flood_spoils_it():
    _, [_, other] = shared({tenant(): 60, tenant(): 3}, ABLATIONS["No room for tenants"])
    assert fmean(answer.is_met for answer in other) < 0.5


def test_tenants_that_all_want_more_are_served_by_weight():
    _, answers = shared({tenant(weight=3): 40, tenant(): 40})
    heavy, light = (sum(a.ending is Ending.COMPLETED for a in each) for each in answers)
    assert heavy / light == pytest.approx(3, rel=0.25)


def test_the_lowest_priority_is_shed_first_and_early():
    high, low = tenant(priority=1), tenant()
    run, [kept, _] = shared({high: 10, low: 40})
    assert all(answer.is_met for answer in kept)
    refusals = run.refusals()
    assert {(a.request.tenant, a.refusal) for _, a in refusals} == {(low, Refusal.OVERLOADED)}
    assert fmean(at == action.request.arrived_at for at, action in refusals) > 0.8


@pytest.mark.parametrize(
    "limit", [{"input_tokens_per_minute": 60_000}, {"output_tokens_per_minute": 6000}]
)
def test_a_rate_limit_allows_a_minute_at_once_and_then_its_rate(limit):
    run, _ = shared({tenant(**limit): 4}, PREFIX, seconds=120)
    assert len(run.sent()) == pytest.approx(60 + 120, abs=6)
    assert {action.refusal for _, action in run.refusals()} == {Refusal.RATE_LIMITED}
    assert all(0 < action.retry_after_s < 10 for _, action in run.refusals())


def test_a_stream_of_cached_prompts_does_not_starve_a_cold_one():
    warm = [[Call(0, 6144 + 2000, 5, range(12))] for _ in range(300)]
    warm.insert(100, [Call(0, 501, 5)])
    case = Case(replace(scenario(pool()), users=30), Workload("warm", warm, 512))
    [cold] = [a for a in runs.completed(case, AUTO).answers if a.input_tokens == 501]
    assert cold.ttft_s < 3


def test_short_first_gets_no_long_answer_refused():
    longs = [Call(n / 100, 50, 199) for n in range(20)]
    shorts = [Call(1 + n * 0.09, 50, 10) for n in range(400)]
    case = at_ollama(calls_at(*longs, *shorts), limits=Limits(queue_time_s=40.0))
    assert {answer.ending for answer in runs.run(case, AUTO).answers} == {Ending.COMPLETED}


def test_an_engine_that_reads_many_prompts_at_once_is_kept_busy():
    lanes = pool(model="Qwen/Qwen3-30B-A3B", engine_args={"data-parallel-size": 8})
    quiet = [Call(3.0 * n, 30_000, 5) for n in range(20)]
    case = Case(
        scenario(lanes), calls_at(*quiet, *(Call(60 + n / 3, 30_000, 5) for n in range(120)))
    )
    auto, prefix = (runs.completed(case, policy).duration_s for policy in (AUTO, PREFIX))
    assert auto < 1.1 * prefix


def test_a_forecast_that_was_misled_recovers():
    chance, forecast, truth = Random(0), Forecast(), Speed(0.02, 1e-7, 4e-5, 0.02)
    for second in range(450):
        steps = chance.choice([1.5, 100])
        amounts = (steps, steps * chance.uniform(0, 3e5), chance.uniform(0, 2e4), steps < 2)
        seconds = sum(a * t for a, t in zip(amounts, truth, strict=True))
        if second < 300:  # answers are held back, and then come at once
            seconds = 5.0 if steps < 2 else 1e-4
        forecast.learn(amounts, seconds, 0.12, second)
    assert forecast.speed[:3] == pytest.approx(truth[:3], rel=0.25)


def test_new_prompts_under_old_names_are_not_thrashing():
    def describe(call, request):
        request.conversation_key = 1

    calls = [Call(1.0, 20_480, 5, range(100 * n, 100 * n + 40)) for n in range(150)]
    run = Watched(replace(scenario(pool()), describe=describe), Workload("anew", [calls], 512))
    assert not any(action.choice.is_thrashing for action in run.sent())


def one_slot(**limits):
    scheduler = Scheduler(AUTO, Limits(**limits))
    scheduler.added(replica := Replica("r", ReplicaSpec(frozenset("ab"), slots=1)), 0)
    scheduler.happened(replica, Event.PASSED, "", 0)
    return scheduler


def test_a_full_queue_gives_every_high_priority_arrival_a_place():
    scheduler, low, high = one_slot(queue=10), tenant(), tenant(priority=1)
    for each in [low] * 11 + [high] * 5:
        scheduler.arrived(Request("a", 10, tenant=each), 0)
    assert (low.waiting, high.waiting) == (5, 5)


def test_a_goal_binds_only_those_who_use_the_same_model():
    scheduler, batch = one_slot(), Tenant("batch")
    scheduler.arrived(Request("a", 10, tenant=tenant(priority=1)), 0)
    scheduler.arrived(request := Request("b", 10, tenant=batch), 0)
    assert (request.share.is_greedy, request.share.tightest.tpot_s) == (False, None)


def test_what_a_tenant_is_charged_follows_what_it_got():
    scheduler = one_slot(queue=0)
    payer = tenant(input_tokens_per_minute=1000, output_tokens_per_minute=1000)
    scheduler.arrived(huge := Request("a", 10**6, tenant=payer), 0)
    scheduler.closed(huge, 0)
    assert (payer.inputs.tokens, payer.outputs.tokens) == (1000, 0)
    scheduler.arrived(answered := Request("a", 100, tenant=payer), 60)
    scheduler.arrived(Request("a", 500, tenant=payer), 60)  # finds the queue full
    scheduler.finished(answered, Usage(120, 3000), 60)
    assert (payer.inputs.tokens, payer.outputs.tokens) == (120, pytest.approx(3000))
    assert payer.shares["a"].served > 3000 * OUTPUT_TOKEN_COST

"""What is said when nothing holds."""

from dataclasses import replace

import pytest

from headway.workload import Call, Workload
from tests.planner.helpers import planned, question, traffic

ONE_GPU = {"gpus": ["H100"], "tps": ["1"]}


@pytest.mark.parametrize(("limit", "goal"), [("ttft", {"ttft": "20ms"}), ("tpot", {"tpot": "2ms"})])
def test_the_limit_that_binds_is_named_and_the_nearest_goal_can_be_planned(limit, goal):
    workload = traffic(duration_s=8)
    planning = planned(question(workload, **goal, **ONE_GPU)).planning
    assert (planning.plans, planning.shortfall.limit) == ((), limit)
    nearest = planning.shortfall.nearest_goal
    assert nearest.tpot_ms == 40 if limit == "ttft" else nearest.ttft_ms == 1000
    looser = {"ttft": f"{nearest.ttft_ms}ms", "tpot": f"{nearest.tpot_ms}ms"}
    assert planned(question(workload, **looser, **ONE_GPU)).planning.plans
    tighter = looser | {limit: f"{0.8 * getattr(nearest, f'{limit}_ms')}ms"}
    assert not planned(question(workload, **tighter, **ONE_GPU)).planning.plans


def with_prompts(tokens, count):
    calls = [[Call(n / 2, tokens if n < count else 500, 20)] for n in range(200)]
    return Workload("long", calls, block_tokens=64)


def test_prompts_that_no_fleet_can_prefill_in_time_are_counted():
    few = planned(question(with_prompts(30_000, 1), ttft="500ms", **ONE_GPU)).planning
    assert few.plans[0].pools[0].engine_args["max-model-len"] == 32_768
    assert any("No fleet can prefill 1 prompt in time" in note for note in few.notes)
    many = planned(question(with_prompts(30_000, 9), ttft="500ms", **ONE_GPU)).planning
    assert any("9 prompts" in note and "--ttft-per-1k-tokens" in note for note in many.notes)
    assert "--ttft-per-1k-tokens" in many.shortfall.message


def test_requests_beyond_the_context_are_misses():
    few = planned(question(with_prompts(500_000, 1), **ONE_GPU)).planning
    assert few.plans[0].slo_attainment == 199 / 200
    many = planned(question(with_prompts(500_000, 200), **ONE_GPU)).planning
    assert many.shortfall.limit == "context"


def test_a_model_that_fits_nowhere():
    asked = question(traffic(), model="Qwen/Qwen3-32B", gpus=["L4"], tps=["1"])
    shortfall = planned(asked).planning.shortfall
    assert shortfall.limit == "memory"
    assert "--precision" in shortfall.message


def test_a_stock_that_is_too_small_is_told_what_would_do():
    enough = planned(question(traffic(), gpus=["L40S"], tps=["1"])).planning.plans[0].gpus
    shortfall = planned(question(traffic(), stock=["L40S=1"], tps=["1"])).planning.shortfall
    assert shortfall.limit == "stock"
    assert f"takes {enough} x L40S" in shortfall.message
    none_to_spare = planned(question(traffic(), stock=["L40S=1"], spare="1")).planning
    assert "too small for one replica and 1 spare" in none_to_spare.shortfall.message


def test_a_context_limit_of_the_users_own_is_not_blamed_on_the_model():
    asked = replace(question(traffic(), **ONE_GPU), longest_allowed=500)
    assert "Raise that engine argument" in planned(asked).planning.shortfall.message

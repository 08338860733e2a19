from dataclasses import replace

from headway.config import Overrides, Pool
from headway.planner.asking import Flags, ask
from headway.planner.planning import find_plans
from headway.simulator import replay, scenario_for
from headway.simulator.api import read_goal
from headway.workload import generate

MODEL = "Qwen/Qwen3-8B"


def traffic(rate=12.0, duration_s=12.0, **shape):
    shape = {"input_tokens": 1000, "output_tokens": 60} | shape
    return generate(rate=rate, duration_s=duration_s, **shape)


def question(workload, ttft="1s", tpot="40ms", percentile=None, model=MODEL, **flags):
    overrides = Overrides()
    overrides.set(Pool, "model", "MODEL", model)
    goal = read_goal(ttft=ttft, tpot=tpot, percentile=percentile)
    return ask(Flags(overrides, goal, **flags), lambda: workload)


def planned(asked, **options):
    return find_plans(asked, lambda _: None, **options)


def outcome(asked, candidate, load=1.0, faults=(), give_up=True, goal=None):
    """As `headway simulate` would replay it, with none of the planner's short cuts."""
    fleet = replace(asked.fleet(candidate), slo=goal or asked.goal)
    scenario = scenario_for(fleet, tuple(asked.gpus.values()), faults=faults)
    return replay(scenario, asked.workload.sped_up(load), give_up=give_up)


def write_trace(path, workload):
    rows = (f"{c.delay_s},{c.input_tokens},{c.output_tokens}" for c in workload.calls())
    path.write_text("\n".join(["time_s,input_tokens,output_tokens", *rows]))
    return path

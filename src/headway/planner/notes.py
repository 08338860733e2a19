"""What a reader should know before trusting a plan."""

import re
from collections.abc import Iterator, Sequence

from headway.planner import stress, words
from headway.planner.layouts import batch_limits, doubts
from headway.planner.question import MIN_SAVING, Layout
from headway.planner.trials import Judge, Trial
from headway.report.table import figure
from headway.workload import Workload

_FEW_MISSES = 5
_SHORT_S = 60
_GEFORCE = re.compile(r"RTX-[0-9]0[5-9]0")
_LOADED_AS = ("bf16", "fp16", "fp32", "fp8")  # an engine converts to these as it loads


def on_traffic(judge: Judge, layouts: Sequence[Layout]) -> Iterator[str]:
    question, demand = judge.question, judge.demand
    yield from question.notes
    yield from question.workload.notes
    yield from filter(None, [on_scarcity(judge)])
    requests = question.workload.requests
    if 0 < demand.too_long <= demand.allowed_misses:
        yield (
            f"Longer than the model's context, and so counted as misses: "
            f"{words.counted(demand.too_long, 'request')}."
        )
    if layouts and question.goal.ttft_s:
        hardest = demand.hardest[0]
        fastest = min(map(judge.capacity, layouts), key=lambda one: one.ttft_alone_s(hardest))
        if late := sum(1 for _ in fastest.late_alone(demand)):
            yield (
                f"No fleet can prefill {words.counted(late, 'prompt')} in time "
                f"({late / requests:.2%} of the traffic). The hardest has {hardest.new_tokens:,} "
                f"new tokens, which take {figure(fastest.ttft_alone_s(hardest))} s even on an idle "
                f"{fastest.deployment.gpus} x {fastest.deployment.gpu.name}. They count as misses; "
                "--ttft-per-1k-tokens gives long prompts more time."
            )


def on_scarcity(judge: Judge) -> str | None:
    workload, allowed = judge.question.workload, judge.demand.allowed_misses
    seconds = max(workload.nominal_times_s())
    if seconds >= _SHORT_S and (allowed >= _FEW_MISSES or judge.question.goal.percentile == 100):
        return None
    return (
        f"With {words.counted(workload.requests, 'request')} in {figure(seconds)} s, of which "
        f"{allowed:,} may miss, this is too little traffic to size a fleet by. Plan again from a "
        "longer trace that holds your busiest hour."
    )


def on_excerpt(workload: Workload, excerpt: Workload) -> str:
    return (
        f"This trace is slow to replay. So its busiest {excerpt.requests:,} requests choose a few "
        f"kinds of replica, only those are tried on all {workload.requests:,}, and one plan is "
        "given. Its figures are of the whole trace. For a quicker and wider search, choose a part "
        "with --skip and --duration."
    )


def on_unchecked(judge: Judge, better: Sequence[Trial]) -> str:
    if not better:
        return (
            "Hardware that the estimate has not been checked on was searched too, and is not "
            f"ranked. None of it came out {MIN_SAVING:.0%} better."
        )
    question, layout = judge.question, better[0].candidate[0].layout
    return (
        f"{_offer(judge, better[0])} may do better. It is not ranked, because no measurement "
        f"checks the estimate for {' or '.join(doubts(question, layout))}. To plan for it, add "
        f"--gpu {layout.gpu}."
    )


def on_missing(judge: Judge, found: Sequence[Trial]) -> Iterator[str]:
    """Of the GPUs that the user named."""
    used = {part.layout.gpu for trial in found for part in trial.candidate}
    if found and (missing := [gpu for gpu in judge.question.gpus if gpu not in used]):
        stock = " within the stock" if judge.question.stock else ""
        yield f"No plan was found{stock} on {' or '.join(missing)} alone. Name just one to see why."


def on_slight_saving(judge: Judge, several: Trial, single: Trial) -> str:
    saving = 1 - judge.score(several)[0] / judge.score(single)[0]
    return (
        f"{_offer(judge, several)} also holds, and saves {saving:.0%}. It is not ranked, because a "
        f"second pool must save {judge.question.min_saving:.0%}. To plan for it, add "
        "--min-saving 0."
    )


def _on_tuning(judge: Judge, trial: Trial, untuned: stress.Untuned) -> str:
    limits = (one for part in trial.candidate for one in batch_limits(judge.question, part.layout))
    then = "the model does not fit"
    if untuned.same:
        then = f"{words.share(untuned.same.attainment)} of requests meet the goal"
    if untuned.enough:
        then += f", and it takes {_offer(judge, untuned.enough).removesuffix(',')}"
    return (
        f"It holds only with {' and '.join(dict.fromkeys(limits))}. With the engine's own batch "
        f"limits, {then}."
    )


def _offer(judge: Judge, trial: Trial) -> str:
    fleet = judge.question.with_spares(trial.candidate)
    usd = judge.question.usd_per_month(fleet)
    return words.fleet(fleet) + ("" if usd is None else f", at {words.dollars(usd)} a month,")


def on_plan(judge: Judge, trial: Trial, speedup: float, untuned: stress.Untuned) -> Iterator[str]:
    """`speedup` is the highest that it held."""
    question, candidate = judge.question, trial.candidate
    if not (untuned.same and untuned.same.holds):
        yield _on_tuning(judge, trial, untuned)
    if outside := stress.extrapolations(judge, candidate):
        yield f"No measurement checks the estimate for: {'; '.join(outside)}."
    if stress.lasting_load(judge, candidate) < 1:
        yield (
            "It cannot keep up with this rate, and holds only because the traffic ends. Plan "
            "again from a longer trace."
        )
    elif speedup >= stress.load_ceiling(judge, candidate):
        yield (
            f"It may bear more than {stress.true_load(question.workload, speedup):.2f} times the "
            "load. To test that takes traffic that goes on arriving for longer."
        )
    for part in candidate:
        capacity = judge.capacity(part.layout)
        deployment, gpu = capacity.deployment, capacity.deployment.gpu
        if deployment.engine != "llamacpp" and gpu.maker in ("amd", "intel"):
            yield f"{gpu.name} needs its maker's build of {deployment.engine}."
        if deployment.engine != "llamacpp" and gpu.generation in ("volta", "turing"):
            yield f"{gpu.name} has no bf16, and a current {deployment.engine} may not run on it."
        if gpu.generation == "apple" and not question.shape.gguf:
            yield f"To serve on {gpu.name}, name a GGUF file of the model."
        if _GEFORCE.fullmatch(gpu.name):
            yield "These are desktop cards. Check that their licence allows your use."
        if deployment.gpus > gpu.gpus_per_node:
            yield "A replica spans several machines, and `headway serve` launches on one."
        own = question.shape.quantization
        precision = part.layout.precision
        if precision not in (None, *_LOADED_AS, own and own.format.precision):
            yield f"To serve in {precision}, put a checkpoint that is stored so in the fleet file."
        elif precision == "fp8" and not own:
            yield "The weights are quantised to fp8 on loading. Check the quality of the answers."
    if candidate[0].role != "both":
        yield (
            "Prefill and decode are split. That needs a fast network between the replicas, whose "
            "speed is assumed. --min-saving 1 plans for one pool."
        )
    elif len(candidate) > 1:
        yield "The gateway shares traffic between unlike GPUs, by learning their speeds."
    ours = ("Rejected as too long", "Step times are outside", *question.workload.notes)
    yield from (note for note in trial.result.notes if not note.startswith(ours))

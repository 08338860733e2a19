"""Fleets of several GPU types, from an integer program over requests of different sizes.

Requests are sorted into buckets by the lengths of their prompts and answers. `load[b, k]` is the
number of replicas of kind `k` that bucket `b` would fill. The program shares out each bucket,
and buys whole replicas, within the stock, for the least score:

    minimise    sum of score[k] * n[k]
    such that   sum over k of x[b, k] = 1
                sum over b of x[b, k] * load[b, k] * margin <= n[k] <= stock[k]

The loads are estimates, and the gateway routes as it sees fit. So the program is solved for a range
of margins, and replay decides which of the answers is enough.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import highspy
import numpy as np

from headway.planner.demand import Ask, Mix
from headway.planner.question import Candidate, Layout, Part, Score
from headway.planner.trials import Judge

_MARGINS = [0.7 * 1.08**step for step in range(20)]
_BUCKET_EDGES = (0.5, 0.9)  # quantiles of each length
_NODES = 200  # a limit on nodes rather than on time, so that the answer repeats


def mixed_candidates(judge: Judge, kinds: Mapping[Layout, float], cutoff: Score) -> list[Candidate]:
    """In order of capacity. Each kind comes with a correction to its estimated load."""
    layouts, question = list(kinds), judge.question
    buckets = _buckets(judge.demand.peak_asks, judge.demand.peak.requests_per_s)
    load = np.array([[_load(judge, k, *bucket) * kinds[k] for k in layouts] for bucket in buckets])
    most = [question.most_replicas(layout) for layout in layouts]
    scores = [_replica_score(judge, layout) for layout in layouts]
    found: list[Candidate] = []
    for margin in _MARGINS:
        counts = allocate(load * margin, scores, most)
        is_all = counts is None and all(layout.gpu in question.stock for layout in layouts)
        if counts is None and not is_all:
            break
        candidate = tuple(Part(k, n) for k, n in zip(layouts, counts or most, strict=True) if n)
        if judge.least_score(candidate) >= cutoff:
            break
        if len(candidate) > 1 and candidate not in found:
            found.append(candidate)
        if is_all:
            break
    return found


def allocate(load: np.ndarray, scores: Sequence[float], most: Sequence[int]) -> list[int] | None:
    """Replicas of each kind, or `None` if the stock is too small."""
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.silent()
    solver.setOptionValue("threads", 1)  # the planner forks
    solver.setOptionValue("mip_max_nodes", _NODES)
    counts = [solver.addIntegral(0, n, score) for n, score in zip(most, scores, strict=True)]
    shares = [[solver.addVariable(0, 1) for _ in counts] for _ in load]
    for row in shares:
        solver.addConstr(solver.qsum(row) == 1)
    for kind, count in enumerate(counts):
        filled = (row[kind] * float(own[kind]) for row, own in zip(shares, load, strict=True))
        solver.addConstr(solver.qsum(filled) <= count)
    solver.run()
    solution = solver.getSolution()
    if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return None
    return [round(solution.col_value[count.index]) for count in counts]


def _buckets(asks: Sequence[Ask], requests_per_s: float) -> list[tuple[Mix, Ask]]:
    """Each one's mean, and its middle request."""
    prompts = np.quantile([ask.input_tokens for ask in asks], _BUCKET_EDGES).tolist()
    answers = np.quantile([ask.output_tokens for ask in asks], _BUCKET_EDGES).tolist()
    groups = defaultdict(list)
    for ask in asks:
        prompt = sum(ask.input_tokens > edge for edge in prompts)
        groups[prompt, sum(ask.output_tokens > edge for edge in answers)].append(ask)
    seconds = len(asks) / requests_per_s
    return [
        (Mix.of(group, seconds), sorted(group, key=lambda ask: ask.new_tokens)[len(group) // 2])
        for group in groups.values()
    ]


def _load(judge: Judge, layout: Layout, mix: Mix, middle: Ask) -> float:
    """A kind that is too slow for a bucket, even when idle, is made to seem far too small."""
    capacity = judge.capacity(layout)
    return capacity.likely_replicas(mix) * (1000 if capacity.misses_alone(middle) else 1)


def _replica_score(judge: Judge, layout: Layout) -> float:
    count = max(1, round(judge.capacity(layout).likely_replicas(judge.demand.peak)))
    score = judge.least_score((Part(layout, count),))
    return (score[0] + 1e-3 * score[1]) / (count + judge.question.spare)

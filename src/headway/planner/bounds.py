"""What one replica can bear at best, from the step model alone.

A queue is stable only if requests leave as fast as they come. Spread perfectly evenly, a replica
that decodes B answers also prefills `B * new / output` tokens in each step, and ends `B / output`
requests. Its rate grows with B, until the KV cache is full, the engine's limits are reached, or
the step is longer than the TPOT limit. Real traffic is uneven, so a real replica mostly
bears less. With experts it can bear more: a step with a prompt in it reads them all, and one
without reads few. So a step is taken at the quicker of prompts spread evenly and prompts bunched.
"""

import math
from collections.abc import Iterator
from itertools import takewhile

from headway.config import Slo
from headway.perf import power
from headway.perf.deployment import Deployment
from headway.perf.memory import plan_memory
from headway.perf.step import Step, StepModel
from headway.planner.demand import Ask, Demand, Mix, ttft_limit_s

# The sums treat all requests as the mean one, so each bound gives way by this much.
_GIVE = 0.85
_GIVE_WATTS = 0.65  # the draw levels off near the limit, so uneven steps take less than even ones
# For guesses only, which order the search: the mean step of a fleet that just holds is about this
# far from an idle replica's towards the limit, and this much of its cache and time are in use.
_USUAL_SLOWDOWN = 0.45
_USUAL_SLOWDOWN_TUNED = 0.7
_USUAL_USE = 0.8
_SAMPLES = 8


class Capacity:
    def __init__(self, deployment: Deployment, goal: Slo, is_tuned: bool = False) -> None:
        self.deployment = deployment
        self._model, self._memory = StepModel(deployment), plan_memory(deployment)
        self._goal = goal
        self._slowdown = _USUAL_SLOWDOWN_TUNED if is_tuned else _USUAL_SLOWDOWN

    def least_replicas(self, demand: Demand, role: str = "both") -> int:
        """Fewer cannot hold. The requests that may miss are taken to cost nothing."""
        needs = [mix.requests_per_s / self.most_rate(mix, role) for mix in demand.required]
        return math.ceil(max([1.0, *needs]))

    def most_rate(self, mix: Mix, role: str) -> float:
        """Requests a second."""
        room = self._room(mix.held_tokens)
        return self._rate(_for_role(mix, role), self._tpot_s(mix), room) / _GIVE

    def likely_replicas(self, mix: Mix, role: str = "both") -> float:
        idle_s = self._model.step_s(1, mix.context_tokens)
        step_s = idle_s + self._slowdown * (self._tpot_s(mix) - idle_s)
        room = _USUAL_USE * self._room(mix.context_tokens)
        rate = self._rate(_for_role(mix, role), step_s, room)
        return mix.requests_per_s / rate / _USUAL_USE

    def least_watts(self, mix: Mix, replicas: int, role: str = "both") -> float:
        mix, model = _for_role(mix, role), self._model
        rate, room = mix.requests_per_s / replicas, self._room(mix.held_tokens)
        low, high = 1.0, self._most_decodes(mix, math.inf, room)
        for _ in range(10):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._rate_at(mix, middle) < rate else (low, middle)
        busy = min(1.0, rate / self._rate_at(mix, high))
        above_w = power.step_w(model, model.cost(*self._step(mix, high))) - power.idle_w(model)
        return replicas * (power.idle_w(model) + _GIVE_WATTS * busy * above_w)

    def ttft_alone_s(self, ask: Ask) -> float:
        seconds, chunk = self._model.request_s(ask.input_tokens), self.deployment.batch_tokens
        whole, rest = divmod(ask.new_tokens, chunk)
        attended = ask.input_tokens - ask.new_tokens / 2
        seconds += whole * self._model.step_s(0, 0, chunk, attended) if whole else 0.0
        return seconds + (self._model.step_s(0, 0, rest, attended) if rest else 0.0)

    def tpot_alone_s(self, ask: Ask) -> float:
        return self._model.step_s(1, ask.input_tokens + ask.output_tokens / 2)

    def is_late_alone(self, ask: Ask) -> bool:
        return self.ttft_alone_s(ask) > ttft_limit_s(self._goal, ask.input_tokens)

    def misses_alone(self, ask: Ask) -> bool:
        decode_s = self.tpot_alone_s(ask) * (ask.output_tokens - 1)
        return not self._goal.is_met(
            self.ttft_alone_s(ask), decode_s, ask.input_tokens, ask.output_tokens
        )

    def late_alone(self, demand: Demand) -> Iterator[Ask]:
        """Prompts that even an idle replica is too slow for."""
        return takewhile(self.is_late_alone, demand.hardest)

    def is_hopeless(self, demand: Demand, role: str = "both") -> bool:
        """Whether too many requests would miss even if each had a replica to itself."""
        spare = demand.allowed_misses - demand.too_long
        if spare < 0 or spare >= len(demand.asks):
            return spare < 0
        edge = demand.hardest[max(0, spare + 1 - _SAMPLES) : spare + 1]
        if role != "decode" and all(map(self.is_late_alone, edge)):
            return True
        too_slow = self._model.step_s(1, 1) > (self._goal.tpot_s or math.inf)
        if role == "prefill" or not too_slow:
            return False
        timed = max(2, self._goal.tpot_min_tokens)
        return sum(ask.output_tokens >= timed for ask in demand.asks) > spare

    def _tpot_s(self, mix: Mix) -> float:
        """With the most that the allowance for short answers could add."""
        allowance = 1 + self._goal.tpot_min_tokens / max(1.0, mix.output_tokens)
        return (self._goal.tpot_s or math.inf) * allowance

    def _room(self, tokens: float) -> float:
        return min(self._memory.sequences(max(1.0, tokens)), self.deployment.max_sequences)

    def _rate(self, mix: Mix, step_s: float, room: float) -> float:
        return self._rate_at(mix, self._most_decodes(mix, step_s, room))

    def _most_decodes(self, mix: Mix, step_s: float, room: float) -> float:
        """At least one: a replica can always take its requests one by one."""
        per_decode = 1 + mix.new_tokens / max(1.0, mix.output_tokens)
        tokens = self.deployment.batch_tokens * self.deployment.lanes
        low, high = 1.0, max(1.0, min(room, tokens / per_decode))
        if not mix.output_tokens:
            return max(1.0, tokens / per_decode)
        if self._mean_step_s(mix, high) <= step_s:
            return high
        for _ in range(10):
            middle = math.sqrt(low * high)
            is_quick = self._mean_step_s(mix, middle) <= step_s
            low, high = (middle, high) if is_quick else (low, middle)
        return high

    def _rate_at(self, mix: Mix, decodes: float) -> float:
        ended = decodes / max(1.0, mix.output_tokens)
        return ended / self._mean_step_s(mix, decodes)

    def _mean_step_s(self, mix: Mix, decodes: float) -> float:
        riders, context, prefill, attended, prompts = self._step(mix, decodes)
        even_s = self._model.step_s(riders, context, prefill, attended, prompts)
        chunk = self.deployment.batch_tokens * self.deployment.lanes - riders
        if not riders or not 0 < prefill < chunk:
            return even_s
        share = prefill / chunk
        full_s = self._model.step_s(riders, context, chunk, attended, prompts)
        return min(even_s, share * full_s + (1 - share) * self._model.step_s(riders, context))

    def _step(self, mix: Mix, decodes: float) -> Step:
        ended = decodes / max(1.0, mix.output_tokens)
        riders = decodes * min(1.0, mix.output_tokens)
        prompts = max(ended, self.deployment.lanes)
        return Step(
            riders,
            riders * mix.context_tokens,
            ended * mix.new_tokens,
            mix.attended_tokens,
            prompts,
        )


def _for_role(mix: Mix, role: str) -> Mix:
    if role == "prefill":
        return mix._replace(output_tokens=0.0)
    return mix._replace(new_tokens=0.0) if role == "decode" else mix

"""How long work will take on one replica: the step model as a line, corrected by its traffic.

    seconds = steps x (step_s + context_s x load) + prefill_s x work + request_s

*Load* is the context that a step reads, and *work* is prompt tokens weighted by their attention.
A first token and a whole answer are both sums of this form, so each is one observation. A Kalman
filter follows the logarithms of the four times, which keeps them positive, and lets it begin a
thousand times off, as it does for a CPU that nobody described.
"""

from math import exp, log, sqrt
from operator import mul
from typing import NamedTuple

# In dense models from 8B to 70B, attending to this many tokens costs as much as the weights do.
_ATTENTION_TOKENS = 24_000
# A sequence costs a step about as much as this much context, whatever its own length.
SEQUENCE_TOKENS = 256
# A new request waits for the rest of the step under way, and for the one already made up.
STEPS_AHEAD = 1.5

# Variances of the logarithms: of all four times together, and of each alone.
_UNKNOWN = (9.0, 0.5)
_DESCRIBED = (0.04, 0.09)
_DRIFT_PER_S = (4e-4, 1e-4)
_MAX_DRIFT_S = 300.0
_MAX_SIGMAS = 2.5  # an observation further off than this counts as if it were not
_KEEP_ERROR = 0.9
_MOST_DOUBTS = 40  # then it has gone wrong, or the engine is another, and it starts over
_TRUSTED_ERROR = 0.5  # in the mean, a factor of 1.65


class Speed(NamedTuple):
    step_s: float
    context_s: float
    prefill_s: float
    request_s: float


# An 8B model on an H100. Only the proportions matter.
TYPICAL_SPEED = Speed(7e-3, 5e-8, 2.5e-5, 1e-2)
_PROPORTIONS = [time / TYPICAL_SPEED.step_s for time in TYPICAL_SPEED]


def prefill_work(input_tokens: float, uncached_tokens: float) -> int:
    return int(uncached_tokens * (1 + (input_tokens - uncached_tokens / 2) / _ATTENTION_TOKENS))


class Forecast:
    __slots__ = (
        *("context_s", "prefill_s", "request_s", "step_s"),
        *("_doubts", "_spread", "error", "is_trusted", "learned_at", "samples"),
    )

    def __init__(self, described: Speed | None = None) -> None:
        self.step_s, self.context_s, self.prefill_s, self.request_s = described or TYPICAL_SPEED
        self.samples = 0
        self._doubts = 0  # samples in a row that have left it untrusted
        self.learned_at = 0.0
        self.error = _TRUSTED_ERROR * (0.5 if described else 2.0)  # of the logarithm, lately
        self.is_trusted = described is not None
        self._spread = [[0.0] * 4 for _ in range(4)]
        self._widen(_DESCRIBED if described else _UNKNOWN, 1.0)

    @property
    def speed(self) -> Speed:
        return Speed(self.step_s, self.context_s, self.prefill_s, self.request_s)

    def learn(self, amounts: tuple[float, ...], seconds: float, noise: float, now: float) -> None:
        """`amounts` multiply the four times. `noise` is the usual error of such an observation."""
        if seconds <= 0.0:
            return
        if self._doubts >= _MOST_DOUBTS:
            self._start_over()
        self._widen(_DRIFT_PER_S, min(now - self.learned_at, _MAX_DRIFT_S) if self.samples else 0.0)
        self.samples += 1
        self.learned_at = now
        times = self.step_s, self.context_s, self.prefill_s, self.request_s
        parts = list(map(mul, amounts, times))
        total_s = sum(parts)
        a, b, c, d = (part / total_s for part in parts)
        gains = [a * w + b * x + c * y + d * z for w, x, y, z in self._spread]
        g0, g1, g2, g3 = gains
        variance = a * g0 + b * g1 + c * g2 + d * g3 + noise * noise
        miss = log(seconds / total_s)
        self.error = self.error * _KEEP_ERROR + min(abs(miss), 1.5) * (1 - _KEEP_ERROR)
        self.is_trusted = self.error < _TRUSTED_ERROR
        self._doubts = 0 if self.is_trusted else self._doubts + 1
        most = _MAX_SIGMAS * sqrt(variance)
        pull = max(-most, min(most, miss)) / variance
        self.step_s = step_s = times[0] * exp(g0 * pull)
        self.context_s = _in_reach(times[1] * exp(g1 * pull), step_s * _PROPORTIONS[1])
        self.prefill_s = _in_reach(times[2] * exp(g2 * pull), step_s * _PROPORTIONS[2])
        self.request_s = _in_reach(times[3] * exp(g3 * pull), step_s * _PROPORTIONS[3])
        for row, gain in zip(self._spread, gains, strict=True):
            gain /= variance
            row[0] -= gain * g0
            row[1] -= gain * g1
            row[2] -= gain * g2
            row[3] -= gain * g3

    def _start_over(self) -> None:
        self.step_s, self.context_s, self.prefill_s, self.request_s = TYPICAL_SPEED
        self._doubts, self._spread = 0, [[0.0] * 4 for _ in range(4)]
        self._widen(_UNKNOWN, 1.0)

    def _widen(self, variances: tuple[float, float], times: float) -> None:
        together, alone = variances[0] * times, variances[1] * times
        if max(row[place] for place, row in enumerate(self._spread)) > _UNKNOWN[0]:
            together = 0.0
        for place, row in enumerate(self._spread):
            # A time that traffic never shows must not grow ever less sure, and then leap.
            if row[place] < 1.0:
                row[place] += alone
            row[0] += together
            row[1] += together
            row[2] += together
            row[3] += together


def _in_reach(time_s: float, typical_s: float) -> float:
    """A time that had shrunk to nothing would show in no observation, and never grow again."""
    return min(max(time_s, typical_s / 50), typical_s * 1000)

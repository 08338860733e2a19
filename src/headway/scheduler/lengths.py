"""How long an answer will be: a guess from the prompt, and its correction from traffic."""

import json
import math
from functools import cache
from itertools import repeat
from operator import mul
from pathlib import Path
from typing import NamedTuple

from headway.scheduler.length_features import Features, read_features

WEIGHTS_FILE = Path(__file__).with_name("length_weights.json")
# Models miss a length that is asked for, and at times it is not the answer's that is meant.
_TRUST_IN_ASKED = 0.7
_MAX_ASKED_TOKENS = 4000.0

_TYPICAL_OUTPUT = math.log(200)
_TYPICAL_INPUT = math.log(500)
_MAX_LOG_TOKENS = math.log(1e6)
_MEMORY = 200  # answers
_FIRST_ANSWERS = 2  # what the starting offset counts for
_PRIOR = 4.0  # what the starting slopes count for, in answers of unit variance
_MAX_ERROR = 2.0  # an answer counts as at most e² times as long, or short, as was expected


class Weights(NamedTuple):
    base: float
    amounts: dict[str, float]
    stems: dict[str, float]

    def log_tokens(self, features: Features) -> float:
        amounts, stems, asked_tokens = features
        # Summed exactly, since a set's order differs from one process to the next.
        total = self.base + math.fsum(map(mul, map(self.amounts.get, amounts), amounts.values()))
        total += math.fsum(map(self.stems.get, stems, repeat(0.0))) / math.sqrt(len(stems))
        if asked_tokens:
            total += _TRUST_IN_ASKED * (math.log(min(asked_tokens, _MAX_ASKED_TOKENS)) - total)
        return total


@cache
def shipped_weights() -> Weights:
    """Made by `python -m benchmarks.lengths DATA --fit`."""
    stored = json.loads(WEIGHTS_FILE.read_bytes())
    return Weights(stored["base"], stored["amounts"], stored["stems"])


def guess_log_tokens(last_message: bytes, prompt_bytes: int, turns: int) -> float:
    """The natural log of the likely output tokens, at a cost that does not grow with the message.

    `last_message` is the last user message's content as JSON: a string, or a list of parts.
    `turns` counts the user's messages, with this one.
    """
    return shipped_weights().log_tokens(read_features(last_message, prompt_bytes, turns))


class LengthModel:
    """One tenant's answers: a ridge regression, over the last few hundred, of their log length on
    the guess and the log of the input's. It starts by taking the guess as it is."""

    __slots__ = (
        *("_count", "_guess", "_input", "_miss"),
        *("_gg", "_gi", "_gm", "_ii", "_im"),
        *("_per_guess", "_per_input"),
    )

    def __init__(self) -> None:
        self._count = float(_FIRST_ANSWERS)
        # Decaying means. The miss is the answer's log length less the guess.
        self._guess, self._input, self._miss = _TYPICAL_OUTPUT, _TYPICAL_INPUT, 0.0
        # Decaying sums of products of the distances from those means, named by their initials.
        self._gg = self._gi = self._ii = self._gm = self._im = 0.0
        self._per_guess = self._per_input = 0.0

    def expect(self, guess: float | None, input_tokens: int) -> float:
        """Tokens: a typical length, which is below the mean where lengths spread widely."""
        if guess is None:
            guess, apart = _TYPICAL_OUTPUT, 0.0
        else:
            apart = guess - self._guess
        log_tokens = guess + self._miss + self._per_guess * apart
        log_tokens += self._per_input * (math.log(input_tokens + 1) - self._input)
        if log_tokens > _MAX_LOG_TOKENS:
            log_tokens = _MAX_LOG_TOKENS
        return math.exp(log_tokens) if log_tokens > 0 else 1.0

    def learn(self, guess: float | None, input_tokens: int, output_tokens: int) -> None:
        """Give it answers that ran to their end, not those that a client cut short."""
        if guess is None:
            guess, g = _TYPICAL_OUTPUT, 0.0
        else:
            g = guess - self._guess
        i = math.log(input_tokens + 1) - self._input
        if self._count == _FIRST_ANSWERS:  # the first answer says where inputs lie
            self._guess, self._input, g, i = self._guess + g, self._input + i, 0.0, 0.0
        m = math.log(output_tokens or 1) - guess - self._miss
        expected = self._per_guess * g + self._per_input * i
        if m > expected + _MAX_ERROR:
            m = expected + _MAX_ERROR
        elif m < expected - _MAX_ERROR:
            m = expected - _MAX_ERROR

        keep = 1 - 1 / _MEMORY
        self._count = count = self._count * keep + 1
        self._guess += g / count
        self._input += i / count
        self._miss += m / count
        self._gg = gg = self._gg * keep + g * g
        self._gi = gi = self._gi * keep + g * i
        self._ii = ii = self._ii * keep + i * i
        self._gm = gm = self._gm * keep + g * m
        self._im = im = self._im * keep + i * m
        gg, ii = gg + _PRIOR, ii + _PRIOR
        determinant = gg * ii - gi * gi
        self._per_guess = (gm * ii - im * gi) / determinant
        self._per_input = (im * gg - gm * gi) / determinant

"""Filters for a model whose pools differ: which of them suit the shape of a request."""

from headway.scheduler.replica import Replica
from headway.scheduler.stages import Choice, Filter

# Room in a replica's context for a prompt whose tokens are estimated, and an answer with no limit.
_LENGTH_MARGIN = 1.1
_ANSWER_TOKENS = 1024


def filters_for(replicas: list[Replica]) -> tuple[Filter, ...]:
    """Those that a fleet needs, under any policy. Most need none."""
    filters: list[Filter] = []
    if len({replica.spec.context_tokens for replica in replicas}) > 1:
        filters.append(long_enough)
    if any(replica.spec.suits for replica in replicas):
        filters.append(suited)
    return tuple(filters)


def long_enough(choice: Choice, candidates: list[Replica]) -> list[Replica]:
    """With none, the longest, whose engine will say whether our estimate was right."""
    request = choice.request
    tokens = _LENGTH_MARGIN * request.input_tokens + (request.max_output_tokens or _ANSWER_TOKENS)
    tokens = min(tokens, max(replica.spec.context_tokens for replica in candidates))
    return [replica for replica in candidates if replica.spec.context_tokens >= tokens]


def suited(choice: Choice, candidates: list[Replica]) -> list[Replica]:
    """Those whose rule it matches. If they are full, those with no rule too; failing both, any."""
    request = choice.request
    tokens = request.input_tokens, request.expected_output_tokens / request.choices
    matched = [r for r in candidates if r.spec.suits and r.spec.suits.matches(*tokens)]
    if any(replica.is_open(choice.now) for replica in matched):
        return matched
    return matched + [replica for replica in candidates if not replica.spec.suits] or candidates

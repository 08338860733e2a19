"""Why a request went where it did, from the trail that choosing left."""

import re
from typing import Any

from headway.scheduler.stages import Choice


def explain(choice: Choice) -> list[dict[str, Any]]:
    """A row for each candidate: the filter that dropped it, or each score that it got."""
    (_, candidates), *steps = choice.trail
    rows: dict[Any, dict[str, Any]] = {
        replica: {
            "replica": replica.name,
            "cached_tokens": round(choice.cached_tokens(replica)),
            "dropped_by": None,
            "scores": {},
        }
        for replica in candidates
    }
    for stage, result in steps:
        if result and not isinstance(result[0], int | float):
            for replica in set(candidates) - set(result):
                rows[replica]["dropped_by"] = name_of(stage)
            candidates = result
        elif result:
            for replica, cost in zip(candidates, result, strict=True):
                rows[replica]["scores"][name_of(stage)] = cost
        else:
            for replica in candidates:
                rows[replica]["dropped_by"] = name_of(stage)
    return list(rows.values())


def name_of(stage: object) -> str:
    if name := getattr(stage, "label", None):
        return str(name)
    name = getattr(stage, "__name__", type(stage).__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", name).lower()

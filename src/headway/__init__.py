"""Headway holds an LLM service to its latency goal on the fewest GPU-hours and joules.

Only the names in `__all__` are public. Every other module is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headway.errors import InputError
    from headway.perf.estimator import estimate
    from headway.perf.result import Estimate
    from headway.planner.api import plan
    from headway.planner.result import Planning
    from headway.scheduler.extensions import ReplicaView, RequestView
    from headway.simulator.api import simulate
    from headway.simulator.result import Simulation

__all__ = [
    "Estimate",
    "InputError",
    "Planning",
    "ReplicaView",
    "RequestView",
    "Simulation",
    "__version__",
    "estimate",
    "plan",
    "simulate",
]
__version__ = "0.1.0"

# Imported on first use, so that `import headway` and `headway --help` stay fast.
_HOMES = {
    "Estimate": "perf.result",
    "InputError": "errors",
    "Planning": "planner.result",
    "ReplicaView": "scheduler.extensions",
    "RequestView": "scheduler.extensions",
    "Simulation": "simulator.result",
    "estimate": "perf.estimator",
    "plan": "planner.api",
    "simulate": "simulator.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headway' has no attribute {name!r}")
    return getattr(import_module(f"headway.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

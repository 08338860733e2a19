"""A stage of your own. With this folder on PYTHONPATH, add to the fleet file:

    stages: ["own_stage:SpareThePool"]

docs/stages.md describes the four methods that a stage may have.
"""

from headway import ReplicaView, RequestView


class SpareThePool:
    """Uses the pool `spare` only when that saves half a second, and never for `batch`."""

    label = "spare-the-pool"

    def filter(self, request: RequestView, replicas: list[ReplicaView]) -> list[ReplicaView]:
        if request.tenant != "batch":
            return replicas
        return [replica for replica in replicas if replica.pool != "spare"]

    def score(self, request: RequestView, replicas: list[ReplicaView]) -> list[float]:
        return [0.5 if replica.pool == "spare" else 0.0 for replica in replicas]

"""How fast a pool should be, where its GPU is named and its model is known on this machine."""

import json
from functools import lru_cache

from headway.config import Pool
from headway.scheduler.forecast import Speed
from headway.scheduler.specs import linear_speed


def expected_speed(pool: Pool) -> Speed | None:
    """`None` is no fault: the speed is then learned from traffic alone."""
    if pool.emulated:
        return Speed(*pool.emulated.speed)
    if not (pool.gpu and pool.model):
        return None
    arguments = json.dumps(pool.engine_args)
    return _predicted(pool.model, pool.gpu, pool.engine, pool.tp, pool.precision, arguments)


@lru_cache(maxsize=256)
def _predicted(
    model: str, gpu: str, engine: str | None, tp: int, precision: str | None, arguments: str
) -> Speed | None:
    # Slow to import, and a fleet that names no GPU never needs them.
    from headway.catalog import find_gpu, find_model, load_gpus
    from headway.perf.deployment import check, deploy
    from headway.perf.engine_args import apply_engine_args
    from headway.perf.step import StepModel

    try:
        card = find_gpu(gpu, load_gpus())
        shape = find_model(model, offline=True)
        deployment = deploy(shape, card, engine=engine, tp=tp, precision=precision)
        deployment, _ = apply_engine_args(deployment, json.loads(arguments))
        check(deployment)
        return linear_speed(StepModel(deployment))
    except Exception:  # the engine may well run what cannot be estimated, and must not be stopped
        return None

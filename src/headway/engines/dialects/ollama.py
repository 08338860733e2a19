"""Ollama."""

from dataclasses import replace
from typing import ClassVar

import msgspec

from headway.engines.client import EngineClient
from headway.engines.dialects import base

# It does not say how many requests it runs at once (OLLAMA_NUM_PARALLEL; often 1). A few keep a
# parallel server busy, and the rest wait where they can still go to another replica.
_SLOTS = 4
_MODEL_LOAD_S = 120.0


class _Version(msgspec.Struct):
    version: str


class Ollama(base.Dialect):
    name = "ollama"
    health_path = "/api/version"  # /health is always 404
    may_be_serial = True
    field_names: ClassVar = {"max_completion_tokens": "max_tokens"}  # it ignores the newer name

    async def recognises(self, client: EngineClient, listing: base.Listing) -> bool:
        return await client.optional(self.health_path, _Version) is not None

    async def describe(self, client: EngineClient, listing: base.Listing) -> base.EngineInfo:
        info = await super().describe(client, listing)
        untagged = {name.removesuffix(":latest"): name for name in info.models}
        return replace(info, models={**info.models, **untagged}, slots=_SLOTS, load_s=_MODEL_LOAD_S)

"""A KV connector that vLLM loads in place of NIXL, which needs hardware that tests do not have.

It moves real KV through files, and speaks NIXL's side of the request flow: the prefill engine
issues a ticket, and the decode engine loads only with one. A file in `held/` stands for blocks
that the prefill engine keeps until the decode engine is done with their ticket.
"""

import uuid
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class Handover(ExampleConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        count, _ = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return max(0, count), False

    def request_finished(self, request, block_ids):
        asked, held = request.kv_transfer_params or {}, Path(self._storage_path, "held")
        if asked.get("do_remote_prefill"):
            (held / asked["remote_request_id"]).unlink(missing_ok=True)
        elif asked.get("do_remote_decode") and request.num_output_tokens:
            (held / (ticket := uuid.uuid4().hex)).touch()
            return False, {"do_remote_prefill": True, "remote_request_id": ticket}
        return False, None

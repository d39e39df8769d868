"""A KV connector whose loads take as long as a request asks, in `kv_transfer_params`."""

import time
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


@dataclass
class Loads(KVConnectorMetadata):
    arrived: set = field(default_factory=set)


class SlowConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._due = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_asked = "load_seconds" in (request.kv_transfer_params or {})
        return (self._vllm_config.cache_config.block_size, True) if is_asked else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._due[request.request_id] = time.monotonic() + request.kv_transfer_params.pop("load_seconds")

    def build_connector_meta(self, scheduler_output):
        arrived = {id for id, due in self._due.items() if due <= time.monotonic()}
        for id in arrived:
            del self._due[id]
        return Loads(arrived)

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _for_the_worker(self, *_, **__):
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _for_the_worker

"""A connector that the product cannot know. Like one that links two engines, it loads and sends blocks."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


@dataclass
class Transfers(KVConnectorMetadata):
    loads: dict = field(default_factory=dict)  # request -> the block to fill
    sends: set = field(default_factory=set)


class ForeignConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size = vllm_config.cache_config.block_size
        # vLLM recovers from a failed load only with one group of layers.
        self._can_load = set(vllm_config.additional_config["windows"]) == {None}
        self._transfers = Transfers()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_there = request.num_prompt_tokens % 2 and request.num_prompt_tokens > num_computed_tokens + self._block_size
        return (self._block_size, True) if is_there and self._can_load else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._transfers.loads[request.request_id] = blocks.get_block_ids()[0][-1]

    def request_finished_all_groups(self, request, block_ids):
        if request.num_output_tokens % 2 and str(request.get_finished_reason()) in ("length", "stop"):
            self._transfers.sends.add(request.request_id)
            return True, None
        return False, None

    def build_connector_meta(self, scheduler_output):
        transfers, self._transfers = self._transfers, Transfers()
        return transfers

    def _for_the_worker(self, *_, **__):
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _for_the_worker

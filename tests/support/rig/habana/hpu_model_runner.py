"""A stand-in for the fork's last runner: buckets of three numbers, and padding rows that name block 0."""

from types import SimpleNamespace

import torch
from standin_runner import BATCH, DECODE_BLOCKS, QUERY, StandIn

DUMMY = SimpleNamespace(token_chunk_size=1, seq_data={-1: None}, block_tables={-1: [0]})


def metadata(is_prompt, blocks):
    return SimpleNamespace(is_prompt=is_prompt, block_list=None if is_prompt else torch.empty(blocks, device="meta"))


class HPUModelRunnerBase(StandIn):
    def warmup_model(self, kv_caches):
        prompts, decodes = [(BATCH, QUERY, 0)], [(BATCH, 1, blocks) for blocks in DECODE_BLOCKS]
        self.bucketing_manager = SimpleNamespace(prompt_buckets=prompts, decode_buckets=decodes)
        for bucket in prompts + decodes:
            self.warmup_scenario(*bucket, bucket in prompts, kv_caches)

    def profile_run(self):
        self.warmup_scenario(1, self.max_model_len, 0, True, None)

    def warmup_scenario(self, batch_size, seq_len, ctx, is_prompt, kv_caches):
        self._check_config(batch_size, seq_len, ctx, metadata(is_prompt, ctx), True)


class HPUModelRunner(HPUModelRunnerBase):
    def serve(self, requests):
        prepared = self.prepare(requests, [DUMMY] * (BATCH - len(requests)))
        self.execute_model(SimpleNamespace(prepared=prepared, real_batch_size=len(requests), batch_size_padded=BATCH))

    def execute_model(self, model_input):
        is_prompt, shape = model_input.prepared
        self._check_config(*shape, metadata(is_prompt, shape[2]), False)

    def _check_config(self, batch_size, seq_len, ctx, attn_metadata, warmup_mode):
        """As in the fork without prefix caching, the number of blocks is not remembered."""
        self.seen_configs.add((batch_size, seq_len, attn_metadata.is_prompt))

"""A stand-in for a Gaudi model runner: buckets and padding, with a sleep in place of the device's compiler.

Its methods have the real plugin's names and arguments, so the ordinary Gaudi adapter hooks it.
The fault, which today's plugin does not have, is marked FAULT.
"""

import sys
import time
from itertools import product
from types import SimpleNamespace

BATCH_BUCKETS = (32, 64, 128, 256)
QUERY_BUCKETS = (128, 256)
BLOCK_STEP = 128
WARMUP_SECONDS, LATE_COMPILE_SECONDS = 0.01, 2


def fit(size, buckets):
    return next(bucket for bucket in buckets if bucket >= size)


class HPUModelRunner:
    enable_bucketing = True
    use_contiguous_pa = False

    def __init__(self, config):
        self.max_num_seqs = config.scheduler_config.max_num_seqs
        self.max_model_len = config.model_config.max_model_len
        self.block_size = config.cache_config.block_size
        self.bucketing_manager = SimpleNamespace()
        self.seen_configs = set()
        self.calls = []  # its own log of each forward call

    def warmup_model(self):
        manager = self.bucketing_manager
        manager.prompt_buckets = list(product([1], QUERY_BUCKETS, [0]))
        # As in the original, the buckets stop at the last whole step below the size of the pool.
        blocks = range(BLOCK_STEP, manager.num_hpu_blocks + 1, BLOCK_STEP)
        manager.decode_buckets = list(product(BATCH_BUCKETS, [1], blocks))
        self.warmup_sampler()
        for bucket in manager.prompt_buckets:
            self._prepare_dummy_scenario(bucket, None)
        for bucket in manager.decode_buckets:
            self._prepare_dummy_scenario(None, bucket)

    def warmup_sampler(self):
        time.sleep(WARMUP_SECONDS)

    def _prepare_dummy_scenario(self, prompt_cfg, decode_cfg):
        metadata = SimpleNamespace(is_prompt=bool(prompt_cfg), shape=prompt_cfg or decode_cfg, log={})
        self._execute_model_generic(metadata, warmup_mode=True)

    def run_step(self, prompt_lengths, decode_tables):
        batches = [self._form_prefill_batch(length).attn_metadata[0] for length in prompt_lengths]
        if count := len(decode_tables):
            batches.append(self._create_decode_input_data(count, [1] * count, decode_tables).attn_metadata)
        for metadata in batches:
            self._execute_model_generic(metadata)

    def _form_prefill_batch(self, length):
        metadata = SimpleNamespace(is_prompt=True, shape=(1, fit(length, QUERY_BUCKETS), 0), log={"tokens": length})
        return SimpleNamespace(attn_metadata=[metadata], prompt_lens=[[length]])

    def _create_decode_input_data(self, num_decodes, num_scheduled_tokens, tables):
        batch = fit(num_decodes, BATCH_BUCKETS)
        padding = [tables[0]] * (batch - num_decodes)  # FAULT: a padding row should have no blocks
        blocks = self.get_habana_paged_attn_buffers(tables + padding)
        log = {"tokens": num_decodes, "tables": tables, "padding": padding}
        return SimpleNamespace(attn_metadata=SimpleNamespace(is_prompt=False, shape=(batch, 1, blocks), log=log))

    def get_habana_paged_attn_buffers(self, block_tables):
        return -(-sum(map(len, block_tables)) // BLOCK_STEP) * BLOCK_STEP

    def _execute_model_generic(self, attn_metadata, warmup_mode=False):
        start, known = time.monotonic(), len(self.seen_configs)
        self._check_config(*attn_metadata.shape, attn_metadata, warmup_mode)
        if compiled := len(self.seen_configs) > known:
            time.sleep(WARMUP_SECONDS if warmup_mode else LATE_COMPILE_SECONDS)
        family = "prefill" if attn_metadata.is_prompt else "decode"
        outcome = {"warmup": warmup_mode, "compiled": compiled, "seconds": time.monotonic() - start}
        self.calls.append({"family": family, "shape": attn_metadata.shape, **outcome, **attn_metadata.log})

    def _check_config(self, batch_size, seq_len, num_blocks, attn_metadata, warmup_mode):
        config = ("prompt" if attn_metadata.is_prompt else "decode", batch_size, seq_len, num_blocks)
        if config not in self.seen_configs and not warmup_mode:
            print(f"Stand-in runner: configuration {config} was not warmed-up!", file=sys.stderr)
        self.seen_configs.add(config)

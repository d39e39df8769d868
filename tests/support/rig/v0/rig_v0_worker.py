"""vLLM's own V0 worker and cache engine, with stand-ins for the model runner and the attention kernels."""

import contextlib

import torch
from vllm.model_executor.layers.sampler import SamplerOutput
from vllm.sequence import CompletionSequenceGroupOutput, Logprob, SequenceOutput
from vllm.worker.model_runner import CUDAGraphRunner
from vllm.worker.worker import Worker

CAPTURE_SIZES = (4, 2, 1)


class Backend:
    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size):
        return 2, blocks, block_size, heads, head_size

    @staticmethod
    def swap_blocks(source, destination, pairs):
        destination[:, pairs[:, 1]] = source[:, pairs[:, 0]]

    @staticmethod
    def copy_blocks(caches, pairs):
        for cache in caches:
            Backend.swap_blocks(cache, cache, pairs)


class NoDevice(Exception):
    pass


class RigRunner:
    def _dummy_run(self, max_num_batched_tokens, max_num_seqs=1):
        pass

    def capture_model(self, kv_caches):
        def model(**_):
            raise NoDevice

        for size in CAPTURE_SIZES:  # the real capture, as far as its first forward pass
            with contextlib.suppress(NoDevice):
                CUDAGraphRunner(model, "rig", None, False).capture(torch.zeros(size), *[None] * 7)


class RigWorker(Worker):
    """`batches` and the other records are what it was told to do: the truth that tests compare with."""

    swap_blocks = 64

    def __init__(self, vllm_config, **_):
        super(Worker, self).__init__(vllm_config)
        self.device, self.model_runner = "cpu", RigRunner()
        self.batches, self.swapped_out, self.swapped_in = [], 0, 0

    def init_device(self):
        pass

    def load_model(self):
        pass

    def determine_num_available_blocks(self):
        self.model_runner._dummy_run(self.scheduler_config.max_num_batched_tokens, self.scheduler_config.max_num_seqs)
        return 256, self.swap_blocks if self.cache_config.swap_space_bytes else 0

    def execute_model(self, execute_model_req=None):
        order = execute_model_req
        self.execute_worker(self.prepare_worker_input(order))
        self.swapped_out += len(order.blocks_to_swap_out)
        self.swapped_in += len(order.blocks_to_swap_in)
        if not order.seq_group_metadata_list:
            return []
        self.batches.append({each.request_id: self._read(each) for each in order.seq_group_metadata_list})
        if order.async_callback:
            order.async_callback()
        return [SamplerOutput([self._sample(each) for each in order.seq_group_metadata_list])]

    def _read(self, group):
        tokens = len(group.seq_data)
        if group.is_prompt:
            start = next(iter(group.seq_data.values())).get_num_computed_tokens()
            cached = len(group.computed_block_nums) * self.cache_config.block_size
            tokens = len(range(start, start + group.token_chunk_size)[max(0, cached - start) :]) or 1
        blocks = {block for table in group.block_tables.values() for block in table}
        return {"phase": "prefill" if group.is_prompt else "decode", "tokens": tokens, "blocks": len(blocks)}

    def _sample(self, group):
        """Equal prompts get equal outputs, so that the prefix cache meets blocks that it already has."""
        copies = group.sampling_params.n if group.is_prompt else 1
        tokens = [(id, 10 + data.get_len() % 7) for id, data in group.seq_data.items()] * copies * group.do_sample
        samples = [SequenceOutput(id, token, {token: Logprob(0.0)}) for id, token in tokens]
        return CompletionSequenceGroupOutput(samples, None)

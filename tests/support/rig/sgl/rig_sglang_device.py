"""Stand-ins for what SGLang needs a GPU for."""

import time
from bisect import bisect_left
from functools import partial
from unittest.mock import MagicMock

STEP_SECONDS = 0.01
DECODE_SIZES, PREFILL_SIZES = [1, 4], [32]


class Done:
    """The event that says that a step's result has been copied to the host."""

    last = 0

    def __init__(self):
        self.due = Done.last = max(time.monotonic(), Done.last) + STEP_SECONDS

    def synchronize(self):
        time.sleep(max(0, self.due - time.monotonic()))


def paced(run_batch):
    """A device that works through its steps in turn, while the host goes on."""

    def run(*args, **kwargs):
        result = run_batch(*args, **kwargs)
        result.copy_done = Done()
        return result

    return run


def skip_the_model():
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.models.llama import LlamaForCausalLM

    def forward(model, input_ids, positions, forward_batch, **_):
        return LogitsProcessorOutput(next_token_logits=torch.zeros(forward_batch.batch_size, 8))

    LlamaForCausalLM.forward = forward


def step_together(note):
    """For data-parallel attention, in place of the model: a time for each token, and then a wait for all ranks."""
    import torch
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.llama import LlamaForCausalLM
    from sglang.srt.runtime_context import get_parallel

    skip_the_model()
    skipped = LlamaForCausalLM.forward

    def forward(model, input_ids, *args, **kwargs):
        start = time.monotonic()
        time.sleep(4 * STEP_SECONDS + len(input_ids) / 2000)
        torch.distributed.barrier(get_parallel().tp_group.cpu_group)
        note(rank=get_parallel().dp_rank, tokens=len(input_ids), seconds=time.monotonic() - start)
        return skipped(model, input_ids, *args, **kwargs)

    LlamaForCausalLM.forward = forward
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # SGLang pads with it, and it is missing


def skip_host_copies(note):
    """HiCache's tree, controller and host pool are real. The memory is not pinned, and nothing is copied."""
    import torch
    from sglang.srt.mem_cache.pool_host import common, mha

    def to_host(pool, device_pool, host_slots, *_, **__):
        note(to_host=len(host_slots) // pool.page_size)

    def to_device(pool, device_pool, host_slots, device_slots, layer, *_, **__):
        note(to_device=0 if layer else len(host_slots) // pool.page_size)

    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, *_, **__: torch.empty(dims, dtype=dtype)
    mha.MHATokenToKVPoolHost.backup_from_device_all_layer_physical = to_host
    mha.MHATokenToKVPoolHost.load_to_device_per_layer_physical = to_device


def pretend_graphs():
    """The runners' own capture methods go over mocks, and a step that fits a size runs eagerly all the same."""
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner as Decode
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner as Prefill

    init, forward = ModelRunner.init_cuda_graphs, ModelRunner.forward
    decode = MagicMock(capture_bs=DECODE_SIZES, captured_req_width=1, ragged_verify_mode=False)
    prefill = MagicMock(capture_num_tokens=PREFILL_SIZES, _is_breakable_backend=False)
    del prefill.captured_req_width

    def capture_sizes(kind, runner, sizes, *arguments):
        for size in sizes:
            kind.capture_one_shape(runner, size, *arguments)

    def capture(model_runner, *args, **kwargs):
        init(model_runner, *args, **kwargs)
        decode.capture_prepare.return_value = MagicMock(), MagicMock(), None
        prefill.capture_prepare.return_value = MagicMock(lora_ids=None), MagicMock()
        decode._capture = partial(capture_sizes, Decode, decode, DECODE_SIZES, MagicMock())
        prefill._capture = partial(capture_sizes, Prefill, prefill, PREFILL_SIZES)
        for kind, runner in (Decode, decode), (Prefill, prefill):
            runner.model_runner = MagicMock(
                is_draft_worker=False, max_running_requests=model_runner.max_running_requests
            )
            kind.capture(runner)
            runner.can_run_graph.return_value = False
        model_runner.decode_cuda_graph_runner, model_runner.prefill_cuda_graph_runner = decode, prefill

    def run(model_runner, batch, *args, **kwargs):
        output = forward(model_runner, batch, *args, **kwargs)
        if batch.forward_mode.is_extend():
            output.can_run_graph = len(batch.input_ids) <= PREFILL_SIZES[-1]
        elif batch.batch_size <= DECODE_SIZES[-1]:
            output.can_run_graph, decode.bs = True, DECODE_SIZES[bisect_left(DECODE_SIZES, batch.batch_size)]
        return output

    ModelRunner.init_cuda_graphs, ModelRunner.forward = capture, run

"""The rig's worker with vLLM's real CUDA graph manager and a real Triton kernel. The CUDA driver is a stub."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl
from rig_worker import RigWorker
from triton.backends.compiler import GPUTarget
from vllm.compilation.counter import compilation_counter
from vllm.config import CUDAGraphMode
from vllm.utils import jit_monitor
from vllm.v1.worker.gpu import cudagraph_utils, dp_utils


@triton.jit
def clear(pointer, count, BLOCK: tl.constexpr):
    tl.store(pointer + tl.arange(0, BLOCK), 0.0, tl.arange(0, BLOCK) < count)


def stub_the_driver():
    triton.runtime.driver.set_active(MagicMock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    for name in "Stream", "CUDAGraph", "stream", "synchronize", "empty_cache", "current_stream":
        setattr(torch.cuda, name, MagicMock())
    torch._C._host_emptyCache = MagicMock()
    for name in "get_pp_group", "current_platform", "capture_pool", "InputBatch", "build_slot_mappings_by_layer":
        setattr(cudagraph_utils, name, MagicMock())
    cudagraph_utils.graph_capture = lambda *_: nullcontext(SimpleNamespace(stream=MagicMock()))
    cudagraph_utils.has_compiled_submodule = lambda _: True
    cudagraph_utils.set_dcp_capture_context = lambda *_: None


class GraphWorker(RigWorker):
    def load_model(self, **_):
        stub_the_driver()
        self.truth.dispatches, self.truth.triton_hook_calls = [], []
        jit_monitor.HAS_TRITON = True
        jit_monitor._log_triton_jit_compile = lambda name, _: self.truth.triton_hook_calls.append(name)
        jit_monitor._setup_triton_jit_hook()
        config = self.vllm_config.compilation_config
        config.decode_cudagraph_capture_request_sizes = [1, 2, 4]
        config.prefill_cudagraph_capture_token_sizes = [4]
        config.max_cudagraph_capture_size = 4
        self.graphs = cudagraph_utils.ModelCudaGraphManager(
            self.vllm_config, self.device, CUDAGraphMode.FULL_AND_PIECEWISE, {1: 256}
        )

    def run_kernel(self, block, count=16):
        clear.warmup(torch.float32, count, BLOCK=block, grid=(1,))

    def capture(self, graphs):
        state = MagicMock(prepare_dummy_inputs=lambda *_: {})
        model, tables = lambda **_: torch.zeros(1, 8), MagicMock(cp_size=1)
        graphs.capture(model, state, MagicMock(), None, tables, [], MagicMock())

    def capture_for_speculation(self):
        """Two requests of three tokens each fit no graph of four tokens."""
        self.vllm_config.scheduler_config.max_num_seqs = 2
        mode = CUDAGraphMode.PIECEWISE
        self.capture(graphs := cudagraph_utils.ModelCudaGraphManager(self.vllm_config, self.device, mode, {3: 2}))
        self.truth.speculative_mode = graphs.dispatch(2, 6, 3, 0).cg_mode.name

    def compile_or_warm_up_model(self):
        self.run_kernel(16)
        self.capture(self.graphs)
        self.truth.full_graphs = compilation_counter.num_cudagraph_captured
        return super().compile_or_warm_up_model()

    def run_batch(self, output):
        size, tokens = len(output.num_scheduled_tokens), output.total_num_scheduled_tokens
        chosen, _ = dp_utils.dispatch_cg_and_sync_dp(self.graphs, size, tokens, 1 if size == tokens else None, 1, 0)
        self.truth.dispatches.append([chosen.cg_mode.name, chosen.num_tokens, tokens])
        self.run_kernel(64 if size == 3 else 16, 15 if size == 2 else 16)

    def sleep(self, *_, **__):
        clear.device_caches.clear()

    def wake_up(self, *_, **__):
        self.run_kernel(16)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass

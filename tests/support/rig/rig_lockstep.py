"""The rig's worker as a data-parallel rank of a MoE model, which steps together with the others.

The ranks agree on each pass through vLLM's own `dp_utils`, over gloo. A second collective stands in for the experts'
all-to-all: every device finishes when the slowest does. More options:

    is_older     it uses the older model runner's collective
    slow_passes  [rank, first pass, last pass, ms]: that rank's host spins before the collective
"""

import time

import torch
from rig_device import spin
from rig_truth import Truth
from rig_worker import RigWorker
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.v1.worker import dp_utils as older_dp_utils
from vllm.v1.worker.gpu import dp_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

GRAPH_SIZES = 4, 16, 64, 256


class Graphs:
    """Pads a batch as vLLM's graph manager does."""

    def dispatch(self, requests, tokens, *_, **__):
        size = next((size for size in GRAPH_SIZES if size >= tokens), None)
        return BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE if size else CUDAGraphMode.NONE, size or tokens, None)


class LockstepWorker(RigWorker):
    def init_device(self):
        super().init_device()
        self.ranks, self.index = self.parallel_config.data_parallel_size, self.parallel_config.data_parallel_rank
        with set_current_vllm_config(self.vllm_config):
            parallel_state.init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        self.group = parallel_state._DP = parallel_state.init_model_parallel_group(
            [[*range(self.ranks)]], 0, "gloo", group_name="dp", use_device_communicator=False
        )
        self.graphs = Graphs()
        self.truth = Truth(self.options["truth"], self.index)
        self.truth.passes = []  # of each: this rank's batch, all ranks' tokens, and the device's start and end

    def run_batch(self, output):
        self.run_pass(output.num_scheduled_tokens)

    def execute_dummy_batch(self):
        self.run_pass({})

    def run_pass(self, batch):
        rank, first, last, ms = self.options.get("slow_passes", (None, 0, 0, 0))
        if rank == self.index and first <= len(self.truth.passes) <= last:
            spin(ms / 1000)
        tokens = sum(batch.values()) or 1
        padded = self.agree(len(batch) or 1, tokens)
        seconds = self.options["step_ms"] / 1e3 + self.options["token_us"] * padded / 1e6
        each = torch.zeros(self.ranks + 2, dtype=torch.float64)
        each[self.index], each[-2], each[-1] = tokens, max(self.timeline.ready_at, time.monotonic()), seconds
        torch.distributed.all_reduce(each, torch.distributed.ReduceOp.MAX, self.group.cpu_group)
        *all_tokens, start, seconds = each.tolist()
        self.timeline.ready_at = start + seconds
        self.truth.passes.append([dict(batch), [*map(int, all_tokens)], start, start + seconds])
        if not self.options.get("is_async"):
            time.sleep(max(0, self.timeline.ready_at - time.monotonic()))

    def agree(self, requests, tokens):
        """The tokens that this rank runs, with any padding."""
        if self.options.get("is_older"):
            own = self.graphs.dispatch(requests, tokens)
            _, across, _ = older_dp_utils.coordinate_batch_across_dp(
                tokens, False, self.parallel_config, own.num_tokens, cudagraph_mode=own.cg_mode.value
            )
            return int(across[self.index])
        query = 1 if requests == tokens else None
        chosen, _ = dp_utils.dispatch_cg_and_sync_dp(
            self.graphs, requests, tokens, query, self.ranks, self.index, max_query_len=query
        )
        return chosen.num_tokens

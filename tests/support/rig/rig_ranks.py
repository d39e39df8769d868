"""The rig's worker for runs with many processes, which are killed at the end: it saves its truth in every step."""

import os
import sys

from rig_truth import Truth
from rig_worker import RigWorker


class _Runner:
    """Ray's compiled graph calls a worker's runner directly."""

    def __init__(self, worker):
        self._worker = worker

    def execute_model(self, output, _tensors):
        return RigWorker.execute_model(self._worker, output)

    def sample_tokens(self, _grammar):
        return self._worker.result


class RankWorker(RigWorker):
    def init_device(self):
        from vllm import envs
        from vllm.distributed import parallel_state

        super().init_device()
        if self.parallel_config.nnodes > 1:  # vLLM makes its queues between nodes from these groups
            size, method = self.parallel_config.world_size, self.distributed_init_method
            parallel_state.init_distributed_environment(size, self.rank, method, self.local_rank, "gloo")
        self.model_runner = _Runner(self)
        parallel_state._PP = type("OneStage", (), {"is_last_rank": True, "destroy": lambda _: None})()
        self.truth = Truth(self.options["truth"], f"{self.parallel_config.data_parallel_index}-{self.rank}")
        self.truth.pid = os.getpid()
        self.truth.unknown_variables = [
            name for name in os.environ if name.startswith("VLLM_") and name not in envs.environment_variables
        ]
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            self.truth.runtime_env = ray.get_runtime_context().get_runtime_env_string()
        self.truth.compile_factors = {name: str(value) for name, value in envs.compile_factors().items()}
        self.truth.save()

    def run_batch(self, output):
        self.truth.save()
        super().run_batch(output)

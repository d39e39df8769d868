"""Engine arguments and request options that turn on one of vLLM's features in the benchmark's load."""

from rig_engine import OFFLOAD
from rig_gpu import GraphWorker, stub_the_driver
from rig_worker import RigWorker
from vllm.config import CUDAGraphMode
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.worker.gpu import cudagraph_utils, dp_utils

SIZES = [1, 2, 4, *range(8, 257, 8)]


class Runner:
    """The calls that we hook in a GPU's model runner. Its other work is left out, which makes our share look larger."""

    def __init__(self, graphs, run_batch):
        self.graphs, self.run_batch = graphs, run_batch

    def execute_model(self, output):
        size, tokens = len(output.num_scheduled_tokens), output.total_num_scheduled_tokens
        dp_utils.dispatch_cg_and_sync_dp(self.graphs, size, tokens, 1 if size == tokens else None, 1, 0)
        self.run_batch(output)


class RunnerWorker(RigWorker):
    """The rig's worker with that runner, and with vLLM's real CUDA graph manager on a stub of the driver."""

    def load_model(self, **_):
        stub_the_driver()
        config = self.vllm_config.compilation_config
        config.decode_cudagraph_capture_request_sizes = config.prefill_cudagraph_capture_token_sizes = SIZES
        config.max_cudagraph_capture_size = SIZES[-1]
        mode = CUDAGraphMode.FULL_AND_PIECEWISE
        graphs = cudagraph_utils.ModelCudaGraphManager(self.vllm_config, self.device, mode, {1: SIZES[-1]})
        self.model_runner = Runner(graphs, super().run_batch)

    def compile_or_warm_up_model(self):
        GraphWorker.capture(self, self.model_runner.graphs)
        return super().compile_or_warm_up_model()

    def run_batch(self, output):
        self.model_runner.execute_model(output)


class DecodeWorker(RigWorker):
    """A decode node's worker, whose transfers are done in the step that orders them."""

    def execute_model(self, output):
        returned = super().execute_model(output)
        arrived = set(output.kv_connector_metadata.reqs_to_recv)
        self.result.kv_connector_output = KVConnectorOutput(finished_recving=arrived) if arrived else None
        return returned


def from_prefill_node(name):
    """What a proxy adds to a request. Nothing connects to this address, since the worker's half is left out."""
    peer = {"remote_engine_id": "prefill", "remote_host": "127.0.0.1", "remote_port": 0, "remote_request_id": name}
    return {"kv_transfer_params": peer | {"do_remote_prefill": True, "remote_block_ids": [[1, 2, 3, 4, 5]]}}


NIXL = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}
ARGUMENTS = {
    "runner": {"worker_cls": f"{__name__}.RunnerWorker"},
    "offload": OFFLOAD | {"kv_offloading_size": 0.5},
    "nixl": NIXL,
    "decode_node": NIXL | {"worker_cls": f"{__name__}.DecodeWorker"},
    "preemptions": {"num_gpu_blocks_override": 512},  # 64 requests need about 600
    "speculation": {
        "worker_cls": "rig_outputs.OutputsWorker",
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3},
        "async_scheduling": False,
    },
    "lora": {"enable_lora": True, "max_loras": 4},
}
ADAPTERS = [LoRARequest(f"adapter-{number}", number, ".") for number in range(1, 5)]

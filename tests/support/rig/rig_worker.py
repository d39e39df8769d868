"""A vLLM worker with no model. Like an accelerator plugin's, it derives from WorkerBase alone.

Its options come from the engine's `additional_config`:

    buckets    batch sizes compiled in warm-up, through a torch.compile backend of its own
    step_ms    device time of a step; compile_seconds, that of a compile
    token_us   more device time for each token of a step
    curve      more device time, from a curve in `gpu_curve` or a folder of a real GPU's measurements
    noise      the share by which that varies from step to step
    is_async   it returns at once, and the result is waited for later, as on a GPU
    syncs      the launch waits for the device: `always`, or on a `change` of the batch, as with LoRA
    faults     [kind, first step, last step, ms]: more time on the `device` or the `host`, or in a `gc`
    orders     a folder in which it is given faults while it runs
    events     CUDA events are there, as stand-ins that read the device's clock
    windows    a sliding window for each layer, None for full attention, or "mamba" (vLLM 0.35)
    grammar_seconds  each grammar takes so much longer to compile
    slow_id    the first step of a request whose id starts with this takes SLOW_SECONDS
    slow_rank  this rank takes 20 ms more in each step, and 300 ms more in the 30th
    fatal_size a batch of this many requests raises an error
    fatal_from but not before this step
    device_fault_at  this step's kernels fault, which the next launch and the wait for this step then raise
    hang_at    in this step the first rank keeps the GIL until the file `go` is in the truth folder
    kill_at    in this step the first rank kills itself
    load_fault the last rank will `raise` an error, or `kill` itself, while it loads the model
    memory     the bytes that it has for the KV cache
    truth      a folder in which it writes what the scheduler told it
"""

import ctypes
import os
import signal
import time

import torch
from rig_copies import finish_copies
from rig_device import Device, Pending
from rig_truth import Truth
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

COMPILE_SECONDS = 0.3
SLOW_SECONDS = 4.5


def tiny_model(batch):
    return batch.sin() + 1


def slow_grammars(seconds):
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    compile_grammar = XgrammarBackend.compile_grammar
    XgrammarBackend.compile_grammar = lambda *args, **more: time.sleep(seconds) or compile_grammar(*args, **more)


def device_fault():
    return torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


class Faulted(Pending):
    def get_output(self):
        super().get_output()
        raise device_fault()


class RigWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.options = self.vllm_config.additional_config
        self.buckets = self.options.get("buckets", [])
        self.truth = Truth(self.options.get("truth"), self.rank)
        self.prefill_lengths = {}
        self.timeline = Device(self.options, self.truth)
        if seconds := self.options.get("grammar_seconds"):
            slow_grammars(seconds)

    def load_model(self, **_):
        if (fault := self.options.get("load_fault")) and self.rank == self.parallel_config.world_size - 1:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("no weights at https://me:hunter2@store/shard-3") from FileNotFoundError("shard-3")

        def rig_backend(graph, inputs):
            self.truth.compiled(inputs[0].shape)
            time.sleep(self.options.get("compile_seconds", COMPILE_SECONDS))
            return graph.forward

        if self.buckets:
            self.forward = torch.compile(tiny_model, backend=rig_backend, dynamic=False)

    def compile_or_warm_up_model(self):
        for bucket in self.buckets:
            self.forward(torch.zeros(bucket, 8))
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, output):
        self.result = None  # as in a real runner, after a failure there is nothing to sample
        self.truth.told(output)
        tokens = self.next_tokens(output)
        if tokens:
            self.run_batch(output)
        fields = ModelRunnerOutput.__dataclass_fields__
        index = {"req_id_to_index": {id: at for at, id in enumerate(tokens)}} if "req_id_to_index" in fields else {}
        self.result = ModelRunnerOutput(
            req_ids=list(tokens),
            sampled_token_ids=list(tokens.values()),
            kv_connector_output=finish_copies(output.kv_connector_metadata, self.truth),
            **index,
        )
        return None if tokens else self.result

    def sample_tokens(self, _grammar):
        is_pending = self.options.get("is_async") and self.result is not None
        if is_pending and len(self.truth.batches) == self.options.get("device_fault_at"):
            return Faulted(self.result, self.timeline.ready_at)
        return Pending(self.result, self.timeline.ready_at) if is_pending else self.result

    def run_batch(self, output):
        size = len(output.num_scheduled_tokens)
        step = len(self.truth.batches)
        if step == self.options.get("hang_at") and self.rank == 0:
            ctypes.PyDLL(None).system(f"until [ -e '{self.options['truth']}/go' ]; do sleep 0.1; done".encode())
        if step == self.options.get("kill_at") and self.rank == 0:
            self.truth.save()
            os.kill(os.getpid(), signal.SIGKILL)
        if step > self.options.get("device_fault_at", step):
            self.truth.save()
            raise device_fault()
        if size == self.options.get("fatal_size") and step >= self.options.get("fatal_from", 0):
            self.truth.save()
            raise FloatingPointError(f"no kernel for a batch of {size}")
        if self.buckets:
            self.forward(torch.zeros(next((bucket for bucket in self.buckets if bucket >= size), size), 8))
        if any(new.req_id.startswith(self.options.get("slow_id", ())) for new in output.scheduled_new_reqs):
            time.sleep(SLOW_SECONDS)
        self.timeline.wait_in_launch([*output.num_scheduled_tokens.values()])
        self.timeline.run(output.total_num_scheduled_tokens, self.rows)
        if self.rank == self.options.get("slow_rank"):
            time.sleep(0.3 if step == 30 else 0.02)

    def next_tokens(self, output):
        """A token that depends on its position, for each request that has reached the end of its prefill."""
        running = output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for id in output.finished_req_ids:
            self.prefill_lengths.pop(id, None)
        for new in output.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
            self.prefill_lengths[new.req_id] = len(new.prefill_token_ids or new.prompt_token_ids)
        self.rows = [(count, computed[id]) for id, count in output.num_scheduled_tokens.items()]
        ends = {id: computed[id] + count for id, count in output.num_scheduled_tokens.items()}
        return {id: [3 + end % 900] if end >= self.prefill_lengths[id] else [] for id, end in ends.items()}

    def layers(self):
        shape = {"block_size": self.cache_config.block_size, "num_kv_heads": 2, "head_size": 64, "dtype": torch.float32}
        for at, window in enumerate(self.options.get("windows", [None, None])):
            yield f"model.layers.{at}.attn", window, shape

    def get_kv_cache_spec(self):
        return {
            name: kv.SlidingWindowSpec(**shape, sliding_window=window) if window else kv.FullAttentionSpec(**shape)
            for name, window, shape in self.layers()
        }

    def get_kv_cache_layer_configs(self):
        """What `get_kv_cache_spec` became in vLLM 0.35."""

        def manager(window):
            kind = managers.SlidingWindowManager if window else managers.FullAttentionManager
            return kv.ManagerConfig(kind, kind.Params(sliding_window=window) if window else kind.Params())

        def mamba(shape):
            state = kv.AttentionSpec(**shape).page_size_bytes // 4
            return managers.MambaManager.layer_config(
                kv.MambaSpec(block_size=shape["block_size"], shapes=((state,),), dtypes=(torch.float32,)),
                enable_prefix_caching=self.cache_config.enable_prefix_caching,
                num_speculative_blocks=self.options.get("draft_tokens", 0),
            )

        def attention(window, shape):
            return kv.KVCacheLayerConfig(manager(window), kv.AttentionSpec(**shape))

        return {
            name: mamba(shape) if window == "mamba" else attention(window, shape)
            for name, window, shape in self.layers()
        }

    def initialize_from_config(self, config):
        self.truth.blocks = config.num_blocks

    def add_lora(self, _request):
        return True

    def save_truth(self):
        self.truth.save()

    def determine_available_memory(self):
        return self.options.get("memory", 1 << 32)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_supported_tasks(self):
        return ("generate",)

    def _nothing(self, *_, **__):
        return None

    update_max_model_len = get_kv_connector_handshake_metadata = reset_encoder_cache = _nothing
    take_draft_token_ids = synchronize_device = execute_dummy_batch = _nothing
    shutdown = save_truth

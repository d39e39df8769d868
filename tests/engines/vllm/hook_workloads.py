"""Short runs of the real in-process engine and of torch's compiler. Each returns its outputs."""

import copy
import gc
import io
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import MagicMock, patch

import rig_gpu
import torch
from rig_engine import ARGUMENTS, OFFLOAD
from rig_outputs import OutputsWorker
from rig_worker import RigWorker
from vllm import LLM, RequestOutput, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor
from vllm.v1.worker.gpu import cudagraph_utils

from engines.vllm.traffic import DROP_COPIES

_SIMPLE = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
_ENGINES = {
    "native": OFFLOAD,
    "simple": {"kv_transfer_config": _SIMPLE | {"kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 19}}},
    "sliding": {"additional_config": {"windows": [32, 32]}},
    "drafting": {
        "worker_cls": f"{__name__}.DraftingWorker",
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 3},
        "async_scheduling": False,
    },
    "graphs": {"worker_cls": f"{__name__}.GraphWorker"},
}


class Runner:
    """A stand-in with the names that vLLM's GPU runners have."""

    def _dummy_run(self, num_tokens, uniform_decode=False):
        self._determine_batch_execution_and_padding(num_tokens, 2)

    def _determine_batch_execution_and_padding(self, num_tokens, num_reqs):
        pass

    def capture_model(self):
        self._dummy_run(4)

    def _dummy_sampler_run(self, rows):
        pass

    execute_model = _dummy_sampler_run


class SleepingWorker(RigWorker):
    sleep = wake_up = extend_kv_cache = RigWorker._nothing


class DraftingWorker(SleepingWorker, OutputsWorker):
    pass


class GraphWorker(SleepingWorker, rig_gpu.GraphWorker):
    run_kernel = RigWorker._nothing

    def init_device(self):
        super().init_device()
        self.model_runner = Runner()

    def compile_or_warm_up_model(self):
        self.model_runner.capture_model()
        self.model_runner._dummy_sampler_run(2)
        self.model_runner.execute_model(None)
        return super().compile_or_warm_up_model()


@contextmanager
def stubbed_cuda():
    """The rig's stubs, taken off again."""
    with ExitStack() as stack:
        for module in torch.cuda, cudagraph_utils, rig_gpu.jit_monitor:
            stack.enter_context(patch.dict(vars(module)))
        stack.enter_context(patch.object(torch._C, "_host_emptyCache", create=True))
        stack.enter_context(patch.object(rig_gpu.jit_monitor, "_setup_triton_jit_hook"))
        stack.enter_context(patch.object(rig_gpu.triton.runtime.driver, "set_active"))
        rig_gpu.stub_the_driver()
        yield


@cache
def _config(kind):
    small = {"max_model_len": 128, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 256}
    chosen = ARGUMENTS | small | {"worker_cls": f"{__name__}.SleepingWorker"} | _ENGINES[kind]
    return EngineArgs(**chosen).create_engine_config()


def _generate(engine, round, rest):
    """Three requests that outgrow the pool, one that is aborted, and a pause in the middle."""
    for number in range(4):
        prompt = {"prompt_token_ids": [3 + 4 * (round % 2) + number] * 60}
        sampling = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
        engine.add_request(f"{round}-{number}", prompt, sampling, kv_hints=None if round or number else DROP_COPIES)
    tokens, steps = {}, 0
    while engine.has_unfinished_requests():
        tokens |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
        steps += 1
        if steps == 2:
            engine.abort_request([f"{round}-3"])
        if steps == 3:
            engine.sleep(level=0, mode="keep")
            rest("paused")
            engine.wake_up()
        rest("step")
    return tokens


def _engine(kind, rest):
    config = copy.deepcopy(_config(kind))
    # Collecting all that vLLM has imported would take most of each run.
    with patch.object(gc, "collect"), patch.object(gc, "freeze"):
        engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
        tokens = []
        for round in range(3):
            tokens.append(_generate(engine, round, rest))
            rest("idle", engine.engine_core.engine_core.scheduler)
        LLM._run_engine(MagicMock(llm_engine=engine), RequestOutput, use_tqdm=False)
        engine.reset_prefix_cache(reset_connector=kind == "simple")
        engine.engine_core.engine_core.scheduler.kv_cache_manager.evict_blocks({1})
        engine.engine_core.engine_core.scheduler._handle_invalid_blocks({1})
        for method, *arguments in ("extend_kv_cache", 8), ("sleep",), ("wake_up",):
            engine.collective_rpc(method, args=tuple(arguments))
        engine.output_processor.propagate_error(RuntimeError())
        engine.engine_core.shutdown()
    return tokens


def native(rest):
    return _engine("native", rest)


def simple(rest):
    return _engine("simple", rest)


def sliding(rest):
    return _engine("sliding", rest)


def drafting(rest):
    with patch("vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS", True):
        return _engine("drafting", rest)


def graphs(rest):
    with stubbed_cuda():
        return _engine("graphs", rest)


def configuring(_):
    return EngineArgs(**ARGUMENTS).create_engine_config().model_config.max_model_len


def _branching(batch):
    batch = batch + 1
    return batch * 2 if batch.sum() > 0 else batch


def _doubled(batch):
    return batch * 2


def compiling(_):
    torch._dynamo.reset()
    compiled = torch.compile(_branching, backend="eager", dynamic=False)
    return [compiled(torch.ones(size)).tolist() for size in (2, 3)]


def lowering(_):
    torch._dynamo.reset()
    return torch.compile(_doubled, backend="aot_eager")(torch.ones(2)).tolist()


def ahead_of_time(_):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        made = torch.compile(_doubled, backend="eager", fullgraph=True).aot_compile(((torch.ones(2),), {}))
        saved = type(made).serialize(made)
        loaded = torch.compiler.load_compiled_function(io.BytesIO(getattr(saved, "serialized_data", saved)))
        return loaded(torch.ones(2)).tolist()


def modules(_):
    torch._dynamo.reset()
    in_place = torch.nn.ReLU()
    in_place.compile(backend="eager")
    return [each(torch.ones(2, 2)).tolist() for each in (in_place, torch.compile(torch.nn.ReLU(), backend="eager"))]


def capturing(rest):
    with stubbed_cuda():
        kept = torch.cuda.graph(MagicMock())
        with kept:
            pass
        rest("captured")
    return []


WORKLOADS = (
    sliding,
    native,
    simple,
    drafting,
    graphs,
    configuring,
    capturing,
    compiling,
    lowering,
    modules,
    ahead_of_time,
)

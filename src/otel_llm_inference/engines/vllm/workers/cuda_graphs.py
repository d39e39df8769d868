"""The hooks on CUDA graphs: a compile for each captured size, and the size that each step runs in."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from otel_llm_inference.capture import place
from otel_llm_inference.capture.worker import compiles, warmup
from otel_llm_inference.capture.worker.buckets import Bucket, Buckets
from otel_llm_inference.capture.worker.compiles import Compile
from otel_llm_inference.engines.vllm.workers import per_step
from otel_llm_inference.engines.vllm.workers.graphs import Graphs, by_owner, graphs_of
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.native import choose
from otel_llm_inference.patching.hook import Around, Call, Hook, Reader
from otel_llm_inference.patching.hot import Hot
from otel_llm_inference.schema import attr


@contextmanager
def _capturing(family: Buckets, bucket: Bucket, is_draft: bool = False) -> Iterator[Compile]:
    known: dict[str, AttributeValue] = {
        attr.COMPILE_BACKEND: f"draft {family.family}" if is_draft else family.family,
        attr.COMPILE_INPUTS: [family.label(bucket)],
    }
    with compiles.compiling("cuda_graph", known) as compile:
        yield compile
        if compile.error is None and not is_draft:
            family.note_warmed(bucket, time.monotonic_ns() - compile.start)


class _CaptureLoop:
    """The newer runner has no call for each size, so one lasts until the next one's inputs are prepared."""

    def __init__(self, graphs: Graphs, is_draft: bool) -> None:
        self._graphs = graphs
        self._is_draft = is_draft
        self._stack = ExitStack()
        self._size: tuple[Buckets, Bucket] | None = None
        self._compile: Compile | None = None

    def turn_to(self, is_full: bool, requests: int, tokens: int) -> None:
        if (size := self._graphs.locate(is_full, requests, tokens)) != self._size:
            self.close(None)
            if task := warmup.open_task():
                warmup.note_batch(task, requests, tokens)
            self._size, self._compile = size, self._stack.enter_context(_capturing(*size, self._is_draft))

    def close(self, error: BaseException | None) -> None:
        if self._compile is not None:
            self._compile.error = error
        self._stack.close()


_loop: ContextVar[_CaptureLoop | None] = ContextVar("vllm.capture_loop", default=None)


def _capture_all(call: Call) -> Around:
    manager, graphs = call.instance, Graphs()
    is_draft = all(kind.__name__ != "ModelCudaGraphManager" for kind in type(manager).__mro__)
    if not is_draft:
        by_owner.attach(manager, graphs)
        for mode, sizes in manager._capture_descs.items():
            graphs.declare(mode, sizes)
    token = _loop.set(loop := _CaptureLoop(graphs, is_draft))
    yield
    _loop.reset(token)
    loop.close(call.error)
    only_measures_memory = getattr(manager, "_max_full_descs_to_capture", None) is not None
    if call.error is None and not only_measures_memory:
        # With speculative decoding, a request decodes several tokens at once.
        limits = getattr(manager, "decode_max_reqs", None) or {manager.decode_query_len: manager.max_num_reqs}
        graphs.check_coverage(manager.max_num_reqs, max(query * requests for query, requests in limits.items()))


def _prepare_size(call: Call) -> None:
    if loop := _loop.get():
        loop.turn_to(bool(call.get("full_cudagraph")), call["num_reqs"], call["num_tokens"])


def _capture_mode(call: Call) -> None:
    graphs = graphs_of(call.instance)
    graphs.declare(call["cudagraph_runtime_mode"], call["batch_descriptors"])


def _capture_size(call: Call) -> Around:
    graphs, size = graphs_of(call.instance), call["desc"]
    if task := warmup.open_task():
        warmup.note_batch(task, size.num_reqs, size.num_tokens)
    is_full = call["cudagraph_runtime_mode"].name == "FULL"
    with _capturing(*graphs.locate(is_full, size.num_reqs, size.num_tokens)) as compile:
        yield
        compile.error = call.error


def _check_coverage(call: Call) -> Around:
    yield
    if call.error is None and (graphs := by_owner.get(id(call.instance))):
        requests = call.instance.max_num_reqs
        graphs.check_coverage(requests, requests * call.instance.uniform_decode_query_len)


def _pad(call: Call) -> Around:
    if place.here().buckets == [] and (graphs := by_owner.get(id(call.instance))):
        yield
        if call.error is None:
            graphs.chosen(call.result[0], call.result[1], call["num_tokens"])


def _optional(name: str, target: str, reader: Reader, *needs: str) -> Hook:
    return Hook(f"vllm.cuda_graph.{name}", f"vllm.v1.worker.{target}", reader, needs, optional=True)


_DISPATCH = Hot(None, choose(per_step.graph_chosen), takes_pair=True, is_unbound=True)
_OLDER = "gpu_model_runner:GPUModelRunner"
_MODE = "cudagraph_runtime_mode"
HOOKS = [
    _optional("capture", "gpu.cudagraph_utils:CudaGraphManager.capture", _capture_all),
    _optional("size", "gpu.cudagraph_utils:prepare_inputs_to_capture", _prepare_size, "num_reqs", "num_tokens"),
    _optional("dispatch", "gpu.dp_utils:dispatch_cg_and_sync_dp", _DISPATCH, "num_tokens"),
    _optional("older.declare", f"{_OLDER}._capture_cudagraphs", _capture_mode, "batch_descriptors", _MODE),
    _optional("older.size", f"{_OLDER}._warmup_and_capture", _capture_size, "desc", _MODE),
    _optional("older.coverage", f"{_OLDER}.capture_model", _check_coverage),
    _optional("older.dispatch", f"{_OLDER}._determine_batch_execution_and_padding", _pad, "num_tokens"),
]

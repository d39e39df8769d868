"""CUDA graphs as buckets: a compile for each captured size, and the size that each step runs in."""

from bisect import bisect_left
from functools import partial
from typing import Any

from otel_llm_inference.capture.worker import buckets
from otel_llm_inference.capture.worker.buckets import Buckets
from otel_llm_inference.patching.hook import Around, Call, Hook

_decode, _prefill = Buckets("decode", ["batch"]), Buckets("prefill", ["tokens"])
captured: set[Buckets] = set()


def _capture_decode(call: Call) -> Around:
    if not (model_runner := call.instance.model_runner).is_draft_worker:
        captured.add(_decode)
        _decode.declare(zip(call.instance.capture_bs))
        yield
        _decode.check_coverage({"batch": model_runner.max_running_requests})


def _capture_prefill(call: Call) -> None:
    """Its coverage is not checked: long prefills run without a graph by design."""
    if not call.instance.model_runner.is_draft_worker:
        captured.add(_prefill)
        _prefill.declare(zip(call.instance.capture_num_tokens))


def _capture_size(family: Buckets, call: Call) -> Around:
    return family.capturing((call["size"],), call, call.instance.model_runner.is_draft_worker)


def note_step(model_runner: Any, batch: Any, result: Any) -> None:
    if not result.can_run_cuda_graph:
        buckets.no_graph()
    elif batch.forward_mode.is_extend():
        sizes, tokens = model_runner.prefill_cuda_graph_runner.capture_num_tokens, batch.extend_num_tokens
        size = sizes[bisect_left(sizes, tokens)]
        _prefill.chosen((size,), None, size - tokens)
    else:
        runner = model_runner.decode_cuda_graph_runner
        _decode.chosen((runner.bs,), runner.bs, (runner.bs - len(batch.reqs)) * runner.captured_req_width)


_DECODE = "sglang.srt.model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"
_PREFILL = "sglang.srt.model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"
HOOKS = [
    Hook("sglang.cuda_graph.decode", f"{_DECODE}.capture", _capture_decode),
    Hook("sglang.cuda_graph.batch", f"{_DECODE}.capture_one_shape", partial(_capture_size, _decode), ("size",)),
    Hook("sglang.cuda_graph.prefill", f"{_PREFILL}.capture", _capture_prefill),
    Hook("sglang.cuda_graph.tokens", f"{_PREFILL}.capture_one_shape", partial(_capture_size, _prefill), ("size",)),
]

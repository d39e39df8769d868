"""The collective in which the data-parallel ranks of a MoE model agree on each forward pass.

Other engines never call these functions. Only tensors on the CPU are read, so the device is never waited for.
"""

import time
from collections.abc import Sequence
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.capture import place
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.engines.vllm.core.per_step import workers
from otel_llm_inference.journal.events import RanksSynced
from otel_llm_inference.patching.hook import Around, Call, Hook, Reader
from otel_llm_inference.patching.hot import Hot

_TOKENS, _DECODE_QUERY, _REQUESTS = 0, 3, 5  # rows of the newer runner's tensor
_in_dummy_batch: WorkerSteps | None = None  # until its first collective
_last_synced: tuple[str, int] | None = None  # an engine and its step
_reduced: list[list[int]] | None = None  # the rows of the collective's tensor, while one is watched


def _claim_pass() -> tuple[str, int] | None:
    """The engine and step to record this collective for. A draft model's collectives follow in the same pass."""
    global _in_dummy_batch, _last_synced
    if (steps := _in_dummy_batch) is not None:
        _in_dummy_batch = None
        return None if steps.rank else (steps.engine, 0)
    here = place.here()
    if here.rank != 0 or not (here.engine and here.step) or (here.engine, here.step) == _last_synced:
        return None
    _last_synced = here.engine, here.step
    return _last_synced


def _dummy_batch(call: Call) -> Around:
    global _in_dummy_batch
    _in_dummy_batch = workers.get(id(call.instance))
    yield
    _in_dummy_batch = None


def _sync(call: Call) -> Around:
    """The newer runner's collective."""
    if (where := _claim_pass()) is None:
        return
    entered, rows = time.monotonic_ns(), list[list[int]]()
    yield from _collect(rows)
    if call.error is not None or (agreed := call.result[1]) is None:
        return
    rank = call["dp_rank"]
    own = len(rows) > _REQUESTS and (rows[_TOKENS][rank], rows[_REQUESTS][rank])
    if own == (call["num_tokens"], call["num_reqs"]):  # the rows are still where we know them to be
        launch.record(RanksSynced(*where, entered, rows[_TOKENS], _decode_tokens(rows)))
    else:
        _record_agreed(where, entered, getattr(agreed, "num_tokens_across_dp", agreed))


def _sync_older(call: Call) -> Around:
    """The collective of the older runner, of the CPU's, and of plugins."""
    if (where := _claim_pass()) is None:
        return
    entered, rows = time.monotonic_ns(), list[list[int]]()
    yield from _collect(rows)
    if call.error is None and rows:
        launch.record(RanksSynced(*where, entered, rows[_TOKENS]))
    elif call.error is None:
        _record_agreed(where, entered, call.result[1])


def _collect(rows: list[list[int]]) -> Around:
    """Under CUDA graphs the result gives every rank the padded size. Only the collective's own tensor has theirs."""
    global _reduced
    _reduced = rows
    yield
    _reduced = None


def _keep(tensor: Any) -> None:
    if _reduced is not None and not _reduced and tensor.is_cpu and tensor.dim() == 2:
        _reduced.extend(tensor.tolist())


def _all_reduced(began: int, group: Any, tensor: Any, result: Any, error: BaseException | None) -> None:
    if error is None:
        _keep(tensor)


def _all_reduce_older(call: Call) -> Around:
    yield
    if call.error is None:
        _keep(call.result)


def _record_agreed(where: tuple[str, int], entered: int, across_ranks: Any) -> None:
    if across_ranks is not None and across_ranks.is_cpu:
        tokens = across_ranks.tolist()
        launch.record(RanksSynced(*where, entered, tokens, is_padded=len(set(tokens)) == 1))


def _decode_tokens(rows: Sequence[Sequence[int]]) -> list[int]:
    """A batch that does more than decode is taken to have one prefill, and decodes as long as the other ranks'."""
    queries = rows[_DECODE_QUERY]  # negative for such a batch
    usual = max(1, *queries)
    return [
        tokens if query > 0 else min(tokens, max(0, requests - 1) * usual)
        for tokens, query, requests in zip(rows[_TOKENS], queries, rows[_REQUESTS], strict=True)
    ]


def _optional(name: str, target: str, reader: Reader, *needs: str) -> Hook:
    return Hook(f"vllm.lockstep.{name}", target, reader, needs, optional=True)


WORKER_HOOKS = [_optional("dummy", "execute_dummy_batch", _dummy_batch)]
_NEWER, _OLDER = "vllm.v1.worker.gpu.dp_utils", "vllm.v1.worker.dp_utils"
HOOKS = [
    _optional("sync", f"{_NEWER}:sync_cudagraph_and_dp_padding", _sync, "num_tokens", "num_reqs", "dp_rank"),
    _optional("reduce", "vllm.distributed.parallel_state:GroupCoordinator.cpu_all_reduce_", Hot(None, _all_reduced)),
    _optional("older.sync", f"{_OLDER}:_synchronize_dp_ranks", _sync_older),
    _optional("older.reduce", f"{_OLDER}:_run_ar", _all_reduce_older),
]

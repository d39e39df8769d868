"""The gather in which the ranks of data-parallel attention agree on each forward pass. Other engines never call it."""

from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.journal.events import RanksSynced
from otel_llm_inference.patching.hook import Hook
from otel_llm_inference.patching.hot import Hot

_IS_EXTEND = 3  # a column of the gathered rows
gathered: tuple[int, Any] | None = None  # when the last gather began, and its result


def _gathered(began: int, info: Any, first: Any, result: Any, error: BaseException | None) -> None:
    global gathered
    gathered = (began, info) if error is None else None


def record(engine: str, step: int, decode_query: int) -> None:
    """The gather comes before the batch is run, so it is recorded only once its step has a number."""
    global gathered
    if gathered is None:
        return
    (entered, info), gathered = gathered, None
    # A decode batch is given by its requests, whatever their draft tokens.
    ranks = [*zip(info.global_num_tokens, info.tp0_info_cpu[:, _IS_EXTEND].tolist(), strict=True)]
    decodes = [0 if is_extend else count * decode_query for count, is_extend in ranks]
    tokens = [decode or count for decode, (count, _) in zip(decodes, ranks, strict=True)]
    launch.record(RanksSynced(engine, step, entered, tokens, decodes))


_GATHER = "sglang.srt.managers.scheduler_components.dp_attn:MLPSyncBatchInfo.all_gather"
HOOKS = [Hook("sglang.lockstep", _GATHER, Hot(None, _gathered), optional=True)]

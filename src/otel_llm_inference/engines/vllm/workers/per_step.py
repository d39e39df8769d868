"""The readers that run inside each step of a GPU's model runner. The extension does the ordinary calls itself."""

from typing import Any

from otel_llm_inference import native
from otel_llm_inference.capture import place
from otel_llm_inference.capture.worker import warmup
from otel_llm_inference.engines.vllm.workers.graphs import Graphs, by_owner
from otel_llm_inference.patching.hook import Around, Call
from otel_llm_inference.schema import span


def warm_batch(runner: Any, output: Any) -> tuple[Call, Around] | None:
    """The newer runner warms up by executing made-up scheduler outputs."""
    above = warmup.open_task()
    if above is None or not getattr(output, "total_num_scheduled_tokens", 0):
        return None
    batch = len(output.num_scheduled_tokens), output.total_num_scheduled_tokens
    if above.name != span.WARMUP:
        warmup.note_batch(above, *batch)
        return None
    outcome = Call(runner, (), {}, {})
    next(phase := warmup.around(outcome, "prefill" if output.scheduled_new_reqs else "decode", *batch))
    return outcome, phase


def batch_warmed(
    begun: tuple[Call, Around], runner: Any, output: Any, result: Any, error: BaseException | None
) -> None:
    outcome, phase = begun
    outcome.error = error
    try:
        next(phase, None)
    finally:
        outcome.error = None  # else a cycle through the traceback would keep the engine's tensors alive


def graph_chosen(_: object, manager: Any, batch: tuple[int, int], result: Any, error: BaseException | None) -> None:
    """`batch` is its requests and tokens. A draft model dispatches later in the same step."""
    if error is None and (graphs := by_owner.get(id(manager))) and place.here().buckets == []:
        graphs.chosen(result[0].cg_mode, result[0], batch[1])


if native.extension is not None:
    native.extension.bind_runner(Graphs, by_owner, (warm_batch, graph_chosen))

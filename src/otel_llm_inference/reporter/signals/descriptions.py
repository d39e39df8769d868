"""How spans describe steps, their requests and the process that they come from."""

from collections.abc import Sequence
from typing import cast

from otel_llm_inference import text
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr
from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.steps import novelty
from otel_llm_inference.state.steps.step import Step

ID_LIST_CHARACTERS = 6000


def of_process(engine: Engine | None, pid: int, rank: int | None) -> dict[str, AttributeValue]:
    attributes = {**(engine.attributes if engine else {}), attr.PID: pid}
    return attributes if rank is None else {**attributes, attr.RANK: rank}


def of_batch(step: Step) -> dict[str, AttributeValue]:
    size: dict[str, AttributeValue] = {} if step.scheduled.size is None else {attr.BATCH_SIZE: step.scheduled.size}
    return size if step.is_plain else {**size, attr.BATCH_TOKENS: step.tokens, **id_list(step.requests)}


def of_work(step: Step) -> dict[str, AttributeValue]:
    """What only the step's own span says."""
    scheduled, times = step.scheduled, step.returned
    known: dict[str, AttributeValue] = {attr.STEP_NUMBER: step.number}
    if len(ranks := sorted(times)) > 1:
        known[attr.STEP_RANKS] = ranks
        known[attr.RANK_SECONDS] = [round(times[rank] / 1e9, 6) for rank in ranks]
        known[attr.SLOWEST_RANK] = max(ranks, key=times.__getitem__)
    if scheduled.prefill_tokens is not None and scheduled.decode_tokens is not None:
        known[attr.PREFILL_TOKENS] = scheduled.prefill_tokens
        known[attr.DECODE_TOKENS] = scheduled.decode_tokens
    if step.compiles:
        known[attr.COMPILE_COUNT] = step.compiles
    if any(shape for _, shape, _, _ in step.buckets):
        known[attr.PADDING_TOKENS] = sum(tokens for *_, tokens in step.buckets)
    if padded_size := sum(size or 0 for _, _, size, _ in step.buckets):
        known[attr.PADDED_SIZE] = padded_size
    return known


def of_incident(engine: Engine, step: Step) -> dict[str, AttributeValue]:
    known = of_batch(step)
    if step.requests:
        known.pop(attr.REQUEST_IDS_OMITTED, None)  # in another order, another number of ids may fit
        known |= of_requests(engine, _unusual_first(engine, step))
    known[attr.STEP_NUMBER] = step.number
    if missing := engine.steps.ranks_in(step):
        known[attr.RANKS_NOT_RETURNED] = missing
    return known


def of_requests(engine: Engine, requests: Sequence[str]) -> dict[str, AttributeValue]:
    known = id_list(requests)
    omitted = known.get(attr.REQUEST_IDS_OMITTED)
    rows = [engine.row(id) for id in (requests[:-omitted] if isinstance(omitted, int) else requests)]
    known[attr.PROMPT_LENGTHS] = [-1 if row.prompt_tokens is None else row.prompt_tokens for row in rows]
    known[attr.OUTPUT_LENGTHS] = [row.outputs for row in rows]
    if "device" in engine.cache.tiers:
        known[attr.HELD_BLOCKS] = [row.device_blocks for row in rows]
    return known


def _unusual_first(engine: Engine, step: Step) -> list[str]:
    """Every list of requests is cut somewhere, and the likeliest culprit must be the last to be left out."""
    return [each.id for each in novelty.members_of(step, engine.scheduler.requests, engine.steps.precedents)]


def batch_as_text(engine: Engine, step: Step) -> str:
    known = id_list(_unusual_first(engine, step))
    listed, omitted = cast(list[str], known[attr.REQUEST_IDS]), known.get(attr.REQUEST_IDS_OMITTED)
    return ", ".join(listed) + (f" and {omitted} more" if omitted else "")


def id_list(requests: Sequence[str]) -> dict[str, AttributeValue]:
    listed: list[str] = []
    room = ID_LIST_CHARACTERS
    for request in map(text.name, requests):
        room -= len(request.encode()) + 4  # with its framing in OTLP
        if room < 0:
            return {attr.REQUEST_IDS: listed, attr.REQUEST_IDS_OMITTED: len(requests) - len(listed)}
        listed.append(request)
    return {attr.REQUEST_IDS: listed}


def of_frames(frames: Sequence[tuple[str, int, str]]) -> dict[str, AttributeValue]:
    """A sampled stack, whose innermost frame is last."""
    if not frames:
        return {}
    lines = (f'File "{file}", line {line}, in {function}' for file, line, function in frames)
    innermost: dict[str, AttributeValue] = dict(zip((attr.FILE, attr.LINE, attr.FUNCTION), frames[-1], strict=True))
    return innermost | {attr.STACKTRACE: "\n".join(lines)}

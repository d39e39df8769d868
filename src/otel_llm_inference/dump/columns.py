"""Makes records of what an engine's thread has only copied. Each message is a kind, a time and values."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from otel_llm_inference import ids
from otel_llm_inference.dump.format import Record


def _arrival(instance: str, id: str, prompt: list[int], names: str, values: Sequence[Any]) -> Record:
    """Of a request that has no caller's trace and no extras."""
    sampling = {name: value for name, value in zip(names.split(), values, strict=True) if value is not None}
    trace_id = f"{ids.trace_of_request(instance, id):032x}"
    return {"type": "request", "id": id, "trace_id": trace_id, "prompt": prompt, "sampling": sampling, "extras": {}}


def _scheduled(
    number: int,
    running: list[str],
    prefixes: list[int],
    gains: Sequence[Any],
    resumed: Sequence[str],
    new: Sequence[Any],
    tokens: Mapping[str, int] | Sequence[int],
    drafts: Mapping[str, list[int]],
) -> Record:
    """`new` has each admitted request's id, prefix and blocks. `tokens` without ids are in the order of the rows."""
    grown = dict(compress(zip(running, gains, strict=True), gains))
    replaced = {id: grown.pop(id, ()) for id in resumed} | {id: blocks for id, _, blocks in new}
    requests = [*running, *(id for id, _, _ in new)]
    return {
        "type": "step",
        "step": number,
        "role": "target",
        "requests": requests,
        "prefix_lengths": [*prefixes, *(prefix for _, prefix, _ in new)],
        "input_lengths": list(map(tokens.__getitem__, requests) if isinstance(tokens, Mapping) else tokens),
        "blocks": replaced,
        "new_blocks": grown,
        "draft_tokens": drafts,
    }


def _sampled(number: int, requests: list[str], tokens: list[list[int]]) -> Record:
    return {"type": "output", "step": number, "requests": requests, "tokens": tokens}


def _ended(id: str, reason: str) -> Record:
    return {"type": "end", "id": id, "reason": reason}


_MAKERS: dict[str, Any] = {"arrival": _arrival, "scheduled": _scheduled, "sampled": _sampled, "ended": _ended}


def expand(message: Record | Sequence[Any]) -> Record:
    if isinstance(message, dict):
        return message
    kind, nanoseconds, *values = message
    record: Record = _MAKERS[kind](*values)
    return {"type": record["type"], "time": nanoseconds / 1e9, **record}

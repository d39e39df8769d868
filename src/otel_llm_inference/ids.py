"""Trace and span ids, which hooks need before the reporter has made the span."""

import hashlib
import os
from typing import NamedTuple


class SpanIds(NamedTuple):
    """The ids of a span and of its trace."""

    trace_id: int
    span_id: int


def _random(size: int) -> int:
    # Not the `random` module: engines seed it, and drawing from it would change their output.
    return int.from_bytes(os.urandom(size)) or 1


def new_trace() -> SpanIds:
    return SpanIds(_random(16), _random(8))


def child_of(parent: SpanIds | None) -> SpanIds:
    return SpanIds(parent.trace_id, _random(8)) if parent else new_trace()


def of_step(engine: str, number: int) -> SpanIds:
    """The same in every process, with nothing passed between them."""
    digest = hashlib.blake2b(f"{engine}/{number}".encode(), digest_size=24).digest()
    return SpanIds(int.from_bytes(digest[:16]), int.from_bytes(digest[16:]))


def of_prefill(request: str) -> SpanIds:
    """The first half of a split request, whose id the second half's engine is told."""
    return of_step(f"prefill/{request.encode(errors='surrogatepass')!r}", 0)


def trace_of_compile(span_id: int) -> int:
    """For a compile that turns out not to belong to the start-up's trace."""
    return of_step("compile", span_id).trace_id


def trace_of_request(instance: str, request: str) -> int:
    """For a request with no caller, so that the input dump can name its trace before the reporter has made it."""
    name = f"{instance}/request/{request}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(name, digest_size=16).digest())

"""Gets a batch of spans or metric points to a collector, and warns when it cannot."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from otel_llm_inference.log import logger
from otel_llm_inference.redaction import redacted
from otel_llm_inference.reporter.otel.answers import Failure

_Item = TypeVar("_Item")
_MAX_BACKOFF_SECONDS = 4.0
_OUTAGE_WARNING_SECONDS, _LOSS_WARNING_SECONDS = 60, 600
EXPORTER_FAILED = Failure("refused", "the exporter reported a failure", "Read what the exporter logs.")


class Attempt(NamedTuple):
    """The outcome of one request, in spans or points. Both counts are 0 if the same request is to be sent again."""

    accepted: int = 0
    lost: int = 0
    failure: Failure | None = None

    @property
    def must_retry(self) -> bool:
        return self.failure is not None and self.failure.kind == "unavailable"


def deliver(
    items: Sequence[_Item], encode: Callable[[Sequence[_Item]], bytes], send: Callable[[bytes], Failure | None]
) -> Iterator[Attempt]:
    """Each step sends until there is an outcome. The caller decides how long to wait before a retry.

    A request that timed out may have arrived. It is therefore sent again byte for byte, so that the receiver can
    recognise the copy. A request that is too large is halved, down to the single item that cannot go.
    """
    parts = [items] if items else []
    too_large, refused_bytes = None, math.inf
    while parts:
        request = encode(part := parts.pop())
        # gRPC gives the same answer for a spent quota. If every half were tried, a batch would take 1,023 requests.
        failure = too_large
        if len(request) < refused_bytes:
            while (failure := send(request)) and failure.kind == "unavailable":
                yield Attempt(failure=failure)
        if failure and failure.kind == "too_large":
            too_large, refused_bytes = failure, min(refused_bytes, len(request))
            if middle := len(part) // 2:
                parts += part[middle:], part[:middle]
                continue
        lost = min(failure.rejected or len(part), len(part)) if failure else 0
        yield Attempt(len(part) - lost, lost, failure)


def failure_of(error: Exception) -> Failure:
    """For an error that an exporter or an encoder raised."""
    logger.debug("An export failed.", exc_info=error)
    fix = "Set OTEL_LLM_INFERENCE_LOG_LEVEL=debug for the traceback."
    return Failure("refused", f"the export raised {redacted(repr(error))[:200]}", fix)


def backoff_seconds(failures: int) -> float:
    """The wait after this many failures in a row. It is spread, so that a fleet does not come back all at once."""
    return min(2.0 ** min(failures - 1, 10), _MAX_BACKOFF_SECONDS) * random.uniform(0.8, 1.2)


class Warnings:
    """Names the cause of each kind of failure at once, and repeats it only now and then."""

    def __init__(self, item: str, destination: str) -> None:
        self._item, self._destination = item, destination
        self._next: dict[tuple[bool, str], float] = {}

    def about(self, attempt: Attempt) -> None:
        if (failure := attempt.failure) is None:
            return
        kind = bool(attempt.lost), failure.fix  # the causes are a server's words, so there is no end to them
        if time.monotonic() < self._next.get(kind, 0):
            return
        self._next[kind] = time.monotonic() + (_LOSS_WARNING_SECONDS if attempt.lost else _OUTAGE_WARNING_SECONDS)
        if attempt.lost:
            lost = f"1 {self._item} was" if attempt.lost == 1 else f"{attempt.lost} {self._item}s were"
            message = "%s dropped on the way to %s: %s. %s llm_inference.dropped counts every such loss."
            logger.warning(message, lost, self._destination, failure.cause, failure.fix)
        else:
            message = "The %ss are not getting through to %s, and will be sent again: %s. %s"
            logger.warning(message, self._item, self._destination, failure.cause, failure.fix)

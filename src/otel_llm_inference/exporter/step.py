"""One forward step, and how spans describe it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from otel_llm_inference.exporter import text
from otel_llm_inference.exporter.compile_wait import CompileWait
from otel_llm_inference.journal import events
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr

ID_LIST_CHARACTERS = 6000


@dataclass
class Step:
    scheduled: events.StepScheduled
    time: int
    requests: tuple[str, ...]
    start: int | None = None
    end: int = 0
    error: Sequence[str] | None = None
    compiles: int = 0
    incident: str | None = None  # stall or crash
    returned: dict[int, int] = field(default_factory=dict)  # rank -> its time
    wait: CompileWait | None = None
    buckets: Sequence[events.BucketUse] = ()

    @property
    def tokens(self) -> int:
        return (self.scheduled.prefill_tokens or 0) + (self.scheduled.decode_tokens or 0)

    @property
    def is_plain(self) -> bool:
        return self.scheduled.prefill_tokens is None

    @property
    def batch_in_words(self) -> str:
        return f"a batch of {self.scheduled.size or 'unknown size'}"

    def describe(self) -> dict[str, AttributeValue]:
        size: dict[str, AttributeValue] = {} if self.scheduled.size is None else {attr.BATCH_SIZE: self.scheduled.size}
        return size if self.is_plain else {**size, attr.BATCH_TOKENS: self.tokens, **id_list(self.requests)}

    def describe_work(self) -> dict[str, AttributeValue]:
        """What only its own span says."""
        scheduled, times = self.scheduled, self.returned
        known: dict[str, AttributeValue] = {attr.STEP_NUMBER: scheduled.number}
        if len(ranks := sorted(times)) > 1:
            known[attr.STEP_RANKS] = ranks
            known[attr.RANK_SECONDS] = [round(times[rank] / 1e9, 6) for rank in ranks]
            known[attr.SLOWEST_RANK] = max(ranks, key=times.__getitem__)
        if scheduled.prefill_tokens is not None and scheduled.decode_tokens is not None:
            known[attr.PREFILL_TOKENS] = scheduled.prefill_tokens
            known[attr.DECODE_TOKENS] = scheduled.decode_tokens
        if self.compiles:
            known[attr.COMPILE_COUNT] = self.compiles
        if any(shape for _, shape, _, _ in self.buckets):
            known[attr.PADDING_TOKENS] = sum(tokens for *_, tokens in self.buckets)
        if padded_size := sum(size or 0 for _, _, size, _ in self.buckets):
            known[attr.PADDED_SIZE] = padded_size
        return known


def id_list(requests: Sequence[str]) -> dict[str, AttributeValue]:
    listed: list[str] = []
    room = ID_LIST_CHARACTERS
    for request in map(text.name, requests):
        room -= len(request.encode()) + 4  # with its framing in OTLP
        if room < 0:
            return {attr.REQUEST_IDS: listed, attr.REQUEST_IDS_OMITTED: len(requests) - len(listed)}
        listed.append(request)
    return {attr.REQUEST_IDS: listed}

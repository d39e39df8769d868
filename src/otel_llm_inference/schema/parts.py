"""The parts of a request's time, and the sentences about them that its span, the terminal and the page all give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from otel_llm_inference.text import duration, share

PARTS = {
    "server": "in the API server",
    "queue.kv_blocks": "waiting for KV blocks",
    "queue.batch_slots": "waiting for a slot in the batch",
    "queue.token_budget": "waiting for room in a step's token budget",
    "queue.grammar": "waiting for its grammar to compile",
    "queue.lora": "waiting for a LoRA slot",
    "queue.kv_transfer": "waiting for a KV transfer",
    "queue.other": "waiting to be scheduled",
    "prefill": "in its own prefill",
    "decode": "in its own decode",
    "interference": "held up by other requests' prefills",
    "preempted": "preempted, and computing its tokens again",
    "compile": "waiting for a compile",
    "slowdown": "in a slowdown of the engine",
}
ON_ITS_TOKENS = "prefill", "decode"
OWN_WORK = "server", *ON_ITS_TOKENS
NOTABLE_SHARE = 0.1
MIN_BLAMED_SHARE = 0.01
DEEDS = {
    "queue.kv_blocks": "held the blocks",
    "queue.batch_slots": "held a slot",
    "queue.token_budget": "took the token budget",
    "queue.lora": "held a LoRA slot",
    "interference": "was in prefill",
    "preempted": "held the blocks that displaced it",
}


class Delay(NamedTuple):
    """The time that another request cost this one, in one part."""

    id: str  # empty for a request of a data-parallel rank on another host
    tenant: str | None
    part: str
    seconds: float
    rank: int | None = None  # its data-parallel rank, if that is not this request's

    @property
    def who(self) -> str:
        name = f"{self.id} (tenant {self.tenant})" if self.tenant else self.id
        return name if self.rank is None else f"{name or 'A request'} on data-parallel rank {self.rank}"

    @property
    def deed(self) -> str:
        return DEEDS.get(self.part, "was there")


class Sentence(NamedTuple):
    """One sentence of an explanation. If it begins with another request's id, that is kept apart for a link."""

    words: str
    culprit: str = ""

    def __str__(self) -> str:
        return self.culprit + self.words


def largest_first(parts: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(parts.items(), key=lambda each: -each[1])


def largest_loss(parts: Mapping[str, float]) -> tuple[str, float]:
    """The largest part that was not spent on the request's own tokens, or ("", 0)."""
    lost = [part for part in parts if part not in ON_ITS_TOKENS]
    return (part := max(lost, key=parts.__getitem__), parts[part]) if lost else ("", 0)


def sentences(
    seconds: float, parts: Mapping[str, float], delayed_by: Sequence[Delay], places: Mapping[str, str] = PARTS
) -> Iterator[Sentence]:
    """Where a request's time went, and which other requests took it. It must have at least one part."""
    part, lost = largest_loss(parts)
    if part and lost >= seconds * NOTABLE_SHARE:
        yield Sentence(f"It spent {duration(lost)}, {share(lost, seconds)} of its time, {places[part]}.")
    else:
        part = max(parts, key=parts.__getitem__)
        yield Sentence(f"It spent {share(parts[part], seconds)} of its time {places[part]}.")
    main_culprit = next((each for each in delayed_by if each.part == part), None)
    for delay in delayed_by:
        if delay is main_culprit or delay.seconds >= seconds * MIN_BLAMED_SHARE:
            after_id = delay.who.removeprefix(delay.id)
            yield Sentence(f"{after_id} {delay.deed}, which cost it {duration(delay.seconds)}.", delay.id)


def sentence(seconds: float, parts: Mapping[str, float], delayed_by: Sequence[Delay]) -> str:
    """Those sentences as one text, for the span."""
    return " ".join(map(str, sentences(seconds, parts, delayed_by)))

"""The parts of a request's time, and the sentences about them that its span, the terminal and the page all give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    "interference": "held up by other requests",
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
    "preempted": "held the blocks that displaced it",
}


class Work(NamedTuple):
    """The words for one kind of work that a request adds to the steps which it shares."""

    noun: str
    deed: str


WORK = {
    "prefill": Work("prefills", "was in prefill"),
    "encoder": Work("images or other media", "had images or other media encoded"),
    "logprobs": Work("logprobs", "asked for logprobs"),
    "structured_output": Work("structured output", "asked for structured output"),
    "penalties": Work("sampling penalties", "asked for penalties or a logit bias"),
}


class Delay(NamedTuple):
    """The time that another request cost this one, in one part."""

    id: str  # empty for a request of a data-parallel rank on another host
    tenant: str | None
    part: str
    seconds: float
    rank: int | None = None  # its data-parallel rank, if that is not this request's
    work: str = "prefill"  # the most of what it added to steps

    @property
    def who(self) -> str:
        name = f"{self.id} (tenant {self.tenant})" if self.tenant else self.id
        return name if self.rank is None else f"{name or 'A request'} on data-parallel rank {self.rank}"

    @property
    def deed(self) -> str:
        if self.part == "interference" and self.work in WORK:
            return WORK[self.work].deed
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


def main_work(delays: Iterable[Delay]) -> str | None:
    """The kind of work behind most of the interference that has a named culprit."""
    seconds: dict[str, float] = {}
    for delay in delays:
        if delay.part == "interference" and delay.work in WORK:
            seconds[delay.work] = seconds.get(delay.work, 0) + delay.seconds
    return max(seconds, key=seconds.__getitem__, default=None)


def place(part: str, delayed_by: Iterable[Delay], places: Mapping[str, str] = PARTS) -> str:
    """The words for a part. Those for interference say what the others did, if that is known."""
    work = part == "interference" and main_work(delayed_by)
    return f"{places[part]}' {WORK[work].noun}" if work else places[part]


def sentences(
    seconds: float, parts: Mapping[str, float], delayed_by: Sequence[Delay], places: Mapping[str, str] = PARTS
) -> Iterator[Sentence]:
    """Where a request's time went, and which other requests took it. It must have at least one part."""
    part, lost = largest_loss(parts)
    if part and lost >= seconds * NOTABLE_SHARE:
        where = place(part, delayed_by, places)
        yield Sentence(f"It spent {duration(lost)}, {share(lost, seconds)} of its time, {where}.")
    else:
        part = max(parts, key=parts.__getitem__)
        yield Sentence(f"It spent {share(parts[part], seconds)} of its time {place(part, delayed_by, places)}.")
    main_culprit = next((each for each in delayed_by if each.part == part), None)
    for delay in delayed_by:
        if delay is main_culprit or delay.seconds >= seconds * MIN_BLAMED_SHARE:
            after_id = delay.who.removeprefix(delay.id)
            yield Sentence(f"{after_id} {delay.deed}, which cost it {duration(delay.seconds)}.", delay.id)


def sentence(seconds: float, parts: Mapping[str, float], delayed_by: Sequence[Delay]) -> str:
    """Those sentences as one text, for the span."""
    return " ".join(map(str, sentences(seconds, parts, delayed_by)))

"""The parts of a request's time, and the sentences about them that its span, the terminal and the page all give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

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
    "tokenizer_wait": "waiting for a tokenizer thread",
    "media_wait": "waiting for a thread to load or preprocess its media",
}
THREAD_WAITS = "tokenizer_wait", "media_wait"
IN_SERVER = "server", *THREAD_WAITS
# The API server's own work on a request before the engine has it.
PREPARATION = {
    "chat_template": "applying its chat template",
    "tokenize": "tokenizing its prompt",
    "media_load": "fetching and decoding its media",
    "media_preprocess": "preprocessing its media",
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
    "tokenizer_wait": "held a tokenizer thread",
    "media_wait": "held a media thread",
}
DEEDS_OF_MANY = DEEDS | {"queue.batch_slots": "held the slots", "queue.lora": "held the LoRA slots"}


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


class Delay(Struct, frozen=True, gc=False):
    """The time that another call cost this request. Most calls have one request, and a few have many."""

    id: str  # of its request with the longest prompt. Empty for one of a data-parallel rank on another host
    # One that held a thread of the API server had no request yet, and goes by its response's id.
    tenant: str | None
    part: str  # in which it cost most
    seconds: float  # in that part
    rank: int | None = None  # its data-parallel rank, if that is not this request's
    work: str = "prefill"  # the most of what it added to steps
    other_seconds: float = 0  # in all other parts
    sequences: int = 1
    response_id: str | None = None  # if it has several

    @property
    def name(self) -> str:
        return self.response_id or self.id

    @property
    def who(self) -> str:
        notes = [f"a call of {self.sequences:,} sequences"] if self.sequences > 1 else []
        notes += [f"tenant {self.tenant}"] if self.tenant else []
        name = f"{self.name} ({', '.join(notes)})" if notes else self.name
        return name if self.rank is None else f"{name or 'A request'} on data-parallel rank {self.rank}"

    @property
    def deed(self) -> str:
        if self.part == "interference" and self.work in WORK:
            return WORK[self.work].deed
        return (DEEDS_OF_MANY if self.sequences > 1 else DEEDS).get(self.part, "was there")


class TenantDelay(NamedTuple):
    """The time that all of a tenant's calls cost this request, apart from the request's own call."""

    tenant: str
    part: str  # in which they cost most
    seconds: float  # in that part
    other_seconds: float = 0


class Causes(NamedTuple):
    """Who took a request's time."""

    calls: Sequence[Delay] = ()
    tenants: Sequence[TenantDelay] = ()
    own_call: float = 0  # seconds that the other sequences of its call cost it
    lower_priority: float = 0  # seconds that it waited while requests of lower priority held every slot
    preparation: tuple[str, float] | None = None  # the activity that took most of its `server` part, with its seconds


def main_preparation(activities: Mapping[str, float], parts: Mapping[str, float]) -> tuple[str, float] | None:
    """The API server's activity that took more than half of a request's `server` part."""
    half = parts.get("server", 0) / 2
    return next(((name, activities[name]) for name in PREPARATION if activities.get(name, 0) > half > 0), None)


def in_all(delay: Delay | TenantDelay) -> float:
    return delay.seconds + delay.other_seconds


class Sentence(NamedTuple):
    """One sentence of an explanation. If it begins with a culprit's id, that is kept apart for a link."""

    words: str
    culprit: str = ""

    def __str__(self) -> str:
        return self.culprit + self.words


def largest_first(parts: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(parts.items(), key=lambda each: -each[1])


def largest_loss(parts: Mapping[str, float]) -> tuple[str, float]:
    """The largest part that was not spent on the request's own tokens, or ("", 0)."""
    others = [part for part in parts if part not in ON_ITS_TOKENS]
    return (part := max(others, key=parts.__getitem__), parts[part]) if others else ("", 0)


def lost(parts: Mapping[str, float]) -> float:
    """The time that was spent neither in the API server nor on the request's own tokens."""
    return sum([amount for part, amount in parts.items() if part not in OWN_WORK])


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
    seconds: float, parts: Mapping[str, float], causes: Causes, places: Mapping[str, str] = PARTS
) -> Iterator[Sentence]:
    """Where a request's time went, and which other requests took it. It must have at least one part."""
    part, loss = largest_loss(parts)
    if part and loss >= seconds * NOTABLE_SHARE:
        where = place(part, causes.calls, places)
        yield Sentence(f"It spent {duration(loss)}, {share(loss, seconds)} of its time, {where}.")
    else:
        part = max(parts, key=parts.__getitem__)
        yield Sentence(f"It spent {share(parts[part], seconds)} of its time {place(part, causes.calls, places)}.")
    if part == "server" and causes.preparation:
        activity, spent = causes.preparation
        yield Sentence(f"Of that, {duration(spent)} went to {PREPARATION[activity]}.")
    if causes.lower_priority >= seconds * MIN_BLAMED_SHARE > 0:
        yield Sentence(f"Requests of lower priority held every slot for {duration(causes.lower_priority)} of its wait.")
    yield from _culprits(seconds, part, causes)


def _culprits(seconds: float, part: str, causes: Causes) -> Iterator[Sentence]:
    """The costliest first. A tenant is named for what its named calls leave unsaid, and then its small ones are not."""
    least, said, floods = seconds * MIN_BLAMED_SHARE, [], {}
    for each in causes.tenants:
        named = sum([in_all(call) for call in causes.calls if call.tenant == each.tenant])
        if in_all(each) - named >= least and (cost := _said(each)) >= seconds * NOTABLE_SHARE:
            floods[each.tenant] = cost
            deed = DEEDS_OF_MANY.get(each.part, "added work to its steps")
            said.append((cost, Sentence(f"Requests of tenant {each.tenant} {deed}, {_cost(each)}.")))
    main_culprit = next((each for each in causes.calls if each.part == part), None)
    for call in causes.calls:
        cost = _said(call)
        if (call is main_culprit or cost >= least) and cost >= floods.get(call.tenant or "", 0) * NOTABLE_SHARE:
            said.append((cost, Sentence(f"{call.who.removeprefix(call.name)} {call.deed}, {_cost(call)}.", call.name)))
    if causes.own_call >= least > 0:
        words = f"The other sequences of its own call cost it {duration(causes.own_call)}."
        said.append((causes.own_call, Sentence(words)))
    return (sentence for _, sentence in sorted(said, key=lambda each: -each[0]))


def _said(delay: Delay | TenantDelay) -> float:
    """What it cost in other parts is left unsaid if that is little."""
    return in_all(delay) if delay.other_seconds >= delay.seconds * NOTABLE_SHARE else delay.seconds


def _cost(delay: Delay | TenantDelay) -> str:
    whole = f", and {duration(_said(delay))} in all" if _said(delay) > delay.seconds else ""
    return f"which cost it {duration(delay.seconds)}{whole}"


def sentence(seconds: float, parts: Mapping[str, float], causes: Causes) -> str:
    """Those sentences as one text, for the span."""
    return " ".join(map(str, sentences(seconds, parts, causes)))

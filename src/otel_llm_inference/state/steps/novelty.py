"""What was new or unusual in a step, for when it has killed its engine."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from otel_llm_inference import text
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.precedents import Precedents
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import LOGPROBS, PENALTIES, STRUCTURED_OUTPUT

MAX_DESCRIBED = 4
PROMPT_LOGPROBS, LORA, MEDIA = "prompt_logprobs", "lora", "encoder_inputs"
_NAMES = {PENALTIES: "penalties or logit filters", STRUCTURED_OUTPUT: "structured output"}
_NAMES |= {LORA: "a LoRA adapter", MEDIA: "media inputs"}


class Member(NamedTuple):
    """One request's part in a step. Options go by their names in a workload."""

    id: str
    arrival: str  # `new` or `resumed`, if it had not been in the step before
    prefill_tokens: int
    options: Mapping[str, str]  # each that the step had to act on, in words
    untried: list[str]  # those that no earlier step had
    has_rare_option: bool  # one that at most half of the batch has

    @property
    def stands_out(self) -> bool:
        return bool(self.arrival or self.prefill_tokens or self.untried or self.has_rare_option)

    @property
    def work(self) -> list[str]:
        prefill = [f"a prefill of {self.prefill_tokens:,} token{'s' * (self.prefill_tokens > 1)}"]
        return [*self.options.values(), *(prefill if self.prefill_tokens else [])]


def members_of(step: Step, requests: Mapping[str, Request], precedents: Precedents) -> list[Member]:
    """The most unusual first. The others have been through a step like this one, and survived it."""
    options = {id: dict(_options(step, requests[id])) if id in requests else {} for id in step.requests}
    users = Counter(name for each in options.values() for name in each)
    joined, members = set(step.scheduled.joined), []
    for id, own in options.items():
        arrival = _arrival(step, requests.get(id), id in joined)
        untried = [name for name in own if precedents.steps and name not in precedents.extras]
        is_rare = any(2 * users[name] <= len(options) for name in own)
        members.append(Member(id, arrival, step.scheduled.prefills.get(id, 0), own, untried, is_rare))
    return sorted(members, key=_oddness, reverse=True)


def _oddness(member: Member) -> tuple[bool, bool, bool, int, bool]:
    is_changed = bool(member.arrival or member.prefill_tokens)
    is_changed_with_option = is_changed and bool(member.options)
    return bool(member.untried), is_changed_with_option, is_changed, member.prefill_tokens, member.has_rare_option


def _arrival(step: Step, request: Request | None, has_joined: bool) -> str:
    if request is None or request.first_step is None:  # its arrival was not seen
        return "new" if has_joined else ""
    if request.first_step == step.number:
        return "new"
    return "resumed" if has_joined and request.preemptions else ""


def _options(step: Step, request: Request) -> Iterator[tuple[str, str]]:
    if asked := request.sampling:
        if asked.prompt_logprobs is not None and request.id in step.scheduled.prefills:
            yield PROMPT_LOGPROBS, f"{PROMPT_LOGPROBS}={asked.prompt_logprobs}"
        if asked.logprobs is not None:
            yield LOGPROBS, f"{LOGPROBS}={asked.logprobs}"
        if asked.has_penalties:
            yield PENALTIES, _NAMES[PENALTIES]
        if asked.is_structured:
            yield STRUCTURED_OUTPUT, _NAMES[STRUCTURED_OUTPUT]
    if request.lora:
        yield LORA, f"the LoRA adapter {text.name(request.lora)}"
    if (chunk := step.chunks.get(request.id)) and (count := dict(chunk.extras).get(MEDIA)):
        yield MEDIA, f"{count:,} media input{'s' * (count > 1)}"


def in_words(step: Step, members: list[Member], precedents: Precedents) -> list[str]:
    """A sentence for each request that stands out, and for a size that the engine had not met."""
    unusual = [each for each in members if each.stands_out]
    lines = [_described(each, step, precedents) for each in unusual[:MAX_DESCRIBED]]
    if more := len(unusual[MAX_DESCRIBED:]):
        lines.append(f"Of its other requests, {more:,} had just joined, were in their prefill or had a rare option.")
    if not precedents.steps:
        return lines
    if members and not unusual:
        lines.append(f"No request in step {step.number:,} had just joined the batch or was still in prefill.")
    sizes = ("tokens", step.tokens, precedents.most_tokens), ("requests", step.workload.rows, precedents.most_requests)
    if records := [(f"{now:,} {unit}", f"{most:,}") for unit, now, most in sizes if now > most]:
        had, before = map(text.listed, zip(*records, strict=True))
        lines.append(f"Step {step.number:,} had {had}, against at most {before} in {_earlier(precedents)}.")
    return lines


def _described(member: Member, step: Step, precedents: Precedents) -> str:
    how = {"new": "was new in", "resumed": "resumed after a preemption in"}.get(member.arrival, "was in")
    line = f"{text.name(member.id)} {how} step {step.number:,}"
    line += f", with {text.listed(member.work)}." if member.work else "."
    if member.untried:
        untried = text.listed((_NAMES.get(name, name) for name in member.untried), last=" or ")
        line += f" No request had {untried} in {_earlier(precedents)}."
    return line


def _earlier(precedents: Precedents) -> str:
    return f"the {precedents.steps:,} steps completed before" if precedents.steps > 1 else "the step completed before"

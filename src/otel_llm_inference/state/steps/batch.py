"""The requests in an engine's batch, from which each step's workload is worked out."""

from collections.abc import Mapping, Sequence

from otel_llm_inference.journal import events
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.state.steps.workload import LOGPROBS, Extras, Workload, of_option, options_in


class Batch:
    """Its members, with their contexts and options. A step that changes no member costs no loop in Python."""

    def __init__(self, requests: Mapping[str, Request]) -> None:
        self._requests = requests
        self._position = 0.0  # how many tokens a member would have gained, had it been here from the first step
        self._contexts: dict[str, int] = {}  # in the order of joining: each member's, less the position
        self._members: tuple[str, ...] | None = ()  # shared by steps while the batch stays the same
        self._unusual: dict[str, Request] = {}  # those with a sampling option or an adapter
        self._options: tuple[Mapping[str, Sequence[str]], Extras] = {}, ()

    def leave(self, id: str) -> bool:
        """Return whether it was a member."""
        if self._contexts.pop(id, None) is None:
            return False
        self._members = None
        self._unusual.pop(id, None)
        return True

    def restore(self, members: Sequence[str]) -> tuple[str, ...]:
        self._contexts, self._unusual = {}, {}
        return self._join(members)

    def next_step(self, event: events.StepScheduled, time: int) -> Step:
        self._position += not event.is_aside
        members = self._join(event.joined) if event.joined or self._members is None else self._members
        users, extras = self._options
        if event.is_aside:
            members = tuple(event.prefills)
            users, extras = _options_of({id: self._unusual[id] for id in members if id in self._unusual}, len(members))
        elif len(members) != event.size:  # after a gap the members are not known until the next snapshot
            members = ()
        work = Workload(event.prefill_tokens or 0, event.decode_tokens or 0, 0, 0, event.size or 0, extras=extras)
        step = Step(event, event.number, event.prefill_tokens is None, time, members, work, users)
        if event.prefills:
            step.chunks = self._add_prefills(event.prefills, work)
        whole = sum(self._contexts.values()) + len(self._contexts) * int(self._position)
        work.context = work.prefill_context if event.is_aside else max(work.prefill_context, whole)
        if (drafts := work.decode_tokens - (work.rows - work.prefill_rows)) > 0 and members:
            work.extras += (("draft_tokens", drafts),)
        return step

    def tokens_accepted(self, step: Step, event: events.StepCompleted) -> None:
        """Accepted drafts lengthen the contexts. They are not told by request, so all are taken to gain alike."""
        if (surplus := (event.output_tokens or 0) - step.workload.rows + len(event.without_output)) > 0:
            self._position += surplus / (step.workload.rows or 1)

    def _join(self, ids: Sequence[str]) -> tuple[str, ...]:
        for id in sorted(ids):
            request = self._requests.get(id)
            context = (request.prompt_tokens or 0) + request.outputs if request else 0
            self._contexts[id] = context - int(self._position)
            if request is not None and (request.sampling or request.lora):
                self._unusual[id] = request
        self._members = members = tuple(self._contexts)
        self._options = _options_of(self._unusual, len(members))
        return members

    def _add_prefills(self, prefills: Mapping[str, int], work: Workload) -> dict[str, Workload]:
        chunks, scored, work.prefill_rows = {}, 0, len(prefills)
        for id, tokens in prefills.items():
            if (request := self._requests.get(id)) is None or id not in self._contexts:
                continue
            pairs, context = tokens * (request.prefilled + tokens // 2), request.prefilled + tokens
            chunks[id] = chunk = Workload(tokens, 0, context, pairs, 1, 1, context)
            request.prefilled, self._contexts[id] = context, context - int(self._position)
            work.pairs, work.prefill_context = work.pairs + pairs, work.prefill_context + context
            if request.sampling is not None and request.sampling.prompt_logprobs is not None and tokens:
                chunk.extras, scored = (("prompt_logprobs", tokens),), scored + tokens
        if scored:
            work.extras += (("prompt_logprobs", scored),)
        return chunks


def _options_of(requests: Mapping[str, Request], batch: int) -> tuple[Mapping[str, Sequence[str]], Extras]:
    """Who asks for each sampling option, and the work that those and the adapters add to a batch of this size."""
    users: dict[str, list[str]] = {}
    for id, request in requests.items():
        for option in options_in(request.sampling):
            users.setdefault(option, []).append(id)
    extras = [each for option in sorted(users) for each in of_option(option, len(users[option]), batch)]
    if width := sum(it.sampling.logprobs or 0 for it in requests.values() if it.sampling):
        extras.append((f"{LOGPROBS}.alternatives", max(1, width)))
    if adapters := [it.lora for it in requests.values() if it.lora]:
        extras += *of_option("lora", len(adapters), batch), ("lora.adapters", len(set(adapters)))
    return users, tuple(extras)

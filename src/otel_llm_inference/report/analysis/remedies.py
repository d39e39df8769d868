"""What to try for time lost in each part, where no replay can test it. What helps one part can worsen another."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

from otel_llm_inference.report.analysis import balancing
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.wording import counted
from otel_llm_inference.schema import imbalance, outcomes
from otel_llm_inference.schema.parts import OWN_WORK, PARTS, THREAD_WAITS, main_work

FOR_BLOCKS = ("queue.kv_blocks", "preempted")
_FOR_PREFILLS = ("queue.token_budget", "interference")
FOR_LEASES = "Check that the proxy passes kv_transfer_params on, and that the decode nodes are up and keep pace."
END_RUNAWAYS = "End the answers that run to the context limit first, since they take most of the room (runaway-output)."
FOR_PREPARATION = {
    "chat_template": "Send shorter conversations or fewer tools, or use a simpler chat template.",
    "tokenize": "Send such long prompts as token ids, or split them. One prompt is tokenized on one thread.",
    "media_load": "Serve the media from a faster or nearer host, or send smaller files.",
    "media_preprocess": "Send fewer or smaller images, or fewer frames of video.",
}
_REPLICAS = "Add a replica, or send fewer requests"


def culprits(recorded: Recorded, parts: Container[str]) -> Counter[tuple[str, str | None, int | None]]:
    """Milliseconds of delay by request, with its tenant, and its data-parallel rank if it delayed other ranks."""
    found: Counter[tuple[str, str | None, int | None]] = Counter()
    ranks = {it.id: it.rank for each in recorded.requests for it in each.delayed_by if it.rank is not None}
    for request in recorded.requests:
        for delay in request.delayed_by:
            if delay.part in parts:
                found[delay.id, delay.tenant, ranks.get(delay.id) if delay.id else delay.rank] += round(
                    delay.seconds * 1000
                )
    return found


def is_due_to_few(recorded: Recorded, *parts: str, victims: Sequence[Request] = ()) -> bool:
    """Those that their victims name account for most of it, and had far longer prompts."""
    lost = due = 0.0
    for request in victims or recorded.requests:
        lost += sum(request.parts.get(part, 0) for part in parts)
        for each in request.delayed_by:
            if each.part in parts and (culprit := recorded.requests_by_id.get(each.id)):
                due += each.seconds * outcomes.is_long_prompt(culprit.input_tokens, request.input_tokens)
    return due > lost / 2


def interfering_work(recorded: Recorded, victims: Sequence[Request] = ()) -> str | None:
    return main_work(it for each in victims for it in each.delayed_by) if victims else recorded.interfering_work


def _is_due_to_leases(recorded: Recorded, victims: Sequence[Request]) -> bool:
    """Most of those named held their blocks for longer after their prefill than during it."""
    balance = 0.0
    for delay in (each for request in victims or recorded.requests for each in request.delayed_by):
        if delay.part in FOR_BLOCKS and (culprit := recorded.requests_by_id.get(delay.id)):
            first = culprit.prefill_half or culprit
            lease = first.lease if (first.half, first.id) == ("prefill", delay.id) else None
            balance += delay.seconds if lease and lease.seconds > first.seconds else -delay.seconds
    return balance > 0


def _commonest_cause(recorded: Recorded, request: Request | None) -> str:
    causes = (request and recorded.preemption_causes_by_id.get(request.id)) or recorded.preemption_causes
    return max(causes, key=causes.__getitem__, default="memory")


def has_remedy(part: str) -> bool:
    """Compiles and slowdowns each have a cause of their own."""
    return part in PARTS and part not in (*OWN_WORK, "compile", "slowdown", "queue.other")


def is_due_to_imbalance(recorded: Recorded, part: str, request: Request | None = None) -> bool:
    """Whether time lost in this part would have been spared by a rank or engine that had room."""
    if part == "interference":  # the busy one has the other's prefills too
        is_from_load = interfering_work(recorded, [request] if request else []) in (None, "prefill")
        return is_from_load and recorded.imbalance.is_main_cause
    if part == "preempted" and _commonest_cause(recorded, request) in ("failed_load", "pause"):
        return False
    return part in (*imbalance.AVOIDABLE, "queue.other") and recorded.imbalance.explains(request)


def is_the_schedulers(recorded: Recorded, part: str, request: Request | None = None) -> bool:
    """Whether time lost in this part follows from the limits that a replay models."""
    if is_due_to_imbalance(recorded, part, request):
        return False
    if part == "preempted":
        return _commonest_cause(recorded, request) == "memory"
    if part == "interference":
        return interfering_work(recorded, [request] if request else []) in (None, "prefill")
    return part in ("queue.batch_slots", "queue.token_budget", "queue.kv_blocks", "prefill")


def remedy(recorded: Recorded, part: str, request: Request | None = None, is_by_long_prompts: bool = False) -> str:
    """For that request, or else for all. The metrics may know that long prompts did it where no span shows it."""
    spent, victims = (request.parts, [request]) if request else (recorded.traffic.seconds_by_part, [])
    if is_due_to_imbalance(recorded, part, request):
        return balancing.advice(recorded)
    if part == "preempted" and (cause := _commonest_cause(recorded, request)) != "memory":
        if cause == "failed_load":
            return "The KV connector could not load their blocks. Look for its errors in the engine's log."
        if cause == "pause":
            return "A pause asked for this. Pause in place, if the cache can be kept."
        return f"Requests of higher priority took their slots. {_larger_batch(recorded)}"
    if part in FOR_BLOCKS:
        return _for_blocks(recorded, part, spent, victims)
    if part == "queue.batch_slots":
        if _waited_for_blocks(spent) > spent.get(part, 0) / 10:
            return f"{_REPLICAS}: KV blocks ran short too, so a larger batch may not fit."
        return _larger_batch(recorded)
    if part == "interference" and (work := interfering_work(recorded, victims)) and work != "prefill":
        return _for_added_work(recorded, work)
    if part in _FOR_PREFILLS:
        return _for_prefills(recorded, part, spent, victims, is_by_long_prompts)
    if part in THREAD_WAITS:
        return _for_threads(Flags(recorded), part, _is_due_to_many(part, victims or recorded.requests))
    if part == "queue.lora":
        return f"Allow more adapters in a batch{Flags(recorded).phrase('adapters')}, or route requests by adapter."
    return {
        "server": "Look at the API server's middleware, and at what blocks its event loop.",
        "queue.grammar": "Use simpler schemas, or the same ones again: compiled grammars are cached.",
        "queue.kv_transfer": "Check the KV connector, and the link to the node or store that it loads from.",
    }.get(part, "Unless something above held the engine up, it is at its limit: add a replica.")


def for_runaways(recorded: Recorded) -> str:
    """If hardly any answer stops, the engine does not know the model's stop token. Otherwise some answers loop."""
    flags = Flags(recorded)
    cap = "have clients set max_tokens"
    if recorded.metered.has_server and (default := flags.phrase("generation", "with max_new_tokens")):
        cap += f", or cap it in the server{default}"
    if 2 * recorded.outputs.corrupted >= recorded.outputs.runaways:
        return f"Fix the NaNs first (corrupted-output), since such logits never choose a stop token. Until then, {cap}."
    if 4 * recorded.outputs.traced_stops > len(recorded.outputs.traced_runaways):
        return f"Other answers stop, so read these: the model may loop, or reason at length. To bound them, {cap}."
    return (
        "Add the model's end-of-turn token to eos_token_id in its generation_config.json, or send it in "
        f"stop_token_ids, and check that the chat template is the model's own{flags.phrase('template')}. "
        f"Until then, {cap}."
    )


def is_due_to_runaways(recorded: Recorded, part: str, request: Request | None = None) -> bool:
    """Whether answers that never stop took the room for which this part waits. They would fill any more, too."""
    return recorded.outputs.is_mostly_runaway and part != "interference" and is_the_schedulers(recorded, part, request)


def _is_due_to_many(part: str, victims: Sequence[Request]) -> bool:
    """Each names the few that held the threads longest, and those account for little of its wait."""
    named = sum(each.seconds for request in victims for each in request.delayed_by if each.part == part)
    return 0 < named < sum(request.parts.get(part, 0) for request in victims) / 4


def _for_threads(flags: Flags, part: str, is_due_to_many: bool) -> str:
    """vLLM preprocesses media on one thread in each API server, whatever its number of tokenizer threads."""
    if part == "media_wait":
        more = flags.phrase("servers") and f"Run more API servers{flags.phrase('servers')}, or have"
        return f"{more or 'Have'} clients send fewer or smaller images."
    if is_due_to_many:
        more = (
            flags.phrase("servers") and f"If the host has idle cores, run more API servers{flags.phrase('servers')}. "
        )
        rest = "Otherwise give" if more else "Give"
        return f"More prompts came than the API server can tokenize. {more}{rest} it more cores, or add a replica."
    if threads := flags.phrase("tokenizer threads"):
        more = f"Allow more tokenizer threads{threads} than long prompts arrive at once, or serve"
    else:
        more = flags.phrase("servers") and f"Run more API servers{flags.phrase('servers')}, or serve"
    return f"{more or 'Serve'} long prompts apart."


def _larger_batch(recorded: Recorded) -> str:
    return f"Allow a larger batch{Flags(recorded).slots()}, or add a replica."


def _waited_for_blocks(spent: Mapping[str, float]) -> float:
    return sum(spent.get(each, 0) for each in FOR_BLOCKS)


def _for_blocks(recorded: Recorded, part: str, spent: Mapping[str, float], victims: Sequence[Request]) -> str:
    if _is_due_to_leases(recorded, victims):
        return f"Finished prefills held the blocks under their leases. {FOR_LEASES}"
    # Fewer at once turns preemptions into waiting for slots, which only helps where little of that is seen.
    would_fewer_help = part == "preempted" and spent.get("queue.batch_slots", 0) <= _waited_for_blocks(spent)
    # The limit may be far above what ever ran, so only a number says how far to lower it.
    most = recorded.batch_that_fits if would_fewer_help else None
    other = f"run at most {counted(most, 'request')} at once{Flags(recorded).slots()}" if most else "add a replica"
    return f"{Flags(recorded).more_cache()}, or {other}."


def _for_added_work(recorded: Recorded, work: str) -> str:
    """A smaller chunk helps with none of these: an encoder takes an input whole, and sampling is done in each step."""
    if work == "encoder":
        fewer = f"Allow a prompt fewer images{Flags(recorded).phrase('media')}"
        return f"{fewer}, have clients send smaller ones, or serve such requests apart."
    if work == "logprobs":
        return (
            f"Allow fewer logprobs{Flags(recorded).phrase('logprobs')} and fewer samples, or serve such requests apart."
        )
    if work == "structured_output":
        return "Use simpler schemas, or serve requests for structured output apart."
    return "Leave out penalties and logit biases where they are not needed, or serve such requests apart."


def _for_prefills(
    recorded: Recorded, part: str, spent: Mapping[str, float], victims: Sequence[Request], is_by_long_prompts: bool
) -> str:
    is_capped = part == "interference" and Flags(recorded).value("chunk")  # then that, not the budget, bounds a prefill
    if is_capped or is_by_long_prompts or is_due_to_few(recorded, *_FOR_PREFILLS, victims=victims):
        fewer = f"well under {most:,}" if (most := Flags(recorded).reached("chunk")) else "fewer"
        return f"Give one prompt {fewer} tokens in a step{Flags(recorded).chunk()}, or serve long prompts apart."
    if part == "interference" and spent.get("queue.token_budget", 0) <= spent.get(part, 0) / 2:
        if recorded.metered.has_roles:
            return "Add a prefill node."
        under = f" to well under {most:,}" if (most := Flags(recorded).reached("budget")) else ""
        return f"Lower the tokens in a step{under}{Flags(recorded).budget()}, or run prefill on other nodes."
    return f"{_REPLICAS}: the engine is busy with prefill, and a larger step would only hold up running requests."

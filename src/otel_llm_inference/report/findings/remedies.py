"""The fix for time lost in each part. They are chosen together, since what helps one part can worsen another."""

from collections import Counter
from collections.abc import Container

from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.schema.parts import OWN_WORK, PARTS

FOR_BLOCKS = ("queue.kv_blocks", "preempted")
_FLAGS = {
    "vllm": {
        "memory": "--gpu-memory-utilization",
        "slots": "--max-num-seqs",
        "budget": "--max-num-batched-tokens",
        "chunk": "--long-prefill-token-threshold",
        "adapters": "--max-loras",
        "offload": "--kv-offloading-size",
    },
    "transformers": {"memory": "num_blocks", "budget": "max_batch_tokens", "chunk": "max_batch_tokens"},
}
_REPLICAS = "Add a replica, or send fewer requests"


def culprits(recorded: Recorded, parts: Container[str]) -> Counter[tuple[str, str | None]]:
    """Milliseconds of delay by request and tenant."""
    found: Counter[tuple[str, str | None]] = Counter()
    for request in recorded.requests:
        for delay in request.delayed_by:
            if delay.part in parts:
                found[delay.id, delay.tenant] += round(delay.seconds * 1000)
    return found


def is_due_to_few(recorded: Recorded, *parts: str) -> bool:
    """Those that their victims name first account for most of it, and had far longer prompts."""
    prompts = {each.id: each.input_tokens or 0 for each in recorded.requests}
    lost = due = 0.0
    for request in recorded.requests:
        lost += sum(request.parts.get(part, 0) for part in parts)
        delays = (each for each in request.delayed_by if each.part in parts)
        due += sum(each.seconds for each in delays if prompts.get(each.id, 0) >= 4 * (request.input_tokens or 1))
    return due > lost / 2


def flag(recorded: Recorded, name: str) -> str:
    """The engine's own, in brackets, if it has one."""
    found = (_FLAGS.get(engine.name, {}).get(name) for engine in recorded.engines.values())
    return next((f" ({each})" for each in found if each), "")


def has_remedy(part: str) -> bool:
    """Compiles and slowdowns each have a cause of their own."""
    return part in PARTS and part not in (*OWN_WORK, "compile", "slowdown", "queue.other")


def remedy(recorded: Recorded, part: str) -> str:
    spent = recorded.seconds_by_part

    for_blocks = sum(spent.get(each, 0) for each in FOR_BLOCKS)
    if part in FOR_BLOCKS:
        more = f"Give the KV cache more memory{flag(recorded, 'memory')}"
        # Fewer at once turns preemptions into waiting for slots, which only helps where little of that is seen.
        is_eager = part == "preempted" and spent.get("queue.batch_slots", 0) <= for_blocks
        return (
            f"{more}, or run fewer requests at once{flag(recorded, 'slots')}."
            if is_eager
            else f"{more}, or add a replica."
        )
    if part == "queue.batch_slots":
        if recorded.preemption_count or spent.get("queue.kv_blocks", 0) > spent.get(part, 0) / 10:
            return f"{_REPLICAS}: the KV cache has no room for a larger batch."
        return f"Allow a larger batch{flag(recorded, 'slots')}, or add a replica."
    if part in ("queue.token_budget", "interference"):
        if is_due_to_few(recorded, "queue.token_budget", "interference"):
            return f"Cap one prompt's tokens in a step{flag(recorded, 'chunk')}, or serve long prompts apart."
        if part == "interference" and spent.get("queue.token_budget", 0) <= spent.get(part, 0) / 2:
            return f"Lower the tokens in a step{flag(recorded, 'budget')}, or run prefill on other nodes."
        return f"{_REPLICAS}: the engine is busy with prefill, and a larger step would only hold up running requests."
    return {
        "queue.grammar": "Use simpler schemas, or the same ones again: compiled grammars are cached.",
        "queue.lora": f"Allow more adapters in a batch{flag(recorded, 'adapters')}, or route requests by adapter.",
        "queue.kv_transfer": "Check the KV connector, and the link to the node or store that it loads from.",
    }.get(part, "Unless something above held the engine up, it is at its limit: add a replica.")

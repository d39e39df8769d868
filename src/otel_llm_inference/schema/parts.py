"""The parts of a request's time, and how each reads in a sentence."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_llm_inference.text import duration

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
DEEDS = {
    "queue.kv_blocks": "held the blocks",
    "queue.batch_slots": "held a slot",
    "queue.token_budget": "took the token budget",
    "queue.lora": "held a LoRA slot",
    "interference": "was in prefill",
    "preempted": "held the blocks that displaced it",
}


class Delay(NamedTuple):
    id: str
    tenant: str | None
    part: str
    seconds: float

    @property
    def who(self) -> str:
        return f"{self.id} (tenant {self.tenant})" if self.tenant else self.id

    @property
    def deed(self) -> str:
        return DEEDS.get(self.part, "was there")


def largest_first(parts: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(parts.items(), key=lambda each: -each[1])


def sentence(seconds: float, parts: Mapping[str, float], delayed_by: Sequence[Delay]) -> str:
    ranked = largest_first(parts)
    named = [each for each in ranked[:3] if each[1] >= seconds * NOTABLE_SHARE] or ranked[:1]
    spent = "; ".join(f"{duration(amount)} {PARTS[part]}" for part, amount in named)
    first = next((each for each in delayed_by if each.part in dict(named)), None)
    blame = f"; {first.who} {first.deed}, which cost it {duration(first.seconds)}" if first else ""
    return f"Of {duration(seconds)}, it spent {spent}{blame}."

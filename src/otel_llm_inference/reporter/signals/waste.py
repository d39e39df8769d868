"""What a request's span says of its waste."""

from otel_llm_inference import text
from otel_llm_inference.journal.events import AttributeValue
from otel_llm_inference.schema import attr
from otel_llm_inference.state.requests.wasted import Wasted


def describe(wasted: Wasted | None) -> dict[str, AttributeValue]:
    known: dict[str, AttributeValue] = {}
    if wasted is None:
        return known
    if wasted.peer:
        known |= {attr.IMBALANCE_SECONDS: wasted.imbalance / 1e9, attr.IMBALANCE_PEER: wasted.peer}
    if repeated := wasted.repeated:
        known |= {attr.REPEATED_TOKENS: repeated.tokens, attr.USES_CACHE: repeated.uses_cache}
    if blocked := wasted.blocked:
        known |= {attr.BLOCKED_CLIENTS: blocked.clients, attr.BLOCKED_SECONDS: blocked.waited / 1e9}
        known[attr.BLOCKING_CALLER] = text.encodable(blocked.caller)
    if crowding := wasted.crowding:
        known |= {attr.THREADS_LOST_SECONDS: wasted.lost_to_threads / 1e9, attr.CPU_THREADS: crowding.threads}
        known |= {attr.CPU_PROCESSES: crowding.processes, attr.CPU_CORES: float(crowding.cores)}
        known[attr.CPU_LIMIT] = "quota" if crowding.is_quota else "affinity"
    return known

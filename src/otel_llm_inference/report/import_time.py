"""What a process did while it imported: work, wait for a CPU, or wait for something else."""

from collections import Counter

from otel_llm_inference.report.telemetry import Span
from otel_llm_inference.report.wording import duration
from otel_llm_inference.schema import attr

ON_CPU, WAITING_FOR_CPU, BLOCKED, OFF_CPU = "on a CPU", "waiting for a CPU", "blocked", "off the CPU"


def split(imports: Span) -> Counter[str]:
    """Seconds in each state. It is empty for an older recording."""
    on_cpu, waiting = map(imports.attributes.number, (attr.IMPORTS_CPU_SECONDS, attr.IMPORTS_CPU_WAIT_SECONDS))
    if on_cpu is None:
        return Counter()
    rest = max(0, imports.seconds - on_cpu - (waiting or 0))
    others = {OFF_CPU: rest} if waiting is None else {WAITING_FOR_CPU: waiting, BLOCKED: rest}
    return Counter({ON_CPU: on_cpu, **others})


def in_words(imports: Span) -> str:
    large = ((state, seconds) for state, seconds in split(imports).most_common() if seconds >= imports.seconds / 20)
    return ", ".join(f"{duration(seconds)} {state}" for state, seconds in large)

"""Waste that is there from the first step, and so never stands out as a slowdown."""

import math
import statistics
from collections.abc import Iterator

from otel_llm_inference.report.analysis.finding import About, Finding, Severity
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Attributes
from otel_llm_inference.report.wording import counted, duration, share, shortened
from otel_llm_inference.schema import attr
from otel_llm_inference.schema.parts import NOTABLE_SHARE

MIN_SECONDS = 1
MIN_REPEATED_TOKENS = 2000  # for a warning
MIN_BLOCKED_SHARE = 0.25  # clients' waits for the calls, as a share of their time in them
_CACHE_ADVICE = {
    False: "Pass use_cache=True to generate(). If your code never turned it off, the model's generation_config.json or "
    "config.json does, as fine-tuning often leaves them.",
    True: "The call asked for a cache, but this model's code keeps none. Use an implementation of the model that does.",
}
_BLOCKING_ADVICE = {
    "vllm": "Serve the model with `vllm serve`, or await AsyncLLM.generate() in the handler. Both run the requests of "
    "all clients in one batch, which the offline LLM class cannot.",
    "sglang": "Serve the model with SGLang's own server, or await Engine.async_generate() in the handler. Both run the "
    "requests of all clients in one batch.",
    "transformers": "Hand the requests to a continuous batching manager, as `transformers serve` can, so that those of "
    "all clients share a batch.",
}


def no_kv_cache(recorded: Recorded) -> Finding | None:
    waste = recorded.waste
    by_setting = {uses_cache: waste.repeated_tokens(uses_cache) for uses_cache in (False, True)}
    if not (tokens := sum(by_setting.values())):
        return None
    uses_cache = by_setting[True] > by_setting[False]
    why = "the model keeps no KV cache" if uses_cache else "its KV cache is off"
    summary = f"generate() computed each whole sequence again for every new token, because {why}."
    computed, traced = recorded.metered.computed_tokens, waste.traced(attr.REPEATED_TOKENS)
    part = f", which is {share(tokens, computed)} of all tokens computed" if computed >= tokens else ""
    evidence = [f"It computed {counted(tokens, 'token')} that a cache would have kept{part}."]
    if traced:
        most = counted(round(traced[0].wasted(attr.REPEATED_TOKENS)), "token")
        gave = counted(traced[0].output_tokens or 0, "output token")
        evidence.append(About(f"{shortened(traced[0].id)} repeated most: {most} for {gave}.", traced[0]))
    severity: Severity = "warning" if tokens >= max(MIN_REPEATED_TOKENS, NOTABLE_SHARE * computed) else "note"
    waiting = sum(each.parts.get("decode", 0) for each in traced)
    return Finding(
        "no-kv-cache", severity, summary, evidence, _CACHE_ADVICE[uses_cache], len(traced) or 1, waiting=waiting
    )


def blocking_generate(recorded: Recorded) -> Finding | None:
    waited, whole = recorded.waste.seconds("blocking_call"), sum(recorded.traffic.seconds_by_part.values())
    if waited < max(MIN_SECONDS, MIN_BLOCKED_SHARE * whole):
        return None
    summary = "A web server runs one blocking call at a time, so the batch holds one prompt while other clients wait."
    evidence = [
        f"Clients waited about {duration(waited)} in all before the engine had their requests, and then "
        f"{duration(whole)} in it. The latency figures leave the first wait out."
    ]
    if traced := recorded.waste.traced(attr.BLOCKED_CLIENTS):
        counts = [round(each.wasted(attr.BLOCKED_CLIENTS)) for each in traced]
        calls = counted(len(traced), "call" if recorded.census.is_all_traced else "traced call")
        evidence.append(
            f"At the end of {calls}, other clients were waiting: usually {statistics.median_low(counts):,}, and up to "
            f"{counts[0]:,}."
        )
        if caller := traced[0].waste.text(attr.BLOCKING_CALLER):
            evidence.append(f"The call is in {shortened(caller, 160)}.")
    advice = _for_blocking(recorded)
    return Finding("blocking-generate", "warning", summary, evidence, advice, len(traced) or 1, waited, waiting=waited)


def _for_blocking(recorded: Recorded) -> str:
    return _BLOCKING_ADVICE.get(Flags(recorded).engine, "Use the engine's asynchronous interface, or its own server.")


def too_many_threads(recorded: Recorded) -> Finding | None:
    lost, whole = recorded.waste.seconds("cpu_threads"), sum(recorded.traffic.seconds_by_part.values())
    if lost < max(MIN_SECONDS, NOTABLE_SHARE * whole):
        return None
    summary = f"More compute threads than cores cost requests about {share(lost, max(lost, whole))} of their time."
    traced = recorded.waste.traced(attr.THREADS_LOST_SECONDS)
    evidence = [_threads_and_cores(traced[0].waste)] if traced else []
    advice = _for_threads(recorded, traced[0].waste if traced else Attributes())
    return Finding("too-many-threads", "warning", summary, evidence, advice, len(traced) or 1, lost, waiting=lost)


def _threads_and_cores(known: Attributes) -> str:
    threads, cores = counted(known.integer(attr.CPU_THREADS) or 0, "thread"), known.number(attr.CPU_CORES) or 0
    limit = "cgroup's quota" if known.text(attr.CPU_LIMIT) == "quota" else "CPU affinity"
    allows = f"{limit} allows {cores:g} core{'s' * (cores != 1)}"
    if (processes := known.integer(attr.CPU_PROCESSES) or 1) > 1:
        return f"{processes:,} workers compute with {threads} each, and their {allows} for all of them."
    return f"The worker computes with {threads}, and its {allows}."


def _for_threads(recorded: Recorded, known: Attributes) -> str:
    if (cores := known.number(attr.CPU_CORES)) is None:
        return "Set OMP_NUM_THREADS to the number of cores that each worker has to itself."
    each = max(1, math.floor(cores / (known.integer(attr.CPU_PROCESSES) or 1)))
    if Flags(recorded).engine == "vllm":
        more = f"On vLLM's CPU backend, list {counted(each, 'core')} for each rank in VLLM_CPU_OMP_THREADS_BIND."
    else:
        more = "If the program calls torch.set_num_threads(), change the number there."
    return f"Set OMP_NUM_THREADS={each}. {more}"


def suffered_by(recorded: Recorded, request: Request) -> Iterator[tuple[str, str | None]]:
    """A sentence on each kind of waste that this request met, with the advice if the waste was large."""
    if (wait := recorded.imbalance.of(request)).seconds >= NOTABLE_SHARE * request.seconds > 0:
        yield (
            f"For {duration(wait.seconds)} of its wait, {shortened(wait.peer)} had no queue and had room for it.",
            None,
        )
    if not (known := request.waste):
        return
    if tokens := round(request.wasted(attr.REPEATED_TOKENS)):
        said = f"It had no KV cache, so each step computed its whole sequence: {counted(tokens, 'token')} too many."
        yield said, _CACHE_ADVICE[known.get(attr.USES_CACHE) is True]
    if clients := round(request.wasted(attr.BLOCKED_CLIENTS)):
        said = f"It ran alone, straight after a blocking call that had kept {counted(clients, 'client')} waiting."
        yield f"{said} Its own client's wait for such calls is not in this time.", _for_blocking(recorded)
    if (lost := request.wasted(attr.THREADS_LOST_SECONDS)) >= NOTABLE_SHARE * request.seconds > 0:
        said = f"More compute threads than cores cost it about {duration(lost)}. {_threads_and_cores(known)}"
        yield said, _for_threads(recorded, known)

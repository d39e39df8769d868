"""Late compiles grouped by their cause, each with its own remedy."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import shortened
from otel_llm_inference.schema import attr, compile_cause

RECOMPILE_LIMIT = 8  # Dynamo's default. Past so many variants, a function runs uncompiled
_SEND_ONE = "Send a request like this one before taking traffic."
_KERNEL_ADVICE = {
    "triton": f"{_SEND_ONE} Keep TRITON_CACHE_DIR between starts.",
    "triton_autotune": f"{_SEND_ONE} Keep TRITON_CACHE_DIR between starts, with TRITON_CACHE_AUTOTUNING=1.",
    "cutedsl": _SEND_ONE,
    "tilelang": f"{_SEND_ONE} Keep TILELANG_CACHE_DIR between starts.",
    "flashinfer": f"{_SEND_ONE} Install flashinfer-jit-cache, or keep ~/.cache/flashinfer between starts.",
    "flydsl": _SEND_ONE,
}


class Cause(NamedTuple):
    """The late compiles that share a cause, and its remedy."""

    words: str
    advice: str
    compiles: list[Span]


def causes(late: list[Span], flags: Flags) -> list[Cause]:
    """The costliest first. A compile for a new size and a new value is under both."""
    # What a kernel's tuning or build compiles on its way has that one for its cause.
    kernels = {each.span_id for each in late if each.attributes.text(attr.COMPILE_KIND) in _KERNEL_ADVICE}
    outermost = [each for each in late if each.parent_id not in kernels]
    found = [*_missed_sizes(outermost, flags), *_others(outermost, flags)]
    return sorted(found, key=lambda each: -compiles.elapsed(each.compiles))


def _kernel_advice(compile: Span, flags: Flags) -> str | None:
    if not (advice := _KERNEL_ADVICE.get(compile.attributes.text(attr.COMPILE_KIND) or "")):
        return None
    advice = _SEND_ONE if compile.attributes.text(attr.COMPILE_CACHE) == "hit" else advice
    if flags.skips_kernel_warmup:
        return f"Let vLLM warm up its kernels, which it skips in eager mode{flags.leaving_out('eager')}. {advice}"
    return advice


def _missed_dimension(compile: Span) -> str | None:
    known = compile.attributes
    size = known.integer(attr.MISS_SIZE)
    is_new = size is not None and size not in known.integers(attr.MISS_WARMED_SIZES)
    return known.text(attr.MISS_DIMENSION) if is_new else None


def _missed_sizes(late: list[Span], flags: Flags) -> Iterator[Cause]:
    groups: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for each in late:
        if dimension := _missed_dimension(each):
            groups[compiles.subject(each), dimension].append(each)
    alike: dict[tuple[int, ...], Cause] = {}
    for (_, dimension), group in sorted(groups.items(), key=lambda item: -compiles.elapsed(item[1])):
        sizes = sorted({each.attributes[attr.MISS_SIZE] for each in group})
        warmed = sorted(
            {size for each in group for size in each.attributes.integers(attr.MISS_WARMED_SIZES)} - {*sizes}
        )
        # After graph breaks, each part misses the same sizes under a name of its own.
        missed = _missed(_noun(dimension, group), sizes, warmed, group[0], flags)
        cause = alike.setdefault((*sizes, -1, *warmed), missed)
        cause.compiles.extend(group)
    yield from alike.values()


def _noun(dimension: str, group: list[Span]) -> str:
    """A tensor's dimension gets the operator's word for it only if every one of its misses bears that out."""

    def always_equals(*keys: str) -> bool:
        return all(each.attributes[attr.MISS_SIZE] in map(each.attributes.integer, keys) for each in group)

    if dimension == "batch" or (dimension.endswith("[0]") and always_equals(attr.BATCH_SIZE, attr.PADDED_SIZE)):
        return "batch size"
    return "token count" if always_equals(attr.BATCH_TOKENS) else f"{shortened(dimension)}="


def _missed(noun: str, sizes: list[int], warmed: list[int], example: Span, flags: Flags) -> Cause:
    named, words = compile_cause.named_sizes(noun, sizes), compile_cause.missed_sizes(noun, sizes, warmed)
    kind = example.attributes.text(attr.COMPILE_KIND) or ""
    # The engine chooses a kernel's constants, and its operator cannot pad them.
    if for_kernel := _kernel_advice(example, flags):
        return Cause(f"{words} for {shortened(compiles.subject(example))}", for_kernel, [])
    # A cap spares nothing to a size that lies between the warmed ones.
    cap = warmed[-1] if warmed and sizes[0] > warmed[-1] else None
    flag = {"batch size": flags.slots(), "token count": flags.budget()}.get(noun, "")
    if flags.engine == "vllm" and kind == "dynamo":
        return Cause(words, " ".join(_for_own_compile_in_vllm(noun, sizes, warmed, cap, flag)), [])
    other = f"keep the scheduler from going above {cap}{flag}" if cap else "pad up to a size that is warmed"
    advice = f"Add {named} to warm-up, or {other}."
    advice += " To compile once for all sizes, use torch._dynamo.mark_dynamic." * (kind == "dynamo")
    return Cause(words, advice, [])


def _for_own_compile_in_vllm(
    noun: str, sizes: list[int], warmed: list[int], cap: int | None, flag: str
) -> Iterator[str]:
    """vLLM's own compile drops its guards, so it never compiles again, and `compile_sizes` warms nothing else."""
    yield (
        f"Add {compile_cause.named_sizes(noun, sizes)} to the warm-up of the plugin or code that calls torch.compile, "
        "or use torch._dynamo.mark_dynamic there: no flag of vLLM's warms that code."
    )
    # A batch that shrinks from the largest size compiles each size down to the warmed ones.
    largest = max(warmed, default=0)
    variants = len(warmed) + sum(size < largest for size in sizes) + max(0, sizes[-1] - largest)
    if noun == "batch size" and variants <= RECOMPILE_LIMIT:
        yield f"Or, before taking traffic, send {sizes[-1]} requests at once that end one by one."
    if cap and flag:
        yield f"Or keep the {noun} at {cap} or less{flag}, which can cost throughput."


def _others(late: list[Span], flags: Flags) -> Iterator[Cause]:
    groups: dict[str, Cause] = {}
    for each in sorted(late, key=lambda each: -each.seconds):
        if _missed_dimension(each) is None or compile_cause.has_cause_besides_size(each.attributes):
            words, advice = _explain(each)
            if flags.engine == "vllm":  # whose operator does not write its warm-up
                advice = f"{_SEND_ONE} Or change the code that calls it: {advice[0].lower()}{advice[1:]}"
            advice = _kernel_advice(each, flags) or advice
            # After graph breaks, each part is compiled again for the same change.
            key = re.sub(r"\b\d+\b", "", next(iter(compile_cause.changes(each.attributes)), words))
            groups.setdefault(key, Cause(words, advice, [])).compiles.append(each)
    yield from groups.values()


def _explain(compile: Span) -> tuple[str, str]:
    subject = shortened(compiles.subject(compile))
    same_call = "Make the same call in warm-up. The page has each compile's inputs and stack."
    if differences := compile_cause.differences(compile.attributes):
        words = f"{subject} was compiled again because {differences[0]}"
        if compile_cause.changes(compile.attributes):
            return words, "Warm up with the same arguments and options as the traffic has."
        advice = "Keep what the guard tests the same from call to call, or run each of its values in warm-up."
        return words, same_call if compile_cause.is_for_a_size(compile.attributes) else advice
    if attr.NEAREST in compile.attributes:
        return f"warm-up never ran {subject} with this combination of sizes", same_call
    return f"warm-up did not cover {subject} as it was called", same_call

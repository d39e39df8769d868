"""Answers that ran on to the context limit, and answers whose logits held NaNs."""

from collections.abc import Iterator

from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding, Severity, examples
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, listed, moment, share, shortened
from otel_llm_inference.schema import attr, outcomes, span

MIN_RUNAWAY_SHARE = 0.05  # of output tokens


def _some_of(count: int, recorded: Recorded) -> str:
    total = recorded.request_count
    return f"{count:,} of {counted(total, 'answer')}" if total >= count else counted(count, "answer")


def _limit(recorded: Recorded) -> str:
    limit = outcomes.context_limit(recorded.settings)
    return "the context limit" + (f" of {limit:,} tokens" if limit else "")


def runaway_outputs(recorded: Recorded) -> Finding | None:
    found = recorded.outputs
    if not found.runaways or found.runaway_share < MIN_RUNAWAY_SHARE:
        return None
    summary = f"{_some_of(found.runaways, recorded)} never stopped, and ran to {_limit(recorded)}."
    held = sum(each.block_seconds or 0 for each in found.traced_runaways)
    took = f"They generated {counted(found.runaway_tokens, 'token')}, {found.runaway_share:.0%} of all output"
    if held > 0 and recorded.census.is_all_traced:
        whole = sum(each.block_seconds or 0 for each in recorded.requests)
        took += f", and held {share(held, whole)} of the KV cache that was used"
    evidence = [f"{took}.", "Their clients asked for no fixed length, and set no max_tokens below the limit."]
    if recorded.requests:
        stopped = sum(each.finish_reason == "stop" for each in recorded.requests)
        noun = "answer" if recorded.census.is_all_traced else "traced answer"
        stops = f"{counted(stopped, noun) if stopped else f'No {noun}'} ended at a stop token or a stop string."
        evidence.append(" ".join([stops, *examples(found.traced_runaways)]))
    severity: Severity = "warning" if found.is_mostly_runaway else "note"
    # It is the cause of any waiting for room, so it comes before that.
    waiting = sum(recorded.traffic.seconds_by_part.values()) * (2 if found.is_mostly_runaway else found.runaway_share)
    advice = remedies.for_runaways(recorded)
    return Finding("runaway-output", severity, summary, evidence, advice, found.runaways, waiting=waiting)


def _first_step(first: Span) -> Iterator[str]:
    known = first.attributes
    size, hit = known.integer(attr.BATCH_SIZE), known.integer(attr.CORRUPTED_REQUESTS) or 0
    line = f"Step {known.integer(attr.STEP_NUMBER) or 0:,} ran at {moment(first.start):%H:%M:%S} UTC"
    line += f" with a batch of {counted(size or first.requests_named, 'request')}"
    line += f" and {counted(known.integer(attr.BATCH_TOKENS) or 0, 'token')}"
    line += f", {prefill:,} of them prefill" if (prefill := known.integer(attr.PREFILL_TOKENS)) else ""
    yield line + (f", in the graph {shortened(shape)}." if (shape := known.text(attr.BUCKET_SHAPE)) else ".")
    ids, corrupted = known.texts(attr.REQUEST_IDS), known.texts(attr.CORRUPTED_IDS)
    lengths = zip(known.integers(attr.PROMPT_LENGTHS), known.integers(attr.OUTPUT_LENGTHS), strict=False)
    rows = dict(zip(ids, lengths, strict=False))
    named = [
        shortened(id) + (f" ({rows[id][0]:,} prompt and {rows[id][1]:,} output tokens)" if id in rows else "")
        for id in corrupted[:MAX_LISTED]
    ]
    more = f" and {hit - len(named):,} more" if hit > len(named) else ""
    which = "that request" if size == 1 else f"{'all' if hit == size else f'{hit:,}'} of those requests"
    yield f"NaNs began in {which}: {', '.join(named)}{more}."
    if hit == len(corrupted) and (others := [shortened(id) for id in ids if id not in corrupted]):
        yield f"Also in the batch: {listed(others, MAX_LISTED)}."


def for_corruption(recorded: Recorded) -> str:
    """The likeliest cause that the engine's settings allow comes first."""
    flags, settings = Flags(recorded), recorded.settings
    suspects = []
    if settings.get("dtype", "").removeprefix("torch.") in ("float16", "half"):
        suspects.append(f"use bfloat16, since float16 overflows{flags.phrase('dtype')}")
    if "8" in (flags.value("kv dtype") or ""):
        suspects.append(f"keep the KV cache in the model's own type{flags.phrase('kv dtype')}")
    if "quantization" in settings:
        suspects.append("load weights that are not quantized")
    if flags.value("adapters"):
        suspects.append("send them with no adapter")
    if not flags.value("eager"):
        suspects.append(f"run without compiled graphs{flags.phrase('eager')}")
    suspects += "download the weights again", "use another GPU"
    again = "Discard those answers, and restart the engine, since NaNs can stay in its prefix cache."
    return f"{again} Then send the same prompts again, with one change at a time: {'; '.join(suspects)}."


def corrupted_outputs(recorded: Recorded) -> Finding | None:
    found, steps = recorded.outputs, recorded.spans(span.CORRUPTED_OUTPUT)
    in_steps = sum(each.attributes.integer(attr.CORRUPTED_REQUESTS) or 0 for each in steps)
    if (count := max(found.corrupted, in_steps)) <= 0:
        return None
    summary = f"The logits of {_some_of(count, recorded)} held NaNs"
    earliest = min(found.traced_corrupted, key=lambda each: each.corrupted_step or 0, default=None)
    first = steps[0].attributes.integer(attr.STEP_NUMBER) if steps else None
    evidence = [*_first_step(steps[0])] if steps else examples(found.traced_corrupted)
    # A window can begin after the step, and still have its request.
    if earliest and (first is None or (earliest.engine == steps[0].engine and (earliest.corrupted_step or 0) < first)):
        first = earliest.corrupted_step
    summary += f", first in step {first:,}." if first else "."
    return Finding("corrupted-output", "error", summary, evidence, for_corruption(recorded), count)


def sentences(recorded: Recorded, request: Request) -> Iterator[str]:
    """What `explain` says about a request's answer."""
    if request.corrupted_step is not None:
        yield f"Its logits held NaNs in step {request.corrupted_step:,}, so its answer is corrupted from there on."
    if request.is_runaway:
        yield f"Its answer never stopped, and ran to {_limit(recorded)}."


def advice(recorded: Recorded, request: Request) -> str | None:
    if request.corrupted_step is not None:
        return for_corruption(recorded)
    return remedies.for_runaways(recorded) if request.is_runaway else None

"""Why a request computed tokens that an earlier one had, and what to do about each cause but eviction."""

import math
from collections.abc import Iterator

from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.report.model.reuse import Turn
from otel_llm_inference.report.wording import counted, duration
from otel_llm_inference.schema import attr

MIN_TOKENS, MIN_SHARE = 128, 0.1  # of a prompt, for its misses to be worth a sentence
_MATCH_UNIT = 32  # tokens
# What is true of tokens that missed for each cause.
_BECAUSE = {
    "evicted": "had been evicted",
    "reset": "had been lost in a reset of the cache",
    "in_flight": "were still being computed for another request",
    "other_engine": "were cached on another engine or data-parallel rank",
    "large_block": "were shared with an earlier prompt, but did not fill a block",
    "state_not_kept": "had been computed before, but no Mamba state was kept at their end",
    "window_not_kept": "had been computed before, but the sliding window at their end was not kept",
}
_FOR_DIVERGED = (
    "Move what changes, such as a timestamp or an id, to the end of the prompt, or leave it out. "
    "If old turns are dropped to shorten a conversation, drop many at once and less often."
)


def sentences(request: Request) -> Iterator[str]:
    """Why it missed, and what its session's previous turn has to do with that."""
    reuse, least = request.reuse, max(MIN_TOKENS, MIN_SHARE * (request.input_tokens or 0))
    notable = sorted((each for each in reuse.misses.items() if each[1] >= least), key=lambda each: -each[1])
    for cause, tokens in notable:
        if cause == "diverged":
            yield (
                f"Its prompt differs from that of {reuse.diverged_from} at about token {reuse.diverged_at or 0:,}, and "
                f"then repeats about {tokens:,} of its tokens, which the prefix cache cannot use after a difference."
            )
        elif cause in _BECAUSE:
            yield f"{counted(tokens, 'prompt token')} missed the prefix cache because they {_BECAUSE[cause]}."
    turn = reuse.previous_turn
    if turn and turn.input_tokens - (request.cached_tokens or 0) >= least:
        yield from _of_turn(turn, is_explained=bool(notable))


def _of_turn(turn: Turn, is_explained: bool) -> Iterator[str]:
    previous = f"Its session's previous turn, {turn.id}, had {counted(turn.input_tokens, 'prompt token')} and ran"
    previous += f" {duration(turn.seconds)} earlier"
    if turn.is_on_other_engine:
        yield f"{previous} on another engine or data-parallel rank, which has a cache of its own."
    elif turn.differs_at is not None and turn.input_tokens - turn.differs_at >= MIN_TOKENS:
        yield f"{previous}. This prompt does not go on from that one: it changes at about token {turn.differs_at:,}."
    elif is_explained:
        yield f"{previous}."


def costliest(request: Request) -> tuple[str, float]:
    """The cause that has a remedy and cost it most, and about how many seconds of its prefill that was."""
    misses = {cause: tokens for cause, tokens in request.reuse.misses.items() if cause != "other"}
    computed = (request.input_tokens or 0) - (request.cached_tokens or 0)
    if not misses or computed <= 0:
        return "", 0
    cause = max(misses, key=misses.__getitem__)
    return cause, request.parts.get("prefill", 0) * misses[cause] / computed


def remedy(recorded: Recorded, cause: str) -> str:
    flags = Flags(recorded)
    if cause == "other_engine":
        ranks = " For data-parallel ranks, name one in the header X-data-parallel-rank." * (
            flags.engine != "transformers"
        )
        return f"Send all turns of a conversation to the same engine: route by session or by prefix.{ranks}"
    if cause == "large_block":
        return _for_large_block(recorded)
    if cause == "window_not_kept" and flags.engine == "vllm":
        keep = flags.phrase("retention", "a multiple of the block size, or None for all")
        price = "They take room in the pool, so check that `evicted` does not rise."
        return f"Keep a window every so many tokens{keep}. {price}"
    if cause in ("state_not_kept", "window_not_kept"):
        room = flags.phrase("window share" if cause == "window_not_kept" else "state share")
        more = f" If turns of a conversation miss, give those layers more of the memory{room}." if room else ""
        return f"The engine keeps one where a prompt ends, so first send the shared part as a prompt of its own.{more}"
    return {
        "diverged": _FOR_DIVERGED,
        "in_flight": "More memory would not help. Send the first request with a shared prompt ahead of the others.",
        "reset": "More memory would not help. Reset the cache, or put the engine to sleep, less often.",
    }.get(cause, f"{flags.more_cache()}.")


def block_size(recorded: Recorded) -> int | None:
    return max(filter(None, (each.block_size for each in recorded.engines.values())), default=None)


def _for_large_block(recorded: Recorded) -> str:
    flags, size = Flags(recorded), block_size(recorded)
    layouts = (each.layout for each in recorded.engines.values() if each.layout)
    if flags.engine != "vllm" or all((each.attributes.integer(attr.KV_GROUPS) or 1) == 1 for each in layouts):
        return f"Use smaller blocks{flags.phrase('block')}, if the attention backend allows them."
    whole = f"a multiple of {size:,} tokens" if size else "a whole number of blocks"
    advice = f"Lengthen a shared system prompt to {whole}, with text that never changes."
    if flags.value("match unit"):
        return advice
    unit = flags.phrase("match unit", f"such as {math.gcd(size or _MATCH_UNIT, _MATCH_UNIT)}")
    return f"{advice} If the model has Mamba layers, let a conversation's next turn hit inside a block{unit}."

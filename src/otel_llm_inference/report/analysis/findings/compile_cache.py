"""Compiles that missed their cache, and what the cache's own evidence says of why."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_llm_inference.report.analysis.finding import MAX_LISTED, Finding
from otel_llm_inference.report.model import compiles
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, shortened
from otel_llm_inference.schema import attr

KEY_CHARACTERS = 16


class _Reason(NamedTuple):
    """Why a compile missed its cache, and what to do about it."""

    words: str
    advice: str


_REASONS = {
    "empty": _Reason(
        "the cache had no saved model",
        "A first start always misses. If this was not one, keep VLLM_CACHE_ROOT between starts.",
    ),
    "key_changed": _Reason(
        "the cache has saved models, but under other keys",
        "Compare the key's parts with those of a start that filled the cache. environment is the VLLM_* variables, "
        "config the model and flags, compiler torch and the device, and code vLLM's version and the model's class.",
    ),
    "not_saved": _Reason(
        "an earlier start compiled under the same key, but saved no model for this rank",
        "See in that start's log whether it ended while compiling, or says 'unable to save'.",
    ),
    "source_changed": _Reason(
        "a saved model was found, but a source file that it traced has changed",
        "Fill the cache from the image that will use it.",
    ),
    "load_failed": _Reason(
        "a saved model was found under the right key, and could not be loaded",
        "The cache was kept, and its key has not changed. vLLM saves the model again, which mends a damaged file. "
        "If the next start has the same error, this build cannot load what it saves: report that to its makers.",
    ),
    "guard_failed": _Reason(
        "the cache has the graph, but for other ranges of sizes",
        "Fill the cache with the sizes that this start used.",
    ),
}
_FOLDERS = {"triton": "TRITON_CACHE_DIR", "tilelang": "TILELANG_CACHE_DIR", "flashinfer": "~/.cache/flashinfer"}
_TORCH_FOLDERS = "TORCHINDUCTOR_CACHE_DIR (in vLLM: VLLM_CACHE_ROOT)"


def cache_misses(recorded: Recorded) -> Finding | None:
    asked = [each for each in recorded.compiles if each.attributes.text(attr.COMPILE_CACHE)]
    missed = [each for each in asked if each.attributes[attr.COMPILE_CACHE] == "miss"]
    if not missed:
        return None
    by_reason: defaultdict[str, list[Span]] = defaultdict(list)
    for each in missed:
        by_reason[each.attributes.text(attr.CACHE_MISS_REASON) or ""].append(each)
    name, costliest = max(by_reason.items(), key=lambda item: compiles.elapsed(item[1]))
    reason, seconds = _REASONS.get(name), compiles.elapsed(missed)
    # A load that fails and the compile that follows it are one miss.
    count = sum(not _is_load(each) for each in missed) or len(missed)
    total = count + len(asked) - len(missed)
    which = counted(count, "compile") if count == total else f"{count:,} of {counted(total, 'compile')}"
    why = f": {'for the most part, ' * (len(by_reason) > 1)}{reason.words}" if reason else ""
    return Finding(
        "compile-cache-miss",
        "note",
        f"{which} missed the compile cache and took {duration(seconds)}{why}.",
        list(_evidence(missed)),
        reason.advice if reason else _with_no_reason(costliest),
        count,
        seconds,
    )


def _is_load(compile: Span) -> bool:
    return compile.attributes.text(attr.COMPILE_KIND) == "aot_load"


def _evidence(missed: list[Span]) -> Iterator[str]:
    slowest = sorted(missed, key=lambda each: -each.seconds)[:MAX_LISTED]
    for each in slowest:
        line = f"{duration(each.seconds)} {'to try to load' if _is_load(each) else 'for'} "
        line += shortened(compiles.subject(each))
        if not _is_load(each) and (key := each.attributes.text(attr.CACHE_KEY)):
            parts = ", ".join(each.attributes.texts(attr.CACHE_KEY_PARTS))
            line += f", under key {key[:KEY_CHARACTERS]}" + (f" ({shortened(parts, 200)})" if parts else "")
        yield f"{line}."
    for error in filter(None, dict.fromkeys(each.attributes.text(attr.CACHE_ERROR) for each in slowest)):
        yield f"Loading raised {shortened(error, 200)}"


def _with_no_reason(missed: list[Span]) -> str:
    if any(map(_is_load, missed)):
        return "A saved model was found and not used, so the cache was kept. The engine's log says why."
    kinds = (each.attributes.text(attr.COMPILE_KIND) or "" for each in missed)
    folders = ", ".join(dict.fromkeys(_FOLDERS.get(kind, _TORCH_FOLDERS) for kind in kinds))
    advice = f"A first start always misses. If this was not one, keep {folders} between starts."
    if any(attr.CACHE_KEY in each.attributes for each in missed):
        advice += " If that is done, compare the keys with those of an earlier start."
    return advice

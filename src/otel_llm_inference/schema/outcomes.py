"""How a request's end is judged. The reporter counts by these rules, and a report applies them to spans."""

from collections.abc import Iterable, Mapping
from itertools import repeat

from otel_llm_inference.schema.parts import IN_SERVER, ON_ITS_TOKENS, PARTS, THREAD_WAITS

UNAUTHORISED = frozenset({401, 403, 407})
_ZEROS = repeat(0)
STOPPED = "KeyboardInterrupt"  # the error of a start-up that Ctrl-C or SIGTERM has ended
_OVERLOADED = "408", "429"
MIN_PATIENCE_SECONDS = 0.2
MAX_PARTIAL_BLOCK = 128  # tokens; some connectors send only whole blocks
MIN_SHARE = 0.25  # of a request's own time
LONG_PROMPT_FACTOR = 4  # times the prompt of the request that it held up
RUNAWAY_TOKENS = 2048  # or half the context. A shorter answer that reaches the limit was only cut off
_CONTEXT_SLACK = 2  # tokens, which SGLang keeps free
# Each kind of long wait, with its parts and the seconds from which it counts.
WAITS = {
    "queueing": (tuple(part for part in PARTS if part.startswith("queue.")), 5),
    "interference": (("interference",), 1),
    "server": (("server",), 5),
    "preprocessing": (THREAD_WAITS, 1),
}


def is_clients_fault(error_type: str) -> bool:
    """Whether an `error.type` is the HTTP status of a bad request."""
    return error_type.isdecimal() and error_type.startswith("4") and error_type not in _OVERLOADED


def was_abandoned(
    seconds: float, parts: Mapping[str, float], output_tokens: int | None, is_unstreamed: bool, lag_before: float = 0
) -> bool:
    """Whether an aborted request never left the server, had waited for most of its time, or had nothing to read.

    Its client may also have waited through `lag_before`, for which the server was held up before it read the request.
    """
    if (places := {part for part, spent in parts.items() if spent}) and places.issubset(IN_SERVER):
        return True
    seconds += lag_before
    if seconds < MIN_PATIENCE_SECONDS:
        return False
    own = sum(parts.get(each, 0) for each in ON_ITS_TOKENS)
    return is_unstreamed or (own < seconds / 2 if parts else not output_tokens)


def waited(kind: str, parts: Mapping[str, float]) -> float:
    return sum(map(parts.get, WAITS[kind][0], _ZEROS))


def is_long_wait(kind: str, waited: float, seconds: float) -> bool:
    return waited >= max(WAITS[kind][1], seconds * MIN_SHARE)


def is_by_long_prompts(
    kind: str, parts: Mapping[str, float], input_tokens: int | None, delays: Iterable[tuple[str, float, int | None]]
) -> bool:
    """Whether far longer prompts caused most of a wait. A delay is a part, its seconds and the culprit's prompt."""
    if kind not in WAITS:
        return False
    due = (
        seconds for part, seconds, tokens in delays if part in WAITS[kind][0] and is_long_prompt(tokens, input_tokens)
    )
    return sum(due) > waited(kind, parts) / 2


def is_long_prompt(culprit_tokens: int | None, victim_tokens: int | None) -> bool:
    return (culprit_tokens or 0) >= LONG_PROMPT_FACTOR * (victim_tokens or 1)


def has_failed_transfer(recomputed_tokens: int | None, input_tokens: int | None, preemptions: int | None) -> bool:
    """Whether a decode node computed most of the prompt again."""
    return not preemptions and (recomputed_tokens or 0) > max(MAX_PARTIAL_BLOCK, (input_tokens or 0) / 2)


def context_limit(settings: Mapping[str, object]) -> int | None:
    """The most tokens that a prompt and its answer can have together, by an engine's settings."""
    limit = str(settings.get("max_model_len") or settings.get("max_req_len"))
    return int(limit) if limit.isdecimal() and len(limit) < 19 else None


def has_run_away(input_tokens: int, output_tokens: int, limit: int) -> bool:
    """For an answer that ended for its length, and that was free to stop sooner."""
    return input_tokens + output_tokens >= limit - _CONTEXT_SLACK and output_tokens >= min(RUNAWAY_TOKENS, limit / 2)


def time_per_output_token(seconds: float, time_to_first_token: float | None, output_tokens: int | None) -> float | None:
    if time_to_first_token is None or output_tokens is None or output_tokens < 2:
        return None
    return max(0, seconds - time_to_first_token) / (output_tokens - 1)

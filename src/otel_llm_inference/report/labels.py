"""The words that the commands print in place of the signals' own names, such as `queue.kv_blocks`."""

from collections.abc import Mapping

from otel_llm_inference.schema import parts
from otel_llm_inference.text import share

# Each follows an amount of many requests' time. `parts.PARTS` speaks of one request.
PARTS = parts.PARTS | {
    "queue.grammar": "waiting for a grammar to compile",
    "prefill": "in their own prefill",
    "decode": "in their own decode",
    "interference": "held up by other requests (estimated)",
    "preempted": "preempted",
    "slowdown": "in a slowdown of the engine (estimated)",
    "media_wait": "waiting for a thread to load or preprocess media",
}
# Each follows a share of the time of the engine's loop.
ACTIVITIES = {
    "device_wait": "waiting for the device",
    "launching": "in calls to the workers",
    "scheduling": "scheduling",
    "outputs": "handling outputs",
    "other": "on other work",
}
# Each follows a share of the prompt tokens.
HITS = {"device": "in the KV cache", "host": "in CPU offload", "external": "in an external KV store"}
MISSES = {
    "new": "were new",
    "evicted": "had been evicted",
    "partial_block": "were in a prompt's last block",
    "in_flight": "were still being computed for another request",
    "reset": "had been lost in a reset of the cache",
    "other": "missed for another reason",
    "diverged": "came after an early change in a repeated prompt (estimated)",
    "other_engine": "were cached on another engine or rank",
    "large_block": "were shared but did not fill a block (estimated)",
    "state_not_kept": "had no Mamba state kept",
    "window_not_kept": "had no sliding window kept",
}
# What a queued request waits for. These are short, because they fill a column.
WAITS = {
    "kv_blocks": "KV blocks",
    "batch_slots": "a batch slot",
    "token_budget": "token budget",
    "grammar": "its grammar",
    "lora": "a LoRA slot",
    "kv_transfer": "a KV transfer",
    "other": "its turn",
}


def shares(amounts: Mapping[str, float], words: Mapping[str, str], whole: float, most: int | None = None) -> str:
    """Each amount's share of the whole with its words, the largest first. Those under 0.5% are left out."""
    ranked = [each for each in parts.largest_first(amounts) if each[1] >= whole / 200 > 0]
    return ", ".join(f"{share(amount, whole)} {words.get(name, name)}" for name, amount in ranked[:most])


def time_by_part(seconds: Mapping[str, float], most: int | None = None) -> str:
    return shares(seconds, PARTS, sum(seconds.values()), most)

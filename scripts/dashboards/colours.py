"""The colours that mean the same on every dashboard.

Left to itself, Grafana takes a series' colour from a hash of its name. That gives neighbours in a stack the same
colour and makes harmless things red, so each value of an attribute with fixed values has its colour here.
"""

from collections.abc import Mapping

from otel_llm_inference.schema import attr, registry

# Blue is the device at work and purple the CPU. Green is room to spare, orange is waiting or waste, red is harm.
GPU, CPU, ROOM, WASTE, HARM, REST = "blue", "purple", "green", "orange", "red", "#8e8e8e"
_BROWN, _TEAL = "#a0642d", "#3ab5b0"

_BY_NAME = {
    **dict.fromkeys(("device", "to device", "active", "running", "used", "decode", "all", "p50"), GPU),
    **dict.fromkeys(("host", "CPU tier", "to CPU tier", "swapped", "swap"), CPU),
    **dict.fromkeys(("cached", "prefill", "p99", "p5"), "super-light-blue"),
    **dict.fromkeys(("waiting", "unused", "padding", "unread"), WASTE),
    **dict.fromkeys(("serving", "missed", "recompute", "failed"), HARM),
    **dict.fromkeys(("reserved", "warmup"), REST),
    "external": _TEAL,
    "free": ROOM,
    "p95": "light-blue",
}

_BY_ATTRIBUTE = {
    attr.ACTIVITY: {
        "scheduling": "dark-purple",
        "launching": CPU,
        "device_wait": GPU,
        "outputs": "super-light-purple",
        "other": REST,
        "idle": ROOM,
    },
    attr.GAP_REACH: {"near": WASTE, "beyond": HARM},
    attr.MISS_CAUSE: {
        "new": REST,
        "evicted": HARM,
        "partial_block": "text",
        "in_flight": "super-light-orange",
        "reset": "super-light-red",
        "other": _TEAL,
        "diverged": WASTE,
        "other_engine": "yellow",
        "large_block": _BROWN,
        "state_not_kept": "dark-orange",
        "window_not_kept": "super-light-yellow",
    },
    attr.OUTPUT_FAULT: {"runaway": WASTE, "corrupted": HARM},
    attr.PART: {
        "server": CPU,
        "queue.kv_blocks": WASTE,
        "queue.batch_slots": "yellow",
        "queue.token_budget": "super-light-orange",
        "queue.grammar": "dark-yellow",
        "queue.lora": "super-light-yellow",
        "queue.kv_transfer": _BROWN,
        "queue.other": REST,
        "prefill": "super-light-blue",
        "decode": GPU,
        "interference": "dark-orange",
        "preempted": "dark-red",
        "compile": HARM,
        "slowdown": "super-light-red",
        "tokenizer_wait": "super-light-purple",
        "media_wait": "dark-purple",
    },
    attr.SERVER_ACTIVITY: {
        "chat_template": "super-light-purple",
        "tokenize": CPU,
        "media_load": _TEAL,
        "media_preprocess": "dark-purple",
        "detokenize": REST,
    },
    attr.SLOWDOWN_CAUSE: {
        "compile": HARM,
        "gc": "yellow",
        "cpu_throttled": "dark-orange",
        "cpu_contention": "super-light-orange",
        "gil": "super-light-purple",
        "host": CPU,
        "device": GPU,
        "other_rank": _TEAL,
        "server": _BROWN,
        "unknown": REST,
    },
}


def named(*names: str) -> Mapping[str, str]:
    return {name: _BY_NAME[name] for name in names}


def of_values(attribute: str) -> Mapping[str, str]:
    """A new value in the schema fails here until it has a colour."""
    return {value: _BY_ATTRIBUTE[attribute][value] for value in registry.ATTRIBUTES[attribute].values}

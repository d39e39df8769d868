"""Metrics. All but our own health also carry the engine's attributes."""

from otel_llm_inference.schema import attr
from otel_llm_inference.schema.registry import Metric, metric


def _doubling(first: float, count: int) -> tuple[float, ...]:
    return tuple(first * 2**power for power in range(count))


_STEP_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5, 10, 60)
_SLOW_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_GEN_AI = (attr.OPERATION, attr.PROVIDER)

KV_USAGE = metric(
    "kv_cache.usage",
    "up-down counter",
    "{block}",
    "Blocks by state. The states sum to the limit; a shared block counts once.",
    attr.TIER,
    attr.KV_STATE,
)
KV_LIMIT = metric("kv_cache.limit", "up-down counter", "{block}", "Blocks in the pool.", attr.TIER)
KV_MEMORY_USAGE = metric(
    "kv_cache.memory.usage", "up-down counter", "By", "Bytes by state, over all ranks.", attr.TIER, attr.KV_STATE
)
KV_MEMORY_LIMIT = metric("kv_cache.memory.limit", "up-down counter", "By", "Bytes in the pool.", attr.TIER)
KV_FILL = metric("kv_cache.fill", "gauge", "1", "Share of the active blocks' token slots that are in use.", attr.TIER)
KV_REQUEST_USAGE = metric(
    "kv_cache.request.usage",
    "gauge",
    "{block}",
    "Blocks of the largest live holders, and of the rest as `other`.",
    attr.TIER,
    attr.REQUEST_ID,
    needs_producer=True,
)
KV_SHARED = metric(
    "kv_cache.shared",
    "up-down counter",
    "{block}",
    "Device blocks that live requests share, counted for each holder.",
)
KV_REQUEST_PEAK = metric(
    "kv_cache.request.peak",
    "histogram",
    "{block}",
    "Most blocks that a finished request held.",
    attr.TIER,
    buckets=(0, *_doubling(1, 16)),
)
KV_RETAINED = metric(
    "kv_cache.retained", "up-down counter", "{block}", "Device blocks still held by requests that have finished."
)
KV_RETAINED_AGE = metric(
    "kv_cache.retained.age",
    "gauge",
    "s",
    "The longest that a block has been held past its request's end, or its connector's lease.",
)
KV_EXPIRED_LEASES = metric(
    "kv_cache.expired_leases", "counter", "{request}", "Prefills whose blocks no decode node read in time."
)
KV_IO = metric("kv_cache.io", "counter", "{block}", "Blocks that workers were told to copy.", attr.DIRECTION)
PREEMPTIONS = metric("preemptions", "counter", "{preemption}", "Requests preempted.", attr.PREEMPTION_MODE)

COMPILES = metric(
    "compiles",
    "counter",
    "{compile}",
    "Compilations, on every rank. Those after warm-up start at 0.",
    attr.STAGE,
    attr.COMPILE_KIND,
)
COMPILE_DURATION = metric(
    "compile.duration",
    "histogram",
    "s",
    "Time of each compilation.",
    attr.STAGE,
    attr.COMPILE_KIND,
    buckets=_SLOW_SECONDS,
)
COMPILE_AGE = metric("compile.age", "gauge", "s", "Age of the oldest compile that is still running.", attr.STAGE)
EAGER_FALLBACK = metric(
    "compile.eager_fallback",
    "gauge",
    "{function}",
    "1, for good, for each function that has hit Dynamo's recompile limit.",
    attr.FUNCTION,
)
BUCKETS = metric("buckets", "gauge", "{bucket}", "Buckets by state.", attr.BUCKET_FAMILY, attr.BUCKET_STATE)
BUCKET_USES = metric(
    "bucket.uses",
    "counter",
    "{call}",
    "Forward calls in each bucket, `warmed` or `missed`.",
    attr.BUCKET_FAMILY,
    attr.BUCKET_STATE,
    attr.BUCKET_SHAPE,
)
BUCKET_UNUSED_TIME = metric(
    "bucket.unused_time",
    "gauge",
    "s",
    "Warm-up time of each bucket that serving has not used.",
    attr.BUCKET_FAMILY,
    attr.BUCKET_SHAPE,
)
GAP_STEPS = metric(
    "warmup.gap.steps",
    "counter",
    "{step}",
    "Steps whose decoding came near a gap in warm-up, or fell in it.",
    attr.BUCKET_FAMILY,
    attr.GAP,
    attr.GAP_REACH,
)
WARMUP_DURATION = metric(
    "warmup.duration",
    "histogram",
    "s",
    "Time in each warm-up phase, less the phases inside it. With no `phase`: the rest of warm-up.",
    attr.PHASE,
    buckets=_SLOW_SECONDS,
)

ENGINE_TIME = metric("engine.time", "counter", "s", "The engine loop's wall time, by activity.", attr.ACTIVITY)
STEP_DURATION = metric(
    "step.duration",
    "histogram",
    "s",
    "Time from when a step could start until its result arrived.",
    buckets=_STEP_SECONDS,
)
STEP_DEVICE_TIME = metric(
    "step.device_time",
    "histogram",
    "s",
    "Time between CUDA events round a sample of steps, with `OTEL_LLM_INFERENCE_DEVICE_TIMING`.",
    attr.RANK,
    buckets=_STEP_SECONDS,
)
STEP_FAILURES = metric("step.failures", "counter", "{step}", "Steps that raised.", attr.ERROR_TYPE)
STEP_RANK_TIME = metric("step.rank_time", "counter", "s", "Each rank's host time in steps, on every host.", attr.RANK)
STEP_REQUESTS = metric("step.requests", "histogram", "{request}", "Requests in each step.", buckets=_doubling(1, 12))
STEP_TOKENS = metric("step.tokens", "counter", "{token}", "Tokens computed, as prefill or decode.", attr.PHASE)
PADDING_TOKENS = metric(
    "step.padding_tokens", "counter", "{token}", "Tokens computed for padding alone.", attr.BUCKET_FAMILY
)
STEPS_WITHOUT_GRAPH = metric("step.without_graph", "counter", "{step}", "Steps that fitted no CUDA graph.")
REQUEST_ACTIVE = metric(
    "request.active", "up-down counter", "{request}", "Requests in the scheduler.", attr.REQUEST_STATE
)
TOKENS = metric("tokens", "counter", "{token}", "Tokens of all requests, sampled or not.", attr.TOKEN_TYPE)
DRAFT_TOKENS = metric(
    "speculation.tokens", "counter", "{token}", "Speculative tokens, as the engine counts them.", attr.DRAFT_STATE
)
DECODE_TIME = metric(
    "speculation.decode_time",
    "counter",
    "s",
    "Requests' decoding time by the cost model, with speculation and without. It grows every 10 s.",
    attr.SPECULATION_MODE,
)
FAULTY_OUTPUTS = metric(
    "request.faulty_outputs", "counter", "{request}", "Answers that ran away or were corrupted.", attr.OUTPUT_FAULT
)
INTER_TOKEN_LATENCY = metric(
    "inter_token_latency",
    "histogram",
    "s",
    "ITL: time from one output of a request to its next.",
    buckets=_STEP_SECONDS,
    needs_producer=True,
)
REQUEST_DURATION = metric(
    "gen_ai.server.request.duration",
    "histogram",
    "s",
    "Time from a request's arrival to its end.",
    *_GEN_AI,
    attr.ERROR_TYPE,
    buckets=_doubling(0.01, 14),
)
TIME_TO_FIRST_TOKEN = metric(
    "gen_ai.server.time_to_first_token",
    "histogram",
    "s",
    "TTFT: time from a request's arrival to its first token.",
    *_GEN_AI,
    buckets=(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
)
TIME_PER_OUTPUT_TOKEN = metric(
    "gen_ai.server.time_per_output_token",
    "histogram",
    "s",
    "TPOT: a successful request's mean time for each token after the first.",
    *_GEN_AI,
    buckets=(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
FINE_TIME_PER_OUTPUT_TOKEN = metric(
    "time_per_output_token",
    "histogram",
    "s",
    "TPOT in buckets of 1 ms up to 20 ms. The standard ones begin at 10 ms.",
    buckets=(*(ms / 1000 for ms in range(1, 21)), 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.5, 1, 2.5),
)
REQUEST_LATENCY = metric(
    "request.latency",
    "histogram",
    "s",
    "The latencies of each request that ended without an error, as its span would give them. Objectives use it.",
    attr.LATENCY_KIND,
    attr.OUTCOME,
    buckets=(
        *(0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75),
        *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300),
    ),
)
REQUEST_SETBACKS = metric(
    "request.setbacks", "counter", "{request}", "Requests that had a setback.", attr.SETBACK, attr.BY_LONG_PROMPTS
)
FIRST_ARRIVAL = metric(
    "request.first_arrival", "gauge", "s", "Unix time, less `clock.step`, at which the first ended request arrived."
)
LAST_END = metric("request.last_end", "gauge", "s", "Unix time, less `clock.step`, at which the last request ended.")
SERVER_TIME = metric(
    "server.time", "counter", "s", "The API server's own work. Requests' times can overlap.", attr.SERVER_ACTIVITY
)
LOOP_LAG = metric(
    "server.event_loop.lag",
    "histogram",
    "s",
    "How late a timer on the API server's event loop fires, 10 times a second.",
    buckets=(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60),
)

UNSEEN_FRONT_END = metric(
    "engine.unseen_front_end", "gauge", "{server}", "1 if it serves clients through such a server.", attr.FRONT_END
)
ENGINE_ROLE = metric(
    "engine.role", "gauge", "{role}", "1 for each role that it is set up for, or has played.", attr.ENGINE_ROLE
)
PREFILL_HALF_DURATION = metric(
    "request.prefill_half.duration",
    "histogram",
    "s",
    "A request's time on a prefill node. Only the decode node counts it in `gen_ai.server.*`.",
    buckets=_SLOW_SECONDS,
)
KV_HITS = metric("kv_cache.hits", "counter", "{token}", "Prompt tokens that were cached.", attr.HIT_SOURCE)
KV_MISSES = metric(
    "kv_cache.misses", "counter", "{token}", "Prompt tokens that were not cached, by cause.", attr.MISS_CAUSE
)
KV_PROJECTED_HITS = metric(
    "kv_cache.projected_hits",
    "counter",
    "{token}",
    "Prompt tokens that a KV pool of that size would have had.",
    attr.CAPACITY_FACTOR,
)
KV_EVICTIONS = metric("kv_cache.evictions", "counter", "{block}", "Cached KV blocks that were given to other tokens.")
KV_EVICTION_IDLE = metric(
    "kv_cache.eviction.idle_time",
    "histogram",
    "s",
    "How long each evicted block had gone unused.",
    buckets=(0.1, 1, 3, 10, 30, 100, 300, 1000, 3600),
    needs_producer=True,
)
REQUEST_TIME = metric("request.time", "counter", "s", "The time of requests that have ended, by part.", attr.PART)
WASTE_TIME = metric(
    "request.waste_time",
    "counter",
    "s",
    "Time that ended requests lost to how the engine is set up or called. A kind appears once it has happened.",
    attr.WASTE_KIND,
)
REPEATED_TOKENS = metric(
    "step.repeated_tokens",
    "counter",
    "{token}",
    "Of `step.tokens`, those that `generate()` computed again for want of a KV cache.",
    attr.USES_CACHE,
)


def _by_tenant(name: str, unit: str, description: str, *attributes: str) -> Metric:
    return metric(f"tenant.{name}", "counter", unit, description, attr.TENANT, *attributes)


MAX_NAMED_TENANTS = 10  # of one engine
TENANT_REQUESTS = _by_tenant("requests", "{request}", "A tenant's requests that have ended, in any way.")
TENANT_TOKENS = _by_tenant("tokens", "{token}", "Input and output tokens of its requests.", attr.TOKEN_TYPE)
TENANT_BLOCK_SECONDS = _by_tenant("block_seconds", "{block_second}", "KV blocks that they held, times for how long.")
TENANT_STEP_TIME = _by_tenant(
    "step_time", "s", "Their share of steps: their own prefills, and an equal part of the rest."
)
TENANT_TIME_LOST = _by_tenant("time_lost", "s", "Their time outside `server`, `prefill` and `decode`.")
TENANT_TIME_CAUSED = _by_tenant(
    "time_caused", "s", "The delay that they caused, summed over all other requests.", attr.DELAY_KIND
)
BY_TENANT = (
    TENANT_REQUESTS,
    TENANT_TOKENS,
    TENANT_BLOCK_SECONDS,
    TENANT_STEP_TIME,
    TENANT_TIME_LOST,
    TENANT_TIME_CAUSED,
)

SLOWDOWN_TIME = metric(
    "slowdown.lost_time", "counter", "s", "Time lost in slowdowns that have ended. Starts at 0.", attr.SLOWDOWN_CAUSE
)
STALLS = metric(
    "stalls",
    "counter",
    "{stall}",
    "Times that the engine or its API server was stuck. The engine's kinds start at 0.",
    attr.STALL_KIND,
)
CRASHES = metric("crashes", "counter", "{crash}", "Times that the engine died at work. Starts at 0.")
STALL_AGE = metric(
    "stall.age", "gauge", "s", "How long the engine or its API server has been stuck; 0 when neither is."
)

DUMP_TIME = metric("input_dump.time", "counter", "s", "Time that the input dump has taken on the engine's thread.")
HOOK_STATUS = metric("hook.status", "gauge", "{hook}", "1 for each hook, by state.", attr.HOOK_NAME, attr.HOOK_STATE)
DROPPED = metric("dropped", "counter", "{item}", "What we lost or left out. Starts at 0.", attr.DROP_REASON)
SPANS = metric("spans", "counter", "{span}", "Spans queued for export. Those not counted as dropped should arrive.")
END_MARK = metric("end_mark", "gauge", "{mark}", "1 in the last export after an orderly end, and else 0.", attr.END_OF)
CLOCK_STEP = metric(
    "clock.step",
    "gauge",
    "s",
    "How far the wall clock has stepped since the reporter started. Absent if it has not.",
    needs_producer=True,
)
EXIT_CODE = metric("command.exit_code", "gauge", "{code}", "Only in a recording: how `run`'s command ended.")

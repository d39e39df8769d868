"""Spans. Each may also carry the engine's attributes and `error.type`."""

from otel_llm_inference.schema import attr
from otel_llm_inference.schema.registry import span

_WHERE = (attr.PID, attr.RANK)
_TASK = (attr.ROLE, *attr.WAITS)
_BATCH = (attr.BATCH_SIZE, attr.BATCH_TOKENS)
_IDS = (attr.REQUEST_IDS, attr.REQUEST_IDS_OMITTED)
_PREEMPTION = (
    attr.STEP_NUMBER,
    attr.PREEMPTION_MODE,
    attr.PREEMPTION_CAUSE,
    attr.BLOCKS_RELEASED,
    attr.TOKENS_LOST,
    attr.LARGEST_HOLDER,
    attr.LARGEST_HOLDER_BLOCKS,
)

STARTUP = span(
    "startup",
    "Root of one trace, from process start until the engine is ready. If it fails, it has the first real error of any "
    "process, and says which. Its waits are those outside the other spans.",
    attr.ENGINE_VERSION,
    attr.ENGINE_SETTINGS,
    attr.SILENT_RANKS,
    attr.REMOTE_RANKS,
    *_WHERE,
    *_TASK,
    attr.STACKTRACE,
    attr.STARTUP_CAUSED_BY,
)
IMPORTS = span(
    "imports",
    "A process imports torch and the engine.",
    attr.PID,
    attr.ROLE,
    attr.IMPORTS_CPU_SECONDS,
    attr.IMPORTS_CPU_WAIT_SECONDS,
    attr.IMPORTS_WITHOUT_BYTECODE,
)
ENGINE_CONFIG = span("engine.config", "The engine inspects the model and builds its configuration.", attr.PID, *_TASK)
WORKER_INIT = span("worker.init", "A worker's code is imported and the worker is built.", *_WHERE, *_TASK)
DEVICE_INIT = span("device.init", "A worker sets up its device and joins the other ranks.", *_WHERE, *_TASK)
MODEL_LOAD = span("model.load", "A worker loads the model.", *_WHERE, *_TASK)
KV_CACHE_INIT = span(
    "kv_cache.init",
    "A worker allocates or resizes its KV cache.",
    *_WHERE,
    *_TASK,
    attr.KV_BLOCKS,
    attr.KV_BLOCK_SIZE,
    attr.KV_GROUPS,
    attr.KV_TENSORS,
    attr.KV_BYTES,
    attr.KV_AVAILABLE_BYTES,
    attr.KV_LAYOUT,
    attr.KV_LAYOUT_SOURCE,
    attr.HOST_BLOCKS,
)
SCHEDULER_INIT = span(
    "scheduler.init",
    "The scheduler and its block pools are built.",
    attr.PID,
    attr.RANK,
    *_TASK,
    attr.KV_IS_HYBRID,
    attr.HOST_TIER,
    attr.HOST_TIER_ABSENT,
    attr.HOST_BLOCKS,
)
WARMUP = span("warmup", "A worker warms up its model, or wakes from sleep.", *_WHERE, *_TASK, attr.WARMUP_GAPS)
WARMUP_PHASE = span(
    "warmup.phase",
    "One part of warm-up. Phases can nest.",
    *_WHERE,
    *_TASK,
    attr.PHASE,
    *_BATCH,
    attr.BUCKET_FAMILY,
    attr.BUCKET_SHAPE,
    attr.WARMUP_GAPS,
)
_COMPILE = (
    *_WHERE,
    attr.STAGE,
    attr.COMPILE_KIND,
    attr.COMPILE_SUMMARY,
    attr.COMPILE_BACKEND,
    attr.COMPILE_ID,
    attr.COMPILE_INPUTS,
    attr.COMPILE_REASON,
    attr.COMPILE_GUARD,
    attr.COMPILE_CHANGES,
    attr.COMPILE_CACHE,
    attr.CACHE_KEY,
    attr.CACHE_KEY_PARTS,
    attr.CACHE_MISS_REASON,
    attr.CACHE_ERROR,
    attr.COMPILE_OUTCOME,
    attr.COMPILE_LIMIT,
    attr.GRAPH_BREAKS,
    attr.NEAREST,
    attr.MISS_DIMENSION,
    attr.MISS_SIZE,
    attr.MISS_WARMED_SIZES,
    attr.MISS_BEYOND_LARGEST,
    attr.FUNCTION,
    attr.FILE,
    attr.LINE,
    attr.STACKTRACE,
    attr.STEP_NUMBER,
    *_IDS,
    attr.REQUESTS_BEHIND,
    *_BATCH,
    attr.PADDED_SIZE,
    attr.BLOCK_REFERENCES,
    attr.DISTINCT_BLOCKS,
    attr.PADDING_BLOCKS,
    attr.RECENT_PREEMPTIONS,
    attr.STEPS_SINCE_PREEMPTION,
    attr.SIZE_BEFORE_PREEMPTION,
    *attr.WAITS,
)
COMPILE = span(
    "compile",
    "One compilation: in the start-up trace, or under the step that it held up. Links to recent preemptions.",
    *_COMPILE,
)
COMPILE_RUNNING = span("compile.running", "Sent once a compile has run for 5 s, with what is known so far.", *_COMPILE)
COMPILE_DYNAMO = span("compile.dynamo", "A stretch of a compile spent tracing and building guards.")
COMPILE_AOT_AUTOGRAD = span("compile.aot_autograd", "A stretch spent in AOTAutograd, or in looking up its cache.")
COMPILE_BACKEND = span("compile.backend", "A stretch spent in the backend. The three kinds add up to the compile.")
STEP = span(
    "step",
    "One forward pass, from when it could start until its result arrived. Root of its own trace.",
    attr.STEP_NUMBER,
    attr.STEP_KEPT,
    attr.ACTIVE_BLOCKS,
    *_BATCH,
    attr.PREFILL_TOKENS,
    attr.DECODE_TOKENS,
    attr.PADDED_SIZE,
    attr.PADDING_TOKENS,
    attr.COMPILE_COUNT,
    attr.STEP_RANKS,
    attr.RANK_SECONDS,
    attr.SLOWEST_RANK,
    *_IDS,
)
STEP_RANK = span(
    "step.rank",
    "A slow or failed part of a step, on a host other than the scheduler's. Under the step, if that was kept.",
    *_WHERE,
    attr.STEP_NUMBER,
    attr.STEP_KEPT,
)
PREEMPTION = span(
    "preemption",
    "The moment of a preemption, under its step. Kept whether or not the request is sampled, up to 200 a second.",
    attr.REQUEST_ID,
    *_PREEMPTION,
)
REQUEST = span(
    "request",
    "One sequence from its receipt to its last output, in its caller's trace or its own.",
    attr.REQUEST_ID,
    attr.RESPONSE_ID,
    attr.OPERATION,
    attr.PROVIDER,
    attr.MAX_TOKENS,
    attr.IGNORES_EOS,
    attr.PRIORITY,
    attr.FINISH_REASONS,
    attr.INPUT_TOKENS,
    attr.OUTPUT_TOKENS,
    attr.ACCEPTED_TOKENS,
    attr.CACHED_TOKENS,
    attr.PREFIX_TOKENS,
    attr.PREFIX_ID,
    attr.RESUMED_TOKENS,
    attr.RECOMPUTED_TOKENS,
    attr.PREEMPTIONS,
    attr.COMPILE_WAIT_SECONDS,
    attr.ENGINE_ROLE,
    attr.PREFILL_ID,
    attr.TRANSFERRED_TOKENS,
    attr.TRANSFERRED_BYTES,
    attr.LOADED_TOKENS,
    *attr.MISSED_TOKENS.values(),
    *attr.TIME_IN.values(),
    attr.DELAYED_BY_IDS,
    attr.DELAYED_BY_PARTS,
    attr.DELAYED_BY_SECONDS,
    attr.DELAYED_BY_OTHER_SECONDS,
    attr.DELAYED_BY_SEQUENCES,
    attr.DELAYED_BY_RESPONSES,
    attr.DELAYED_BY_TENANTS,
    attr.DELAYED_BY_WORK,
    attr.DELAYED_BY_RANKS,
    attr.BY_TENANT_NAMES,
    attr.BY_TENANT_PARTS,
    attr.BY_TENANT_SECONDS,
    attr.BY_TENANT_OTHER_SECONDS,
    attr.OWN_CALL_SECONDS,
    attr.LOWER_PRIORITY_SECONDS,
    attr.STEP_SECONDS,
    *attr.CAUSED.values(),
    attr.EXPLANATION,
    attr.TENANT,
    attr.LORA,
    attr.TIME_TO_FIRST_TOKEN,
    attr.ENGINE_TIME_TO_FIRST_TOKEN,
    attr.ENGINE_SECONDS,
    attr.HTTP_SECONDS,
    attr.TEMPLATE_SECONDS,
    attr.TOKENIZE_SECONDS,
    attr.LAG_BEFORE_SECONDS,
    attr.IS_STREAMED,
    attr.FIRST_STEP,
    attr.LAST_STEP,
    attr.DEVICE_BLOCKS_PEAK,
    attr.DEVICE_BYTES_PEAK,
    attr.SHARED_BLOCKS_PEAK,
    attr.HOST_BLOCKS_PEAK,
    attr.HOST_BYTES_PEAK,
    attr.BLOCK_SECONDS,
    attr.TIMELINE_SECONDS,
    attr.TIMELINE_DEVICE,
    attr.TIMELINE_SHARED,
    attr.TIMELINE_HOST,
    attr.INCOMPLETE,
)
REQUEST_QUEUE = span("request.queue", "From being sent to the engine until it is first scheduled.")
REQUEST_PREFILL = span("request.prefill", "From being scheduled until a token comes out.", attr.STEP_NUMBER)
REQUEST_DECODE = span("request.decode", "From that token until the request ends or is preempted.")
REQUEST_PREEMPTED = span("request.preempted", "From a preemption until it is scheduled again.", *_PREEMPTION)
REQUEST_KV_TRANSFER = span("request.kv_transfer", "On a decode node: while it waited, its KV cache was fetched.")
REQUEST_KV_LEASE = span(
    "request.kv_lease",
    "After its end, a connector kept its blocks for another node.",
    attr.KV_BLOCKS,
    attr.LEASE_EXPIRED,
)
REQUEST_COMPILE_WAIT = span(
    "request.compile_wait",
    "A step's compiles, from the first to the last, with links to them. It overlaps prefill or decode.",
    attr.STEP_NUMBER,
    attr.COMPILE_COUNT,
)
_INCIDENT = (
    attr.STEP_NUMBER,
    *_BATCH,
    *_IDS,
    attr.PROMPT_LENGTHS,
    attr.OUTPUT_LENGTHS,
    attr.HELD_BLOCKS,
    attr.RANKS_NOT_RETURNED,
    attr.BLACKBOX_PATH,
)
STALL = span(
    "stall",
    "The engine or its API server makes no progress. Sent while it is still stuck.",
    attr.STALL_KIND,
    attr.STALL_RECOVERED,
    *_INCIDENT,
    attr.REQUEST_ID,
    attr.BLOCKS_NEEDED,
    attr.BLOCKS_FREE,
    attr.BLOCKS_RETAINED,
    attr.WAITING_FOR,
    attr.PID,
    attr.FUNCTION,
    attr.FILE,
    attr.LINE,
    attr.STACKTRACE,
)
SLOWDOWN = span(
    "slowdown",
    "A run of steps that took longer than their workload explains, or one long pause. `step.number` is the first.",
    attr.STEP_NUMBER,
    attr.SLOWDOWN_STEPS,
    attr.LOST_SECONDS,
    attr.EXPECTED_SECONDS,
    attr.SLOWDOWN_CAUSE,
    attr.AWAITED_RANK,
    attr.IS_NEW_NORMAL,
    attr.WAS_STOPPED,
    attr.GC_GENERATION,
    attr.THROTTLE_REASONS,
    attr.GIL_THREAD,
    *_WHERE,
    attr.FUNCTION,
    attr.FILE,
    attr.LINE,
    attr.STACKTRACE,
    *_IDS,
)
COST_MODEL = span(
    "cost_model",
    "A step's time as a function of its work. Sent every ten minutes while steps run, and at the engine's end.",
    attr.COST_TOKENS,
    attr.COST_SECONDS,
    attr.COST_TERMS,
    attr.COST_PRICES,
    attr.COST_MOST,
    attr.COST_ERROR,
    attr.COST_STEPS,
)
CRASH = span(
    "crash",
    "A process of the engine ended in the middle of its work. `step.number` is the likeliest cause.",
    attr.PID,
    *_INCIDENT,
    attr.DEVICE_FAULT,
    attr.SUSPECT_STEPS,
    attr.SUSPECT_BATCHES,
    attr.CRASH_MESSAGE,
    attr.CRASH_UNUSUAL,
    attr.UNTRIED_OPTIONS,
)
KV_CACHE_RETAINED = span(
    "kv_cache.retained",
    "Device blocks outlived their request by over 5 s. Sent then, and again when they are released.",
    attr.REQUEST_ID,
    attr.KV_BLOCKS,
    attr.RETENTION_ENDED,
)

"""Attributes."""

from otel_llm_inference.schema.parts import PARTS, WORK
from otel_llm_inference.schema.registry import attribute

ENGINE_NAME = attribute("engine.name", "string", "The engine, such as `vllm`.")
ENGINE_INDEX = attribute(
    "engine.index",
    "int",
    "Tells apart the engines of one launch, counting from 0. That of one which ended long ago is reused.",
)
ENGINE_VERSION = attribute("engine.version", "string", "The engine's version.")
DATA_PARALLEL_RANK = attribute("engine.data_parallel_rank", "int", "Given for ranks above 0.")
MODEL = attribute("gen_ai.request.model", "string", "The name under which the model is served.")
RANK = attribute("rank", "int", "The worker's rank in its engine.")
SILENT_RANKS = attribute("ranks.silent", "string[]", "Ranks on this host that send no telemetry.")
REMOTE_RANKS = attribute("ranks.remote", "string[]", "Ranks on other hosts, which send their own.")
PID = attribute("process.pid", "int", "The process that did the work.")
ROLE = attribute(
    "role",
    "string",
    "What that process is. `program` is one that uses the engine as a library.",
    "api_server",
    "engine_core",
    "worker",
    "program",
)
ERROR_TYPE = attribute(
    "error.type",
    "string",
    "An exception's class, an HTTP status, `engine_error`, `stalled`, `killed`, or `unfinished` if the process "
    "ended first.",
)

STARTUP_CAUSED_BY = attribute(
    "startup.caused_by", "string", "The type and message of the error from which a start-up's error was raised."
)
WAIT_KINDS = attribute(
    "startup.waits.kinds",
    "string[]",
    "What the thread did in this span's own time, from samples, the longest first. `peer` is another of the engine's "
    "processes.",
    "cpu",
    "cpu_wait",
    "disk",
    "network",
    "hub_request",
    "hub_download",
    "subprocess",
    "peer",
    "other",
)
WAIT_SECONDS = attribute("startup.waits.seconds", "double[]", "For each of those, how long.")
WAIT_PLACES = attribute("startup.waits.places", "string[]", "For each of those, the line; empty for all other lines.")
WAITS = WAIT_KINDS, WAIT_SECONDS, WAIT_PLACES
IMPORTS_CPU_SECONDS = attribute("imports.cpu_seconds", "double", "Time that the importing thread ran on a CPU.")
IMPORTS_CPU_WAIT_SECONDS = attribute("imports.cpu_wait_seconds", "double", "Time that it was ready, and had no CPU.")
IMPORTS_PAUSE_SECONDS = attribute(
    "imports.pause_seconds", "double", "The longest time in which no import began, if that was over 0.2 s."
)
IMPORTS_PAUSE_PLACE = attribute("imports.pause_place", "string", "The import before that time, and the line after it.")
IMPORTS_WITHOUT_BYTECODE = attribute(
    "imports.without_bytecode", "double", "The share of modules that had no `.pyc` file, from a sample of up to 200."
)
PHASE = attribute("phase", "string", "What is warmed up.", "profile", "prefill", "decode", "capture", "sampler")
BATCH_SIZE = attribute("batch.size", "int", "Requests in the batch.")
BATCH_TOKENS = attribute("batch.tokens", "int", "Tokens that the batch computes.")
PREFILL_TOKENS = attribute("batch.prefill_tokens", "int", "Prompt tokens and recomputed tokens among them.")
DECODE_TOKENS = attribute("batch.decode_tokens", "int", "Decode and speculative tokens among them.")
PADDED_SIZE = attribute("batch.padded_size", "int", "Rows in the batch after padding to a bucket.")
PADDING_TOKENS = attribute("batch.padding_tokens", "int", "Tokens computed for padding alone.")
BLOCK_REFERENCES = attribute("batch.block_references", "int", "Entries in the padded batch's block tables.")
DISTINCT_BLOCKS = attribute("batch.distinct_blocks", "int", "Different blocks among them.")
PADDING_BLOCKS = attribute(
    "batch.padding_blocks", "int", "Entries that came from padding rows; sound padding has at most one a row."
)

BUCKET_FAMILY = attribute("bucket.family", "string", "A set of buckets, such as `prefill` or `decode`.")
BUCKET_SHAPE = attribute("bucket.shape", "string", "Such as `batch=4 query=1`. In metrics, `other` past 64 of them.")
BUCKET_STATE = attribute(
    "bucket.state",
    "string",
    "`warmed` is `used` plus `unused`; `missed` was needed in serving and not warmed.",
    "declared",
    "warmed",
    "used",
    "unused",
    "missed",
)
WARMUP_GAPS = attribute("warmup.gaps", "string[]", "What the scheduler may send and no warmed bucket covers.")
GAP = attribute("warmup.gap", "string", "One of `warmup.gaps`.")
GAP_REACH = attribute(
    "warmup.gap.reach", "string", "A step used 90% of the largest bucket or more, or did not fit it.", "near", "beyond"
)

KV_BLOCKS = attribute("kv_cache.blocks", "int", "Blocks, counting any that the engine reserves.")
KV_BLOCK_SIZE = attribute("kv_cache.block_size", "int", "Tokens in a block; the smallest, if groups differ.")
KV_GROUPS = attribute("kv_cache.groups", "int", "Groups of layers that share a block table.")
KV_TENSORS = attribute("kv_cache.tensors", "int", "Tensors that the layers see. They may share one allocation.")
KV_BYTES = attribute("kv_cache.bytes", "int", "Bytes allocated on this rank.")
KV_AVAILABLE_BYTES = attribute(
    "kv_cache.available_bytes", "int", "Bytes that vLLM found room for on this rank, before any override."
)
KV_IS_HYBRID = attribute("kv_cache.hybrid", "boolean", "Some layers keep a sliding window or a state, not every token.")
KV_LAYOUT = attribute("kv_cache.layout", "string[]", "Shapes and dtypes, with equal ones folded.")
KV_LAYOUT_SOURCE = attribute(
    "kv_cache.layout.source",
    "string",
    "`spec`: the worker shows no tensors, so the shapes are logical (blocks, K and V, tokens, heads, head size).",
    "tensors",
    "spec",
)
HOST_TIER = attribute("kv_cache.host_tier", "string", "What keeps blocks on the host, if anything known does.")
HOST_TIER_ABSENT = attribute("kv_cache.host_tier.absent", "string", "Why there are no host series.")
HOST_BLOCKS = attribute("kv_cache.host_blocks", "int", "Capacity of the host tier.")
TIER = attribute("tier", "string", "The accelerator's memory, or the CPU's.", "device", "host")
KV_STATE = attribute(
    "kv_cache.state", "string", "`cached` is free but reusable.", "active", "cached", "free", "reserved"
)
DIRECTION = attribute("direction", "string", "Which way blocks were copied.", "to_host", "to_device")
RETENTION_ENDED = attribute("kv_cache.retained.released", "boolean", "False while the blocks are still held.")

STAGE = attribute("stage", "string", "`warmup` is before the engine is ready.", "warmup", "serving", "unknown")
COMPILE_KIND = attribute(
    "compile.kind",
    "string",
    "What was compiled.",
    "dynamo",
    "aot",
    "aot_load",
    "cuda_graph",
    "triton",
    "vendor",
    "triton_autotune",
    "cutedsl",
    "tilelang",
    "flashinfer",
    "flydsl",
)
COMPILE_SUMMARY = attribute(
    "compile.summary", "string", "After warm-up: the cause and the cost, in words that may change."
)
COMPILE_BACKEND = attribute("compile.backend", "string", "The backend's name.")
COMPILE_ID = attribute("compile.id", "string", "torch's `frame/attempt`, as tlparse shows it. Not unique.")
COMPILE_INPUTS = attribute("compile.inputs", "string[]", "Input shapes and dtypes, folded, without parameters.")
COMPILE_REASON = attribute("compile.reason", "string", "The guards that failed, without values that may be a prompt.")
COMPILE_GUARD = attribute("compile.guard", "string", "The one that failed in the nearest earlier variant.")
COMPILE_CHANGES = attribute(
    "compile.changes", "string[]", "How the arguments' types, or a kernel's constants, differ from that variant's."
)
COMPILE_CACHE = attribute(
    "compile.cache", "string", "Absent when no compile cache that we can read was asked.", "hit", "miss"
)
CACHE_KEY = attribute("compile.cache.key", "string", "What vLLM, or else Inductor or Triton, looked for in its cache.")
CACHE_KEY_PARTS = attribute(
    "compile.cache.key_parts",
    "string[]",
    "A digest of each part of vLLM's key: environment, config, compiler and code.",
)
CACHE_MISS_REASON = attribute(
    "compile.cache.miss_reason",
    "string",
    "Why it missed, where the cache shows that.",
    "empty",
    "key_changed",
    "not_saved",
    "source_changed",
    "load_failed",
    "guard_failed",
)
CACHE_ERROR = attribute("compile.cache.error", "string", "What loading the saved model raised.")
COMPILE_OUTCOME = attribute(
    "compile.outcome",
    "string",
    "`eager`: torch gave up on this code. `limit`: it hit its recompile limit, and runs new shapes uncompiled.",
    "compiled",
    "eager",
    "limit",
    "failed",
)
COMPILE_LIMIT = attribute(
    "compile.limit",
    "string",
    "The limit that torch hit, as `recompile_limit=8`. With outcome `failed`, the call raised.",
)
GRAPH_BREAKS = attribute("compile.graph_breaks", "string[]", "Each graph break's file, line and cause.")
NEAREST = attribute(
    "compile.nearest", "string[]", "The most similar warmed inputs; with no warm-up, the most similar earlier ones."
)
MISS_DIMENSION = attribute(
    "compile.miss.dimension", "string", "The dimension that differs from `compile.nearest`, as `x.shape[0]`."
)
MISS_SIZE = attribute("compile.miss.size", "int", "Its new size.")
MISS_WARMED_SIZES = attribute("compile.miss.warmed_sizes", "int[]", "Its warmed sizes: the 64 nearest.")
MISS_BEYOND_LARGEST = attribute("compile.miss.beyond_largest", "boolean", "The new size is above them all.")
REQUESTS_BEHIND = attribute("compile.requests_behind", "int", "Requests outside the step that waited too.")
RECENT_PREEMPTIONS = attribute("compile.preemptions", "int", "Preemptions in this step and the 8 before it.")
STEPS_SINCE_PREEMPTION = attribute("compile.preemptions.steps_ago", "int", "Steps since the last of them.")
SIZE_BEFORE_PREEMPTION = attribute("compile.preemptions.batch_size", "int", "The batch's size before the first.")
COMPILE_COUNT = attribute("compile.count", "int", "Compiles in the step, on all ranks.")
FUNCTION = attribute("code.function.name", "string", "The function that was compiled, or that was slow.")
FILE = attribute("code.file.path", "string", "Its file.")
LINE = attribute("code.line.number", "int", "Its line.")
STACKTRACE = attribute("code.stacktrace", "string", "The caller's stack, innermost last, without torch's frames.")

ACTIVITY = attribute(
    "engine.activity",
    "string",
    "What the engine's loop was doing. `launching` is the workers' host time, where the loop had to wait for it.",
    "scheduling",
    "launching",
    "device_wait",
    "outputs",
    "other",
    "idle",
)
STEP_NUMBER = attribute("step.number", "int", "The engine's forward steps, counting from 1.")
ACTIVE_BLOCKS = attribute("step.active_blocks", "int", "KV blocks in use when it ended, a shared one counted once.")
ENGINE_SETTINGS = attribute("engine.settings", "string[]", "Those that shape performance, as `name=value`.")
STEP_KEPT = attribute(
    "step.kept",
    "string",
    "Why this step is a span.",
    "error",
    "crash",
    "stall",
    "compile",
    "preemption",
    "outlier",
    "sample",
    "all",
)
STEP_RANKS = attribute("step.ranks", "int[]", "The ranks on the scheduler's host that ran the step, if several did.")
RANK_SECONDS = attribute("step.rank_seconds", "double[]", "The host time of each of those.")
SLOWEST_RANK = attribute("step.slowest_rank", "int", "The one whose host took longest.")
REQUEST_IDS = attribute("request.ids", "string[]", "The requests in the step, up to 6 KB of ids.")
REQUEST_IDS_OMITTED = attribute("request.ids.omitted", "int", "Ids that did not fit.")

REQUEST_ID = attribute("request.id", "string", "The engine's own id.")
REQUEST_STATE = attribute("request.state", "string", "The scheduler's queue.", "waiting", "running", "swapped")
RESPONSE_ID = attribute("gen_ai.response.id", "string", "The id that the client saw.")
IS_STREAMED = attribute("gen_ai.request.stream", "boolean", "False for one HTTP reply at the end.")
FINISH_REASONS = attribute("gen_ai.response.finish_reasons", "string[]", "As the client was told.")
OPERATION = attribute(
    "gen_ai.operation.name", "string", "The kind of request.", "chat", "text_completion", "embeddings"
)
PROVIDER = attribute("gen_ai.provider.name", "string", "The engine's name.")
MAX_TOKENS = attribute("gen_ai.request.max_tokens", "int", "The most tokens that it may generate.")
INPUT_TOKENS = attribute("gen_ai.usage.input_tokens", "int", "Tokens in the prompt.")
OUTPUT_TOKENS = attribute("gen_ai.usage.output_tokens", "int", "Tokens generated.")
CACHED_TOKENS = attribute(
    "gen_ai.usage.cache_read.input_tokens", "int", "Prompt tokens found in the prefix cache, on either tier."
)
PREFIX_TOKENS = attribute(
    "request.shared_prefix.tokens",
    "int",
    "The longest beginning of its prompt, in whole blocks, that an earlier prompt and its output had, cached or not.",
)
PREFIX_ID = attribute("request.shared_prefix.id", "string", "The `request.id` of a request that had those tokens.")
DRAFTED_TOKENS = attribute("request.drafted_tokens", "int", "Speculative tokens proposed for it, as its engine counts.")
DIVERGED_AT = attribute(
    "request.diverged.token", "int", "About where its prompt differs from an earlier one, which it then repeats."
)
DIVERGED_FROM = attribute("request.diverged.from", "string", "The `request.id` of that earlier one.")
SESSION = attribute("gen_ai.conversation.id", "string", "Its `X-Session-ID`, or the `session_id` of its body.")
PREVIOUS_ID = attribute("request.previous_turn.id", "string", "The `request.id` of its session's request before it.")
PREVIOUS_TOKENS = attribute("request.previous_turn.input_tokens", "int", "Tokens in that request's prompt.")
PREVIOUS_SECONDS = attribute("request.previous_turn.seconds", "double", "How much earlier that one was admitted.")
PREVIOUS_ELSEWHERE = attribute(
    "request.previous_turn.other_engine", "boolean", "That one ran on another engine or data-parallel rank."
)
PREVIOUS_DIFFERS_AT = attribute(
    "request.previous_turn.differs_at", "int", "About where its prompt leaves that one's, if it does not go on from it."
)
ACCEPTED_TOKENS = attribute(
    "request.accepted_draft_tokens",
    "int",
    "Those that were accepted. Where the engine counts none, output tokens beyond one for each of its steps.",
)
OUTPUT_STEPS = attribute("request.output_steps", "int", "With speculation, the steps that gave it tokens.")
IS_RUNAWAY = attribute("request.runaway", "boolean", "It ran to the context limit, and asked for no fixed length.")
CORRUPTED_STEP = attribute("request.corrupted_step", "int", "The first step in which its logits held NaNs.")
PRIORITY = attribute("request.priority", "int", "As its client gave it. vLLM's default of 0 is left out.")
IGNORES_EOS = attribute("request.ignores_eos", "boolean", "The end-of-sequence token does not stop it.")
RESUMED_TOKENS = attribute(
    "request.resume_cached_tokens", "int", "Tokens found in the cache, or swapped back, after preemptions."
)
RECOMPUTED_TOKENS = attribute("request.recomputed_tokens", "int", "Tokens computed again after preemptions.")
PREEMPTIONS = attribute("request.preemptions", "int", "Times that it was preempted.")
COMPILE_WAIT_SECONDS = attribute("request.compile_wait_seconds", "double", "Time that its steps spent compiling.")
_MISSES = (
    *("new", "evicted", "partial_block", "in_flight", "reset", "other"),
    *("diverged", "other_engine", "large_block", "state_not_kept", "window_not_kept"),
)
MISSED_TOKENS = {
    cause: attribute(f"request.missed_tokens.{cause}", "int", "Prefix-cache misses, by cause.") for cause in _MISSES
}
LOADED_TOKENS = attribute(
    "request.loaded_tokens", "int", "Of its cached tokens, those from the CPU tier or another connector."
)
ENGINE_ROLE = attribute(
    "engine.role", "string", "Of an engine or a request's half, where prefill is disaggregated.", "prefill", "decode"
)
FRONT_END = attribute(
    "engine.front_end",
    "string",
    "An API server that is not seen: the engine's Rust one, or any that a headless engine serves.",
    "rust",
    "remote",
)
PREFILL_ID = attribute("request.remote_request_id", "string", "On a decode node: the `request.id` of its prefill half.")
TRANSFERRED_TOKENS = attribute("request.transferred_tokens", "int", "Prompt tokens whose KV came from that half.")
TRANSFERRED_BYTES = attribute("request.transferred_bytes", "int", "The size of their blocks, over all ranks.")
LEASE_EXPIRED = attribute(
    "kv_cache.lease_expired", "boolean", "No other node had read the blocks when the lease ran out."
)
MISS_CAUSE = attribute("miss.cause", "string", "Why, as in `request.missed_tokens.*`.", *_MISSES)
HIT_SOURCE = attribute(
    "hit.source", "string", "The device, the CPU tier, or any other connector.", "device", "host", "external"
)
CAPACITY_FACTOR = attribute(
    "capacity.factor", "string", "Times today's KV pool.", "0.5", "1", "2", "4", "8", "unlimited"
)
TIME_IN = {part: attribute(f"request.time.{part}", "double", "Seconds in each part.") for part in PARTS}
PART = attribute("request.part", "string", "A part of a request's time, as in `request.time.*`.", *PARTS)
DELAYED_BY_IDS = attribute(
    "request.delayed_by.ids",
    "string[]",
    "Up to three other calls that cost it most, largest first. Each is named by its request with the longest prompt.",
)
DELAYED_BY_PARTS = attribute("request.delayed_by.parts", "string[]", "The part in which each cost it most.", *PARTS)
DELAYED_BY_SECONDS = attribute("request.delayed_by.seconds", "double[]", "Each one's share of that part.")
DELAYED_BY_OTHER_SECONDS = attribute(
    "request.delayed_by.other_seconds", "double[]", "What each cost it in all other parts. Left out if that is nothing."
)
DELAYED_BY_SEQUENCES = attribute(
    "request.delayed_by.sequences", "int[]", "How many requests each call has. Left out if all have one."
)
DELAYED_BY_RESPONSES = attribute(
    "request.delayed_by.response_ids", "string[]", "The response id of each call that has several, or an empty string."
)
DELAYED_BY_TENANTS = attribute("request.delayed_by.tenants", "string[]", "Each one's tenant, or an empty string.")
DELAYED_BY_WORK = attribute(
    "request.delayed_by.work", "string[]", "The most of what each added to steps. Left out if all is prefill.", *WORK
)
DELAYED_BY_RANKS = attribute(
    "request.delayed_by.ranks",
    "int[]",
    "Each one's data-parallel rank, or -1 for this request's own. One on another host has an empty id.",
)
BY_TENANT_NAMES = attribute(
    "request.delayed_by_tenant.names", "string[]", "Up to three tenants whose other calls together cost it most."
)
BY_TENANT_PARTS = attribute(
    "request.delayed_by_tenant.parts", "string[]", "The part in which each cost it most.", *PARTS
)
BY_TENANT_SECONDS = attribute("request.delayed_by_tenant.seconds", "double[]", "Each one's share of that part.")
BY_TENANT_OTHER_SECONDS = attribute(
    "request.delayed_by_tenant.other_seconds", "double[]", "What each cost it in all other parts, if anything."
)
OWN_CALL_SECONDS = attribute("request.own_call_seconds", "double", "What the other sequences of its own call cost it.")
LOWER_PRIORITY_SECONDS = attribute(
    "request.lower_priority_seconds", "double", "Its wait while requests of lower priority held every slot."
)
STEP_SECONDS = attribute(
    "request.step_seconds", "double", "Its share of steps: its own prefills, and an equal part of the rest."
)
DELAY_KINDS = "queueing", "interference"
DELAY_KIND = attribute(
    "delay.kind", "string", "A wait for room, preempted or not, or for others' work in a step.", *DELAY_KINDS
)
CAUSED = {
    kind: attribute(f"request.caused.{kind}", "double", f"The seconds of {kind} that it caused, over all its victims.")
    for kind in DELAY_KINDS
}
EXPLANATION = attribute("request.explanation", "string", "Where its time went and who took it, as `explain` says.")
TENANT = attribute("tenant", "string", "Who sent a request. In metrics, all but the largest are `other`.")
LORA = attribute("request.lora_adapter", "string", "The name of its LoRA adapter.")
TIME_TO_FIRST_TOKEN = attribute("request.time_to_first_token", "double", "Its TTFT in seconds, as in the histogram.")
ENGINE_TIME_TO_FIRST_TOKEN = attribute(
    "request.engine.time_to_first_token", "double", "Behind a server: the engine core's own view of that."
)
ENGINE_SECONDS = attribute("request.engine.duration", "double", "Behind a server: how long the engine core had it.")
HTTP_SECONDS = attribute(
    "request.http_seconds", "double", "Time from its receipt through middleware and parsing. It is part of its TTFT."
)
TEMPLATE_SECONDS = attribute("request.chat_template_seconds", "double", "Time to apply its chat template.")
TOKENIZE_SECONDS = attribute("request.tokenize_seconds", "double", "Time to tokenize its prompt, once it had a thread.")
MEDIA_LOAD_SECONDS = attribute("request.media_load_seconds", "double", "Time to fetch and decode its media.")
MEDIA_PREPROCESS_SECONDS = attribute(
    "request.media_preprocess_seconds", "double", "Time to preprocess its media. In SGLang, to load them too."
)
PREPARATION_SECONDS = {
    "chat_template": TEMPLATE_SECONDS,
    "tokenize": TOKENIZE_SECONDS,
    "media_load": MEDIA_LOAD_SECONDS,
    "media_preprocess": MEDIA_PREPROCESS_SECONDS,
}
LAG_BEFORE_SECONDS = attribute(
    "request.event_loop_lag_seconds",
    "double",
    "For how much of a pause of the server's event loop it may have lain unread. Its client may have waited that too.",
)
SERVER_ACTIVITY = attribute(
    "server.activity", "string", "What the API server was doing.", *PREPARATION_SECONDS, "detokenize"
)
FIRST_STEP = attribute("request.first_step", "int", "The first and last steps that it was in.")
LAST_STEP = attribute("request.last_step", "int", "The first and last steps that it was in.")
DEVICE_BLOCKS_PEAK = attribute(
    "request.device_blocks.peak",
    "int",
    "The most that it held. Device figures include shared blocks, and bytes cover all ranks.",
)
DEVICE_BYTES_PEAK = attribute(
    "request.device_bytes.peak",
    "int",
    "The most that it held. Device figures include shared blocks, and bytes cover all ranks.",
)
SHARED_BLOCKS_PEAK = attribute(
    "request.shared_blocks.peak",
    "int",
    "The most that it held. Device figures include shared blocks, and bytes cover all ranks.",
)
HOST_BLOCKS_PEAK = attribute(
    "request.host_blocks.peak",
    "int",
    "The most that it held. Device figures include shared blocks, and bytes cover all ranks.",
)
HOST_BYTES_PEAK = attribute(
    "request.host_bytes.peak",
    "int",
    "The most that it held. Device figures include shared blocks, and bytes cover all ranks.",
)
BLOCK_SECONDS = attribute("request.block_seconds", "double", "Device blocks held, integrated over time.")
TIMELINE_SECONDS = attribute(
    "request.timeline.seconds", "double[]", "When its holdings changed, from its arrival; thinned to under 48."
)
TIMELINE_DEVICE = attribute("request.timeline.device_blocks", "int[]", "Blocks held from each of those times.")
TIMELINE_SHARED = attribute("request.timeline.shared_blocks", "int[]", "Blocks held from each of those times.")
TIMELINE_HOST = attribute("request.timeline.host_blocks", "int[]", "Blocks held from each of those times.")
INCOMPLETE = attribute("request.incomplete", "boolean", "Events were lost in its lifetime: figures may be low.")
TOKEN_TYPE = attribute(
    "token.type",
    "string",
    "`input` and `output` are the client's; `cached` and `resumed` were found in the cache, at first and after "
    "a preemption; `recomputed` were computed again; `transferred` came from a prefill node; `runaway` are the output "
    "of answers that ran to the context limit.",
    "input",
    "output",
    "cached",
    "resumed",
    "recomputed",
    "transferred",
    "runaway",
)

OUTPUT_FAULT = attribute(
    "output.fault",
    "string",
    "`runaway`: the answer ran to the context limit. `corrupted`: its logits held NaNs.",
    "runaway",
    "corrupted",
)
CORRUPTED_REQUESTS = attribute("corrupted.requests", "int", "Requests whose logits first held NaNs in this step.")
CORRUPTED_IDS = attribute("corrupted.ids", "string[]", "Up to 32 of them.")
CORRUPTED_NANS = attribute("corrupted.nans", "int[]", "For each of those, how many of its logits were NaN.")
DRAFT_STATE = attribute("draft.state", "string", "The `accepted` are among the `drafted`.", "drafted", "accepted")
SPECULATION_MODE = attribute(
    "speculation.mode", "string", "`on` is as it ran. `off` is the most that it would take with no drafts.", "on", "off"
)
SPECULATION_STEPS = attribute("speculation.steps", "int", "Steps in which any request decoded.")
SPECULATION_REQUESTS = attribute("speculation.requests", "int", "Requests that were in those steps.")
SPECULATION_DECODES = attribute("speculation.decodes", "int", "The decoding requests of each step, summed.")
SPECULATION_DRAFTED = attribute("speculation.drafted_tokens", "int", "Speculative tokens proposed in those steps.")
SPECULATION_ACCEPTED = attribute("speculation.accepted_tokens", "int", "Those that were accepted.")
SECONDS_WITH_DRAFTS = attribute(
    "speculation.seconds_on", "double", "The requests' decoding time by the cost model, summed over them."
)
SECONDS_WITHOUT_DRAFTS = attribute(
    "speculation.seconds_off", "double", "The most that the same tokens would take with no drafts, if that is known."
)

WASTE_KIND = attribute(
    "waste.kind",
    "string",
    "`imbalance`: waits while another rank or engine had room. `blocking_call`: clients' waits for a blocking call, "
    "before the engine had their requests. `cpu_threads`: time that steps lost to more threads than cores.",
    "imbalance",
    "blocking_call",
    "cpu_threads",
)
IMBALANCE_SECONDS = attribute("imbalance.seconds", "double", "Its waits while another rank or engine had room.")
IMBALANCE_PEER = attribute("imbalance.peer", "string", "The one that had room longest, such as `rank 1`.")
REPEATED_TOKENS = attribute("generate.repeated_tokens", "int", "Tokens computed again for want of a KV cache.")
USES_CACHE = attribute("generate.use_cache", "boolean", "The call's `use_cache`. If true, the model keeps no cache.")
BLOCKED_CLIENTS = attribute("blocking_call.clients", "int", "Clients that waited for the blocking call before its own.")
BLOCKED_SECONDS = attribute("blocking_call.seconds", "double", "Their waits during that call, summed.")
BLOCKING_CALLER = attribute("blocking_call.caller", "string", "The function, file and line that made that call.")
THREADS_LOST_SECONDS = attribute("cpu.lost_seconds", "double", "What too many threads cost it, as an estimate.")
CPU_THREADS = attribute("cpu.threads", "int", "The compute threads of the worker that lost most.")
CPU_PROCESSES = attribute("cpu.processes", "int", "The workers that share its cores, counting itself.")
CPU_CORES = attribute("cpu.cores", "double", "The cores that they have together.")
CPU_LIMIT = attribute("cpu.limit", "string", "What sets that number.", "affinity", "quota")
OF_WASTE = (
    *(IMBALANCE_SECONDS, IMBALANCE_PEER, REPEATED_TOKENS, USES_CACHE, BLOCKED_CLIENTS, BLOCKED_SECONDS),
    *(BLOCKING_CALLER, THREADS_LOST_SECONDS, CPU_THREADS, CPU_PROCESSES, CPU_CORES, CPU_LIMIT),
)

PREEMPTION_MODE = attribute("preemption.mode", "string", "What became of its blocks.", "recompute", "swap")
PREEMPTION_CAUSE = attribute(
    "preemption.cause",
    "string",
    "`memory` where the engine does not say.",
    "memory",
    "priority",
    "pause",
    "failed_load",
)
BLOCKS_RELEASED = attribute("preemption.blocks_released", "int", "Device blocks that it let go of.")
TOKENS_LOST = attribute("preemption.tokens_lost", "int", "Computed tokens that it gave up; 0 for a swap.")
LARGEST_HOLDER = attribute("preemption.largest_holder.id", "string", "Who held the most device blocks just then.")
LARGEST_HOLDER_BLOCKS = attribute("preemption.largest_holder.blocks", "int", "How many it held.")

STALL_RECOVERED = attribute("stall.recovered", "boolean", "True on a second span, sent when the stall is over.")
DEVICE_FAULT = attribute(
    "crash.device_fault", "string", "What the device reported, if the error may belong to a step that came before."
)
SUSPECT_STEPS = attribute(
    "crash.suspect_steps", "int[]", "The steps that may have caused it, the likeliest first, if there are several."
)
SUSPECT_BATCHES = attribute(
    "crash.suspect_batches", "string[]", "For each of those, its requests, beginning with the most unusual."
)
CRASH_MESSAGE = attribute(
    "crash.error_message", "string", "The error's message without the values that were filled in, and its line."
)
CRASH_UNUSUAL = attribute(
    "crash.unusual", "string[]", "What was new or unusual in the likeliest step, in sentences, the most unusual first."
)
UNTRIED_OPTIONS = attribute(
    "crash.untried_options",
    "string[]",
    "The options of the first request in `request.ids` that no earlier step was seen to have.",
    "prompt_logprobs",
    "logprobs",
    "penalties",
    "structured_output",
    "lora",
    "encoder_inputs",
)
RANKS_NOT_RETURNED = attribute("step.ranks_not_returned", "int[]", "This host's ranks that have not finished the step.")
PROMPT_LENGTHS = attribute("request.prompt_tokens", "int[]", "For each of `request.ids`; -1 if not known.")
OUTPUT_LENGTHS = attribute(
    "request.generated_tokens", "int[]", "For each of `request.ids`, so far. A lower bound with speculative decoding."
)
HELD_BLOCKS = attribute("request.device_blocks", "int[]", "For each of `request.ids`.")
BLOCKS_NEEDED = attribute("stall.blocks_needed", "int", "More blocks that the oldest request needs, with no cache hit.")
BLOCKS_FREE = attribute("stall.blocks_free", "int", "Free and cached blocks.")
BLOCKS_RETAINED = attribute("stall.blocks_retained", "int", "Blocks that finished requests hold.")
WAITING_FOR = attribute(
    "stall.waiting_for",
    "string",
    "What that request or the API server waits for, if that is known. `log` is room in a full stdout or stderr.",
    "log",
    "kv_blocks",
    "kv_transfer",
    "grammar",
)
BLACKBOX_PATH = attribute("blackbox.path", "string", "The record that was kept, on the engine's host.")
STALL_KIND = attribute(
    "stall.kind",
    "string",
    "`step`: a step does not end. `starved`: requests wait and none is run. `server`: the API server's event loop is "
    "blocked.",
    "step",
    "starved",
    "server",
)

SLOWDOWN_CAUSE = attribute(
    "slowdown.cause",
    "string",
    "What accounts for at least half of the time lost.",
    "compile",
    "gc",
    "cpu_throttled",
    "cpu_contention",
    "gil",
    "host",
    "device",
    "other_rank",
    "server",
    "unknown",
)
AWAITED_RANK = attribute("slowdown.awaited_rank", "int", "The data-parallel rank that it waited for, if that is known.")
SLOWDOWN_STEPS = attribute("slowdown.steps", "int", "The slow steps. A pause of the API server has none.")
LOST_SECONDS = attribute(
    "slowdown.lost_seconds", "double", "Their time, and the gaps before them, beyond the expected."
)
EXPECTED_SECONDS = attribute("slowdown.expected_seconds", "double", "What those steps should have taken together.")
IS_NEW_NORMAL = attribute(
    "slowdown.new_normal", "boolean", "It had not ended after 30 s, and its pace is now expected."
)
COST_TOKENS = attribute("cost_model.tokens", "double[]", "Rising counts of a step's tokens, with their padding.")
COST_SECONDS = attribute("cost_model.seconds", "double[]", "The time of a step of so many tokens and no other work.")
COST_TERMS = attribute("cost_model.terms", "string[]", "The other kinds of work that steps had.")
COST_PRICES = attribute("cost_model.prices", "double[]", "The seconds that one unit of each adds to a step.")
COST_MOST = attribute("cost_model.most", "double[]", "The most of each that steps had.")
COST_ERROR = attribute("cost_model.error", "double", "The median share by which steps of like work differ from it.")
COST_STEPS = attribute("cost_model.steps", "int", "The steps that it has been fitted to.")
WAS_STOPPED = attribute("slowdown.stopped", "boolean", "The process was stopped, by a signal or a debugger.")
GC_GENERATION = attribute("slowdown.gc_generation", "int", "The generation whose collections took longest.")
THROTTLE_REASONS = attribute(
    "slowdown.throttle_reasons", "string[]", "Why the engine's GPUs ran below their clocks, by NVML's indices."
)
GIL_THREAD = attribute("slowdown.thread", "string", "The name of the thread that kept the GIL.")

HOOK_NAME = attribute("hook.name", "string", "The hook.")
HOOK_STATE = attribute(
    "hook.state", "string", "Its worst state in any process.", "active", "missing", "failed", "stopped"
)
DROP_REASON = attribute(
    "dropped.reason",
    "string",
    "`overrun`: events overwritten in a journal, or lost when it was emptied or its disk was full; "
    "`error`: events that the reporter failed on; `rate_cap`, "
    "`queue_full`, `export_failed`: spans; `request_lost`: requests whose start or end was never seen; "
    "`metrics_refused`: metric points that the collector did not take, unless the next export makes up for them; "
    "`reporter_replaced`: reporters that died, each with what it had not yet exported; "
    "`process_lost`: processes with no journal that could be written and read; "
    "`history`: spans that the host's history or a recording did not keep, as on a full or slow disk; "
    "`dump_queue_full`, `dump_write_failed`: records of the input dump; "
    "`recording_cap`, `recording_unwritten`, `recording_refused`: exports that `run` did not keep.",
    "overrun",
    "error",
    "rate_cap",
    "queue_full",
    "export_failed",
    "metrics_refused",
    "request_lost",
    "reporter_replaced",
    "dump_queue_full",
    "dump_write_failed",
    "process_lost",
    "history",
    "recording_cap",
    "recording_unwritten",
    "recording_refused",
)
END_OF = attribute(
    "end_mark.of", "string", "What has ended: a reporter, or `run`'s recording.", "reporter", "recording"
)
OUTCOME = attribute(
    "request.outcome",
    "string",
    "How a request ended without an error. `abandoned`: aborted unstreamed, after mostly waiting, or before the "
    "engine had it.",
    "succeeded",
    "aborted",
    "abandoned",
)
LATENCY_KIND = attribute(
    "request.latency.kind", "string", "Which latency.", "time_to_first_token", "time_per_output_token", "duration"
)
SETBACK = attribute(
    "request.setback",
    "string",
    "A long wait in the queue, for others' work, in the API server or for one of its threads, or KV that did not reach "
    "a decode node.",
    "queueing",
    "interference",
    "server",
    "preprocessing",
    "failed_transfer",
)
BY_LONG_PROMPTS = attribute("request.setback.by_long_prompts", "boolean", "Far longer prompts caused most of it.")
CLOCK_STEP = attribute(
    "clock.step",
    "double",
    "On any span sent after the wall clock has stepped: the seconds that this adds to its times.",
)

# In metrics, the value that stands for all that got no series of their own.
OTHER = "other"

# Any span or metric about an engine carries these.
ENGINE = (ENGINE_NAME, ENGINE_INDEX, DATA_PARALLEL_RANK, MODEL)

"""The run at a glance, in words. What is not known is not mentioned."""

from collections import Counter
from collections.abc import Iterator

from otel_llm_inference.report import labels
from otel_llm_inference.report.analysis import balancing
from otel_llm_inference.report.analysis.findings import frozen_server, prefixes, speculation
from otel_llm_inference.report.model import compiles, startup_time
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.startup_time import Processes
from otel_llm_inference.report.wording import counted, duration, listed, pool_size, share, shortened, size
from otel_llm_inference.schema import attr, parts

MAX_LINES = 4
_LIMITS = "queue.batch_slots", "queue.kv_blocks", "queue.lora"
_SERVER_ACTIVITIES = {
    "chat_template": "applying chat templates",
    "tokenize": "tokenizing",
    "media_load": "loading media",
    "media_preprocess": "preprocessing media",
    "detokenize": "detokenizing",
}
# Each follows a count of tokens.
_TOKENS = {
    "cached": "input tokens came from the prefix cache",
    "transferred": "input tokens came from a prefill node",
    "recomputed": "tokens were computed again after a preemption",
    "resumed": "tokens were still cached after a preemption",
    "runaway": "output tokens were in answers that never stopped",
}
WHEN = {"warmup": "in warm-up", "serving": "after warm-up", "unknown": "with no warm-up marked"}


def sections(recorded: Recorded) -> list[tuple[str, list[str]]]:
    writers = {
        "Engine": engines,
        "Start-up": _startups,
        "KV cache": _pools,
        "Prefixes": _prefixes,
        "Compiles": _compiles,
        "Steps": _steps,
        "Drafts": speculation.described,
        "Loop": _loop,
        "Server": _server,
        "Requests": _requests,
        "Time": _time,
        "Ranks": balancing.by_rank,
    }
    found = []
    for heading, write in writers.items():
        lines = list(dict.fromkeys(write(recorded)))
        if len(lines) > MAX_LINES and write is not balancing.by_rank:  # which has a limit of its own
            lines[MAX_LINES:] = [f"and {len(lines) - MAX_LINES:,} more"]
        if lines:
            found.append((heading, lines))
    return found


def merging_warnings(recorded: Recorded) -> Iterator[str]:
    """The ways in which the input is not one whole run."""
    halves = Counter(each.half for each in recorded.requests if not each.outcome)
    if halves["both"] and (lone := halves["prefill"] + halves["decode"]):
        yield f"Requests with only one half here, each counted as if it were whole: {lone:,}."
    if (runs := recorded.run_count) > 1 and not halves["both"]:
        yield f"{runs} runs are merged in this report. `otel-llm-inference compare` sets two side by side."


def engines(recorded: Recorded) -> Iterator[str]:
    for key, engine in recorded.engines.items():
        roles = recorded.metered.roles(key)
        name = " ".join(map(shortened, filter(None, [engine.name, engine.version])))
        yield f"{name}, {shortened(engine.model, 120)}" + (f", {listed(roles)} node" if roles else "")


def _startups(recorded: Recorded) -> Iterator[str]:
    for startup in recorded.startups:
        root, parts, seconds_by_work = startup
        ending = "not ready after" if attr.ERROR_TYPE in root.attributes else "ready in"
        large = [
            f"{startup_time.in_words(work)} {duration(seconds)}"
            for work, seconds in seconds_by_work.items()
            if seconds >= root.seconds / 50
        ]
        yield f"{ending} {duration(root.seconds)}: {', '.join(large)}"
        processes, imports = Processes(parts), startup_time.imports_of(startup)
        if processes.are_several and imports:
            yield "imports by process: " + listed(
                (f"{processes.name(each)} {duration(each.seconds)}" for each in imports), 4, ", "
            )


def _pools(recorded: Recorded) -> Iterator[str]:
    for engine in recorded.engines.values():
        if not engine.device_blocks:
            continue
        line = pool_size(engine.device_blocks, engine.block_size, engine.reserved_blocks)
        if engine.layout and (bytes := engine.layout.attributes.integer(attr.KV_BYTES)):
            line += f", {size(bytes)} on each rank"
        yield f"{line}; {counted(engine.host_blocks, 'block')} of CPU offload" if engine.host_blocks else line
        if engine.layout and (shapes := engine.layout.attributes.texts(attr.KV_LAYOUT)):
            yield "tensors: " + shortened(", ".join(shapes), 200)


def _prefixes(recorded: Recorded) -> Iterator[str]:
    if (found := recorded.prefix_cache) is None:
        return
    line = f"{share(sum(found.hits.values()), found.input_tokens)} of prompt tokens hit the prefix cache"
    if found.hits.keys() - {"device"} and (sources := labels.shares(found.hits, labels.HITS, found.input_tokens)):
        line += f" ({sources})"
    misses = labels.shares(found.misses, labels.MISSES, found.input_tokens)
    yield f"{line}; {misses}" if misses else line
    if not found.projected_hits:
        yield "the hit rate of another size cannot be predicted for this kind of cache"
    elif found.projected("unlimited") - found.hit_rate < 0.02:
        yield "a larger KV cache is not predicted to raise the hit rate"
    else:
        yield f"predicted hit rate by size of the KV cache: {prefixes.curve(found)}"


def _compiles(recorded: Recorded) -> Iterator[str]:
    parts = []
    for stage, when in WHEN.items():
        if count := recorded.incidents.compiles(stage):
            spans = recorded.compiles_in(stage)
            parts.append(f"{count:,} {when}" + (f" ({duration(compiles.elapsed(spans))})" if spans else ""))
    yield ", ".join(parts) or "none seen"
    if refused := sum(map(compiles.is_refused, recorded.compiles)):
        yield f"{refused:,} of them refused at the recompile limit"


def _steps(recorded: Recorded) -> Iterator[str]:
    metered = recorded.metered
    if not recorded.step_count:
        return
    line, means = counted(recorded.step_count, "step"), []
    if tokens := _token_counts(metered.tokens_by_phase | {"padding": metered.padding_tokens}):
        line += f" computed {tokens}"
    yield line
    if metered.mean_batch_size is not None:
        means.append(f"had {metered.mean_batch_size:,.1f} requests")
    if metered.mean_step_seconds is not None:
        means.append(f"took {duration(metered.mean_step_seconds)}")
    if means:
        yield f"on average, a step {listed(means)}"
    # A pause that is too short to be a stall is lost in the mean.
    slowest = max(recorded.ended_steps, key=lambda each: each.seconds, default=None)
    if slowest and slowest.number is not None:
        work = {"compile": ", with a compile", "prefill": ", with prefill"}.get(slowest.kind, "")
        yield f"the slowest traced step, number {slowest.number:,}, took {duration(slowest.seconds)}{work}"


def _loop(recorded: Recorded) -> Iterator[str]:
    spent = recorded.metered.engine_seconds
    at_work = {name: spent.get(name, 0) for name in labels.ACTIVITIES}
    if "device_wait" not in spent or not (busy := sum(at_work.values())):
        return
    yield f"the engine was busy for {duration(busy)} and idle for {duration(spent.get('idle', 0))}"
    yield f"while busy, it spent {labels.shares(at_work, labels.ACTIVITIES, busy)}"
    # A worker may compute inside its own call, so time there tells neither way.
    on_host = busy - spent["device_wait"] - spent.get("launching", 0)
    if max(spent["device_wait"], on_host) > busy / 2:
        pace = f"the {'host' if on_host > busy / 2 else 'device'} set the pace of its steps"
        yield pace + _other_limit(recorded, is_mostly_idle=spent.get("idle", 0) > busy)


def _other_limit(recorded: Recorded, is_mostly_idle: bool) -> str:
    """What sets the pace of steps need not be what limits the engine."""
    seconds = recorded.traffic.seconds_by_part
    limit = max(_LIMITS, key=lambda part: seconds.get(part, 0))
    if seconds.get(limit, 0) > parts.NOTABLE_SHARE * (whole := sum(seconds.values())):
        return f", but requests spent {share(seconds[limit], whole)} of their time {parts.PARTS[limit]}"
    return ", but the engine was idle for most of the time" if is_mostly_idle else ""


def _server(recorded: Recorded) -> Iterator[str]:
    for front_end in recorded.metered.unseen_front_ends:
        which = "the Rust front end" if front_end == "rust" else "this headless engine's API server"
        yield (
            f"{which} is not seen: times run from the engine's queue to its outputs, and leave out HTTP, tokenizing "
            "and streaming; requests that the server refused, HTTP statuses, tenants and callers' traces are absent"
        )
    spent = recorded.metered.server_seconds
    work = [f"{duration(spent[name])} {words}" for name, words in _SERVER_ACTIVITIES.items() if spent.get(name)]
    parts = [f"in all, the API server spent {listed(work)}"] if work else []
    frozen = (each.seconds for each in recorded.stalls if frozen_server.is_servers(each))  # no timer fired then
    if lag := max([recorded.metered.max_loop_lag or 0, *frozen]):
        parts.append(f"the event loop lagged by up to {duration(lag)}")
    if parts:
        yield "; ".join(parts)


def _requests(recorded: Recorded) -> Iterator[str]:
    if count := recorded.request_count:
        line = counted(count, "request")
        census = recorded.census
        for outcome, some in ("aborted", census.aborted), ("never read by a decode node", census.unread):
            if some:
                line += f", {'at least ' * bool(census.unknown)}{some:,} {outcome}"
        line += f", {len(recorded.requests):,} of them traced" if census.untraced else ""
        tokens = recorded.metered.tokens_by_type
        totals = _token_counts({kind: count for kind, count in tokens.items() if kind not in _TOKENS})
        yield f"{line}, with {totals}" if totals else line
        if among := [f"{tokens[kind]:,} {words}" for kind, words in _TOKENS.items() if tokens.get(kind)]:
            yield "; ".join(among)


def _time(recorded: Recorded) -> Iterator[str]:
    if spent := labels.time_by_part(recorded.traffic.seconds_by_part):
        yield f"of their time, requests spent {spent}"


def _token_counts(tokens: dict[str, int]) -> str:
    return listed(counted(count, f"{kind} token") for kind, count in tokens.items() if count)

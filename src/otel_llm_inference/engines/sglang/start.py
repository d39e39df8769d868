"""An engine's start-up and end, and SGLang's own tracing."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

from otel_llm_inference import launch
from otel_llm_inference.capture import input_dump, own_tracing, place, startup
from otel_llm_inference.capture.place import Task
from otel_llm_inference.capture.worker import compiles, shapes, warmup
from otel_llm_inference.engines.sglang import config, scheduler
from otel_llm_inference.journal.events import BlockSized, ChildKilled, EngineLost
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import ById
from otel_llm_inference.schema import attr, span

_ROLE = "_OTEL_LLM_INFERENCE_SGLANG_FRONT_END"
_watched: ById[tuple[str, Sequence[BaseProcess], Sequence[str]]] = ById()


def _attach_watchdog(watchdog: object, engine: str, children: Sequence[BaseProcess], names: Sequence[str]) -> None:
    _watched.attach(watchdog, (engine, children, names))


def _check_children(call: Call) -> None:
    """Record a child that was killed. This comes before the watchdog's check, which this process may not outlive."""
    engine, children, names = _watched.get(id(call.instance), ("", (), ()))
    for child, name in zip(children, names, strict=False):
        if child.pid is not None and (code := child.exitcode or 0) < 0:
            launch.record(ChildKilled(engine, child.pid, name))
            if -code not in (signal.SIGTERM, signal.SIGINT):  # which may have gone to the whole group, to stop it
                launch.record(EngineLost(engine))
            return


def _timed(name: str, describe: Callable[[Task, Call], None] | None = None) -> Callable[[Call], Around]:
    """A reader that makes a call a span of start-up. `describe` adds to the span once the call has succeeded."""

    def reader(call: Call) -> Around:
        with startup.task(name, compiles.home.engine, compiles.home.rank) as task:
            yield
            task.error = call.error
            if describe is not None and call.error is None:
                describe(task, call)

    return reader


def _resolve(call: Call) -> Around:
    """It is called many times, and only the first does the work. For an `Engine`, that is inside its start-up."""
    if startup.stage != "warmup" and not getattr(call.instance, "_resolution_finished", False):
        yield from startup.configuring(call)


def _launch(call: Call) -> Around:
    os.environ[_ROLE] = "api_server" if "sglang.srt.entrypoints.http_server" in sys.modules else "program"
    startup.act_as(os.environ[_ROLE])
    input_dump.does_not_cover("SGLang")
    yield from startup.part(call)
    startup.end(engine := None if call.error else config.introduce(call.result[2]), call.error)
    if engine and (watchdog := call.result[4]):
        _attach_watchdog(watchdog, engine, watchdog._processes, watchdog._names)


def _build(call: Call) -> Around:
    startup.act_as("engine_core")
    root, (replica, rank, _) = startup.begin(), config.ranks()
    compiles.home = place.Place(engine := config.introduce(call["port_args"], replica), rank)
    yield from _timed(span.WORKER_INIT)(call)
    startup.serving()
    if call.error is None:
        config.report_settings(engine, call.instance)
        # A server sends itself a request before it takes any, and what that one compiles is not late.
        is_warming = os.environ.get(_ROLE) == "api_server" and not config.of("serving").skip_server_warmup
        scheduler.adopt(call.instance, engine, rank, place.Task(span.STARTUP, root, {}, True) if is_warming else None)


def _layout(task: place.Task, call: Call) -> None:
    runner = call.instance
    if runner.is_draft_worker:
        return
    pool, page = runner.token_to_kv_pool, runner.page_size
    sizes = pool.get_kv_size_bytes()
    size = int(sum(sizes) if isinstance(sizes, tuple) else sizes)
    tensors = [each for name in ("k_buffer", "v_buffer", "kv_buffer") for each in vars(pool).get(name) or ()]
    described = [shapes.describe(each.shape, each.dtype) for each in tensors]
    warmup.note_layout(task, warmup.Layout(runner.max_total_num_tokens // page, page, 1, size, described, "tensors"))
    if tensors and (engine := compiles.home.engine):  # else it is several pools. Each has a page to pad with
        launch.describe(BlockSized(engine, size // (pool.size // page + 1) * config.ranks()[2]))


def _pools(task: place.Task, call: Call) -> None:
    tree = call.result.tree_cache
    if call.result.is_hybrid_swa or call.result.is_hybrid_ssm:
        task.attributes[attr.KV_IS_HYBRID] = True
    if (host := getattr(tree, "full_kv_pool_host", None)) is None:
        task.attributes[attr.HOST_TIER_ABSENT] = "--enable-hierarchical-cache is off"
    else:
        task.attributes |= {attr.HOST_TIER: "HiCache", attr.HOST_BLOCKS: host.logical_size // tree.page_size}


def _trace(call: Call) -> Around:
    """SGLang seeds `random` alike in every rank, so its spans need the ids of its own provider."""
    with own_tracing.caught(call["otlp_endpoint"], "sglang server") as tracers:
        yield
    for tracer in tracers:
        vars(sys.modules["sglang.srt.observability.trace"])["tracer"] = tracer


_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
HOOKS = [
    Hook("sglang.engine", "sglang.srt.server_args:prepare_server_args", startup.parsing_flags, optional=True),
    Hook("sglang.engine", "sglang.srt.server_args:ServerArgs.resolve_once", _resolve, optional=True),
    Hook("sglang.engine", "sglang.srt.entrypoints.engine:Engine._launch_subprocesses", _launch),
    Hook("sglang.watchdog", "sglang.srt.utils.watchdog:SubprocessWatchdog._check_processes", _check_children),
    Hook("sglang.worker", f"{_SCHEDULER}.__init__", _build, ("port_args",)),
    Hook("sglang.device", "sglang.srt.distributed.bootstrap:init_parallel_runtime", _timed(span.DEVICE_INIT)),
    Hook("sglang.load_model", f"{_RUNNER}.load_model", _timed(span.MODEL_LOAD)),
    Hook("sglang.kv_cache", f"{_RUNNER}.alloc_memory_pool", _timed(span.KV_CACHE_INIT, _layout)),
    Hook("sglang.kv_resize", f"{_RUNNER}.post_capture_resize_kv_pool", _timed(span.KV_CACHE_INIT, _layout)),
    Hook("sglang.warmup", f"{_SCHEDULER}.init_all_cuda_graphs", _timed(span.WARMUP)),
    Hook("sglang.tree", "sglang.srt.mem_cache.kv_cache_builder:build_kv_cache", _timed(span.SCHEDULER_INIT, _pools)),
    Hook("sglang.tracing", "sglang.srt.observability.trace:process_tracing_init", _trace, ("otlp_endpoint",)),
]

"""The hooks on the V1 scheduler."""

from contextvars import ContextVar
from typing import Any

from otel_llm_inference.capture import startup
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.engines.vllm.core import limits, per_step, results
from otel_llm_inference.engines.vllm.core.per_step import watch_of
from otel_llm_inference.engines.vllm.core.watch import Watch, cache_guard
from otel_llm_inference.engines.vllm.kv_cache import offload
from otel_llm_inference.journal.events import PrefixCacheReset
from otel_llm_inference.native import choose
from otel_llm_inference.patching import patcher
from otel_llm_inference.patching.hook import Around, Call, Hook
from otel_llm_inference.patching.hot import Hot
from otel_llm_inference.schema import attr, span

_cause: ContextVar[str] = ContextVar("otel_llm_inference.vllm.preemption_cause", default="memory")


def _hook(scheduler: Any) -> None:
    patcher.apply_to_class_of(scheduler, [*SCHEDULER_HOOKS, *results.hooks_for(scheduler)])


def adopt(scheduler: Any) -> Watch:
    _hook(scheduler)
    (watch := watch_of(scheduler)).review(scheduler)
    return watch


def _build(call: Call) -> Around:
    with startup.task(span.SCHEDULER_INIT, identity.introduce(call["vllm_config"]), None) as task:
        yield
        task.error = call.error
        if call.error is None:
            _hook(call.instance)
            task.attributes |= offload.describe(call.instance)
            if limits.is_hybrid(call.instance):
                task.attributes[attr.KV_IS_HYBRID] = True


def _preempt(scheduler: Any, request: Any) -> None:
    watch, id, held = watch_of(scheduler), request.request_id, None
    if watch.cache is not None:
        held = cache_guard.run(watch.cache.sizes)
        watch.cache.stale.add(id)
    watch.needs_review = True
    watch.prefilling.discard(id)
    watch.preempted(id, "recompute", request.num_computed_tokens, held, _cause.get())


def _load_failed(call: Call) -> Around:
    """From vLLM 0.36 a running request whose blocks could not be loaded is preempted, to compute them itself."""
    token = _cause.set("failed_load")
    yield
    _cause.reset(token)


def _review(_: object, scheduler: Any, first: Any, result: Any, error: BaseException | None) -> None:
    watch_of(scheduler).review(scheduler)


def _reset(_: object, scheduler: Any, first: Any, is_done: Any, error: BaseException | None) -> None:
    watch = watch_of(scheduler)
    if is_done:
        watch.unwritten.append(PrefixCacheReset(watch.engine))
    watch.review(scheduler)


SCHEDULER_HOOKS = [
    Hook("vllm.scheduler.add", "add_request", Hot(None, choose(per_step.added))),
    Hook("vllm.scheduler.schedule", "schedule", Hot(None, choose(per_step.scheduled))),
    Hook("vllm.scheduler.update", "update_from_output", Hot(None, choose(per_step.updated))),
    Hook("vllm.scheduler.preempt", "_preempt_request", Hot(_preempt)),
    Hook("vllm.scheduler.failed_load", "_handle_invalid_blocks", _load_failed, optional=True),
    Hook("vllm.scheduler.free", "_free_request", Hot(choose(per_step.freeing), _review)),
    Hook("vllm.scheduler.abort", "finish_requests", Hot(None, _review)),
    Hook("vllm.scheduler.pause", "set_pause_state", Hot(None, _review), optional=True),
    Hook("vllm.scheduler.reset", "reset_prefix_cache", Hot(None, _reset)),
]
HOOKS = [Hook("vllm.scheduler.init", "vllm.v1.core.sched.scheduler:Scheduler.__init__", _build, ("vllm_config",))]

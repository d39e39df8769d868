"""A continuous-batching manager's life: built, warmed up, given requests, and run on its thread."""

import weakref
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from otel_llm_inference import launch
from otel_llm_inference.capture import startup
from otel_llm_inference.engines.transformers import scheduler, session
from otel_llm_inference.engines.transformers.session import Session
from otel_llm_inference.journal.events import EngineDescribed, EngineStopping
from otel_llm_inference.patching import errors, patcher
from otel_llm_inference.patching.hook import Around, Call, Hook

_SETTINGS = "num_blocks", "num_sectors", "max_memory_percent", "max_batch_tokens", "max_requests_per_batch"
_sessions: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()


def _build(call: Call) -> Around:
    manager, own = call.instance, Session(call["model"], call["continuous_batching_config"])
    weakref.finalize(manager, own.rest)
    startup.begin(own.lane.key)
    yield
    if call.error is not None:
        own.ready(call.error)
        own.rest()
        return
    group = manager.distributed_helper
    own.rank, own.ranks, own.is_driver = group.global_rank, group.tp_size, manager.is_tp_driver
    _sessions[manager] = own
    found = {name: getattr(manager.continuous_batching_config, name, None) for name in _SETTINGS}
    launch.describe(EngineDescribed(own.lane.key, "settings", {name: each for name, each in found.items() if each}))
    # Only here is it known both that the request was accepted and what its id is, before the loop can take it.
    patcher.apply_to_object(manager.input_queue, [Hook("transformers.batching.submit", "put", partial(_submit, own))])


def _submit(own: Session, call: Call) -> Around:
    request = str(call.first.request_id)
    own.submitted(request)
    yield
    if call.error is not None:
        own.answered(request, "error", 0, type(call.error).__name__)
        own.forget(request)


def _warm_up(call: Call) -> Around:
    if own := _sessions.get(call.instance):
        with own.at_work():
            yield
        if call.error is not None:
            own.ready(call.error)


def _loop(call: Call) -> Around:
    if own := _sessions.get(call.instance):
        try:
            with own.at_work(), scheduler.watching(own):
                yield
            own.ready(call.error or call.instance.background_thread_status.fatal_error)
        finally:
            own.rest()


def _die(call: Call) -> None:
    if (own := session.running.get()) and not own.is_starting:
        launch.record(EngineStopping(own.lane.key, *errors.at_end(call["error"])))


_MANAGER = "transformers.generation.continuous_batching.continuous_api:ContinuousBatchingManager"
HOOKS = [
    Hook("transformers.batching.manager", f"{_MANAGER}.__init__", _build, ("model", "continuous_batching_config")),
    Hook("transformers.batching.prepare", f"{_MANAGER}.warmup", _warm_up),
    Hook("transformers.batching.loop", f"{_MANAGER}._run_generation_loop", _loop),
    Hook("transformers.batching.fatal", f"{_MANAGER}._handle_critical_error", _die, ("error",)),
]

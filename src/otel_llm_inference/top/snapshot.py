"""One moment of each engine, as the JSON that `top --json` prints and its view draws."""

from collections.abc import Iterator
from typing import Any

from otel_llm_inference.state.engine import Engine
from otel_llm_inference.state.preparation import Task
from otel_llm_inference.state.requests.request import Request
from otel_llm_inference.state.server_loops import blocked_in_words
from otel_llm_inference.top.watching import Host, WatchedLaunch

FORMAT, VERSION = "otel-llm-inference.top", 1
MIN_BLOCKED_NS = 1_000_000_000


def of_host(host: Host, now: int) -> dict[str, Any]:
    engines = [
        _engine(watched, engine, now)
        for watched in host.launches.values()
        for engine in watched.launch.engines.values()
        if engine.pids and not engine.has_ended
    ]
    return {"format": FORMAT, "version": VERSION, "engines": engines}


def _engine(watched: WatchedLaunch, engine: Engine, now: int) -> dict[str, Any]:
    first, last = watched.samples[engine.key][0], watched.samples[engine.key][-1]
    seconds, spent = (last.time - first.time) / 1e9 or 1, last.activities - first.activities
    pools = {
        tier: {state: getattr(pool, state) for state in ("active", "cached", "free", "reserved")}
        for tier, pool in engine.cache.pools.items()
    }
    return {
        "name": engine.seen.name,
        "version": engine.seen.version,
        "model": engine.seen.model,
        "pid": engine.scheduler.pid,
        "step": engine.steps.number,
        **_doing(watched, engine, now),
        "blocked_servers": [
            {"pid": loop.pid, "seconds": (now - loop.since) / 1e9, "state": blocked_in_words(loop.blocked)}
            for loop in watched.launch.server_loops.blocked(engine, now - MIN_BLOCKED_NS)
        ],
        "running": engine.scheduler.queues.running if engine.scheduler.queues else None,
        "waiting": engine.scheduler.queues.waiting + (engine.scheduler.queues.swapped or 0)
        if engine.scheduler.queues
        else None,
        "pool": pools,
        "retained_blocks": engine.cache.held_by_finished,
        "output_tokens_per_second": (last.output_tokens - first.output_tokens) / seconds,
        "prefill_tokens_per_second": (last.step_tokens["prefill"] - first.step_tokens["prefill"]) / seconds,
        "loop": {activity: nanoseconds / spent.total() for activity, nanoseconds in spent.most_common()},
        "requests": list(_requests(engine, now)),
        "unlisted_requests": max(0, queues.running + queues.waiting - len(engine.scheduler.requests))
        if (queues := engine.scheduler.queues)
        else 0,
    }


def _doing(watched: WatchedLaunch, engine: Engine, now: int) -> dict[str, Any]:
    step, since = engine.steps.running(), None
    preparing = (
        each for each in reversed(watched.launch.preparation.open.values()) if each.engine in (None, engine.key)
    )
    if work := next(preparing, None):
        activity = work.began.name.removeprefix("llm_inference.") if isinstance(work, Task) else "compile"
        since = work.since
    elif step is not None:
        activity, since = "step", max(step.time, engine.steps.last_progress)
    elif engine.scheduler.has_queued_work:
        activity, since = "between steps", max(engine.scheduler.has_had_work_since, engine.steps.last_progress)
    else:
        activity = "paused" if engine.scheduler.queues and not engine.scheduler.queues.is_empty else "idle"
    return {"activity": activity, "activity_seconds": since and max(0, now - since) / 1e9}


def _requests(engine: Engine, now: int) -> Iterator[dict[str, Any]]:
    """Oldest first. Of one whose arrival the ring no longer has, the age is not known."""
    received, last = engine.open_requests.by_id, engine.steps.last
    reason = (
        last.blocked_by
        if last is not None and engine.steps.in_flight
        else engine.admission.reason(
            -1, last.tokens if last and engine.scheduler.queues and engine.scheduler.queues.running else 0
        )
    )
    since = engine.steps.last_progress
    unread = (
        it
        for it in received.values()
        if it.engine == engine.key and it.queued is None and it.answered is None and (it.sent or 0) > since
    )
    for request in (
        *engine.scheduler.requests.values(),
        *(each for each in unread if each.id not in engine.scheduler.requests),
    ):
        known, row = received.get(request.id), engine.row(request.id)
        state = _state(engine, request)
        yield {
            "id": request.id,
            "state": state,
            "age_seconds": known and max(0, now - known.arrival) / 1e9,
            "prompt_tokens": row.prompt_tokens,
            "output_tokens": row.outputs,
            "blocks": row.device_blocks if engine.cache.tiers or engine.cache.holders else None,
            "tenant": known and known.tenant,
            "waiting_for": engine.admission.held.get(request.id, reason) if state in ("waiting", "preempted") else None,
        }


def _state(engine: Engine, request: Request) -> str:
    if (
        request.queued is None and request.id in engine.scheduler.requests
    ):  # it is known from a snapshot of those running
        return "decode" if engine.outputs.of(request) else "prefill"
    return "waiting" if request.phase.name == "queue" else request.phase.name

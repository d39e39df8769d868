"""A record as text for a terminal or a bug report."""

import textwrap
import time as clock
from collections.abc import Iterator
from datetime import UTC, datetime

from otel_llm_inference.blackbox import history
from otel_llm_inference.blackbox.history import History, PastStep
from otel_llm_inference.blackbox.record import Record
from otel_llm_inference.log import printable
from otel_llm_inference.state.server_loops import blocked_in_words
from otel_llm_inference.state.steps.step import Step
from otel_llm_inference.text import duration

_BLOCKS = {"device": "KV blocks", "host": "CPU blocks"}
_BLOCK_STATES = {"active": "in use", "cached": "in the prefix cache", "free": "free", "reserved": "reserved"}


def render(record: Record, steps: int, is_running: bool = False) -> str:
    return "\n".join(map(printable, _lines(record, steps, is_running)))


def _lines(record: Record, steps: int, is_running: bool) -> Iterator[str]:
    incident = record.incident
    if incident:
        yield f"{str(incident.get('kind')).capitalize()} at {incident.get('time')}: {incident.get('cause')}"
    elif is_running:
        yield "The engine is running, and these are its latest steps. `otel-llm-inference top` shows it live."
    else:
        yield "Journals that no reporter has closed: the engine was killed together with its reporter."
    engines = history.of_engines(record.journals, steps)
    if not isinstance(details := incident.get("details"), list) or not details:
        is_dead = not is_running and incident.get("kind", "crash") == "crash"
        details = [line for each in engines if is_dead and each.was_at_work for line in each.unusual()]
    yield from (f"  - {each}" for each in details)
    yield f"Record: {record.folder}"
    for engine in engines:
        yield ""
        yield from _engine(engine, is_running)
    if incident.get("stacks"):
        yield from ["", "Stacks", *str(incident["stacks"]).splitlines()]


def _engine(past: History, is_running: bool) -> Iterator[str]:
    engine = past.engine
    seen = engine.seen
    rank = f", data-parallel rank {seen.data_parallel_rank}" if seen.data_parallel_rank else ""
    yield f"Engine    {f'{seen.name} {seen.version}'.strip()}, model {seen.model}{rank}"
    for topic, values in engine.scheduler.descriptions.items():
        text = ", ".join(f"{name}={value}" for name, value in values.items())
        yield from textwrap.wrap(text, 110, initial_indent=f"{topic.capitalize():<10}", subsequent_indent=" " * 10)
    for tier, pool in engine.cache.pools.items():
        states = (f"{getattr(pool, state)} {words}" for state, words in _BLOCK_STATES.items())
        yield f"Pool      {_BLOCKS.get(tier, tier)}: {', '.join(states)}"
    if queues := engine.scheduler.queues:
        swapped = "" if queues.swapped is None else f", {queues.swapped} swapped"
        yield f"Requests  {queues.running} running, {queues.waiting} waiting{swapped}"
    for loop in past.frozen_servers:
        seconds, state = duration((loop.seen_blocked - loop.since) / 1e9), blocked_in_words(loop.blocked)
        yield f"Server    process {loop.pid} FROZEN for at least {seconds}: its event loop was {state}"
    yield from _leaks(past)
    if past.open_work:
        yield f"Inside    {' > '.join(name.removeprefix('llm_inference.') for name in past.open_work)}"
    if not past.steps:
        yield "No step had been scheduled."
    for step in past.steps.values():
        yield ""
        yield from _step(step, past, is_running)


def _leaks(past: History) -> Iterator[str]:
    for each in past.engine.cache.miscounts.values():
        yield f"Leak      {each.in_words}"
    if past.engine.cache.miscounts and past.ended:
        yield "  The requests that ended last, the latest first:"
        yield "    step  generated  peak blocks  reason  request"
        for end, step, blocks in reversed(past.ended):
            yield f"  {step:>6}  {end.output_tokens:>9}  {blocks:>11}  {end.reason:<6}  {end.request[:200]}"


def _outcome(step: Step, past: History, is_running: bool) -> str:
    if past.device_fault and step.number in past.suspects:
        cause = "THE LIKELIEST CAUSE" if step.number == past.suspects[0] else "A POSSIBLE CAUSE"
        what = f"FAILED with {step.error[0]}" if step.error else "was on the device"
        return f"{what}; {cause} of the device fault ({past.device_fault})"
    if step.error:
        return f"FAILED with {step.error[0]}"
    if step.is_complete:
        return f"took {(step.times[1] - step.times[0]) / 1e6:.1f} ms" if step.times and step.returned else "completed"
    missing, current = past.engine.steps.ranks_in(step), past.running
    waiting = f"; waiting for rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}" if missing else ""
    if is_running:
        return f"under way for {duration(max(0, clock.monotonic_ns() - step.time) / 1e9)}{waiting}"
    if not step.is_plain and (current is None or (current.number > step.number and step.returned and not missing)):
        return "its ranks had returned, and the scheduler had yet to read its output" if step.returned else "not run"
    if not step.is_plain and current is not None and current.number < step.number and not step.returned:
        return f"queued behind step {current.number}"
    return "DID NOT END" + (
        waiting or "; its ranks had returned, but the scheduler had no output" * bool(step.returned)
    )


def _step(step: PastStep, past: History, is_running: bool) -> Iterator[str]:
    engine, scheduled, time = past.engine, step.step.scheduled, past.epoch + step.step.time
    parts = [f"Step {scheduled.number} at {datetime.fromtimestamp(time / 1e9, UTC):%H:%M:%S.%f}"[:-3]]
    if scheduled.size is not None:
        parts.append(f"batch of {scheduled.size}")
    if scheduled.prefill_tokens is not None:
        parts.append(f"{scheduled.prefill_tokens} prefill and {scheduled.decode_tokens} decode tokens")
    yield f"{', '.join(parts)}: {_outcome(step.step, past, is_running)}"
    if step.preempted:
        yield f"  preempted: {', '.join(id[:200] for id in step.preempted)}"
    if not step.rows:
        return
    generated = "generated" if engine.outputs.are_tokens else "generated, at least"
    columns = ["prompt tokens", generated, *(words for tier, words in _BLOCKS.items() if tier in engine.cache.pools)]
    yield f"  {'  '.join(columns)}  request"
    for member in past.members(step):
        row, notes = step.rows[member.id], ", ".join(filter(None, [member.arrival, *member.work]))
        cells = (f"{'?' if cell is None else cell:>{len(name)}}" for name, cell in zip(columns, row, strict=False))
        yield f"  {'  '.join(cells)}  {member.id[:200]}" + (f"  ({notes})" if notes else "")

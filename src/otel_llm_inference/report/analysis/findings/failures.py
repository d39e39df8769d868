"""Crashes and stalls, and the requests, steps and commands that failed."""

import signal
from collections.abc import Iterator, Sequence

from otel_llm_inference.blackbox import location
from otel_llm_inference.report.analysis import remedies
from otel_llm_inference.report.analysis.finding import MAX_LISTED, About, Finding, Severity, examples
from otel_llm_inference.report.analysis.findings import frozen_server
from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.stalls import has_recovered, is_logging, places
from otel_llm_inference.report.model.telemetry import Span
from otel_llm_inference.report.wording import counted, duration, listed, moment, shortened
from otel_llm_inference.schema import attr, span
from otel_llm_inference.schema.outcomes import is_clients_fault

_NO_SPAN = "Only the metrics show it. Include the traces in the report to see where."
_FOR_DEVICE_FAULT = (
    "The traceback shows where the fault was noticed, and not the kernel that caused it. To find that, send those "
    "requests again with CUDA_LAUNCH_BLOCKING=1 and no CUDA graphs. Check the kernel's log for an Xid error too."
)
_NO_FAULT = ("unfinished", "SystemExit", "KeyboardInterrupt", "CancelledError", "GeneratorExit")
LOST_WITH_ENGINE = frozenset({"unfinished", "EngineDeadError"})  # a request's errors when its engine has gone
_ASKED_TO_STOP = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def _in_step(found: Span) -> str:
    step = found.attributes.integer(attr.STEP_NUMBER)
    return "" if step is None else f" in step {step:,}"


def _batch(found: Span) -> int:
    return found.requests_named or found.attributes.integer(attr.BATCH_SIZE) or 0


def _ranks_out(found: Span) -> Iterator[str]:
    if ranks := found.attributes.integers(attr.RANKS_NOT_RETURNED):
        yield f"{'Ranks' if len(ranks) > 1 else 'Rank'} {listed(ranks)} had not returned from the step."


def _first_of(batch: str, most: int = 200) -> str:
    """Half an id finds nothing, so a long list is cut between two requests."""
    whole = batch[:most].rpartition(", ")[0]
    return f"{whole} and others" if whole and len(batch) > most else shortened(batch, most)


def _suspects(crash: Span) -> Iterator[str]:
    steps, batches = crash.attributes.integers(attr.SUSPECT_STEPS), crash.attributes.texts(attr.SUSPECT_BATCHES)
    for at, (step, batch) in enumerate(zip(steps, batches, strict=False)):
        role = "was on the device too, and may have caused it" if at else "is the likeliest cause"
        yield f"Step {step:,} {role}." + (f" Its requests: {_first_of(batch)}." if batch else "")


def _circumstances(found: Span) -> Iterator[str]:
    yield from _ranks_out(found)
    if ids := found.attributes.texts(attr.REQUEST_IDS):
        yield About(f"Requests: {listed(ids[:4], last=', ')}{', ...' if _batch(found) > 4 else '.'}", found)


def _black_box(found: Span) -> str | None:
    path = found.attributes.text(attr.BLACKBOX_PATH)
    return path and f"For its last steps, run on the engine's host: {location.command_to_read(path)}"


def _to_prevent(crash: Span, flags: Flags) -> str:
    """What would keep an ordinary error from coming back, where the fatal step shows that."""
    untried, steps = crash.attributes.texts(attr.UNTRIED_OPTIONS), []
    if untried and (ids := crash.attributes.texts(attr.REQUEST_IDS)):
        # The flag is a limit on the count, and applies to prompts' logprobs too.
        flag = flags.phrase("logprobs", "at 0") if all(each.endswith("logprobs") for each in untried) else ""
        options = listed(map(shortened, untried))
        steps.append(f"Send {shortened(ids[0])} again to a spare engine to confirm that it is the cause.")
        steps.append(f"Until that is fixed, refuse requests with {options}{flag}.")
    if crash.attributes.text(attr.ERROR_TYPE) == "OutOfMemoryError":
        steps.append(
            f"A step needed more memory than start-up left free: give the KV cache less{flags.cache_size()}, "
            f"or make steps smaller{flags.budget()}."
        )
    return " ".join(steps)


def _when(recorded: Recorded, crashed: Sequence[Span]) -> str:
    """The times by which to look up the crashes in other logs."""
    times = [f"{moment(each.start):%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC" for each in crashed]
    if len(times) > 1:
        return f"The crashes were at {listed(times)}."
    return f"It crashed at {times[0]}, {duration((crashed[0].start - recorded.first_time) / 1e9)} into the recording."


def crashes(recorded: Recorded) -> Finding | None:
    crashed = recorded.spans(span.CRASH)
    count = recorded.incidents.crashes
    if not count:
        return None
    if not crashed:
        return Finding("crash", "error", f"The engine crashed {counted(count, 'time')}.", [], _NO_SPAN, count)
    first = crashed[0]
    pid, error = first.attributes.integer(attr.PID), first.attributes.text(attr.ERROR_TYPE)
    fault, suspects = first.attributes.text(attr.DEVICE_FAULT), [*_suspects(first)]
    summary = f"The engine crashed{', probably' * bool(fault and suspects)}{_in_step(first)}"
    summary += f", with {counted(_batch(first), 'request')} in the batch" if _batch(first) else ""
    if error == "killed":
        how = "was killed, aborted or hit a segmentation fault"
        advice = "Check the kernel's log for an out-of-memory kill."
    else:
        how = f"failed with {shortened(error or 'an error')}"
        advice = f"{_to_prevent(first, Flags(recorded))} The traceback is at the end of the engine's log.".lstrip()
    if fault:
        how += f" (device fault: {shortened(fault)})"
        advice = _FOR_DEVICE_FAULT
    stuck = (each for each in recorded.stalls if each.engine == first.engine and not has_recovered(each))
    if stall := next(stuck, None):
        summary += f", after a stall of at least {duration(stall.seconds)}"
        advice = "Start with the stall: whoever stops a stuck engine, such as you or a health check, causes this."
        advice = advice if error == "killed" else "Start with the stall. The traceback is in the engine's log."
    summary += f": {f'process {pid}' if pid else 'a process'} {how}."
    evidence = [shortened(each, 500) for each in first.attributes.texts(attr.CRASH_UNUSUAL)]
    if message := first.attributes.text(attr.CRASH_MESSAGE):
        evidence.append(f"{shortened(error or 'Error')}: {shortened(message, 400)}")
    evidence += [*_ranks_out(first), *suspects] if suspects else [*_circumstances(first)]
    evidence += [*[f"That is the first of {count:,} crashes."] * (count > 1), _when(recorded, crashed)]
    return Finding("crash", "error", summary, evidence, " ".join(filter(None, [advice, _black_box(first)])), count)


def stalls(recorded: Recorded) -> Finding | None:
    count = recorded.incidents.stalls
    if not count:
        return None
    if not recorded.stalls:
        return Finding(
            "stall", "error", f"The engine or its API server was stuck {counted(count, 'time')}.", [], _NO_SPAN, count
        )
    worst = max(recorded.stalls, key=lambda each: (not has_recovered(each), each.seconds))
    time = duration(worst.seconds) if has_recovered(worst) else f"at least {duration(worst.seconds)}"
    stack = worst.attributes.text(attr.STACKTRACE)
    if frozen_server.is_servers(worst):
        summary = f"The API server was frozen for {time}"
        summary += f", holding up {counted(_batch(worst), 'request')}" if _batch(worst) else ""
        evidence, advice = frozen_server.evidence(worst) or [*_where_stuck(stack or "")], frozen_server.advice(worst)
        evidence += ["Requests that were sent meanwhile were never read, and are not counted."] * (
            not has_recovered(worst)
        )
    elif worst.attributes.text(attr.STALL_KIND) == "starved":
        summary = f"The scheduler ran nothing for {time} while requests waited"
        evidence, advice = _why_starved(worst)
        stack = None if attr.WAITING_FOR in worst.attributes else stack
    else:
        summary = f"The engine was stuck{_in_step(worst)} for {time}"
        summary += f", holding up {counted(_batch(worst), 'request')}" if _batch(worst) else ""
        evidence = [*_where_stuck(stack or "")]
        advice = (
            "See what that code waits for; the page and --json have the stacks."
            if evidence
            else "Read the engine's log."
        )
        advice += " If it is in a collective, another rank has died or is out of step."
    if not frozen_server.is_servers(worst) and any(map(is_logging, places(stack or "")[:1])):
        advice = f"It was writing to its log, which may be a full pipe. {frozen_server.FOR_LOG}"
    summary += ", and then went on." if has_recovered(worst) else ", and did not recover."
    evidence += [*_circumstances(worst), *[f"That is the worst of {count:,} stalls."] * (count > 1)]
    seconds = sum(each.seconds for each in recorded.stalls)
    advice = " ".join(filter(None, [advice, _black_box(worst)]))
    return Finding("stall", "error", summary, evidence, advice, count, seconds, stack)


def _where_stuck(stacks: str) -> Iterator[str]:
    frames = places(stacks)
    for file, line, function in frames[:MAX_LISTED]:
        who = "It" if len(frames) == 1 else "A thread"
        yield f"{who} was in {shortened(function)} ({'/'.join(file.split('/')[-3:])}:{line})."


def _why_starved(stall: Span) -> tuple[list[str], str]:
    known = stall.attributes
    who, reason = shortened(known.text(attr.REQUEST_ID) or "?"), known.text(attr.WAITING_FOR)
    if reason == "grammar":
        advice = "Simplify that request's schema or grammar, or send it once at start-up: compiled grammars are cached."
        return [About(f"{who} was waiting for its structured-output grammar to compile.", stall)], advice
    if reason == "kv_transfer":
        advice = "Check the KV connector's log, and that the node or store that it loads from is up and can be reached."
        return [f"{who} was waiting for a KV connector to load its cache."], advice
    needed, free = known.integer(attr.BLOCKS_NEEDED), known.integer(attr.BLOCKS_FREE)
    advice = "See where the scheduler was; the page and --json have its stack."
    if needed is None or free is None:
        return [*_where_stuck(known.text(attr.STACKTRACE) or "")], advice
    if needed <= free:
        return ["It was not for want of KV blocks.", *_where_stuck(known.text(attr.STACKTRACE) or "")], advice
    evidence = [f"The oldest request, {who}, needs {counted(needed, 'more block')}; free: {free:,}."]
    if (retained := known.integer(attr.BLOCKS_RETAINED) or 0) >= needed - free:
        advice = f"Without a KV connector that is a leak. With one: {remedies.FOR_LEASES}"
        return [*evidence, f"Finished requests held {counted(retained, 'block')}."], advice
    return (
        evidence,
        "That request does not fit. Grow the KV cache, lower the longest request allowed, or look for a leak.",
    )


def failed_requests(recorded: Recorded) -> Finding | None:
    failed = [each for each in recorded.requests if each.error_type]
    if not (errors := recorded.census.errors):
        return None
    of_all = f"{errors.total():,} of {counted(max(recorded.request_count, errors.total()), 'request')}"
    evidence = examples(failed)
    if errors.keys() == {"unfinished"}:
        summary = f"{of_all} had not finished when the engine's process ended."
        advice = "That is expected if it was stopped under load. If not, read the end of its log."
        if recorded.spans(span.CRASH) or not all(map(has_recovered, recorded.stalls)):
            advice = f"Start with the {'crash' if recorded.spans(span.CRASH) else 'stall'} above."
        return Finding("failed-request", "warning", summary, evidence, advice, errors.total())
    kinds = listed(
        f"{count:,} with {'HTTP ' * kind.isdecimal()}{shortened(kind, 40)}" for kind, count in errors.most_common()
    )
    severity: Severity = "error" if "engine_error" in errors else "warning"
    advice = "The server's reply to each client says why, and its log may have a traceback."
    if all(map(is_clients_fault, errors)):
        advice = "The server refused them as bad requests. Its reply to each client says why."
    elif not all(kind.isdecimal() for kind in errors):
        # A request that ended with an HTTP status may never have reached the engine, so its id is in no log.
        in_engine = [each for each in failed if not (each.error_type or "").isdecimal()]
        evidence = examples(in_engine) or evidence
        advice = f"Search the engine's log for {'those ids' if in_engine else 'those errors'}."
        if recorded.spans(span.CRASH) and all(kind in LOST_WITH_ENGINE or kind.isdecimal() for kind in errors):
            advice = "Start with the crash above."
        if any(kind.isdecimal() for kind in errors):
            advice += " For an HTTP status, the server's reply to the client says why."
    return Finding("failed-request", severity, f"{of_all} failed: {kinds}.", evidence, advice, errors.total())


def failed_steps(recorded: Recorded) -> Finding | None:
    errors, is_exact = recorded.incidents.failed_steps()
    if not (
        kinds := [f"{count:,} with {shortened(kind, 40)}" for kind, count in errors.items() if kind not in _NO_FAULT]
    ):
        return None
    count = sum(count for kind, count in errors.items() if kind not in _NO_FAULT)
    summary = (
        f"{counted(count, 'step' if is_exact else 'traced step')} failed, and the program went on: {listed(kinds)}."
    )
    return Finding("failed-step", "warning", summary, [], "Search the engine's log for those errors.", count)


def failed_command(recorded: Recorded) -> Finding | None:
    codes = [code for code in recorded.metered.exit_codes if code and code - 128 not in _ASKED_TO_STOP]
    if not codes or recorded.spans(span.CRASH):
        return None
    if killed := [code - 128 for code in codes if code - 128 in set(signal.Signals)]:
        summary = f"The command was ended by {signal.Signals(killed[0]).name}."
        # To die with work is a crash, unless the engine had been asked to stop.
        if killed[0] == signal.SIGKILL and recorded.census.errors["unfinished"]:
            advice = "The engine was already stopping. Some kill themselves on their way out, as after Ctrl-C."
            return Finding("failed-command", "note", summary, [], advice, len(codes))
        advice = "Unless you sent that, check the kernel's log for an out-of-memory kill or a fault."
        return Finding("failed-command", "warning", summary, [], advice, len(codes))
    return Finding(
        "failed-command",
        "note",
        f"The command exited with code {codes[0]}.",
        [],
        "Read the end of its output.",
        len(codes),
    )

"""The words for uneven load: what happened, how to even it out, and each rank's share of the work."""

from collections.abc import Iterator

from otel_llm_inference.report.analysis.flags import Flags
from otel_llm_inference.report.model.figures import ranks
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.wording import counted, duration, share, shortened

MAX_RANKS = 16  # lines


def described(recorded: Recorded) -> str:
    found = recorded.imbalance
    where = f"at {found.busiest}" if found.busiest else "in one place"
    return (
        f"Requests queued {where} while {shortened(found.peer) or 'another'} had room: "
        f"{share(found.seconds, found.queued_seconds)} of their {duration(found.queued_seconds)} in queues."
    )


def advice(recorded: Recorded) -> str:
    enough = "The engines that you have are not all in use, so even the load out first."
    flags = Flags(recorded)
    if not recorded.imbalance.is_between_ranks:
        return f"{enough} Have the load balancer send each request to the one with the fewest open requests."
    if flags.engine == "sglang":
        by_load = f"Balance by load{flags.phrase('balancing', 'set to total_requests')}"
        return f"{enough} {by_load}, and leave routed_dp_rank out of requests."
    return (
        f"{enough} vLLM sends a request to the least loaded rank unless it names one, so leave out the header "
        "X-data-parallel-rank, or have your router pass over a rank that has a queue."
    )


def by_rank(recorded: Recorded) -> Iterator[str]:
    """Engines that are no ranks are set side by side only if their load was uneven."""
    shown, names = recorded.ranks, ranks.names(recorded.ranks)
    if len(shown) < 2 or not (any(each.rank for each in shown) or recorded.imbalance.is_main_cause):
        return
    if len(shown) > MAX_RANKS:
        by_work = sorted(shown, key=lambda each: (each.queued_seconds, each.step_seconds), reverse=True)
        shown = by_work[: MAX_RANKS // 2] + by_work[-MAX_RANKS // 2 :]
        yield f"the {MAX_RANKS // 2} busiest and the {MAX_RANKS // 2} idlest of {len(by_work):,}"
    for each in shown:
        figures = [counted(each.requests, "request")]
        if each.mean_batch_size is not None:
            figures += [counted(each.output_tokens, "output token"), f"mean batch {each.mean_batch_size:,.1f}"]
            figures.append(f"{duration(each.step_seconds)} in steps")
        if each.requests:
            queued = each.queued_seconds / each.requests
            figures.append(f"mean queue time {duration(queued)}" if queued else "no queue")
        yield f"{names[each.engine, each.rank]}: {', '.join(figures)}"

"""KV that did not get from a prefill node to a decode node."""

from otel_llm_inference.report.findings import remedies
from otel_llm_inference.report.findings.finding import Finding, examples
from otel_llm_inference.report.recorded import Recorded
from otel_llm_inference.report.wording import counted
from otel_llm_inference.schema import metric


def expired_leases(recorded: Recorded) -> Finding | None:
    firsts = (each.prefill_half or each for each in recorded.requests)
    expired = list({each.id: each for each in firsts if each.was_unread}.values())
    if not (count := max(len(expired), round(recorded.totals.sum(metric.KV_EXPIRED_LEASES)))):
        return None
    summary = f"The lease on the KV of {counted(count, 'prefill')} ran out before a decode node read it."
    if late := [each for each in recorded.requests if each.was_read_late]:
        evidence = [f"{counted(len(late), 'request')} read it later, so the output may be wrong.", *examples(late)]
        advice = "Raise kv_lease_duration, or find what holds requests up between the nodes."
        return Finding("expired-lease", "error", summary, evidence, advice, count)
    return Finding("expired-lease", "warning", summary, examples(expired), remedies.FOR_LEASES, count)


def failed_transfers(recorded: Recorded) -> Finding | None:
    count, _, failed = recorded.census.setbacks("failed_transfer")
    if not count:
        return None
    tokens = counted(sum(each.recomputed_tokens or 0 for each in failed), "token")
    again = tokens if len(failed) == count else "most of each prompt"
    summary = f"The KV of {counted(count, 'request')} did not reach the decode node, which computed {again} again."
    advice = remedies.remedy(recorded, "queue.kv_transfer")
    return Finding("failed-transfer", "warning", summary, examples(failed), advice, count)

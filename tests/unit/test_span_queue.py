"""Totals come before spans, and incidents before ordinary requests."""

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.trace import TraceState

from otel_llm_inference.ids import SpanIds
from otel_llm_inference.journal import events
from otel_llm_inference.reporter.otel import span_settings
from otel_llm_inference.reporter.otel.sdk_spans import readable
from otel_llm_inference.reporter.otel.span import Span
from support.folding import ENGINE, Fold
from support.in_memory import RESOURCE, decoded

VALUES = {"text": "\u00e9", "long": "x" * 99, "count": -3, "big": 1 << 40, "ratio": 0.5, "flag": False, "none": []}
VALUES |= {"counts": [0, 1, 1 << 40], "ratios": [0.0, 1.5], "texts": ["a", ""], "zero": 0, "one": 1, "true": True}
SPANS = [
    Span("root", 1 << 127, 1 << 63, None, 5, 9, VALUES),
    Span("child", 1, 2, 3, 5, 5, {}, "why", [SpanIds(4, 5)], TraceState([("a", "b"), ("c", "d")])),
]


def serve(run, id, reason="stop"):
    run.arrive(id)
    run.step(1, joined=[id])
    run.feed(events.RequestFinished(ENGINE, id, reason, 1, 10))


def test_ordinary_requests_are_shed_whole_and_counted_and_totals_stay_exact(caplog):
    run = Fold(queued_spans=40, step_spans="none")
    for number in range(100):
        serve(run, f"ordinary-{number}")
    serve(run, "failed", "error")
    run.feed(events.QueuesChanged(ENGINE, 1, 0), events.EngineStopping(ENGINE, "RuntimeError"))
    assert [span.name.rpartition(".")[2] for span in run.sent()[:2]] == ["crash", "request"]
    seen = run.read()
    requests = seen.spans("request")
    assert seen.span("request", {"request.id": "failed"}) is requests[-1]
    assert {len(seen.children(each)) for each in requests} == {2}
    assert 3 * len(requests) + seen.total("dropped", {"dropped.reason": "queue_full"}) == 3 * 101
    assert len(requests) == 13
    assert (seen.samples("gen_ai.server.request.duration"), seen.samples("step.duration")) == (101, 101)
    assert seen.total("tokens", {"token.type": "input"}) == 1010
    assert sum(record.levelname == "WARNING" for record in caplog.records) == 1


def test_while_the_fold_is_behind_only_ordinary_requests_wait():
    run = Fold(step_spans="none")
    run.exporter.is_behind(True)
    serve(run, "ordinary")
    serve(run, "failed", "error")
    assert [span["request.id"] for span in run.read().spans("request")] == ["failed"]
    run.exporter.is_behind(False)
    assert len(run.read().spans("request")) == 2


def test_a_trace_stays_bounded_when_its_requests_have_many_phases():
    run, headers = Fold(step_spans="none"), {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    ids = [str(number) for number in range(120)]
    for id in ids:
        run.feed(events.RequestReceived(ENGINE, id, None, 0, headers))
        run.feed(events.RequestQueued(ENGINE, id, "text_completion", 5, None))
    for step in range(1, 51):
        for id in ids:
            run.feed(events.RequestAdmitted(ENGINE, id, step, 0))
            run.feed(events.RequestPreempted(ENGINE, id, step, "recompute", 5, None, None, None))
    run.wait(1)
    for id in ids:
        run.feed(events.RequestFinished(ENGINE, id, "stop", 0, 5))
    requests = [span for span in run.sent() if span.name == "llm_inference.request"]
    assert 9_000 < sum(span.trace_id == 7 for span in run.sent()) <= 10_000
    assert [span.trace_id == 7 or span.links == (SpanIds(7, 9),) for span in requests] == [True] * 120


def test_our_otlp_equals_the_sdks():
    ours = decoded(SPANS, 100)
    theirs = encode_spans([readable(span, 100, RESOURCE) for span in SPANS])
    for request in ours, theirs:
        for span in request.resource_spans[0].scope_spans[0].spans:
            span.attributes.sort(key=lambda pair: pair.key)
            span.status.SetInParent()  # an absent status is an unset one
    assert ours == theirs


def test_a_value_that_otlp_lacks_becomes_text():
    request = decoded([Span("s", 1, 1, None, 0, 0, {"a": 1 << 70, "b": "\ud800"})], 0)
    [span] = request.resource_spans[0].scope_spans[0].spans
    assert [pair.value.string_value for pair in span.attributes] == [str(1 << 70), "\\ud800"]


@pytest.mark.parametrize("prefix", ["OTEL_", "OTEL_SPAN_"])
def test_the_standard_limits_apply_without_a_word(prefix, monkeypatch, caplog):
    monkeypatch.setenv(f"{prefix}ATTRIBUTE_COUNT_LIMIT", "3")
    monkeypatch.setenv(f"{prefix}ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
    monkeypatch.setenv("OTEL_SPAN_LINK_COUNT_LIMIT", "0")
    sent = []
    span_settings.limited(lambda spans, _: sent.extend(spans))(SPANS, 0)
    assert (sent[0].attributes, sent[1].links) == ({"text": "\u00e9", "long": "xxxx", "count": -3}, [])
    assert not caplog.records

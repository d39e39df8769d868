"""Engines, processes and labels come and go: the reporter stays the same size, and loses no total."""

import gc
import math
import time
from collections import Counter

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

from otel_llm_inference import Engine
from otel_llm_inference.journal import events, layout
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.launch import _descriptions as descriptions
from otel_llm_inference.launch import _flush as flush
from otel_llm_inference.reporter.otel import metrics
from otel_llm_inference.reporter.otel.instruments import mirror_on_instruments
from otel_llm_inference.reporter.otel.producer import StoreProducer
from otel_llm_inference.reporter.signals import ended_series
from otel_llm_inference.schema import metric
from otel_llm_inference.settings import Settings
from otel_llm_inference.state import indexes, turnover
from otel_llm_inference.top import watching
from support.folding import ENGINE, Fold
from support.in_memory import InMemoryReporter, journal_here


class Backend:
    """Adds up what arrives, as a time series database does."""

    def __init__(self, store):
        self.producer = StoreProducer(lambda: store)
        self.values = Counter()
        self.last = []

    def export(self, fails=False):
        [scope] = self.producer.produce()
        self.last = [(each, point) for each in scope.metrics for point in each.data.data_points]
        if fails:
            self.producer.take_back()
            return
        for each, point in self.last:
            key, value = (each.name, *point.attributes.items()), getattr(point, "count", None) or 0
            value = getattr(point, "value", value)
            if getattr(each.data, "aggregation_temporality", None) is AggregationTemporality.DELTA:
                value += self.values[key]
            assert value >= self.values[key] or not getattr(each.data, "is_monotonic", False)
            self.values[key] = value

    def total(self, metric):
        return sum(value for key, value in self.values.items() if key[0] == metric.name)


def serve(run, number, model="model", crashes=False):
    """One worker's whole life: a request of 10 prompt tokens, and one step."""
    key, pid = f"worker-{number}", 100 + number
    received = events.RequestReceived(key, "a", "a", run.now, None)
    received.tenant = "tenant"
    run.feed(events.EngineSeen(ENGINE, ENGINE, "toy", "1", "model"), pid=pid)  # as a fork repeats its parent's
    run.feed(events.EngineSeen(key, key, "toy", "1", model), events.PoolChanged(key, "device", 0, 0, 9, 0), pid=pid)
    run.feed(received, events.RequestQueued(key, "a", "text_completion", 10, None), pid=pid)
    run.feed(events.RequestAdmitted(key, "a", 1, 0), events.StepScheduled(key, 1, 1, ["a"], [], 10, 0), pid=pid)
    run.feed(events.LoopLagged(key, [1]), events.DumpWorked(1, 0, 0), pid=pid)
    if not crashes:
        run.feed(events.StepExecuted(key, 1, 0, run.now, run.now, None), events.StepCompleted(key, 1, 1), pid=pid)
        answered = events.RequestAnswered(key, "a", "stop", 1)
        run.feed(events.RequestFinished(key, "a", "stop", 1, 10), answered, pid=pid)
    run.exporter.process_ended(pid, run.now)
    run.wait(0.02)


def objects_held(root):
    """Those that it can reach, leaving out code."""
    seen, pending = set(), [root]
    while pending:
        each = pending.pop()
        if id(each) not in seen and not isinstance(each, type) and not callable(each):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return len(seen)


@pytest.fixture(params=["cumulative", "delta"])
def temporality(request, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", request.param)


@pytest.mark.usefixtures("temporality")
@pytest.mark.parametrize("model", ["model", "model-{}"], ids=["one model", "a model each"])
@pytest.mark.parametrize("outage", [False, True], ids=["up", "down"])
def test_the_reporter_stays_one_size_and_every_exporter_gets_every_total(monkeypatch, model, outage):
    monkeypatch.setattr(turnover, "MAX_FORGOTTEN_KEYS", 20)
    monkeypatch.setattr(indexes, "MAX_VACANT_MODELS", 4)
    monkeypatch.setattr(ended_series, "MAX_SPARE_INDEXES", 2)
    monkeypatch.setattr(metrics, "_MAX_WINDOWS", 1)
    monkeypatch.setattr(metrics, "MAX_HISTOGRAM_SERIES", 4)
    run, sizes = Fold(), []
    steady, other = Backend(run.store), Backend(run.store)
    for number in range(1, 181):
        serve(run, number, model.format(number), crashes=number % 10 == 3 and number < 30)
        if number % 10 == 0:
            steady.export()
            other.export(fails=outage or number % 30 == 0)
            run.sent().clear()
        if number % 90 == 0:
            sizes.append((len(steady.last), objects_held(run.exporter)))
    assert sizes[1][0] <= sizes[0][0]
    assert sizes[1][1] <= sizes[0][1] + 45  # fewer than one for each worker
    run.wait(5)
    for backend in steady, other:
        backend.export()
        assert backend.total(metric.REQUEST_DURATION) == 180
        assert backend.total(metric.STEP_TOKENS) == 1800
        assert backend.total(metric.CRASHES) == 3
        assert backend.total(metric.DROPPED) == 0
    run.read()


def test_recycled_workers_make_no_new_series_for_the_backend():
    run = Fold()
    backend, counts = Backend(run.store), []
    for number in range(1, 101):
        serve(run, number)
        backend.export()
        counts.append(len(backend.values))
    assert counts[-1] == counts[30]


def test_a_new_model_keeps_its_name_while_exports_arrive_and_on_spans_always():
    run = Fold()
    backend = Backend(run.store)
    for number in range(200):
        serve(run, number, f"model-{number}")
        if number % 10 == 0:
            backend.export(fails=number >= 100)
    assert {f"model-{number}" for number in range(90)} <= {
        dict(key[1:]).get("gen_ai.request.model") for key in backend.values
    }
    assert len({span["gen_ai.request.model"] for span in run.read().spans("request")}) == 200


def test_instruments_of_the_sdk_which_never_forgets_get_every_total_in_few_series():
    run, reader = Fold(), InMemoryMetricReader()
    mirror_on_instruments(run.store, provider := MeterProvider([reader], shutdown_on_exit=False))
    for number in range(200):
        serve(run, number, f"model-{number}")
    [[scope]] = (each.scope_metrics for each in reader.get_metrics_data().resource_metrics)
    points = {each.name: each.data.data_points for each in scope.metrics}
    assert sum(point.value for point in points[metric.STEP_TOKENS.name]) == 2000
    assert len(points[metric.REQUEST_DURATION.name]) < 100
    provider.shutdown()


def test_no_request_runs_or_waits_in_an_engine_that_has_died():
    run = Fold()
    run.feed(events.QueuesChanged(ENGINE, 3, 5))
    assert run.read().total("request.active") == 8
    run.exporter.process_ended(1, run.now)
    assert (run.read().total("request.active"), run.read().total("crashes")) == (0, 1)


def test_error_types_past_the_limit_are_still_errors():
    run = Fold()
    for number in range(300):
        run.feed(events.RequestRejected(ENGINE, None, run.now, None, "chat", 400 + number))
    points = run.read().points("gen_ai.server.request.duration")
    assert (len(points), sum(point.count for point in points)) == (65, 300)
    assert points[-1]["error.type"] == "other"


def test_an_engine_that_starts_again_after_it_was_forgotten_is_reported():
    run = Fold()
    run.feed(events.EngineStopping(ENGINE, None))
    for number in range(20):
        serve(run, number)
        run.wait(1)
    assert ENGINE not in run.exporter.launch.engines
    run.feed(events.StartupEnded(1, ENGINE, None))
    run.arrive("a")
    run.feed(events.StepScheduled(ENGINE, 1, 1, ["a"], [], 10, 0))
    run.wait(31)
    assert run.read().total("stalls") == 1


def test_engines_that_one_process_makes_and_drops_are_forgotten():
    with journal_here(Settings()) as writer:
        reporter = InMemoryReporter(Settings(), writer.path.parent)
        backend, _kept = Backend(reporter.store), Engine("toy", model="kept")
        for _ in range(50):
            engine = Engine("toy", model="dropped")
            engine.add_request("a", prompt_tokens=4)
            with engine.step(prefill={"a": 4}):
                pass
            engine.finish_request("a")
        flush()
        reporter.follower.poll(hold_back=0)
        assert len({engine for _, engine, _ in descriptions}) == 2  # which every fork would repeat
    backend.export()
    models = Counter(each.seen.model for each in reporter.exporter.launch.engines.values())
    assert models == {"kept": 1, "dropped": turnover.MAX_ENDED_INSTANCES + 1}
    assert (backend.total(metric.STEP_TOKENS), backend.total(metric.CRASHES)) == (200, 0)


def test_top_shows_no_engine_of_a_process_that_has_ended_and_stays_one_size(tmp_path, monkeypatch):
    monkeypatch.setattr(turnover, "MAX_FORGOTTEN_KEYS", 5)
    monkeypatch.setattr(watching, "HOLD_BACK_NS", 0)
    monkeypatch.setattr(watching, "WINDOW_NS", 0)
    monkeypatch.setattr(watching, "SAMPLE_NS", math.inf)
    watched, sizes = watching.WatchedLaunch(tmp_path), []
    for number in range(60):
        writer, key = JournalWriter(tmp_path, layout.RING_OFFSET + (1 << 16)), f"worker-{number}"
        writer.append([events.EngineSeen(key, key, "toy", "1", "model"), events.QueuesChanged(key, 1, 0)])
        watched.update(time.monotonic_ns())
        assert [each.key for each in watched.launch.engines.values() if not each.has_ended] == [key]
        writer.close()
        writer.path.unlink()
        watched.update(time.monotonic_ns())
        sizes.append(objects_held(watched))
    assert sizes[-1] <= sizes[20] + 20

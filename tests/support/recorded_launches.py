"""Feeds a recorded launch to the reporter on a clock of the test's own, with scripted readings of /proc."""

import gzip
import json
import re
import time
from collections import deque
from unittest.mock import patch

from otel_llm_inference.journal import records
from otel_llm_inference.reporter.otel.metrics import Distribution
from otel_llm_inference.reporter.probes import kernel
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.slowdowns.evidence import Times
from support.in_memory import InMemoryReporter

POLL_NS, HOLD_BACK_NS = 200_000_000, 50_000_000
HINDRANCES = "stopped", "run_queue", "throttled", "gc", "asleep"
SLOWDOWN = "llm_inference.slowdown"


def load(path):
    """A launch's records, from all of its journals, in order of time."""
    return records.decode(gzip.decompress(path.read_bytes()))


class Host:
    """In place of /proc and of the reporter's forensics. Every thread has the hindrance during the given times."""

    def __init__(self, hindrance, times):
        self.now, self._hindrance, self._times = 0, hindrance, times

    def _so_far(self, hindrance):
        hindered = sum(max(0, min(self.now, end) - start) for start, end in self._times)
        return hindered if hindrance == self._hindrance else 0

    def read_thread(self):
        on_cpu = self.now - self._so_far("asleep")
        is_stopped = self._hindrance == "stopped" and any(start <= self.now < end for start, end in self._times)
        return Times(self._so_far("run_queue"), self._so_far("throttled"), on_cpu, is_stopped, on_cpu)

    def collection_times(self, pid):
        return [0, 0, self._so_far("gc")]

    def sample_stacks(self, pids, nanoseconds):
        pass

    def stacks(self, titles):
        return "\n".join(titles.values())

    def keep(self, kind, cause, stacks="", details=()):
        return None


def report(launch, hindrance=None, times=()):
    """The spans and the last metrics of the whole launch. Each process ends with its last record."""
    host, waiting = Host(hindrance, times), deque(launch)
    ends = {record.pid: record.time for record in launch}
    clocks = patch.multiple(time, monotonic_ns=lambda: host.now, time_ns=lambda: host.now + 10**18)
    with clocks, patch.object(kernel.Thread, "read", host.read_thread):
        host.now = launch[0].time
        reporter = InMemoryReporter(Settings(stall_seconds=2), forensics=host)
        while ends:
            host.now += POLL_NS
            until, due = host.now - HOLD_BACK_NS, []
            while waiting and waiting[0].time <= until:
                due.append(waiting.popleft())
            reporter.exporter.feed(due)
            for pid in [pid for pid, end in ends.items() if end <= until]:
                del ends[pid]
                reporter.exporter.process_ended(pid, until)
            reporter.exporter.tick(until)
        reporter.exporter.close(host.now)
        return reporter.sent(), reporter.store.snapshot()


def signals(launch):
    """One line for each span and series. Then the slowdowns again, with each hindrance in force while they lasted."""
    (spans, metrics), first = report(launch), launch[0].time
    lines = _spans(spans, first) + _series(metrics)
    if slow := [(span.start, span.end) for span in spans if span.name == SLOWDOWN]:
        for hindrance in HINDRANCES:
            found = [span for span in report(launch, hindrance, slow)[0] if span.name == SLOWDOWN]
            lines += [f"{hindrance}: {line}" for line in _spans(found, first)]
    return lines


def _spans(spans, first):
    """Ids are random, so a parent or a link is given by its name."""
    names = {span.span_id: span.name for span in spans}
    return sorted(
        _line(
            span.name,
            [span.start - first, span.end - first, span.error],
            [names.get(id, "absent") for id in (span.parent_id, *(link.span_id for link in span.links)) if id],
            dict(span.attributes),
        )
        for span in spans
    )


def _series(snapshot):
    return sorted(
        _line(metric.name, dict(labels), [sum(value.counts), value.total] if isinstance(value, Distribution) else value)
        for metric, series in snapshot.items()
        for labels, value in series.items()
    )


def _line(*values):
    """Python releases add floats up differently, in the last digits."""
    rounded = json.loads(json.dumps(values), parse_float=lambda text: float(f"{float(text):.9g}"))
    line = json.dumps(rounded, sort_keys=True, separators=(",", ":")).replace("llm_inference.", "")
    return re.sub(r"rejected-\w{16}", "rejected", line)  # the rest of that id is random

"""`top` leaves out old steps and ended requests, and shows what it would have shown from the whole journals."""

import os
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import pytest

from otel_llm_inference import Engine, native, settings
from otel_llm_inference.journal import events, layout
from otel_llm_inference.journal.tail import PassiveReader
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from otel_llm_inference.top import skimming, snapshot, watching
from support import recorded_launches
from support.in_memory import journal_here

STEPS, LATER_NS = 1500, 60 * 10**9


class Views:
    """The views of one folder, skimmed and whole, and how many steps each has folded."""

    def __init__(self, folder, now):
        self.steps = Counter()
        self.skimmed = self._of(folder, "skimmed", now)
        with patch.object(skimming.SkimmedJournal, "cuts", lambda _: {}):
            self.whole = self._of(folder, "whole", now)

    def _of(self, folder, name, now):
        def count(*_):
            self.steps[name] += 1

        host = watching.Host(settings.Settings(), folder)
        host.launches[folder] = watched = watching.WatchedLaunch(folder)
        watched.launch._observer.step_scheduled = count
        watched.update(now)
        return snapshot.of_host(host, now)["engines"]


def serve(engine):
    """One request runs throughout, one waits throughout, and short ones come and go under two ids."""
    engine.set_kv_cache(blocks=1000, block_size=16, block_bytes=1)
    engine.add_request("long", prompt_tokens=40, tenant="blue")
    engine.add_request("patient", prompt_tokens=9, tenant="green")
    for step in range(STEPS):
        short, prefill = f"short-{step // 10 % 2}", {} if step else {"long": 40}
        if step % 10 == 0:
            engine.add_request(short, prompt_tokens=5 + step)
            engine.set_blocks(short, device=[999])
            prefill[short] = 5 + step
        engine.set_blocks("long", device=range((40 + step) // 16 + 1))
        with engine.step(prefill=prefill, decode=[each for each in ("long", short) if each not in prefill]):
            pass
        if step % 10 == 9 and step < STEPS - 1:
            engine.finish_request(short)


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(layout, "SNAPSHOT_EVERY_BYTES", 1 << 14)
    with journal_here(settings.Settings()) as found:
        yield found


def test_open_requests_keep_their_ages_tenants_and_counts(writer):
    serve(Engine("toy", model="none"))
    views = Views(writer.path.parent, time.monotonic_ns() + LATER_NS)
    assert views.skimmed == views.whole
    fields = "id", "state", "tenant", "prompt_tokens", "output_tokens"
    assert [[each[field] for field in fields] for each in views.skimmed[0]["requests"]] == [
        ["long", "decode", "blue", 40, STEPS],
        ["patient", "waiting", "green", 9, 0],
        ["short-1", "decode", None, STEPS - 5, 10],
    ]
    assert views.skimmed[0]["output_tokens_per_second"] == 0
    assert views.steps["skimmed"] < views.steps["whole"] / 4


def test_the_steps_that_the_rates_need_are_all_kept(writer, monkeypatch):
    serve(Engine("toy", model="none"))
    times = [each.time for each in PassiveReader(writer.path).read_new()]
    monkeypatch.setattr(watching, "HOLD_BACK_NS", 0)
    monkeypatch.setattr(watching, "WINDOW_NS", max(times) - times[-len(times) // 4])
    monkeypatch.setattr(watching, "SAMPLE_NS", 0)
    views = Views(writer.path.parent, max(times))
    assert views.skimmed == views.whole
    assert views.skimmed[0]["output_tokens_per_second"] > 0
    assert views.steps["skimmed"] < views.steps["whole"] / 2


def test_blocks_that_an_ended_request_has_kept_are_still_shown(tmp_path):
    held = events.BlocksChanged("e", counts={"leaky": (7, 0, 0)})
    recorded = [
        [events.RequestQueued("e", "leaky", "chat", 9, None), held],
        [events.RequestFinished("e", "leaky", "stop", 1, 9)],
    ]
    for number in range(1, 500):
        recorded += [[events.StepScheduled("e", number, 0, [], [], 0, 0)], [events.StepCompleted("e", number, 0)]]
        recorded += [[events.Snapshot("e", [], {}, held)]] * (number % 100 == 0)
    write_journal(tmp_path, recorded)
    [engine] = Views(tmp_path, time.monotonic_ns() + LATER_NS).skimmed
    assert engine["retained_blocks"] == 7


def test_a_leak_after_the_steps_that_were_left_out_is_still_shown_once_the_engine_is_idle(tmp_path):
    recorded = [[events.QueuesChanged("e", 1, 0)]]
    for number in range(1, 500):
        recorded += [[events.StepScheduled("e", number, 0, [], [], 0, 0)], [events.StepCompleted("e", number, 0)]]
        recorded += [[events.Snapshot("e", [])]] * (number % 100 == 0)
    recorded += [
        [events.RequestQueued("e", "leaky", "chat", 9, None), events.BlocksChanged("e", counts={"leaky": (7, 0, 0)})],
        [events.RequestFinished("e", "leaky", "stop", 1, 9), events.QueuesChanged("e", 0, 0)],
    ]
    write_journal(tmp_path, recorded)
    views = Views(tmp_path, time.monotonic_ns() + LATER_NS)
    assert views.steps["skimmed"] < views.steps["whole"]
    assert views.skimmed[0]["retained_blocks"] == views.whole[0]["retained_blocks"] == 7


def test_rates_do_not_reach_back_over_a_lull_that_a_new_request_has_ended(monkeypatch):
    monkeypatch.setattr(native, "extension", None)  # whose clock cannot be set
    now = time.monotonic_ns()
    with patch.object(time, "monotonic_ns", lambda: now), journal_here(settings.Settings()) as writer:
        engine = Engine("toy", model="none")
        now += LATER_NS
        engine.add_request("early", prompt_tokens=40)
        with engine.step(prefill={"early": 40}):
            pass
        now += LATER_NS
        engine.add_request("late", prompt_tokens=9)
        [shown] = Views(writer.path.parent, now + 10**9).skimmed
    assert (len(shown["requests"]), shown["prefill_tokens_per_second"]) == (2, 0)


def write_journal(folder, recorded):
    with closing(JournalWriter(folder, layout.RING_OFFSET + (1 << 20))) as writer:
        writer.append_lasting(events.EngineSeen("e", "e", "toy", "1", "model"))
        for each in recorded:
            writer.append(each)


def with_snapshots(recorded):
    """The samples are too short to have any. These name no blocks, so the requests' blocks are not compared."""
    launch, gauges = Launch(Observer()), {}
    for record in recorded:
        launch.feed([record])
        added = []
        for each in record.events:
            if isinstance(each, events.PoolChanged | events.QueuesChanged):
                gauges[type(each), getattr(each, "tier", None)] = each
            elif isinstance(each, events.StepScheduled) and each.number % 30 == 0:
                engine = launch.engines[each.engine]
                started = {id: engine.row(id)[:2] for id in engine.cache.holders}
                added = [events.Snapshot(each.engine, engine.steps.last.requests, started), *gauges.values()]
        yield record.time, record.pid, [*record.events, *added]


@pytest.mark.parametrize("name", ["vllm-serve-every-wait", "vllm-preemptions-and-compiles", "sglang-offline"])
def test_real_launches_look_the_same_at_every_moment(name, tmp_path, monkeypatch):
    recorded = [*with_snapshots(recorded_launches.load(Path(__file__).parents[1] / f"samples/launches/{name}.json.gz"))]
    monkeypatch.setattr(native, "extension", None)  # whose clock cannot be set
    monkeypatch.setattr(watching, "WINDOW_NS", 10**7)
    monkeypatch.setattr(watching, "SAMPLE_NS", 10**7)
    writers, steps, listed = {}, Counter(), 0
    with ExitStack() as stack:
        for at, (now, pid, some) in enumerate(recorded):
            with patch.object(time, "monotonic_ns", lambda now=now: now), patch.object(os, "getpid", lambda it=pid: it):
                if pid not in writers:
                    writers[pid] = stack.enter_context(closing(JournalWriter(tmp_path, 8 << 20)))
                for each in some:
                    write(writers[pid], each)
            if at % (len(recorded) // 12) == 0:
                views = Views(tmp_path, now + watching.HOLD_BACK_NS)
                assert [*map(listing, views.skimmed)] == [*map(listing, views.whole)]
                steps.update(views.steps)
                listed += sum(len(each["requests"]) for each in views.whole)
    assert listed
    assert steps["skimmed"] < steps["whole"] * 0.75


def listing(engine):
    """Rates are left out too, since their samples fall at other moments."""
    fields = "step", "activity", "activity_seconds", "running", "waiting", "pool", "unlisted_requests"
    return [engine[each] for each in fields], [each | {"blocks": None} for each in engine["requests"]]


def write(writer, event):
    if isinstance(event, events.LastingEvent):
        writer.append_lasting(event)
    else:
        writer.append([event])

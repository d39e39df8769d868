"""A random scheduler that overlaps its steps and uses ids again, through the recorder for pages that have no ids."""

import logging
import random
import re
from array import array
from dataclasses import dataclass
from operator import attrgetter

import pytest

from otel_llm_inference import launch, native
from otel_llm_inference.capture.scheduler import digests, paging
from otel_llm_inference.journal import events, tail
from otel_llm_inference.settings import Settings
from otel_llm_inference.state.launch import Launch
from otel_llm_inference.state.observer import Observer
from support.in_memory import journal_here

PAGE, POOL = 4, 10_000
READ = paging.RequestReaders(
    attrgetter("id"), attrgetter("tokens"), lambda each: (each.prompt, 0), attrgetter("is_gone")
)


@dataclass(eq=False)
class Request:
    id: str
    prompt: int
    tokens: int = 0
    is_gone: bool = False

    @property
    def pages(self):
        return -(-self.tokens // PAGE)


def play(functions, steps):
    """Return each step's batch and holders, the output tokens, and each request's pages at its end."""
    launch.describe(events.EngineSeen("engine", "engine", "toy", "1", "model"))
    recorder, draw = paging.PagingRecorder("engine", PAGE, READ, grows_by_one=True), random.Random(0)
    running, waiting, in_flight, truth, outputs, ends = [], [], [], {}, 0, []
    for number in range(1, steps + 1):
        if (id := f"request-{draw.randrange(12)}") not in recorder.requests:
            waiting.append(request := Request(id, draw.randint(1, 30)))
            recorder.requests[id] = request
            recorder.queued(id, "text_completion", request.prompt, None)
        if len(running) > 2 and draw.random() < 0.1:
            waiting.append(request := running.pop())
            recorder.retract(request.id, request.tokens)
            in_flight = [[each for each in batch if each is not request] for batch in in_flight]
        decoding = [each for each in running if draw.random() < 0.9] if draw.random() < 0.7 or not waiting else []
        starting = [waiting.pop(0)] if waiting and (not decoding or draw.random() < 0.1) else []
        decoding = decoding or ([] if starting else running[:])
        for request in decoding:
            request.tokens += 1
        for request in starting:
            request.tokens = request.prompt
            recorder.start(request.id, 0, request.prompt, 0)
            running.append(request)
        if starting:
            recorder.step(starting + decoding, {each.id: each.prompt for each in starting}, len(decoding), 0, [])
        else:
            functions.decode(recorder, decoding, len(decoding), 0)
        held = sum(each.pages for each in running)
        functions.report(recorder, False, False, (held, 0, POOL - held))
        truth[number] = sorted(each.id for each in starting + decoding), {each.id: each.pages for each in running}, held
        in_flight.append(starting + decoding)
        if len(in_flight) > 1:
            served = [each for each in in_flight.pop(0) if each in running]
            outputs += len(served)
            functions.complete(recorder, 0, None, False)
            for request in (each for each in served if len(running) > 1 and draw.random() < 0.1):
                running.remove(request)
                ends.append(request.pages)
                recorder.finish(request.id, "stop", 0, request.tokens)
            recorder.flush()
    return truth, outputs, ends


class StrictObserver(Observer):
    def fold_failed(self, error):
        raise error


def fold(writer):
    with writer.path.open("rb") as file:
        journal = tail.read(file)
    state, steps = Launch(StrictObserver()), {}
    for record in journal.records:
        state.feed([record])
        if any(isinstance(event, events.StepScheduled) for event in record.events):
            engine = state.engines["engine"]
            holders = {id: held[0] for id, held in engine.cache.holders.items()}
            pool = engine.cache.pools.get("device")
            steps[engine.steps.number] = sorted(engine.steps.last.requests), holders, pool and pool.active
    return steps, state.engines["engine"]


@pytest.fixture(params=["python", "extension"])
def functions(request):
    return paging if request.param == "python" else native.extension or pytest.skip("there is no extension")


def test_every_step_is_folded_as_it_was(functions):
    with journal_here(Settings()) as writer:
        truth, outputs, _ = play(functions, 600)
        steps, engine = fold(writer)
    assert steps == truth
    assert engine.totals.tokens["output"] == outputs


def test_the_end_of_a_journal_is_right_from_its_first_snapshot(functions):
    with journal_here(Settings(), ring_bytes=1 << 16) as writer:
        truth, _, _ = play(functions, 2000)
        steps, _ = fold(writer)
    assert 1 not in steps
    later = list(steps)[len(steps) // 2 :]
    assert [steps[each] for each in later] == [truth[each] for each in later]


def test_nothing_piles_up_when_results_and_ends_are_not_seen(functions):
    with journal_here(Settings(), ring_bytes=1 << 16):
        recorder = paging.PagingRecorder("engine", PAGE, READ, grows_by_one=True)
        for number in range(2000):
            request = recorder.requests[str(number)] = Request(str(number), 1, 1)
            recorder.queued(request.id, "text_completion", 1, None)
            recorder.start(request.id, 0, 1, 0)
            recorder.step([request], {request.id: 1}, 0, 0, [])
            functions.decode(recorder, [request], 1, 0)
            functions.report(recorder, False, False, (1, 0, POOL - 1))
            request.is_gone = True
    assert max(map(len, (recorder.requests, recorder.running, recorder.batch, recorder.in_flight))) < 200


def test_the_request_log_has_the_pages_that_decoding_added(functions, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("otel_llm_inference"), "propagate", True)
    with journal_here(Settings(log_requests=True)), caplog.at_level(logging.INFO, "otel_llm_inference"):
        _, _, ends = play(functions, 200)
    peaks = [int(each) for each in re.findall(r"peak KV blocks (\d+)", caplog.text)]
    assert all(peak >= last for peak, last in zip(peaks, ends, strict=True))


@pytest.mark.skipif(native.extension is None, reason="there is no extension")
@pytest.mark.parametrize(("count", "first"), [(0, 0), (15, 0), (16, 0), (100, 0), (100, 3), (100, 9)])
def test_both_twins_give_the_same_digests(count, first):
    arguments = array("q", range(count)), 8 * 16, first, digests.KEY, digests.MASK
    assert native.extension.chained(*arguments) == digests.chained(*arguments)
    assert len(digests.chained(*arguments)) == max(0, count // 16 - first)


def test_a_digest_stands_for_all_that_is_before_it_and_for_the_salt():
    ours, other = digests.of_tokens([1, 2, 3, 4], 2), digests.of_tokens([0, 2, 3, 4], 2)
    assert len({*ours, *other, *digests.of_tokens([1, 2, 3, 4], 2, salt="tenant")}) == 6
    assert digests.of_tokens([1, 2, 3, 4, 5], 2, first=1) == ours[1:]

"""The extension and its twin record the same of a server's batches."""

import time
from types import SimpleNamespace

import pytest

from otel_llm_inference import native
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.engines.vllm.serving import per_batch
from otel_llm_inference.journal import events
from otel_llm_inference.journal.reader import JournalReader
from otel_llm_inference.settings import Settings
from support.folding import ENGINE
from support.in_memory import journal_here
from support.paced import Paced

twins = pytest.mark.parametrize("choose", [native.choose, lambda twin: twin], ids=["as installed", "in Python"])


class Processor:
    pass


class Server:
    """Takes up batches of outputs for requests whose ids are letters."""

    def __init__(self, choose, ids):
        self._choose, self._processor = choose, Processor()
        self.streams = per_batch.streams.attach(self._processor, Streams(ENGINE))
        for id in ids:
            self.streams.open(id)

    def batch(self, ids):
        outputs = [SimpleNamespace(request_id=id) for id in ids]
        state = self._choose(per_batch.take_up)(self._processor, outputs)
        time.sleep(0.001)
        self._choose(per_batch.handed_on)(state, self._processor, outputs, None, None)


def batches_in(journal):
    (reader := JournalReader(journal.path)).drain()
    records, _ = reader.take(time.monotonic_ns())
    reader.close()
    return [each for record in records for each in record.events if type(each) is events.OutputsHandedOn]


def streaming(*ids):
    run = Paced()
    for id in ids:
        received = events.RequestReceived(ENGINE, id, id, run.now, None, is_served=True, is_streamed=True)
        run.feed(received, events.RequestQueued(ENGINE, id, "text_completion", 10, None))
        run.admit(id)
    return run


@twins
def test_first_outputs_and_gaps(choose):
    server = Server(choose, "abcd")
    with journal_here(Settings()) as journal:
        server.batch("xab")
        server.batch("ac")
        server.streams.pause("c")
        server.streams.close("d")
        server.batch("abcd")
        first, second, third = batches_in(journal)
    assert [list(each.firsts) for each in (first, second, third)] == [["a", "b"], ["c"], []]
    [(ab, one)], [(bc, _), (ac, _)] = second.gaps, sorted(third.gaps)
    assert (first.example, list(first.gaps), one, ab + bc) == ("a", [], 1, ac)
    assert (first.worked, 1e6 <= second.worked <= ab, set(server.streams.last)) == (0, True, {"a", "b", "c"})


@twins
@pytest.mark.parametrize("steps_before", [0, 5], ids=["ahead of its step's end", "behind it"])
def test_tokens_of_one_request_that_come_in_one_batch_have_one_first_and_no_wait_between_them(choose, steps_before):
    """`transformers serve` sends all the tokens that are ready in one message, each with its request's id."""
    server = Server(choose, "ab")
    with journal_here(Settings()) as journal:
        server.batch("ababa")
        began = server.streams.began
        server.batch("aab")
        batches = batches_in(journal)
    run = streaming("a", "b")
    run.run(steps_before, 0.02)
    run.feed(*batches)
    run.run(5 - steps_before, 0.02)
    seen = run.result()
    assert (seen.samples("gen_ai.server.time_to_first_token"), seen.samples("inter_token_latency")) == (2, 6)
    assert seen.total("inter_token_latency") == pytest.approx(2 * (server.streams.began - began) / 1e9)


def test_a_request_has_one_first_token_whatever_its_server_says():
    run = streaming("a")
    for _ in range(2):
        run.run(1, 0.02)
        run.feed(events.OutputsHandedOn(ENGINE, 0, "a", ["a", "a"], []))
    run.leave()
    seen, name = run.result(), "gen_ai.server.time_to_first_token"
    assert (seen.samples(name), seen.total(name)) == (1, pytest.approx(0.02, abs=1e-3))

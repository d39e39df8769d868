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
from support.in_memory import journal_here


class Processor:
    pass


@pytest.mark.parametrize("choose", [native.choose, lambda twin: twin], ids=["as installed", "in Python"])
def test_first_outputs_and_gaps(choose):
    processor = Processor()
    streams = per_batch.streams.attach(processor, Streams("engine"))

    def batch(ids):
        outputs = [SimpleNamespace(request_id=id) for id in ids]
        state = choose(per_batch.take_up)(processor, outputs)
        time.sleep(0.001)
        choose(per_batch.handed_on)(state, processor, outputs, None, None)

    with journal_here(Settings()) as journal:
        for id in "abcd":
            streams.open(id)
        batch("xab")
        batch("ac")
        streams.pause("c")
        streams.close("d")
        batch("abcd")
        (reader := JournalReader(journal.path)).drain()
        records, _ = reader.take(time.monotonic_ns())
        reader.close()
    first, second, third = (
        each for record in records for each in record.events if type(each) is events.OutputsHandedOn
    )
    assert [list(each.firsts) for each in (first, second, third)] == [["a", "b"], ["c"], []]
    [(ab, one)], [(bc, _), (ac, _)] = second.gaps, sorted(third.gaps)
    assert (first.example, list(first.gaps), one, ab + bc) == ("a", [], 1, ac)
    assert (first.worked, 1e6 <= second.worked <= ab, set(streams.last)) == (0, True, {"a", "b", "c"})

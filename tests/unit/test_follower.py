import time
from unittest.mock import Mock

from otel_llm_inference.journal import layout, reader
from otel_llm_inference.journal.events import RequestFinished
from otel_llm_inference.journal.folder import Journals
from otel_llm_inference.journal.writer import JournalWriter
from otel_llm_inference.reporter.follower import Follower


def test_a_process_that_ends_during_a_backlog_ends_then_and_not_after_it(tmp_path):
    writer, fed, exporter = JournalWriter(tmp_path, layout.RING_OFFSET + (1 << 22)), [], Mock()
    for _ in range(4 * reader.RECORDS_AT_ONCE):
        writer.append([RequestFinished("engine", "early", "stop", 1, 0)])

    def feed(records):
        if not fed:
            writer.append([RequestFinished("engine", "last", "stop", 1, 0)])
            writer.close()
        fed.append((time.monotonic_ns(), records))

    exporter.feed = feed
    follower = Follower(Journals(tmp_path), exporter)
    follower.poll(hold_back=0)
    follower.finish()
    [((_, ended), _)] = exporter.process_ended.call_args_list
    assert fed[0][0] <= ended <= fed[1][0]
    assert len(fed) > 4
    assert sum(len(records) for _, records in fed) == 4 * reader.RECORDS_AT_ONCE + 1

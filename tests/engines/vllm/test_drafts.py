"""Each request's drafted and accepted tokens are what vLLM's scheduler counts, through preemptions and aborts."""

from collections import Counter

from hypothesis import given
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from engines.vllm.cases import cases, seeded
from engines.vllm.reporting import attributes, reporting
from engines.vllm.traffic import Traffic


class CountedTraffic(Traffic):
    """It turns on vLLM's own count for each request."""

    def add(self, id, prompt, arrival):
        super().add(id, prompt, arrival)
        self.lives[id].request.spec_decode_metrics = RequestSpecDecodeMetrics.new(self.case.draft_tokens)


def test_drafts_by_request_and_in_all():
    reached = Counter()

    @seeded
    @given(cases(draft_tokens=[3], connector=[None, None, "native"]))
    def check(case):
        with reporting(measures_fill=False, ring_bytes=1 << 21) as reporter:
            traffic = CountedTraffic(case)
            for _ in traffic.play():
                pass
            reporter.read()
            spans = {each["request.id"]: each for each in map(attributes, reporter.spans("request"))}
            totals = reporter.series("speculation.tokens", "draft.state")
        expected = {}
        for id, life in traffic.lives.items():
            own = life.request.spec_decode_metrics
            expected[id] = own.num_draft_tokens, sum(count * times for count, times in enumerate(own.histogram))
        keys = "request.drafted_tokens", "request.accepted_draft_tokens"
        assert {id: tuple(each.get(key, 0) for key in keys) for id, each in spans.items()} == expected
        assert [totals.get("drafted", 0), totals.get("accepted", 0)] == [
            *map(sum, zip(*expected.values(), strict=True))
        ]
        reached.update(traffic.reached)

    check()
    assert all(reached[each] for each in ("drafts", "preemption", "abort", "two in flight", "reset while running"))

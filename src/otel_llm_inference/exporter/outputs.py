"""When each request got its tokens. A steady step costs one record here, however large the batch."""

from collections.abc import Mapping

from otel_llm_inference.exporter.engine import Engine
from otel_llm_inference.exporter.metrics import Metrics
from otel_llm_inference.exporter.request import Request
from otel_llm_inference.exporter.requests import gen_ai_labels
from otel_llm_inference.journal import events
from otel_llm_inference.schema import attr, metric, span


class Outputs:
    def __init__(self, engine: Engine, requests: Mapping[str, Request], metrics: Metrics) -> None:
        self._engine = engine
        self._requests = requests
        self._metrics = metrics
        self._receivers: set[str] = set()
        self._last_time = 0
        self._last_number = 0
        self._prefilling: dict[str, int] = {}  # request -> the step that admitted it

    def expect(self, request: str, step: int) -> None:
        self._prefilling[request] = step

    def step_completed(self, fact: events.StepCompleted, time: int) -> None:
        if fact.output_tokens is not None:
            self._metrics.add(metric.TOKENS, self._engine.labelled((attr.TOKEN_TYPE, "output")), fact.output_tokens)
        self._receivers.difference_update(fact.left)
        for request in filter(None, map(self._requests.get, fact.left)):
            request.last_token = self._last_time
        # A known receiver without a first token is a new request that reuses an id.
        reused = [id for id in self._prefilling if id in self._receivers and self._is_new(id)]
        steady = len(self._receivers) - len(reused)
        if steady and fact.number == self._last_number + 1 + fact.skipped:
            example = self._requests.get(next(iter(self._receivers)))
            self._record_gap(time - self._last_time, example, steady)
        self._receivers.update(fact.joined)
        for request in filter(None, map(self._requests.get, [*fact.joined, *reused])):
            if request.first_token is None:
                request.first_token = time
                if not request.incomplete and not request.was_given_up:
                    seconds = (time - request.arrival) / 1e9
                    self._metrics.record(metric.TIME_TO_FIRST_TOKEN, gen_ai_labels(request), seconds, request.ids)
            elif request.last_token is not None and not request.incomplete and not request.is_session:
                self._record_gap(time - request.last_token, request, 1)
        self._last_time, self._last_number = time, fact.number
        self._end_prefills(fact.number, time)

    def request_finished(self, request: str) -> None:
        self._prefilling.pop(request, None)

    def forget_receivers(self) -> None:
        self._receivers.clear()

    def _is_new(self, id: str) -> bool:
        return id in self._requests and self._requests[id].first_token is None

    def _record_gap(self, gap: int, example: Request | None, times: int) -> None:
        trace = example.ids if example else None
        self._metrics.record(metric.INTER_TOKEN_LATENCY, self._engine.labels, gap / 1e9, trace, times)

    def _end_prefills(self, number: int, time: int) -> None:
        for id, admitted_in in list(self._prefilling.items()):
            request = self._requests.get(id)
            if request is None or request.stretch.name != span.REQUEST_PREFILL:
                del self._prefilling[id]
            elif id in self._receivers and number >= admitted_in:
                del self._prefilling[id]
                request.enter(span.REQUEST_DECODE, time)

"""Following a reply leaves uvicorn's access log as it was."""

import logging

import pytest

from otel_llm_inference.capture.server import http


class Cycle:
    """As uvicorn's `RequestResponseCycle` logs a reply."""

    def __init__(self, access_log):
        self.logger = logging.getLogger("uvicorn.error")
        self.access_logger, self.access_log = logging.getLogger("uvicorn.access"), access_log

    def send(self, status):
        if self.access_log:
            self.access_logger.info("%s %d", "POST", status)


@pytest.mark.parametrize(
    ("is_on", "level", "filters", "lines"),
    [(True, "INFO", [], 1), (False, "INFO", [], 0), (True, "WARNING", [], 0), (True, "INFO", [lambda _: False], 0)],
    ids=["on", "off", "below its level", "filtered"],
)
def test_the_status_is_seen_and_the_log_has_the_same_lines(caplog, monkeypatch, is_on, level, filters, lines):
    cycle, statuses, errors = Cycle(is_on), [], []
    monkeypatch.setattr(cycle.access_logger, "filters", filters)
    monkeypatch.setattr(cycle.logger, "filters", [])
    with caplog.at_level(level, "uvicorn.access"):
        http.UvicornListener(statuses.append, errors.append).follow(cycle.send)
        cycle.send(429)
    assert (statuses, errors) == ([429], [])
    assert [(each.getMessage(), each.funcName) for each in caplog.records] == [("POST 429", "send")] * lines

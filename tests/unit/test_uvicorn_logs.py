"""Following a reply leaves uvicorn's access log as it was."""

import logging

import pytest

from otel_llm_inference.capture.server import uvicorn_logs


class Cycle:
    """As uvicorn's `RequestResponseCycle` logs a reply."""

    def __init__(self, access_log):
        self.access_logger, self.access_log = logging.getLogger("uvicorn.access"), access_log

    def send(self, status):
        if self.access_log:
            self.access_logger.info("%s %d", "POST", status)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_status_is_seen_and_the_log_has_the_same_lines(caplog, is_on):
    plain, followed, statuses = Cycle(is_on), Cycle(is_on), []
    uvicorn_logs.follow(followed.send, statuses.append)
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        plain.send(429)
        followed.send(429)
    assert statuses == [429]
    assert [(each.getMessage(), each.funcName) for each in caplog.records] == [("POST 429", "send")] * 2 * is_on

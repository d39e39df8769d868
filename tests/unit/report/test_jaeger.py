"""`explain --jaeger` on a stand-in for a Jaeger that has only `/api/v3`. tests/e2e/stack has a real, earlier one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.load import jaeger as jaeger_client
from otel_llm_inference.schema import registry
from unit.report.reporting import request, words

SPANS = [request(f"req-{seconds}", 0, seconds, 1, {"gen_ai.response.id": f"cmpl-{seconds}"}) for seconds in (1, 9, 3)]


def failure(status, message):
    return status, {"error": {"httpCode": status, "message": message}}


def traces(spans):
    scoped = {"scope": {"name": registry.SCOPE}, "spans": spans}
    return (
        (200, {"result": {"resourceSpans": [{"scopeSpans": [scoped]}]}}) if spans else failure(404, "No traces found")
    )


def matches(span, query):
    texts = {each["key"]: each["value"].get("stringValue") for each in span["attributes"]}
    milliseconds = (int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"])) / 1e6
    return (
        (query["query.serviceName"], query["query.operationName"]) == ("engine", span["name"])
        and json.loads(query.get("query.attributes", "{}")).items() <= texts.items()
        and milliseconds >= int(query.get("query.durationMin", "0ms").removesuffix("ms"))
        and milliseconds <= float(query.get("query.durationMax", "inf").removesuffix("ms"))
    )


def current_jaeger(path, query):
    if path == "/api/v3/services":
        return 200, {"services": ["proxy", "engine"]}
    if path.startswith("/api/v3/traces/"):
        return traces([each for each in SPANS if path.endswith(each["traceId"])])
    if path != "/api/v3/traces":
        return 404, "404 page not found"
    if not {"query.startTimeMin", "query.startTimeMax"} <= query.keys():
        return failure(400, "a period is required")
    return traces([each for each in SPANS if matches(each, query)][: int(query["query.searchDepth"])])


def explain(answer, *arguments):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            status, body = answer(address.path, dict(parse_qsl(address.query)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            command = ["explain", "--json", "--jaeger", f"127.0.0.1:{server.server_port}", *arguments]
            return CliRunner().invoke(main, command, catch_exceptions=False)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        (["req-3"], ["req-3"]),
        (["cmpl-1"], ["req-1"]),
        ([SPANS[1]["traceId"]], ["req-9"]),
        (["--slowest", "2"], ["req-9", "req-3"]),
        (["--slowest", "5"], ["req-9", "req-3", "req-1"]),
    ],
    ids=["request id", "response id", "trace id", "the slowest", "more than there are"],
)
def test_requests_are_found(arguments, found):
    assert [each["id"] for each in json.loads(explain(current_jaeger, *arguments).stdout)["requests"]] == found


def crowded_jaeger(asked):
    """It gives ten traces at most. The worst TTFT is in the middle of 30 requests of much the same length."""
    times = [(600, 0.2), *((5 + at / 10, 4.5 if at == 15 else 0.1) for at in range(30)), *[(1, 0.9)] * 50]
    spans = [request(f"req-{it}", 0, it, 1, {"request.time_to_first_token": ttft}) for it, ttft in times]

    def answer(path, query):
        if path != "/api/v3/traces":
            return current_jaeger(path, query)
        asked.append(int(query["query.durationMin"].removesuffix("ms")))
        return traces([each for each in spans if matches(each, query)][:10])

    return answer


def test_the_worst_ttft_is_found_without_reading_requests_that_are_shorter_than_it(monkeypatch):
    monkeypatch.setattr(jaeger_client, "MAX_TRACES", 10)
    result = explain(crowded_jaeger(asked := []), "--slowest", "1", "--by", "ttft")
    assert ([each["id"] for each in json.loads(result.stdout)["requests"]], result.stderr) == (["req-6.5"], "")
    assert min(asked) > 4000


def test_a_search_that_cannot_read_all_candidates_says_so(monkeypatch):
    monkeypatch.setattr(jaeger_client, "MAX_TRACES", 10)
    result = explain(crowded_jaeger([]), "--slowest", "2", "--by", "ttft")
    assert "too many requests shorter than 1.0 s to read them all" in words(result.stderr)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (current_jaeger, "There is no request with the id 'nobody'"),
        (lambda *_: (200, {}), "There is no request with the id 'nobody'"),
        (lambda *_: failure(500, "the disk is gone"), "HTTP 500. It says 'the disk is gone'"),
        (lambda *_: (404, "no such page"), "HTTP 404. Give the address of Jaeger's pages"),
        (lambda *_: (200, "<html>"), "does not answer as Jaeger does"),
        (lambda *_: (200, {"services": 1}), "does not answer as Jaeger does"),
    ],
    ids=["unknown id", "empty", "failing storage", "wrong path", "a page", "other JSON"],
)
def test_without_an_answer_it_says_why(answer, said):
    result = explain(answer, "nobody")
    assert (result.exit_code, said in words(result.stderr)) == (2, True), result.stderr

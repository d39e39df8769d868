"""`vllm serve` in front of a paced worker. Expected times are the client's, and vLLM's own histograms."""

import hashlib
import json
import re
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import pytest

from support.launching import FORKED
from support.vllm_server import THEIRS, Server

pytestmark = pytest.mark.engine
REJECTED = {
    "long": ({"prompt": "w7 " * 5000}, 400),
    "parameter": ({"prompt": "w7", "temperature": -1}, 400),
    "shape": ({"prompt": {"not": "text"}}, 400),
    "model": ({"prompt": "w7", "model": "absent"}, 404),
}
# These pass the HTTP layer. The rig's worker gives no logprobs, so the server fails as it builds their replies.
FAILING = {
    "token": {"prompt": [5, 99_999_999]},
    "streamed-token": {"prompt": [5, 99_999_999], "stream": True},
    "logprobs": {"prompt": "w7", "logprobs": 1},
    "streamed-logprobs": {"prompt": "w7", "logprobs": 1, "max_tokens": 500, "ignore_eos": True, "stream": True},
    "last-chunk": {"prompt": "w7", "logprobs": 1, "max_tokens": 1, "stream": True},
    "beams": {"prompt": "w7", "use_beam_search": True, "n": 2},
}
CHAT = {"messages": [{"role": "user", "content": "w7"}], "max_tokens": 30, "stream": True, "logprobs": True}
FAILING_CHATS = {"chat-logprobs": CHAT | {"top_logprobs": 1}, "chat-parameter": CHAT | {"top_logprobs": 500}}
WAITS = 0.1, 0.23, 0.27
HELD_SECONDS = 4
GONE = "impatient", "left-stopped", "left-before", "left-after", "left-after-stream"
KEYED = {
    "right-key": ("secret", {}, {}),
    "right-key-bad-body": ("secret", {"temperature": -1}, {}),
    "wrong-key": ("mistyped", {}, {}),
    "limited-before-the-check": ("mistyped", {}, {"X-Refuse": "1"}),
    "forbidden-afterwards": ("secret", {}, {"X-Status": "403"}),
}


def error_code(reply):
    return int(re.search(r'"code": ?(\d+)', reply.read().decode())[1])


def broken_at(run, name, text, is_streamed):
    body = {"prompt": "w7", "max_tokens": 20, "ignore_eos": True, "stream": is_streamed}
    return run.post(name, body, **{"X-Break-At": text}).read()


def break_off(run, name, text, is_streamed=True):
    with pytest.raises(IncompleteRead):
        broken_at(run, name, text, is_streamed)
    run.codes[name] = 500


def meddle(run):
    good = {"prompt": "w7", "max_tokens": 3}
    for name, body, headers in (
        ("rewritten", good, {"X-Status": "502"}),
        ("rewritten-stream", good | {"stream": True}, {"X-Status": "403"}),
        ("remapped", good | {"temperature": -1}, {"X-Status": "422"}),
        ("limited", good, {"X-Refuse": "1"}),
    ):
        with run.post(name, body, **headers) as reply:
            run.codes[name], _ = reply.status, reply.read()
    with pytest.raises(IncompleteRead):
        run.post("cut", good | {"stream": True}, **{"X-Cut": "1"}).read()
    run.codes["cut"] = 500


def send_keys(run):
    for name, (key, more, headers) in KEYED.items():
        with run.post(
            name, {"prompt": "w7", "max_tokens": 3} | more, Authorization=f"Bearer {key}", **headers
        ) as reply:
            run.codes |= {name: reply.status} if reply.status != 200 else {}
            reply.read()


def give_up(run, name, tokens=3, is_streamed=False, **headers):
    body = json.dumps({"prompt": "w7", "max_tokens": tokens, "ignore_eos": True, "stream": is_streamed}).encode()
    headers |= {"Content-Type": "application/json", "X-Request-Id": name}
    with pytest.raises(TimeoutError):
        urllib.request.urlopen(urllib.request.Request(f"{run.url}/v1/completions", body, headers), timeout=0.5)


def spans_of(run, name):
    spans = run.telemetry.spans("request")
    return [each for each in spans if name == each["request.id"] or each.get("gen_ai.response.id") == f"cmpl-{name}"]


def time_out(run):
    give_up(run, "impatient", 1000)
    run.process.send_signal(signal.SIGSTOP)
    give_up(run, "left-stopped")
    run.process.send_signal(signal.SIGCONT)
    give_up(run, "left-before", **{"X-Wait-Before": "2"})
    give_up(run, "left-after", **{"X-Wait-Status": "2"})
    give_up(run, "left-after-stream", is_streamed=True, **{"X-Wait-Status": "2"})
    assert run.post("cached", {}, **{"X-Cached": "1"}).read() == b"cached"
    run.wait_for(lambda: all(spans_of(run, name) for name in GONE), "the aborts")


def whole(run, name, **headers):
    """The client's seconds for an unstreamed reply."""
    began = time.monotonic()
    run.post(name, {"prompt": "w7", "max_tokens": 20, "ignore_eos": True}, **headers).read()
    return time.monotonic() - began


def hold_replies(run):
    """The wait is longer than that for which a request that has ended on one side waits for the other."""
    held = {"X-Wait-Status": str(HELD_SECONDS)}
    with ThreadPoolExecutor(3) as pool:
        lingering = pool.submit(whole, run, "lingering", **{"X-Wait-After": str(HELD_SECONDS)})
        stream, unstreamed = pool.submit(run.stream, "held-stream", **held), pool.submit(whole, run, "held", **held)
    run.held_stream, run.held, run.lingering = stream.result(), unstreamed.result(), lingering.result()


def paused(run):
    with ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(run.stream, f"paused-{at}", 3000 if at else 5, 40) for at in range(6)]
        time.sleep(0.5)
        run.process.send_signal(signal.SIGSTOP)
        time.sleep(5)
        run.process.send_signal(signal.SIGCONT)
    return [each.result() for each in streams]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--no-enable-prefix-caching", "--middleware", "rig_middleware.Authenticating"
    flags += "--middleware", "rig_middleware.Blocking", "--middleware", "rig_middleware.Waiting"
    flags += "--middleware", "rig_middleware.Breaking", "--middleware", "rig_middleware.Meddling"
    pace, variables = {"step_ms": 20, "token_us": 200, "is_async": True}, {"OTEL_LLM_INFERENCE_TENANT": "api_key"}
    with Server(tmp_path_factory.mktemp("client"), pace, *flags, variables=FORKED | variables) as run:
        run.bench(80, 10)
        run.histograms = run.both_histograms()
        run.paused = paused(run)
        run.blocked = run.stream("blocked", **{"X-Block": "4"})
        run.waited = {wait: run.stream(f"waited-{wait}", **{"X-Block": str(wait)}) for wait in WAITS}
        run.post("samples", {"prompt": "w7", "n": 3, "max_tokens": 3}).read()
        run.post("talk", {"messages": [{"role": "user", "content": "w7"}], "max_tokens": 3}, "chat/completions").read()
        run.statuses = {name: run.post(name, body).status for name, (body, _) in REJECTED.items()}
        run.codes = {name: error_code(run.post(name, body)) for name, body in FAILING.items()}
        for name, body in FAILING_CHATS.items():
            run.codes[name] = error_code(run.post(name, body, "chat/completions"))
        break_off(run, "broken-early", "choices")
        break_off(run, "broken-late", "[DONE]")
        break_off(run, "broken-whole", "choices", is_streamed=False)
        run.raised_after = [broken_at(run, f"raised-after-{each}", "no such text", each) for each in (False, True)]
        meddle(run)
        send_keys(run)
        hold_replies(run)
        time_out(run)
        assert run.post("other", {}, "load_lora_adapter").status >= 400
        run.process.send_signal(signal.SIGTERM)
        return run.finish()


@pytest.mark.parametrize("name", THEIRS)
def test_under_a_benchmark_our_histograms_agree_with_vllms(run, name):
    (our_count, our_sum), (count, total) = run.histograms[name]
    assert (our_count, our_sum) == (count, pytest.approx(total, rel=0.02))


def test_with_a_paused_server_we_agree_with_the_client(run):
    spans = [run.request(f"paused-{at}") for at in range(6)]
    first_tokens = sum(span["request.time_to_first_token"] for span in spans)
    assert first_tokens == pytest.approx(sum(times[0] for times in run.paused), rel=0.1)
    assert [span.seconds for span in spans] == pytest.approx([times[-1] for times in run.paused], rel=0.1)
    assert sum(span["request.engine.time_to_first_token"] for span in spans) < 0.6 * first_tokens
    assert min(span.seconds - span["request.engine.duration"] for span in spans) > 0.5


def test_a_middleware_that_blocks_is_in_the_requests_time_and_in_the_loops_lag(run):
    span = run.request("blocked")
    assert span["request.time_to_first_token"] == pytest.approx(run.blocked[0], rel=0.1)
    assert span["request.engine.duration"] < 2 < 4 <= span["request.http_seconds"]
    assert run.telemetry.children(span, "request.queue")[0].seconds < 2
    assert run.telemetry.total("server.event_loop.lag") > 5 + 4 - 0.3


@pytest.mark.parametrize("wait", WAITS)
def test_a_short_wait_in_a_middleware_counts_too(run, wait):
    """The client's clock starts before ours, and vLLM's own starts after the wait."""
    span, chunks = run.request(f"waited-{wait}"), run.waited[wait]
    assert wait + span["request.engine.time_to_first_token"] <= span["request.time_to_first_token"] <= chunks[0]
    assert wait + span["request.engine.duration"] <= span.seconds
    assert wait <= span["request.http_seconds"] <= span["request.time.server"]


def test_only_a_key_that_the_server_took_is_a_tenant(run):
    spans = run.telemetry.spans("request")
    named = {
        span.get("gen_ai.response.id") or span["request.id"]: span["tenant"] for span in spans if span.get("tenant")
    }
    digest = "key-" + hashlib.sha256(b"secret").hexdigest()[:12]
    assert (run.codes["wrong-key"], run.codes["limited-before-the-check"]) == (401, 429)
    assert {id.removeprefix("cmpl-"): each for id, each in named.items()} == {
        "right-key": digest,
        "right-key-bad-body": digest,
    }
    assert {point["tenant"] for point in run.telemetry.points("tenant.tokens")} == {digest, "other"}


def test_the_servers_own_work_is_shown(run):
    chat = run.telemetry.span("request", {"gen_ai.response.id": "chatcmpl-talk"})
    spent = {point["server.activity"]: point.value for point in run.telemetry.points("server.time")}
    templates = [span.get("request.chat_template_seconds", 0) for span in run.telemetry.spans("request")]
    assert spent["chat_template"] == pytest.approx(sum(templates))
    assert chat["request.chat_template_seconds"] > 0
    assert 0 < chat["request.tokenize_seconds"] < spent["tokenize"]
    assert 0 < spent["detokenize"] < run.telemetry.total("step.duration")
    assert run.request("blocked").get("request.chat_template_seconds") is None


def test_each_error_that_a_client_got_is_counted_once(run):
    assert run.statuses == {name: status for name, (_, status) in REJECTED.items()}
    failed = [span for span in run.telemetry.spans("request") if span.error]
    names = [(span.get("gen_ai.response.id") or span["request.id"]).rpartition("cmpl-")[2] for span in failed]
    seen = {name: int(span["error.type"]) for name, span in zip(names, failed, strict=True)}
    assert (seen, len(failed)) == (run.statuses | run.codes, len(seen))
    for code in 400, 401, 403, 404, 422, 429, 500, 502:
        count = run.telemetry.samples("gen_ai.server.request.duration", {"error.type": str(code)})
        assert count == [*run.statuses.values(), *run.codes.values()].count(code) > 0


def test_an_error_after_the_client_had_its_whole_reply_fails_no_request(run):
    unstreamed, stream = run.raised_after
    assert json.loads(unstreamed)["usage"]["completion_tokens"] == 20
    assert stream.strip().endswith(b"[DONE]")
    assert not any(run.request(f"raised-after-{each}").error for each in (False, True))


def test_a_client_that_timed_out_is_known_to_have_had_nothing(run):
    span = run.request("impatient")
    assert (span["gen_ai.response.finish_reasons"], span["gen_ai.request.stream"]) == (["abort"], False)
    assert run.request("blocked").get("gen_ai.request.stream") is None


def test_a_client_that_left_is_abandoned_wherever_its_request_was(run):
    for name in GONE:
        [span] = spans_of(run, name)
        assert (span["gen_ai.response.finish_reasons"], span.error) == (["abort"], None), name
    assert spans_of(run, "left-before")[0]["request.time.server"] >= 2
    assert spans_of(run, "left-after-stream")[0].get("request.time_to_first_token") is None
    assert not spans_of(run, "cached")
    assert run.telemetry.samples(
        "request.latency", {"request.latency.kind": "duration", "request.outcome": "abandoned"}
    ) == len(GONE)
    assert run.telemetry.samples("gen_ai.server.request.duration") == len(run.telemetry.spans("request"))


def test_a_stream_has_no_first_token_before_its_status(run):
    span, chunks = run.request("held-stream"), run.held_stream
    first_token = span["request.time_to_first_token"]
    assert HELD_SECONDS <= first_token <= chunks[0]
    assert first_token <= span.seconds == pytest.approx(chunks[-1], rel=0.1)
    assert span["request.time.server"] >= HELD_SECONDS - span["request.engine.time_to_first_token"] - 0.1


def test_an_unstreamed_request_ends_with_its_reply_and_keeps_its_tpot(run):
    span = run.request("held")
    assert HELD_SECONDS + span["request.engine.duration"] <= span.seconds == pytest.approx(run.held, rel=0.1)
    assert span["request.time.server"] >= HELD_SECONDS
    assert span["request.time_to_first_token"] >= HELD_SECONDS


def test_middleware_that_goes_on_after_the_reply_is_not_counted(run):
    assert run.request("lingering").seconds < run.lingering + HELD_SECONDS / 2


def test_the_histogram_has_the_same_first_tokens_as_the_spans(run):
    spans = run.telemetry.spans("request")
    seconds = sum(span.get("request.time_to_first_token") or 0 for span in spans)
    assert run.telemetry.total("gen_ai.server.time_to_first_token") == pytest.approx(seconds, abs=1)


def test_the_samples_of_one_request_share_a_trace(run):
    samples = run.telemetry.spans("request", {"gen_ai.response.id": "cmpl-samples"})
    [trace] = {span.trace_id for span in samples}
    assert len(samples) == sum(span.trace_id == trace for span in run.telemetry.spans("request")) == 3

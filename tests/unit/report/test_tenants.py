"""The table of tenants, on made-up spans and counters. tests/e2e/engines/test_vllm_request_time.py has a real one."""

import json

import pytest
from click.testing import CliRunner

from otel_llm_inference.cli import main
from otel_llm_inference.report.output import data as json_output
from unit.report.reporting import data, missing, point, report, shown, span, words, write

MARKUP = "[red]<img src=x>\x1b[2J"


def request(id, tenant, queued=0.0, caused=0.0, tokens=10, more=None):
    known = {"request.id": id, "request.step_seconds": 1.0, "request.block_seconds": 2.0}
    known |= {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": tokens, "request.caused.queueing": caused}
    known |= {"request.time.decode": 1.0, "request.time.queue.batch_slots": queued}
    known |= {"request.time_to_first_token": queued + 0.1} | ({"tenant": tenant} if tenant else {})
    return span("request", 0, 1 + queued, known | (more or {}))


def counters(tenant, requests, caused=0.0):
    return [
        point("tenant.requests", float(requests), {"tenant": tenant}),
        point("tenant.step_time", 3.0 * requests, {"tenant": tenant}),
        point("tenant.time_caused", caused, {"tenant": tenant, "delay.kind": "queueing"}),
    ]


def ended(count):
    return point("gen_ai.server.request.duration", 1.0 * count, count=count)


@pytest.fixture
def recording(tmp_path):
    mice = [request(f"mouse-{at}", "mice", queued=8.0 * (at < 2)) for at in range(8)]
    return write(tmp_path, request("whale", MARKUP, caused=12.0), *mice, request("nobody", None, caused=4.0))


def test_each_tenant_has_its_sums_latency_and_goodput(recording):
    found = json.loads(report("--json", "--slo", "ttft.p50=1s", recording).stdout)["tenants"]
    fields = "name", "requests", "input_tokens", "output_tokens", "step_seconds", "block_seconds", "delay_suffered"
    assert [[each[field] for field in (*fields, "delay_caused")] for each in found] == [
        [MARKUP, 1, 100, 10, 1, 2, 0, 12],
        ["mice", 8, 800, 80, 8, 16, 16, 0],
        [None, 1, 100, 10, 1, 2, 0, 4],
    ]
    assert [each["goodput"]["share"] for each in found] == [1, 0.75, 1]
    assert (found[1]["latency"]["time_to_first_token"]["p95"], found[1]["exact"]) == (8.1, True)


def test_a_name_stays_text_and_the_finding_gives_it(recording):
    text, page = report(recording).stdout, recording.with_name("made-up.report.html").read_text()
    assert ("\x1b" in text + page, "<img" in page) == (False, False)
    assert "[red]<img src=x>\\x1b[2J 1 10% 100 10 1.0 s 10%" in words(text)
    assert "<code>[red]&lt;img src=x&gt;\\x1b[2J</code></td><td>1  10%</td>" in page
    assert not missing(shown(text)["queueing"][1], "[red]<img src=x>\\x1b[2J caused", "75%", "10%")


def test_a_run_that_names_no_tenant_has_no_table(tmp_path):
    path = write(tmp_path, request("one", None))
    assert (data(path)["tenants"], "Tenant" in report(path).stdout) == ([], False)


def test_no_tenant_is_blamed_for_a_wait_that_had_no_culprit(tmp_path):
    held = request("held", "mice", more={"request.time.queue.grammar": 30.0})
    path = write(tmp_path, held, request("whale", "whales", caused=0.5))
    assert "whales" not in shown(report(path).stdout)["queueing"][1]


def test_small_tenants_are_summed_in_one_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_output, "MAX_TENANTS", 50)
    path = write(tmp_path, *(request(f"r{at}", f"user-{at}", caused=float(at)) for at in range(300)))
    *named, rest = data(path)["tenants"]
    assert [each["name"] for each in named] == [f"user-{at}" for at in range(299, 249, -1)]
    assert (rest["name"], rest["requests"], rest["delay_caused"]) == (None, 250, sum(range(250)))
    assert "290 smaller tenants" in report(path).stdout
    assert "200 smaller tenants" in path.with_name("made-up.report.html").read_text()


def test_under_a_sampler_counters_give_the_sums_and_the_sample_is_marked(tmp_path):
    items = [*counters("whales", 10, 70.0), *counters("mice", 85), ended(100), request("slow", "mice", queued=9.0)]
    result = report("--json", "--slo", "ttft.p50=1s", write(tmp_path, *items))
    found = {each["name"]: each for each in json.loads(result.stdout)["tenants"]}
    assert {name: (each["requests"], each["step_seconds"], each["delay_caused"]) for name, each in found.items()} == {
        "whales": (10, 30, 70),
        "mice": (85, 255, 0),
        None: (5, 0, 0),
    }
    mice = found["mice"]
    assert (mice["source"], mice["exact"], mice["traced_requests"], mice["goodput"]) == ("counters", True, 1, None)
    assert (mice["latency"]["duration"]["source"], found["whales"]["latency"]) == ("sampled spans", {})
    assert "~9.1 s" in report(tmp_path / "made-up.jsonl").stdout


def test_counters_that_had_no_room_for_all_tenants_are_lower_bounds(tmp_path):
    path = write(tmp_path, *(each for at in range(10) for each in counters(f"user-{at}", 5)), ended(80))
    assert {each["exact"] for each in data(path)["tenants"]} == {False}
    assert "can be too low" in words(report(path).stdout)


def test_a_sample_with_no_counters_says_that_it_is_one(tmp_path):
    path = write(tmp_path, request("slow", "mice"), ended(100))
    assert [(each["source"], each["exact"]) for each in data(path)["tenants"]] == [("sampled spans", False)]


@pytest.mark.parametrize(
    ("by", "expected"),
    [("duration", ["long", "late", "gone"]), ("TTFT", ["late", "gone", "long"]), ("tpot", ["jerky", "long", "late"])],
)
def test_the_slowest_are_ranked_by_the_chosen_latency(tmp_path, by, expected):
    def timed(id, seconds, ttft, tokens):
        known = {"request.id": id, "request.time_to_first_token": ttft, "gen_ai.usage.output_tokens": tokens}
        return span("request", 0, seconds, known)

    gone = span("request", 0, 4, {"request.id": "gone", "gen_ai.response.finish_reasons": ["abort"]})
    path = write(tmp_path, timed("long", 60, 0.5, 1000), timed("late", 6, 5.0, 100), timed("jerky", 3, 0.1, 4), gone)
    result = CliRunner().invoke(main, ["explain", "--json", "--slowest", "3", "--by", by, str(path)])
    assert [each["id"] for each in json.loads(result.stdout)["requests"]] == expected

"""The shipped configurations and dashboards, on the real Collector, Prometheus and Jaeger.

A test that takes `anywhere` also runs on Prometheus 2 and on VictoriaMetrics, which were sent the same samples.
"""

import json
import re
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from e2e.stack import grafana
from e2e.stack.scenario import ID, ODD_MODEL, ORDINARY, REQUESTS, SERVERS, USAGE, played
from e2e.stack.servers import fetch
from otel_llm_inference.cli import main
from support.launching import CHECKOUT, wait_until
from unit.report.reporting import data

pytestmark = pytest.mark.engine

LEAD = "kv-cache", "KV blocks by request"
LARGEST = "kv-cache", "Largest holders in range"
[ALERTS] = yaml.safe_load((CHECKOUT / "server-config/prometheus/alerts.yaml").read_text())["groups"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with played(tmp_path_factory) as outcome:
        yield outcome


@pytest.fixture(params=SERVERS)
def anywhere(run, request):
    return SimpleNamespace(**vars(run) | {"stack": run.stack.asking(request.param), "server": request.param})


def over_time(run, expression):
    return run.stack.api("query_range", query=expression, step=grafana.STEP_SECONDS, **run.span)["result"]


def labels_of(run, target, **chosen):
    """The labels of each series that Grafana would be given a number for."""
    expression = grafana.interpolate(target["expr"], **chosen)
    if target.get("instant"):
        found = run.stack.samples(expression, run.moment) or run.stack.samples(expression, run.span["end"])
        return [labels for labels, value in found if value == value]
    return [each["metric"] for each in over_time(run, expression) if any(v != "NaN" for _, v in each["values"])]


def spans_of(traces, name):
    found = [span for trace in traces for span in trace["spans"] if span["operationName"] == f"llm_inference.{name}"]
    return [span | {tag["key"].removeprefix("llm_inference."): tag["value"] for tag in span["tags"]} for span in found]


def holders(run, time, **chosen):
    return {labels[ID]: blocks for labels, blocks in run.stack.samples(grafana.query(*LEAD, **chosen), time)}


@pytest.mark.parametrize("key", grafana.PANELS, ids=": ".join)
def test_a_panel_has_data_with_its_legends_labels_and_links_that_find_traces(anywhere, key):
    panel = grafana.PANELS[key]
    for target in panel["targets"]:
        series = labels_of(anywhere, target)
        assert series, target["expr"]
        for labels in series:
            assert grafana.labels_in(target["legendFormat"]) <= labels.keys()
            for link in grafana.links(panel, target["refId"]):
                assert anywhere.stack.follow(grafana.fill_link(link, labels)), (link, labels)


def test_real_vllm_alone_fills_all_panels_but_those_that_need_buckets_a_fault_a_server_a_peer_or_tenants(anywhere):
    filled = {
        title
        for (_, title), panel in grafana.PANELS.items()
        if labels_of(anywhere, panel["targets"][0], instance=anywhere.instance)
    }
    assert {title for _, title in grafana.PANELS} - filled <= {
        *("Padding", "Padding waste", "Bucket coverage", "Buckets to add", "Buckets to drop"),
        "Steps at a gap in warm-up",
        *("Draft acceptance", "Speed-up from speculation", "Runaway and corrupted answers"),
        *("Time wasted, by kind", "Tokens repeated for want of a KV cache"),
        *("Steps without a CUDA graph", "Stuck for", "Stalls and crashes", "Our health: hooks that are not active"),
        *("Device time of a step, by rank", "API server's work", "API server's event loop lag"),
        *("Time lost in slowdowns", "Delay caused to others", "Time lost", "Tokens"),
        *("Share of an engine's time", "KV blocks held", "Time on a prefill node", "Prefills, and those unread"),
    }


@pytest.mark.parametrize("name", grafana.DASHBOARDS)
def test_variables_list_what_was_sent_and_narrow_each_other(anywhere, name):
    queries = {each["name"]: each["query"] for each in grafana.DASHBOARDS[name]["templating"]["list"]}

    def options(variable, **chosen):
        text = grafana.interpolate(queries[variable], **chosen)
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", text).groups()
        return set(anywhere.stack.api(f"label/{label}/values", **{"match[]": series}, **anywhere.span))

    assert options("service") == {"shared", "gaudi", "fleet", "restarted", "doomed"}
    assert options("model", service="fleet") == {ODD_MODEL}
    assert options("instance", model=ODD_MODEL) == {"far"}
    assert options("instance", service="shared") == {"twin", anywhere.instance}


@pytest.mark.parametrize("name", grafana.DASHBOARDS)
def test_annotations_mark_each_late_compile_once(anywhere, name):
    [annotation] = grafana.DASHBOARDS[name]["annotations"]["list"]
    [marks] = over_time(anywhere, grafana.interpolate(annotation["target"]["expr"], instance=anywhere.instance))
    assert grafana.labels_in(annotation["textFormat"]) <= marks["metric"].keys()
    late = [each for each in anywhere.truth["compiles"] if each["step"]]
    assert sum(float(count) for _, count in marks["values"]) == len(late) > 0


def test_the_lead_panel_equals_the_engines_block_tables(anywhere):
    held = {request: blocks for request, blocks in anywhere.halted["held"].items() if blocks}
    assert 1 < len(held) < len(REQUESTS)
    assert holders(anywhere, anywhere.moment, instance=anywhere.instance) == held
    lines = [
        anywhere.stack.value(grafana.query(*LEAD, ref, instance=anywhere.instance), anywhere.moment) for ref in "BCD"
    ]
    assert lines == [0, sum(held.values()), anywhere.halted["limit"]]


def test_the_figures_equal_the_engines(anywhere):
    def figure(dashboard, title, time=anywhere.span["end"]):
        return anywhere.stack.value(grafana.query(dashboard, title, instance=anywhere.instance), time)

    assert figure("kv-cache", "Running", anywhere.moment) == anywhere.halted["running"]
    assert figure("kv-cache", "Preemptions in range") == sum(anywhere.truth["preemptions"].values()) > 0
    assert figure("compiles", "Compiles after warm-up") == sum(each["step"] > 0 for each in anywhere.truth["compiles"])
    assert figure("serving", "Broken hooks") == 0


def test_a_full_pool_shows_though_other_engines_have_room(anywhere):
    def in_use(**chosen):
        return anywhere.stack.value(grafana.query("kv-cache", "KV pool in use", **chosen), anywhere.moment)

    held = sum(anywhere.halted["held"].values()) + 1  # vLLM reserves one block
    assert in_use(instance=anywhere.instance) == pytest.approx(held / anywhere.halted["limit"])
    assert in_use() == in_use(instance=anywhere.instance) > in_use(instance="twin")


def test_the_prefix_cache_panels_equal_the_engines_outputs(anywhere):
    def values(title, ref="A"):
        expression = grafana.query("kv-cache", title, ref, instance=anywhere.instance).replace("4s", "30m")
        return [value for _, value in anywhere.stack.samples(expression, anywhere.span["end"])]

    hit_rate = anywhere.outputs["cached"] / anywhere.outputs["prompt"]
    assert hit_rate > 0
    curve = [value for ref in "ABCDEF" for value in values("Hit rate with another pool size", ref)]
    assert curve[1:] == pytest.approx([hit_rate] * 5)  # the one prompt that is repeated was still cached
    assert sum(values("Prefix-cache hit rate")) == pytest.approx(hit_rate)
    assert values("Hit rate with a fix") == pytest.approx([hit_rate])
    assert sum(values("Misses, by cause")) == pytest.approx(1 - hit_rate)


def test_the_bars_of_a_count_add_up_to_the_engines(anywhere):
    [bars] = [
        each["values"]
        for each in over_time(anywhere, grafana.query("kv-cache", "Preemptions", instance=anywhere.instance))
        if each["metric"]["llm_inference_preemption_mode"] == "recompute"
    ]
    assert sum(float(count) for _, count in bars) == sum(anywhere.truth["preemptions"].values())


def test_the_largest_holders_of_a_range_are_those_of_its_bands(anywhere):
    expression = grafana.query(*LARGEST, instance=anywhere.instance).replace("[30m]", "[1s]")
    ranked = {labels[ID]: blocks for labels, blocks in anywhere.stack.samples(expression, anywhere.moment)}
    assert ranked == {request: blocks for request, blocks in anywhere.halted["held"].items() if blocks}


def test_the_bucket_panels_equal_the_gaudi_workers_log(anywhere):
    def bars(title):
        return anywhere.stack.samples(grafana.query("compiles", title, service="gaudi"), anywhere.span["end"])

    calls = anywhere.gaudi_truth["calls"]
    warmed, served = ({tuple(call["shape"]) for call in calls if call["warmup"] is each} for each in (True, False))
    coverage = {labels["llm_inference_bucket_state"]: count for labels, count in bars("Bucket coverage")}
    assert coverage == {"used": len(warmed & served), "unused": len(warmed - served), "missed": len(served - warmed)}
    missed_calls = sum(tuple(call["shape"]) not in warmed for call in calls)
    assert sum(count for _, count in bars("Buckets to add")) == missed_calls > 0
    assert [count for _, count in bars("Compiles after warm-up")] == [len(served - warmed)]


def test_a_request_leaves_the_chart_with_the_first_export_that_lacks_it(anywhere):
    history = f'{USAGE}{{instance="{anywhere.instance}", llm_inference_tier="device"}}[1h]'
    times = {
        each["metric"][ID]: [time for time, _ in each["values"]]
        for each in anywhere.stack.api("query", query=history)["result"]
    }
    exports = times.pop("other")
    assert len(times) >= 4
    for request, seen in times.items():
        following = min(time for time in exports if time > seen[-1])
        assert request in {
            labels[ID] for labels, _ in anywhere.stack.samples(USAGE, following)
        }  # Prometheus repeats it
        assert request not in holders(anywhere, following, instance=anywhere.instance)


def test_two_engines_with_one_service_model_and_request_id_stay_apart(anywhere):
    both = anywhere.stack.samples(grafana.query(*LEAD, service="shared"), anywhere.moment)
    by_instance = {labels["instance"]: blocks for labels, blocks in both if labels[ID] == anywhere.twin_request}
    assert by_instance == {"twin": 7, anywhere.instance: anywhere.halted["held"][anywhere.twin_request]}


def test_a_request_links_to_its_own_trace_whatever_its_id(run):
    [link] = grafana.links(grafana.PANELS[LARGEST], "A")
    assert len(run.truth["peaks"]) == len(REQUESTS)
    for request, peak in run.truth["peaks"].items():
        labels = {"service_name": "shared", "instance": run.instance, ID: request}
        [span] = spans_of(run.stack.follow(grafana.fill_link(link, labels)), "request")
        assert (span["request.id"], span["request.device_blocks.peak"]) == (request, peak)


def test_every_exemplar_opens_its_span_in_jaeger(run):
    [destination] = grafana.SOURCES["prometheus"]["jsonData"]["exemplarTraceIdDestinations"]
    targets = [target for panel in grafana.PANELS.values() for target in panel["targets"] if target["exemplar"]]
    assert len(targets) > 5
    for target in targets:
        instance = "twin" if "prefill_half" in target["expr"] else run.instance  # the real engine has no peer
        expression = grafana.interpolate(target["expr"], instance=instance)
        series = run.stack.api("query_exemplars", query=expression, **run.span)
        assert series, expression
        for labels in (exemplar["labels"] for each in series for exemplar in each["exemplars"]):
            [trace] = run.stack.follow(destination["url"].replace("$${__value.raw}", labels[destination["name"]]))
            assert labels["span_id"] in {span["spanID"] for span in trace["spans"]}


def test_a_search_by_operation_stage_and_duration_finds_the_slow_compiles(run):
    search = {"operation": "llm_inference.compile", "tags": json.dumps({"llm_inference.stage": "serving"})}
    found = spans_of(run.stack.traces("shared", **search, minDuration="250ms"), "compile")
    late = {each["step"]: each["shape"] for each in run.truth["compiles"] if each["step"]}
    assert {span["step.number"] for span in found} == late.keys()
    for span in found:
        assert str(tuple(late[span["step.number"]])) in span["compile.inputs"]
    assert not run.stack.traces("shared", **search, minDuration="10m")


def test_report_reads_what_jaegers_pages_and_its_api_give(run, tmp_path):
    def moment(seconds):
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    url, times = run.stack.jaeger.url(16686), {"min": run.span["start"] - 600, "max": run.span["end"] + 600}
    search = {"query.service_name": "shared", "query.search_depth": 1000}
    search |= {f"query.start_time_{end}": moment(seconds) for end, seconds in times.items()}
    replies = fetch(f"{url}/api/traces", service="shared", limit=1000), fetch(f"{url}/api/v3/traces", **search)
    for reply in replies:
        (path := tmp_path / "traces.json").write_text(reply)
        found = data("--html", tmp_path / "page.html", path)
        rows = [each for each in found["requests"] if each["device_blocks_peak"] == run.truth["peaks"].get(each["id"])]
        assert {each["id"] for each in rows} == run.truth["peaks"].keys()
        assert sum(each["preemptions"] for each in rows) == sum(run.truth["preemptions"].values())
        assert any(each["delayed_by"] for each in rows)
        late = [[f"{tuple(each['shape'])} float32"] for each in run.truth["compiles"] if each["step"]]
        assert [each["inputs"] for each in found["compiles"] if each["step"] and each["inputs"]] == late
        assert "incomplete-data" in {each["name"] for each in found["findings"]}


def test_explain_asks_jaeger_for_a_request_whatever_its_id(run):
    def explain(*arguments):
        return CliRunner().invoke(main, ["explain", "--jaeger", run.stack.jaeger.url(16686), *arguments])

    for request in REQUESTS:
        rows = json.loads(explain("--json", request).stdout)["requests"]
        [engines_id] = [id for id in run.truth["peaks"] if id.rpartition("-")[0] == request]  # vLLM adds a suffix
        assert [(row["id"], row["response_id"]) for row in rows] == [(engines_id, request)]
        for row in rows:
            assert sum(row["parts"].values()) == pytest.approx(row["seconds"], abs=1e-4)
    [(victim, _)] = Counter(run.truth["preemptions"]).most_common(1)
    [row] = [each for each in json.loads(explain("--json", victim).stdout)["requests"] if "preempted" in each["parts"]]
    assert {each["id"] for each in row["delayed_by"]} <= run.truth["peaks"].keys() - {victim}
    assert "preempted" in {each["part"] for each in row["delayed_by"]}
    assert f"{victim} took" in explain(row["trace_id"]).stdout
    everything = [
        span
        for service in ("shared", "gaudi", "fleet", "restarted", "doomed")
        for span in spans_of(run.stack.traces(service), "request")
    ]
    longest = sorted((span["duration"] / 1e6 for span in everything), reverse=True)[:2]
    assert [
        each["seconds"] for each in json.loads(explain("--json", "--slowest", "2").stdout)["requests"]
    ] == pytest.approx(longest)
    unknown = explain("nobody")
    assert (unknown.exit_code, "There is no request with the id 'nobody'" in unknown.stderr) == (2, True)


def test_the_queue_on_disk_outlives_the_collector(run):
    wait_until(lambda: run.stack.traces("restarted", tag="llm_inference.request.id:first-life"), "queued spans", 60)


def test_a_restart_under_the_same_instance_id_loses_and_repeats_nothing(run):
    # Both lives count to 1, so the samples alone would show no reset. The first life waited in the queue.
    for dashboard, title in ("compiles", "Compiles after warm-up"), ("serving", "Failed requests"):
        assert run.stack.value(grafana.query(dashboard, title, service="restarted")) == 2


@pytest.mark.parametrize("server", SERVERS[1:])
def test_with_no_zero_at_a_series_start_a_restart_can_hide_a_count_but_repeats_none(run, server):
    for dashboard, title in ("compiles", "Compiles after warm-up"), ("serving", "Failed requests"):
        query = grafana.query(dashboard, title, service="restarted")
        assert run.stack.asking(server).value(query, run.span["end"]) in (1, 2)  # 2 if an export came before the 1


def test_the_collectors_health_check_fails_when_it_is_down(run):
    assert not run.healthy_when_down


def test_prometheus_takes_all_that_it_is_sent_and_watches_the_collector(run):
    wait_until(lambda: run.stack.value('up{job="collector"}') == 1, "a scrape", 60)
    assert not re.findall(r"level=(?:WARN|ERROR).*(?:exemplar|sample|OTLP).*", run.stack.prometheus.log)
    # The Collector says this of a batch that it was retrying when stopped, too, though its queue keeps that one.
    drops = re.findall("Dropping data.*", run.stack.collector.log + run.stack.gateway.log)
    assert [line for line in drops if "interrupted due to shutdown" not in line] == []


def test_jaeger_does_not_trace_itself(run):
    assert "localhost:4317" not in run.stack.jaeger.log
    assert not run.stack.traces("jaeger")


def test_alerts_use_series_that_exist_and_the_first_late_compile_fires(run):
    for rule in ALERTS["rules"]:
        for selector in re.findall(r"\b(?:llm_inference|gen_ai)_\w+(?:\{[^}]*\}|(?=\[| >))", rule["expr"]):
            assert run.stack.api("series", **{"match[]": selector}), selector

    def firing():
        return {(each["labels"]["alertname"], each["labels"]["instance"]) for each in run.stack.api("alerts")["alerts"]}

    expected = {("CompileAfterWarmup", run.instance), ("CompileAfterWarmup", "twin"), ("EngineStalled", "stuck")}
    wait_until(lambda: expected <= firing(), "alerts", 60)
    assert ("HookBroken", run.instance) not in firing()


@pytest.mark.parametrize("rule", ALERTS["rules"], ids=lambda rule: rule["alert"])
def test_an_alerts_expression_finds_the_engines_that_it_should(anywhere, rule):
    def found(expression):
        return {each["metric"]["instance"] for each in over_time(anywhere, expression)}

    assert found(re.sub(r">=? [\d.]+", ">= 0", rule["expr"])), "it finds nothing even with no threshold"
    at_fault = {
        "CompileAfterWarmup": {anywhere.instance, "twin", "far", "fixed"},
        "EngineStalled": {"stuck", "doomed"},
        "EngineCrashed": {"doomed"},
        "HookBroken": {"twin", "far", "fixed"},
    }
    assert found(rule["expr"]) >= at_fault.get(rule["alert"], set())
    if rule["alert"] in ("EngineStalled", "EngineCrashed", "HookBroken", "KVCacheLeak"):
        assert anywhere.instance not in found(rule["expr"])


def test_prometheus_2_loads_the_alerts_and_raises_them(run):
    older = run.stack.asking("prometheus-2")
    assert older.api("status/buildinfo")["version"].startswith("2.")
    [group] = older.api("rules")["groups"]
    assert [(each["name"], each["health"]) for each in group["rules"]] == [(r["alert"], "ok") for r in ALERTS["rules"]]
    assert older.samples('last_over_time(ALERTS{alertname="EngineCrashed", instance="doomed"}[1h])')


def test_the_gateway_keeps_totals_and_no_request_id_in_metrics(run):
    assert run.stack.api(f"label/{ID}/values", **{"match[]": '{service_name="fleet"}'}) == ["other"]
    peaks = run.stack.samples(f'max_over_time({USAGE}{{service_name="fleet"}}[1h])')
    assert {labels["llm_inference_tier"]: blocks for labels, blocks in peaks} == {"device": 7 + 3, "host": 2}


def test_the_gateway_keeps_every_notable_trace_whole_and_few_others(run):
    def kept():
        traces = run.stack.traces("fleet")
        requests = {span["request.id"] for span in spans_of(traces, "request")}
        return {"delayed", "swapped", "failed", "unread"} <= requests and (traces, requests)

    traces, requests = wait_until(kept, "the notable requests", 60)
    assert len(requests) < ORDINARY / 4
    assert len(spans_of(traces, "request.queue")) == len(requests)
    assert len(spans_of(traces, "startup")) == len(spans_of(traces, "preemption")) == 1
    assert sorted(span["stage"] for span in spans_of(traces, "compile")) == ["serving", "warmup"]


def test_a_crash_is_on_the_dashboard(anywhere):
    assert anywhere.stack.value(grafana.query("serving", "Crashes"), anywhere.span["end"]) == 1


def test_a_crash_raises_its_alert(run):
    fired = 'last_over_time(ALERTS{alertname="EngineCrashed"}[1h])'
    [(labels, _)] = wait_until(lambda: run.stack.samples(fired), "the alert", 60)
    assert labels["instance"] == "doomed"


def test_the_gateway_keeps_a_crash_with_the_steps_before_it_and_the_one_that_stalled(run):
    traces = run.stack.traces("doomed")
    [crash] = spans_of(traces, "crash")
    assert (crash["error.type"], crash["step.number"]) == ("killed", 20)
    assert {span["step.number"] for span in spans_of(traces, "step")} >= {1, *range(12, 21)}


def test_the_gateway_keeps_a_stall_in_a_trace_that_it_had_given_up(run):
    assert len(spans_of(run.stack.traces("stuck"), "stall")) == 10

"""The dashboards in Grafana's own libraries, on a real Prometheus's replies. Grafana itself does not run.

Its Prometheus data source and its panels are not among those libraries, so `grafana/display.cjs` stands in for them.
"""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from e2e.stack import grafana
from e2e.stack.scenario import ID, REQUESTS, played
from e2e.stack.servers import COMPOSE
from otel_llm_inference.schema.parts import PARTS
from support.launching import CHECKOUT

pytestmark = pytest.mark.engine

RED, BLUE, PURPLE, GREY, TEXT = "#f2495c", "#5794f2", "#b877d9", "#8e8e8e", "#ccccdc"
LEAD, LARGEST = ("kv-cache", "KV blocks by request"), ("kv-cache", "Largest holders in range")
# Two engines may each have a request of one id, and there are more requests than colours.
OF_REQUESTS = {key for key, panel in grafana.PANELS.items() if ID in panel["targets"][0]["legendFormat"]}
SANITIZERS = "oldest-sanitize-url", "@braintree/sanitize-url"  # Grafana may be built with either
# On these a colour says how bad it is, and the name says what it is.
ONE_COLOUR = {"Compiles after warm-up, by kind", "Stalls and crashes", "Our health: telemetry dropped"}


@pytest.fixture(scope="module")
def node():
    script = CHECKOUT / "scripts/grafana_packages.py"
    variables = os.environ | {"NODE_PATH": subprocess.check_output([sys.executable, script], text=True).strip()}

    def call(name, given, *arguments):
        command = ["node", Path(__file__).parent / "grafana" / f"{name}.cjs", *arguments]
        return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True, env=variables))

    return call


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with played(tmp_path_factory) as outcome:
        yield outcome


def asked(run, key, time=None, **chosen):
    """A panel with Prometheus's replies. With no time, a figure is that of the halt, or else that of the end."""

    def reply(target):
        query = grafana.interpolate(target["expr"], **chosen)
        if target["range"]:
            return run.stack.api("query_range", query=query, step=grafana.STEP_SECONDS, **run.span)["result"]
        times = [time] if time else [run.moment, run.span["end"]]
        return next(filter(None, (run.stack.api("query", query=query, time=at)["result"] for at in times)), [])

    panel = grafana.PANELS[key]
    return {"panel": panel, "replies": {target["refId"]: reply(target) for target in panel["targets"]}}


def displayed(node, run, **chosen):
    return dict(
        zip(grafana.PANELS, node("display", [asked(run, key, **chosen) for key in grafana.PANELS]), strict=True)
    )


@pytest.fixture(scope="module")
def of_all(node, run):
    return displayed(node, run)


@pytest.fixture(scope="module")
def of_vllm(node, run):
    return displayed(node, run, instance=run.instance)


def by_name(series, what):
    return {each["name"]: each[what] for each in series}


def test_the_libraries_are_those_of_the_image_and_their_pins_have_no_address():
    pins = (CHECKOUT / "requirements/grafana/package-lock.json").read_text()
    assert "://" not in pins
    for name in "data", "schema":
        version = json.loads(pins)["packages"][f"node_modules/@grafana/{name}"]["version"]
        assert COMPOSE["services"]["grafana"]["image"] == f"grafana/grafana:{version}"


def test_the_dashboards_fit_grafanas_schema(node):
    assert node("schema", grafana.DASHBOARDS) == []


def test_the_schema_refuses_a_wrong_option_override_or_variable(node):
    board = copy.deepcopy(grafana.DASHBOARDS["kv-cache"])
    panels = {panel["title"]: panel for panel in board["panels"]}
    board["templating"]["list"][0]["auto"] = False
    panels["Running"]["options"]["graphMode"] = "nothing"
    panels[LEAD[1]]["fieldConfig"]["overrides"][0]["properties"][0]["id"] = "custom.colour"
    places = ["kv-cache: Object", "kv-cache: Running: ", f"kv-cache: {LEAD[1]}: "]
    for fault, place in zip(node("schema", {"kv-cache": board}), places, strict=True):
        assert fault.startswith(place)


@pytest.mark.parametrize("key", grafana.PANELS, ids=": ".join)
def test_a_panel_shows_numbers_under_distinct_names_with_links_that_find_traces(run, of_all, key):
    series, unit = of_all[key], grafana.PANELS[key]["fieldConfig"]["defaults"]["unit"]
    assert series
    for each in series:
        assert re.fullmatch(r"[\d.]+(e-\d+)?(%| \S+)?", each["text"])
        assert unit == "s" or not each["text"].endswith(f" {unit}"), "Grafana prints a unit that it does not know"
        assert not re.search(r"^\s*$|\(\)|llm_inference_|service_name|__field", each["name"])
        for link in each["links"] if key not in OF_REQUESTS else ():
            assert "$" not in link["title"]
            assert run.stack.follow(link["href"]), link
    if key not in OF_REQUESTS:
        assert len(by_name(series, "text")) == len(series)
    assert any(each["links"] for each in series) == bool(grafana.links(grafana.PANELS[key], "A"))


def test_no_two_bands_of_a_stack_have_one_colour(of_all):
    stacks = {key: series for key, series in of_all.items() if series[0].get("stacked")}
    assert len(stacks) > 10
    for key, series in stacks.items():
        if key not in OF_REQUESTS and key[1] not in ONE_COLOUR:
            colours = {each["name"].split(" (")[0]: each["colour"] for each in series}  # whatever the service
            assert len(set(colours.values())) == len(colours), (key, colours)


def test_colours_mean_what_the_manual_says(of_all):
    def colours(*key):
        return by_name(of_all[key], "colour")

    assert colours("kv-cache", "Device against CPU tier") == {"device": BLUE, "CPU tier": PURPLE}
    assert (colours("kv-cache", "KV pool")["active"], colours("kv-cache", "CPU pool")["active"]) == (BLUE, PURPLE)
    assert colours("serving", "Device or host?")["device_wait"] == BLUE
    assert colours("serving", "API server's work")["tokenize"] == PURPLE
    assert colours("serving", "Runaway and corrupted answers")["corrupted"] == RED
    assert colours("serving", "Time lost in slowdowns")["compile (gaudi)"] == RED


def test_the_figures_are_the_engines_and_only_trouble_has_a_colour(run, of_vllm):
    def figure(*key):
        [shown] = of_vllm[key]
        return shown["text"], shown["colour"]

    assert figure("kv-cache", "Running") == (str(run.halted["running"]), TEXT)
    assert figure("serving", "Broken hooks") == figure("serving", "Crashes") == ("0", TEXT)
    assert figure("serving", "Output now")[0].endswith(" tokens/s")


def test_a_count_of_harm_is_red(node, run):
    given = asked(run, ("kv-cache", "Preemptions in range"), run.span["end"], instance=run.instance)
    [[shown]] = node("display", [given])
    assert (shown["text"], shown["colour"]) == (str(sum(run.truth["preemptions"].values())), RED)


def test_the_requests_are_stacked_under_lines_that_are_not(run, of_vllm):
    *requests, other, in_use, limit = of_vllm[LEAD]
    assert {each["name"] for each in requests} >= {name for name, blocks in run.halted["held"].items() if blocks}
    assert all(each["stacked"] for each in [*requests, other])
    assert [(each["name"], each["colour"], each["stacked"]) for each in (other, in_use, limit)] == [
        ("other", GREY, True),
        ("in use", TEXT, False),
        ("limit", RED, False),
    ]
    assert limit["text"] == str(run.halted["limit"])


@pytest.mark.parametrize("title", ["A request's time, by part", "Time lost, by part"])
def test_the_parts_of_a_requests_time_are_in_the_words_of_the_commands(of_all, title):
    for each in of_all["request-time", title]:
        assert each["name"] == PARTS[each["labels"]["llm_inference_request_part"]]


def test_with_no_data_a_figure_or_a_ranking_says_why(node):
    panels = [panel for panel in grafana.PANELS.values() if panel["type"] != "timeseries"]
    given = [{"panel": panel, "replies": {each["refId"]: [] for each in panel["targets"]}} for panel in panels]
    for panel, [shown] in zip(panels, node("display", given), strict=True):
        assert (shown["text"], shown["number"]) == (panel["fieldConfig"]["defaults"]["noValue"], None)
        assert panel["type"] != "stat" or shown["colour"] == TEXT


def requests_found(node, run, sanitizer):
    """The requests whose bar opens their own trace, by the ids that their clients gave."""
    given = asked(run, LARGEST, run.span["end"], instance=run.instance)
    [bar, *_] = given["replies"]["A"]
    # A request that lived between two exports has no series, and its link should be tried too.
    given["replies"]["A"] = [bar | {"metric": bar["metric"] | {ID: request}} for request in run.truth["peaks"]]
    [bars] = node("display", [given], sanitizer)
    found = set()
    for each in bars:
        assert each["name"] == each["labels"][ID]
        # A browser encodes the spaces and the like that are left in an address.
        address = re.sub(r"[^!-~]", lambda at: quote(at[0]), each["links"][0]["href"])
        tags = [tag for trace in run.stack.follow(address) for span in trace["spans"] for tag in span["tags"]]
        if any((tag["key"], tag["value"]) == ("llm_inference.request.id", each["labels"][ID]) for tag in tags):
            found.add(each["labels"][ID].rpartition("-")[0])  # vLLM adds a suffix
    return found


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_a_request_has_its_own_name_and_links_to_its_trace_whatever_its_id(node, run, sanitizer):
    assert requests_found(node, run, sanitizer) == set(REQUESTS)


def linked_values(node, text, sanitizer):
    """What Jaeger is asked for by each link of each panel, when every label has this value."""
    panels = [panel for panel in grafana.PANELS.values() if grafana.links(panel, "A")]
    labels = dict.fromkeys(re.findall(r"__field\.labels\.(\w+)", json.dumps(panels)), text)
    replies = [{"metric": labels, "value": [0, "1"]}]
    given = [{"panel": it, "replies": {each["refId"]: replies for each in it["targets"]}} for it in panels]
    for series in node("display", given, sanitizer):
        for link in [link for each in series for link in each["links"]]:
            query = parse_qs(urlsplit(link["href"]).query)
            assert query.keys() <= {"service", "operation", "tag"}
            yield from [*query["service"], *(tag.partition(":")[2] for tag in query.get("tag", ()))]


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_a_tenant_a_service_or_an_id_stays_text_in_every_link(node, sanitizer):
    text = "R&D #1 a+b 100% %41 %2526 &#65; &limit=1 back\\slash ${__from} é"
    values = [*linked_values(node, text, sanitizer)]
    assert len(values) > 10
    assert set(values) == {text}


def test_the_newest_sanitizer_deletes_what_the_manual_says(node):
    assert set(linked_values(node, "corp\\tom", SANITIZERS[1])) == {"corpom"}

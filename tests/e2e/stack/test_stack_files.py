"""What can be checked of the stack with no server running."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import combinations

import pytest
import yaml

from e2e.stack import grafana
from e2e.stack.servers import COMPOSE, program
from support.launching import CHECKOUT

SERVICES = COMPOSE["services"]
[ALERTS] = yaml.safe_load((CHECKOUT / "server-config/prometheus/alerts.yaml").read_text())["groups"]


def mounted(service, path):
    """The file in the checkout that a container sees at this path."""
    for source, target, *_ in (volume.split(":") for volume in SERVICES[service]["volumes"]):
        if path.startswith(target):
            return CHECKOUT / (source + path.removeprefix(target))
    raise AssertionError(f"{service} has nothing at {path}")


def test_the_committed_dashboards_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, CHECKOUT / "scripts/dashboards", tmp_path], check=True)
    written = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert written == grafana.DASHBOARDS, "run: python scripts/dashboards"


@pytest.mark.parametrize("name", grafana.DASHBOARDS)
def test_panels_are_described_obey_the_variables_and_tile_the_page(name):
    panels = grafana.DASHBOARDS[name]["panels"]
    assert len({panel["title"] for panel in panels}) == len(panels)
    for panel in (each for each in panels if each["type"] != "row"):
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        for target in panel["targets"]:
            selectors = re.findall(r"\w+\{[^}]*\}", target["expr"])
            assert selectors
            assert all("$service" in each and "$instance" in each for each in selectors)
            assert all("$model" in each or re.match("llm_inference_(hook|dropped)", each) for each in selectors)
    boxes = [panel["gridPos"] for panel in panels]
    cells = [{(b["x"] + x, b["y"] + y) for x in range(b["w"]) for y in range(b["h"])} for b in boxes]
    assert not any(one & other for one, other in combinations(cells, 2))
    assert set().union(*cells) == {(x, y) for x in range(24) for y in range(boxes[-1]["y"] + boxes[-1]["h"])}


def test_no_stacked_band_has_a_link_and_stacked_bars_say_which_theirs_is():
    """Grafana offers the link of the nearest point, which in a stack may be a neighbour's."""
    for panel in grafana.PANELS.values():
        style = panel["fieldConfig"]["defaults"].get("custom", {})
        properties = [each for override in panel["fieldConfig"]["overrides"] for each in override["properties"]]
        links = [link for each in properties if each["id"] == "links" for link in each["value"]]
        for link in links if style.get("stacking", {}).get("mode") == "normal" else ():
            assert style.get("drawStyle") == "bars", panel["title"]
            differing = set(re.findall(r"tag=[\w.]+:\$\{__field.labels.(\w+)", link["url"])) - {"llm_inference_stage"}
            assert all(f"${{__field.labels.{label}}}" in link["title"] for label in differing), panel["title"]


def test_dashboards_use_provisioned_data_sources_and_published_ports():
    text = json.dumps([grafana.DASHBOARDS, grafana.SOURCES])
    used = {tuple(json.loads(each).values()) for each in re.findall(r'"datasource": (\{.*?\})', text)}
    assert used
    assert used <= {(source["type"], uid) for uid, source in grafana.SOURCES.items()}
    for source in grafana.SOURCES.values():
        host, port = source["url"].removeprefix("http://").split(":")
        assert host == source["type"]
        assert SERVICES[host]["ports"] == [f"127.0.0.1:{port}:{port}"]
    assert set(re.findall(r"http://localhost:(\d+)", text)) == {SERVICES["jaeger"]["ports"][0].split(":")[1]}


def test_grafana_finds_its_files_in_its_mounts():
    [sources] = mounted("grafana", "/etc/grafana/provisioning/datasources").iterdir()
    assert yaml.safe_load(sources.read_text())["datasources"] == list(grafana.SOURCES.values())
    [providers] = mounted("grafana", "/etc/grafana/provisioning/dashboards").iterdir()
    [provider] = yaml.safe_load(providers.read_text())["providers"]
    assert {path.stem for path in mounted("grafana", provider["options"]["path"]).iterdir()} == {*grafana.DASHBOARDS}
    assert mounted("grafana", SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()


def test_the_images_are_the_releases_that_the_tests_build():
    script, module = (CHECKOUT / "scripts/servers.py").read_text(), CHECKOUT / "tests/e2e/stack/collector/go.mod"
    [(minor, patch)] = re.findall(r"prometheus@v0\.3(\d+)\.(\d+)", script)
    assert SERVICES["prometheus"]["image"] == f"prom/prometheus:v3.{int(minor)}.{patch}"
    assert SERVICES["volume-owner"]["image"] == SERVICES["prometheus"]["image"]
    [(minor, patch)] = re.findall(r"jaeger@v1\.(\d+)\.(\d+)", script)
    assert SERVICES["jaeger"]["image"] == f"jaegertracing/jaeger:2.{int(minor) - 63}.{patch}"
    [version] = set(re.findall(r"opentelemetry-collector-contrib/\S+ v(\S+)\n", module.read_text()))
    assert SERVICES["collector"]["image"] == f"otel/opentelemetry-collector-contrib:{version}"


def test_every_alert_has_a_runbook_entry_and_a_unit_test():
    names = [rule["alert"] for rule in ALERTS["rules"]]
    assert re.findall(r"^## (\w+)$", (CHECKOUT / "docs/alerts.md").read_text(), re.MULTILINE) == names
    tests = yaml.safe_load((CHECKOUT / "tests/e2e/stack/alerts_test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == set(names)
    for rule in ALERTS["rules"]:
        assert rule["annotations"]["runbook"] == f"docs/alerts.md#{rule['alert'].lower()}"


@pytest.mark.engine
def test_alerts_pass_their_unit_tests():
    command = [program("promtool"), "test", "rules", CHECKOUT / "tests/e2e/stack/alerts_test.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.engine
def test_compose_accepts_the_file_with_real_mounts_and_loopback_ports():
    has_docker = shutil.which("docker") and not subprocess.run(["docker", "compose", "version"]).returncode
    command = ["docker", "compose"] if has_docker else [program("docker-compose")]
    variables = {key: value for key, value in os.environ.items() if key not in ("OTLP_ADDRESS", "COLLECTOR_CONFIG")}
    command += ["--file", CHECKOUT / "docker-compose.yml", "--env-file", os.devnull, "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=variables))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    binds = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert all(os.listdir(bind["source"]) and bind["read_only"] for bind in binds)
    folders = {os.path.relpath(bind["source"], CHECKOUT).split(os.sep)[0] for bind in binds}
    assert folders == {"collector-config", "dashboards", "server-config"}
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"volume-owner"}

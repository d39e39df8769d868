"""A stand-in for what Grafana does to a dashboard's text before a server sees it."""

import json
import re
import urllib.parse

import yaml

from support.launching import CHECKOUT

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((CHECKOUT / "dashboards").glob("*.json"))}
PANELS = {
    (name, panel["title"]): panel
    for name, board in DASHBOARDS.items()
    for panel in board["panels"]
    if panel["type"] != "row"
}
_PROVISIONED = yaml.safe_load((CHECKOUT / "server-config/grafana/datasources/llm-inference.yaml").read_text())
SOURCES = {source["uid"]: source for source in _PROVISIONED["datasources"]}
STEP_SECONDS = 0.5
_BUILT_IN = {"__interval": "500ms", "__rate_interval": "4s", "__range": "30m"}


def interpolate(text, **chosen):
    """A variable that is not chosen is on All."""
    escaped = {name: re.sub(r"[$^*{}\[\]+?.()|]", r"\\\\\g<0>", value) for name, value in chosen.items()}
    values = {**_BUILT_IN, **dict.fromkeys(("service", "model", "instance"), ".*"), **escaped}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], text)


def query(dashboard, title, ref="A", **chosen):
    [target] = [each for each in PANELS[dashboard, title]["targets"] if each["refId"] == ref]
    return interpolate(target["expr"], **chosen)


def links(panel, ref):
    overrides = [each for each in panel["fieldConfig"]["overrides"] if each["matcher"]["options"] == ref]
    properties = [each for override in overrides for each in override["properties"] if each["id"] == "links"]
    return [link["url"] for each in properties for link in each["value"]]


def fill_link(url, labels):
    pattern = r"\$\{__field\.labels\.(\w+):percentencode\}"
    filled = re.sub(pattern, lambda found: urllib.parse.quote(labels[found[1]], safe=""), url)
    assert "$" not in filled, "a value goes into this link unencoded"
    return filled


def labels_in(legend):
    return set(re.findall(r"\{\{(\w+)\}\}", legend))

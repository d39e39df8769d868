"""The Kubernetes manifests, with no cluster. The gateway of test_live_stack.py runs from its manifest."""

import copy
import os
import urllib.parse

import kubernetes_validate
import pytest
import yaml

from e2e.stack import manifests
from e2e.stack.servers import COMPOSE
from support.launching import CHECKOUT, PROGRAMS, Launch, programs_of
from support.on_the_host import Shell, ids

SINGLE_HOST, FLEET = (
    yaml.safe_load((CHECKOUT / f"collector-config/{name}.yaml").read_text()) for name in ("single-host", "fleet")
)


@pytest.mark.parametrize("release", ["1.28", "1.37"])
@pytest.mark.parametrize("key", manifests.RESOURCES, ids=" ".join)
def test_a_resource_fits_kubernetes_schema_which_refuses_an_unknown_field(key, release):
    resource = copy.deepcopy(manifests.RESOURCES[key])
    assert kubernetes_validate.validate(resource, release, strict=True) == release
    resource["spec"]["replica"] = 1
    with pytest.raises(kubernetes_validate.ValidationError, match="replica"):
        kubernetes_validate.validate(resource, release, strict=True)


@pytest.mark.parametrize("name", ["engine", "gateway"])
def test_selectors_and_probes_find_the_pod_and_its_ports(name):
    deployment, service = (manifests.RESOURCES[name, kind]["spec"] for kind in ("Deployment", "Service"))
    assert service["selector"] == deployment["selector"]["matchLabels"] == deployment["template"]["metadata"]["labels"]
    container = manifests.container(name)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert all(ports[each["targetPort"]] == each["port"] for each in service["ports"])
    assert {probe["httpGet"]["port"] for key, probe in container.items() if key.endswith("Probe")} <= ports.keys()


def test_the_gateway_is_composes_with_a_queue_that_its_user_can_write_and_memory_above_its_limiter():
    container, security = manifests.container("gateway"), manifests.pod("gateway")["securityContext"]
    collector = COMPOSE["services"]["collector"]
    assert container["image"] == collector["image"]
    assert container["args"] == [
        each.replace("${COLLECTOR_CONFIG:-single-host}", "fleet") for each in collector["command"]
    ]
    storage = SINGLE_HOST["extensions"]["file_storage"]
    for folder in storage["directory"], storage["compaction"]["directory"]:
        assert "emptyDir" in manifests.mounts("gateway")[folder]
        assert not manifests.mounts("gateway")[folder].get("readOnly")
    assert f"{security['runAsUser']}:{security['fsGroup']}" in COMPOSE["services"]["volume-owner"]["entrypoint"]
    limit = int(container["resources"]["limits"]["memory"].removesuffix("Mi"))
    assert limit >= 1.2 * FLEET["processors"]["memory_limiter"]["limit_mib"]
    addresses = [exporter["endpoint"] for exporter in SINGLE_HOST["exporters"].values()]
    assert addresses == [f"${{env:{name}:-{value}}}" for name, value in manifests.variables("gateway").items()]


def test_the_engine_sends_to_the_gateways_service():
    service = manifests.RESOURCES["gateway", "Service"]
    url = urllib.parse.urlsplit(manifests.variables("engine")["OTEL_EXPORTER_OTLP_ENDPOINT"])
    assert url.hostname == service["metadata"]["name"]
    assert url.port in {each["port"] for each in service["spec"]["ports"]}
    assert SINGLE_HOST["receivers"]["otlp"]["protocols"]["http"]["endpoint"] == f"0.0.0.0:{url.port}"


@pytest.mark.engine
def test_the_engines_command_and_variables_instrument_it_with_no_entrypoint(tmp_path):
    """The toy engine stands in for the program `vllm`."""
    (program := tmp_path / "vllm").write_text(f"#!/bin/sh\nexec python {PROGRAMS / 'toy_engine.py'} 'serve()'\n")
    program.chmod(0o755)
    container, variables = manifests.container("engine"), manifests.variables("engine")
    assert "emptyDir" in manifests.mounts("engine")[variables.pop("OTEL_LLM_INFERENCE_BLACKBOX_DIR")]
    del variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
    variables["PATH"] = os.pathsep.join(map(str, [tmp_path, programs_of(None)]))
    run = Launch(tmp_path, container["command"] + container["args"], variables=variables, launcher=False).finish()
    assert run.warnings == []
    [resource, *_] = [span.resource for span in run.telemetry.spans("request")]
    assert (resource["service.name"], resource["service.instance.id"]) == ("chat", "serving.chat-7d4b9")
    # `kubectl exec` gets the container's variables, among which the volume's folder was.
    assert ids(Shell(run.blackbox, variables).json("report", "--last", "1h")) == ["a", "b", "c"]

"""The Kubernetes manifests, and a stand-in for what a kubelet does with their text."""

import re

import yaml

from support.launching import CHECKOUT

RESOURCES = {
    (path.stem, resource["kind"]): resource
    for path in sorted((CHECKOUT / "kubernetes").iterdir())
    for resource in yaml.safe_load_all(path.read_text())
}
FIELDS = {"metadata.name": "chat-7d4b9", "metadata.namespace": "serving"}


def pod(name):
    return RESOURCES[name, "Deployment"]["spec"]["template"]["spec"]


def container(name):
    [only] = pod(name)["containers"]
    return only


def variables(name):
    """`$(NAME)` can only name a variable that comes earlier."""
    known = {}
    for each in container(name)["env"]:
        text = each["value"] if "value" in each else FIELDS[each["valueFrom"]["fieldRef"]["fieldPath"]]
        known[each["name"]] = re.sub(r"\$\((\w+)\)", lambda found: known[found[1]], text)
    return known


def mounts(name):
    volumes = {volume["name"]: volume for volume in pod(name)["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] | mount for mount in container(name)["volumeMounts"]}


def gateway_as_compose_service():
    gateway = container("gateway")
    ports, probe = {each["name"]: each["containerPort"] for each in gateway["ports"]}, gateway["readinessProbe"]
    url = f"http://127.0.0.1:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
    return {
        "command": gateway["args"],
        "environment": variables("gateway"),
        "volumes": [
            f"{'./collector-config' if 'configMap' in volume else volume['name']}:{path}"
            for path, volume in mounts("gateway").items()
        ],
        "healthcheck": {"test": ["CMD", "wget", url]},
    }

"""Runs docker-compose.yml's servers as plain processes: its commands and files, with other addresses and paths."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
import warnings
from collections import defaultdict
from functools import cache

import pytest
import yaml

from e2e.stack import manifests, other_servers
from support.launching import CHECKOUT, free_port, wait_until

COMPOSE = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_MISSING_TOOL = 3


@cache
def program(name):
    built = subprocess.run([sys.executable, CHECKOUT / "scripts/servers.py", name], capture_output=True, text=True)
    if built.returncode == _MISSING_TOOL and os.environ.get("CI") != "true":
        reason = f"Skipping the stack's tests that need {name}: {built.stderr.splitlines()[-1]}"
        warnings.warn(reason, stacklevel=1)  # pytest prints warnings, but not the reasons for skips
        pytest.skip(reason)
    assert built.returncode == 0, built.stderr[-4000:]
    return built.stdout.strip()


def fetch(url, **parameters):
    query = f"?{urllib.parse.urlencode(parameters, doseq=True)}" if parameters else ""
    try:
        with _DIRECT.open(url + query, timeout=60) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        raise OSError(f"{url} {parameters}: {error.read().decode()}") from None


class Server:
    """One service. `peers` are the servers that its files name."""

    def __init__(self, name, folder, peers=(), service=None, runs=None):
        self.name, self._folder, self._peers, self.runs = name, folder, peers, runs or name
        self._service = service or COMPOSE["services"][name]
        self._mounts = dict(reversed(volume.split(":")[:2]) for volume in self._service["volumes"])
        self.ports = defaultdict(free_port)
        self._process = None

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def _local(self, path):
        return self._folder / path.strip("/").replace("/", "-")

    def _adapt(self, text):
        hosts = {"0.0.0.0": self, "127.0.0.1": self, **{peer.name: peer for peer in self._peers}}
        text = re.sub(r"\$\{(\w+):-([^}]*)\}", r"\2", text)
        text = re.sub(
            rf"\b({'|'.join(map(re.escape, hosts))})(:|, port: )(\d+)",
            lambda found: f"127.0.0.1{found[2]}{hosts[found[1]].ports[int(found[3])]}",
            text,
        )
        assert "0.0.0.0" not in text
        mounted = "|".join(map(re.escape, self._mounts))
        return re.sub(rf"(?<=[ =])({mounted})\b", lambda found: str(self._local(found[1])), text)

    def start(self):
        for target, source in self._mounts.items():
            self._local(target).mkdir(parents=True, exist_ok=True)
            for file in (CHECKOUT / source).iterdir() if source.startswith("./") else ():
                (self._local(target) / file.name).write_text(self._adapt(file.read_text()))
        with open(self._folder / "log.txt", "a") as log:
            command = [program(self.runs), *map(self._adapt, self._service["command"])]
            variables = {name: self._adapt(value) for name, value in self._service.get("environment", {}).items()}
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder, env=variables)

    @property
    def log(self):
        return (self._folder / "log.txt").read_text()

    def is_healthy(self):
        """By the container's own health check. The images' wget is not on every machine, so we fetch its URL."""
        _, tool, *arguments = map(self._adapt, self._service["healthcheck"]["test"])
        if tool != "wget":
            return subprocess.run([program(self.runs), *arguments], capture_output=True).returncode == 0
        try:
            fetch(arguments[-1])
        except OSError:
            return False
        return True

    def wait(self):
        def check():
            assert self._process.poll() is None, self.log[-4000:]
            return self.is_healthy()

        wait_until(check, f"{self.name} to be healthy", 120)

    def stop(self):
        if self._process is not None:
            self._process.terminate()
            try:
                self._process.wait(30)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def remove_data(self):
        for target, source in self._mounts.items():
            if not source.startswith("./"):
                shutil.rmtree(self._local(target), ignore_errors=True)


class Stack:
    """Prometheus and Jaeger, behind Compose's Collector and the manifest's gateway. Other servers get a copy."""

    def __init__(self, folder):
        peers = []

        def server(name, service=None, runs=None):
            peers.append(Server(name, folder / name, peers, service, runs))
            return peers[-1]

        self.jaeger, self.prometheus = server("jaeger"), server("prometheus")
        self.collector = server("collector", other_servers.fanned_out(COMPOSE["services"]["collector"]))
        self.gateway = server("gateway", other_servers.fanned_out(manifests.gateway_as_compose_service()), "collector")
        self.others = [
            server("relay", other_servers.RELAY, "prometheus"),
            server("prometheus-2", other_servers.PROMETHEUS_2),
            server("victoria-metrics", other_servers.VICTORIA_METRICS),
        ]
        self.servers = peers
        self._asked = self.prometheus.url(9090)

    def asking(self, name):
        """The same stack, with PromQL sent to that server."""
        [server], view = [each for each in self.servers if each.name == name], copy.copy(self)
        view._asked = server.url(8428 if name == "victoria-metrics" else 9090)
        return view

    def api(self, path, **parameters):
        return json.loads(fetch(f"{self._asked}/api/v1/{path}", **parameters))["data"]

    def samples(self, expression, time=None):
        found = self.api("query", query=expression, **({"time": f"{time:.3f}"} if time else {}))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def value(self, expression, time=None):
        found = self.samples(expression, time)
        assert len(found) <= 1, found
        return found[0][1] if found else None

    def traces(self, service, **parameters):
        return self.follow(f"/search?{urllib.parse.urlencode({'service': service, 'limit': 1000, **parameters})}")

    def follow(self, link):
        """The traces that a page of Jaeger's shows. It hands its address's query to the API."""
        _, _, path, query, _ = urllib.parse.urlsplit(link)
        path = path.replace("/search", "/traces").replace("/trace/", "/traces/")
        return json.loads(fetch(f"{self.jaeger.url(16686)}/api{path}?{query}"))["data"]

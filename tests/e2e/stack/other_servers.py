"""What a user may have in place of our Prometheus, in the form of Compose's services. They keep their defaults."""

_FILES = "./tests/e2e/stack/other-servers:/etc/others"
_PROMETHEUS = ["--storage.tsdb.path=/data", "--web.listen-address=127.0.0.1:9090"]


def _service(command, health, *volumes):
    return {
        "command": command,
        "volumes": [_FILES, "data:/data", *volumes],
        "healthcheck": {"test": ["CMD", "wget", health]},
    }


RELAY = _service(
    ["--config.file=/etc/others/relay.yaml", "--web.enable-otlp-receiver", *_PROMETHEUS],
    "http://127.0.0.1:9090/-/ready",
)
PROMETHEUS_2 = _service(
    ["--config.file=/etc/others/prometheus-2.yaml", "--web.enable-remote-write-receiver", *_PROMETHEUS],
    "http://127.0.0.1:9090/-/ready",
    "./server-config/prometheus:/etc/prometheus",
)
VICTORIA_METRICS = _service(
    # It would hide the last 30 seconds, and align a range's steps for its cache.
    ["-storageDataPath=/data", "-httpListenAddr=127.0.0.1:8428", "-search.latencyOffset=1s", "-search.disableCache"],
    "http://127.0.0.1:8428/health",
)


def fanned_out(collector):
    return collector | {
        "command": [*collector["command"], "--config=/etc/others/fan-out.yaml"],
        "volumes": [*collector["volumes"], _FILES],
    }

"""The SDK that the OpenTelemetry Operator injects: its real packages, in its layout, with its variables."""

import os
import shutil

from support.launching import programs_of


def inject(pod, *own_path):
    """Copy it into the folder `pod`, and return the container's variables. The Operator's paths go round its own."""
    [packages] = programs_of("operator").parent.glob("lib/*/site-packages")
    folder = pod / "otel-auto-instrumentation-python"
    shutil.copytree(packages, folder, ignore=shutil.ignore_patterns("*otel_llm_inference*"))
    path = folder / "opentelemetry/instrumentation/auto_instrumentation", *own_path, folder
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_PROPAGATORS": "tracecontext,baggage,b3",
        "OTEL_SERVICE_NAME": "chat",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_METRICS_EXPORTER": "otlp",
        "OTEL_LOGS_EXPORTER": "none",  # the tests' collector takes no logs
    }

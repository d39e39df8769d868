"""What a launch sent to its collector, read as the report reads a recording."""

import json

from otel_llm_inference.recording import otlp_json
from otel_llm_inference.report.load.reading import read


def recorded_by(launch):
    path, received = launch.folder / "collected.jsonl", launch.collector.received
    path.write_text("".join(f"{json.dumps(otlp_json.from_protobuf(each.signal, each.body))}\n" for each in received))
    return read([path])

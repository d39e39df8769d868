"""What must hold of every run: nothing of ours failed, and all that arrived is in the schema."""

import re

from otel_llm_inference.schema import attr, registry

_TYPES = {"string": str, "int": int, "double": float, "boolean": bool}
_OUR_FAILURES = re.compile(r"hook \S+ (failed|is off)|The reporter failed|could not be turned")


def _check_attributes(item, allowed):
    for key, value in item.attributes.items():
        assert key in allowed, f"{item.name} has the undeclared attribute {key}"
        declared = registry.ATTRIBUTES[key]
        assert isinstance(value, list) == declared.type.endswith("[]"), (key, value)
        for each in value if isinstance(value, list) else [value]:
            assert type(each) is _TYPES[declared.type.removesuffix("[]")], (key, value)
            assert not declared.values or each in declared.values, (key, value)


def check_schema(telemetry):
    ours = [span for span in telemetry.all_spans if span.scope == registry.SCOPE]
    assert len({span.id for span in ours}) == len(ours), "a span was sent twice"
    for span in ours:
        _check_attributes(span, {*registry.SPANS[span.name].attributes, *attr.ENGINE, attr.ERROR_TYPE})
    for point in (point for export in telemetry.exports for point in export):
        _check_attributes(point, {*registry.METRICS[point.name].attributes, *attr.ENGINE})


def check_health(telemetry, output):
    assert not _OUR_FAILURES.search(output), output[-6000:]
    if telemetry.exports:
        assert {point["hook.state"] for point in telemetry.points("hook.status")} <= {"active"}
        losses = {point["dropped.reason"]: point.value for point in telemetry.points("dropped") if point.value}
        assert losses.keys() <= {"rate_cap"}, losses
